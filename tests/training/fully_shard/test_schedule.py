"""Gathers start ahead and reduce-scatters finish late. The `spoiler` fails any test that leaves one unfinished."""

import copy
import functools
import pickle

import numpy as np
import pytest

import hyper_parallel as hp
from hyper_parallel.layout import current_rank
from hyper_parallel.training.fully_shard.schedule import Schedule
from tests.support.frameworks import floats, ms, nn, ops, to_numpy, torch
from tests.support.processes import Ranks
from tests.support.sweeps import EXHAUSTIVE
from tests.training.fully_shard.test_fully_shard import LINE, batch

RANKS = Ranks(4)
BOTH = pytest.mark.parametrize("framework", ["torch", "mindspore"])
PAIR = hp.DeviceMesh((2,), ("dp",))
USUAL = [0, 1, 2, 3]


class Job:
    """Four layers, which each step calls along a route of its own. A route may also hold functions of the job."""

    def __init__(self, framework, mesh=None, recompute=None, **options):
        self.is_torch, self.mesh, self.notes = framework == "torch", mesh, []
        self.tensor = torch.tensor if self.is_torch else ms.Tensor
        self.model = (self._in_torch if self.is_torch else self._in_mindspore)(recompute)
        if mesh is not None:
            hp.fully_shard(self.model, mesh, **options)
        self.layers = list(self.model.layers)
        self.weights = list(self.model.parameters()) if self.is_torch else self.model.trainable_params()
        self.x = self.tensor(floats(5, 3)) if mesh is None else batch(self.tensor(floats(5, 3)), mesh)

    def follow(self, x, route, call=lambda layer, x: layer(x)):
        for stop in route:
            if callable(stop):
                changed = stop(self, x)
                x = x if changed is None else changed
            else:
                x = call(self.layers[stop], x).tanh()
        return (x * x).sum()

    def _in_torch(self, recompute):
        from torch.utils.checkpoint import checkpoint

        recomputed = functools.partial(checkpoint, use_reentrant=recompute == "reentrant")
        torch.manual_seed(0)
        model = torch.nn.Module()
        model.layers = torch.nn.ModuleList(torch.nn.Linear(3, 3, bias=number != 2) for number in USUAL)
        model.forward = functools.partial(self.follow, call=recomputed) if recompute else self.follow
        return model

    def _in_mindspore(self, recompute):
        model = nn.Cell()
        made = [(ms.Tensor(floats(3, 3, seed=number) / 2), ms.Tensor(floats(3)), number != 2) for number in USUAL]
        model.layers = nn.CellList([nn.Dense(3, 3, *each) for each in made])
        model.construct = self.follow
        for layer in model.layers if recompute else ():
            layer.recompute()
        return model

    def step(self, route=USUAL):
        """The loss and the gradients, by which the weights then change."""
        if self.is_torch:
            self.model.zero_grad()
            loss = self.model(self.x.detach().requires_grad_(), route)
            loss.backward()
            grads = [each.grad for each in self.weights]
            torch.optim.SGD(self.weights, 0.1).step()
        else:
            differentiated = (hp if self.mesh else ms).value_and_grad
            arguments = {"params" if self.mesh else "weights": self.weights, "grad_position": None}
            loss, grads = differentiated(lambda x: self.model(x, route), **arguments)(self.x)
            for weight, grad in zip(self.weights, grads):
                weight.set_data(weight - 0.1 * grad)
        return [to_numpy(each).copy() for each in (loss, *grads) if each is not None]

    def kinds(self, route=USUAL):
        with hp.trace() as traced:
            self.step(route)
        return [record.kind for record in traced.collectives if record.op == "fully_shard"]


def written(job, _):
    weight = job.layers[2].weight
    weight.data.mul_(0.5) if job.is_torch else ops.assign(weight, ms.Tensor(floats(3, 3)))


def written_locally(job, _):
    weight = job.layers[1].weight
    ranks = job.mesh and (job.mesh.rank_list if current_rank() is None else [None])
    with torch.no_grad():
        for shard in [weight.to_local(rank) for rank in ranks] if ranks else [weight]:
            shard.mul_(0.5)


def new_data(job, _):
    weight, data = job.layers[1].weight, job.tensor(floats(3, 3, seed=9))
    setattr(weight, "data", data) if job.is_torch else weight.set_data(data)


def frozen(job, _):
    job.layers[1].weight.requires_grad = False


def without_gradients(job, x):
    with torch.no_grad() if job.is_torch else ms._no_grad():
        y = job.layers[1](x)
    return x + y


def slope(job, x):
    if job.is_torch:
        return x + torch.autograd.grad(job.layers[1](x).sum(), x)[0]
    return x + ms.grad(lambda x: job.layers[1](x).sum())(ops.stop_gradient(x))


