"""Runs MindSpore on shapes alone, and counts the memory that tensors would hold.

Below autograd, the meta device infers each op's results. It is entered for that alone: MindSpore's Python code does not
expect it, an op there takes the values away from a real operand, and a backward formula that has run there picks the
wrong kernels for the rest of the process. Above autograd, each op's node is therefore exchanged for one of ours, which
saves the same tensors and gives hollow gradients.
"""

import contextlib
import functools
import math
import re
from collections.abc import Callable, Hashable, Iterator, Sequence
from typing import Any

import mindspore as ms
import numpy as np
from mindspore import Parameter, Tensor, mint
from mindspore.ops import Primitive

from hyper_parallel.base import Array, Index, Kernel, tree
from hyper_parallel.base.dry import keeps_values, needs_values
from hyper_parallel.base.ledger import Ledger, Work, count_copies, counting
from hyper_parallel.base.tree import Tree
from hyper_parallel.frameworks.mindspore import hollow, host, private, watching
from hyper_parallel.frameworks.mindspore.autograd.gradients import is_higher_order
from hyper_parallel.frameworks.mindspore.calls import Function, is_in_place, is_random, written_by
from hyper_parallel.frameworks.mindspore.hollow import Block, block_of, is_hollow
from hyper_parallel.frameworks.mindspore.missed_calls import holds_dtensor
from hyper_parallel.frameworks.mindspore.patching import Original
from hyper_parallel.frameworks.mindspore.primitives import DTYPES
from hyper_parallel.frameworks.mindspore.tensor import FRAMEWORK, READERS, MindSporeFramework
from hyper_parallel.frameworks.mindspore.work import backward_work, work_of

Call = tuple[Sequence[Any], dict[str, Any]]
"""The arguments and the keywords of an op."""

_NO_WORK = Work()
_MOST_SETTINGS = 64  # the elements of an operand that may be a shape or a bound, which inference reads
_NEEDS_VALUES = re.compile("Not found op .* on device meta|output shape is dynamic|copy between src:meta")
# Autograd ignores a legacy primitive on the meta device. One is taken to save its operands, unless it is among these.
_CONSTANT = re.compile("StopGradient|Like|^Fill|OneHot")
_LINEAR = re.compile(
    "gather|scatter|slice|stack|add|sub|neg|sum|mean|cast|concat|pad|identity|reverse|roll|tri[lu]|dropout",
    re.IGNORECASE,
)
_VIEWS = re.compile(
    r"View|^(Reshape|ExpandDims|Squeeze|Flatten|Transpose$|BroadcastTo|ExpandAs|AsStrided|StopGradient)"
)


@contextlib.contextmanager
def shapes_only(ledger: Ledger) -> Iterator[None]:
    """In this block new tensors are hollow, and `ledger` counts them. Older ones and the generator stay unchanged."""
    mode = _ShapesOnly(ledger)
    wrappers: dict[str, Kernel] = {
        "getitem": mode.get_item,
        "setitem": mode.set_item,
        "assign value": mode.assign_value,
        "initialization": mode.initialize,
        "backward": mode.backward,
        "recompute": _without_early_stop,
        "jit call": _uncompiled,
    }
    with contextlib.ExitStack() as stack:
        stack.callback(ms.set_rng_state, Tensor(np.array(ms.get_rng_state().asnumpy())))
        stack.callback(hollow.running.pop)
        hollow.running.append(ledger)
        stack.callback(setattr, FRAMEWORK, "__class__", type(FRAMEWORK))
        FRAMEWORK.__class__, _DryFramework.mode = _DryFramework, mode
        for seam, wrapper in wrappers.items():
            stack.enter_context(private.within(seam, wrapper))
        stack.enter_context(watching.replaced((Tensor, name, _reader(name)) for name in READERS))
        stack.enter_context(watching.replaced([*watching.ops_through(mode.call), _kernels_through(mode.call)]))
        stack.enter_context(watching.replaced([watching.through(_with_address, Tensor, "untyped_storage")]))
        with counting(ledger), mode:
            yield


