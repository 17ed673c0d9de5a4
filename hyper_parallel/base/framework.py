"""What the framework-free layers may ask of MindSpore, PyTorch or NumPy, and how they find the one in use."""

import abc
import importlib
import math
import pkgutil
import zlib
from collections.abc import Callable, Hashable, Iterable, Sequence
from types import EllipsisType, SimpleNamespace
from typing import Any, NamedTuple

import numpy as np

from hyper_parallel.base.dtypes import DType
from hyper_parallel.base.ledger import count_copies
from hyper_parallel.base.tree import Tree

Array = Any
"""A plain tensor of any framework."""

Kernel = Callable[..., Any]
"""A function of plain tensors, such as one that a rank runs on its shards."""

Index = tuple[slice | np.ndarray, ...]
"""For each leading dim, a slice or an ascending array of positions. Dims combine as an outer product."""


class Piece(NamedTuple):
    """A box of elements within one array."""

    where: Index
    shape: tuple[int, ...]
    size: int

    @classmethod
    def at(cls, where: Iterable[slice | np.ndarray]) -> "Piece":
        where = tuple(where)
        shape = tuple([dim.stop - dim.start if isinstance(dim, slice) else len(dim) for dim in where])
        return cls(where, shape, math.prod(shape))


def outer_index(index: Index, shape: Sequence[int]) -> tuple[slice | np.ndarray | EllipsisType, ...]:
    """`index` for NumPy-style indexing, in which several arrays would pair up instead of forming a product."""
    listed = [dim for dim, positions in enumerate(index) if not isinstance(positions, slice)]
    if len(listed) < 2:
        return (*index, ...)
    first, stop = listed[0], listed[-1] + 1
    grid = np.ix_(*(np.arange(size)[positions] for positions, size in zip(index[first:stop], shape[first:stop])))
    return (*index[:first], *grid, *index[stop:])


ArraysFunction = Callable[[list[Array]], list[Array]]
SavingForward = Callable[[list[Array]], tuple[list[Array], list[Array]]]
SavingBackward = Callable[[list[Array], list[Array]], list[Array | None]]


class Layer(NamedTuple):
    """Which arguments of a product are an input, a weight matrix and perhaps a bias."""

    x: int
    weight: int
    bias: int | None
    is_transposed: bool  # whether the weight is (out, in)

    def operands(self, args: Sequence[Array]) -> tuple[Array, Array, Array | None]:
        return args[self.x], args[self.weight], None if self.bias is None else args[self.bias]