ROUTES = {
    "reversed": USUAL[::-1],
    "skipping": [0, 3],
    "stopping early": [0, 1],
    "repeating": [0, 1, 1, 2, 0, 3],
    "write": [0, 1, written, 2, 3],
    "new data": [0, new_data, 1, 2, 3],
    "no gradients": [0, without_gradients, 2, 3],
    "backward pass inside": [0, slope, 2, 3],
}
TORCH_ROUTES = {
    "write to a shard": [0, written_locally, 1, 2, 3],
    "freezing": [0, frozen, 1, 2, 3],
}


def all_steps(framework, mesh=None, without=None, **options):
    """Each route comes after the usual one, and in a full sweep once more after itself."""
    job, routes = Job(framework, mesh, **options), ROUTES | (TORCH_ROUTES if framework == "torch" else {})
    if options.get("recompute"):
        routes = {name: routes[name] for name in ("repeating", "write")}
    routes.pop(without, None)
    order = [(name, each) for name, route in routes.items() for each in (USUAL, route, route)[: 3 if EXHAUSTIVE else 2]]
    return [(name, job.step(route)) for name, route in order]


def assert_steps_agree(found, expected, **tolerances):
    assert len(found) == len(expected)
    for (name, ours), (_, theirs) in zip(found, expected):
        assert len(ours) == len(theirs), name
        for pair in zip(ours, theirs):
            np.testing.assert_allclose(*pair, err_msg=name, **tolerances)


@pytest.mark.parametrize(
    ("framework", "options"),
    [
        ("torch", {}),
        ("torch", {"reshard_after_forward": False}),
        ("torch", {"recompute": "reentrant"}),
        ("torch", {"recompute": True, "reshard_after_forward": False}),
        ("mindspore", {}),
        ("mindspore", {"recompute": True}),
    ],
    ids=str,
)
def test_no_route_changes_a_bit(framework, options, monkeypatch):
    found = all_steps(framework, PAIR, **options)
    assert_steps_agree(found, all_steps(framework, **options), rtol=1e-3, atol=1e-4)
    monkeypatch.setattr(Schedule, "_start_ahead", lambda *_: None)
    assert_steps_agree(found, all_steps(framework, PAIR, **options | {"reshard_after_forward": True}), rtol=0, atol=0)


@BOTH
def test_a_layer_computes_while_the_next_is_gathered_and_the_last_is_reduced(framework, spoiler):
    def look(_=None):
        seen.append(sorted(each.kind for each in spoiler.unfinished.values()))

    def watch(job, x):
        look()
        x.shards[0].register_hook(look)

    job, seen = Job(framework, PAIR), []
    job.step()
    job.step([0, watch, 1, watch, 2, watch, 3, watch])
    both = ["all_gather", "reduce_scatter"]
    assert seen == [["all_gather"]] * 3 + [[], [], both, both, both]


@BOTH
@pytest.mark.parametrize("recompute", [None, True])
@pytest.mark.parametrize(("reshard", "gathers"), [(True, [8, 8]), (None, [8, 7]), (False, [4])])
def test_layers_that_stay_gathered_save_their_second_gather(framework, recompute, reshard, gathers):
    job = Job(framework, PAIR, recompute, reshard_after_forward=reshard)
    for count in gathers:
        assert sorted(job.kinds()) == ["all_gather"] * count + ["reduce_scatter"] * 4


def test_reentrant_recomputation_gathers_ahead_too(spoiler):
    job, seen = Job("torch", LINE, "reentrant"), []
    job.step()
    job.layers[2].register_forward_hook(lambda *_: seen.append(len(spoiler.unfinished)))
    job.step()
    assert seen == [1, 1]


@pytest.mark.parametrize("options", [{}, {"param_dtype": "bfloat16"}])
def test_a_write_that_no_counter_sees_raises_if_the_gather_has_begun(options):
    def scale(factor):
        return lambda job, _: job.layers[1].weight.to_local(0).data.mul_(factor) is None or None

    job = Job("torch", PAIR, **options)
    for _ in range(2):
        job.step([0, scale(1), 1, 2, 3])
    with pytest.raises(hp.LayoutError, match=r"weight was written through \.data or NumPy"):
        job.step([0, scale(2), 1, 2, 3])


def test_a_kept_layer_follows_a_write_that_autograd_does_not_see():
    def run(job):
        x = job.x.detach().requires_grad_()
        first, second = job.model(x, USUAL), job.model(x, USUAL)
        written(job, None)
        (first + second).backward()
        return to_numpy(x.grad)

    np.testing.assert_allclose(run(Job("torch", LINE, reshard_after_forward=False)), run(Job("torch")), atol=1e-5)