def _kernels_through(handler: watching.Handler) -> watching.Member:
    """The functions that redo a call on shards."""
    return Function, "__call__", lambda func, *args, **kwargs: handler(func.name, func.native, args, kwargs)


def _has_values(x: Array) -> bool:
    return not (x.is_meta or is_hollow(x))


def _is_known(x: Array) -> bool:
    """Whether a real kernel may take `x`. What autograd records must all be hollow, as the backward pass is."""
    return _has_values(x) and not x.has_init and not private.is_tracked(x)


def _is_higher_order() -> bool:
    return private.is_nested() or is_higher_order.get()


def _is_small(shape: Sequence[int], dtype: ms.Type) -> bool:
    return dtype in DTYPES and keeps_values(math.prod(shape), DTYPES[dtype].kind)


def _is_tensor(value: object) -> bool:
    return isinstance(value, Tensor)


def _hollow(shape: Sequence[int], dtype: ms.Type) -> Array:
    return _template(tuple(shape), dtype).data


@functools.lru_cache(4096)
def _template(shape: tuple[int, ...], dtype: ms.Type) -> Array:
    """Its `data` is a new tensor, and is made forty times as quickly."""
    with private.no_grad():
        return mint.empty(shape, dtype=dtype, device="meta")


def _nbytes(x: Array) -> int:
    return int(x.size * x.itemsize)


def _like(x: Array) -> Array:
    return _hollow(x.shape, x.dtype)


