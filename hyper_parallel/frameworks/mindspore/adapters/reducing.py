"""Reductions, statistics, scans and order in MindSpore."""

from collections.abc import Callable
from typing import Any

import mindspore as ms
from mindspore import Tensor, mint, ops

from hyper_parallel.base import BoundedCache, DType, dtype_named
from hyper_parallel.base.recording import unrecorded
from hyper_parallel.dispatch import DistributedOp, call_cache, first_shard
from hyper_parallel.frameworks.adapter_table import Adapter, Result
from hyper_parallel.frameworks.mindspore import host, private
from hyper_parallel.frameworks.mindspore.adapters.creation import NativeType
from hyper_parallel.frameworks.mindspore.calls import Function
from hyper_parallel.frameworks.mindspore.primitives import DTYPES
from hyper_parallel.frameworks.mindspore.tensor import ADAPTERS, FRAMEWORK
from hyper_parallel.ops.batched import Batch, for_each
from hyper_parallel.ops.elementwise import pointwise
from hyper_parallel.ops.reducing import histogram, masked_reductions, order, reductions, scans, statistics
from hyper_parallel.ops.rules import Dims, dims_or_all
from hyper_parallel.ops.shaping import views

_NATIVE_NAMED = {dtype.name: native for native, dtype in DTYPES.items()}
_result_types: BoundedCache[list[DType]] = BoundedCache(1024)


def result_types(func: Function, x: Tensor, *args: Any, **kwargs: Any) -> list[DType]:
    """The types that this call returns, which depend on its spelling and on the device. One element is tried, once."""
    if not x.spec.dtype.is_inexact:
        call_cache.exempt()  # a spec does not tell the device
    key = func, x.spec.dtype, x.spec.ndim, x.shards[0].device, repr((args, kwargs) if kwargs else args)
    types = _result_types.get(key)
    if types is None:
        with unrecorded(), private.no_grad():
            results = func(FRAMEWORK.full([1] * x.spec.ndim, 1, x.shards[0]), *args, **kwargs)
        types = _result_types.put(
            key, [DTYPES[y.dtype] for y in (results if isinstance(results, tuple) else [results])]
        )
    return types


def typed(adapter: Callable[..., Any]) -> Adapter:
    """Decorator for an adapter that gets the `result_types` in place of the function, and is held to them."""

    def held(func: Function, x: Tensor, *args: Any, **kwargs: Any) -> Result:
        for value in (*args, *kwargs.values()):
            if isinstance(value, Tensor):
                return NotImplemented
        types = result_types(func, x, *args, **kwargs)
        results = adapter(types, x, *args, **kwargs)
        if isinstance(results, tuple):
            return tuple(map(pointwise.cast, results, types))
        if results is NotImplemented or results.spec.dtype == types[0]:
            return results
        return pointwise.cast(results, types[0])

    return held


def route_typed(*keys: str) -> Callable[[Callable[..., Any]], Any]:
    """Decorator: this `typed` adapter serves the primitives named by `keys`."""
    return lambda adapter: ADAPTERS.serve(*keys)(typed(adapter))


def _local(op: DistributedOp, function: Callable[[Tensor, Any, bool], Tensor]) -> None:
    @ADAPTERS.local(op)
    def local(x: Tensor, dims: Dims, keepdim: bool = False, dtype: str | None = None) -> Tensor:
        native = dtype and _NATIVE_NAMED[dtype]
        if dtype and x.dtype is not native:
            x = ops.cast(x, native)
        if dims == ():
            x, dims, keepdim = x.expand_dims(0), 0, False
        result = function(x, dims, keepdim)
        return ops.cast(result, native) if dtype and result.dtype is not native else result


FRAMEWORK.local.skips_nan = host.uses_cpu_kernels
_local(reductions.sum, Tensor.sum)
_local(reductions.nansum, mint.nansum)
_local(reductions.mean, ops.mean)
_local(reductions.prod, ops.prod)
_local(reductions.amax, ops.amax)
_local(reductions.amin, ops.amin)
_local(reductions.any, ops.any)
_local(reductions.all, ops.all)


def _serve(op: DistributedOp, *keys: str) -> None:
    """For the spellings whose arguments come in the order (dims, keepdim), under any of their names."""
    accumulates = isinstance(op, reductions.Accumulation)

    @route_typed(*keys)
    def adapter(
        types: list[DType], x: Tensor, dim: Dims = None, keepdim: bool = False, *_: Any, **named: Any
    ) -> Result:
        if named:
            dim, keepdim = named.get("axis", dim), named.get("keep_dims", named.get("keepdims", keepdim))
        dims = dim if type(dim) is int else dims_or_all(dim)
        keeps_type = types[0] == x.spec.dtype and types[0].is_inexact
        return op(x, dims, keepdim, types[0].name) if accumulates and not keeps_type else op(x, dims, keepdim)


