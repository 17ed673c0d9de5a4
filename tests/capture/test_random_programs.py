"""Compiled random programs give the bits and the traces of eager ones, as inputs, layouts, scalars and modes change."""

import contextlib
import functools
import itertools
import random
import re

import numpy as np
import torch

import hyper_parallel as hp
from hyper_parallel.layout import current_rank
from hyper_parallel.tools.layout_cases import laid_out
from tests.dispatch.test_random_programs import REFUSALS, Author, functions, has_gradients
from tests.support.compiling import compare, rewriting, without_code_generation
from tests.support.frameworks import ms, ops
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


def check_seed(seed, small_bytes=None, backend="eager"):
    author = Author(seed, writes=seed % 3 > 0, any_key=True)
    drawn = author.program()
    source = source_of(drawn, random.Random(seed))
    layouts = [layout for _, layout in drawn.inputs.values()]
    others = [author.layout(x.shape) for x, _ in drawn.inputs.values()]

    # Autograd refuses an overwritten operand only on the ranks that hold what was written, and the others would wait.
    differentiates = current_rank() is None or has_gradients(drawn)

    def program(compile_):
        names, rng = functions("torch") | {"__name__": __name__}, np.random.default_rng(seed)
        exec(source, names)
        step, base = compile_(names["step"]), (layouts, 2, MODES[0])
        variant = [(others, 2, MODES[0]), (layouts, 0.5, MODES[0]), (layouts, 2, MODES[1 + seed % 2])][seed // 3 % 3]
        for placed, scale, mode in (base, base, variant, base, variant):
            leaves = [torch.tensor(rng.integers(-3, 4, x.shape) * 1.0).float() for x, _ in drawn.inputs.values()]
            pairs = zip([x.requires_grad_() for x in leaves], placed)
            inputs = [laid_out(x, layout) if layout else x.clone() for x, layout in pairs]
            yield from attempt(functools.partial(step, *inputs, scale), mode, inputs, leaves if differentiates else [])

    try:
        with rewriting(small_bytes):
            tolerance = 0 if backend == "eager" else 1e-5
            return compare(program, backend=backend, tolerance=tolerance, is_rewritten=small_bytes is not None).replayed
    except Exception as error:
        raise AssertionError(f"Seed {seed}, in {layouts}:\n{source}") from error


def attempt(step, mode, inputs, leaves):
    """The results, their gradients, and what a write to each result then does to all the others."""
    try:
        with mode():
            results = step()
        yield results, inputs
        wholes = [x.exp().full_tensor() if isinstance(x, hp.DTensor) else x for x in results]
        if leaves and any(x.requires_grad for x in wholes):
            yield torch.autograd.grad(sum(x.float().sum() for x in wholes), leaves, allow_unused=True)
        with torch.no_grad():
            for x in results:
                x.mul_(2)
                yield [y * 1 for y in (*results, *inputs)]
    except (hp.LayoutError, RuntimeError) as error:
        assert REFUSALS.search(str(error)) or not isinstance(error, hp.LayoutError | hp.DataDependentError)
        yield str(error)[:30]


def check_all(first, count, check=check_seed):
    count *= 20 if EXHAUSTIVE else 1
    thresholds = itertools.cycle([None, 1000, None, 0, None, 16])  # with the passes merging all, none or some
    assert sum(map(check, range(first, first + count), thresholds)) > count


def check_mindspore_seed(seed, small_bytes):
    """Its programs have either writes or gradients, which are taken inside the step or around it."""
    writes = seed % 3 == 0
    author = Author(seed, writes, any_key=False)
    drawn = author.program()
    source = source_of(drawn, random.Random(seed)).replace("F.dropout", "dropout").replace("F.no_grad", "no_grad")
    layouts = [layout for _, layout in drawn.inputs.values()]
    others = [author.layout(x.shape) for x, _ in drawn.inputs.values()]

    def with_gradients(step):
        def loss(*inputs):
            results = step(*inputs)
            return sum(x.full_tensor().sum() if isinstance(x, hp.DTensor) else x.sum() for x in results), *results

        return hp.value_and_grad(loss, grad_position=range(len(layouts)), has_aux=True)

    def program(compile_):
        names, rng = functions("mindspore") | {"__name__": __name__}, np.random.default_rng(seed)
        names["dropout"] = lambda x, p, _: ops.dropout(x, p) if isinstance(x, hp.DTensor) else x
        exec(source, names := names | {"no_grad": ms._no_grad})
        step = names["step"]
        step = (
            compile_(step) if writes else with_gradients(compile_(step)) if seed % 2 else compile_(with_gradients(step))
        )
        base, variant = (layouts, 2), [(others, 2), (layouts, 0.5)][seed // 3 % 2]
        for placed, scale in (base, base, variant, base):
            leaves = [ms.Tensor(rng.integers(-3, 4, x.shape), ms.float32) for x, _ in drawn.inputs.values()]
            inputs = [laid_out(x, layout) if layout else x for x, layout in zip(leaves, placed)]
            try:
                yield step(*inputs, scale), inputs
            except hp.LayoutError as error:
                yield str(error)[:30]

    try:
        with rewriting(small_bytes):
            return compare(program, is_rewritten=small_bytes is not None).replayed
    except Exception as error:
        raise AssertionError(f"Seed {seed}, in {layouts}:\n{source}") from error


def test_simulated():
    check_all(0, 18)


def test_as_graphs():
    with without_code_generation() as graphs:
        for seed in range(3000, 3060 if EXHAUSTIVE else 3002):
            check_seed(seed, backend="inductor")
    assert graphs


def test_mindspore():
    check_all(0, 3, check_mindspore_seed)


MPI, GLOO = Ranks(4, "mpiexec"), Ranks(4, "torchrun")


@MPI.test
def test_on_mpi():
    check_all(1000, 4)


@MPI.test
def test_mindspore_on_mpi():
    check_all(0, 3, check_mindspore_seed)


@GLOO.test
def test_on_gloo():
    check_all(2000, 3)
