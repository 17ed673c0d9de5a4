"""A compiled step never gives a stale answer, whatever has changed since it was recorded."""

import collections
import contextvars
import dataclasses
import functools
import itertools
import os
import random
import time
import types

import numpy as np
import pytest
import torch
from torch import nn

import hyper_parallel as hp
from hyper_parallel.capture import compiled, state
from tests.support.compiling import LAYOUT, compare, spread

SCALE = 1.0
CONFIG = types.ModuleType("config")
FACTOR = contextvars.ContextVar("factor", default=1)
TWOS, COUNT = itertools.repeat(2), np.zeros(1)


def scaled(x):
    return x * SCALE


class Holder:
    shared = 1

    def __init__(self):
        self.own, self.unread = 1, 0

    @property
    def total(self):
        return self.own + self.shared


class Slotted:
    __slots__ = ("value",)


@dataclasses.dataclass
class Options:
    power: int = 1


def _global(patch):
    return lambda x: scaled(x), lambda n: patch.setitem(globals(), "SCALE", n / 2)


def _closure(_):
    factor = 1

    def change(n):
        nonlocal factor
        factor = n

    return lambda x: x * factor, change


def _attribute(_):
    holder = Holder()
    return lambda x: x * holder.total, functools.partial(setattr, holder, "own")


def _class_attribute(patch):
    holder = Holder()
    return lambda x: x * holder.total, functools.partial(patch.setattr, Holder, "shared")


def _named_attribute(_):
    holder, name = Holder(), "late" + "st"
    return lambda x: x * getattr(holder, name, 7), functools.partial(setattr, holder, name)


def _slot(_):
    holder = Slotted()
    return lambda x: x * holder.value, functools.partial(setattr, holder, "value")


def _module_attribute(patch):
    return lambda x: x * CONFIG.factor, lambda n: patch.setattr(CONFIG, "factor", n, raising=False)


def _nested_item(_):
    table = {"a": [collections.deque([0]), Options()]}
    return lambda x: x * table["a"][0][-1] * table["a"][1].power, lambda n: table["a"][0].__setitem__(0, n)


def _key(_):
    table = {}
    return lambda x: x * next(iter(table)), lambda n: (table.clear(), table.update({n: None}))


def _array(_):
    values = np.ones(4, np.float32)
    return lambda x: x * torch.tensor(values) * float(values[0]), values.fill


def _mask(_):
    values = np.ma.masked_array(np.arange(4.0), [False] * 4)
    return lambda x: x * float(values.sum()), lambda n: values.mask.__setitem__(..., np.arange(4) == n)


def _default(_):
    def step(x, factor=1):
        return x * factor

    return step, lambda n: setattr(step, "__defaults__", (n,))


def _tensor(_):
    box = [None]
    return lambda x: x * box[0], lambda n: box.__setitem__(0, torch.full((n % 2 * 3 + 1,), float(n)))


def _tag(_):
    weight = spread(3, 4)
    return lambda x: x * weight * weight.rate, functools.partial(setattr, weight, "rate")


def _context_variable(_):
    return lambda x: x * FACTOR.get(), FACTOR.set


def _environment(patch):
    return lambda x: x * int(os.environ["FACTOR"]), lambda n: patch.setenv("FACTOR", str(n))


def _learning_rate(_):
    optimizer = torch.optim.SGD([torch.zeros(1)], lr=1)
    return lambda x: x * optimizer.param_groups[0]["lr"], lambda n: optimizer.param_groups[0].update(lr=n)


def _training_flag(_):
    model = nn.Sequential(nn.Dropout(0.5))
    return model, lambda n: model.train(n % 2 == 0)


def _hook(_):
    model = nn.Sequential(nn.Identity())
    return model, lambda n: model[0].register_forward_hook(lambda _, __, y: y + n)


def _parameter_layout(_):
    model = hp.shard_module(nn.Linear(4, 3), LAYOUT.mesh, {})
    weight = model.weight.detach()

    def change(n):
        moved = weight.redistribute(LAYOUT(*[("tp", None), (None, "tp")][n % 2]))
        vars(model)["_parameters"]["weight"] = nn.Parameter(moved, requires_grad=n > 2)

    return model, change


