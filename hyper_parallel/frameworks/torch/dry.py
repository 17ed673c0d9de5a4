"""Runs PyTorch on shapes alone, below autograd, and counts the memory that tensors would hold."""

import contextlib
import functools
import math
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tag, Tensor
from torch.optim.optimizer import register_optimizer_step_post_hook, register_optimizer_step_pre_hook

from hyper_parallel.base import BoundedCache, tree
from hyper_parallel.base.dry import keeps_values, needs_values
from hyper_parallel.base.ledger import Ledger, counting
from hyper_parallel.frameworks.torch import private
from hyper_parallel.frameworks.torch.hollow import Form, Hollow, has_values, values_of
from hyper_parallel.frameworks.torch.private import OpOverload
from hyper_parallel.frameworks.torch.work import work_of
from hyper_parallel.tensor import DTensor

_aten = torch.ops.aten
_SETTINGS = frozenset({bool, float, str, type(None), torch.dtype, torch.device, torch.layout, torch.memory_format})
_outcomes: BoundedCache["_Outcome"] = BoundedCache(2**15)  # meta kernels are slow, and a model repeats its layers


@contextlib.contextmanager
def shapes_only(ledger: Ledger) -> Iterator[None]:
    """In this block new tensors are hollow, and `ledger` counts them. Older ones and the generator stay unchanged."""
    with _updating(ledger), torch.random.fork_rng(devices=[]), counting(ledger), _copying_deeply(), _ShapesOnly(ledger):
        yield


@contextlib.contextmanager
def _updating(ledger: Ledger) -> Iterator[None]:
    """Follows optimizers' steps. Adafactor, PyTorch's or that of `transformers`, reads norms only for its step size."""

    def before(optimizer: torch.optim.Optimizer, *_: object) -> None:
        ledger.reads_ones = any(kind.__name__ == "Adafactor" for kind in type(optimizer).__mro__)
        if ledger.phase != "setup":
            ledger.enter("update")

    def after(*_: object) -> None:
        ledger.reads_ones = False

    with register_optimizer_step_pre_hook(before), register_optimizer_step_post_hook(after):
        yield


@contextlib.contextmanager
def _copying_deeply() -> Iterator[None]:
    """PyTorch's deep copy of a real tensor insists on getting a real one."""
    original = Tensor.__deepcopy__

    def deep_copy(x: Tensor, memo: dict[int, Any]) -> Tensor:
        if type(x) is not Tensor or x.is_meta or not x.is_leaf:
            return original(x, memo)
        return x.detach().clone().requires_grad_(x.requires_grad)

    Tensor.__deepcopy__ = deep_copy
    try:
        yield
    finally:
        Tensor.__deepcopy__ = original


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


class _Outcome:
    """What all calls of an operator with the same forms and settings come to, as its meta kernel shows."""

    def __init__(self, func: OpOverload, args: Sequence[Any], kwargs: dict[str, Any], operands: list[Tensor]) -> None:
        traits, metas = _traits(func), list(map(_on_meta, operands))
        args, kwargs = tree.replace_leaves((args, dict(kwargs)), metas, torch.is_tensor)
        if any(argument.name == "device" and argument.kwarg_only for argument in private.schema_arguments(func)):
            kwargs.update(device=torch.device("meta"))
        try:
            result = func(*args, **kwargs)
        except RuntimeError as error:
            if _depends_on_values(func, operands):
                raise needs_values(func.overloadpacket.__name__.replace("_local_scalar_dense", "item")) from error
            raise
        self.returned = tree.map_leaves(lambda x: _Output(x, metas), result, torch.is_tensor)
        outputs = tree.leaves(self.returned, _is_output)
        written = tree.leaves([args[i] if i < len(args) else kwargs.get(n) for i, n in traits.written], torch.is_tensor)
        self.written = [i for i, meta in enumerate(metas) if any(meta is x for x in written)]
        is_view = not written and all(output.source is not None for output in outputs)
        self.view = self.returned if is_view and _is_output(self.returned) else None  # as half of all calls return
        results = written or tree.leaves(result, torch.is_tensor)
        self.work = work_of(func.overloadpacket.__name__, args, metas, results, is_view)
        self.may_have_values = (
            not traits.is_uninitialised
            and (written or all(output.source is None for output in outputs))
            and all(output.is_small and not (traits.is_random and output.form.shape) for output in outputs)
        )


class _Allocation:
    """The memory that a storage would hold, which is counted for as long as this lives."""

    __slots__ = ("_ledger", "_nbytes", "_phase")

    def __init__(self, ledger: Ledger, nbytes: int, phase: str) -> None:
        self._ledger, self._nbytes, self._phase = ledger, nbytes, phase
        ledger.allocate(nbytes, phase)

    def __call__(self) -> int:
        """An address, by which code tells storages apart."""
        return id(self)

    def __del__(self) -> None:
        self._ledger.free(self._nbytes, self._phase)


