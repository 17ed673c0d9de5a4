"""A DTensor's side of PyTorch's autograd API. The graph itself is made of the shards alone."""

import itertools
from collections.abc import Iterator, Sequence
from typing import Any, TypeAlias

import torch
from torch import Tensor
from torch.autograd.graph import Node
from torch.utils.hooks import RemovableHandle

from hyper_parallel.base import Kernel, LayoutError
from hyper_parallel.dispatch import at_rest, resting
from hyper_parallel.frameworks.torch import private
from hyper_parallel.frameworks.torch.autograd import accumulators
from hyper_parallel.frameworks.torch.autograd.custom_functions import alias_of
from hyper_parallel.frameworks.torch.autograd.hooks import hooks_of
from hyper_parallel.frameworks.torch.autograd.planning import requesting
from hyper_parallel.layout import Layout, count
from hyper_parallel.tensor import DTensor, Operand, Why, before_backward, layout_for_data, settled, take_data
from hyper_parallel.tensor.gradients.buckets import local_gradients, summed_axes
from hyper_parallel.tensor.gradients.schedule import Schedule

Seeds: TypeAlias = Tensor | Sequence[Tensor | None] | None
"""The gradients that a backward pass starts from, as the user may give them."""


class Differentiable(DTensor):
    """The attributes and methods of a tensor that concern its gradient."""

    _made_by: tuple[Node | None, Node | None] = (
        None,
        None,
    )  # the node of the first shard, and the user's function behind it

    @property
    def requires_grad(self) -> bool:
        return self.shards[0].requires_grad

    @requires_grad.setter
    def requires_grad(self, value: bool) -> None:
        self.requires_grad_(value)

    @at_rest
    def requires_grad_(self, requires_grad: bool = True) -> DTensor:
        if requires_grad and not self.requires_grad and accumulators.find_accumulator(self) is None:
            # The shards may be the user's own tensors, which must not become leaves of a mesh.
            self.shards = [shard.detach().requires_grad_() for shard in self.shards]
            accumulators.accumulator_of(self)
        for shard in self.shards:
            shard.requires_grad_(requires_grad)
        return self

    @property
    @at_rest
    def is_leaf(self) -> bool:
        return self.shards[0].is_leaf

    @property
    @at_rest
    def grad_fn(self) -> Node | None:
        node = self.shards[0].grad_fn
        return self._made_by[1] if node is self._made_by[0] else node

    @property
    def output_nr(self) -> int:
        raise LayoutError(
            "A DTensor has no one edge in the autograd graph, as that of a shard carries only part of the gradient. "
            "Pass the tensor itself instead of its GradientEdge."
        )

    @property
    @at_rest
    def retains_grad(self) -> bool:
        return self.shards[0].retains_grad

    @at_rest
    def retain_grad(self) -> None:
        self.shards[0].retain_grad()  # refuses a tensor that requires no gradient
        accumulators.accumulator_of(self)

    @property
    @at_rest
    def grad(self) -> DTensor | None:
        accumulator = accumulators.find_accumulator(self)
        if accumulator is None and self.requires_grad and self.is_leaf:
            accumulator = accumulators.accumulator_of(self)
        return self.shards[0].grad if accumulator is None else accumulator.read()

    @grad.setter
    @at_rest
    def grad(self, value: Tensor | None) -> None:
        accumulator = accumulators.find_accumulator(self)
        if value is not None:
            accumulators.check_gradient(value, self, "The assigned gradient")
        if accumulator is None and (value is not None or (self.requires_grad and self.is_leaf)):
            before = self.requires_grad
            accumulator = accumulators.accumulator_of(self.requires_grad_())
            self.requires_grad_(before)
        if accumulator is not None:
            accumulator.replace(value)

    @grad.deleter
    def grad(self) -> None:
        self.grad = None

    @at_rest
    def register_hook(self, hook: accumulators.Hook) -> RemovableHandle:
        if not self.requires_grad:
            raise RuntimeError("Cannot register a hook on a tensor that doesn't require gradient.")
        return _registered(accumulators.accumulator_of(self).hooks if self.is_leaf else hooks_of(self), hook)

    @at_rest
    def register_post_accumulate_grad_hook(self, hook: accumulators.Hook) -> RemovableHandle:
        if not self.requires_grad or not self.is_leaf:
            raise RuntimeError("Only a leaf that requires gradient can have a post-accumulate hook.")
        return _registered(accumulators.accumulator_of(self).after_hooks, hook)

    def backward(
        self,
        gradient: Tensor | None = None,
        retain_graph: bool | None = None,
        create_graph: bool = False,
        inputs: Sequence[Tensor] | None = None,
    ) -> None:
        torch.autograd.backward(self, gradient, retain_graph, create_graph, inputs=inputs)

    @at_rest
    def detach_(self) -> DTensor:
        if self.requires_grad:
            self.shards, self._memo = [shard.detach() for shard in self.shards], None
        return self

    @property
    def data(self) -> DTensor:
        return alias_of(self, [shard.data for shard in self.shards])

    @data.setter
    @at_rest
    def data(self, value: Tensor) -> None:
        if not isinstance(value, Tensor):
            raise TypeError(f"The data of a tensor must be a tensor, but got {type(value).__name__}.")
        if value is not self:
            with torch.no_grad():
                replace_data(self, accumulators.placed(value, self._layout_for(value)))

    def set_(self, source: object = None, *more: object, **options: object) -> DTensor:
        """Only the form that takes a tensor, which parametrizations use."""
        if more or options or not isinstance(source, Tensor):
            raise LayoutError("A DTensor has no one block of memory for set_. Call that on its to_local() instead.")
        if self.requires_grad and torch.is_grad_enabled():
            raise RuntimeError("set_ is not differentiable on a DTensor. Call it under torch.no_grad().")
        self.data = source
        return self

    def module_load(self, other: Tensor, assign: bool = False) -> Tensor:
        return (other if assign else self.copy_(other)).detach()

    def _layout_for(self, data: Operand) -> Layout:
        """A model's tensor stays split as it is, and another leaf takes the layout of its new data.

        What autograd has recorded ties any other tensor to its own.
        """
        if isinstance(self, torch.nn.Parameter) or self._planned is not None:
            return layout_for_data(self, data)
        if self.is_leaf and isinstance(data, DTensor) and data.device_mesh == self.device_mesh:
            return data.layout.with_pending(()) if self.requires_grad else data.layout
        if data.shape == self.spec.shape:
            return self.layout
        return Layout.replicated(self.device_mesh, data.shape)