PLACES = [
    *(_global, _closure, _attribute, _class_attribute, _named_attribute, _slot, _module_attribute, _nested_item, _key),
    *(_array, _mask, _default, _tensor, _tag, _context_variable, _environment, _learning_rate, _training_flag),
    *(_hook, _parameter_layout),
]


@pytest.mark.parametrize("place", PLACES, ids=lambda place: place.__name__)
def test_a_change_is_noticed(place, monkeypatch):
    def program(compile_):
        function, change = place(monkeypatch)
        step = compile_(function)
        for n in (2, 3, 2):
            change(n)
            yield from (step(spread(3, 4)) for _ in range(3))

    assert compare(program, places=False).replayed >= 5


def test_arguments_are_told_apart():
    def program(compile_):
        step = compile_(lambda x, y, a=1, **more: (x * a, x is y, y.shape, getattr(y, "tag", 0), more))
        x, whole, tagged = spread(3, 4), torch.ones(3, 4), torch.ones(3, 4)
        tagged.tag = 5
        calls = [(x, x), (x, spread(3, 4)), (x, spread(5, 4)), (spread(3, 4, layout=(None, "dp")), x), (x, tagged)]
        calls += [(whole.long(), x, a) for a in (1, 1.0, True)] + [(x, whole, a) for a in (0.0, -0.0, float("nan"))]
        for args in calls:
            yield from (step(*args) for _ in range(2))
        yield from (step(x, x, **{"not a name": Options(power)}) for power in (1, 2, 2))

    assert compare(program) == compiled.Statistics(replayed=12, recorded=13)


def test_what_the_step_does_not_name_or_only_passes_on_needs_no_new_recording(monkeypatch):
    def program(compile_):
        holder, batch = Holder(), {}
        step = compile_(lambda: batch["x"] * holder.own)
        for n in range(4):
            monkeypatch.setitem(globals(), "own", n)  # a global that only shares an attribute's name
            holder.unread, batch["x"] = n, spread(3, 4)
            yield step()

    assert compare(program) == compiled.Statistics(replayed=3, recorded=1)


MODES = [torch.no_grad, torch.inference_mode, functools.partial(torch.autocast, "cpu"), torch.enable_grad]


@pytest.mark.parametrize("inner", MODES, ids=["no_grad", "inference", "autocast", "enable_grad"])
def test_modes_count_outside_the_step_and_are_entered_inside(inner):
    def program(compile_):
        weight = spread(4, 2, layout=(None, "tp")).requires_grad_()

        @compile_
        def step(x):
            with inner():
                first = x @ weight
                with torch.autocast("cpu", enabled=False):
                    second = x @ weight
            return first, second, x @ weight

        for outer in MODES * 2:
            x = spread(3, 4, layout=("dp", None))
            with outer():
                yield step(x)

    assert compare(program).replayed == 4


def test_strict_mode_still_refuses():
    step, x = hp.compile(lambda x: x.exp() @ x.t().exp().cumsum(0)), spread(4, 4)
    step(x)
    with hp.strict(), pytest.raises(hp.LayoutError, match="strict"):
        step(x)


def test_stores_are_replayed():
    def program(compile_):
        holder, log, last = Holder(), [], None

        @compile_
        def step(x, given):
            nonlocal last
            holder.result, last = {"y": x * 2}, x + 1
            vars(holder).pop("own", None)
            given.append(x - 1)
            log.append(x * 3)
            stacked = torch.stack(log)
            log.clear()
            return stacked

        for _ in range(5):
            given, holder.own = [], 1
            yield step(spread(3, 4), given), given, vars(holder), log, last

    assert compare(program).replayed == 3


def _draws(x):
    return x * random.random()


def _draws_from(x, generator=np.random.default_rng(0)):  # noqa: B008
    return x * 0 * generator.random()


