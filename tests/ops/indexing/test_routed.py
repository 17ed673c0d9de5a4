"""Lookups and updates whose index is split over the table's own axis."""

import contextlib
import zlib

import numpy as np
import pytest

import hyper_parallel as hp
from hyper_parallel.launch.world import current_transport
from hyper_parallel.tensor import replicas
from hyper_parallel.tensor.routing import COUNTING
from tests.ops.indexing.test_scatter import in_place
from tests.support.borrowed import against_torch
from tests.support.frameworks import FRAMEWORKS, F, Tensors, floats, integers, mint, nn, ops, to_numpy, torch
from tests.support.processes import Ranks
from tests.support.samples import Sample, verified
from tests.support.sweeps import EXHAUSTIVE

RANKS = Ranks(4, "mpiexec")
LINE, GRID = hp.Layout((4,), ("x",), (2, 0, 3, 1)), hp.Layout((2, 2), ("x", "y"))
ROWS, WIDTH, ENTRIES = 66, 8, 26
TABLE, SOURCE = floats(ROWS, WIDTH), floats(ENTRIES, WIDTH)
IDS = integers(ENTRIES, high=12) * 5  # most come several times, on several ranks
SIGNED, ELEMENTS = IDS - ROWS * (IDS % 2), integers(ENTRIES, WIDTH, high=12) * 5
POINTS = np.stack([IDS, IDS % 3], 1)
OFFSETS = np.array([0, 0, 9, 10, 10, 21])


def placements(shapes):
    """Layouts for tensors of these shapes, the first being a table. Each is split along its longest dim."""

    def case(mesh, of_table, of_others, columns=None):
        def layout(shape, entry, other):
            longest = int(np.argmax(shape))
            return mesh(*(entry if dim == longest else other if dim == 1 else None for dim in range(len(shape))))

        return [
            layout(shapes[0], of_table, columns),
            *(layout(each, of_others(max(each)), None) for each in shapes[1:]),
        ]

    return [
        case(LINE, "x", lambda _: "x"),
        case(LINE, hp.Blocked("x", sizes=(0, 7, 59, 0)), lambda size: hp.Blocked("x", sizes=(size - 9, 0, 5, 4))),
        case(LINE, hp.Blocked("x", groups=3), lambda _: "x"),
        case(GRID, ("y", "x"), lambda _: ("x", "y")),
        case(GRID, "x", lambda _: "x", "y"),
    ]


def set_item(x, at, values):
    x[at] = values


def column(at):
    return at[:, None].broadcast_to((ENTRIES, WIDTH))


def reduced(name, **options):
    return lambda x, at, source: x.scatter_reduce(0, column(at), source, name, **options)


def sample(note, *args, **calls):
    return Sample("routed", *args, note=note, **calls)


