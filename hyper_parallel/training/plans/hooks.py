"""Forward hooks that put a module's inputs and outputs in the layouts that a plan asks for."""

import difflib
import inspect
from collections.abc import Mapping
from typing import Any, NamedTuple

from hyper_parallel.base import LayoutError, tree
from hyper_parallel.base.modules import Module, Modules
from hyper_parallel.base.tree import Tree
from hyper_parallel.dispatch import is_tensor
from hyper_parallel.layout import DeviceMesh, Layout, Stage, converted
from hyper_parallel.tensor import DTensor, Operand, Why, is_dtensor, moved, replicated, settled
from hyper_parallel.training.plans.resolve import LayoutLike, is_placements, layout_from


class Arguments(NamedTuple):
    """The names that a module's forward takes."""

    positional: tuple[str, ...] = ()
    keyword_only: tuple[str, ...] = ()
    takes_others: bool = True


def arguments_of(modules: Modules, module: Module) -> Arguments:
    try:
        parameters = inspect.signature(getattr(module, modules.forward_method)).parameters.values()
    except ValueError:  # it is native code
        return Arguments()
    return Arguments(
        tuple(each.name for each in parameters if each.kind in (each.POSITIONAL_ONLY, each.POSITIONAL_OR_KEYWORD)),
        tuple(each.name for each in parameters if each.kind == each.KEYWORD_ONLY),
        any(each.kind == each.VAR_KEYWORD for each in parameters),
    )


class LayoutHook:
    """Moves the first tensor among a module's inputs or outputs, or with a list of layouts each tensor in turn.

    With a dict, it does so within each argument or field that the dict names. Inputs count in the order of forward's
    signature, however they are passed. A container is copied only if it holds a tensor that has to move.
    """

    _arguments, _named = Arguments(), None  # older pickles lack these

    def __init__(self, name: str, spec: LayoutLike, mesh: DeviceMesh, arguments: Arguments) -> None:
        self._name, self._mesh, self._arguments = name, mesh, arguments
        if isinstance(spec, Mapping):
            self._specs, self._named = [], {key: self._listed(each) for key, each in spec.items()}
        else:
            self._specs = self._listed(spec)
        for key in self._named if self._named and name.endswith(":input") else ():
            self._check_argument(key)

    def _listed(self, spec: LayoutLike) -> list[LayoutLike]:
        several = isinstance(spec, list) and any(isinstance(converted(each), (tuple, list, Layout)) for each in spec)
        specs: list[LayoutLike] = spec if several else [spec]
        for each in specs:
            if each is not None and not is_placements(each):
                layout_from(each, self._mesh, 0)  # a wrong axis name raises now, not in the first forward pass
        return specs

    def _check_argument(self, key: object) -> None:
        """A forward with ``**kwargs`` takes any name, so there only a slip of the pen can be told."""
        positional, keyword_only, takes_others = self._arguments
        names = [*positional, *keyword_only]
        is_other = takes_others and isinstance(key, str) and not difflib.get_close_matches(key, names, cutoff=0.9)
        if key not in names and not is_other:
            raise LayoutError(
                f"The plan's entry for {self._name} names the argument {key!r}, which that module does not take. "
                f"Use one of {names}."
            )

    def install(self, module: Module) -> None:
        if self._name.endswith(":input"):
            module.register_forward_pre_hook(self.on_inputs, with_kwargs=True)
        else:
            module.register_forward_hook(self.on_output)

    def on_inputs(self, module: Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Tree:
        positional, keyword_only, _ = self._arguments
        keys = [*positional[: len(args)], *range(len(positional), len(args))]
        given = dict(zip(keys, args))
        if kwargs:
            if not given.keys().isdisjoint(kwargs):
                return None  # the call is wrong, as forward will say
            given |= {key: kwargs[key] for key in (*positional, *keyword_only, *kwargs) if key in kwargs}
        placed = self._placed(given)
        return tuple(placed[key] for key in keys), {key: placed[key] for key in kwargs}

    def on_output(self, module: Module, args: Tree, output: Tree) -> Tree:
        for key in self._named or ():
            if key not in (fields := tree.children(output) or {}) and not hasattr(output, str(key)):
                raise LayoutError(f"The plan's entry for {self._name} names {key!r}. Use one of {list(fields)}.")
        return self._placed(output)

    def _placed(self, values: Tree) -> Tree:
        if self._named is None:
            return self._in_turn(values, self._specs, self._name)
        items = tree.children(values) or {}
        placed = {
            key: self._in_turn(items[key], specs, f"{key} of {self._name}")
            for key, specs in self._named.items()
            if items.get(key) is not None
        }
        is_same = all(value is items[key] for key, value in placed.items())
        return values if is_same else tree.with_children(values, items | placed)

    def _in_turn(self, values: Tree, specs: list[LayoutLike], name: str) -> Tree:
        left = specs[::-1]
        placed = tree.map_with_paths(lambda _, x: self._moved(x, left.pop()) if left else x, values, is_tensor)
        if left:
            raise LayoutError(
                f"The plan gives {len(specs)} layouts for {name}, which has {len(specs) - len(left)} tensors. "
                "Give at most one for each."
            )
        return placed

    def _moved(self, value: Operand, spec: LayoutLike) -> Operand:
        if spec is None:
            return value
        try:
            layout = layout_from(spec, self._mesh, len(value.shape)).with_shape(value.shape)
        except LayoutError as error:
            raise LayoutError(f"The plan's entry for {self._name} does not fit. {error}") from None
        if isinstance(value, DTensor) and isinstance(stage := value.device_mesh, Stage) and layout.mesh == stage.parent:
            layout = stage.adopted(layout)
        if isinstance(value, DTensor) and value.layout == layout:
            return value
        tensor = value if isinstance(value, DTensor) else replicated(value, layout.mesh, self._name)
        return moved(tensor, layout, Why(self._name, f"the plan asks for {layout}", asked=True), own=True)


def is_composite_norm(module: Module) -> bool:
    """Whether `module` looks like a normalisation written out of simple ops, as models' own RMSNorms are."""
    kind = type(module)
    return "norm" in kind.__name__.lower() and not kind.__module__.startswith(("torch.", "mindspore."))


def settle_before(module: Module) -> None:
    module.register_forward_pre_hook(settle_inputs, with_kwargs=True)


def settle_inputs(module: Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Tree:
    """Settle what a normalisation must settle anyway.

    In ``x * rsqrt(mean(x * x))`` the product is linear in a pending `x` and would stay pending, so the next layer
    would pay for the same sum again.
    """
    name = type(module).__name__
    why = Why(name, f"{name} needs its input settled")
    return tree.map_with_paths(lambda _, tensor: settled(tensor, why), (args, kwargs), is_dtensor)
