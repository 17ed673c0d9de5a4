"""Access to the parts of a `torch.nn.Module`."""

import contextlib
import functools
import inspect
from collections import OrderedDict
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import nn
from torch.nn.utils import parametrize
from torch.optim.optimizer import register_optimizer_step_pre_hook
from torch.utils.checkpoint import checkpoint

from hyper_parallel.base import Array, Kernel, LayoutError
from hyper_parallel.base.modules import (
    PLAN,
    CastObserver,
    Memory,
    Modules,
    References,
    SavingHooks,
    Slot,
    in_current_scopes,
)
from hyper_parallel.frameworks.torch import private
from hyper_parallel.frameworks.torch.autocast import noting_casts
from hyper_parallel.frameworks.torch.autograd.accumulators import accumulator_of, find_accumulator
from hyper_parallel.frameworks.torch.autograd.custom_functions import keeping_history
from hyper_parallel.frameworks.torch.autograd.differentiable import replace_data
from hyper_parallel.frameworks.torch.hollow import Hollow
from hyper_parallel.frameworks.torch.private import version_of
from hyper_parallel.frameworks.torch.swapping import swap_objects
from hyper_parallel.frameworks.torch.tensor import FRAMEWORK, IDENTITY
from hyper_parallel.tensor import DTensor, Why, settled


