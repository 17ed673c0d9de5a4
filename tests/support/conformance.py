"""What every transport must do, as checks that run on four ranks, simulated or real, against NumPy."""

import functools
import itertools

import numpy as np
import pytest

import hyper_parallel as hp
from hyper_parallel import collectives
from hyper_parallel.base.dtypes import dtype_named
from hyper_parallel.base.framework import framework_named
from hyper_parallel.launch.world import current_transport
from hyper_parallel.tensor.communicate import hosted
from hyper_parallel.transport.base import Collective, Post
from hyper_parallel.transport.handle import Handle
from tests.support.frameworks import floats
from tests.support.sweeps import sweep

DTYPES = (
    *("bool", "int8", "int16", "int32", "int64", "uint8", "uint16", "uint32", "uint64"),
    *("float16", "bfloat16", "float32", "float64", "complex64", "complex128"),
)
UFUNCS = {"sum": np.add, "prod": np.multiply, "max": np.maximum, "min": np.minimum}
KINDS = [
    *((kind, None) for kind in ("all_gather", "broadcast", "all_to_all", "permute", "scatter", "gather")),
    *itertools.product(("all_reduce", "reduce_scatter"), UFUNCS),
]
# In the third, rank 2 takes no part. After it, ranks have made different numbers of groups.
GROUPINGS = ([(0, 1, 2, 3)], [(2, 0, 3, 1)], [(3, 0, 1)], [(0, 2), (3, 1)], [(1,)])
LENGTHS = ((6, 6, 6, 6), (7, 0, 1, 6), (0, 0, 0, 0))


def _counts(kind, members, lengths):
    """The elements that each member sends to each."""
    lengths, first = np.array(lengths[:members]), np.arange(members) == 0
    return {
        "all_gather": np.outer(lengths, np.ones(members, int)),
        "broadcast": np.outer(np.roll(first, 1) * lengths[0], np.ones(members, int)),
        "all_reduce": np.full((members, members), lengths[0]),
        "reduce_scatter": np.tile(lengths, (members, 1)),
        "all_to_all": np.array([np.roll(lengths, 2 * i) for i in range(members)]),
        "permute": np.roll(np.diag(lengths), 1, 1),
        "scatter": np.outer(first, lengths),
        "gather": np.outer(lengths, first),
    }[kind]


def _values(rank, size, dtype):
    """Values whose sums and products are exact in every type, or wrap around. Floats have NaN and -0.0 among them."""
    rng, kind = np.random.default_rng([rank, size]), dtype_named(dtype).kind
    if kind in "iu":
        return rng.integers(np.iinfo(dtype).min, np.iinfo(dtype).max, size, dtype)
    if kind == "b":
        return rng.random(size) < 0.5
    values = rng.choice([-2, -1, 0.5, 1, 3], size).astype("float32" if dtype == "bfloat16" else dtype)
    if kind == "c":
        return values + 1j * rng.integers(1, 3, size).astype(dtype)
    values[::3], values[1::6][rank % 2 :: 2] = -0.0, np.nan if rank in (0, 3) else 1
    return values


def _tensor(xp, values, dtype, device, strided):
    wide = np.repeat(values, 2) if strided else values.copy()
    if dtype == "bfloat16":
        wide = (wide.view(np.uint32) >> 16).astype(np.uint16)
    x = xp.to_device(xp.from_numpy(wide, dtype=dtype_named(dtype)), device)
    return x[1::2] if strided and values.size else x


def _numbers(xp, x, dtype):
    assert xp.dtype(x).name == dtype
    return (xp.to_numpy(x).astype(np.uint32) << 16).view(np.float32) if dtype == "bfloat16" else xp.to_numpy(x)


def _check(*case, strided):
    _begun(*case, strided, later=False)()


