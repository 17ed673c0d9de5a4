"""Where a model is cut into stages."""

import itertools
import math
from collections.abc import Iterator, Sequence

from hyper_parallel.base import LayoutError
from hyper_parallel.base.modules import Module, Modules, joined
from hyper_parallel.training.fully_shard.layers import default_layers
from hyper_parallel.training.pipeline.order import ordered_children, ordered_walk
from hyper_parallel.training.plans.resolve import matches

Stages = int | str | Sequence[str] | None
"""How many stages there are, or glob patterns for the modules with which all but the first begin."""


def stage_numbers(modules: Modules, model: Module, stages: Stages, ranks: int) -> dict[str, int]:
    """The stage of each module, by its path. That of one which has children is the stage of its own tensors."""
    paths = [path for path, _ in ordered_walk(modules, model)]
    if stages is None or isinstance(stages, int):
        count = ranks if stages is None else stages
        _check_count(count, ranks, f"stages is {count}")
        cuts = _balanced_cuts(modules, model, count)
    else:
        patterns = [stages] if isinstance(stages, str) else stages
        if not isinstance(patterns, Sequence) or not all(isinstance(pattern, str) for pattern in patterns):
            raise TypeError(
                "stages must be a number, or patterns for the modules at which stages begin, such as "
                f'["layers.4", "layers.8"], but is {stages!r}.'
            )
        matched = {path for pattern in patterns for path in matches(pattern, paths[1:], "module")}
        cuts = [path for path in paths if path in matched and not any(path.startswith(f"{m}.") for m in matched)]
        _check_count(len(cuts) + 1, ranks, f"stages={stages!r} cuts the model at {cuts}, into {len(cuts) + 1} stages")
    return dict(zip(paths, itertools.accumulate(int(path in cuts) for path in paths)))


def _check_count(count: int, ranks: int, given: str) -> None:
    if count < 1 or count % ranks:
        raise LayoutError(f"The pipeline's axis has {ranks} ranks, but {given}. Give each rank equally many stages.")


def _balanced_cuts(modules: Modules, model: Module, count: int) -> list[str]:
    share = _total_cost(modules, model) / count
    parts = dict(_parts(modules, model, "", set(map(id, _layers(modules, model, share)))))
    if len(parts) < count:
        raise LayoutError(
            f"This model has {len(parts)} layers with parameters, too few for {count} stages. Use fewer stages, or "
            "name the modules at which they begin in stages=."
        )
    paths = list(parts)
    return [paths[start] for start in balanced_starts(list(parts.values()), count)]


def _layers(modules: Modules, module: Module, share: float) -> Iterator[Module]:
    """The items of the outermost lists of layers. One that is dearer than a stage's `share` gives way to its own."""
    for layer in default_layers(modules, module):
        inner = list(_layers(modules, layer, share)) if _total_cost(modules, layer) > share else []
        yield from inner or [layer]


def _total_cost(modules: Modules, module: Module) -> int:
    return sum(_cost(modules, each) for _, each in modules.walk(module))


def _parts(modules: Modules, module: Module, path: str, layers: set[int]) -> Iterator[tuple[str, int]]:
    """The smallest modules that are not cut, in order and with their costs. Those without parameters are left out."""
    below = [each for _, each in modules.walk(module)]
    is_whole = id(module) in layers or (modules.parameters(module) and not any(id(each) in layers for each in below))
    if is_whole and path:
        if any(map(modules.parameters, below)):
            yield path, _total_cost(modules, module)
        return
    for name, child in ordered_children(modules, module).items():
        yield from _parts(modules, child, joined(path, name), layers)


def _cost(modules: Modules, module: Module) -> int:
    """The products for each row of the input. Each element of a weight takes part in one, unless it is looked up."""
    if any(kind.__name__ in ("Embedding", "EmbeddingBag", "EmbeddingLookup") for kind in type(module).__mro__):
        return 0
    return sum(math.prod(tensor.shape) for tensor in modules.parameters(module).values() if tensor is not None)


def balanced_starts(costs: Sequence[int], count: int) -> list[int]:
    """Where all but the first of `count` runs begin, so that the dearest is cheapest, and then the rest are even."""
    totals = list(itertools.accumulate(costs, initial=0))
    best: dict[int, tuple[int, int, list[int]]]  # for the costs up to each end
    best = {end: (totals[end], totals[end] ** 2, []) for end in range(1, len(totals))}
    for runs in range(2, count + 1):
        best = {
            end: min(
                (max(dearest, cost), squares + cost**2, [*starts, start])
                for start, (dearest, squares, starts) in best.items()
                if start < end
                for cost in [totals[end] - totals[start]]
            )
            for end in range(runs, len(totals))
        }
    return best[len(costs)][2]
