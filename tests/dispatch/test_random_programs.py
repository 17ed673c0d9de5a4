"""Random programs of views, writes, moves and arithmetic give the values and gradients of one device, run after run.

A program is Python source, which a failure prints. Its values are small multiples of a half, so that sums are exact
in any order, and ties and kinks fall where they do on one device.
"""

import math
import random
import re
from collections import Counter
from typing import NamedTuple

import numpy as np
import pytest

import hyper_parallel as hp
from hyper_parallel.base.dtypes import dtype_named
from hyper_parallel.tools.layout_cases import laid_out, layouts_of, source_of
from tests.support.frameworks import FRAMEWORKS, Tensors, mint, to_numpy, torch
from tests.support.processes import Ranks
from tests.support.samples import EXHAUSTIVE

pytestmark = pytest.mark.unmeasured

MESHES = (hp.Layout((2, 2), ("x", "y")), hp.Layout((4,), ("x",)))
SIZES = (1, 2, 3, 4, 5, 6)  # most leave shards uneven or empty
LENGTH, RUNS = 12, 3
REFUSALS = re.compile("its values are stale|would not reach its base")  # the two that docs/limits.md lists for views


def functions(framework):
    """What programs call, where the frameworks spell it differently."""

    def copy(x):
        return x.clone() if framework == "torch" else x.copy()

    def move(x, layout):
        """A moved tensor is a new one in row-major order, which PyTorch's `clone` alone would not give."""
        moved = x.redistribute(layout) if isinstance(x, hp.DTensor) else x
        return moved if moved is not x else copy(x.contiguous() if framework == "torch" else x)

    common = {"hp": hp, "move": move, "copy": copy}
    if framework == "numpy":
        return common | {
            "F": np,
            "permute": np.transpose,
            "concat": np.concatenate,
            "total": lambda x, dim: x.sum(dim, keepdims=True),
            "largest": lambda x, dim: x.max(dim, keepdims=True),
        }
    module = torch if framework == "torch" else mint
    return common | {
        "F": module,
        "permute": module.permute,
        "concat": module.cat,
        "total": lambda x, dim: module.sum(x, dim, True),
        "largest": lambda x, dim: module.amax(x, dim, True),
    }


class Program(NamedTuple):
    inputs: dict  # for each name, its value, and its layout or None for a plain tensor
    lines: list

    def __str__(self):
        inputs = [f"{name} = {x.tolist()}  # in {source_of(layout)}" for name, (x, layout) in self.inputs.items()]
        return "\n".join([*inputs, *self.lines])


