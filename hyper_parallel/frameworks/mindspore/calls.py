"""Brings the three forms in which MindSpore reports a call to one: a name, a stable function and its arguments.

=========  =======================================  =========================================
form       MindSpore gives                          an adapter gets
=========  =======================================  =========================================
function   ``SumExt, [x, 1, False, None]``          the same; defaults may be left out
method     ``DeprecatedSum, (x,), {"axis": 1}``     the same: the user's own arguments
legacy     ``Sort, (primitive, "Sort", (x,))``      ``(x,)``, and settings in ``func.attrs``
=========  =======================================  =========================================
"""

from collections.abc import Callable, Mapping
from typing import Any

from hyper_parallel.base.cache import BoundedCache
from hyper_parallel.frameworks.mindspore import private


class Function:
    """Redoes an intercepted call on plain tensors.

    MindSpore makes a new callable for each call, while the dispatch cache needs one that stays the same. So there is
    one `Function` for each name, and it runs the callable that came last, which is that of the call being served.
    """

    __slots__ = ("attrs", "name", "native")
    native: Any

    def __init__(self, name: str, attrs: Mapping[str, Any]) -> None:
        self.name, self.attrs = name, attrs

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self.native(*args, **kwargs)

    def __repr__(self) -> str:
        return self.name


class LegacyFunction(Function):
    """The same for a legacy primitive. There is one for each name and set of `attrs`."""

    __slots__ = ()

    def __call__(self, *args: Any, **_: Any) -> Any:
        return private.run_legacy(self.native, self.name, args)


_functions: dict[str, Function] = {}
_legacy: BoundedCache[Function] = BoundedCache(1024)


def function_for(name: str, native: Callable[..., Any]) -> Function:
    function = _functions.get(name) or _functions.setdefault(name, Function(name, {}))
    function.native = native
    return function


def legacy_function_for(name: str, primitive: Any) -> Function:
    key = name, repr(primitive.attrs)
    function = _legacy.get(key) or _legacy.put(key, LegacyFunction(name, dict(primitive.attrs)))
    function.native = primitive
    return function