class TorchModules(Modules):
    call_method = private.MODULE_CALL
    forward_method = "forward"
    tables = private.SLOT_TABLES
    containers = (nn.Sequential, nn.ModuleList, nn.ModuleDict)
    parameter_lists = (nn.ParameterList, nn.ParameterDict)

    def children(self, module: nn.Module) -> dict[str, nn.Module]:
        return dict(private.children_of(module))

    def parameters(self, module: nn.Module) -> dict[str, Array]:
        return dict(private.parameters_of(module))

    def buffers(self, module: nn.Module) -> dict[str, Array]:
        return dict(private.buffers_of(module))

    def replace(self, slot: Slot, tensor: Array) -> None:
        (private.parameters_of if slot.is_parameter else private.buffers_of)(slot.module)[slot.attribute] = tensor

    def check(self, tensor: Array, name: str) -> None:
        IDENTITY.check(tensor, name, isinstance(tensor, nn.Parameter))

    def carry(self, old: Array, new: Array) -> None:
        IDENTITY.carry(old, new)

    def inherit(self, old: Array, new: Array) -> None:
        """Hooks, attributes and the gradient go over, and an optimizer that still has `old` will refuse to step."""
        self.carry(old, new)
        if old.is_leaf and old.grad is not None and not old.is_meta and not old.grad.is_sparse:
            new.grad, old.grad = new.detach().clone().copy_(old.grad.detach()), None
        old._is_superseded = True
        if isinstance(old, DTensor):
            kept = find_accumulator(old)
            hooks, after_hooks = (kept.hooks, kept.after_hooks) if kept else (None, None)
        else:
            hooks, after_hooks = private.hook_tables(old)
        if (hooks or after_hooks) and new.requires_grad:
            accumulator = accumulator_of(new)  # sharing the tables lets the hooks' handles still remove them
            accumulator.hooks, accumulator.after_hooks = hooks or OrderedDict(), after_hooks or OrderedDict()

    def become(self, plain: Array, distributed: Array) -> bool:
        try:
            swap_objects(plain, distributed)
        except RuntimeError:  # a view or a graph holds on to it
            return False
        return True

    def replace_data(self, parameter: Array, data: Array) -> None:
        replace_data(parameter, data)

    def memory(self, x: Array) -> Memory | None:
        if not torch.is_tensor(x) or not FRAMEWORK.is_dense(x) or nn.parameter.is_lazy(x):
            return None
        try:
            storage = x.untyped_storage()
            start = storage.data_ptr() if not (x.is_meta or isinstance(x, Hollow)) else 0
        except RuntimeError:  # a wrapper around other tensors
            return None
        address = start + x.storage_offset() * x.itemsize
        return Memory(x.device if start else id(storage), address, tuple(x.shape), x.stride(), x.itemsize)

    def sharing(self, old: Array, value: Array) -> Array:
        return self.successor(old, value.detach())

    def state_is_live(self, model: nn.Module) -> bool:
        return all(map(private.has_plain_state, model.modules()))

    def viewed(self, x: Array) -> Array | None:
        return private.base_of(x) if private.is_view(x) and not x.is_leaf else None

    def no_grad(self) -> contextlib.AbstractContextManager[Any]:
        return torch.no_grad()

    def is_recording(self) -> bool:
        return torch.is_grad_enabled()

    def recording(self) -> contextlib.AbstractContextManager[object]:
        return torch.inference_mode(False)  # which turns gradients on too

    def lacks_storage(self, tensor: Array) -> bool:
        return bool(tensor.is_meta)

    def successor(self, declared: Array, value: Array) -> Array:
        return nn.Parameter(value, declared.requires_grad) if isinstance(declared, nn.Parameter) else value

    def initialize(self, model: nn.Module, pairs: Sequence[tuple[Array, Array]]) -> None:
        """A rehearsal counts the writes. A tensor that its constructor wrote more often has a recipe that is lost."""
        with self._standing_in(model, set()) as stand_ins:
            self._run_initializers(model)
        known = {id(new) for declared, new in pairs if version_of(stand_ins[id(new)]) >= max(version_of(declared), 1)}
        # A write through `.data` is not counted, so a tensor that nothing seems to write gets its chance too.
        known |= {id(new) for declared, new in pairs if not version_of(declared)}
        for module, name in _factored(model):
            if not known >= (factors := set(map(id, module.parametrizations[name].parameters()))):
                known -= factors
        with self._standing_in(model, known):
            self._run_initializers(model)

    @contextlib.contextmanager
    def _standing_in(self, model: nn.Module, kept: set[int]) -> Iterator[dict[int, Array]]:
        """Put meta tensors, on which writes do nothing, in the place of all tensors whose ids are not `kept`.

        A tied tensor is kept only under its first name, since models tie their weights after initialising them.
        """
        references, stand_ins = References(self, model), {}
        with torch.no_grad(), contextlib.ExitStack() as stack:
            for slots in self.tied_slots(model):
                first, real = slots[0], slots[0].tensor
                stand_in = self.successor(real, torch.empty(real.shape, dtype=real.dtype, device="meta"))
                self.carry(real, stand_in)
                stand_ins[id(real)] = stand_in
                if id(real) not in kept:
                    references.redirect(slots, real, stand_in)
                    stack.callback(references.redirect, slots, stand_in, real)
                    continue
                for slot in slots:
                    if (slot.module, slot.attribute) != (first.module, first.attribute):
                        self.replace(slot, stand_in)
                        stack.callback(self.replace, slot, real)
            yield stand_ins

    def _run_initializers(self, model: nn.Module) -> None:
        """As a constructor does: each layer resets itself, and then the model goes over its layers."""
        visits = list(_children_first(model, None))
        with parametrize.cached():  # so that a computed weight keeps what is written to it
            computed = [(module, name, x := getattr(module, name), version_of(x)) for module, name in _factored(model)]
            for module, _ in visits:
                reset = _method(module, "reset_parameters") or _method(module, "_reset_parameters")
                if reset is not None:
                    reset()
            for module, init_weights in visits:
                if init_weights is not None:
                    init_weights(module)
        for module, name, weight, version in computed:
            if version_of(weight) != version:
                setattr(module, name, weight)

    def saving(self, hooks: SavingHooks) -> contextlib.AbstractContextManager[Any]:
        return torch.autograd.graph.saved_tensors_hooks(*hooks)

    def saving_hooks(self) -> SavingHooks | None:
        return private.saving_hooks()

    def noting_casts(self, observer: CastObserver) -> contextlib.AbstractContextManager[object]:
        return noting_casts(observer)

    def is_recomputed(self, module: nn.Module) -> bool:
        hooks = self.saving_hooks()
        inside = hooks is not None and getattr(hooks[0], "__module__", None) == "torch.utils.checkpoint"
        return inside or private.current_backward_pass() >= 0  # the reentrant kind runs within the backward pass

    def recomputed(self, function: Kernel, *args: Any) -> Any:
        return checkpoint(function, *args, use_reentrant=False)

    def recompute_in_own_way(self, module: nn.Module) -> None:
        private.switch_on_checkpointing(module, functools.partial(checkpoint, use_reentrant=False))

    def can_recompute_itself(self, module: nn.Module) -> bool:
        return any(base.__name__ == "GradientCheckpointingLayer" for base in type(module).__mro__)

    def origin(self, x: Array) -> Array | None:
        base = private.base_of(x) if private.is_view(x) else x  # a write to a view drops the hooks of the view
        return None if base.is_leaf else base

    def detached(self, x: Array) -> Array:
        return x.detach()

    def strided(self, x: Array, shape: Sequence[int], strides: Sequence[int], offset: int) -> Array:
        return x.as_strided(shape, strides, offset)


