import copy

import pytest

import hyper_parallel as hp
from tests.support.frameworks import F, torch


def run(step):
    """A dry run of `step` on a float32[8@tp, 512]."""
    return hp.dry_run(lambda mesh: hp.randn((8, 512), mesh, [hp.Shard(0)], framework="torch"), step, {"tp": 2})


@pytest.mark.parametrize(
    ("name", "step"),
    [
        ("item", lambda x: x.sum().item()),
        ("item", lambda x: f"{x.sum():.2f}"),
        ("item", lambda x: torch.arange(torch.randn(3).argmax())),
        ("bool", lambda x: 1 if x.max() > 0 else 0),
        ("tolist", lambda x: x.tolist()),
        ("numpy", lambda x: x.numpy()),
        ("nonzero", lambda x: x.nonzero()),
        ("index", lambda x: x[x > 0]),
        ("masked_select", lambda x: x.to_local().masked_select(x.to_local() > 0)),
        ("unique", lambda x: torch.unique(x.to_local())),
        ("equal", lambda x: torch.equal(x.to_local(), x.to_local() + 1)),
    ],
)
def test_an_op_that_depends_on_the_data_says_so(name, step):
    with pytest.raises(
        hp.DataDependentError, match=rf"result of \w*{name}\w* at .*test_dry.py:\d+ depends on the data"
    ):
        run(step)


def test_small_constants_keep_their_values_until_data_reaches_them():
    def step(x):
        positions = torch.arange(6).reshape(2, 3)
        positions[1] += 10
        assert positions.T.tolist() == [[0, 13], [1, 14], [2, 15]]
        assert (positions > 13).nonzero().tolist() == [[1, 1], [1, 2]]
        assert f"{copy.deepcopy(torch.tensor(2.0)):.1f}" == "2.0"
        positions[0, 0] = x.to_local().argmax()
        with pytest.raises(hp.DataDependentError):
            positions[1].tolist()

    run(step)


def test_memory_follows_storage():
    def step(_):
        a = torch.empty(1000, 10)
        view = a.t()[2:].unsqueeze_(0)
        assert (view.shape, view.stride()[1:]) == ((1, 8, 1000), (1, 10))
        del a
        view.mul_(2)  # it keeps all 40,000 bytes
        torch.empty(10**6, device="meta").exp()
        for _ in range(3):
            torch.empty(5000, dtype=torch.int16)

    memory = run(step).memory
    assert (memory.parameters, memory.gradients, memory.activations, memory.peak) == (8192, 0, 50_000, 58_192)


def test_out_arguments_grow():
    def step(x):
        out = torch.empty(0)
        assert torch.exp(x.to_local(), out=out) is out
        assert out.shape == (4, 512)

    assert run(step).memory.activations == 8192


def test_inference_mode_counts_as_no_grad_does():
    def step(x):
        F.layer_norm(F.linear(x, x).reshape(8, 2, 4), (4,)).softmax(0)

    quiet, inferred = run(torch.no_grad()(step)), run(torch.inference_mode()(step))
    assert (inferred.memory, inferred.collectives) == (quiet.memory, quiet.collectives)


def test_real_tensors_and_the_generator_are_left_alone():
    counter, state, leaked = torch.zeros(3), torch.get_rng_state(), []

    def step(x):
        assert counter.sum().item() == 0
        counter[1:].add_(1)
        leaked.append(counter + torch.rand(()))
        with pytest.raises(hp.DataDependentError):
            counter.sum().item()

    run(step)
    assert counter.tolist() == [0, 0, 0]
    assert torch.equal(torch.get_rng_state(), state)
    assert f"{leaked[0]}" == "tensor(..., size=(3,), dtype=torch.float32)"
    with pytest.raises(RuntimeError, match="made in a dry run"):
        leaked[0] + 1


def test_gradients_through_whole_tensors_and_fallbacks():
    def step(x):
        x.requires_grad_()
        (x.full_tensor().sum() + torch.linalg.multi_dot([x.T, x]).sum()).backward()
        assert x.grad.layout == x.layout

    with pytest.warns(hp.FallbackWarning):
        report = run(step)
    assert (report.fallbacks, report.memory.gradients) == (["linalg_multi_dot"], 8192)


def test_a_mistake_in_shapes_is_not_blamed_on_the_data():
    with pytest.raises(RuntimeError, match="broadcast") as raised:
        run(lambda x: x.to_local()[torch.arange(2), torch.arange(3)])
    assert not isinstance(raised.value, hp.DataDependentError)


def test_a_tensor_on_the_meta_device_takes_a_hollow_operand():
    def step(_):
        found.extend([torch.empty(3, device="meta").copy_(torch.ones(3)), torch.ones(3).to("meta")])

    found = []
    hp.dry_run(lambda mesh: mesh, step, {"dp": 2})
    assert found and all(x.is_meta and x.shape == (3,) for x in found)


def test_a_real_model_with_plain_tensor_attributes_can_be_copied():
    model, copies = torch.nn.Linear(4, 4), []
    model.small, model.large = torch.arange(3), torch.ones(100, 100, requires_grad=True)
    report = hp.dry_run(lambda mesh: copy.deepcopy(model), lambda twin: copies.append(twin.small.tolist()), {"tp": 2})
    assert copies == [[0, 1, 2]] and report.memory.peak >= model.large.nbytes
    assert copy.deepcopy(model.large).sum() == 10000
