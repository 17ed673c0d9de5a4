"""Brings the three forms in which MindSpore reports a call to one: a name, a stable function and its arguments.

=========  =======================================  =========================================
form       MindSpore gives                          an adapter gets
=========  =======================================  =========================================
function   ``SumExt, [x, 1, False, None]``          the same; defaults may be left out
method     ``DeprecatedSum, (x,), {"axis": 1}``     the same: the user's own arguments
legacy     ``Sort, (primitive, "Sort", (x,))``      ``(x,)``, and settings in ``func.attrs``
=========  =======================================  =========================================
"""

import re
from collections.abc import Callable, Mapping, Sequence
from contextvars import ContextVar
from typing import Any

from mindspore import Parameter, Tensor, ops

from hyper_parallel.base import BoundedCache
from hyper_parallel.base.recording import listener, under_way
from hyper_parallel.frameworks.mindspore import host, private


class Function:
    """Redoes an intercepted call on plain tensors.

    MindSpore makes a new callable for each call, while the dispatch cache needs one that stays the same. So there is
    one `Function` for each name, and it runs the callable that came last, which is that of the call being served.
    A recording gets one for each call, which `lasts`.
    """

    __slots__ = ("attrs", "lasts", "name", "native")
    native: Any

    def __init__(self, name: str, attrs: Mapping[str, Any]) -> None:
        self.name, self.attrs = name, attrs
        self.lasts = False  # the call cache must not run it without the hook, which renews `native`

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self.native(*args, **kwargs)

    def as_given(self, *args: Any) -> Any:
        """The call, for a caller that knows which arguments are written, and that none of those is a view."""
        return self(*args)

    def __repr__(self) -> str:
        return self.name


class LegacyFunction(Function):
    """The same for a legacy primitive. There is one for each name and set of `attrs`."""

    __slots__ = ()

    def __call__(self, *args: Any, **_: Any) -> Any:
        return private.run_legacy(self.native, self.name, args)


class WritingFunction(LegacyFunction):
    """A legacy primitive that writes its inputs. It refuses views, and any reshaped buffer is one."""

    __slots__ = ()

    def __call__(self, *args: Any, **_: Any) -> Any:
        return self.as_given(*map(host.without_view, args))

    def as_given(self, *args: Any) -> Any:
        return super().__call__(*args)


same_on_all_ranks: ContextVar[Callable[[str, Any], None] | None] = ContextVar("same_on_all_ranks", default=None)
"""While an op runs whole, what to call with the name and result of a random primitive."""


def _checked_if_random(name: str, attrs: Mapping[str, Any], kind: type[Function]) -> Function:
    if not attrs.get("side_effect_hidden") and not is_random(name):
        return kind(name, attrs)

    class RandomFunction(kind):  # type: ignore[valid-type, misc]
        def __call__(self, *args: Any, **kwargs: Any) -> Any:
            result, check = super().__call__(*args, **kwargs), same_on_all_ranks.get()
            if check is not None:
                check(name, result)
            return result

    return RandomFunction(name, attrs)


_RANDOM = re.compile("Rand|Uniform|Normal($|[A-Z])|Bernoulli|Multinomial|Dropout|Exponential|Poisson|RReLU|Shuffle")
_SETTINGS = frozenset({bool, int, float, str, tuple, list})
_functions: dict[str, Function] = {}
_legacy: BoundedCache[Function] = BoundedCache(1024)


def is_random(name: str) -> bool:
    return _RANDOM.search(name) is not None


def is_in_place(name: str) -> bool:
    """Whether the primitive or method of this name writes its first argument."""
    return name.startswith("Inplace") or (name.endswith("_") and not name.endswith("__"))


def written_by(name: str, args: Sequence[Any]) -> list[Tensor]:
    """The tensors that a call may overwrite, as a dispatch mode gets it."""
    if name.startswith("Inplace") and isinstance(args[0], Tensor):
        return [args[0]]
    if not (args and isinstance(args[0], ops.Primitive) and args[0].attrs.get("side_effect_mem")):
        return []
    first, *others = args[2]
    return [x for x in (first, *(each for each in others if isinstance(each, Parameter))) if isinstance(x, Tensor)]


def function_for(name: str, native: Callable[..., Any] | None) -> Function:
    function = _functions.get(name) or _functions.setdefault(name, _checked_if_random(name, {}, Function))
    return _renewed(function, native)


def _renewed(function: Function, native: object) -> Function:
    if under_way and listener.get() is not None:
        function = type(function)(function.name, function.attrs)
        function.lasts = True
    function.native = native
    return function


def legacy_function_for(name: str, primitive: Any) -> Function:
    # A primitive that initialises its base class twice, as LpNorm does, keeps its settings only as plain attributes.
    attrs = {key: value for key, value in vars(primitive).items() if type(value) in _SETTINGS}
    attrs.pop("instance_name", None)
    attrs.update(primitive.attrs)
    key = name, repr(attrs)
    function = _legacy.get(key)
    if function is None:
        kind = WritingFunction if attrs.get("side_effect_mem") else LegacyFunction
        function = _legacy.put(key, _checked_if_random(name, attrs, kind))
    return _renewed(function, primitive)