class Framework(abc.ABC):
    """The local primitives of one framework. A new array lies on the device of the array that it is made from.

    `local` holds the framework's function for each library op, under the op's name and with the op's signature.
    Kernels call these (``xp.local.where(...)``), and so does calling an op object directly.
    """

    name: str
    accepts_empty = True  # whether kernels can be trusted with tensors that have no elements
    unlinks_views = False  # whether autograd may lose track of views when their memory is written
    wrapping_lookups: frozenset[str] = frozenset()  # the gather ops that count negative indices from the end
    on_unused_output: Callable[[list[int]], None] | None = None  # how hp.verify sees ranks' graphs differ

    def __init__(self) -> None:
        self.local = SimpleNamespace()

    @abc.abstractmethod
    def wrap(self, shards: list[Array], spec: Any) -> Any:
        """The framework's DTensor with these hosted shards and this `TensorSpec`."""

    def before_write(self, tensor: Any) -> None:  # noqa: B027
        """Where a framework that `unlinks_views` makes up for it, for a DTensor that may have had some."""

    def after_write(self, tensor: Any) -> None:  # noqa: B027
        """The same, once the shards are written."""

    @abc.abstractmethod
    def function_named(self, name: str) -> Kernel | None:
        """The framework's own function called `name`, which a user's op of that name runs on the shards."""

    @abc.abstractmethod
    def dtype(self, x: Array) -> DType: ...

    def is_dense(self, x: Array) -> bool:
        """Whether `x` can be a shard, which a sparse or quantized tensor cannot."""
        return True

    def has_values(self, x: Array) -> bool:
        """Whether `x` is more than a shape, which a meta tensor and most tensors of a dry run are not."""
        return True

    def accelerator(self, x: Array) -> str | None:
        """The name of the device that `x` lies on, unless that is the host."""
        return None

    # Making and converting arrays

    @abc.abstractmethod
    def empty(self, shape: Sequence[int], like: Array) -> Array:
        """Uninitialised storage with the element type of `like`."""

    @abc.abstractmethod
    def full(self, shape: Sequence[int], value: complex, like: Array) -> Array:
        """`value` everywhere, with the element type of `like`."""

    @abc.abstractmethod
    def blank(self, shape: Sequence[int], like: Array) -> Array:
        """Zeros on the host that take no memory until they are touched, to try a call's arguments on."""

    @abc.abstractmethod
    def from_numpy(self, array: np.ndarray, like: Array | None = None, dtype: DType | None = None) -> Array:
        """`array` on the device of `like`, sharing its memory if possible. With `dtype`, its bytes read as that."""

    @abc.abstractmethod
    def to_numpy(self, x: Array) -> np.ndarray:
        """`x` on the host, sharing its memory if possible. A type that NumPy lacks comes as unsigned bit patterns."""

    def adopt(self, x: Array, copy: bool = False) -> Array:
        """A user's tensor as a shard. With `copy`, one that later writes to `x` cannot change without `version`."""
        return x

    def to_device(self, x: Array, device_type: str) -> Array:
        """`x` on this process's accelerator of that type, if it is on the host."""
        return x

    @abc.abstractmethod
    def clone(self, x: Array) -> Array:
        """A contiguous, differentiable copy."""

    @abc.abstractmethod
    def cast(self, x: Array, dtype: DType) -> Array: ...

    # Moving elements. These work for every element type, and on empty arrays.

    @abc.abstractmethod
    def reshape(self, x: Array, shape: Sequence[int]) -> Array: ...

    @abc.abstractmethod
    def concat(self, arrays: Sequence[Array], dim: int) -> Array: ...

    @abc.abstractmethod
    def read(self, x: Array, index: Index) -> Array:
        """The selected elements: differentiable, and possibly a view."""

    @abc.abstractmethod
    def write(self, x: Array, index: Index, value: Array) -> None:
        """Overwrite the selected elements of a buffer that autograd does not track."""

    def needs_copies(self, buffer: Array, pieces: int, source: Array) -> bool:
        """Whether so many pieces must be copied to or from all of `buffer`. Without values, they are only counted."""
        if self.has_values(source):
            return True
        count_copies(pieces, math.prod(buffer.shape) * self.dtype(buffer).itemsize)
        return False

    def pack(self, x: Array, pieces: Sequence[Piece]) -> Array:
        """The pieces of `x`, end to end in a new flat buffer."""
        buffer, start = self.empty((sum(piece.size for piece in pieces),), x), 0
        for piece in pieces if self.needs_copies(buffer, len(pieces), x) else ():
            slot = self.reshape(self.read(buffer, (slice(start, start + piece.size),)), piece.shape)
            self.write(slot, (), self.read(x, piece.where))
            start += piece.size
        return buffer

    @abc.abstractmethod
    def assign(self, x: Array, value: Array) -> None:
        """Overwrite all of `x` in place, in a way that its views and autograd see."""

    @abc.abstractmethod
    def keep(self, mask: Array | bool, x: Array, fill: complex) -> Array:
        """`x` where `mask` holds and `fill` elsewhere, in the type of `x` and still connected to it for autograd."""

    def keep_as_term(self, mask: Array, x: Array) -> Array:
        """`keep` with the identity of a sum, for a kernel's fresh result, which may be overwritten to save a buffer."""
        return self.keep(mask, x, self.dtype(x).identity("sum"))

    @abc.abstractmethod
    def reduce_first(self, x: Array, reduction: str) -> Array:
        """`x` reduced along dim 0 by sum, prod, max, min or a p-norm, in its own type. NaN wins max and min."""

    def divide(self, x: Array, divisor: int) -> Array:
        """``x / divisor`` in the type of `x`."""
        return x / divisor

    def multiply(self, x: Array, factor: int) -> Array:
        """``x * factor`` in the type of `x`."""
        return x * factor

    # Rows by position, for routing. Positions are flat int64 and in range, and there may be none.

    @abc.abstractmethod
    def take_rows(self, x: Array, positions: Array) -> Array:
        """``x[positions]`` as a new, differentiable array."""

    @abc.abstractmethod
    def add_rows(self, rows: Array, positions: Array, length: int) -> Array:
        """Its adjoint: `length` rows, each the sum of the `rows` at its position, starting from -0.0."""

    def sorts_on_device(self, index: Array) -> bool:
        """Whether `index` lies on a device where the next two methods work. If not, NumPy's do the work."""
        return False

    def bucket_of(self, values: Array, bounds: Array) -> Array:
        """For each value, the last of the ascending `bounds` that is no greater."""
        raise NotImplementedError

    def distinct(self, keys: Array, bounds: Array) -> tuple[Array, Array, Array]:
        """The distinct keys in ascending order, each key's place among them, and how many are below each bound.

        The first may have spare elements at its end, so that no shape depends on the data.
        """
        raise NotImplementedError

    # Aliasing

    @abc.abstractmethod
    def shares_memory(self, a: Array, b: Array) -> bool: ...

    @abc.abstractmethod
    def place_of(self, x: Array) -> Hashable:
        """A value that two live arrays of one shape and type share only if they are the same view of one memory."""

    def version(self, x: Array) -> int:
        """A counter that in-place writes raise, where the framework keeps one."""
        return 0

    def read_only(self, x: Array) -> Array:
        """`x` for a user who must not write it unnoticed. A framework without `version` forbids the write."""
        return x

    def counts_writes(self, x: Array) -> bool:
        """Whether `version` follows the in-place ops on `x`."""
        return False

    def differs(self, a: Array, b: Array) -> Array:
        """Whether two arrays of one shape and type differ anywhere, as one boolean on their device."""
        return self.local.logical_and(a != b, self.local.logical_or(a == a, b == b)).any()

    def checksum(self, x: Array) -> int:
        """A checksum of the values, equal on processes that hold equal values."""
        return zlib.crc32(self.to_numpy(x).tobytes()) if self.has_values(x) else 0

    # Gradients. The defaults suit a framework that has none.

    def grad_mode(self) -> Hashable:
        """Tells apart the modes (recording, not recording, ...) whose results must not be mixed."""
        return None

    def autocast_mode(self) -> Hashable:
        """What decides the element types of a kernel's results, besides its arguments."""
        return None

    def linked_empty(self, like: Array, sources: list[Array]) -> Array:
        """An empty array with the type of `like`, through which `sources` get gradients of zero."""
        forms = [(source.shape, self.empty((0,), source)) for source in sources]  # the node must not keep the sources
        return self.autograd_node(
            lambda _: [self.empty((0,), like)], lambda _: [self.full(shape, 0, each) for shape, each in forms], sources
        )[0]

    def replayed_grad_mode(self, recorded: Hashable) -> Hashable:
        """What `grad_mode` gives in a replay, at a place where it gave `recorded` in the recording."""
        return recorded

    def needs_grad(self, x: Array) -> bool:
        """Whether autograd is recording what is done to `x`. The answer is the same on all ranks."""
        return False

    def become(self, plain: Array, distributed: Any) -> bool:
        """Turn the object `plain` into `distributed`, which is used up, if it can be and nothing shares its memory."""
        return False

    def untracked(self, x: Array) -> Array:
        """The memory of `x`, whose use is not being recorded now, such that no later use is recorded either."""
        return x

    def differentiable(self, forward: ArraysFunction, backward: ArraysFunction, inputs: list[Array]) -> list[Array]:
        """``forward(inputs)`` as one autograd node. `backward` gets zeros for outputs that went unused."""
        shapes: list[Sequence[int]] = []

        def recording_shapes(values: list[Array]) -> list[Array]:
            outputs = forward(values)
            shapes[:] = [output.shape for output in outputs]
            return outputs

        def filling_gaps(grads: list[Array | None]) -> list[Array | None]:
            given = [grad for grad in grads if grad is not None]
            if not given:
                return [None] * arity
            if len(given) < len(grads) and self.on_unused_output is not None:
                self.on_unused_output([i for i, grad in enumerate(grads) if grad is None])
            return backward([self.full(shape, 0, given[0]) if g is None else g for g, shape in zip(grads, shapes)])

        arity = len(inputs)
        return self.autograd_node(recording_shapes, filling_gaps, inputs)

    def autograd_node(self, forward: ArraysFunction, backward: ArraysFunction, inputs: list[Array]) -> list[Array]:
        """The framework's custom function. `backward` gets None for unused outputs, and may itself be recorded."""
        return forward(inputs)

    def label_node(self, x: Array, label: object) -> None:
        """Keep `label` on the `autograd_node` that made `x`, for whoever reads the graph."""
        return

    def with_gradients_apart(self, kernel: Kernel, layer: Layer) -> Kernel:
        """The kernel of a product, whose weight's gradient a backward pass can then postpone."""
        return kernel

    def saving_node(self, forward: SavingForward, backward: SavingBackward, inputs: list[Array]) -> list[Array]:
        """`autograd_node` for a function whose backward needs arrays. Autograd keeps them, so that recomputation and
        its check for later writes apply. `forward` gives its outputs and those, which `backward` gets after `grads`.
        """
        return forward(inputs)[0]

    def gradients(self, loss: Callable[[list[Array]], Array], inputs: list[Array]) -> list[Array] | None:
        """The gradients of a scalar function of plain tensors (zeros for ignored ones), if there is autograd."""
        return None

    def gradient_sources(
        self, values: Sequence[Array], known: Sequence[Array] = ()
    ) -> set[tuple[Hashable, int | None]]:
        """Where gradients of `values` go, other than to `known` or a DTensor, if the framework can tell.

        A source is (a plain leaf, None) or (an `autograd_node`, the number of its result).
        """
        return set()

    def distributed(self, x: Array, distribute: Callable[[Array], Any]) -> Any:
        """``distribute(x)``, made a leaf or a parameter of its own if `x` is one."""
        return distribute(x)

    def call_whole(self, call: Callable[[], Tree], agree: Callable[[int], int]) -> Tree:
        """Run an op that has no rule so that all ranks get the same result. `agree` returns the first rank's number."""
        return call()


