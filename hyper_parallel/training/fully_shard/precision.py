"""The element types in which `fully_shard` gathers parameters and sums their gradients."""

from typing import NamedTuple

from hyper_parallel.base import DType, dtype_named, tree
from hyper_parallel.base.modules import Module, Modules
from hyper_parallel.base.tree import Tree
from hyper_parallel.dispatch import dtype_of, is_tensor
from hyper_parallel.ops.creation.factories import TypeLike
from hyper_parallel.ops.elementwise import pointwise
from hyper_parallel.tensor import Operand

_FLOATS = ("bfloat16", "float16", "float32", "float64")  # a narrower float is quantized, and comes with its scales
_RUNNING_MEANS = ("running_mean", "moving_mean")


class Types(NamedTuple):
    """The element types of one parameter."""

    master: DType  # of its shards and their gradients
    gathered: DType
    reduced: DType


class Precision(NamedTuple):
    """None leaves a type as it is."""

    param_dtype: DType | None = None
    reduce_dtype: DType | None = None

    @classmethod
    def of(cls, param_dtype: TypeLike, reduce_dtype: TypeLike) -> "Precision":
        return cls(_float_type("param_dtype", param_dtype), _float_type("reduce_dtype", reduce_dtype))

    def types(self, modules: Modules, owner: Module, master: DType) -> Types:
        """Those of a parameter of `owner`."""
        if master.name not in _FLOATS:
            return Types(master, master, master)
        gathered = master if self.param_dtype is None or _has_statistics(modules, owner) else self.param_dtype
        return Types(master, gathered, self.reduce_dtype or gathered)

    def cast_inputs(self, inputs: Tree) -> Tree:
        """`inputs` with their float tensors in `param_dtype`."""
        dtype = self.param_dtype
        if dtype is None:
            return inputs

        def cast(_: tree.Path, x: Operand) -> Operand:
            return pointwise.cast(x, dtype) if dtype_of(x).name in _FLOATS else x

        return tree.map_with_paths(cast, inputs, is_tensor)


def _float_type(argument: str, value: TypeLike) -> DType | None:
    if value is None:
        return None
    name = str(getattr(value, "__name__", value)).removeprefix("torch.").lower()
    if name not in _FLOATS:
        raise TypeError(
            f"fully_shard needs a float type as {argument}, but got {value!r}. Pass one of {', '.join(_FLOATS)}, as "
            "the framework's type or by name."
        )
    return dtype_named(name)


def _has_statistics(modules: Modules, module: Module) -> bool:
    """A batch norm's kernels need its parameters in the type of its running statistics, which stay as they are."""
    held = modules.parameters(module) | modules.buffers(module)
    return any(held.get(name) is not None for name in _RUNNING_MEANS)