class Author:
    """Draws a program line by line, and runs it in NumPy to know the shapes."""

    def __init__(self, seed, writes, any_key):
        self.rng, self.mesh = random.Random(seed), MESHES[seed % len(MESHES)]
        self.kinds = [self.view] * 4 + [self.compute] * 4 + [self.move] + [self.write] * (4 if writes else 0)
        self.any_key, self.values = any_key, {}
        self.bases = {}  # the tensor that each one may be a view of, or None for a broadcast, which is not written

    def program(self):
        rows, columns = self.rng.choices(SIZES, k=2)
        shapes = [(rows, columns), (rows, columns), self.rng.choice([(columns,), (columns, rows), (2, rows, columns)])]
        inputs = {}
        for shape, is_plain in zip(shapes, [False, False, self.rng.random() < 0.4]):
            value = np.reshape(self.rng.choices(range(-3, 4), k=math.prod(shape)), shape).astype(np.float32)
            name = f"t{len(inputs)}"
            inputs[name] = value, None if is_plain else self.layout(shape)
            self.values[name], self.bases[name] = value.copy(), name
        lines = []
        while len(lines) < LENGTH:
            names = list(self.values)
            line = self.rng.choice(self.kinds)(self.rng.choice(names + names[-2:] * 2))
            lines += [line] if line else []
        return Program(inputs, lines)

    def view(self, x):
        shape, rng = self.values[x].shape, self.rng
        size = math.prod(shape)
        rows = rng.choice([n for n in range(1, size + 1) if size % n == 0])
        views = [f"{x}[{self.key(shape)}]"] * 3 + [f"{x}.reshape({rng.choice([(size,), (rows, size // rows)])})"] * 2
        views += [f"permute({x}, {tuple(rng.sample(range(len(shape)), len(shape)))})"] * 2
        if len(shape) < 3 and rng.random() < 0.2:
            if rng.random() < 0.5:
                return self.define(f"F.broadcast_to({x}, {(2, *shape)})", base=None)
            views = [f"{x}[None]", f"{x}[..., None]"]
        return self.define(rng.choice(views), base=self.bases[x])

    def compute(self, x):
        shape, rng = self.values[x].shape, self.rng
        dim, y = rng.randrange(len(shape)), self.partner(shape) or x
        expressions = [
            *(f"{x} {sign} {other}" for sign in "+-*" for other in (y, self.scalar())),
            *(f"total({x}, {dim})", f"{x} @ permute({y}, (1, 0))", f"permute({x}, (1, 0)) @ {y}") * 2,
            *(f"2 - {x}", f"-{x}", f"abs({x})", f"copy({x})", f"F.where({x} > 0, {x}, {y})", f"{y} + {x}.sum()"),
            *(f"largest({x}, {dim})", f"{x}.cumsum({dim})", f"concat([{x}, {y}], {dim})"),
            f"{x}[{rng.choices(range(shape[0]), k=3)}]",
        ]
        return self.define(rng.choice(expressions), base=self.next_name())

    def move(self, x):
        layout = self.layout(self.values[x].shape)
        return self.define(f"move({x}, {source_of(layout)})", base=self.next_name())

    def write(self, x):
        if self.bases[x] is None:
            return None
        sign, key = self.rng.choice(["+=", "-=", "*=", "="]), self.key(self.values[x].shape)
        key = key if self.any_key else key.replace("::2", ":")
        if self.rng.random() < 0.5:
            key = None if sign != "=" else "..." if self.any_key else key
        source = self.partner(self.values[x].shape if key is None else self.evaluate(f"{x}[{key}]").shape)
        if source and self.bases[source] in (None, self.bases[x]):
            source = f"copy({source})"  # one device leaves an overlapping write undefined
        source = source if source and self.rng.random() < 0.7 else self.scalar()
        line = f"{x} {sign} {source}" if key is None else f"{x}[{key}] {sign} {source}"
        if not _is_exact(self.values[x]):
            return None
        exec(line, functions("numpy"), self.values)
        return line

    def define(self, expression, base):
        try:
            value = self.evaluate(expression)
        except ValueError:  # the shapes do not fit
            return None
        if value.size > 100 or not _is_exact(value):
            return None
        name = self.next_name()
        self.values[name], self.bases[name] = value, base
        return f"{name} = {expression}"

    def evaluate(self, expression):
        return eval(expression, functions("numpy"), self.values)

    def next_name(self):
        return f"t{len(self.values)}"

    def partner(self, shape):
        """A tensor that broadcasts to `shape`."""
        fitting = [
            name
            for name, x in self.values.items()
            if x.ndim <= len(shape) and all(n in (1, m) for n, m in zip(x.shape[::-1], shape[::-1])) and _is_exact(x)
        ]
        return self.rng.choice(fitting) if fitting else None

    def scalar(self):
        return self.rng.choice(["2", "-1", "0.5", "3.0"])

    def key(self, shape):
        """A subscript that leaves at least one dim and one element."""
        parts = []
        for size in shape:
            start = self.rng.randrange(size)
            parts.append(self.rng.choice([":", f"{start}:{self.rng.randint(start + 1, size)}", f"{start}::2"]))
        if len(shape) > 1 and self.rng.random() < 0.4:
            dim = self.rng.randrange(len(shape))
            parts[dim] = str(self.rng.randrange(-shape[dim], shape[dim]))
        return ", ".join(parts)

    def layout(self, shape):
        return self.rng.choice(list(filter(source_of, layouts_of(self.mesh, shape, dtype_named("float32")))))


def _is_exact(x):
    """Whether products of such values, and their sums, still fit in float32."""
    return np.abs(x).max() <= 100 and not (x * 4 % 1).any()


def execute(program, framework, inputs, left_out=frozenset()):
    """Run the lines, and read every tensor. Returns the whole values, and the lines and reads that were refused."""
    names, tensors, wholes, refused = functions(framework), dict(zip(program.inputs, inputs)), {}, set()
    names["read"] = lambda name, x: wholes.update({name: x.full_tensor() if isinstance(x, hp.DTensor) else x})

    def attempt(step, line):
        if step in left_out or not set(re.findall(r"\bt\d+", re.sub(r"^t\d+ = ", "", line))) <= set(tensors):
            return
        try:
            exec(line, names, tensors)
        except hp.LayoutError as error:
            if not REFUSALS.search(str(error)):
                raise
            refused.add(step)

    for number, line in enumerate(program.lines):
        attempt(number, line)
    for name in list(tensors):
        attempt(name, f"read({name!r}, {name})")
    return wholes, refused


