"""Keeps `transformers` from building a mask for all queries and keys, whichever plan has sharded the model.

It gets a `LazyMask` instead. Attention reads only the pattern of that, and other code makes each rank build its rows.
"""

import functools
import inspect
from collections.abc import Callable, Iterator, Mapping
from types import ModuleType
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from hyper_parallel.base import Kernel
from hyper_parallel.base.imports import when_imported
from hyper_parallel.base.ledger import ledgers
from hyper_parallel.base.recording import Kind, recorded
from hyper_parallel.dispatch import first_shard
from hyper_parallel.frameworks.torch import private
from hyper_parallel.frameworks.torch.adapters.attention import own_types
from hyper_parallel.frameworks.torch.captures import with_whole_captures
from hyper_parallel.frameworks.torch.tensor import FRAMEWORK, TorchDTensor
from hyper_parallel.layout import Layout, Split, Stage
from hyper_parallel.ops.attention.attend import MOST_MASKED, attend_by_blocks, fits_blocks
from hyper_parallel.ops.attention.patterns import Pattern, for_documents
from hyper_parallel.tensor import DTensor, hosted, is_dtensor, spec_of, storage_of

MaskFunction = Callable[[Tensor, Tensor, Tensor, Tensor], Tensor]
"""From the indices of batch, head, query and key to whether the query sees the key."""


class _Length(int):
    """The number of queries, which carries the layout of their embeddings to the function that makes the mask."""

    layout: Layout


class _Request(NamedTuple):
    """The arguments of `sdpa_mask` that say what the mask holds. All tensors in them are plain."""

    batch_size: int
    q_length: int
    kv_length: int
    q_offset: int
    kv_offset: int
    mask_function: MaskFunction
    attention_mask: Tensor | None
    device: torch.device


class LazyMask(TorchDTensor):
    """Booleans of (batch, 1, queries, keys), split as the queries are, whose shards are built when first read."""

    request: _Request
    build: Kernel

    # Checkpointing asks these of a layer's arguments, which is no reason to build anything.

    @property
    def device(self) -> torch.device:
        return torch.device(self.request.device)

    @property  # type: ignore[misc]
    def requires_grad(self) -> bool:
        return False

    @functools.cached_property
    def shards(self) -> list[Tensor]:  # type: ignore[override]
        return [self._shard(rank) for rank in hosted(self.layout.mesh)]

    def _shard(self, rank: int) -> Tensor:
        request, layout = self.request, self.layout
        rows, queries = (layout.local_indices(dim, rank) for dim in (0, 2))
        if not rows.size or not queries.size:
            return torch.empty(layout.local_shape(rank), dtype=torch.bool, device=request.device)
        first, padding = int(rows[0]), request.attention_mask
        own = request._replace(
            batch_size=len(rows),
            q_length=len(queries),
            q_offset=request.q_offset + int(queries[0]),
            mask_function=lambda row, *indices: request.mask_function(row + first, *indices),
            attention_mask=None if padding is None else padding[first : first + len(rows)],
        )
        return self.build(**own._asdict())

    @functools.cached_property
    def described(self) -> tuple[Pattern, list[Tensor]] | None:
        """The same for `attend_by_blocks`, with masks that have one row or one column, if that can be said."""
        request = self.request
        found = _pattern_of(request)
        if found is None or request.attention_mask is None:
            return found
        end = request.kv_offset + request.kv_length
        padding = nn.functional.pad(request.attention_mask, (0, end - request.attention_mask.shape[1]))
        padding = padding[:, None, None, request.kv_offset :]
        return found if FRAMEWORK.has_values(padding) and padding.all() else (found[0], [*found[1], padding])