# On one device, MindSpore's gather loses the gradient of a negative index, so PyTorch's is the reference for those.
ROUTED = [
    sample("index_select", TABLE, IDS, numpy=lambda x, at: x.take(at, 0), every=lambda x, at: x.index_select(0, at)),
    sample(
        "take",
        floats(3, ROWS, 4),
        SIGNED.reshape(13, 2),
        numpy=lambda x, at: x.take(at, 1),
        torch=lambda x, at: x[:, at],
        mindspore=against_torch(lambda x, at: ops.gather(x, at, 1), lambda x, at: x[:, at]),
    ),
    sample("subscript", TABLE, SIGNED, every=lambda x, at: x[at], mindspore=against_torch(lambda x, at: x[at])),
    sample("two-subscripts", floats(ROWS, 3, WIDTH), SIGNED, IDS % 3 - 1, every=lambda x, at, other: x[at, other]),
    sample("gather_nd", floats(ROWS, 3, WIDTH), POINTS, mindspore=lambda x, at: ops.gather_nd(x, at)),
    sample(
        "gather",
        TABLE,
        ELEMENTS[:11],
        numpy=lambda x, at: np.take_along_axis(x, at, 0),
        torch=lambda x, at: x.gather(0, at[:, :5]),
        mindspore=lambda x, at: mint.gather(x, 0, at),
    ),
    sample(
        "gather-column",
        TABLE,
        IDS,
        numpy=lambda x, at: np.take_along_axis(x, at[:, None], 0),
        torch=lambda x, at: x.gather(0, column(at)),
        mindspore=lambda x, at: mint.gather(x, 0, column(at)),
    ),
    sample(
        "embedding",
        TABLE,
        IDS.reshape(13, 2),
        torch=lambda x, at: F.embedding(at, x, padding_idx=int(IDS[0]), scale_grad_by_freq=True),
        mindspore=against_torch(
            lambda x, at: mint.nn.functional.embedding(at, x, int(IDS[0]), None, 2.0, True),
            lambda x, at: F.embedding(at, x, int(IDS[0]), None, 2.0, True),
        ),
    ),
    sample("max_norm", TABLE, IDS, torch=lambda x, at: F.embedding(at, x * 1, max_norm=7.0, norm_type=1.0)),
    *(
        sample(f"bag-{mode}", TABLE, ids, torch=lambda x, at, m=mode: F.embedding_bag(at, x, mode=m, padding_idx=5))
        for mode, ids in (("max", IDS.reshape(13, 2)), ("mean", integers(20, 18, high=ROWS)))
    ),
    sample(
        "bag-weights",
        TABLE,
        IDS,
        floats(ENTRIES),
        torch=lambda x, at, w: F.embedding_bag(at, x, torch.tensor(OFFSETS), mode="sum", per_sample_weights=w),
    ),
    sample(
        "index_add",
        TABLE,
        IDS,
        SOURCE,
        numpy=in_place(np.add.at),
        torch=in_place(lambda x, at, source: x.index_add_(0, at, source, alpha=2)),
        mindspore=against_torch(in_place(lambda x, at, source: x.index_add_(0, at, source))),
    ),
    sample(
        "index_add-inner", floats(3, ROWS, 4), IDS, floats(3, ENTRIES, 4), torch=lambda x, i, s: x.index_add(1, i, s)
    ),
    sample(
        "scatter_add",
        TABLE,
        ELEMENTS,
        SOURCE,
        torch=in_place(lambda x, at, source: x.scatter_add_(0, at, source)),
        mindspore=lambda x, at, source: ops.tensor_scatter_elements(x, at, source, 0, "add"),
    ),
    sample(
        "scatter_add-column",
        TABLE,
        IDS,
        SOURCE,
        torch=lambda x, at, source: x.scatter_add(0, column(at), source),
        mindspore=lambda x, at, source: ops.tensor_scatter_elements(x, column(at), source, 0, "add"),
    ),
    sample(
        "scatter",
        TABLE,
        ELEMENTS,
        SOURCE,
        numpy=in_place(lambda x, at, source: np.put_along_axis(x, at, source, 0)),
        torch=lambda x, at, source: x.scatter(0, at, source),
    ),
    sample("scatter_reduce-amax", TABLE, IDS, SOURCE, torch=reduced("amax")),
    sample("scatter_reduce-mean", TABLE, IDS, SOURCE, torch=reduced("mean", include_self=False)),
    sample("index_put", TABLE, SIGNED, SOURCE, numpy=in_place(set_item), torch=in_place(set_item)),
    sample(
        "index_put-two",
        floats(ROWS, 3, WIDTH),
        SIGNED,
        IDS % 3,
        SOURCE,
        torch=lambda x, at, other, source: x.index_put((at, other), source, accumulate=True),
    ),
    sample("scatter_nd", floats(ROWS, 3, WIDTH), POINTS, SOURCE, mindspore=lambda *args: ops.tensor_scatter_add(*args)),
    sample(
        "scatter_nd-update",
        TABLE,
        IDS[:, None],
        SOURCE,
        mindspore=lambda *args: ops.TensorScatterUpdate()(*args),
    ),
]
CASES = [pytest.param(each, name, id=f"{each.note}-{name}") for each in ROUTED for name in each.calls]


def bag(**options):
    return lambda x, at, offsets, *weights: F.embedding_bag(
        at, x, offsets, per_sample_weights=next(iter(weights), None), **options
    )


SMALL = floats(7, 3), integers(9, high=7)
SAMPLES = [
    Sample("embedding_bag", *SMALL, np.array([0, 2, 2, 8]), floats(9), limit=60, torch=bag(mode="sum", padding_idx=-2)),
    Sample(
        "embedding_bag",
        *SMALL,
        note="max",
        torch=lambda x, at: bag(mode="max", include_last_offset=True)(
            x, at, torch.tensor([0, 4, 9, 9], device=x.device)
        ),
    ),
    Sample(
        "embedding_bag",
        floats(7, 3),
        integers(3, 4, high=7),
        note="mean",
        limit=40,
        torch=lambda x, at: F.embedding_bag(at, x * 1, max_norm=1.5, padding_idx=2),
    ),
    Sample(
        "embedding",
        *SMALL,
        note="options",
        limit=40,
        torch=lambda x, at: F.embedding(at, x * 1, max_norm=1.5, scale_grad_by_freq=True),
    ),
]
test_matches_one_device = verified(SAMPLES)


