"""A stand-in accelerator for a machine without one. `install` makes PyTorch's "npu" device, for the whole process.

Its tensors lie in the host's memory and its kernels are the CPU's, so values are real. To everything else they are on a
device: autograd runs on the device's own thread, autocast is CUDA's, and mixing them with host tensors raises where
CUDA would. It shows nothing about streams, or about the numerics and missing kernels of a real device. An
error that leaves a backward pass aborts the process, so a test must catch it on autograd's thread.
"""

import collections
import contextlib
import functools
import re

import torch
from torch.utils.backend_registration import _DummyBackendModule, _setup_privateuseone_for_python_backend

from hyper_parallel.base import tree

NAME = "npu"
aten = torch.ops.aten

_HOST = torch.device("cpu")
_INDEXING = (aten.index, aten.index_put, aten.index_put_, aten._index_put_impl_)
_READING_TAGS = {torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape}
# These have one kernel for all devices, which knows only the real ones.
_GENERIC = {"_copy_from", "convolution", "convolution_backward", "conj_physical_", "ldexp", "ldexp_"}
# Of the ops that CUDA's autocast knows, these run in its type, these in their widest, and the others in float32.
_LOWERED = re.compile(r"conv|mm$|mv$|matmul|einsum|linear$|addr|prelu|_(vec|multi_)dot|_cell|attention")
_WIDENED = re.compile(r"^(addc|atan2|bilinear|cross$|v?dot|grid_sampler|index_put|tensordot|scatter_add)")
_has_kernel = torch._C._dispatch_has_kernel_for_dispatch_key
_counters = []


class _DeviceModule(_DummyBackendModule):
    """``torch.npu``. Random kernels are the CPU's, and so is their generator."""

    default_generators = (torch.default_generator,)

    def get_amp_supported_dtype(self):
        return [torch.bfloat16, torch.float16]

    def get_rng_state(self, device=None):
        return torch.get_rng_state()

    def set_rng_state(self, state, device=None):
        torch.set_rng_state(state)

    def device(self, device):
        return contextlib.nullcontext()

    def set_device(self, device):
        pass

    def synchronize(self, device=None):
        pass


@functools.cache
def install():
    """Register the device, which cannot be undone. The cache keeps the libraries alive, and so their kernels."""
    _setup_privateuseone_for_python_backend(NAME, _DeviceModule())
    torch.UntypedStorage.clone = _cloned_storage
    torch.Tensor.pin_memory, torch.Tensor.is_pinned = _pinned, _is_pinned
    library = torch.library.Library("aten", "IMPL")
    for name in torch._C._dispatch_get_all_op_names():
        if _needs_kernel(name):
            library.impl(name, functools.partial(_kernel, _op_named(name)), "PrivateUse1")
        if name.startswith("aten::") and _has_kernel(name, "AutocastCUDA"):
            library.impl(name, functools.partial(_autocast, _op_named(name)), "AutocastPrivateUse1")
    for key in ("Conjugate", "Negative"):  # which would resolve a lazy tensor by copying it, without end
        library.impl("_copy_from", torch.library.fallthrough_kernel, key)
    other_ops = torch.library.Library("_", "IMPL")
    other_ops.fallback(torch.library.fallthrough_kernel, "AutocastPrivateUse1")
    return library, other_ops


@contextlib.contextmanager
def blocking_copies():
    """Counts what would make the host wait for a real device: each "upload" to it, and each "read" from it.

    An upload from pinned memory with ``non_blocking=True`` does not.
    """
    _counters.append(collections.Counter())
    try:
        yield _counters[-1]
    finally:
        _counters.pop()


def _needs_kernel(name):
    if not name.startswith("aten::") or name == "aten::_fused_sdp_choice":  # which would pick a kernel of the CPU
        return False
    if name.removeprefix("aten::").partition(".")[0] in _GENERIC:
        return True
    return _has_kernel(name, "CPU") and not _has_kernel(name, "CompositeImplicitAutograd")


def _op_named(name):
    packet, _, overload = name.removeprefix("aten::").partition(".")
    return getattr(getattr(aten, packet), overload or "default")


def _autocast(op, /, *args, **kwargs):
    def is_cast(x):
        return torch.is_tensor(x) and not x.is_cpu and x.is_floating_point() and x.dtype != torch.float64

    name, dtype = op.overloadpacket.__name__, torch.get_autocast_dtype(NAME)
    if _WIDENED.search(name):
        dtype = functools.reduce(torch.promote_types, [x.dtype for x in tree.leaves(args, is_cast)], dtype)
    elif not _LOWERED.search(name):
        dtype = torch.float32
    with torch.autocast(NAME, enabled=False):
        return op(*tree.map_leaves(lambda x: x.to(dtype), args, is_cast), **kwargs)