def _begun(xp, device, kind, reduction, grouping, lengths, dtype, strided, later):
    """Run a collective, or only start it. Returns a function that checks its results."""
    transport, posts, inputs, expected = current_transport(), [], [], []
    for group in grouping:
        counts, whole = _counts(kind, len(group), lengths), kind in ("all_gather", "broadcast", "all_reduce")
        data = [_values(rank, row[0] if whole else row.sum(), dtype) for rank, row in zip(group, counts)]
        parts = [[x] * len(group) if whole else np.split(x, np.cumsum(row)[:-1]) for x, row in zip(data, counts)]
        for i, rank in enumerate(group):
            if transport.rank in (None, rank):
                arriving = [row[i] for row in parts]
                expected.append(
                    functools.reduce(UFUNCS[reduction], arriving) if reduction else np.concatenate(arriving)
                )
                sends, receives = () if whole else counts[i].tolist(), () if reduction else counts[:, i].tolist()
                posts.append(Post(rank, group, _tensor(xp, data[i], dtype, device, strided), sends, receives))
                inputs.append(data[i])
    call = Collective(kind, (), 0, "test", "", reduction), xp, posts
    handle = Handle.done([]) if not posts else transport.start(*call) if later else Handle.done(transport.run(*call))
    label = f"{kind} {reduction} of {xp.name} {dtype} in {grouping}, {lengths=}, {strided=}"
    return lambda: _compare(xp, zip(posts, inputs, handle.wait(), expected, strict=True), dtype, reduction, label)


def _compare(xp, outcomes, dtype, reduction, label):
    for post, given, result, wanted in outcomes:
        found = _numbers(xp, result, dtype)
        np.testing.assert_array_equal(found, wanted, label, strict=True)
        np.testing.assert_array_equal(_numbers(xp, post.buffer, dtype), given, f"the input of {label}")
        assert not (found.size and xp.shares_memory(result, post.buffer)), label
        if wanted.dtype.kind == "f" and reduction in (None, "sum"):
            assert np.signbit(found[wanted == 0]).tolist() == np.signbit(wanted[wanted == 0]).tolist(), label


def _exists(framework, dtype, reduction):
    if framework == "torch" and dtype in ("uint16", "uint32", "uint64"):
        return reduction is None  # PyTorch has no arithmetic for these
    if dtype.startswith("complex"):
        return reduction not in ("max", "min")
    return (framework, dtype) != ("numpy", "bfloat16")


def check_groups(framework, device="cpu"):
    """Every kind of collective in every grouping, with even, uneven and empty parts."""
    kinds = [(kind, reduction) for kind, reduction in KINDS if reduction in (None, "sum")]
    cases = sweep(itertools.product(kinds, LENGTHS), GROUPINGS, at_least=40)
    for i, (((kind, reduction), lengths), grouping) in enumerate(cases):
        _check(framework_named(framework), device, kind, reduction, grouping, lengths, "float32", strided=i % 2)


