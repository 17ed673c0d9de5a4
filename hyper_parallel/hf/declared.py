"""Reads the plans that a model of `transformers` declares, or derives one from its layers."""

import enum
import re
from collections.abc import Collection, Mapping

from torch import nn
from transformers import PreTrainedModel
from transformers.pytorch_utils import Conv1D

from hyper_parallel.base import LayoutError
from hyper_parallel.base.modules import joined
from hyper_parallel.training.plans.styles import output_dim


class Role(enum.Enum):
    """What a style of transformers means for the tensors. Layouts see to the collectives that it would add."""

    COLUMN = enum.auto()  # outputs are split, and the code that follows works on any run of them
    FUSED = enum.auto()  # outputs are split, but the code that follows takes them apart or needs them all
    PACKED_COLUMN = enum.auto()  # outputs are two halves, each of which is split
    ROW = enum.auto()  # inputs are split, or the rows of an embedding
    PACKED_ROW = enum.auto()
    EXPERT = enum.auto()  # the first dim counts experts
    WHOLE = enum.auto()


_STYLES = {
    Role.COLUMN: "colwise unit_colwise embedding_colwise",
    Role.FUSED: "colwise_gather_output colwise_rep",
    Role.PACKED_COLUMN: "packed_colwise",
    Role.ROW: "rowwise unit_rowwise rowwise_split_input rowwise_rep embedding_rowwise",
    Role.PACKED_ROW: "packed_rowwise",
    Role.EXPERT: "grouped_gemm",
    Role.WHOLE: "replicate replicated_with_grad_allreduce sequence_parallel mla_kv_a_proj all_reduce local_params "
    "moe_tp_experts moe_identity_expert ep_dispatch_experts ep_router megamoe_router megamoe_experts",
}
ROLES = {style: role for role, styles in _STYLES.items() for style in styles.split()}

Layers = dict[str, nn.Module]
"""A model's modules by their paths, as they were before any wrapping."""


def declared_roles(layers: Layers, kind: str) -> dict[str, Role]:
    """The role of each layer or parameter in the ``"tp"`` or ``"ep"`` plans of the model and the models inside it."""
    styles: dict[str, str] = {}
    for path, model in reversed(layers.items()):  # an outer model has the last word
        if isinstance(model, PreTrainedModel):
            styles |= {joined(path, pattern): style for pattern, style in _declared(model, kind).items()}
    for pattern, style in styles.items():
        if style not in ROLES:
            raise LayoutError(
                f"The {kind} plan of {type(layers['']).__name__} gives {pattern!r} the style {style!r}, which is none "
                f"of {sorted(ROLES)}. Change that entry, or write a plan for hp.shard_module."
            )
    names = [*layers, *(joined(path, name) for path, layer in layers.items() for name in own_parameters(layer))]
    found = {name: styles.get(name) or styles.get(generic(name)) for name in names}
    return {name: ROLES[style] for name, style in found.items() if style}


def _declared(model: PreTrainedModel, kind: str) -> Mapping[str, str]:
    if kind == "tp":
        return model.tp_plan or {}
    return (model.config.base_model_ep_plan or {}) if model.base_model is model else {}


def generic(name: str) -> str:
    """`name` with a star for each position in a list of layers."""
    return re.sub(r"(?<=\.)\d+(?=\.|$)", "*", name)


def own_parameters(layer: nn.Module) -> dict[str, nn.Parameter]:
    return dict(layer.named_parameters(recurse=False))


def is_linear(layer: nn.Module | None) -> bool:
    return isinstance(layer, (nn.Linear, Conv1D))


def features(layer: nn.Module) -> tuple[int, int]:
    """How many inputs and outputs a linear layer has."""
    dim = output_dim(layer)
    return layer.weight.shape[1 - dim], layer.weight.shape[dim]


def siblings(paths: Collection[str]) -> dict[str, list[str]]:
    """The paths by that of their parent."""
    found: dict[str, list[str]] = {}
    for path in paths:
        found.setdefault(path.rpartition(".")[0], []).append(path)
    return found


def is_in_block(path: str) -> bool:
    return generic(path) != path


def derived_roles(layers: Layers, declared: Collection[str]) -> dict[str, Role]:
    """Roles for the linear layers of those modules in a model's blocks that its own plan is silent on.

    Attention and MLPs become columns and a row. If nothing is declared, any other layer is split and gathered.
    """
    roles: dict[str, Role] = {}
    declares_blocks = any(map(is_in_block, declared))
    linear = [path for path, layer in layers.items() if is_linear(layer) and is_in_block(path)]
    for parent, paths in siblings(linear).items():
        if not any(path in declared for path in (parent, *paths)):
            paired = _columns_and_row(layers[parent], {path: features(layers[path]) for path in paths})
            roles |= paired or ({} if declares_blocks else dict.fromkeys(paths, Role.FUSED))
    return roles


def _columns_and_row(module: nn.Module, sizes: Mapping[str, tuple[int, int]]) -> dict[str, Role]:
    """Those that read the module's features are columns, if a later one gives these features back."""
    names = {path: path.rpartition(".")[2] for path in sizes}
    first, *later = sizes
    width = sizes[first][0]
    rows = [path for path in later if sizes[path][1] == width and not names[path].startswith(("q", "k", "v"))]
    if not rows or any(isinstance(child, nn.Conv1d) for child in module.children()):  # which has all the channels
        return {}
    # Latent attention projects in two steps, of which the second makes the heads.
    columns = [path for path in sizes if path != rows[-1] and (sizes[path][0] == width or "_b_proj" in names[path])]
    columns = [path for path in columns if "_a_proj" not in names[path]]
    is_fused = len(columns) == 1 and names[columns[0]] != "query_key_value"  # which is stored head by head
    return dict.fromkeys(columns, Role.FUSED if is_fused else Role.COLUMN) | {rows[-1]: Role.ROW}
