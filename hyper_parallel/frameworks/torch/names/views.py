"""Views in PyTorch."""

from typing import Any

import torch
from torch import Tensor

from hyper_parallel.base.errors import LayoutError
from hyper_parallel.frameworks.torch.leaves import accumulator_of
from hyper_parallel.frameworks.torch.tensor import ROUTER
from hyper_parallel.ops import views
from hyper_parallel.ops.aliasing import become, unpacked

for _op in (views.reshape, views.view, views.reshape_copy):
    ROUTER.local(_op)(torch.reshape)
ROUTER.local(views.permute)(torch.permute)
ROUTER.local(views.unsqueeze)(torch.unsqueeze)
ROUTER.local(views.squeeze)(torch.squeeze)
ROUTER.local(views.broadcast_to)(torch.broadcast_to)
ROUTER.local(views.view_dtype)(Tensor.view)
ROUTER.local(views.view_as_real)(torch.view_as_real)
ROUTER.local(views.view_as_complex)(torch.view_as_complex)


@ROUTER.local(views.contiguous)
def _contiguous(x: Tensor, _: Any) -> Tensor:
    return x.contiguous()


@ROUTER.route(torch.reshape, Tensor.reshape)
def _route_reshape(_: Any, input: Tensor, *sizes: Any, shape: Any = None) -> Any:
    return views.reshape(input, unpacked(sizes) if sizes else shape)


@ROUTER.route(Tensor.view)
def _route_view(_: Any, input: Tensor, *sizes: Any, size: Any = None, dtype: Any = None) -> Any:
    given = unpacked(sizes) if sizes else dtype or size
    if isinstance(given, torch.dtype):
        return views.view_dtype(input, given) if given.itemsize == input.dtype.itemsize else NotImplemented
    return views.view(input, given)


@ROUTER.route(Tensor.view_as)
def _route_view_as(_: Any, input: Tensor, other: Tensor) -> Any:
    return views.view(input, other.shape)


@ROUTER.route(Tensor.reshape_as)
def _route_reshape_as(_: Any, input: Tensor, other: Tensor) -> Any:
    return views.reshape(input, other.shape)


@ROUTER.route(Tensor.contiguous)
def _route_contiguous(_: Any, input: Tensor, memory_format: Any = torch.contiguous_format) -> Any:
    return views.contiguous(input) if memory_format == torch.contiguous_format else NotImplemented


@ROUTER.route(torch.flatten, Tensor.flatten)
def _route_flatten(_: Any, input: Tensor, start_dim: int = 0, end_dim: int = -1) -> Any:
    return views.flatten(input, start_dim, end_dim)


@ROUTER.route(torch.ravel, Tensor.ravel)
def _route_ravel(_: Any, input: Tensor) -> Any:
    return views.flatten(views.contiguous(input))


@ROUTER.route(torch.unflatten, Tensor.unflatten)
def _route_unflatten(_: Any, input: Tensor, dim: int, sizes: Any) -> Any:
    return views.unflatten(input, dim, sizes)


@ROUTER.route(torch.permute, Tensor.permute)
def _route_permute(_: Any, input: Tensor, *order: Any, dims: Any = None) -> Any:
    return views.permute(input, unpacked(order) if order else dims)


@ROUTER.route(torch.transpose, Tensor.transpose, torch.swapdims, Tensor.swapdims)
def _route_transpose(_: Any, input: Tensor, dim0: int, dim1: int) -> Any:
    return views.transpose(input, dim0, dim1)


@ROUTER.route(torch.swapaxes, Tensor.swapaxes)
def _route_swapaxes(_: Any, input: Tensor, axis0: int, axis1: int) -> Any:
    return views.transpose(input, axis0, axis1)


@ROUTER.route(torch.t, Tensor.t)
def _route_t(_: Any, input: Tensor) -> Any:
    return views.reverse_dims(input) if input.ndim <= 2 else NotImplemented


@ROUTER.route(Tensor.T.__get__)
def _route_reverse_dims(_: Any, input: Tensor) -> Any:
    return views.reverse_dims(input)


@ROUTER.route(Tensor.mT.__get__)
def _route_matrix_transpose(_: Any, input: Tensor) -> Any:
    return views.transpose(input, -2, -1) if input.ndim else views.permute(input, ())


