"""Runs PyTorch on shapes alone, below autograd, and counts the memory that tensors would hold."""

import contextlib
import functools
import math
import weakref
from collections.abc import Hashable, Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tag, Tensor
from torch.optim.optimizer import register_optimizer_step_pre_hook

from hyper_parallel.base import tree
from hyper_parallel.base.dry import keeps_values, needs_values
from hyper_parallel.base.ledger import Ledger, Work, counting
from hyper_parallel.frameworks.torch import private
from hyper_parallel.frameworks.torch.hollow import Form, Hollow, has_values, values_of
from hyper_parallel.frameworks.torch.private import OpOverload
from hyper_parallel.frameworks.torch.work import work_of
from hyper_parallel.tensor import DTensor

_aten = torch.ops.aten


@contextlib.contextmanager
def shapes_only(ledger: Ledger) -> Iterator[None]:
    """In this block new tensors are hollow, and `ledger` counts them. Older ones and the generator stay unchanged."""
    updating = register_optimizer_step_pre_hook(lambda *_: None if ledger.phase == "setup" else ledger.enter("update"))
    with updating, torch.random.fork_rng(devices=[]), counting(ledger), _ShapesOnly(ledger):
        yield


class _Traits(NamedTuple):
    """What an operator's schema and tags say about it."""

    written: tuple[tuple[int, str], ...]  # the positions and names of the arguments that it overwrites
    is_composite: bool
    is_random: bool
    is_uninitialised: bool
    reads_values: bool
    changes_form: bool


@functools.cache
def _traits(func: OpOverload) -> _Traits:
    arguments = enumerate(private.schema_arguments(func))
    return _Traits(
        tuple((i, each.name) for i, each in arguments if each.alias_info and each.alias_info.is_write),
        private.is_composite(func),
        Tag.nondeterministic_seeded in func.tags,
        "empty" in func.__name__,
        Tag.data_dependent_output in func.tags or Tag.dynamic_output_shape in func.tags,
        Tag.inplace_view in func.tags,
    )


class _Output:
    """One tensor that an operator returns: a new one, or the operand numbered `source`, or a view of that."""

    def __init__(self, result: Tensor, operands: list[Tensor]) -> None:
        self.form = Form.of(result)
        self.source = next((i for i, x in enumerate(operands) if private.shares_memory(x, result)), None)
        self.is_operand = self.source is not None and result is operands[self.source]
        dtype = result.dtype
        kind = "c" if dtype.is_complex else "f" if dtype.is_floating_point else "i"
        self.is_small = keeps_values(math.prod(result.shape), kind)


