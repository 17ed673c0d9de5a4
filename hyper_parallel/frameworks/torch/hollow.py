"""CPU tensors without memory, for dry runs.

They claim the CPU, so PyTorch picks the kernels and saves the activations that it would for real ones. Everything
that is known about one lives on its storage object, which its views share and which dies when real memory would.
"""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from hyper_parallel.base.dry import needs_values
from hyper_parallel.base.ledger import ledgers
from hyper_parallel.frameworks.torch import private
from hyper_parallel.frameworks.torch.private import OpOverload

_CPU = torch.device("cpu")


class Form(NamedTuple):
    """A tensor without its values."""

    shape: tuple[int, ...]
    strides: tuple[int, ...]
    offset: int
    dtype: torch.dtype

    @classmethod
    def of(cls, x: Tensor) -> "Form":
        return cls(x.shape, x.stride(), x.storage_offset(), x.dtype)

    def on(self, storage: torch.UntypedStorage) -> Tensor:
        """A plain tensor of this form. The storage grows to fit."""
        return torch.empty(0, dtype=self.dtype, device=storage.device).set_(storage, self.offset, *self[:2])

    def hollow(self) -> "Hollow":
        shape, strides, offset, dtype = self
        return private.make_wrapper(Hollow, shape, strides, offset, dtype=dtype, device=_CPU)


class Hollow(Tensor):
    """A tensor of a dry run. It may still have values, if they are few and follow from constants alone."""

    __torch_function__ = private.no_torch_function

    @classmethod
    def __torch_dispatch__(
        cls, func: OpOverload, types: Sequence[type], args: Sequence[Any] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        raise RuntimeError(f"{func} got a tensor that was made in a dry run and has no memory. Make it again outside.")

    @property
    def _has_values(self) -> bool:
        return has_values(self)

    def __repr__(self) -> str:
        return f"tensor(..., size={tuple(self.shape)}, dtype={self.dtype})"

    def __format__(self, spec: str) -> str:
        return format(self.item(), spec) if spec else repr(self)


def has_values(x: Tensor) -> bool:
    if type(x) is Hollow:
        return getattr(x.untyped_storage(), "values", None) is not None
    return not x.is_meta


def values_of(x: Tensor) -> Tensor:
    """A plain tensor for one that `has_values`. Call it with dispatch modes off."""
    return Form.of(x).on(x.untyped_storage().values) if type(x) is Hollow else x


def _reader(name: str) -> Callable[..., Any]:
    def read(self: Hollow, *args: Any, **kwargs: Any) -> Any:
        is_known = self.numel() and has_values(self)
        if self.numel() and not is_known and not (ledgers and ledgers[-1].reads_ones):
            raise needs_values(name.strip("_"))
        with private.without_torch_dispatch():
            plain = values_of(self) if is_known else torch.ones(self.shape, dtype=self.dtype)
            return getattr(plain, name)(*args, **kwargs)

    return read


for _name in ("item", "tolist", "numpy", "__bool__", "__int__", "__float__", "__complex__", "__index__"):
    setattr(Hollow, _name, _reader(_name))