def is_routed(trace):
    return any(record.reason == COUNTING for record in trace.collectives)


@pytest.mark.parametrize(("sample", "framework"), CASES)
def test_verify_reaches_the_routed_path(sample, framework):
    args, cases = list(map(Tensors(framework), sample.args)), placements([each.shape for each in sample.args])
    drawn = cases[1 + zlib.crc32(f"{sample.note}{framework}".encode()) % (len(cases) - 1)]
    for layouts in cases if EXHAUSTIVE else (cases[0], drawn):
        with hp.trace() as trace:
            report = hp.verify(sample.calls[framework], *args, layouts=layouts)
        is_cheaper_masked = sample.note == "gather" and layouts is cases[-1]  # of 55 elements, on two ranks
        assert is_routed(trace) or is_cheaper_masked, layouts
        assert not report.fallbacks
        assert not report.gradients_skipped


@RANKS.test_each(FRAMEWORKS)
def test_real_ranks_match_one_device(framework):
    fw = Tensors(framework)
    for sample in (each for each in ROUTED if framework in each.calls):
        call, layouts = sample.calls[framework], placements([each.shape for each in sample.args])[1]

        def result(table, spread, call=call, sample=sample, layouts=layouts):
            tensors = [table, *map(fw, sample.args[1:])]
            found = call(*(map(hp.distribute_tensor, tensors, layouts) if spread else tensors))
            found = found[0] if isinstance(found, list) else found
            return found.full_tensor() if spread else found

        np.testing.assert_allclose(*(to_numpy(result(fw(sample.args[0]), each)) for each in (True, False)), atol=1e-5)
        if framework == "mindspore":  # in PyTorch a distributed leaf has a gradient of its own, as tested below
            grads = [
                fw.xp.gradients(lambda xs, each=each: result(*xs, each).square().sum(), [fw(sample.args[0])])[0]
                for each in (True, False)
            ]
            np.testing.assert_allclose(*map(to_numpy, grads), atol=1e-4)


SELECT = ROUTED[0].calls


def routed_select(fw, values, ids, layout=LINE, entry="x"):
    """Rows of a table whose rows repeat `values`, and are wide enough to be worth routing."""
    table = fw.distribute(np.repeat(np.asarray(values)[:, None], 512, 1), layout(entry, None))
    with hp.trace() as trace:
        rows = SELECT[fw.name](table, fw.distribute(ids, layout(entry)))
    assert is_routed(trace)
    return to_numpy(rows)[:, -1]


@RANKS.everywhere
def test_the_hard_cases_of_a_gather_hold_when_routed():
    values = np.arange(10.0, 18.0)
    for fw in map(Tensors, FRAMEWORKS):
        spoiled = [10, 11, np.nan, 13, -np.inf, 15, 16, 17]
        assert routed_select(fw, spoiled, [1, 6]).tolist() == [11, 16]
        assert np.signbit(routed_select(fw, [-0.0, 1, 2, 3], [0, 0])).all()
        for dtype in (bool, np.int32, np.float16):
            found = routed_select(fw, np.arange(8).astype(dtype), [5, 0, 2])
            assert (found.dtype, found.tolist()) == (dtype, np.array([5, 0, 2]).astype(dtype).tolist())
        for axes in (("x", "y"), ("y", "x")):
            assert routed_select(fw, values, [0, 3, 6], GRID, axes).tolist() == [10, 13, 16]
        assert routed_select(fw, values[:5], [4, 3, 2, 1, 0]).tolist() == [14, 13, 12, 11, 10]
        for index in (8, -1, -8, -9):
            try:
                expected = to_numpy(SELECT[fw.name](fw(values), fw([0, index])))
            except Exception as error:
                with pytest.raises(type(error), match=f"index {index} is out of range for a dim of size 8"):
                    routed_select(fw, values, [0, index])
            else:
                assert routed_select(fw, values, [0, index]).tolist() == expected.tolist()


@RANKS.everywhere
def test_a_bad_index_raises_as_on_one_device_and_writes_nothing():
    fw = Tensors("torch")
    table, source = fw.distribute(TABLE, LINE("x", None)), fw.distribute(SOURCE, LINE("x", None))
    for bad in (ROWS, -1):
        ids = fw.distribute([*IDS[1:], bad], LINE("x"))
        for call in (
            lambda x, at, rows: x.index_add_(0, at, rows),
            lambda x, at, rows: x.scatter_add_(0, column(at), rows),
            lambda x, at, _: x.gather(0, column(at)),
            lambda x, at, _: F.embedding(at, x),
            lambda x, at, _: F.embedding_bag(at[:, None], x),
        ):
            with pytest.raises((IndexError, RuntimeError)) as expected:
                call(fw(TABLE), ids.full_tensor(), fw(SOURCE))
            with pytest.raises(expected.type, match=f"index {bad} is out of range" if bad > 0 else None):
                call(table, ids, source)
    np.testing.assert_array_equal(to_numpy(table), TABLE)