class _ShapesOnly(private.DispatchMode):
    def __init__(self, ledger: Ledger) -> None:
        super().__init__()
        self._ledger = ledger
        self._outcomes: dict[
            Hashable, tuple[Any, Work | None]
        ] = {}  # meta kernels are slow, and a model repeats its layers
        self._overwritten: set[torch.UntypedStorage] = set()  # of real tensors, whose values would have changed

    def __torch_dispatch__(
        self, func: OpOverload, types: Sequence[type], args: Sequence[Any] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        kwargs = kwargs or {}
        if any(issubclass(kind, DTensor) for kind in types):
            return NotImplemented
        traits, operands = _traits(func), tree.leaves((args, kwargs), torch.is_tensor)
        if func.namespace == "profiler" or _stays_on_meta(operands, kwargs):
            metas = [_on_meta(x) if type(x) is Hollow else x for x in operands]
            args, kwargs = tree.replace_leaves((args, dict(kwargs)), metas, torch.is_tensor)
            return func(*args, **kwargs)
        if traits.is_composite:  # inference mode skips the layer that takes these apart
            with self:
                return private.run_composite(func, *args, **kwargs)
        if traits.changes_form:
            return _reformed(func, args, kwargs)
        self._follow_phase()
        return self._run(_aten.clone.default if func is _aten.lift_fresh.default else func, args, kwargs, operands)

    def _run(self, func: OpOverload, args: Sequence[Any], kwargs: dict[str, Any], operands: list[Tensor]) -> Any:
        traits = _traits(func)
        is_known = not traits.is_uninitialised and all(map(self._is_known, operands))
        if is_known and traits.reads_values:
            return self._computed(func, args, kwargs, operands)
        outcome, work = self._outcome(func, args, kwargs, operands)
        if work:
            self._ledger.add(work)
        outputs = tree.leaves(outcome, _is_output)
        written = _written(func, args, kwargs)
        if (
            is_known
            and (written or all(output.source is None for output in outputs))
            and all(type(x) is Hollow for x in written)
            and all(output.is_small and not (traits.is_random and output.form.shape) for output in outputs)
        ):
            return self._computed(func, args, kwargs, operands)
        for x in written:
            self._forget(x)
        return tree.map_leaves(lambda output: self._made(output, operands), outcome, _is_output)

    def _outcome(self, func: OpOverload, args: Sequence[Any], kwargs: dict[str, Any], operands: list[Tensor]) -> Any:
        """The operator's result, with an `_Output` for each tensor, and its work."""
        key = func, _key(args), _key(tuple(kwargs.items())), torch.get_default_dtype()
        if key not in self._outcomes:
            metas = list(map(_on_meta, operands))
            meta_args, meta_kwargs = tree.replace_leaves((args, dict(kwargs)), metas, torch.is_tensor)
            if any(argument.name == "device" and argument.kwarg_only for argument in private.schema_arguments(func)):
                meta_kwargs.update(device=torch.device("meta"))
            try:
                result = func(*meta_args, **meta_kwargs)
            except RuntimeError as error:
                if _depends_on_values(func, operands):
                    raise needs_values(func.overloadpacket.__name__.replace("_local_scalar_dense", "item")) from error
                raise
            outcome = tree.map_leaves(lambda x: _Output(x, metas), result, torch.is_tensor)
            written = _written(func, meta_args, meta_kwargs)
            is_view = not written and all(output.source is not None for output in tree.leaves(outcome, _is_output))
            results = written or tree.leaves(result, torch.is_tensor)
            self._outcomes[key] = outcome, work_of(func.overloadpacket.__name__, meta_args, metas, results, is_view)
        return self._outcomes[key]

    def _computed(self, func: OpOverload, args: Sequence[Any], kwargs: dict[str, Any], operands: list[Tensor]) -> Any:
        """Run the real kernel, and keep its values behind hollow tensors."""
        plain = [values_of(x) for x in operands]
        plain_args, plain_kwargs = tree.replace_leaves((args, kwargs), plain, torch.is_tensor)

        def hollow(result: Tensor) -> Tensor:
            output = _Output(result, plain)
            made = self._made(output, operands)
            if output.source is None:
                made.untyped_storage().values = result.untyped_storage()
            return made

        return tree.map_leaves(hollow, func(*plain_args, **plain_kwargs), torch.is_tensor)

    def _made(self, output: _Output, operands: list[Tensor]) -> Tensor:
        if output.source is None:
            return self._allocated(output.form)
        base = operands[output.source]
        if output.is_operand:
            return base if base.shape == output.form.shape else self._resized(base, output.form)
        with torch.inference_mode(base.is_inference()):
            if type(base) is not Hollow:
                return output.form.on(base.untyped_storage())
            view = Hollow(output.form)
        private.share_storage(view, base)
        return view

    def _allocated(self, form: Form) -> Tensor:
        tensor, ledger = Hollow(form), self._ledger
        storage = tensor.untyped_storage()
        storage.data_ptr = functools.partial(id, object())  # code tells storages apart by their addresses
        # A backward pass records gradients only to recompute activations.
        phase = "forward" if ledger.phase == "backward" and torch.is_grad_enabled() else ledger.phase
        ledger.allocate(storage.nbytes(), phase)
        weakref.finalize(storage, ledger.free, storage.nbytes(), phase)
        return tensor

    def _resized(self, x: Tensor, form: Form) -> Tensor:
        """An `out=` argument that the operator found to be of another shape."""
        storage = self._allocated(form).untyped_storage()
        return _reformed(_aten.set_.source_Storage_storage_offset, (x, storage, form.offset, *form[:2]), {})

    def _follow_phase(self) -> None:
        ledger = self._ledger
        if ledger.phase == "setup":
            return
        if private.current_backward_pass() >= 0:
            phase = "backward"
        else:
            phase = "forward" if ledger.phase == "forward" or torch.is_grad_enabled() else "update"
        if phase != ledger.phase:
            ledger.enter(phase)

    def _is_known(self, x: Tensor) -> bool:
        return has_values(x) and (type(x) is Hollow or x.untyped_storage() not in self._overwritten)

    def _forget(self, x: Tensor) -> None:
        if type(x) is Hollow:
            x.untyped_storage().values = None
        else:
            self._overwritten.add(x.untyped_storage())


def _written(func: OpOverload, args: Sequence[Any], kwargs: dict[str, Any]) -> list[Tensor]:
    places = _traits(func).written
    return tree.leaves([args[i] if i < len(args) else kwargs.get(name) for i, name in places], torch.is_tensor)


def _is_output(value: object) -> bool:
    return type(value) is _Output


def _key(value: object) -> Hashable:
    if isinstance(value, Tensor):
        return value.shape, value.stride(), value.storage_offset(), value.dtype
    return tuple(map(_key, value)) if isinstance(value, (list, tuple)) else (type(value), value)


def _on_meta(x: Tensor) -> Tensor:
    return Form.of(x).on(torch.UntypedStorage(0, device="meta"))


def _stays_on_meta(operands: list[Tensor], kwargs: dict[str, Any]) -> bool:
    device = kwargs.get("device")
    return device.type == "meta" if device is not None else bool(operands) and operands[0].is_meta


def _depends_on_values(func: OpOverload, operands: list[Tensor]) -> bool:
    if func is _aten.index.Tensor:
        return any(index.dtype in (torch.bool, torch.uint8) for index in operands[1:])
    return _traits(func).reads_values


def _reformed(func: OpOverload, args: Sequence[Any], kwargs: dict[str, Any]) -> Tensor:
    """Run an operator that changes a tensor's shape or strides in place. Its meta kernel touches no memory."""
    with private.meta_kernels():
        func(*args, **kwargs)
    return args[0]