def check_dtypes(framework, device="cpu"):
    """Every way of moving and reducing, on every element type."""
    kinds = [item for item in KINDS if item[0] not in ("permute", "scatter", "gather")]
    for (i, dtype), (j, (kind, reduction)) in itertools.product(enumerate(DTYPES), enumerate(kinds)):
        if _exists(framework, dtype, reduction):
            case = GROUPINGS[(i + j) % 4], LENGTHS[(i + j // 2) % 2]
            _check(framework_named(framework), device, kind, reduction, *case, dtype, strided=(i + j) % 3 == 0)


def check_whole_job(framework):
    """The least that an engine may offer: one group, one element type and no exchange."""
    for (kind, reduction), lengths in itertools.product([*KINDS[:2], ("all_reduce", "sum")], LENGTHS):
        _check(framework_named(framework), "cpu", kind, reduction, GROUPINGS[1], lengths, "float32", strided=True)


def check_long_buffers(framework, device="cpu"):
    """Lengths at which engines change their algorithm."""
    for kind, grouping in itertools.product(("all_reduce", "reduce_scatter"), GROUPINGS[2:4]):
        _check(
            framework_named(framework), device, kind, "max", grouping, (150_001, 3, 99_999), "float32", strided=False
        )


def check_started(framework, device="cpu"):
    """Many collectives under way at once, with blocking ones between them, and waited for in the opposite order."""
    kinds = [(kind, reduction) for kind, reduction in KINDS if reduction in (None, "sum", "max")]
    dtypes = ["float32", "float16" if framework == "numpy" else "bfloat16"]
    finishes = []
    for i, ((kind, reduction), later) in enumerate(itertools.product(kinds, (True, False, True))):
        lengths = (40_001, 3, 29_999, 5) if i % 4 == 0 else LENGTHS[i % 3]
        case = kind, reduction, GROUPINGS[i % 5 % 4], lengths, dtypes[i % 3 // 2], i % 2, later
        finishes.append(_begun(framework_named(framework), device, *case))
    for finish in reversed(finishes):
        finish()


def check_beyond_2_gib(framework, device="cpu"):
    """Single messages of more than 2**31 elements, between two of the ranks."""
    transport, xp, size = current_transport(), framework_named(framework), 2**31 + 9
    cases = [("permute", None, (0, size), (size, 0), 1), ("all_reduce", "sum", (), (), 2)]
    for kind, reduction, sends, receives, factor in cases if transport.rank < 2 else ():
        data = np.zeros(size if reduction or transport.rank == 0 else 0, np.int8)
        data[:: 2**20], data[-1:] = 3, 5
        counts = (sends, (0, 0)) if transport.rank == 0 else ((0, 0), receives)
        post = Post(transport.rank, (0, 1), xp.to_device(xp.from_numpy(data), device), *(() if reduction else counts))
        found = xp.to_numpy(transport.run(Collective(kind, (), 0, "test", "", reduction), xp, [post])[0])
        if reduction or transport.rank == 1:
            assert (found.size, found[-1], np.count_nonzero(found)) == (size, 5 * factor, 2**11 + 2)
            assert (found[:: 2**20] == 3 * factor).all()
        del found, post, data


# Through the public API


def mesh_of(device="cpu"):
    return hp.init_device_mesh(device, (2, 2), mesh_dim_names=("dp", "tp"), rank_list=(1, 3, 2, 0))


def _chunks(x, dim, members):
    lengths = {2: (3, 2), 4: (2, 1, 1, 1)}[members]  # how a layout cuts 5, axis after axis
    return np.split(x, np.cumsum(lengths)[:-1], dim)


def _first_or_none(xs, i):
    return np.concatenate(xs, 1) if i == 1 else xs[i][:, :0]


_SAME, _RAGGED = (lambda i: (2, 5, 3)), (lambda i: (2, (3, 0, 1, 2)[i], 5))
CALLS = [  # the function, its options, the shape at each place of a group, and the result at place i
    ("all_reduce", {}, _SAME, lambda xs, i: sum(xs)),
    ("all_reduce", {"op": "avg"}, lambda i: (), lambda xs, i: np.mean(xs, 0)),
    ("all_reduce", {"op": "max"}, _SAME, lambda xs, i: np.max(xs, 0)),
    ("reduce_scatter", {"dim": 1}, _SAME, lambda xs, i: _chunks(sum(xs), 1, len(xs))[i]),
    ("reduce_scatter", {"dim": -2, "op": "prod"}, _SAME, lambda xs, i: _chunks(np.prod(xs, 0), 1, len(xs))[i]),
    ("all_gather", {}, _SAME, lambda xs, i: np.concatenate(xs)),
    ("all_gather", {"dim": 1}, _RAGGED, lambda xs, i: np.concatenate(xs, 1)),
    (
        "all_to_all",
        {"split_dim": 2, "concat_dim": 1},
        _RAGGED,
        lambda xs, i: _chunks(np.concatenate(xs, 1), 2, len(xs))[i],
    ),
    ("all_to_all", {}, lambda i: (5, 2), lambda xs, i: np.concatenate([_chunks(x, 0, len(xs))[i] for x in xs])),
    ("broadcast", {}, _RAGGED, lambda xs, i: xs[0]),
    ("broadcast", {"root": 1}, lambda i: (1, 2, 1, 1, 3, 2), lambda xs, i: xs[1]),
    ("scatter", {"dim": 1, "root": 1}, _SAME, lambda xs, i: _chunks(xs[1], 1, len(xs))[i]),
    ("gather", {"dim": 1, "root": 1}, _RAGGED, _first_or_none),
]


def check_call(framework, call, axis, device="cpu"):
    """A function of `hp.collectives` and its gradient. The reference's gradient is taken by central differences."""
    (name, options, shape_at, reference), xp, mesh = call, framework_named(framework), mesh_of(device)
    axes, ranks = mesh.axes if axis is None else mesh.axes_named(axis), hosted(mesh)
    data = {rank: floats(*shape_at(mesh.part(axes, rank)), seed=rank, dtype=np.float64) for rank in mesh.rank_list}

    def expected(values, rank):
        return np.asarray(reference([values[each] for each in mesh.group(axes, rank)], mesh.part(axes, rank)))

    def tensor(values):
        return xp.to_device(xp.from_numpy(np.array(values, np.float32)), device)

    def run(inputs):
        if len(ranks) == 1:
            return [getattr(collectives, name)(inputs[0], mesh, axis, **options)]
        return getattr(collectives, name)(list(inputs), mesh, axis, **options)

    inputs, label = [tensor(data[rank]) for rank in ranks], f"{name} {options} over {axis}"
    for rank, result in zip(ranks, run(inputs), strict=True):
        assert tuple(result.shape) == expected(data, rank).shape, label
        np.testing.assert_allclose(xp.to_numpy(result), expected(data, rank), 1e-5, 1e-6, err_msg=label)

    weights = {rank: floats(*expected(data, rank).shape, seed=9 + rank) for rank in data}
    grads = xp.gradients(lambda xs: sum(_dot(xp, y, tensor(weights[r])) for r, y in zip(ranks, run(xs))), inputs)
    for rank, grad in zip(ranks, grads or ()):
        step = floats(*data[rank].shape, seed=20).astype(np.float64)
        ends = [{**data, rank: data[rank] + sign * 1e-6 * step} for sign in (1, -1)]
        slope = sum(((expected(ends[0], each) - expected(ends[1], each)) * weights[each]).sum() for each in data) / 2e-6
        assert (xp.to_numpy(grad) * step).sum() == pytest.approx(slope, rel=1e-3, abs=1e-3), label


def _dot(xp, a, b):
    """With a zero joined on, since MindSpore's kernels cannot be trusted with empty tensors."""
    a, b = (xp.concat([xp.reshape(x, (int(np.prod(x.shape)),)), xp.full((1,), 0, b)], 0) for x in (a, b))
    return (a * b).sum()


def check_calls(framework, device="cpu"):
    for call, axis in zip(CALLS, itertools.cycle([None, "tp", ("tp", "dp"), "dp"])):
        check_call(framework, call, axis, device)


def check_tensors(framework, device="cpu"):
    """Data that one rank holds reaches every layout, and moves between layouts."""
    xp, mesh, data = framework_named(framework), mesh_of(device), floats(5, 3)
    layout, rank = hp.Layout.from_device_mesh(mesh), current_transport().rank
    for source, target in enumerate([layout("dp", "tp"), layout(None, ("tp", "dp")), layout("tp", None)]):
        placeholder = None if rank != 3 else np.zeros(1, np.int8)
        x = hp.distribute_tensor(
            xp.from_numpy(data) if rank in (None, source) else placeholder, target, src_rank=source
        )
        assert x.layout == target.with_shape(data.shape)
        pending = x.redistribute(layout("tp", None).with_partial("dp"))
        np.testing.assert_array_equal(xp.to_numpy(pending.redistribute(layout(None, "dp")).full_tensor()), data)
    along = hp.distribute_tensor(
        xp.from_numpy(data) if rank in (None, 0) else None, mesh["tp"], [hp.Shard(0)], src_rank=0
    )
    np.testing.assert_array_equal(xp.to_numpy(along.full_tensor()), data)
    apart = hp.Layout((2,), ("x",), (3, 1))("x", None)  # rank 0 is outside the mesh, and rank 2 takes no part
    x = hp.distribute_tensor(xp.from_numpy(data) if rank in (None, 0, 2) else None, apart, src_rank=0)
    if rank in (None, 1, 3):
        np.testing.assert_array_equal(xp.to_numpy(x.full_tensor()), data)


CHECKS = [check_groups, check_dtypes, check_long_buffers, check_started, check_calls, check_tensors]