def _seeds(x):
    torch.manual_seed(0)
    return x + torch.rand(4)


def _assigns(x):
    global SCALE
    SCALE = SCALE + 0.0
    return x


def _catches(x):
    try:
        return x @ x
    except RuntimeError:
        return x


def _offloads(x):
    with torch.autograd.graph.save_on_cpu():
        return x * x


def _tags(x):
    y = x + 1
    y.tag = 1
    return y


def _shares(x):
    grads, y = [], x.detach().requires_grad_()
    y.register_hook(grads.append)
    return grads


OBSTACLES = {
    "generator random": _draws,
    "draws from the generator .*__defaults__": _draws_from,
    "calls manual_seed": _seeds,
    "assigns to SCALE": _assigns,
    "catches an exception": _catches,
    "hooks for saved tensors": _offloads,
    "attribute tag": _tags,
    "shares an object": _shares,
    "uses time": lambda x: x * (time.time() > 0),
    "iterator": lambda x: x * next(TWOS),
    "not seen to make": lambda x: x * torch.from_numpy(np.ones(4, np.float32)),
    "memory to other code": lambda x: x * float(torch.ones(1).numpy()[0]),
    "makes a Generator": lambda x: x + torch.rand(4, generator=torch.Generator()),
    "writes to a NumPy array": lambda x: x * float(np.add(COUNT, 1, out=COUNT)[0] % 1),
}


@pytest.mark.parametrize("cause", OBSTACLES)
def test_what_cannot_be_replayed_runs_eagerly_and_warns_once(cause):
    def program(compile_):
        random.seed(0)
        step = compile_(OBSTACLES[cause])
        yield from (step(spread(3, 4)) for _ in range(10))

    found = compare(program, warns=cause if "NumPy" not in cause else "COUNT changed")
    assert found.replayed == 0 and found.eager > 0


def test_a_changing_scalar_warns_once_and_stops_the_recording():
    def program(compile_):
        step, x = compile_(lambda x, rate: x * rate), spread(3, 4)
        yield from (step(x, rate=n / 2) for n in range(30))
        yield from (step(x, rate=0.25) for _ in range(3))
        assert not hasattr(step, "cache") or len(step.cache.recordings) <= compiled.MOST_RECORDINGS

    found = compare(program, warns=r"8 times in a row, last because rate changed from 3\.5 to 4\.0")
    assert found == compiled.Statistics(replayed=1, recorded=9, eager=23)


def test_the_cache_is_bounded():
    step = hp.compile(lambda x: x + 1)
    with pytest.warns(hp.CompileWarning, match="over 16 recordings, the last because args.0. changed") as caught:
        for size in sorted([*range(20)] * 2):
            assert torch.equal(step(torch.zeros(size)), torch.ones(size))
    assert len(caught) == 1 and len(step.cache.recordings) == compiled.MOST_RECORDINGS


def test_too_much_state_is_not_searched(monkeypatch):
    monkeypatch.setattr(state, "MOST_OBJECTS", 50)
    rows = [[n] for n in range(99)]
    with pytest.warns(hp.CompileWarning, match="over 50 objects, such as rows"):
        assert hp.compile(lambda x: x + rows[1][0])(torch.zeros(())) == 1


def test_bad_arguments():
    with pytest.raises(ValueError, match="no backend 'fast'"):
        hp.compile(abs, backend="fast")
    with pytest.raises(TypeError, match="backend="):
        hp.compile("eager")
    with pytest.raises(TypeError, match="numpy"):
        hp.compile(backend="eager")(abs)(hp.distribute_tensor(np.ones(4), LAYOUT("dp")))


def test_containers_of_any_kind_are_made_again():
    def step(x):
        kinds = collections.deque([x + 1], 3), collections.defaultdict(list, y=x * 2), {1, 2}, slice(1, None)
        return *kinds, kinds[0].maxlen, kinds[1].default_factory, Options(x - 1)

    assert compare(lambda compile_: map(compile_(step), [spread(3, 4) for _ in range(3)])).replayed == 2