@BOTH
@pytest.mark.parametrize("when", ["forward", "backward"])
def test_an_exception_leaves_nothing_under_way(framework, when, spoiler):
    def fail(*_):
        seen.append(len(spoiler.unfinished))
        raise KeyError("on purpose")

    def fail_later(job, x):
        x.shards[0].register_hook(fail)

    job, reference, seen = Job(framework, PAIR), Job(framework), []
    job.step()
    with pytest.raises((KeyError, RuntimeError), match="on purpose"):
        job.step([0, 1, fail if when == "forward" else fail_later, 2, 3])
    assert seen[0] > 0 and not spoiler.unfinished
    reference.step()
    assert_steps_agree([("after", job.step())], [("after", reference.step())], atol=1e-5)


def test_a_failed_wait_finishes_the_other_gathers_of_its_layer(spoiler, monkeypatch):
    job = Job("torch", LINE)
    job.layers[0].weight.requires_grad_(False)
    monkeypatch.setattr("hyper_parallel.training.fully_shard.gathering._ShardsNode", lambda *_: 1 / 0)
    with pytest.raises(ZeroDivisionError):
        job.step()
    assert len(spoiler.started) == 2 and not spoiler.unfinished


def test_generation_gathers_ahead_keeps_nothing_and_leaves_training_right(spoiler):
    job, reference, seen = Job("torch", LINE, reshard_after_forward=False), Job("torch"), []
    for mode in torch.no_grad, torch.inference_mode, torch.no_grad:
        with mode():
            route = [0, lambda *_: seen.append(len(spoiler.unfinished)), 1, 2, 3]
            torch.testing.assert_close(job.model(job.x, route).full_tensor(), reference.model(reference.x, USUAL))
    assert seen == [0, 1, 1]
    assert_steps_agree([("after", job.step())], [("after", reference.step())], atol=1e-5)


def test_a_brief_layer_does_not_hold_up_the_gather_after_it(spoiler):
    layers = torch.nn.Linear(3, 16), torch.nn.LayerNorm(16), torch.nn.Linear(16, 16), torch.nn.Linear(16, 16)
    model, seen = hp.fully_shard(torch.nn.Sequential(*layers), LINE), []
    model(torch.ones(1, 3))
    for layer in model:
        layer.register_forward_hook(lambda *_: seen.append(len(spoiler.unfinished)))
    for each in model, copy.deepcopy(model):
        each(torch.ones(1, 3))
    assert seen == [2, 1, 1, 0] + [0] * 4


def test_a_pickle_keeps_the_options():
    model = hp.fully_shard(torch.nn.Linear(3, 4), LINE, param_dtype="bfloat16", reshard_after_forward=False)
    model(torch.ones(1, 3))
    with hp.trace() as traced:
        result = pickle.loads(pickle.dumps(model))(batch(torch.ones(4, 3, requires_grad=True), LINE))
        result.backward(torch.ones_like(result))
    assert result.dtype == torch.bfloat16
    assert [record.kind for record in traced.collectives] == ["all_gather", "reduce_scatter"]


def test_the_simulator_catches_a_wait_that_is_removed(spoiler):
    job = Job("torch", LINE)
    job.step()
    spoiler.skips = lambda collective: collective.kind == "reduce_scatter"
    loss, *grads = job.step()
    assert np.isfinite(loss) and all(np.isnan(each).all() for each in grads)


def test_a_dry_run_counts_what_is_gathered_ahead_and_kept():
    def peak(**options):
        def build(mesh):
            model = torch.nn.Sequential(*(torch.nn.Linear(512, 512) for _ in range(12)))
            return hp.fully_shard(model, mesh, **options)

        def step(model):
            model(torch.ones(1, 512)).sum().backward()

        return hp.dry_run(build, step, {"dp": 64}).memory.peak / 2**20  # a layer is 1 MiB

    assert 4.5 < peak() < 6.5 and 12 < peak(reshard_after_forward=False) < 17


def test_mindspore_refuses_a_second_derivative_with_an_empty_rank():
    with pytest.raises(hp.LayoutError, match=r"fully sharded Dense while its input .* leaves a rank empty"):
        Job("mindspore", LINE).step([slope])


def test_a_number_of_ranks_is_refused():
    with pytest.raises(TypeError, match="must be True, False or None, but is 2"):
        hp.fully_shard(torch.nn.Linear(3, 3), LINE, reshard_after_forward=2)


@RANKS.test_each(["torch", "mindspore"])
def test_processes_stay_in_step_on_every_route(framework):
    mesh = hp.init_device_mesh("cpu", (4,), mesh_dim_names=("dp",))  # one rank has no rows, and no part of a weight
    without = "backward pass inside" if framework == "mindspore" else None
    assert_steps_agree(all_steps(framework, mesh, without), all_steps(framework, None, without), rtol=1e-3, atol=1e-4)