class _ShapesOnly(private.DispatchMode):
    def __init__(self, ledger: Ledger) -> None:
        super().__init__()
        self._ledger = ledger
        self._overwritten: set[torch.UntypedStorage] = set()  # of real tensors, whose values would have changed

    def __torch_dispatch__(
        self, func: OpOverload, types: Sequence[type], args: Sequence[Any] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        """A large model comes here tens of thousands of times, nearly always with forms that it has had before."""
        for kind in types:
            if kind is not Hollow and issubclass(kind, DTensor):
                return NotImplemented
        operands: list[Tensor] = []
        kwargs = kwargs or {}
        key = [id(func), torch.get_default_dtype(), *kwargs]  # PyTorch keeps its operators for good
        _describe((*args, *kwargs.values()) if kwargs else args, key, operands)
        outcome = _outcomes.recent.get(call := tuple(key)) or _outcomes.get(call)
        if outcome is None:
            traits = _traits(func)
            if self._ledger.counts_meta and _stays_on_meta(operands, kwargs):
                return self._off_meta(func, args, kwargs, operands)
            if func.namespace == "profiler" or _stays_on_meta(operands, kwargs):
                metas = [_on_meta(x) if type(x) is Hollow else x for x in operands]
                args, kwargs = tree.replace_leaves((args, dict(kwargs)), metas, torch.is_tensor)
                return func(*args, **kwargs)
            if traits.is_composite:  # inference mode skips the layer that takes these apart
                with self:
                    return private.run_composite(func, *args, **kwargs)
            if traits.changes_form:
                return _reformed(func, args, kwargs)
            if traits.reads_values and all(map(self._is_known, operands)):
                return self._computed(func, args, kwargs, operands)
            outcome = _Outcome(_copying(func), args, kwargs, operands)
            if not traits.reads_values:
                _outcomes.put(call, outcome)
        if outcome.view is not None:
            return self._made(outcome.view, operands)
        self._follow_phase()
        if outcome.work:
            self._ledger.add(outcome.work)
        if (
            outcome.may_have_values
            and all(map(self._is_known, operands))
            and all(type(operands[i]) is Hollow for i in outcome.written)
        ):
            return self._computed(_copying(func), args, kwargs, operands)
        for i in outcome.written:
            self._forget(operands[i])
        if type(outcome.returned) is _Output:
            return self._made(outcome.returned, operands)
        return tree.map_leaves(lambda output: self._made(output, operands), outcome.returned, _is_output)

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
        if base.is_inference() != torch.is_inference_mode_enabled():
            with torch.inference_mode(base.is_inference()):
                return self._made(output, operands)
        if type(base) is not Hollow:
            return output.form.on(base.untyped_storage())
        view = output.form.hollow()
        private.share_storage(view, base)
        return view

    def _allocated(self, form: Form) -> Tensor:
        tensor, ledger = form.hollow(), self._ledger
        storage = tensor.untyped_storage()
        phase = ledger.phase
        if phase == "backward" and torch.is_grad_enabled() and private.current_backward_pass() >= 0:
            phase = "forward"  # a backward pass records gradients only to recompute activations
        storage.data_ptr = _Allocation(ledger, storage.nbytes(), phase)
        return tensor

    def _resized(self, x: Tensor, form: Form) -> Tensor:
        """An `out=` argument that the operator found to be of another shape."""
        storage = self._allocated(form).untyped_storage()
        return _reformed(_aten.set_.source_Storage_storage_offset, (x, storage, form.offset, *form[:2]), {})

    def _off_meta(self, func: OpOverload, args: Sequence[Any], kwargs: dict[str, Any], operands: list[Tensor]) -> Any:
        hollows = [self._allocated(Form.of(x)) if x.is_meta else x for x in operands]
        args, kwargs = tree.replace_leaves((args, dict(kwargs)), hollows, torch.is_tensor)
        with self:
            return func(*args, **kwargs | ({"device": torch.device("cpu")} if kwargs.get("device") else {}))

    def _follow_phase(self) -> None:
        ledger = self._ledger
        if ledger.phase == "setup":
            return
        if private.current_backward_pass() >= 0 or (ledger.action and ledger.action.kind != "forward"):
            phase = "backward"
        elif ledger.action:
            phase = "forward"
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


def _copying(func: OpOverload) -> OpOverload:
    """A tensor that was just made from the user's data becomes a hollow one."""
    return _aten.clone.default if func is _aten.lift_fresh.default else func


def _is_output(value: object) -> bool:
    return type(value) is _Output


def _describe(values: Iterable[Any], key: list[Any], operands: list[Tensor]) -> None:
    """Add to `key` all that decides the forms of an operator's results, and to `operands` the tensors."""
    for value in values:
        kind = type(value)
        if kind is Hollow:
            key += value.shape, value.stride(), value.storage_offset(), value.dtype
            operands.append(value)
        elif kind is int:
            key.append(value)
        elif kind is list or kind is tuple:
            key += list, len(value)
            _describe(value, key, operands)
        elif kind not in _SETTINGS and isinstance(value, Tensor):
            key += value.shape, value.stride(), value.storage_offset(), value.dtype, value.is_meta
            operands.append(value)
        else:
            key += kind, value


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