setattr(Differentiable, private.GRAD_ALIAS, Differentiable.grad)


def replace_data(tensor: DTensor, data: DTensor) -> None:
    """Give `tensor` the memory and the layout of `data`. It keeps its place in the graph, hooks and gradient."""
    accumulator = accumulators.find_accumulator(tensor)
    grad = accumulator.read() if accumulator and data.layout != tensor.layout else None  # before the layout changes
    if accumulator is None and not tensor.requires_grad:
        tensor.shards = [shard.data for shard in data.shards]
    else:
        for shard, new in zip(tensor.shards, data.shards):
            shard.data = new
    take_data(tensor, data)
    if accumulator is not None:
        accumulator.spec = data.spec
        if grad is not None and grad.shape == data.shape:
            accumulator.replace(grad)


def _registered(hooks: accumulators.Hooks, hook: accumulators.Hook) -> RemovableHandle:
    handle = RemovableHandle(hooks)
    hooks[handle.id] = hook
    return handle


def backward(
    func: Kernel,
    tensors: Sequence[Tensor],
    grad_tensors: Seeds = None,
    inputs: Sequence[Tensor] | None = None,
    **options: Any,
) -> None:
    """The adapter of `torch.autograd.backward`."""
    for tensor in inputs or ():
        if isinstance(tensor, Differentiable) and tensor.requires_grad:
            tensor.retain_grad()
    roots, seeds, layouts = _seeded(tensors, grad_tensors)
    with resting(*inputs or ()), requesting(layouts):
        func(roots, seeds, inputs=inputs and _flattened(inputs), **options)


