"""Plain operands that differ between ranks raise on all of them, and nothing else does."""

import contextlib
import functools
import sys
import tempfile
import threading
import traceback
import warnings

import numpy as np
import pytest

import hyper_parallel as hp
from hyper_parallel.launch.world import current_transport
from hyper_parallel.tensor import Why, replicas, share_values
from tests.support.frameworks import FRAMEWORKS, F, Tensors, floats, integers, ms, nn, to_numpy, torch
from tests.support.processes import Ranks

MPI, GLOO, MCCL = Ranks(4, "mpiexec"), Ranks(4, "torchrun"), Ranks(4, "msrun")
GRID = hp.Layout((2, 2), ("dp", "tp"))
TP = {"0": hp.ColumnParallel("tp"), "2": hp.RowParallel("tp")}
MODELS = {
    "replicated": lambda model: hp.shard_module(model, GRID, {}),
    "input entry": lambda model: hp.shard_module(model, GRID, {":input": ("dp", None)}),
    "tensor parallel": lambda model: hp.shard_module(model, GRID, TP),
    "fully_shard": lambda model: hp.fully_shard(model, GRID, "dp"),
}


def rank():
    return GRID.mesh.position()


def own(*shape):
    """A batch that differs along dp alone."""
    return floats(*shape, seed=rank() // 2)


def network(kind, mesh=None):
    torch.manual_seed(0)
    model = torch.nn.Sequential(torch.nn.Linear(3, 4), torch.nn.Tanh(), torch.nn.Linear(4, 2))
    return MODELS[kind](model) if mesh is None else hp.shard_module(model, mesh, TP)


def dense():
    return nn.Dense(3, 2, ms.Tensor(floats(2, 3)), "zeros")


def settling(layer):
    """A model with a collective in each call, for a job that has run nothing yet."""
    replicas._ledgers.clear()
    return hp.shard_module(layer, GRID, {"weight": (None, "tp"), ":output": (None, None)})


def step(model, x, y=None):
    F.mse_loss(model(torch.from_numpy(x)), torch.from_numpy(floats(len(x), 2) if y is None else y)).backward()


def meet():
    """Do something together that is sure to start with a poll."""
    replicas.before_gradients([GRID.mesh])


@contextlib.contextmanager
def refused(pattern=""):
    with pytest.raises(hp.CollectiveError, match=f"(?s)same on all ranks.*{pattern}.*hp.local_batch") as caught:
        yield caught


@contextlib.contextmanager
def counting():
    """Yields the digests that are taken in the block, and the collectives that the engine runs."""
    transport, digests, collectives = current_transport(), [], []
    digest, run = replicas.Digest, transport.run
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(replicas, "Digest", lambda *args: digests.append(args) or digest(*args))
        patch.setattr(transport, "run", lambda *args: collectives.append(args[0]) or run(*args))
        yield digests, collectives


def from_all(value):
    return share_values(GRID.mesh.rank_list, value, Why("test", "ranks compare"))


# What is caught


def own_batches_raise_before_any_gradient(kind):
    model = network(kind)
    for x in (own(4, 3), floats(4 + rank(), 3), floats(4 * (rank() // 2), 3)):
        with refused(f"{__file__}:{step.__code__.co_firstlineno + 1}"):
            step(model, x)
        assert all(parameter.grad is None for parameter in model.parameters())
    step(model, floats(4, 3))  # and the job can go on
    assert all(parameter.grad is not None for parameter in model.parameters())


test_own_batches_raise_under_mpiexec = MPI.test_each(list(MODELS))(own_batches_raise_before_any_gradient)
test_own_batches_raise_under_torchrun = GLOO.test_each(["input entry"])(own_batches_raise_before_any_gradient)


@MPI.test
def test_the_error_says_which_rank_holds_what():
    x = hp.distribute_tensor(np.ones(4, np.float32), GRID("tp"))
    line = sys._getframe().f_lineno + 1
    x * np.full(4, 1 + (rank() == 3), np.float32)
    with refused() as caught:
        meet()
    assert f"the one that it got at {__file__}:{line} (called from" in str(caught.value)
    assert "rank 1: float32[4] with norm 2 (version 1)\n  rank 3: float32[4] with norm 4" in str(caught.value)
    x * np.ones(4, np.float32 if rank() else np.float64)
    with refused("rank 0: float64"):
        meet()


@MPI.test
def test_labels_that_join_outside_the_model_are_compared():
    model = network("input entry")
    with refused(r"float32\[4, 2\]"), hp.deferred_reduction():
        step(model, floats(4, 3), own(4, 2))


@MPI.test_each(["full_tensor", "to_local"])
def test_a_backward_pass_may_start_from_a_plain_tensor(way):
    model = network("replicated" if way == "full_tensor" else "input entry")
    with refused():
        getattr(model(torch.from_numpy(own(4, 3))), way)().sum().backward()
    assert all(parameter.grad is None for parameter in model.parameters())


@MPI.test
def test_inference_raises_where_the_ranks_that_differ_meet():
    replicas._ledgers.clear()  # earlier tests have used up the calls that are all polled
    torch.manual_seed(0)
    model = torch.nn.Sequential(torch.nn.Embedding(50, 4), torch.nn.LayerNorm(4))
    model = hp.shard_module(model, GRID, {"0": hp.VocabParallel("tp")})
    with torch.inference_mode():
        result = model(torch.from_numpy(integers(2, 5, high=50, seed=rank() // 2)))
        with refused("int64"):
            result.redistribute(GRID("dp", None, None)).full_tensor()
        with refused("int64"):
            model(torch.from_numpy(integers(2, 5, high=50, seed=rank() % 2)))
    meet()


@MPI.test
def test_a_group_may_run_its_collectives_alone():
    model, x = network("tensor parallel"), floats(4, 3)
    for turn in range(20 if rank() < 2 else 0):
        assert to_numpy(model(torch.from_numpy(floats(turn + 1, 3)))).shape == (turn + 1, 2)
    step(model, x)
    with refused():
        step(model, own(4, 3))


@MPI.test_each(FRAMEWORKS)
def test_distribute_tensor_compares_even_what_is_changed_in_place(framework):
    x = Tensors(framework).distribute(own(6, 3), GRID("dp", None))
    x *= 2
    x[0] = 0
    with refused(), hp.strict():
        x.full_tensor()
        meet()


def mindspore_batches_raise():
    model = hp.shard_module(dense(), GRID, {})
    gradients = hp.value_and_grad(lambda x, y: ((model(x) - y) ** 2).mean(), model.trainable_params())
    rows = ms.dataset.NumpySlicesDataset(floats(8, 3), ["x"], shuffle=False, num_shards=2, shard_id=rank() // 2)
    [x] = next(rows.batch(4).create_tuple_iterator(num_epochs=1))
    same = hp.distribute_tensor(ms.Tensor(floats(4, 3)), GRID("dp", None))
    with refused():
        gradients(hp.distribute_tensor(x, GRID("dp", None)), ms.Tensor(floats(4, 2)))
    with refused():
        gradients(same, ms.Tensor(own(4, 2)))
    assert np.isfinite(to_numpy(gradients(same, ms.Tensor(floats(4, 2)))[1][0])).all()


test_mindspore_batches_raise_under_mpiexec = MPI.test(mindspore_batches_raise)
test_mindspore_batches_raise_under_msrun = MCCL.test(mindspore_batches_raise)


@MPI.test
def test_ops_without_a_rule_and_ops_on_lists_compare_their_plain_arguments():
    x = hp.distribute_tensor(np.arange(4.0), GRID("tp"))
    with refused(), warnings.catch_warnings():
        warnings.simplefilter("ignore", hp.FallbackWarning)
        np.convolve(x, own(2))
        meet()
    torch._foreach_mul([hp.distribute_tensor(torch.ones(4), GRID("tp"))], torch.tensor(float(rank())))
    with refused():
        meet()


@MPI.test_each(["torch", "mindspore"])
def test_a_new_line_is_compared_in_its_first_call(framework):
    fw = Tensors(framework)
    torch.manual_seed(0)
    model = settling(torch.nn.Linear(3, 2) if framework == "torch" else dense())
    for _ in range(40):
        model(fw(floats(4, 3)))
    with refused():
        model(fw(floats(4, 3, seed=rank())))


@MPI.test
def test_so_it_is_where_weights_are_gathered_before_the_input_joins():
    replicas._ledgers.clear()
    model = network("fully_shard")
    for _ in range(20):
        model(torch.from_numpy(floats(4, 3)))
    with refused():
        model(torch.from_numpy(own(4, 3)))


@MPI.test
def test_a_long_run_of_inference_polls_seldom_but_still_raises():
    torch.manual_seed(0)
    model = settling(torch.nn.Linear(3, 2))
    for _ in range(replicas.FIRST_CALLS):
        model(torch.ones(4, 3))
    with counting() as (_, collectives):
        for _ in range(64):
            model(torch.ones(4, 3))
    assert sum(each.reason == replicas._REASON for each in collectives) <= 5
    with refused():
        for _ in range(replicas.CALL_PERIOD):
            model(torch.ones(4, 3) * rank())


@MPI.test
def test_a_loop_that_starts_late_and_a_fault_that_starts_late_are_caught():
    x = hp.distribute_tensor(np.ones(4), GRID("tp"))
    with counting() as (_, collectives):
        for _ in range(3 * replicas.POLL_PERIOD):
            x.full_tensor()
    assert len(collectives) <= 3 * replicas.POLL_PERIOD + 4 + replicas.FIRST_COLLECTIVES
    model = network("input entry")
    with refused():
        step(model, own(4, 3))
    with refused(), counting() as (digests, _):
        for turn in range(200):
            step(model, floats(4, 3) if turn < 60 else own(4, 3))
    assert 60 <= turn < 120 and len(digests) < 40


# What is not


@MPI.test_each(["before", "after", "the same line"])
def test_a_rank_may_call_a_model_alone(when):
    model, is_alone = network("replicated"), rank() == 0

    def call(batches):
        return [model(torch.from_numpy(x)) for x in batches][-1:]

    def run(x):
        others = [floats(2 + turn % 3, 3, seed=turn) for turn in range(100 if is_alone else 0)]
        call(others if when == "before" else [])
        [output] = call([*others[:5], x] if when == "the same line" else [x])
        call(others if when == "after" else [])
        output.sum().backward()

    for _ in range(2):
        run(floats(4, 3))
        with refused():
            run(own(4, 3))


@MPI.test
def test_all_ranks_poll_at_the_same_points_whatever_one_does_alone():
    model, alone = network("tensor parallel"), network("replicated")
    with counting() as (_, collectives):
        for turn in range(30):
            if rank() == 0 and turn % 4 == 1:
                alone(torch.ones(turn, 3))
                torch.ones(2, requires_grad=True).sum().backward()
                with pytest.raises(RuntimeError):
                    alone(torch.ones(2, 5))
            if rank() == 1:  # another way to the same calls
                step(model, floats(4, 3, seed=turn))
            else:
                step(model, floats(4, 3, seed=turn))
    # The digests themselves travel only in a group whose checksums differ.
    sequences = from_all([(each.kind, each.reason) for each in collectives if each.axes or each.op == "backward"])
    assert sequences == sequences[:1] * 4


@MPI.test
def test_ranks_that_come_by_different_ways_are_compared():
    model = network("input entry")
    with refused():
        if rank() < 2:
            step(model, own(4, 3))
        else:
            step(model, own(4, 3))


@MPI.test
def test_memory_is_bounded_when_no_collective_comes():
    x = hp.distribute_tensor(np.ones(4), GRID("tp"))
    with counting() as (digests, collectives):
        for turn in range(500 if rank() == 0 else 0):
            x + np.full(4, turn)
    assert len(digests) == replicas.MOST_DIGESTS * (rank() == 0) and not collectives
    meet()


@MPI.test
def test_a_sub_mesh_needs_equal_batches_only_within_itself():
    model = network(None, GRID.mesh["tp"])
    for _ in range(1 + rank() // 2):
        step(model, own(4, 3))
    meet()
    with refused():
        step(model, floats(4, 3, seed=rank()))


@MPI.test
def test_ranks_outside_a_mesh_take_no_part():
    pair = hp.Layout((2,), ("x",), (3, 1))
    x = hp.distribute_tensor(floats(4, seed=rank() * (rank() not in pair.mesh)), pair("x"))
    np.testing.assert_array_equal(x.redistribute(GRID("dp")).full_tensor(), floats(4))
    meet()


@MPI.test
def test_roundings_and_tensors_that_are_never_read_may_differ():
    x = hp.distribute_tensor(torch.ones(4, 3), GRID("dp", None))
    x * torch.from_numpy(floats(4, 3) * (1 + 1e-6 * own(4, 3)))
    hp.distribute_tensor(own(4, 3), GRID("dp", None), src_rank=0)

    def garbage():
        return torch.from_numpy(own(4, 3))

    whole = x.redistribute(GRID(None, None))
    garbage().copy_(whole), torch.neg(whole, out=garbage())
    x.type_as(garbage()), x.expand_as(garbage()), x.view_as(garbage()), x.to(garbage())
    hp.manual_seed(0)
    for fill in (torch.nn.init.zeros_, torch.nn.init.normal_, lambda y: y.data.copy_(x)):
        fill(torch.nn.Parameter(hp.distribute_tensor(garbage(), GRID("dp", None))))
    hp.distribute_tensor(own(4, 3), GRID("dp", None))[:] = 0
    meet()
    with tempfile.TemporaryDirectory() as folder:
        path = f"{from_all(folder)[0]}/saved"
        hp.save({"x": x}, path)
        hp.load({"x": hp.distribute_tensor(garbage(), GRID("tp", None))}, path)
        meet()


@MPI.test
def test_a_thread_that_prefetches_need_not_keep_in_step():
    prefetch = functools.partial(hp.distribute_tensor, floats(4, seed=rank()), GRID("dp"))
    thread = threading.Thread(target=prefetch)
    thread.start()
    thread.join()
    meet()


@MPI.test_each([True, False])
def test_recomputation_raises_only_for_own_batches(is_reentrant):
    from torch.utils.checkpoint import checkpoint

    model = network("fully_shard")

    def run(x):
        checkpoint(model, torch.from_numpy(x).requires_grad_(), use_reentrant=is_reentrant).sum().backward()

    run(floats(4, 3))
    with refused() as caught:
        run(own(4, 3))
    traceback.clear_frames(caught.tb)  # in PyTorch 2.11 a checkpoint's hooks stay on for as long as its frame lives


@MPI.test
def test_traces_leave_the_comparison_out():
    x = hp.distribute_tensor(np.ones(77), GRID("tp"))
    with hp.trace() as trace, counting() as (_, collectives):
        x.full_tensor()
    assert [each.reason == replicas._REASON for each in collectives] == [True, False]
    assert len(trace.collectives) == 1


@MPI.test
def test_the_check_can_be_turned_off():
    model = network("input entry")
    meet()
    with pytest.MonkeyPatch.context() as patch, counting() as (digests, collectives):
        patch.setattr(current_transport(), "sampling", False)
        step(model, own(4, 3))
    assert not digests and all(each.reason != replicas._REASON for each in collectives)