def run(program, framework, distributed, gradients, left_out=frozenset()):
    """The value of every tensor after the program and the gradients of its inputs, by name, and what was refused."""
    make, found, refused = Tensors(framework), {}, set()
    values, layouts = zip(*program.inputs.values())

    def loss(leaves):
        inputs = [
            laid_out(x, layout) if distributed and layout else make.xp.clone(x) for x, layout in zip(leaves, layouts)
        ]
        wholes, steps = execute(program, framework, inputs, left_out)
        refused.update(steps)
        found.update({name: to_numpy(x).copy() for name, x in wholes.items()})
        weights = np.random.default_rng(0)
        return sum((x * make(weights.integers(1, 4, x.shape), np.float32)).sum() for x in wholes.values())

    leaves = list(map(make, values))
    if gradients:
        found.update({f"the gradient of t{i}": to_numpy(x) for i, x in enumerate(make.xp.gradients(loss, leaves))})
    else:
        loss(leaves)
    return found, refused


def has_gradients(program):
    try:
        run(program, "torch", distributed=False, gradients=True)
    except RuntimeError as error:
        assert "modified by an inplace operation" in str(error)
        return False
    return True


def check(program, framework, gradients):
    """Compare a program with one device, and return what was refused."""
    try:
        runs = [run(program, framework, distributed=True, gradients=gradients) for _ in range(RUNS)]
        refused = runs[0][1]
        expected, _ = run(program, framework, distributed=False, gradients=gradients, left_out=refused)
        for number, (found, steps) in enumerate(runs, 1):
            assert (steps, found.keys()) == (refused, expected.keys()), f"run {number} refuses {steps}, not {refused}"
            for name, wanted in expected.items():
                assert (found[name].shape, found[name].dtype) == (wanted.shape, wanted.dtype), f"{name} in run {number}"
                np.testing.assert_allclose(found[name], wanted, rtol=1e-5, atol=1e-3, err_msg=f"{name} in run {number}")
    except Exception as error:
        raise AssertionError(f"In {framework}, this differs from one device:\n{program}\n{error}") from error
    return refused


def check_seed(framework, seed):
    writes = framework != "mindspore" or seed % 4 < 2  # MindSpore's programs have either writes or gradients
    # On CPU, MindSpore's own `x[...] = y` parts x from its views, and it loses stepped writes to a strided view.
    program = Author(seed, writes, any_key=framework != "mindspore").program()
    gradients = has_gradients(program) if framework == "torch" else not writes
    refused = check(program, framework, gradients)
    return Counter(programs=1, gradients=gradients, lines=LENGTH, refused=len(refused))


def check_all(framework, first, count):
    count *= 20 if EXHAUSTIVE else 1
    seen = sum((check_seed(framework, seed) for seed in range(first, first + count)), Counter())
    assert seen["refused"] < 0.1 * seen["lines"]
    assert framework == "numpy" or seen["gradients"] >= 0.25 * seen["programs"]


COUNTS = {"numpy": 24, "torch": 24, "mindspore": 8}
MPI, GLOO = Ranks(4, "mpiexec"), Ranks(4, "torchrun")


@pytest.mark.parametrize("framework", FRAMEWORKS)
def test_simulated(framework):
    check_all(framework, 0, COUNTS[framework])


@pytest.mark.parametrize("framework", ["numpy", "torch"])
def test_what_is_refused_changes_nothing_else(framework):
    inputs = {"t0": (np.arange(30, dtype=np.float32).reshape(5, 6), MESHES[0]("x", "y"))}
    program = Program(inputs, ["t1 = t0.reshape((2, 15))", "t1 += 1", "t2 = t1 * 2", "t0 -= 1", "t3 = t1 + 1"])
    assert check(program, framework, gradients=False) == {4, "t1"}


@pytest.mark.parametrize("reduction", ["max", "min", "prod"])
def test_a_settled_tensor_can_be_written_before_backward(reduction):
    whole = MESHES[1](None)
    inputs = {"t0": (np.arange(3, dtype=np.float32), whole.with_partial("x", reduction))}
    assert not check(Program(inputs, [f"t1 = move(t0, {source_of(whole)})", "t1 *= 2"]), "torch", gradients=True)


def test_a_step_along_a_middle_dim_has_a_gradient_in_mindspore():
    inputs = {"t0": (np.arange(45, dtype=np.float32).reshape(3, 5, 3), MESHES[0](None, None, "x"))}
    assert not check(Program(inputs, ["t1 = t0[0, ::2]", "t2 = t0[1, 1:, ::2]"]), "mindspore", gradients=True)


@MPI.test_each(FRAMEWORKS)
def test_on_mpi(framework):
    check_all(framework, 1000, 4 if framework == "mindspore" else 8)


@GLOO.test
def test_on_gloo():
    check_all("torch", 2000, 6)
