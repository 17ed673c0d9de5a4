"""The passes that drop, merge and overlap collectives: as pure functions, and in steps whose bits they must keep."""

import numpy as np
import pytest
import torch

import hyper_parallel as hp
from hyper_parallel.base import dtype_named
from hyper_parallel.capture import Compute, Value, passes
from hyper_parallel.capture.passes import Load, Start, Transfer, Wait
from hyper_parallel.launch.world import current_transport
from hyper_parallel.plan.planner import plan_move
from hyper_parallel.tensor import Why
from tests.support.compiling import LAYOUT, compare, rewriting, spread
from tests.support.processes import Ranks

MPI, GLOO = Ranks(4, "mpiexec"), Ranks(4, "torchrun")
LINE = hp.Layout((4,), ("tp",))
SIZES = {"small": 8, "large": 1 << 20, "huge": 1 << 25}


def nodes_of(program):
    """The nodes of lines such as "a = gather small x" and "b = f a x", and the names of their values."""
    values, nodes = {}, []
    for number, line in enumerate(program.split("; ")):
        name, _, verb, *operands = line.split()
        reads = [values.setdefault(each, Value()) for each in operands if each not in SIZES]
        result = values.setdefault(name, Value())
        if verb == "f":
            nodes.append(Compute(np.add, tuple(reads), {}, result))
            continue
        whole = LINE(None).with_shape((SIZES[operands[0]],))
        terms = whole.with_pending([(whole.mesh.axes[0], "sum")])
        plan = plan_move(LINE("tp").with_shape(whole.shape) if verb == "gather" else terms, whole)
        dtype = dtype_named("int32" if verb == "count" else "float32")
        load = Load(number, reads, [result], plan, Why("test", ""), dtype, None)
        nodes.append(passes.transfer(None, [load], Compute(np.add)))
    return nodes, values


def outline(nodes, values):
    names, marks = {value: name for name, value in values.items()}, {Transfer: "[{}]", Start: "[{}", Wait: "{}]"}
    return " ".join(
        marks[type(node)].format("".join(names[load.results[0]] for load in node.loads))
        if isinstance(node, Transfer)
        else names[next(node.sets())]
        for node in nodes
    )


@pytest.mark.parametrize(
    ("rewrite", "program", "expected"),
    [
        (passes.without_repeats, "a = gather small x; b = gather small x; c = gather small y", "[a] b [c]"),
        (passes.without_repeats, "a = gather small x; b = sum small x", "[a] [b]"),
        (passes.merged, "a = gather small x; y = f x; b = gather small y; c = gather small x", "y [abc]"),
        (passes.merged, "a = gather small x; u = f a; b = gather small y", "[ab] u"),
        (passes.merged, "a = gather small x; y = f a; b = gather small y", "[a] y [b]"),
        (passes.merged, "a = gather small x; b = gather small a", "[a] [b]"),
        (passes.merged, "a = gather small x; b = gather large y; c = gather small z", "[a] [b] [c]"),
        (passes.merged, "a = count small x; b = count small y; c = gather small z", "[ab] [c]"),
        (passes.merged, "a = sum small x; b = sum small y", "[a] [b]"),  # four floats add in an order
        (passes.overlapped, "x = f w; y = f x; a = gather large x; z = f y; u = f a", "x [a y z a] u"),
        (passes.overlapped, "x = f w; a = gather large x; u = f a", "x [a] u"),
        (passes.overlapped, "y = f x; a = gather small x; b = gather huge x; z = f y", "y [a] [b] z"),
        (passes.overlapped, "a = sum large x; b = sum large y; z = f x; u = f b", "[a [b z a] b] u"),
        (passes.overlapped, "y = f x; a = gather small y; b = sum large x; z = f y", "y [a] [b z b]"),
    ],
)
def test_a_pass(rewrite, program, expected):
    nodes, values = nodes_of(program)
    before = outline(nodes, values)
    assert outline(rewrite(nodes), values) == expected and outline(nodes, values) == before


def test_what_nothing_needs_is_dropped():
    nodes, values = nodes_of("a = gather small x; u = f a; b = gather small y; v = f b")
    assert outline(passes.without_unused(nodes, [values["v"]]), values) == "[b] v"


