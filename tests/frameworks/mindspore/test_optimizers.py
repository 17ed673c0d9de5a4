"""MindSpore's own optimizers on distributed parameters, against the same on one device."""

import random
import warnings

import numpy as np
import pytest

import hyper_parallel as hp
from hyper_parallel.dispatch.dispatcher import decisions
from tests.support.frameworks import Lazy, floats, ms, nn, ops
from tests.support.sweeps import EXHAUSTIVE

optim = Lazy("mindspore.experimental.optim")

GRID = hp.Layout((2, 2), ("dp", "tp"))
# Uneven, with empty shards, replicated, of one element, and plain.
SHAPES = {"uneven": (5, 3), "hollow": (1, 3), "copied": (3,), "single": (1,), "plain": (2,)}
LAYOUTS = {"uneven": GRID("tp", "dp"), "hollow": GRID("tp", "None"), "copied": GRID("None"), "single": GRID("dp")}
OTHER = {"uneven": hp.Layout((3,), ("x",))("None", "x"), "hollow": hp.Layout((3,), ("x",))("None", "x")}


def tensors(layouts, seed):
    values = {name: ms.Tensor(floats(*shape, seed=seed)) for name, shape in SHAPES.items()}
    return tuple(hp.distribute_tensor(x, layouts[name]) if name in layouts else x for name, x in values.items())


def parameters(layouts):
    return [ms.Parameter(x, name) for name, x in zip(SHAPES, tensors(layouts, 0))]


def groups(params, **first):
    return [{"params": params[:2], **first}, {"params": params[2:]}]


def decay():
    return nn.ExponentialDecayLR(0.1, 0.5, 2)


MAIN = {
    "SGD": lambda p: nn.SGD(p, [0.1, 0.05, 0.2, 0.1], momentum=0.9, dampening=0.1, weight_decay=0.1, loss_scale=4.0),
    "Momentum": lambda p: nn.Momentum(groups(p, lr=decay(), weight_decay=0.1), 0.1, 0.9, use_nesterov=True),
    "Adam": lambda p: nn.Adam(p, decay(), weight_decay=0.1, loss_scale=8.0),
    "AdamWeightDecay": lambda p: nn.AdamWeightDecay(groups(p, lr=0.2, weight_decay=decay()), decay()),
    "optim.AdamW": lambda p: optim.AdamW(groups(p, lr=0.2, amsgrad=True), 0.1),
    "optim.SGD": lambda p: optim.SGD(groups(p, maximize=True), 0.1, momentum=0.9, weight_decay=0.1, nesterov=True),
}
OTHERS = {
    "amsgrad": lambda p: nn.Adam(p, 0.1, use_amsgrad=True),
    "centered": lambda p: nn.RMSProp(p, momentum=0.5, centered=True),
    **{
        name: lambda p, name=name: getattr(nn, name)(p)
        for name in ("AdaMax", "Adadelta", "Adagrad", "ASGD", "FTRL", "ProximalAdagrad", "RMSProp", "Rprop")
    },
    **{
        f"optim.{name}": lambda p, name=name: getattr(optim, name)(p, 0.1)
        for name in ("Adadelta", "Adagrad", "Adam", "Adamax", "ASGD", "NAdam", "RAdam", "RMSprop", "Rprop")
    },
}
NOT_ELEMENTWISE = {
    "Lamb": lambda p: nn.Lamb(p, 0.1, weight_decay=0.1),
    "LARS": lambda p: nn.LARS(nn.Momentum(p, 0.1, 0.9)),
    "offload": lambda p: nn.Adam(p, 0.1, use_offload=True),
}


def trained(optimizer, layouts, steps=(1, 2, 3)):
    for step in steps:
        optimizer(tensors(layouts, step))
    return optimizer


def assert_same_state(found, wanted):
    found, wanted = found.state_dict(), wanted.state_dict()
    assert found.keys() == wanted.keys()
    for name, x in found.items():
        expected = wanted[name].asnumpy()
        np.testing.assert_allclose(x.asnumpy(), expected, rtol=1e-4, atol=1e-6, equal_nan=False, err_msg=name)
        if name == "copied" and isinstance(x, hp.DTensor):
            assert len({x.to_local(rank).asnumpy().tobytes() for rank in range(4)}) == 1