def _lazy_mask(request: _Request, build: Kernel, embeddings: Layout) -> LazyMask:
    sizes = request.batch_size, request.q_length
    rows, queries = (
        split if split.is_contiguous and split.size == size else Split.whole(size)
        for split, size in zip(embeddings.splits, sizes)
    )
    mesh = embeddings.mesh.parent if isinstance(embeddings.mesh, Stage) else embeddings.mesh  # each builds its own
    layout = Layout.of(mesh, (rows, Split.whole(1), queries, Split.whole(request.kv_length)))
    mask = private.make_wrapper(LazyMask, layout.sizes, dtype=torch.bool, device=request.device)
    mask.spec = spec_of(layout, FRAMEWORK.dtype(torch.empty(0, dtype=torch.bool)), FRAMEWORK)
    mask.request, mask.build = request, build
    return mask


def _factors(function: MaskFunction) -> Iterator[tuple[str, Mapping[str, Any]]]:
    """The functions of which this is the conjunction: who made each in `transformers`, and from what."""
    if not inspect.isfunction(function) or function.__module__ != "transformers.masking_utils":
        yield "", {}
        return
    maker, given = function.__qualname__.partition(".")[0], inspect.getclosurevars(function).nonlocals
    if maker == "and_masks":
        for each in given["mask_functions"]:
            yield from _factors(each)
    elif maker == "remap_positions_for_packed_sequence":  # which within a document changes no distance
        yield from (("", {}) if each[0] == "chunked_overlay" else each for each in _factors(given["mask_function"]))
    else:
        yield maker, given


