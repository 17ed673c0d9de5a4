"""The op class behind one-line declarations in factor notation."""

import itertools
from collections.abc import Collection, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from hyper_parallel.base import Array, Framework, Kernel, LayoutError, is_array, tree
from hyper_parallel.dispatch import Call, DistributedOp, InferResult, is_tensor
from hyper_parallel.layout import Layout, Split, canonical_reduction, clash, count, first_clash
from hyper_parallel.ops.rules.linearity import Linearity, Passage, is_operand
from hyper_parallel.ops.rules.notation import Label, Signature, parse, signature_of
from hyper_parallel.tensor import TensorSpec
from hyper_parallel.tensor.gradients.early_sums import counted_once
from hyper_parallel.tensor.gradients.roles import Even

_MAX_PROPOSALS = 256


class Factors(NamedTuple):
    """What `FactorOp.infer_layout` found out, for the kernel."""

    signature: Signature
    splits: dict[Label, Split]
    passage: Passage


class FactorOp(DistributedOp):
    """An op declared by the factors of its tensors, and by its linearity::

        FactorOp("matmul", "... m k, ... k n -> ... m n", reduced={"k": "sum"}, linear_in=(0, 1))

    Args:
        pattern: a label for each dim. A label that reaches an output may be split, and passes its split on.
        reduced: labels that may be split although no output has them, with the reduction that this leaves pending.
        whole: labels that reach an output but must not be split, like the dim of a sort.
        linear_in, addends, divisors, preserves: what may stay pending. See `Linearity`.

    A subclass whose factors depend on the arguments overrides `signature` instead of giving a pattern.
    """

    _allow_partial_inputs = True
    pads_empty_shards = False  # set where even frameworks that accept empty tensors reject them for this op

    def __init__(
        self,
        op_name: str,
        pattern: str = "",
        *,
        reduced: Mapping[str, str] | None = None,
        whole: Collection[str] = (),
        linear_in: Sequence[int] = (),
        addends: Sequence[int] = (),
        divisors: Sequence[int] = (),
        preserves: Sequence[str] = (),
        func: Kernel | None = None,
    ) -> None:
        self.pattern, self._whole = pattern, tuple(whole)
        self._reduced: dict[Label, str] = {label: canonical_reduction(op) for label, op in (reduced or {}).items()}
        if pattern:
            unknown = {*self._reduced, *whole}.difference(*parse(pattern)[0])
            if unknown:
                raise ValueError(f"{op_name} names the labels {unknown}, which the inputs of {pattern!r} lack.")
        self.linearity = Linearity(tuple(linear_in), tuple(addends), tuple(divisors), tuple(preserves))
        super().__init__(op_name, func)

    def signature(self, call: Call) -> Signature:
        """The labels of `call.tensors` and of the results. Raises `ArgumentError` for arguments that make no sense."""
        signature = signature_of(self.op_name, self.pattern, call.tensors)
        return signature._replace(reduced=self._reduced, whole=self._whole)

    def linearity_of(self, call: Call) -> Linearity:
        """Override this where the linearity depends on the arguments."""
        return self.linearity

    def infer_layout(self, cache_values: Call) -> InferResult:
        call, name = cache_values, self.op_name
        tensors, signature = call.tensors, self.signature(call)
        mesh = tensors[0].layout.mesh
        if any(tensor.layout.mesh != mesh for tensor in tensors):
            raise LayoutError(f"{name} needs its inputs on one mesh, but got {[t.layout.mesh for t in tensors]}.")
        splits = _agreed_splits(name, signature, tensors)
        opened = [(axis, op) for label, op in signature.reduced.items() for axis in splits[label].axes]
        passage = self.linearity_of(call).passage(name, call, opened)
        passed = [axis for axis in passage.pending if axis not in dict(opened)]
        repeated = first_clash([*(axis for split in splits.values() for axis in split.axes), *passed])
        if repeated:
            listed = " and ".join(map(repr, tensors))
            raise LayoutError(f"{name} can use axis {repeated.name!r} for one purpose only, but got {listed}.")
        layouts = tuple(
            Layout.of(mesh, [splits[label] for label in labels], tuple(passage.pending.items()))
            for labels in signature.outputs
        )
        return layouts, Factors(signature, splits, passage)

    def get_expand_impl(self, func: Kernel, infer_result: InferResult, cache_values: Call) -> Kernel | None:
        layouts, (signature, splits, passage) = infer_result
        tensors, kernel = cache_values.tensors, func
        xp, mesh = tensors[0].xp, tensors[0].layout.mesh
        if (self.pads_empty_shards or not xp.accepts_empty) and all(all(tensor.shape) for tensor in tensors):
            empty = [label for label, split in splits.items() if split.length(mesh.part(split.axes)) == 0]
            if empty:
                reduction = next((signature.reduced[label] for label in empty if label in signature.reduced), "prod")
                kernel = padded(xp, kernel, reduction, [layout.local_shape() for layout in layouts])
        once = {place: Even(mesh, axes) for place, axes in passage.once.items() if count(axes) > 1}
        if once:
            kernel = _counting_once(xp, kernel, once)
        return None if kernel is func else kernel

    def propose_layouts(self, cache_values: Call, layouts: tuple[Layout, ...]) -> Iterator[Sequence[Layout]]:
        tensors, signature = cache_values.tensors, self.signature(cache_values)
        sizes = signature.label_sizes(self.op_name, tensors)
        options = _split_options(signature, tensors, sizes)
        usable = (
            dict(zip(options, splits))
            for splits in itertools.product(*options.values())
            if first_clash([axis for split in splits for axis in split.axes]) is None
        )
        waiting = [position for position, layout in enumerate(layouts) if layout.pending]
        keeping = {(), tuple(waiting), *((position,) for position in waiting[:4])}
        for splits in itertools.islice(usable, _MAX_PROPOSALS):
            taken = [axis for split in splits.values() for axis in split.axes]
            settled = [
                Layout.of(tensor.layout.mesh, _splits_for(labels, tensor, splits))
                for labels, tensor in zip(signature.inputs, tensors)
            ]
            for kept in sorted(keeping):
                yield [
                    new.with_pending(item for item in old.pending if not clash(item[0], taken)) if i in kept else new
                    for i, (new, old) in enumerate(zip(settled, layouts))
                ]


