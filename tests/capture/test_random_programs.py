"""Compiled random programs give the bits and the traces of eager ones, as inputs, layouts, scalars and modes change."""

import contextlib
import functools
import random
import re

import numpy as np
import torch

import hyper_parallel as hp
from hyper_parallel.tools.layout_cases import laid_out
from tests.dispatch.test_random_programs import REFUSALS, Author, functions
from tests.support.compiling import compare
from tests.support.processes import Ranks
from tests.support.sweeps import EXHAUSTIVE

MODES = [contextlib.nullcontext, torch.no_grad, functools.partial(torch.autocast, "cpu")]
EXTRAS = [
    "{x} = {x} * scale",
    "{x} = {x} + scale if {y}.sum() > 0 else {x} - 1",
    "{x} = F.dropout({x}, 0.5, True)",
    "with F.no_grad(): {x} = {x} * 2",
]


def source_of(program, rng):
    """A function that also has scalars, branches and draws, and that returns some of its tensors."""
    names, lines = list(program.inputs), []
    for line in program.lines:
        lines.append(line)
        names += re.findall(r"^(t\d+) = ", line)
        if rng.random() < 0.25:
            lines.append(rng.choice(EXTRAS).format(x=rng.choice(names), y=rng.choice(names)))
    lines.append(f"return {', '.join(rng.sample(names, min(4, len(names))))},")
    return "\n    ".join([f"def step({', '.join(program.inputs)}, scale):", *lines])


def check_seed(seed):
    author = Author(seed, writes=seed % 3 > 0, any_key=True)
    drawn = author.program()
    source = source_of(drawn, random.Random(seed))
    layouts = [layout for _, layout in drawn.inputs.values()]
    others = [author.layout(x.shape) for x, _ in drawn.inputs.values()]

    def program(compile_):
        names, rng = functions("torch") | {"__name__": __name__}, np.random.default_rng(seed)
        exec(source, names)
        step, base = compile_(names["step"]), (layouts, 2, MODES[0])
        variant = [(others, 2, MODES[0]), (layouts, 0.5, MODES[0]), (layouts, 2, MODES[1 + seed % 2])][seed // 3 % 3]
        for placed, scale, mode in (base, base, variant, base, variant):
            leaves = [torch.tensor(rng.integers(-3, 4, x.shape) * 1.0).float() for x, _ in drawn.inputs.values()]
            pairs = zip([x.requires_grad_() for x in leaves], placed)
            inputs = [laid_out(x, layout) if layout else x.clone() for x, layout in pairs]
            yield from attempt(functools.partial(step, *inputs, scale), mode, inputs, leaves)

    try:
        return compare(program).replayed
    except Exception as error:
        raise AssertionError(f"Seed {seed}, in {layouts}:\n{source}") from error


def attempt(step, mode, inputs, leaves):
    """The results, their gradients, and what a write to each result then does to all the others."""
    try:
        with mode():
            results = step()
        yield results, inputs
        wholes = [x.exp().full_tensor() if isinstance(x, hp.DTensor) else x for x in results]
        if any(x.requires_grad for x in wholes):
            yield torch.autograd.grad(sum(x.float().sum() for x in wholes), leaves, allow_unused=True)
        with torch.no_grad():
            for x in results:
                x.mul_(2)
                yield [y * 1 for y in (*results, *inputs)]
    except (hp.LayoutError, RuntimeError) as error:
        assert REFUSALS.search(str(error)) or not isinstance(error, hp.LayoutError | hp.DataDependentError)
        yield str(error)[:30]


def check_all(first, count):
    count *= 20 if EXHAUSTIVE else 1
    assert sum(map(check_seed, range(first, first + count))) > count


def test_simulated():
    check_all(0, 18)


MPI, GLOO = Ranks(4, "mpiexec"), Ranks(4, "torchrun")


@MPI.test
def test_on_mpi():
    check_all(1000, 4)


@GLOO.test
def test_on_gloo():
    check_all(2000, 3)
