"""A fresh optimizer gets its state in its parameters' layouts, and training goes on as if never stopped."""

import numpy as np
import pytest

import hyper_parallel as hp
from hyper_parallel.training.checkpoint import CheckpointError, load, save
from tests.support.frameworks import floats, ms, nn, to_numpy, torch

GRID = hp.Layout((2, 2), ("dp", "tp"))
SHAPES = {"first": (5, 5), "bias": (5,), "second": (5, 5), "scale": ()}
PLANS = {
    "plain": dict.fromkeys(SHAPES),
    "dp": {"first": GRID("dp", None), "bias": GRID("dp"), "second": GRID("dp", None), "scale": GRID()},
    "tp": {"first": GRID("tp", None), "bias": GRID(None), "second": GRID(None, "tp"), "scale": GRID()},
}


def made(plan, order=("first", "second"), named=False):
    model = torch.nn.Module()
    for seed, (name, layout) in enumerate(PLANS[plan].items()):
        value = torch.tensor(floats(*SHAPES[name], seed=seed))
        setattr(model, name, torch.nn.Parameter(value if layout is None else hp.distribute_tensor(value, layout)))
    groups = [
        [(n, getattr(model, n)) if named else getattr(model, n) for n in names] for names in (order, ("bias", "scale"))
    ]
    optimizer = torch.optim.AdamW([{"params": groups[0]}, {"params": groups[1], "weight_decay": 0.0}], 0.1)
    return model, optimizer, torch.optim.lr_scheduler.MultiStepLR(optimizer, [1, 3], 0.5)


def train(model, optimizer, schedule, steps=2):
    for _ in range(steps):
        optimizer.zero_grad()
        ((model.first * model.second + model.bias) * model.scale).sum().backward()
        optimizer.step()
        schedule.step()
    return np.concatenate([to_numpy(parameter).ravel() for parameter in model.parameters()])


@pytest.mark.parametrize(("before", "after"), [("dp", "tp"), ("plain", "tp"), ("tp", "plain")])
@pytest.mark.parametrize("spelling", ["objects", "dicts", "named dicts", "used dicts"])
def test_training_resumes_on_another_layout(before, after, spelling, tmp_path):
    # Only the optimizer itself, or names, can tell apart two parameters of one shape that it lists out of order.
    options = {"order": ("second", "first")} if spelling != "dicts" else {}
    options["named"] = spelling == "named dicts"
    old, new = made(before, **options), made(after, **options)
    train(*old)
    save({name: each.state_dict() for name, each in zip(("model", "optimizer", "schedule"), old)}, tmp_path)
    if spelling == "used dicts":
        train(*new, steps=1)
    state = dict(zip(("model", "optimizer", "schedule"), new))
    if spelling == "objects":
        assert load(state, tmp_path)["optimizer"] is new[1]
    else:
        loaded = load({name: each.state_dict() for name, each in state.items()}, tmp_path)
        new[1].load_state_dict(loaded["optimizer"])
        new[2].load_state_dict(loaded["schedule"])
    for parameter in new[0].parameters():
        moments = new[1].state[parameter]
        assert getattr(moments["exp_avg"], "layout", None) == parameter.layout
        assert type(moments["step"]) is torch.Tensor and moments["step"] == 2
    assert new[1].param_groups[0]["betas"] == (0.9, 0.999)
    np.testing.assert_allclose(train(*new), train(*old), rtol=1e-5, atol=1e-6)


def test_parameters_themselves_load_in_place(tmp_path):
    model, _, _ = made("tp")
    save({name: floats(*shape, seed=9) for name, shape in SHAPES.items()}, tmp_path)
    load(dict(model.named_parameters()), tmp_path)
    assert model.first.requires_grad and model.first.is_leaf
    np.testing.assert_array_equal(to_numpy(model.first), floats(5, 5, seed=9))


def test_an_optimizer_that_does_not_fit_is_named(tmp_path):
    model, optimizer, schedule = made("plain")
    save({"optimizer": optimizer}, tmp_path / "fresh")
    train(model, optimizer, schedule)
    save({"optimizer": optimizer}, tmp_path / "used")
    with pytest.raises(CheckpointError, match=r"lacks 'optimizer\.state\.0'"):
        load({"optimizer": optimizer}, tmp_path / "fresh")
    with pytest.raises(CheckpointError, match=r"groups of \[1, 2\] parameters, but the saved one had \[2, 2\]"):
        load({"optimizer": made("tp", order=("first",))[1]}, tmp_path / "used")
    with pytest.raises(CheckpointError, match="pass the optimizer itself"):
        load({"optimizer": made("tp")[1].state_dict()}, tmp_path / "used")


@pytest.mark.filterwarnings("ignore::hyper_parallel.FallbackWarning")  # how the step runs is not the subject
def test_a_mindspore_optimizer_resumes_on_another_layout(tmp_path):
    def made(spec):
        cell = nn.Dense(5, 3, weight_init=ms.Tensor(floats(3, 5)), bias_init="zeros")
        hp.shard_module(cell, GRID.mesh, {"weight": spec})
        return {"model": cell, "optimizer": nn.Adam(cell.trainable_params(), 0.1)}

    def stepped(state):
        cell, x = state["model"], ms.Tensor(floats(4, 5))
        _, grads = hp.value_and_grad(lambda: (cell(x) ** 2).sum(), cell.trainable_params())()
        state["optimizer"](grads)
        return to_numpy(cell.weight)

    old, new = made(("dp", None)), made((None, "tp"))
    stepped(old)
    save(old, tmp_path)
    load(new, tmp_path)
    np.testing.assert_allclose(stepped(new), stepped(old), rtol=1e-5)