def test_what_travels_is_bounded(monkeypatch):
    monkeypatch.setattr(passes, "MOST_TRAVELLING_BYTES", 8 * SIZES["large"])
    nodes, values = nodes_of("a = sum large x; u = f a; b = sum large y; v = f b; c = sum large z; w = f c")
    assert outline(passes.overlapped(nodes), values) == "[a] [b [c u b] v c] w"
    nodes, values = nodes_of("a = sum large x; b = sum large y; u = f x; c = sum large z; w = f x")
    assert outline(passes.overlapped(nodes), values) == "[a [b u a] [c w b] c]"


def gathered(x):
    return x.redistribute(LAYOUT("dp", None))


def busy(x, y, z):
    """Repeated, unused and neighbouring moves along one axis, with kernels to run meanwhile."""
    gathered(z)
    a, b, c, d = gathered(x), gathered(y), gathered(x), gathered(z)
    sums = [each.sum(1) for each in (x, y, z)]
    totals = [each.redistribute(LAYOUT("dp")) for each in sums]
    parts = [each.redistribute(LAYOUT(("dp", "tp"))) for each in sums]
    return a, b.exp(), c, d, *totals, *parts


def program_of(step, tracked=False, extra=lambda call: ()):
    def program(compile_):
        compiled = compile_(step)
        for call in range(4):
            inputs = [spread(5, columns).requires_grad_(tracked) for columns in (3, 1, 4)]
            with hp.trace() as trace:
                results = compiled(*inputs, *extra(call))
            program.traces.append(trace.collectives)
            if tracked:
                sum(each.square().sum() for each in results).backward()
            with torch.no_grad():
                results[0].mul_(2)
            yield results, [x.grad for x in inputs]

    program.traces = []  # of each call
    return program


@pytest.mark.parametrize("tracked", [False, True])
def test_small_moves_are_dropped_and_merged(tracked):
    program = program_of(busy, tracked)
    assert compare(program, is_rewritten=True).replayed == 3
    found = [(record.kind, record.reason.rpartition(" (")[2]) for record in program.traces[-1]]
    assert found == [(kind, "merged with the next 2)") for kind in ("all_to_all", "all_reduce", "reduce_scatter")]


@pytest.mark.parametrize("tracked", [False, True])
def test_overlap_leaves_the_trace_as_it_is(tracked, spoiler):
    def step(x, y, z):
        a, b = x.exp(), gathered(y)
        c = gathered(a) * b
        if not tracked:
            x.mul_(2)
        return gathered(x), c, z.sin(), gathered(z)

    with rewriting(0):
        compare(program_of(step, tracked))
    assert len(spoiler.started) >= 4


def test_nothing_moves_across_a_write():
    def step(x, y, z):
        view, first = x[:], gathered(x)
        view.add_(1)
        return first, gathered(x), gathered(y), gathered(z)

    program = program_of(step)
    compare(program, is_rewritten=True)
    assert [record.kind for record in program.traces[-1]] == ["all_gather", "all_to_all"]


def test_a_window_that_gains_less_than_a_vote_costs_stays():
    assert compare(program_of(lambda x, y, z: (gathered(x), gathered(y)))).replayed == 3


def test_ranks_that_check_each_other_keep_the_eager_collectives(monkeypatch):
    program, transport = program_of(busy), type(current_transport())
    monkeypatch.setattr(transport, "checking", True)
    compare(program)


def check_ranks_in_step():
    """In the third call rank 0 records again. Its group then keeps to the eager collectives, and the other need not."""
    for small_bytes in (0, 1000):
        program = program_of(lambda x, y, z, _: busy(x, y, z), True, lambda call: [call >= 2 and not hp.current_rank()])
        with rewriting(small_bytes):
            compare(program, is_rewritten=True)
    return list(map(len, program.traces[-3:]))


@pytest.mark.processes
@pytest.mark.parametrize("counts", [MPI.add(check_ranks_in_step), GLOO.add(check_ranks_in_step)], ids=["MPI", "gloo"])
def test_ranks_stay_in_step_when_one_records(counts):
    assert [[count == 3 for count in row] for row in counts()] == [[True, False, True]] * 2 + [[True] * 3] * 2