@ROUTER.route(Tensor.mH.__get__, torch.adjoint, Tensor.adjoint)
def _route_adjoint(func: Any, input: Tensor) -> Any:
    transposed = _route_matrix_transpose(func, input)
    return transposed.conj() if input.is_complex() else transposed


@ROUTER.route(Tensor.H.__get__)
def _route_hermitian(func: Any, input: Tensor) -> Any:
    return _route_adjoint(func, input) if input.ndim <= 2 else NotImplemented


@ROUTER.route(torch.movedim, Tensor.movedim, torch.moveaxis, Tensor.moveaxis)
def _route_movedim(_: Any, input: Tensor, source: Any, destination: Any) -> Any:
    return views.movedim(input, source, destination)


@ROUTER.route(torch.unsqueeze, Tensor.unsqueeze)
def _route_unsqueeze(_: Any, input: Tensor, dim: int) -> Any:
    return views.unsqueeze(input, dim)


@ROUTER.route(torch.squeeze, Tensor.squeeze)
def _route_squeeze(_: Any, input: Tensor, *dims: Any, dim: Any = None) -> Any:
    dim = unpacked(dims) if dims else dim
    return views.squeeze(input, None if dim in (0, -1) and not input.ndim else dim)


@ROUTER.route(torch.broadcast_to, Tensor.broadcast_to, Tensor.expand)
def _route_expand(_: Any, input: Tensor, *sizes: Any, size: Any = None) -> Any:
    return views.broadcast_to(input, unpacked(sizes) if sizes else size)


@ROUTER.route(Tensor.expand_as)
def _route_expand_as(_: Any, input: Tensor, other: Tensor) -> Any:
    return views.broadcast_to(input, other.shape)


@ROUTER.route(torch.broadcast_tensors)
def _route_broadcast_tensors(_: Any, *tensors: Tensor) -> Any:
    shape = torch.broadcast_shapes(*(x.shape for x in tensors))
    return tuple(x if x.shape == shape else views.broadcast_to(x, shape) for x in tensors)


_LEAST_DIMS = {getattr(home, f"atleast_{ndim}d"): ndim for home in (torch, torch._VF) for ndim in (1, 2, 3)}


@ROUTER.route(*_LEAST_DIMS)
def _route_atleast(func: Any, *tensors: Any) -> Any:
    given, ndim = unpacked(tensors), _LEAST_DIMS[func]
    return views.at_least(given, ndim) if isinstance(given, Tensor) else tuple(views.at_least(x, ndim) for x in given)


@ROUTER.route(torch.view_as_real)
def _route_view_as_real(_: Any, input: Tensor) -> Any:
    return views.view_as_real(input)


@ROUTER.route(torch.view_as_complex)
def _route_view_as_complex(_: Any, input: Tensor) -> Any:
    return views.view_as_complex(input)


@ROUTER.route(Tensor.squeeze_, Tensor.unsqueeze_, Tensor.t_, Tensor.transpose_, Tensor.swapdims_, Tensor.swapaxes_)
def _route_view_in_place(func: Any, input: Any, *args: Any, **kwargs: Any) -> Any:
    name, is_recording = func.__name__, torch.is_grad_enabled()
    if input.requires_grad and input.is_leaf and is_recording:
        raise RuntimeError(f"{name} cannot change a leaf that requires grad in place. Call it under torch.no_grad().")
    with torch.set_grad_enabled(is_recording or not input.requires_grad):  # a view from no_grad refuses later writes
        view = getattr(input, name[:-1])(*args, **kwargs)
    is_alias = view._storage is input._storage
    # A view that was taken under no_grad also claims to be a leaf that requires a gradient.
    has_grad = input.requires_grad and input.is_leaf and not input._shards[0]._is_view()
    if input.retains_grad or not (is_recording or input.is_leaf) or (has_grad and not is_alias):
        raise LayoutError(
            f"{name} would cut {input._spec!r} off from its gradient. Use {name[:-1]}, which returns a new tensor."
        )
    if has_grad:
        _keep_leaves(input, view)
    return become(input, view) if is_alias else NotImplemented


def _keep_leaves(leaf: Any, view: Any) -> None:
    """Give `view` the shards that autograd knows as those of `leaf`, with its own shapes and strides."""
    accumulator = accumulator_of(leaf)
    accumulator.read()  # what is outstanding belongs to the old layout
    for shard, new in zip(leaf._shards, view._shards):
        shard.data = new
    accumulator.spec, view._shards = view._spec, leaf._shards