_serve(reductions.sum, "SumExt")
_serve(reductions.nansum, "Nansum", "DeprecatedNansum")
_serve(reductions.mean, "MeanExt", "ReduceMean", "DeprecatedMean")
_serve(reductions.prod, "ProdExt", "ReduceProd", "DeprecatedProd")
_serve(reductions.amax, "ReduceMax", "Max")
_serve(reductions.amin, "ReduceMin", "Min")
_serve(reductions.any, "ReduceAny", "AnyExt", "Any", "DeprecatedAny", "DeprecatedReduceAny")
_serve(reductions.all, "ReduceAll", "DeprecatedAll", "DeprecatedReduceAll")


@route_typed("ReduceSum")
def _adapt_reduce_sum(
    types: list[DType], x: Tensor, axis: Dims = (), keep_dims: bool = False, skip: bool = False
) -> Result:
    return reductions.sum(x, () if skip and axis in ((), []) else dims_or_all(axis), keep_dims, types[0].name)


@route_typed("DeprecatedSum")
def _adapt_sum_by_axis(
    types: list[DType],
    x: Tensor,
    axis: Dims = None,
    dtype: NativeType = None,
    keepdims: bool = False,
    initial: float | None = None,
) -> Result:
    total = reductions.sum(x, dims_or_all(axis), keepdims, types[0].name)
    return total if initial is None else pointwise.add(total, initial)


def _serve_extreme_by_axis(key: str, reduction: DistributedOp, with_index: DistributedOp) -> None:
    @ADAPTERS.serve(key)
    def among_some(
        func: Function,
        x: Tensor,
        axis: Dims = None,
        keepdims: bool = False,
        *,
        initial: float | None = None,
        where: Tensor | bool = True,
        **named: Any,
    ) -> Result:
        if not isinstance(initial, (int, float, type(None))):
            return NotImplemented
        if where is not True and (initial is None or not isinstance(where, Tensor)):
            return NotImplemented
        if axis is None or (not x.ndim and isinstance(axis, int)):
            keepdims = False  # MindSpore then ignores this, `initial` and `where`
        elif initial is not None:
            start = FRAMEWORK.full((), initial, first_shard(x))
            x = masked_reductions.starting_from(reduction, x, start)
            x = x if where is True else masked_reductions.only(x, where, start)
        # By position, these arguments would ask for the method's other form, which returns a pair.
        return among_all(func, x, axis=axis, keepdims=keepdims, **named)

    @typed
    def among_all(types: list[DType], x: Tensor, axis: Dims = None, keepdims: bool = False, **_: Any) -> Result:
        if not isinstance(axis, int):
            return reduction(x, dims_or_all(axis), keepdims) if len(types) == 1 else NotImplemented
        pair = with_index(x, axis, keepdims)
        return pair if len(types) == 2 else pair[0]


_serve_extreme_by_axis("DeprecatedMax", reductions.amax, order.max_with_index)
_serve_extreme_by_axis("DeprecatedMin", reductions.amin, order.min_with_index)


@ADAPTERS.local(reductions.count_nonzero)
def _count_nonzero(x: Tensor, dims: Dims, keepdim: bool = False) -> Tensor:
    return mint.sum(x != 0, dims, keepdim)


_serve(reductions.count_nonzero, "CountNonZero", "DeprecatedCountNonzero")


@ADAPTERS.local(reductions.vector_norm)
def _vector_norm(x: Tensor, dims: Dims, keepdim: bool, p: str) -> Tensor:
    return ops.vector_norm(x, float(p), dims, keepdim)


@ADAPTERS.serve("LpNorm")
def _adapt_lp_norm(func: Function, x: Tensor) -> Result:
    primitive = func.native  # which keeps its settings out of `attrs`
    return reductions.norm(x, primitive.p, dims_or_all(primitive.axis), primitive.keep_dims)


@ADAPTERS.serve("LpNormV2")
def _adapt_norm_of_any_order(_: Function, x: Tensor, p: float, dim: Dims, keepdim: bool, epsilon: float) -> Result:
    return NotImplemented if epsilon else reductions.norm(x, p, dims_or_all(dim), keepdim)


@ADAPTERS.serve("LinalgVectorNorm")
def _adapt_vector_norm(
    _: Function, x: Tensor, ord: float = 2, dim: Dims = None, keepdim: bool = False, dtype: NativeType = None
) -> Result:
    return reductions.norm(x, ord, dims_or_all(dim), keepdim) if dtype is None else NotImplemented


@ADAPTERS.serve("L2Normalize")
def _adapt_l2_normalize(func: Function, x: Tensor) -> Result:
    squares = reductions.sum(pointwise.mul(x, x), dims_or_all(func.attrs["axis"]), True)
    return pointwise.div(x, pointwise.sqrt(pointwise.clamp_min(squares, func.attrs["epsilon"])))