_ROOT_CLASSES = {("numpy", "ndarray"), ("torch", "Tensor"), ("mindspore", "Tensor")}
_by_type: dict[type, Framework | None] = {}


def framework_named(name: str) -> Framework:
    """Load a framework's support. Nothing imports it before the user shows one of its tensors or names it."""
    framework: Framework = importlib.import_module(f"hyper_parallel.frameworks.{name}").FRAMEWORK
    return framework


def find_framework(value: object) -> Framework | None:
    """The framework that `value` is a tensor of, if it is one."""
    kind = type(value)
    if kind not in _by_type:
        roots = _ROOT_CLASSES.intersection((base.__module__.partition(".")[0], base.__name__) for base in kind.__mro__)
        _by_type[kind] = framework_named(roots.pop()[0]) if roots else None
    return _by_type[kind]


def is_array(value: object) -> bool:
    """Whether `value` is a tensor of any framework, or one of the scalars that NumPy returns for 0-d results."""
    return find_framework(value) is not None or isinstance(value, np.generic)


def framework_of(value: object) -> Framework:
    """The framework of a tensor."""
    framework = find_framework(value)
    if framework is None and isinstance(value, np.generic):
        return framework_named("numpy")
    if framework is None:
        raise TypeError(
            f"Expected a NumPy, MindSpore or PyTorch tensor, but got {type(value).__name__}. Convert it first, "
            "with numpy.asarray for example."
        )
    return framework


def import_all(package: str) -> None:
    """Import every module of a package whose modules register what they define."""
    for module in pkgutil.walk_packages(importlib.import_module(package).__path__, f"{package}."):
        importlib.import_module(module.name)