def _agreed_splits(name: str, signature: Signature, tensors: Sequence[TensorSpec]) -> dict[Label, Split]:
    """Each label's split. Raises unless all its dims have that split, and every dim that must be whole is."""
    sizes = signature.label_sizes(name, tensors)
    splits: dict[Label, Split] = {}
    owners: dict[Label, TensorSpec] = {}
    for labels, tensor in zip(signature.inputs, tensors):
        for dim, (label, split) in enumerate(zip(labels, tensor.splits)):
            if not _carries(signature, labels, dim, split, sizes):
                if split.axes:
                    raise LayoutError(f"{name} needs dim {dim} whole, but got {tensor!r}.")
            elif splits.setdefault(label, split) != split:
                raise LayoutError(f"{name} needs dim {dim} of {tensor!r} sharded as its match in {owners[label]!r} is.")
            owners.setdefault(label, tensor)
    return {label: splits.get(label) or Split.whole(size) for label, size in sizes.items()}


def _carries(signature: Signature, labels: Sequence[Label], dim: int, split: Split, sizes: dict[Label, int]) -> bool:
    """Whether an operand's dim takes its label's split, rather than being broadcast or needed whole."""
    label = labels[dim]
    if split.size != sizes.get(label) or not signature.may_split(label):
        return False
    return max([others.count(label) for others in (*signature.inputs, *signature.outputs)]) == 1