@RANKS.test
def test_a_group_may_route_alone():
    fw, rows = Tensors("torch"), GRID("y", None)
    plain = [fw(floats(ROWS, 64)), fw(IDS), fw(floats(ENTRIES, 64)), fw(OFFSETS)]
    spread = list(map(hp.distribute_tensor, plain, (rows, GRID("y"), rows, GRID("y"))))
    calls = (
        lambda x, at, source, offsets: F.embedding(at, x),
        lambda x, at, source, offsets: F.embedding_bag(at, x, offsets),
        lambda x, at, source, offsets: x.index_add(0, at, source),
        lambda x, at, source, offsets: x.index_put((at,), source),
    )
    for call in calls if hp.current_rank() < 2 else ():
        with hp.trace() as trace:
            found = call(*spread)
        assert is_routed(trace)
        torch.testing.assert_close(found.full_tensor(), call(*plain))
    torch.testing.assert_close(spread[0].redistribute(GRID("x", None)).full_tensor(), plain[0])


@contextlib.contextmanager
def counting_bytes():
    """What the hosted ranks really receive from others, by the counts that the transport is given."""
    transport, received = current_transport(), []

    def run(collective, xp, posts):
        assert collective.reduction is None
        for post in posts if collective.reason != replicas._REASON else ():  # the check of plain operands is apart
            remote = sum(post.receive_counts) - post.receive_counts[post.group.index(post.rank)]
            received.append(remote * xp.dtype(post.buffer).itemsize)
        return type(transport).run(transport, collective, xp, posts)

    transport.run = run
    try:
        yield received
    finally:
        del transport.run


MANY, WIDE = 4000, 64
STEPS = {
    "embedding": lambda x, ids, _: F.embedding(ids, x),
    "embedding_bag": lambda x, ids, _: F.embedding_bag(ids, x, torch.arange(0, MANY, 2)),
    "pooled_bag": lambda x, ids, _: F.embedding_bag(ids.view(-1, 50), x, mode="sum"),
    "index_add_": lambda x, ids, rows: x.clone().index_add_(0, ids, rows),
    "scatter_add_": lambda x, ids, rows: x.clone().scatter_add_(0, ids[:, None].expand(-1, WIDE), rows),
}