class _ShapesOnly(ms.MsDispatchMode):
    """Sees the ops on plain tensors. Those on DTensors come here as their kernels."""

    def __init__(self, ledger: Ledger) -> None:
        self._ledger, self._is_inside_call = ledger, False
        self._legacy: list[str] = []  # the last legacy primitive that the running call has come down to

    def call(self, name: str, function: Kernel, args: Sequence[Any], kwargs: dict[str, Any]) -> Tree:
        """Make a call that Python code makes."""
        if self._is_inside_call or not private.is_recording() or holds_dtensor((args, *kwargs.values())):
            return function(*args, **kwargs)
        operands = tree.leaves((args, kwargs), _is_tensor)
        if name == "__setitem__" or not any(map(private.is_tracked, operands)):
            return function(*args, **kwargs)
        if is_in_place(name):
            return self._written(operands[0], operands)
        twins = [self._node([x], [self._alias(x)], [])[0] if private.is_tracked(x) else x for x in operands]
        args, kwargs = tree.replace_leaves((args, kwargs), twins, _is_tensor)
        legacy = self._legacy = []
        before = self._ledger.work
        with self._noting_saved() as noted:
            result = function(*args, **kwargs)
        given = {id(twin): x for twin, x in zip(twins, operands)}
        results = [x for x in tree.leaves(result, _is_tensor) if id(x) not in given]
        made = list(filter(private.is_tracked, results))
        if not made and legacy and not _CONSTANT.search(legacy[-1]):
            made = [x for x in results if FRAMEWORK.dtype(x).is_inexact]
            noted += [x for x in operands if not (private.is_tracked(x) and _LINEAR.search(legacy[-1]))]
        # Autograd saves its own copy of a result, which has no block.
        saved = [x if block_of(x) else next((y for y in made if y.shape == x.shape), x) for x in noted]
        kept = list(map(self._alias, saved))
        if _is_higher_order() and not (_LINEAR.search(name) or _VIEWS.search(name)):
            kept = operands  # on which its gradients depend
        work = backward_work(name, self._ledger.work.since(before), sum(map(private.is_tracked, operands)))
        outputs = self._node(operands, list(map(self._alias, made)), kept, work)
        given.update(zip(map(id, made), outputs))
        noted.clear()
        return tree.map_leaves(lambda x: given.get(id(x), x), result, _is_tensor)

    @contextlib.contextmanager
    def _noting_saved(self) -> Iterator[list[Array]]:
        """What autograd saves in the block. A second derivative allows no hooks."""
        saved: list[Array] = []
        hooks = ms.saved_tensors_hooks(lambda x: saved.append(x.data), lambda x: x)
        with self._inside_call(), contextlib.nullcontext() if _is_higher_order() else hooks:
            yield saved

    @contextlib.contextmanager
    def _inside_call(self) -> Iterator[None]:
        before, self._is_inside_call = self._is_inside_call, True
        try:
            yield
        finally:
            self._is_inside_call = before

    def _alias(self, x: Array) -> Array:
        """A hollow tensor with the memory of `x`, of which autograd knows nothing."""
        return self._met(x).attach(_like(x), hollow.is_strided(x))

    def __ms_dispatch__(self, func: Any, args: Sequence[Any], kwargs: dict[str, Any] | None = None) -> Any:
        name, call = func.name, (args, kwargs or {})
        if args and isinstance(args[0], Primitive):
            self._legacy[:] = [name]
        else:
            func = private.op_named(name) or func
        with self._inside_call():
            return self._run(name, func, call, written_by(name, args))

    def _run(self, name: str, func: Kernel, call: Call, written: list[Array]) -> Tree:
        operands = tree.leaves(call, _is_tensor)
        result = self._result(name, func, call, operands, written)
        blocks = list(map(block_of, operands))
        results = written or [x for x in tree.leaves(result, _is_tensor) if block_of(x) not in blocks]
        if results:
            self._ledger.add(work_of(name, call[0], operands, results))
        return result

    def _result(self, name: str, func: Kernel, call: Call, operands: list[Array], written: list[Array]) -> Tree:
        is_known = all(map(_is_known, operands)) and not is_random(name)
        if is_known and written and all(self._met(x).is_own for x in written):
            return self._computed(name, func, call, operands)
        try:
            twins, result = _inferred(func, call, operands)
        except RuntimeError as error:
            if is_known and not written:
                return self._computed(name, func, call, operands)
            if _NEEDS_VALUES.search(str(error)):
                raise needs_values(name) from error
            raise
        if is_known and not written and all(_is_small(x.shape, x.dtype) for x in tree.leaves(result, _is_tensor)):
            with contextlib.suppress(RuntimeError):  # many ops have kernels only on Ascend
                return self._computed(name, func, call, operands)
        for x in written:
            self.forget(x)
        if written and name.startswith("Inplace"):
            return written[0]
        given = {id(twin): x for twin, x in zip(twins, operands)}
        return tree.map_leaves(
            lambda x: given[id(x)] if id(x) in given else self._counted(name, x, operands), result, _is_tensor
        )

    def _computed(self, name: str, func: Kernel, call: Call, operands: list[Array]) -> Tree:
        return tree.map_leaves(lambda x: self._counted(name, x, operands), func(*call[0], **call[1]), _is_tensor)

    def _counted(self, name: str, result: Array, operands: list[Array]) -> Array:
        """An op's result with its block. Meta tensors have no addresses to compare."""
        if block_of(result):
            return result
        is_part = result.untyped_storage().nbytes() != result.size * result.itemsize or not result.is_contiguous()
        if not operands or not (is_part or _VIEWS.search(name)):
            return self.allocated(result)
        was_strided, view = hollow.is_strided(operands[0]), result
        if result.is_meta and not private.is_tracked(result):
            view = _like(result)
        if was_strided and name.startswith(("Reshape", "Flatten")):
            return self.allocated(view)
        return self._met(operands[0]).attach(view, was_strided or not result.is_contiguous())

    def _node(
        self, operands: list[Array], outputs: list[Array], saved: list[Array], work: Work = _NO_WORK
    ) -> list[Array]:
        """`outputs`, which autograd takes to depend on `operands`, at the cost of `work` in a backward pass."""
        forms = [(x.shape, x.dtype) if private.is_tracked(x) else None for x in operands]
        if not outputs or not any(forms):
            return outputs

        def backward(given: list[Array]) -> list[Array]:
            self._ledger.add(work)
            grads = [self.allocated(_hollow(*form)) for form in forms if form]
            sources = [x for x in given if x is not None]
            found = iter(self._node(sources, grads, sources, work))  # for a second derivative
            return [next(found) if form else None for form in forms]

        return private.kernel_node(operands, outputs, saved, backward)

    def _written(self, x: Array, operands: list[Array]) -> Array:
        self.forget(x)
        count_copies(1, _nbytes(operands[-1]))
        return self._node(operands, [x], [])[0]

    def allocated(self, x: Array, is_own: bool = True) -> Array:
        """Count the memory of a tensor that has not been seen before."""
        phase = self._ledger.phase
        if phase != "setup" and private.is_recording():  # a backward pass records only to recompute activations
            phase = "forward"
        return Block(0 if x.has_init else x.size * x.itemsize, phase, not x.is_meta, is_own).attach(x)

    def _met(self, x: Array) -> Block:
        return block_of(x) or self._met(self.allocated(x, is_own=False))

    def forget(self, x: Array) -> None:
        """`x` is written. If it is real, it keeps its memory as it is."""
        self._met(x).has_values = False

    def get_item(self, original: Original, x: Array, index: object) -> Array:
        """Subscripts make their views natively."""
        parts = tree.leaves(index, _is_tensor)
        if holds_dtensor(parts) or all(map(_is_known, [x, *parts])):
            return original(x, index)
        if any(part.dtype == ms.bool and not _has_values(part) for part in parts):
            raise needs_values("a selection by mask")
        self._legacy[:] = ["StridedSlice"]  # or a view, or a gather
        with private.without_modes():
            return self._run("__getitem__", original, ((x, index), {}), [])

    def set_item(self, original: Original, x: Array, index: object, value: object) -> Array:
        operands = [x, *tree.leaves((index, value), _is_tensor)]
        if holds_dtensor(operands) or (all(map(_is_known, operands)) and self._met(x).is_own):
            return original(x, index, value)
        return self._written(x, operands)

    def assign_value(self, original: Original, x: Array, value: Array) -> Array:
        """`x` takes the memory of `value`."""
        if holds_dtensor((value,)):
            return original(x, value)
        if not (x.is_meta or x.has_init or self._met(x).is_own):
            self.forget(x)
            return x
        original(x, value)
        return (block_of(value) or self._met(self.allocated(value))).attach(x)

    def initialize(self, original: Original, x: Array, *args: Any, **kwargs: Any) -> Array:
        """Only a few integers are really initialised, such as a step counter."""
        if not DTYPES[x.dtype].is_inexact and _is_small(x.shape, x.dtype):
            return original(self.allocated(x), *args, **kwargs)
        x.assign_value(self.allocated(_hollow(x.shape, x.dtype)))
        x.init = None
        return x

    def backward(self, original: Original, *args: Any, **kwargs: Any) -> Tree:
        ledger = self._ledger
        if ledger.phase in ("setup", "backward"):
            return original(*args, **kwargs)
        ledger.enter("backward")
        gradients = original(*args, **kwargs)
        nbytes = sum(map(_nbytes, tree.leaves(gradients, _is_tensor)))
        ledger.note()
        ledger.phase, ledger.gradients = "update", max(ledger.gradients, nbytes)
        return gradients