# Each of `nn`'s has a kernel of its own. The experimental ones are made of the same few ops, and are slow to compile.
COMPOSED = [name for name in OTHERS if name.startswith("optim.")]
LEFT_OUT = [] if EXHAUSTIVE else random.Random(0).sample(COMPOSED, 6)


@pytest.mark.parametrize("name", [name for name in MAIN | OTHERS if name not in LEFT_OUT])
def test_steps_match_one_device_and_move_nothing(name):
    make = (MAIN | OTHERS)[name]
    optimizer = make(parameters(LAYOUTS))
    with hp.trace() as traced:
        trained(optimizer, LAYOUTS)
    assert not traced.collectives
    assert_same_state(optimizer, trained(make(parameters({})), {}))
    for key, x in optimizer.state_dict().items():
        owner = key.rpartition(".")[2]
        if owner in LAYOUTS:
            assert x.layout == LAYOUTS[owner].with_shape(SHAPES[owner]), key


@pytest.mark.filterwarnings("error::hyper_parallel.CompileWarning")
@pytest.mark.parametrize("name", [*MAIN, *OTHERS] if EXHAUSTIVE else ["Adam", "optim.AdamW"])
def test_a_compiled_step_matches_an_eager_one(name):
    make, steps = (MAIN | OTHERS)[name], range(14 if EXHAUSTIVE and name != "SGD" else 4)  # which has 4 rates
    optimizer = make(parameters(LAYOUTS))
    step = trained(hp.compile(lambda gradients: optimizer(gradients)), LAYOUTS, steps)
    assert_same_state(optimizer, trained(make(parameters(LAYOUTS)), LAYOUTS, steps))
    assert step.compile_statistics.replayed == len(steps) - 1


@pytest.mark.parametrize("name", NOT_ELEMENTWISE)
def test_other_optimizers_match_one_device_or_fail_as_it_does(name):
    def outcome(layouts):
        with warnings.catch_warnings():
            warnings.simplefilter("ignore", hp.FallbackWarning)
            return trained(NOT_ELEMENTWISE[name](parameters(layouts)), layouts)

    try:
        wanted = outcome({})
    except RuntimeError:  # no CPU kernel
        with pytest.raises(RuntimeError):
            outcome(LAYOUTS)
    else:
        assert_same_state(outcome(LAYOUTS), wanted)


@pytest.mark.parametrize("layouts", [{}, {"uneven": GRID("dp", "None").with_partial("tp"), "plain": GRID("tp")}])
def test_gradients_may_lie_otherwise(layouts):
    found = trained(nn.Adam(parameters(LAYOUTS), 0.1), layouts)
    assert_same_state(found, trained(nn.Adam(parameters({}), 0.1), {}))


def test_gradients_in_the_wrong_order_are_refused():
    with pytest.raises(ValueError, match="in the order of the optimizer's parameters"):
        nn.Adam(parameters(LAYOUTS))(tensors(LAYOUTS, 1)[::-1])


@pytest.mark.parametrize("name", ["Adam", "optim.AdamW"])
def test_an_optimizer_built_before_sharding_is_refused(name):
    model = nn.SequentialCell(nn.Dense(3, 4), nn.Dense(4, 2))
    optimizer = MAIN[name](model.trainable_params())
    hp.shard_module(model, GRID.mesh, {"0.weight": ("tp", "None")})
    _, gradients = hp.value_and_grad(model, model.trainable_params())(ms.Tensor(floats(2, 3)))
    with pytest.raises(hp.LayoutError, match="build the optimizer after"):
        optimizer(gradients)
    with pytest.raises(hp.LayoutError, match="build the optimizer after"):
        hp.value_and_grad(model, optimizer.parameters)


@pytest.mark.parametrize("name", ["Adam", "amsgrad", "AdaMax", "FTRL", "ProximalAdagrad", "optim.Rprop"])
def test_a_parameter_without_dims_is_updated(name):
    def run(place):
        weight = ms.Parameter(place(2.0), "weight")
        optimizer = (MAIN | OTHERS)[name]([weight])
        for gradient in (-1.0, -0.5, 3.0):
            optimizer((place(gradient),))
        return weight

    found = run(lambda x: hp.distribute_tensor(ms.Tensor(x), GRID()))
    wanted = run(lambda x: ms.Tensor([x])).item()  # on one device, several of these kernels need a dim
    assert found.shape == () and wanted != 2
    assert [found.to_local(rank).item() for rank in range(4)] == pytest.approx([wanted] * 4)


