"""The distributed Parameter: a DTensor that a Cell accepts, whose shards are Parameters for autograd to see."""

from typing import Any, SupportsIndex

from mindspore import Parameter, Tensor, Type
from mindspore.common.initializer import Initializer, initializer

from hyper_parallel.base import Array, LayoutError
from hyper_parallel.dispatch import at_rest
from hyper_parallel.frameworks.mindspore import host, private
from hyper_parallel.frameworks.mindspore.autograd.plain_parameters import SHARD_NAME
from hyper_parallel.frameworks.mindspore.tensor import FRAMEWORK, MindSporeDTensor, copy_of, new_shell
from hyper_parallel.tensor import DTensor, are_aliases, layout_for_data, planned_of, take_data
from hyper_parallel.tensor.distribute import distribute_tensor


class DistributedParameter(MindSporeDTensor, Parameter):
    """What ``Parameter(x)`` makes of a DTensor. As on one device, it copies `x`."""

    def __new__(cls, default_input: DTensor, *_: Any, **__: Any) -> "DistributedParameter":
        parameter: DistributedParameter = private.make_subclass(cls, new_shell(default_input.spec))
        parameter.shards, parameter.spec = list(map(_local_parameter, default_input.shards)), default_input.spec
        parameter.init_mode, parameter.is_default_input_init = None, False
        return parameter

    def __init__(self, default_input: DTensor, *args: Any, **kwargs: Any) -> None:
        Parameter.__init__(self, default_input, *args, **kwargs)

    # The shell has the type of the shards at rest, and `fully_shard` may have gathered them in another.
    dtype = property(lambda self: self.shards[0].dtype)
    itemsize = property(lambda self: self.spec.dtype.itemsize)
    nbytes = property(lambda self: self.size * self.itemsize)

    @property
    def requires_grad(self) -> bool:
        return bool(self.param_info.requires_grad)

    @requires_grad.setter
    @at_rest
    def requires_grad(self, value: bool) -> None:
        for parameter in (self, *self.shards):
            Parameter.requires_grad.fset(parameter, value)

    def value(self) -> "DistributedParameter":
        return self

    def init_data(self, layout: object = None, set_sliced: bool = False) -> "DistributedParameter":
        return self

    def copy(self) -> "DistributedParameter":
        return self.clone()

    def clone(self, init: str | float | Initializer | Tensor = "same") -> "DistributedParameter":
        """A new parameter in the same layout. Optimizers make their state this way."""
        if isinstance(init, str) and init in ("same", "zeros"):
            shards = self.shards if init == "same" else [FRAMEWORK.full(s.shape, 0, s) for s in self.shards]
            value: DTensor = FRAMEWORK.wrap(shards, self.spec)
        else:
            value = distribute_tensor(initializer(init, self.shape, self.dtype), self.layout)
        return DistributedParameter(value, self.name, self.requires_grad)

    @at_rest
    def set_data(self, data: Tensor | float, slice_shape: bool = False) -> "DistributedParameter":
        if isinstance(data, (int, float)):
            data = Tensor(data, self.dtype)
        if not isinstance(data, Tensor):
            raise TypeError(f"set_data needs a tensor or a number, but got {type(data).__name__}. Convert it first.")
        return self.assign_value(data if data.dtype == self.dtype else data.astype(self.dtype))

    @at_rest
    def assign_value(self, value: Tensor) -> "DistributedParameter":
        """Take the values, shape and type of `value`, but stay split. Only a tie shares memory with `value`."""
        is_alias = isinstance(value, DTensor) and value.spec is self.spec and are_aliases(self, value)
        if value is not self and not (is_alias and value.is_contiguous()):
            layout, planned = layout_for_data(self, value), planned_of(self)
            with private.no_grad():
                data = distribute_tensor((value.init_data() if value.has_init else value).data, layout)
                is_shared = isinstance(value, DTensor) and not (planned and planned.is_tie(value))
                replace_data(self, copy_of(data) if is_shared else data)
        return self

    @at_rest
    def set_dtype(self, dtype: Type) -> Type:
        with private.no_grad():
            self.assign_value(self.data.astype(dtype))
        return dtype

    @at_rest
    def __reduce_ex__(self, protocol: SupportsIndex) -> tuple[object, ...]:
        return Parameter, (self.data, self.name, self.requires_grad), self.__getstate__()

    def __repr__(self) -> str:
        return f"Parameter (name={self.name}, {self.spec!r} on {self.device_mesh}, requires_grad={self.requires_grad})"


setattr(DistributedParameter, private.SEAMS["assign value"].name, DistributedParameter.assign_value)


def is_trainable(x: Array) -> bool:
    """Whether an optimizer's kernel would write to the memory of the plain `x`."""
    return not x.size or host.fills_storage(x)


def replace_data(parameter: DTensor, data: DTensor) -> None:
    """Give `parameter` the memory and the layout of `data`."""
    if not data.is_contiguous() or not all(map(is_trainable, data.shards)):
        raise LayoutError(
            f"The parameter {parameter.name!r} cannot be a part or a transpose of another tensor, since MindSpore "
            "would lose its updates. Take the view in construct, or assign a copy."
        )
    if data.spec is not parameter.spec:  # autograd remembers the shape and the type of a leaf
        parameter.shards = [_local_parameter(shard) for shard in data.shards]
        for shard in parameter.shards:
            shard.requires_grad = parameter.requires_grad
        private.reshape_shell(parameter, new_shell(data.spec))
    for shard, new in zip(parameter.shards, data.shards):
        shard.assign_value(host.without_view(new))
    take_data(parameter, data)


def _local_parameter(shard: Array) -> Parameter:
    """A Parameter with a copy of `shard`, on its device. The constructor alone would bring it to the host."""
    with private.no_grad():
        own = FRAMEWORK.clone(shard)
    parameter = Parameter(own, SHARD_NAME)
    return parameter if parameter.device == own.device else parameter.assign_value(own)


def install() -> None:
    private.register_parameter_class(MindSporeDTensor, DistributedParameter)