def _inferred(func: Kernel, call: Call, operands: list[Array]) -> tuple[list[Array], Tree]:
    """What an op got on the meta device, and its result. It gets copies of the shapes and bounds that it reads."""

    def run(twins: list[Array]) -> tuple[list[Array], Tree]:
        args, kwargs = tree.replace_leaves(call, twins, _is_tensor)
        with private.on_device("meta"):
            return twins, func(*args, **kwargs)

    try:
        return run([_twin(x, place) for place, x in enumerate(operands)])
    except RuntimeError:
        if not any(map(_is_setting, operands)):
            raise
    return run(
        [Tensor.from_numpy(x.asnumpy().copy()) if _is_setting(x) else _twin(x, i) for i, x in enumerate(operands)]
    )


def _is_setting(x: Array) -> bool:
    return _is_known(x) and bool(0 < x.size <= _MOST_SETTINGS)


def _twin(x: Array, place: int) -> Array:
    """Some of the ops that write insist on a Parameter."""
    return x if x.is_meta else _parameter(x.shape, x.dtype, place) if isinstance(x, Parameter) else _like(x)


@functools.lru_cache(4096)
def _parameter(shape: tuple[int, ...], dtype: ms.Type, place: int) -> Array:
    return Parameter(_hollow(shape, dtype), f"operand {place}", False)


