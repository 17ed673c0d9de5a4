"""The base class of every op."""

from collections.abc import Callable, Iterable, Sequence
from typing import Any

from hyper_parallel.base import Framework, Kernel, Layer, LayoutError, framework_of, tree
from hyper_parallel.dispatch import registry
from hyper_parallel.dispatch.choice import Offer
from hyper_parallel.dispatch.describe import FRACTIONAL, Call, describe, is_tensor
from hyper_parallel.dispatch.dispatcher import dispatch
from hyper_parallel.dispatch.keys import argument_keys
from hyper_parallel.dispatch.results import Fit
from hyper_parallel.layout import Layout
from hyper_parallel.tensor import DTensor, is_dtensor

InferResult = tuple[tuple[Layout, ...], Any]

Strides = Sequence[tuple[int, ...] | None]
"""The `whole_strides` of each positional argument that has any."""


class DistributedOp:
    """Says what one op does with layouts. Making an instance registers it, and calling it dispatches.

    Framework functions named `op_name` then run through it too. Its local function is `func`, or else the
    framework's function of that name.
    """

    _allow_partial_inputs = False

    writes: tuple[int, ...] = ()
    """The positional arguments that the op overwrites. `infer_layout` returns their layouts."""

    _ignores_old_values = False  # of the arguments that it writes, which may then be uninitialised

    returns_view = False
    """Whether the results may alias the first operand. Those of other ops never alias an input."""

    always_aliases = False
    """Whether they always do, so that a write can be carried back if the operand had to move."""

    prices_own_sums = False
    """Whether choosing moves also weighs settling the sum that the op itself leaves pending, as a product's does."""

    _primitive: str | None = None  # the library's local function that serves this class under any name
    _scalars: tuple[type, ...] = FRACTIONAL  # the scalars whose values the default `preprocess` hides from the rule
    _only_unwraps: int | None = None  # with so many arguments, calls may skip a class's own `preprocess`; not inherited

    def __init__(self, op_name: str, func: Kernel | None = None) -> None:
        if not isinstance(op_name, str) or not op_name:
            raise TypeError(f'An op needs a name, such as "cumsum", but got {op_name!r}.')
        self.op_name = op_name
        self._func = func
        self._functions: dict[Framework, Kernel] = {}
        self._has_default_preprocess = type(self).preprocess is DistributedOp.preprocess
        self._unwrapped_arity = vars(type(self)).get("_only_unwraps")
        skippable = self._has_default_preprocess or self._unwrapped_arity
        self._argument_keys = argument_keys(self._scalars) if skippable else None
        registry.register(op_name, self)

    def preprocess(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[Any, dict[str, Any], Any]:
        """Split a call into (local_args, local_kwargs, cache_values). Runs on every call, for each hosted rank.

        `cache_values` holds all that the other two methods need, and is equal on all ranks. By default it is a `Call`.
        """
        local_args, local_kwargs = tree.map_leaves(DTensor.to_local, (args, kwargs), is_dtensor)
        specs = [x.spec for x in tree.leaves((args, kwargs), is_dtensor)]
        return local_args, local_kwargs, describe(args, kwargs, self._scalars, specs)

    def infer_layout(self, cache_values: Any) -> InferResult:
        """((output_layout, ...), extra) for a run with no communication, or raise `LayoutError`. Pure and cached."""
        raise NotImplementedError(f"{type(self).__name__} must define infer_layout(cache_values).")

    def get_expand_impl(self, func: Kernel, infer_result: InferResult, cache_values: Any) -> Kernel | None:
        """The kernel to run on a rank's shards, or None for `func` itself. Cached for each hosted rank."""
        return None

    def propose_layouts(self, cache_values: Any, layouts: tuple[Layout, ...]) -> Iterable[Sequence[Layout]]:
        """Input layouts worth trying when `layouts` are refused, each with one layout for every tensor operand.

        The dispatcher takes the cheapest that `infer_layout` accepts, and searches by itself if there is none.
        """
        return ()

    def phases(self, func: Kernel, *args: Any, **kwargs: Any) -> Any:
        """The op in terms of other distributed ops, for layouts on which `infer_layout` raises `NeedsPhases`."""
        raise NotImplementedError(f"{type(self).__name__} raised NeedsPhases, so it must define phases.")

    def _offers(self, call: Call, strides: Strides) -> Iterable[Offer]:
        """Ways to serve a call that `infer_layout` refuses, besides moving its operands. The cheapest wins."""
        return ()

    def _pass_on_order(self, operands: Sequence[Any], result: Any) -> None:
        """Called when an operand is not contiguous on one device, for ops whose results follow its memory order."""

    def _layer_for(self, cache_values: Any) -> Layer | None:
        """The roles of the arguments, if the call is a plain product with what may be a weight."""
        return None

    def _fit_for(self, cache_values: Any) -> Fit | None:
        """How to find the shapes that the output layouts lack. By default, the ranks share their sizes."""
        return None

    def _check_partial_inputs(self, layouts: Iterable[Layout | None]) -> None:
        """Refuse pending reductions, unless the class sets `_allow_partial_inputs`."""
        for position, layout in enumerate(() if self._allow_partial_inputs else layouts):
            if layout is not None and layout.pending:
                axis, reduction = layout.pending[0]
                raise LayoutError(
                    f"{self.op_name} needs input {position} settled, but it is a pending {reduction} over {axis}."
                )

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        first = args[0] if args and isinstance(args[0], DTensor) else self._leading_tensor(args, kwargs)
        xp = first.spec.xp if isinstance(first, DTensor) else framework_of(first)
        func = self._functions.get(xp) or self._functions.setdefault(xp, self._function_in(xp))
        return dispatch(self, func, args, kwargs, self.writes)

    def _leading_tensor(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        tensors = tree.leaves((args, kwargs), is_dtensor) or tree.leaves((args, kwargs), is_tensor)
        if not tensors:
            raise TypeError(f"{self.op_name} got no tensor among its arguments. Pass at least one.")
        return tensors[0]

    def _function_in(self, xp: Framework) -> Callable[..., Any]:
        def missing(*_: Any, **__: Any) -> Any:
            raise NotImplementedError(
                f"{xp.name} has no function named {self.op_name!r} to run on the shards. Pass one as func= when "
                "making the op, or return a kernel from get_expand_impl."
            )

        if self._func is not None:
            return self._func
        is_library = self._primitive is not None or registry.library_ops.get(self.op_name) is self
        own = getattr(xp.local, self._primitive or self.op_name, None)
        return (own if is_library else xp.function_named(self.op_name)) or own or missing

    def __repr__(self) -> str:
        return f"{type(self).__name__}({self.op_name!r})"