def _factored(model: nn.Module) -> Iterator[tuple[nn.Module, str]]:
    """The weights that are computed from several parameters, as under `weight_norm`. Assigning one sets those."""
    for module in filter(parametrize.is_parametrized, model.modules()):
        yield from ((module, name) for name, each in module.parametrizations.items() if not each.is_tensor)


def _children_first(module: nn.Module, init_weights: Kernel | None) -> Iterator[tuple[nn.Module, Kernel | None]]:
    """Each module with the `_init_weights` of the nearest model around it, which is how transformers names it."""
    init_weights = _method(module, "_init_weights", module) or init_weights
    for child in module.children():
        yield from _children_first(child, init_weights)
    yield module, init_weights


def _method(module: nn.Module, name: str, *args: Any) -> Kernel | None:
    """The module's method of this name, if it has one that takes `args`."""
    method: Any = getattr(module, name, None)
    try:
        inspect.signature(method).bind(*args)
    except TypeError:
        return None
    return method


def _refuse_superseded(optimizer: torch.optim.Optimizer, *_: Any) -> None:
    for group in optimizer.param_groups:
        for parameter in group["params"]:
            if "_is_superseded" in vars(parameter) and parameter.grad is None:
                raise LayoutError(
                    f"This {type(optimizer).__name__} was built before the model was sharded, so it holds parameters "
                    "that the model no longer has. Build the optimizer after hp.shard_module or hp.fully_shard."
                )


def _parameter_assigned(module: nn.Module, name: str, parameter: Array) -> Array | None:
    plan = module.__dict__.get(PLAN)
    return None if plan is None else plan.placed_parameter(name, parameter)


def _buffer_assigned(module: nn.Module, name: str, buffer: Array | None) -> Array | None:
    plan = module.__dict__.get(PLAN)
    return None if plan is None or buffer is None else plan.placed_buffer(name, buffer)


def _data_assigned(parameter: nn.Parameter, data: Array) -> None:
    """A plain parameter becomes distributed with its new data. PyTorch would leave it with no memory, and crash."""
    if isinstance(data, DTensor) and not isinstance(parameter, DTensor):
        data = settled(data.detach(), Why("data", "a parameter holds no pending reduction", asked=True))
        new = MODULES.successor(parameter, data)
        MODULES.inherit(parameter, new)
        swap_objects(parameter, new)
    else:
        torch.Tensor.data.__set__(parameter, data)


def _child_assigned(module: nn.Module, name: str, child: nn.Module | None) -> None:
    MODULES.child_assigned(private.children_of(module).get(name), child)


nn.modules.module.register_module_parameter_registration_hook(_parameter_assigned)
nn.modules.module.register_module_buffer_registration_hook(_buffer_assigned)
nn.modules.module.register_module_module_registration_hook(_child_assigned)
nn.Parameter.data = property(torch.Tensor.data.__get__, _data_assigned)
register_optimizer_step_pre_hook(_refuse_superseded)
private.intercept_recomputation(lambda recompute: keeping_history(in_current_scopes(recompute)))
MODULES = TorchModules()