def _without_early_stop(original: Original, block: Kernel, of_output: bool, _: bool, *args: Any, **kwargs: Any) -> Tree:
    """MindSpore would keep the exception that stops a recomputation, and with it our tensors."""
    return original(block, of_output, False, *args, **kwargs)


def _uncompiled(original: Original, executor: private.JitExecutor, *args: Any, **kwargs: Any) -> object:
    if private.is_graph_transform(executor.fn):
        raise TypeError("A dry run cannot follow ms.vmap, ms.jacrev or ms.jacfwd, which compile. Use batched ops.")
    return executor.fn(*args, **kwargs)


def _with_address(_: str, untyped_storage: Kernel, args: Sequence[Array], __: object) -> object:
    """Code tells storages apart by their addresses, which are all 0 on the meta device."""
    [x] = args
    storage = untyped_storage(x)
    if x.is_meta:
        storage.data_ptr = functools.partial(int, id(block_of(x) or x))
    return storage


def _reader(name: str) -> Callable[..., Any]:
    original = getattr(Tensor, name)

    def read(x: Array, *args: Any, **kwargs: Any) -> Any:
        if _has_values(x):
            return original(x, *args, **kwargs)
        if x.size:
            raise needs_values(name.strip("_"))
        return original(Tensor.from_numpy(np.empty(x.shape, host.value_type(x.dtype))), *args, **kwargs)

    return read


def _copied(x: Array, pieces: int = 1) -> Array:
    count_copies(pieces, _nbytes(x))
    return x


class _DryFramework(MindSporeFramework):
    """What `FRAMEWORK` is in a dry run, where its buffers must not come from NumPy."""

    mode: _ShapesOnly

    def has_values(self, x: Array) -> bool:
        return _has_values(x)

    def accelerator(self, x: Array) -> str | None:
        return None

    def empty(self, shape: Sequence[int], like: Array) -> Array:
        return self.mode.allocated(_hollow(shape, like.dtype))

    def full(self, shape: Sequence[int], value: complex, like: Array) -> Array:
        is_empty_gradient = 0 in shape and hollow.running[-1].phase == "backward"  # whose real sum logs a warning
        if is_empty_gradient or not _is_small(shape, like.dtype):
            return self.empty(shape, like)
        return self.mode.allocated(super().full(shape, value, self.blank((), like)))

    def from_numpy(self, array: np.ndarray, like: Array | None = None, dtype: Any = None) -> Array:
        return super().from_numpy(array, None, dtype)

    def clone(self, x: Array) -> Array:
        if _is_known(x):
            return self.mode.allocated(super().clone(x)) if _is_small(x.shape, x.dtype) else self.empty(x.shape, x)
        return super().clone(x)

    def write(self, x: Array, index: Index, value: Array) -> None:
        block = block_of(x)
        if _has_values(x) and _has_values(value) and block is not None and block.is_own:
            super().write(x, index, value)
        else:
            self.mode.forget(x)
            count_copies(1, _nbytes(value))

    def pack(self, x: Array, pieces: Sequence[Any]) -> Array:
        return _copied(self.empty_result((sum(piece.size for piece in pieces),), x), len(pieces))

    def _taken(self, x: Array, positions: Array) -> Array:
        return _copied(self.empty((positions.size, *x.shape[1:]), x))

    def _added(self, rows: Array, positions: Array, length: int) -> Array:
        count_copies(1, _nbytes(rows))
        return _copied(self.empty((length, *rows.shape[1:]), rows))

    def shares_memory(self, a: Array, b: Array) -> bool:
        if a.is_meta or b.is_meta:
            return a is b or bool(block_of(a) is block_of(b) is not None and a.size and b.size)
        return super().shares_memory(a, b)

    def place_of(self, x: Array) -> Hashable:
        return (block_of(x) or id(x), x.storage_offset(), tuple(x.stride())) if x.is_meta else super().place_of(x)

    def _no_view(self, x: Array) -> Array:
        block = block_of(x)
        return block.attach(_like(x)) if block and x.is_meta else super()._no_view(x)
