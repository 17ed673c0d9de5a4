"""MindSpore's own layouts, `shard` and ranks."""

import copy

import numpy as np
import pytest

import hyper_parallel as hp
from tests.support.frameworks import floats, mint, ms, nn, ops
from tests.support.processes import Ranks

RANKS = Ranks(4)
OURS = hp.Layout((2, 2), ("dp", "tp"))
X = floats(5, 3)


def theirs(*entries):
    return ms.Layout((2, 2), ("dp", "tp"))(*entries)


def dense():
    return nn.Dense(3, 3, ms.Tensor(floats(3, 3)), ms.Tensor(floats(3)))


@pytest.mark.parametrize("entries", [("dp", "tp"), ("None", ("tp", "dp")), (("tp", "None"), "None")])
def test_a_layout_keeps_its_axes_and_ranks(entries):
    layout = ms.Layout((2, 3), ("dp", "tp"), [5, 3, 1, 0, 2, 4])(*entries)
    written = ["tp" if entry == ("tp", "None") else entry for entry in entries]
    expected = hp.Layout((2, 3), ("dp", "tp"), [5, 3, 1, 0, 2, 4])(*written)
    assert hp.distribute_tensor(X, layout).layout == expected.with_shape(X.shape)


USES = {
    "scatter": lambda layout: hp.distribute_tensor(X, layout("dp", "tp"), src_rank=0).layout,
    "redistribute": lambda layout: hp.ones((5, 3), OURS("tp", "None")).redistribute(layout("dp", "tp")).layout,
    "from_local": lambda layout: hp.DTensor.from_local([X] * 4, layout("dp", "None")).layout,
    "arange": lambda layout: hp.arange(5, layout("tp")).layout,
    "custom_shard": lambda layout: hp.custom_shard(layout("dp", "None"), [layout("dp", "None")])(abs)(X).layout,
    "plan": lambda layout: hp.plan_redistribution(layout("dp", "None"), layout("None", "tp"), X.shape).elements,
    "collective": lambda layout: hp.collectives.all_reduce([X] * 4, layout, "tp")[0].tolist(),
    "module": lambda layout: hp.shard_module(dense(), layout, {"bias": layout("tp")}).bias.layout,
    "mesh": lambda layout: hp.fully_shard(dense(), layout).weight.layout,
    "input": lambda layout: hp.shard_module(nn.Tanh(), OURS, {":input": [layout("dp", "tp")]})(ms.Tensor(X)).layout,
}


@pytest.mark.parametrize("use", USES)
def test_a_layout_is_accepted_wherever_ours_is(use):
    assert USES[use](ms.Layout((2, 2), ("dp", "tp"))) == USES[use](OURS)


def test_an_interleaved_layout_is_refused():
    with pytest.raises(hp.LayoutError, match="Leave that axis out"):
        hp.distribute_tensor(X, ms.Layout((2, 2), ("dp", "interleaved_parallel"))("dp", "None"))


@RANKS.everywhere
def test_shard_splits_cells_functions_and_primitives():
    x, rows, columns = ms.Tensor(X), theirs("dp", "None"), theirs("None", "tp")
    cell = dense()
    cell.shard((rows,), parameter_plan={"self.weight": theirs("tp", "None")})
    matmul = ops.MatMul().shard(((1, 1), (1, 1))).shard((rows, columns))
    cases = [
        (cell(x), dense()(x), ("dp", "tp")),
        (ms.shard(dense(), (None,), (columns,))(x), dense()(x), ("None", "tp")),
        (ms.shard(ops.add, (rows, None))(x, x), x + x, ("dp", "None")),
        (matmul(x, x.T), x @ x.T, ("dp", "tp")),
        (ms.reshard(x, columns), x, ("None", "tp")),
    ]
    for found, expected, entries in cases:
        assert found.layout.alias_tensor_map == entries
        np.testing.assert_allclose(found.asnumpy(), expected.asnumpy(), 1e-5, 1e-5)
    assert copy.deepcopy(matmul)(x, x.T).shape == (5, 5)
    gradients = [hp.value_and_grad(lambda net=net: net(x).sum(), net.weight)()[1].asnumpy() for net in (cell, dense())]
    np.testing.assert_allclose(*gradients, 1e-5)


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda x: dense().shard(((2, 1),)), hp.LayoutError, r"Dense.shard got the strategy \(2, 1\).*ms.Layout"),
        (lambda x: dense().shard(theirs("dp", "None")), TypeError, "a tuple with a strategy for each"),
        (lambda x: dense().shard(None, parameter_plan={"wait": theirs("tp")}), hp.LayoutError, "nearest.*weight"),
        (lambda x: ms.shard(abs, (None, theirs("dp")))(x), hp.LayoutError, "2 strategies for 1 tensors"),
        (lambda x: ms.shard(abs, None, parameter_plan={"w": theirs("dp")}), TypeError, "needs a Cell"),
    ],
)
def test_a_strategy_that_cannot_be_followed_raises(call, error, message):
    with pytest.raises(error, match=message):
        call(ms.Tensor(X))


def test_strategies_that_split_nothing_or_are_mindspores_to_compile_change_nothing():
    cell, x = dense(), ms.Tensor(X)
    cell.shard(((1, 1),))
    hinted = ops.Abs().shard((theirs("dp", "None"),)).shard(((2, 1),))
    assert type(hinted) is ops.Abs and not isinstance(hinted(x), hp.DTensor)
    ms.set_auto_parallel_context(parallel_mode="semi_auto_parallel")
    try:
        cell.shard(((2, 1),))
        result = ops.Abs().shard((theirs("dp", "None"),))(x)
    finally:
        ms.reset_auto_parallel_context()
    assert not any(isinstance(each, hp.DTensor) for each in (result, cell.weight, cell(x)))


@RANKS.everywhere
def test_mindspore_knows_the_rank_of_the_process():
    from mindspore.communication import get_group_size, get_local_rank, get_local_rank_size, get_rank, init

    init()
    mint.distributed.init_process_group()
    rank, size = (0, 1) if hp.current_rank() is None else (hp.current_rank(), 4)
    assert get_rank() == get_local_rank() == mint.distributed.get_rank() == rank
    assert get_group_size() == get_local_rank_size() == mint.distributed.get_world_size() == size
    for collective in (ops.AllReduce(), mint.distributed.all_reduce, ms.communication.comm_func.all_reduce):
        with pytest.raises(hp.LaunchError, match=r"only msrun starts. Use hp.collectives"):
            collective(ms.Tensor(X))