@RANKS.everywhere
def test_bytes_stay_near_the_bound():
    """For each distinct remote id: the id, its row one way and its gradient the other."""
    fw, mesh = Tensors("torch"), hp.Layout((4,), ("x",))
    for name, step in STEPS.items():
        if name == "scatter_add_":  # a graph with more edges than nodes, most of them between near neighbours
            size, ids = 400, (np.arange(MANY) // 10 + integers(MANY, high=20)) % 400
        else:
            size, ids = 20_000, np.random.default_rng(0).zipf(1.2, MANY) * 7919 % 20_000
        remote = sum((np.unique(own) // (size // 4) != rank).sum() for rank, own in enumerate(np.split(ids, 4)))
        plain = [fw(floats(size, WIDE)).requires_grad_(), fw(ids), fw(floats(MANY, WIDE)).requires_grad_()]
        spread = [hp.distribute_tensor(x, mesh("x", *[None] * (x.ndim - 1))) for x in plain]
        expected = step(*plain)
        seed = fw(floats(*expected.shape))
        expected.backward(seed)
        local_seed = hp.distribute_tensor(seed, mesh("x", None))
        with counting_bytes() as received, hp.trace() as trace:
            found = step(*spread)
            found.backward(local_seed)
        here = [np.array([sum(received)])] + [np.array([0])] * (3 * (current_transport().rank is None))
        moved = hp.collectives.all_reduce(here, mesh)[0].item()
        assert moved == trace.bytes
        assert 0 < moved <= (0.5 if name == "pooled_bag" else 1.15) * remote * (8 + 2 * 4 * WIDE), name
        torch.testing.assert_close(found.full_tensor(), expected, atol=1e-3, rtol=1e-4)
        for ours, theirs in zip(spread[::2], plain[::2]):
            if theirs.grad is not None:
                torch.testing.assert_close(ours.grad.full_tensor(), theirs.grad, atol=1e-3, rtol=1e-4)


@pytest.mark.parametrize(
    ("rows", "width", "picks", "kinds"),
    [(64, 1, 4, ["all_gather"]), (4, 1, 400, ["all_gather"]), (64, 8, 8, ["all_to_all"] * 3)],
    ids=["masks", "gathers", "routes"],
)
def test_the_cheapest_of_masking_gathering_and_routing_wins(fw, rows, width, picks, kinds):
    table, ids = floats(rows, width), integers(picks, high=rows)
    x, at = fw.distribute(table, LINE("x", None)), fw.distribute(ids, LINE("x"))
    with hp.trace() as trace:
        found = SELECT[fw.name](x, at)
    assert [record.kind for record in trace.collectives] == kinds
    assert found.layout.is_partial() == (picks == 4)
    np.testing.assert_array_equal(to_numpy(found), table[ids])
    with hp.strict(), pytest.raises(hp.LayoutError, match="split over different axes"):
        SELECT[fw.name](x, at)


@pytest.mark.parametrize("mode", ["sum", "mean"])
def test_owners_pool_bags_of_any_lengths(mode):
    ids, offsets = integers(200, high=ROWS), np.array([0, 0, 70, 71, 71, 160, 200])
    args = [*map(torch.tensor, (floats(ROWS, 32), ids, offsets)), *[torch.tensor(floats(200))] * (mode == "sum")]
    for table, *_ in placements([(ROWS, 32)]):
        layouts = [table, *[table("x")] * (len(args) - 1)]
        hp.verify(bag(mode=mode, padding_idx=int(ids[3])), *args, layouts=layouts)
        with hp.trace() as trace:
            bag(mode=mode)(*map(hp.distribute_tensor, args[:3], layouts))
        assert trace.collectives[-1].bytes <= 4 * len(offsets) * 32 * 4


@pytest.mark.parametrize("offsets", [[1, 3], [0, 30], [0, 3, 20], [0, 3, ENTRIES]])
def test_split_offsets_do_what_they_do_on_one_device(offsets):
    args, layouts = map(torch.tensor, (TABLE, IDS, offsets)), [LINE("x", None), LINE("x"), LINE("x")]
    report = hp.verify(bag(mode="max", include_last_offset=len(offsets) == 3), *args, layouts=layouts, gradients=False)
    assert report.cases == 1


@pytest.mark.parametrize("options", [{}, {"target": "DEVICE", "sparse": False, "max_norm": 2.0}])
def test_mindspores_embedding_lookup_is_routed(options):
    fw = Tensors("mindspore")
    layer, ids = nn.EmbeddingLookup(ROWS, WIDTH, fw(TABLE), **options), IDS if options else SIGNED + 20
    # On one device, the CPU kernel of ClipByNorm is wrong along a dim.
    expected = (
        F.embedding(torch.tensor(ids), torch.tensor(TABLE), max_norm=2.0) if options else to_numpy(layer(fw(ids)))
    )
    hp.shard_module(layer, LINE.mesh, {"embedding_table": LINE("x", None)})
    with hp.trace() as trace:
        found = layer(fw.distribute(ids, LINE("x")))
    assert is_routed(trace)
    np.testing.assert_allclose(to_numpy(found), expected, rtol=1e-5)


def test_mindspores_embedding_renormalises_the_rows_that_it_reads():
    fw, whole = Tensors("mindspore"), torch.tensor(TABLE)
    table = fw.distribute(TABLE, LINE("x", None))
    found = mint.nn.functional.embedding(fw.distribute(IDS, LINE("x")), table, None, 3.0)
    np.testing.assert_allclose(to_numpy(found), F.embedding(torch.tensor(IDS), whole, max_norm=3.0), rtol=1e-5)
    np.testing.assert_allclose(to_numpy(table), whole, rtol=1e-5)


@pytest.mark.parametrize("name", STEPS)
def test_a_dry_run_routes_without_values(name):
    def build(mesh):
        rows = hp.Layout.from_device_mesh(mesh)("x", None)
        return tuple(hp.randn((size, WIDE), rows, framework="torch").requires_grad_() for size in (10**6, MANY))

    def step(table, rows):
        STEPS[name](table, rows[:, 0].long(), rows).sum().backward()

    run = hp.dry_run(build, step, {"x": 8})
    assert 1 < run.bytes / (MANY * 7 / 8 * 2 * 4 * WIDE) < 1.05
    assert any("never to repeat" in note for note in run.notes)