@ADAPTERS.local(statistics.var)
def _var(x: Tensor, dims: Dims, keepdim: bool, correction: int) -> Tensor:
    return x.var(axis=dims, ddof=correction, keepdims=keepdim)


@ADAPTERS.local(statistics.std)
def _std(x: Tensor, dims: Dims, keepdim: bool, correction: int) -> Tensor:
    return x.std(axis=dims, ddof=correction, keepdims=keepdim)


@ADAPTERS.local(statistics.std_mean)
def _std_mean(x: Tensor, dims: Dims, keepdim: bool, correction: int) -> tuple[Tensor, ...]:
    return ops.std_mean(x, dims, correction, keepdim)


@ADAPTERS.local(statistics.var_mean)
def _var_mean(x: Tensor, dims: Dims, keepdim: bool, correction: int) -> tuple[Tensor, ...]:
    return _var(x, dims, keepdim, correction), ops.mean(x, dims, keepdim)


@ADAPTERS.serve("VarMean", "StdMean")
def _adapt_spread_and_mean(
    func: Function, x: Tensor, dim: Dims = None, correction: int = 1, keepdim: bool = False
) -> Result:
    op = statistics.var_mean if func.name == "VarMean" else statistics.std_mean
    return op(x, dims_or_all(dim), keepdim, correction) if correction in (0, 1) else NotImplemented


@route_typed("ReduceStd")
def _adapt_reduce_std(
    _: list[DType], x: Tensor, axis: Dims = (), unbiased: bool = True, keep_dims: bool = False
) -> Result:
    return statistics.std_mean(x, dims_or_all(axis), keep_dims, unbiased)


def _serve_spread(op: DistributedOp, key: str) -> None:
    @route_typed(f"Deprecated{key}")
    def by_axis(_: list[DType], x: Tensor, axis: Dims = None, ddof: int = 0, keepdims: bool = False) -> Result:
        return op(x, dims_or_all(axis), keepdims, ddof)

    @route_typed(key)
    def by_dim(
        _: list[DType], x: Tensor, dim: Dims = None, correction: int | None = None, keepdim: bool = False
    ) -> Result:
        if correction is None:  # the method's default depends on the device
            correction = int(op is statistics.var or x.device == "Ascend")
        return op(x, dims_or_all(dim), keepdim, correction)


_serve_spread(statistics.var, "Var")
_serve_spread(statistics.std, "Std")


@ADAPTERS.local(histogram.histc)
def _histc(x: Tensor, bins: int, low: float, high: float) -> Tensor:
    if not x.size:
        return FRAMEWORK.full((bins,), 0, x)
    if not host.uses_cpu_kernels(x):
        return mint.histc(x, bins, low, high)
    return ops.cast(ops.histc(ops.cast(x, ms.float32), bins, low, high), x.dtype)


@ADAPTERS.serve("HistcExt")
def _adapt_histc(_: Function, x: Tensor, bins: int = 100, low: float = 0, high: float = 0) -> Result:
    if low == high == 0 and x.size:  # the range is that of the data, which no rank may take from its shard alone
        low, high = (extreme(x, None).item() for extreme in (reductions.amin, reductions.amax))
    return histogram.histc(x, bins, low, high) if low < high else NotImplemented


@ADAPTERS.serve("Histogram")
def _adapt_legacy_histc(func: Function, x: Tensor) -> Result:
    is_served = x.dtype == ms.float32  # other types are counted in a type that is not their own
    return (
        _adapt_histc(func, x, *(func.attrs[name] for name in ("bins", "min", "max"))) if is_served else NotImplemented
    )


# Scans and order


def _with_wide_indices(values: Tensor, indices: Tensor) -> tuple[Tensor, Tensor]:
    return values, ops.cast(indices, ms.int64)


def _serve_scan(op: DistributedOp, function: Callable[[Tensor, int], Tensor], key: str) -> None:
    @ADAPTERS.local(op)
    def local(x: Tensor, dim: int, dtype: str | None) -> Tensor:
        return function(x if dtype is None else FRAMEWORK.cast(x, dtype_named(dtype)), dim)

    inclusive = typed(lambda _, x, axis, *flags: op(x, axis, x.spec.dtype.name))

    @ADAPTERS.serve(key)
    def adapter(func: Function, x: Tensor, axis: int, exclusive: bool = False, reverse: bool = False) -> Result:
        if not exclusive and not reverse:
            return inclusive(func, x, axis, exclusive, reverse)
        return for_each(Batch.beside(key, x.ndim, axis), func, x, axis, exclusive, reverse)


_serve_scan(scans.cumsum, ops.cumsum, "CumSum")
_serve_scan(scans.cumprod, ops.cumprod, "CumProd")