def test_a_scheduler_drives_an_experimental_optimizer():
    def run(layouts):
        optimizer = optim.SGD(parameters(layouts), 0.1)
        scheduler = optim.lr_scheduler.StepLR(optimizer, 1, 0.5)
        for step in (1, 2, 3):
            trained(optimizer, layouts, [step])
            scheduler.step()
        return optimizer

    assert_same_state(run(LAYOUTS), run({}))


@pytest.mark.parametrize("name", ["Adam", "AdamWeightDecay", "optim.AdamW"])
def test_a_checkpoint_resumes_on_another_mesh(name, tmp_path):
    hp.save({"optimizer": trained(MAIN[name](parameters(LAYOUTS)), LAYOUTS, [1, 2])}, tmp_path / "saved")
    resumed = hp.load({"optimizer": MAIN[name](parameters(OTHER))}, tmp_path / "saved")["optimizer"]
    assert_same_state(trained(resumed, OTHER, [3]), trained(MAIN[name](parameters({})), {}))


def test_many_steps_do_not_grow_the_cache():
    steps = 1000 if EXHAUSTIVE else 100
    x = hp.distribute_tensor(ms.Tensor(floats(3)), hp.Layout((2,), ("x",))("x"))
    optimizer = nn.Adam([ms.Parameter(x, "x")], np.linspace(0.1, 0.01, steps + 1).tolist(), weight_decay=0.1)
    optimizer((x,))
    size = len(decisions)
    for _ in range(steps):
        optimizer((x,))
    assert (len(decisions), optimizer.global_step.item()) == (size, steps + 1)


CLIPS = {
    "global": (lambda x, limit: ops.clip_by_global_norm(x, limit), 2),
    **{
        f"{order}-norm": (lambda x, limit, order=order: ops.clip_by_norm(x, limit, order), 2)
        for order in (2.0, 4, float("inf"))
    },
    "value": (lambda x, limit: ops.clip_by_value(x, -limit, limit), 0),
}


@pytest.mark.parametrize(("limit", "dtype"), [(0.5, "float32"), (100.0, "float32"), (0.5, "float16")])
@pytest.mark.parametrize("name", CLIPS)
def test_clipping_takes_at_most_a_collective_for_each_axis(name, limit, dtype):
    clip, most = CLIPS[name]
    given, plain = ([x.astype(getattr(ms, dtype)) for x in tensors(each, 1) * 2] for each in (LAYOUTS, {}))
    with hp.trace() as traced:
        clipped = clip(given, limit)
    axes = [axis for each in traced.collectives for axis in each.axes]
    assert len(axes) == len(set(axes)) == most
    for x, found, wanted in zip(given, clipped, clip(plain, limit), strict=True):
        np.testing.assert_allclose(found.asnumpy(), wanted.asnumpy(), rtol=10 * np.finfo(dtype).eps)
        assert (found.shape, found.dtype) == (wanted.shape, wanted.dtype)
        if isinstance(x, hp.DTensor):
            assert found.layout == x.layout


def test_a_compiled_step_on_plain_tensors_still_works():
    def step(optimizer):
        def run(gradients):
            return optimizer(ops.clip_by_global_norm(ops.clip_by_norm(gradients, 2.0), 1.0))

        return run

    compiled, eager = (nn.SGD(parameters({})) for _ in range(2))
    ms.jit(step(compiled), fullgraph=True)(tensors({}, 1))
    step(eager)(tensors({}, 1))
    assert_same_state(compiled, eager)


def test_a_norm_that_is_not_finite_is_reported():
    x = hp.distribute_tensor(ms.Tensor([1.0, 2.0, np.nan]), GRID("tp"))
    with pytest.raises(RuntimeError, match="non-finite"):
        ops.clip_by_norm(x, 1.0, error_if_nonfinite=True)


@pytest.mark.parametrize("options", [{}, {"beta1": 0.0, "weight_decay": 0.1, "scale_parameter": False}], ids=str)
def test_adafactor_moves_only_its_statistics(options):
    found, wanted = (trained(nn.AdaFactor(parameters(layouts), **options), layouts) for layouts in (LAYOUTS, {}))
    assert_same_state(found, wanted)
    large = hp.distribute_tensor(ms.Tensor(floats(101, 60)), GRID("tp", "dp"))
    with hp.trace() as traced:
        nn.AdaFactor([ms.Parameter(large, "large")], **options)((large,))
    assert traced.bytes < 4 * 4 * (101 + 60)
