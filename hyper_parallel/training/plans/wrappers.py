"""Lets a plan see through the modules that PEFT puts around a model and its layers. It imports nothing of PEFT."""

from collections.abc import Iterator

from hyper_parallel.base.modules import Module, Modules, Slot, joined
from hyper_parallel.layout import Layout, WrittenEntry
from hyper_parallel.training.plans.styles import output_dim

_INNER = ("base_layer", "original_module", "token_adapter")
"""The children under which a wrapper keeps the layer that it has replaced."""

_COPIES = "modules_to_save"
"""The child under which a wrapper keeps trainable copies of that layer."""

_FEATURES = {
    "lora_A": ("input", -1),
    "lora_B": ("output", 0),
    "lora_embedding_A": ("input", -1),
    "lora_embedding_B": ("output", 0),
    "lora_magnitude_vector": ("output", 0),
}
"""For the tensors under each child of a wrapper: which features of the layer they have, and along which dim."""


def _is_of_peft(module: Module) -> bool:
    return any(base.__module__.startswith("peft.") for base in type(module).__mro__)


def wrapped_by(modules: Modules, module: Module) -> dict[str, Module]:
    """The layers that `module` stands in for, by their paths from it. An ordinary module has none."""
    children = modules.children(module) if _is_of_peft(module) else {}
    inner = {name: children[name] for name in _INNER if children.get(name) is not None}
    if inner and _COPIES in children:
        inner |= {joined(_COPIES, name): copy for name, copy in modules.children(children[_COPIES]).items()}
    return inner


def original_paths(modules: Modules, model: Module) -> dict[str, str]:
    """By the path of each module, the one that it had before any wrapping. A wrapper has that of its layer."""
    base = model.get_base_model() if _is_of_peft(model) and hasattr(model, "get_base_model") else model
    start = next((path for path, module in modules.walk(model) if module is base), "")

    def visit(module: Module, path: str, original: str) -> Iterator[tuple[str, str]]:
        yield path, original
        inner = wrapped_by(modules, module)
        for name, child in (inner or modules.children(module)).items():
            if child is not None:
                yield from visit(child, joined(path, name), original if inner else joined(original, name))

    return dict(visit(base if start else model, start, ""))


def innermost(modules: Modules, module: Module, path: str = "") -> Iterator[tuple[str, Module]]:
    """The layers inside all wrappers, or `module` itself if it is none."""
    inner = wrapped_by(modules, module)
    for name, layer in inner.items():
        yield from innermost(modules, layer, joined(path, name))
    if not inner:
        yield path, module


def lora_layouts(modules: Modules, wrapper: Module, path: str, weight: Layout) -> Iterator[tuple[Slot, Layout]]:
    """The tensors of a LoRA layer, with their features split as those of its matrix, which is planned as `weight`."""
    _, layer = next(innermost(modules, wrapper))
    if weight.ndim != 2:
        return
    dims = {"output": output_dim(layer), "input": 1 - output_dim(layer)}
    for name, child in modules.children(wrapper).items():
        if name not in _FEATURES:
            continue
        side, dim = _FEATURES[name]
        for slot in modules.slots(child):
            entries: list[WrittenEntry] = [None] * len(slot.tensor.shape)
            if slot.tensor.shape[dim] == layer.weight.shape[dims[side]]:
                entries[dim] = weight.alias_tensor_map[dims[side]]
            yield slot._replace(path=joined(joined(path, name), slot.path)), weight(*entries)