@route_typed("CumsumExt", "DeprecatedCumsum")
def _adapt_cumsum(
    types: list[DType], x: Tensor, dim: int | None = None, dtype: NativeType = None, *, axis: int | None = None
) -> Result:
    dim = dim if axis is None else axis
    if x.device != "Ascend" and dtype is not None and types[0] != x.spec.dtype:  # there the cast comes last
        types = [x.spec.dtype if x.spec.dtype.is_inexact or x.spec.dtype.itemsize >= 4 else dtype_named("int32")]
    return scans.cumsum(views.reshape(x, (-1,)) if dim is None else x, dim or 0, types[0].name)


ADAPTERS.local(scans.cummax)(ops.cummax)
ADAPTERS.local(scans.cummin)(ops.cummin)
route_typed("Cummax")(lambda _, x, axis: scans.cummax(x, axis))
route_typed("Cummin", "CumminExt")(lambda _, x, axis: scans.cummin(x, axis))


def _serve_best(name: str, index_op: DistributedOp, pair_op: DistributedOp) -> None:
    """`name` is "Max" or "Min"."""
    find, find_pair = getattr(ops, index_op.op_name), getattr(ops, name.lower())
    ADAPTERS.local(pair_op)(lambda x, dim, keepdim: _with_wide_indices(*find_pair(x, dim, keepdim)))

    @ADAPTERS.local(index_op)
    def local(x: Tensor, dim: int | None, keepdim: bool) -> Tensor:
        return ops.cast(find(x, dim, keepdim), ms.int64)

    @route_typed(f"Arg{name}Ext", f"DeprecatedArg{name.lower()}")
    def index(_: Function, x: Tensor, dim: int | None = None, keepdim: bool = False, **named: Any) -> Result:
        dim, keepdim = named.get("axis", dim), named.get("keepdims", keepdim)
        return index_op(x, dim, keepdim and dim is not None)

    route_typed(f"Arg{name.lower()}")(lambda _, x, axis, output_type: index_op(x, axis, False))
    route_typed(f"{name}Dim")(lambda _, x, dim, keepdim=False: pair_op(x, dim, keepdim))
    route_typed(f"Arg{name}WithValue")(lambda _, x, axis=0, keep_dims=False: pair_op(x, axis, keep_dims)[::-1])


_serve_best("Max", order.argmax, order.max_with_index)
_serve_best("Min", order.argmin, order.min_with_index)


@ADAPTERS.local(order.topk)
def _topk(x: Tensor, dim: int, k: int, largest: bool, ordered: bool) -> tuple[Tensor, Tensor]:
    return _with_wide_indices(*ops.topk(x, k, dim, largest, ordered))


@ADAPTERS.serve("TopK", "TopkExt", "DeprecatedTopk")
def _adapt_topk(
    func: Function, x: Tensor, k: int, dim: int | None = None, largest: bool = True, sorted: bool = True
) -> Result:
    if not isinstance(k, int):
        return NotImplemented
    others = (-1, True, True) if func.name == "TopkExt" else ()  # which has no defaults
    index_type = result_types(func, x, 1, *others)[1]
    values, indices = order.topk(x, -1 if dim is None else dim, k, largest, func.attrs.get("sorted", sorted))
    return values, pointwise.cast(indices, index_type)


@ADAPTERS.local(order.sort)
def _sort(x: Tensor, dim: int, descending: bool, stable: bool) -> tuple[Tensor, Tensor]:
    return _with_wide_indices(*x.sort(dim=dim, descending=descending, stable=stable))


@route_typed("SortExt", "DeprecatedSort", "ArgSort", "DeprecatedArgsort")
def _adapt_sort(
    types: list[DType],
    x: Tensor,
    dim: int = -1,
    descending: bool = False,
    stable: bool = False,
    *,
    axis: int | None = None,
) -> Result:
    pair = order.sort(x, dim if axis is None else axis, descending, stable)
    return pair if len(types) == 2 else pair[1]


@ADAPTERS.serve("Sort")
def _adapt_legacy_sort(func: Function, x: Tensor) -> Result:
    index_type = result_types(func, x)[1]
    values, indices = order.sort(x, func.attrs["axis"], func.attrs["descending"], True)
    return values, pointwise.cast(indices, index_type)


ADAPTERS.local(order.median_with_index)(ops.median)
route_typed("MedianDim")(lambda _, x, dim=-1, keepdim=False: order.median_with_index(x, dim, keepdim))


@ADAPTERS.serve("Median")
def _adapt_median(func: Function, x: Tensor) -> Result:
    attrs = func.attrs
    if attrs["global_median"] or attrs["ignore_nan"]:
        return NotImplemented
    return order.median_with_index(x, attrs["axis"], attrs["keep_dims"])