def grad(
    func: Kernel, outputs: Sequence[Tensor], inputs: Sequence[Tensor], grad_outputs: Seeds = None, **options: Any
) -> tuple[Tensor | None, ...]:
    """The adapter of `torch.autograd.grad`."""
    if options.get("is_grads_batched"):
        raise LayoutError("autograd.grad cannot batch the gradients of DTensors. Call it once for each of them.")
    roots, seeds, layouts = _seeded(outputs, grad_outputs)
    with resting(*inputs):
        with requesting(layouts) as request:
            lenient = {**options, "allow_unused": True, "materialize_grads": False}
            flat = func(roots, _flattened(inputs), seeds, **lenient)
        return _gradients(iter(flat), inputs, request.schedule, options)


def _gradients(
    flat: Iterator[Tensor | None], inputs: Sequence[Tensor], schedule: Schedule, options: dict[str, Any]
) -> tuple[Tensor | None, ...]:
    local = [list(itertools.islice(flat, len(_flattened([tensor])))) for tensor in inputs]
    results = [grads[0] for grads in local]
    spread = [i for i, tensor in enumerate(inputs) if isinstance(tensor, DTensor)]
    with torch.set_grad_enabled(options["create_graph"]):
        owners = [accumulators.find_accumulator(inputs[i]) for i in spread]
        equal = list(map(schedule.axes, owners))
        found = accumulators.true_gradients([inputs[i].spec for i in spread], [local[i] for i in spread], equal)
        for i, accumulator, result in zip(spread, owners, found):
            inputs[i]._memo = None  # the backward pass has freed its graph
            results[i] = (
                result if result is None or not accumulator else accumulators.run_hooks(accumulator.hooks, result)
            )
    return tuple(_unused(i, inputs[i], options) if result is None else result for i, result in enumerate(results))


def _unused(position: int, tensor: Tensor, options: dict[str, Any]) -> Tensor | None:
    if not options["allow_unused"]:
        raise RuntimeError(
            f"The differentiated Tensor at index {position} appears to not have been used in the graph. "
            "Set allow_unused=True to get None for it."
        )
    return torch.zeros_like(tensor, requires_grad=options["create_graph"]) if options["materialize_grads"] else None


def _flattened(tensors: Sequence[Operand]) -> list[Tensor]:
    return [shard for tensor in tensors for shard in (tensor.shards if isinstance(tensor, DTensor) else [tensor])]


def _seeded(outputs: Sequence[Operand], gradients: Seeds) -> tuple[list[Tensor], list[Tensor], list[Layout | None]]:
    """The plain tensors that a backward pass starts from, the gradient to feed each, and the layouts of the shards."""
    if gradients is None or isinstance(gradients, Tensor):
        gradients = [gradients] * (len(outputs) if gradients is None else 1)
    if len(gradients) != len(outputs):
        raise RuntimeError(f"Backward got {len(outputs)} tensors but {len(gradients)} gradients. Give one for each.")
    roots, seeds = [], []
    layouts: list[Layout | None] = []
    for output, gradient in zip(outputs, gradients):
        if not isinstance(output, DTensor):
            seeds.append(gradient.full_tensor() if isinstance(gradient, DTensor) else gradient)
        else:
            if any(reduction not in ("sum", "avg") for _, reduction in output.layout.pending):
                with torch.enable_grad():
                    output = settled(output, Why("backward", "backward starts from a settled value", asked=True))
            seeds += _seeds(output, gradient)
        roots += _flattened([output])
        layouts += [output.layout] * len(output.shards) if isinstance(output, DTensor) else [None]
    if private.current_backward_pass() < 0:
        before_backward([output.device_mesh for output in outputs if isinstance(output, DTensor)])
    return roots, seeds, layouts


def _seeds(output: DTensor, gradient: Tensor | None) -> list[Tensor]:
    if gradient is not None:
        if gradient.shape != output.shape:
            raise RuntimeError(
                f"Mismatch in shape: a gradient is {tuple(gradient.shape)}, but its tensor {tuple(output.shape)}."
            )
        return local_gradients(gradient, output.layout)
    if output.requires_grad and (output.numel() != 1 or not output.is_floating_point()):
        raise RuntimeError("grad can be implicitly created only for scalar outputs that are real. Pass a gradient.")
    share = 1 / count(summed_axes(output.layout))
    return [shard.new_full(shard.shape, share) for shard in output.shards]