def _pattern_of(request: _Request) -> tuple[Pattern, list[Tensor]] | None:
    """What the mask function says, or None if any part of it is unknown."""
    before, after, documents = [], [], []
    for maker, given in _factors(request.mask_function):
        if maker == "causal_mask_function":
            after.append(0)
        elif maker == "sliding_window_overlay":
            before.append(given["sliding_window"] - 1)
        elif maker == "sliding_window_bidirectional_overlay":
            before.append(given["sliding_window"])
            after.append(given["sliding_window"])
        elif maker == "packed_sequence_mask_function":
            documents.append(given["packed_sequence_mask"])
        elif maker == "chunked_overlay":
            positions = torch.arange(request.kv_length, device=request.device) - given["left_padding"][:, None]
            documents.append(positions // given["chunk_size"])
        elif maker != "bidirectional_mask_function":
            return None
    shift = int(request.q_offset - request.kv_offset)
    pattern = Pattern(min(before) - shift if before else None, min(after) + shift if after else None)
    if not documents:
        return pattern, []
    if len(documents) > 1 or request.q_offset or request.kv_offset or request.q_length != request.kv_length:
        return None
    pattern, firsts = for_documents(pattern, np.array(documents[0].tolist()))
    if firsts is None:
        return pattern, []
    column = torch.tensor(firsts.tolist(), device=request.device)[:, None, :, None]
    return (pattern, [column]) if pattern.after == 0 else None


class _NeedsMask(Exception):
    """`sdpa_mask` has found that the kernel's own ``is_causal`` will not do."""


def _interrupt(*_: Tensor) -> Tensor:
    raise _NeedsMask


def _is_unknown(padding: Tensor | None) -> bool:
    """Whether a dry run lacks its values, or those that other ranks hold."""
    if padding is None or not ledgers:
        return False
    return not FRAMEWORK.has_values(first_shard(padding)) or (is_dtensor(padding) and bool(padding.layout.sharded_axes))


def _lazily(native: Kernel) -> Kernel:
    @functools.wraps(native)
    def sdpa_mask(*args: Any, **kwargs: Any) -> Tensor | None:
        length = kwargs.get("q_length")
        if type(length) is not _Length:
            return native(*args, **kwargs)
        kwargs["q_length"] = int(length)
        if _is_unknown(kwargs.get("attention_mask")):  # so take it to have padding
            kwargs.update(allow_is_causal_skip=False, allow_is_bidirectional_skip=False)
        if not length.layout.splits[1].axes and length * kwargs["kv_length"] <= MOST_MASKED:
            return native(**with_whole_captures(kwargs) if kwargs.get("use_vmap") else kwargs)
        kwargs = with_whole_captures(kwargs)  # these tensors have a number for each token at most
        try:
            return native(**kwargs | {"mask_function": _interrupt, "use_vmap": False})
        except _NeedsMask:
            request = _Request(*(kwargs[name] for name in _Request._fields))
        build = functools.partial(native, allow_is_causal_skip=False, use_vmap=kwargs.get("use_vmap", False))
        return _lazy_mask(request, build, length.layout)

    return sdpa_mask


def _on_plain_tensors(native: Kernel) -> Kernel:
    @functools.wraps(native)
    def make_mask(*args: Any, **kwargs: Any) -> Any:
        if type(length := kwargs.get("q_length")) is _Length:
            kwargs = with_whole_captures(kwargs) | {"q_length": int(length)}
        return native(*args, **kwargs)

    return make_mask


def _by_pattern(native: Kernel) -> Kernel:
    @functools.wraps(native)
    def attention(
        module: nn.Module, query: Tensor, key: Tensor, value: Tensor, attention_mask: Any, *args: Any, **kwargs: Any
    ) -> tuple[Tensor, None]:
        is_usual = not args and kwargs.get("position_bias") is None and kwargs.get("softcap") is None
        if type(attention_mask) is LazyMask and is_usual:
            result = _attended([query, key, value], attention_mask, kwargs.get("scaling"), kwargs.get("dropout", 0.0))
            if result is not None:
                return result.transpose(1, 2).contiguous(), None
        return native(module, query, key, value, attention_mask, *args, **kwargs)

    return attention


def _attended(operands: list[Tensor], mask: LazyMask, scale: float | None, dropout: float) -> DTensor | None:
    is_as_made = not storage_of(mask).version and mask.shape[2:] == (operands[0].shape[2], operands[1].shape[2])
    if not is_as_made or mask.described is None:
        return None
    return _by_blocks(operands, *mask.described, scale, dropout)


@recorded(Kind.CALL_OUT)
def _by_blocks(
    operands: list[Tensor], pattern: Pattern, masks: list[Tensor], scale: float | None, dropout: float
) -> DTensor | None:
    with own_types(*operands) as operands:
        if not fits_blocks([*operands, *(each for each in masks if each.dtype == torch.bool)], True):
            return None
        return attend_by_blocks([*operands, *masks], pattern, scale, dropout)


def _with_layout(length: int, embeddings: Tensor) -> int:
    if not is_dtensor(embeddings):
        return length
    length = _Length(length)
    length.layout = embeddings.layout
    return length


def _intercept_masks(masking: ModuleType) -> None:
    if not private.pass_on_mask_lengths(masking, _with_layout):
        return
    makers = masking.ALL_MASK_ATTENTION_FUNCTIONS
    vars(masking)["sdpa_mask"] = _lazily(masking.sdpa_mask)  # which the eager mask is made from
    makers.register("sdpa", _lazily(makers["sdpa"]))
    makers.register("flex_attention", _on_plain_tensors(makers["flex_attention"]))


def _unless_dry(native: Kernel) -> Kernel:
    return functools.wraps(native)(lambda *args, **kwargs: None if ledgers else native(*args, **kwargs))


def _intercept_attention(modeling: ModuleType) -> None:
    name = "warn_if_padding_and_no_attention_mask"  # which reads the tokens
    if (warn := getattr(getattr(modeling, "PreTrainedModel", None), name, None)) is not None:
        setattr(modeling.PreTrainedModel, name, _unless_dry(warn))
    if hasattr(modeling, "AttentionInterface"):
        functions = modeling.AttentionInterface()
        functions.register("sdpa", _by_pattern(functions["sdpa"]))


def intercept_pretrained_masks() -> None:
    when_imported("transformers.masking_utils", _intercept_masks)
    when_imported("transformers.modeling_utils", _intercept_attention)