def _split_options(
    signature: Signature, tensors: Sequence[TensorSpec], sizes: dict[Label, int]
) -> dict[Label, list[Split]]:
    """The splits worth trying for each label: an operand's own, fewer axes, or axes evicted from another dim."""
    found: dict[Label, list[Split]] = {}
    evicted = []
    for labels, tensor in zip(signature.inputs, tensors):
        for dim, split in enumerate(tensor.splits):
            if _carries(signature, labels, dim, split, sizes):
                found.setdefault(labels[dim], []).append(split)
            elif split.axes and split.size > 1:
                evicted.append(split.axes)
    options = {}
    for label, splits in found.items():
        fewer = [split.without([axis]) for split in splits for axis in split.axes]
        hosts = [
            split.subdivided(axes)
            for split in dict.fromkeys(splits)
            for axes in dict.fromkeys(evicted)
            if label not in signature.reduced and split.size > 1 and first_clash(split.axes + axes) is None
        ]
        ranked = [*(split for split in splits if split.axes), Split.whole(sizes[label]), *fewer, *hosts]
        options[label] = list(dict.fromkeys(ranked))
    return options


def _splits_for(labels: Sequence[Label], tensor: TensorSpec, splits: dict[Label, Split]) -> list[Split]:
    return [
        splits[label] if label in splits and splits[label].size == size else Split.whole(size)
        for label, size in zip(labels, tensor.shape)
    ]


def _counting_once(xp: Framework, kernel: Kernel, places: dict[tuple[int, int], Even]) -> Kernel:
    """`kernel` with addends that only the first rank along some axes counts."""
    firsts = {place for place, role in places.items() if not role.mesh.part(role.axes)}
    holders = {arg for arg, _ in places}

    def own_term(value: Any, place: tuple[int, int]) -> Any:
        if is_tensor(value):
            return counted_once(xp, value, place in firsts, places[place])
        return value if place in firsts else type(value)(-0.0)

    def run(*args: Any, **kwargs: Any) -> Any:
        changed = list(args)
        for arg in holders:
            if is_operand(args[arg]):
                changed[arg] = own_term(args[arg], (arg, 0))
                continue
            terms = tree.leaves(args[arg], is_operand)
            terms = [own_term(term, (arg, i)) if (arg, i) in places else term for i, term in enumerate(terms)]
            changed[arg] = tree.replace_leaves(args[arg], terms, is_operand)
        return kernel(*changed, **kwargs)

    return run


def padded(xp: Framework, kernel: Kernel, reduction: str, shapes: Sequence[Sequence[int | None]]) -> Kernel:
    """`kernel` for a rank with empty shards: pad them with the identity of `reduction`, and crop to `shapes`.

    The results stay connected to the inputs, so this rank's backward pass meets the same collectives as the others'.
    A size of None keeps all of its dim.
    """

    def filled(x: Array) -> Array:
        for dim in [dim for dim, size in enumerate(x.shape) if size == 0]:
            shape = [1 if each == dim else size for each, size in enumerate(x.shape)]
            x = xp.concat([x, xp.full(shape, xp.dtype(x).identity(reduction), x)], dim)
        return x

    def crop(x: Array, shape: Sequence[int | None]) -> Array:
        index = tuple(slice(0, whole if size is None else size) for size, whole in zip(shape, x.shape))
        return xp.read(x, index) if 0 in shape else x

    def run(*args: Any, **kwargs: Any) -> Any:
        grown, kwargs = tree.map_leaves(filled, (args, kwargs), is_tensor)
        result = kernel(*grown, **kwargs)
        if args and result is args[0]:  # it worked in place, on a tensor that needed no padding here
            return result
        cropped = list(map(crop, tree.leaves(result, is_array), shapes))
        if result is grown[0]:  # it worked in place, on the padded copy
            xp.assign(args[0], cropped[0])
        return tree.replace_leaves(result, cropped, is_array)

    return run
