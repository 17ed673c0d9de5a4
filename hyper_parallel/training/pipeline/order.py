"""The order in which a model runs its modules, as far as that shows without running it.

It is mostly the order in which they were registered. But BART, for one, registers the norm of its embeddings after its
layers. On the last stage, that norm would draw all the layers' work there. The order decides speed, and never results.
"""

import ast
import functools
import inspect
import textwrap
from collections.abc import Iterator

from hyper_parallel.base.modules import Module, Modules, joined


def ordered_walk(modules: Modules, module: Module, path: str = "") -> Iterator[tuple[str, Module]]:
    """`Modules.walk`, by `ordered_children`."""
    yield path, module
    for name, child in ordered_children(modules, module).items():
        yield from ordered_walk(modules, child, joined(path, name))


def ordered_children(modules: Modules, module: Module) -> dict[str, Module]:
    """As registered, unless the source of the forward method uses one only before the layers, or only after them."""
    children = {name: child for name, child in modules.children(module).items() if child is not None}
    sizes = {name: _size_with_layers(modules, child) for name, child in children.items()}
    if len(children) < 2 or not any(sizes.values()):
        return children
    names, layers = list(children), max(sizes, key=sizes.__getitem__)
    kind: type = type(module)
    used = _attributes_used(kind, modules.forward_method)

    def side(name: str) -> int:
        registered = names.index(name) - names.index(layers)
        if name == layers or name not in used or layers not in used:
            return (registered > 0) - (registered < 0)
        last = len(used) - used[::-1].index(layers)
        is_before, is_after = name in used[:last], name in used[last:]
        return is_after - is_before if is_after != is_before else 1 if registered > 0 else -1

    return {name: children[name] for name in sorted(names, key=side)}


def _size_with_layers(modules: Modules, module: Module) -> int:
    """The number of its modules, or 0 if none is a list of layers."""
    below = [each for _, each in modules.walk(module)]
    return len(below) if any(isinstance(each, modules.containers) for each in below) else 0


@functools.lru_cache(maxsize=256)
def _attributes_used(kind: type, method: str, depth: int = 2) -> list[str]:
    """The attributes of ``self`` in a method and in those that it calls. A call comes after its arguments."""
    function = inspect.getattr_static(kind, method, None)
    try:
        source = ast.parse(textwrap.dedent(inspect.getsource(function))) if inspect.isfunction(function) else None
    except (OSError, SyntaxError):
        return []

    def visit(node: ast.AST) -> Iterator[str]:
        parts = [*node.args, *node.keywords, node.func] if isinstance(node, ast.Call) else ast.iter_child_nodes(node)
        for part in parts:
            yield from visit(part)
        if isinstance(node, ast.Attribute) and isinstance(node.value, ast.Name) and node.value.id == "self":
            yield node.attr
            yield from _attributes_used(kind, node.attr, depth - 1) if depth else ()

    return [] if source is None else list(visit(source))