def _kernel(op, /, *args, **kwargs):
    if op is aten._copy_from.default:
        op, args = aten.copy_.default, (args[1], torch.as_tensor(args[0]), *args[2:])
    aliases = _HostAliases()
    host_args, host_kwargs = aliases.to_host(args), {name: aliases.to_host(x) for name, x in kwargs.items()}
    copies = _copies_made(op, args, aliases.on_host)
    for counter in _counters:
        counter.update(copies)
    if any(isinstance(x, (int, float, complex)) and is_tensor for x, is_tensor in zip(args, _takes_tensors(op))):
        op = op.overloadpacket  # PyTorch had wrapped that number in a tensor, and only another overload takes it bare
    return aliases.to_device(op(*host_args, **host_kwargs))


@functools.cache
def _takes_tensors(op):
    return [str(argument.type) == "Tensor" for argument in op._schema.arguments]


def _copies_made(op, args, on_host):
    """The blocking copies of a call. As on CUDA, only copies, indices and 0-d inputs may be on the host."""
    if op is aten.copy_.default:
        is_queued = any(args[2:]) and _is_pinned(args[1])
        return ["read" if args[0].is_cpu else "upload"] if on_host and args[0].numel() and not is_queued else []
    indices = [x for x in args[1] if x is not None] if op.overloadpacket in _INDEXING else []
    strays = [x for x in on_host if x.ndim and not any(x is index for index in indices)]
    if strays or (op.overloadpacket.__name__.endswith("_") and any(x is args[0] for x in on_host)):
        raise RuntimeError(f"Expected all tensors to be on the same device, but {op} got {NAME}:0 and cpu.")
    if indices:
        return ["upload" if x.is_cpu else "read" for x in indices if x.is_cpu or x.dtype == torch.bool]
    return ["read"] if _READING_TAGS.intersection(op.tags) else []


class _HostAliases:
    """Host tensors over the memory of one call's device tensors."""

    def __init__(self):
        self.on_host = []  # the arguments that were there already
        self._pairs = []

    def to_host(self, x):
        if isinstance(x, (list, tuple)):
            return [self.to_host(item) for item in x]
        if isinstance(x, (torch.UntypedStorage, torch.TypedStorage)):
            return _storage_on(_HOST, x.untyped())
        if not isinstance(x, torch.Tensor):
            return _HOST if isinstance(x, torch.device) else x
        if x.is_cpu:
            self.on_host.append(x)
            return x
        if x.untyped_storage().nbytes():
            storage = _storage_on(_HOST, x.untyped_storage())
            alias = torch.empty(0, dtype=x.dtype).set_(storage, x.storage_offset(), x.shape, x.stride())
        else:  # a kernel may resize it, which borrowed memory does not allow
            alias = torch.empty_strided(x.shape, x.stride(), dtype=x.dtype)
        torch._C._set_conj(alias, x.is_conj())
        torch._C._set_neg(alias, x.is_neg())
        self._pairs.append((x, alias))
        return alias

    def to_device(self, result):
        """An argument that the kernel returned is that argument again, and a view of one shares its storage."""
        if isinstance(result, (list, tuple)):
            return type(result)(map(self.to_device, result))
        if not isinstance(result, torch.Tensor) or any(result is x for x in self.on_host):
            return result
        if result._is_zerotensor():  # which has no memory to share
            result = result.clone()
        x = next((x for x, alias in self._pairs if alias is result), None)
        if x is None:
            x = torch._C._acc.create_empty_tensor((0,), result.dtype)
            torch._C._set_conj(x, result.is_conj())
            torch._C._set_neg(x, result.is_neg())
        address = result.untyped_storage().data_ptr()
        shared = [
            each.untyped_storage() for each, _ in self._pairs if each.untyped_storage().data_ptr() == address != 0
        ]
        storage = shared[0] if shared else _storage_on(torch.device(NAME, 0), result.untyped_storage())
        # The CPU's `set_` changes only the description of a tensor, so it serves any device.
        return aten.set_.source_Storage_storage_offset.redispatch(
            torch._C.DispatchKeySet(torch._C.DispatchKey.CPU),
            *(x, storage, result.storage_offset(), result.shape, result.stride()),
        )


def _pinned(x):
    copy = x if _is_pinned(x) else x.clone()
    copy.untyped_storage().is_page_locked = True
    return copy


def _is_pinned(x):
    return x.is_cpu and hasattr(x.untyped_storage(), "is_page_locked")


def _storage_on(device, storage):
    alias = torch._C._construct_storage_from_data_pointer(storage.data_ptr(), device, storage.nbytes())
    alias.owner = storage
    return alias


def _cloned_storage(storage):
    """What `deepcopy` calls. PyTorch's own would ask the device for an allocator, and crash for lack of one."""
    clone = torch.UntypedStorage(storage.nbytes()).copy_(_storage_on(_HOST, storage))
    return clone if storage.device == _HOST else _storage_on(storage.device, clone)
