"""Checks an op against one device, over many layouts."""

import contextlib
import heapq
import random
import warnings
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from hyper_parallel.base import Array, FallbackWarning, LayoutError, dtype_named, framework_of, is_array, tree
from hyper_parallel.dispatch import is_tensor
from hyper_parallel.launch.world import current_transport
from hyper_parallel.layout import Layout, converted
from hyper_parallel.tensor import DTensor, Operand, Why, moved, wrap
from hyper_parallel.tensor.shapes import SHARING_SIZES, check_shards
from hyper_parallel.tensor.trace import trace
from hyper_parallel.tools.layout_cases import Case, cases_for, laid_out, source_of

_TOLERANCES = {"bfloat16": 5e-2, "float16": 1e-2, "float32": 1e-4, "complex64": 1e-4}
_FIRST, _CACHED, _PLANTED = "On the first call", "On the cached call", "With an inf and a NaN planted in the inputs"


class VerificationError(AssertionError):
    """An op differs from one device. The message ends with code that repeats the smallest failing case."""


@dataclass
class Report:
    """What a successful `verify` saw."""

    cases: int = 0
    missed: list[Case] = field(default_factory=list)  # moved data, though the plain function on the shards is right
    fallbacks: set[str] = field(default_factory=set)
    gradients_skipped: str | None = None  # the error with which one device refused to differentiate the call

    def __str__(self) -> str:
        lines = [f"{self.cases} cases match one device."]
        if self.gradients_skipped:
            lines.append(f"Gradients were not compared, since one device raises {self.gradients_skipped}")
        lines += [f"No rule for {name}: it ran whole." for name in sorted(self.fallbacks)]
        lines += [f"Needs no communication, but is refused: {_shown(case)}" for case in self.missed]
        return "\n".join(lines)


def verify(
    op: Callable[..., Any],
    *args: Any,
    kwargs: dict[str, Any] | None = None,
    layouts: Sequence[Layout | None] | int | None = None,
    limit: int | None = None,
    gradients: bool = True,
    non_finite: bool = True,
    tolerance: float | None = None,
    seed: int = 0,
) -> Report:
    """Compare ``op(*args, **kwargs)`` on one device with the same call in many layouts. Raises `VerificationError`.

    It compares results, arguments after the call, gradients, and the type of any exception. Each case is called
    twice, on fresh inputs, since the second call runs what the first one cached.

    Args:
        op: a `DistributedOp` or any function of tensors.
        args: plain sample arguments, of any one framework.
        layouts: try only this case: a layout for each tensor (None leaves it plain), or a case's number.
        limit: try a sample of this many cases, drawn by `seed`.
        non_finite: also try the samples with an inf and a NaN planted in them.
        tolerance: relative and absolute. By default it suits the element type, and 0 demands equal values.
    """
    if current_transport().rank is not None:
        raise LayoutError("hp.verify simulates its own meshes. Run it in one process, without a launcher.")
    subject = _Subject(op, (args, kwargs or {}), tolerance)
    numbered = _chosen_cases(subject.tensors, layouts, limit, seed)
    report = Report()
    with warnings.catch_warnings(), np.errstate(all="ignore"):
        warnings.simplefilter("ignore", FallbackWarning)
        checks = [_ValueCheck(subject, subject.tensors, (_FIRST, _CACHED), report).run]
        checks += [_GradientCheck(subject, report).run] if gradients else []
        spoiled = _ValueCheck(subject, list(map(_spoiled, subject.tensors)), [_PLANTED], None) if non_finite else None
        for number, case in numbered:
            # A zero term times an infinite factor is NaN, which is a documented limit of pending sums.
            extra = [spoiled.run] if spoiled and not any(layout and layout.pending for layout in case) else []
            for check in checks + extra:
                try:
                    check(case)
                except _Difference as found:
                    raise VerificationError(_message(subject, number, case, seed, found)) from found.__cause__
            report.cases += 1
    return report


def _chosen_cases(
    tensors: list[Array], layouts: Sequence[Layout | None] | int | None, limit: int | None, seed: int
) -> list[tuple[int, Case]]:
    if layouts is not None and not isinstance(layouts, int):
        if len(layouts) != len(tensors) or not any(layouts):
            raise LayoutError(f"verify needs {len(tensors)} layouts, one for each tensor, but got {layouts!r}.")
        return [(0, tuple(map(converted, layouts)))]
    by_mesh = cases_for(tensors, seed)
    numbered = list(enumerate(case for cases in by_mesh for case in cases))
    if layouts is not None:
        return [numbered[layouts]]
    if limit is None or limit >= len(numbered):
        return numbered
    # Every mesh gets an equal share, or the largest would take nearly all.
    rng = random.Random(seed)
    draws = [rng.expovariate(1) * len(cases) for cases in by_mesh for _ in cases]
    return [numbered[i] for i in sorted(heapq.nsmallest(limit, range(len(draws)), key=draws.__getitem__))]


class _Difference(Exception):
    """Says which call of a case differed, and how."""


@contextlib.contextmanager
def _during(call: str) -> Iterator[None]:
    try:
        yield
    except Exception as error:
        problem = str(error) if isinstance(error, AssertionError) else f"It raises {error!r}."
        raise _Difference(f"{call}:\n{problem}") from error


class _Subject:
    """The call under test."""

    def __init__(self, op: Callable[..., Any], arguments: Any, tolerance: float | None) -> None:
        self.op, self.arguments, self.tolerance = op, arguments, tolerance
        self.name = getattr(op, "op_name", None) or getattr(op, "__name__", "op")
        self.tensors = tree.leaves(arguments, is_tensor)
        if not self.tensors or any(isinstance(x, DTensor) for x in self.tensors):
            raise TypeError(f"verify needs plain tensors among the sample arguments of {self.name}.")
        self.xp = framework_of(self.tensors[0])

    def inputs(self, values: Sequence[Array], case: Case | None = None) -> list[Any]:
        layouts = case or [None] * len(values)
        return [self.xp.clone(x) if layout is None else laid_out(x, layout) for x, layout in zip(values, layouts)]

    def call(self, inputs: Sequence[Any]) -> list[Any]:
        """The call's tensors and numbers, followed by the inputs as it left them."""
        args, kwargs = tree.replace_leaves(self.arguments, inputs, is_tensor)
        return [*tree.leaves(self.op(*args, **kwargs), _is_value), *inputs]

    def compare(self, what: str, actual: Any, expected: Any) -> None:
        if _type_of(actual) != _type_of(expected) or np.shape(actual) != np.shape(expected):
            ours, theirs = (f"{_type_of(x)} of shape {tuple(np.shape(x))}" for x in (actual, expected))
            raise AssertionError(f"{what} is {ours}, but on one device {theirs}.")
        wanted = _numbers(expected)
        tolerance = _TOLERANCES.get(_type_of(expected), 1e-9) if self.tolerance is None else self.tolerance
        for found in map(_numbers, _replicas(actual) if isinstance(actual, DTensor) else [actual]):
            if not _close(found, wanted, tolerance):
                raise AssertionError(f"{what} is\n{found}\nbut on one device\n{wanted}")


class _ValueCheck:
    """Compares the results and the inputs after each of `calls`. Without a report, it tries planted values."""

    def __init__(self, subject: _Subject, values: list[Array], calls: Sequence[str], report: Report | None) -> None:
        self._subject, self._values, self._calls, self._report = subject, values, calls, report
        self._error: Exception | None = None
        try:
            self._expected = subject.call(subject.inputs(values))
        except Exception as error:
            self._error = error

    def run(self, case: Case) -> None:
        originals = self._subject.inputs(self._values, case)
        if self._error is not None:
            for call in self._calls:
                with _during(call), contextlib.suppress(type(self._error)):
                    self._subject.call(list(map(_copied, originals)))
                    if self._report is not None:
                        raise VerificationError(f"It runs, but one device raises {self._error!r}.")
            return
        results = len(self._expected) - len(originals)
        # Gathering costs most. Shards that are known to be right, as an unwritten input's are, need none.
        right: list[Any] = [None] * results
        right += [
            x if _identical(*pair) else None for x, *pair in zip(originals, self._values, self._expected[results:])
        ]
        for call in self._calls:
            with _during(call):
                with trace() as traced:
                    actual = self._subject.call(list(map(_copied, originals)))
                if len(actual) != len(self._expected):
                    raise AssertionError(f"It has {len(actual) - len(originals)} results, but on one device {results}.")
                for i, (found, wanted) in enumerate(zip(actual, self._expected)):
                    if not _identical(found, right[i]):
                        what = f"Result {i}" if i < results else f"After the call, input {i - results}"
                        self._subject.compare(what, found, wanted)
            if call == _FIRST:
                right = [_copied(x) if is_tensor(x) else None for x in actual]  # the next call may reuse its memory
        if self._report is not None:
            self._report.fallbacks.update(traced.fallbacks)
            moves = any(record.bytes and record.reason != SHARING_SIZES for record in traced.collectives)
            if moves and self._works_locally(case, originals, self._expected[:results]):
                self._report.missed.append(case)

    def _works_locally(self, case: Case, inputs: list[Operand], expected: list[Any]) -> bool:
        """Whether the plain function on the shards of a 1-D mesh gives replicas, shards or terms of the results."""
        shaped = [layout.with_shape(x.shape) for layout, x in zip(case, self._values) if layout is not None]
        mesh = shaped[0].mesh
        if mesh.ndim > 1 or not expected:
            return False
        if not self._subject.xp.accepts_empty or not all(layout.local_sizes().all() for layout in shaped):
            return False  # on shards that no rule would give them, kernels may abort the process instead of raising
        kinds = [self._subject.xp.dtype(x).kind for x in self._values]
        if any(
            kind == "i" and layout and layout.sharded_axes + layout.pending_axes for kind, layout in zip(kinds, case)
        ):
            return False  # these may be offsets, which kernels follow beyond the end of a shard
        try:
            by_rank = [
                self._subject.call([x.shards[i] if isinstance(x, DTensor) else x for x in inputs])
                for i in range(mesh.size())
            ]
        except Exception:
            return False
        return all(_assembles(list(map(_numbers, parts)), _numbers(x)) for x, parts in zip(expected, zip(*by_rank)))


class _GradientCheck:
    def __init__(self, subject: _Subject, report: Report) -> None:
        self._subject = subject
        self._floats = [i for i, x in enumerate(subject.tensors) if subject.xp.dtype(x).kind == "f"]
        try:
            self._expected = self._gradients(None) if self._floats else None
        except Exception as error:
            self._expected = None
            report.gradients_skipped = f"{type(error).__name__}: {str(error).strip()}".splitlines()[0]

    def run(self, case: Case) -> None:
        if self._expected is None:
            return
        with _during("With gradients"):
            with self._watching_graphs():
                actual = self._gradients(case)
            for position, found, wanted in zip(self._floats, actual or (), self._expected):
                self._subject.compare(f"The gradient of input {position}", found, wanted)

    def _gradients(self, case: Case | None) -> list[Array] | None:
        subject, xp = self._subject, self._subject.xp

        def loss(floats: list[Array]) -> Array:
            values = [dict(zip(self._floats, floats)).get(i, x) for i, x in enumerate(subject.tensors)]
            inputs = [_joined(x) if isinstance(x, DTensor) else x for x in subject.inputs(values, case)]
            outputs = subject.call(inputs)
            rng, total = np.random.default_rng(0), xp.cast(xp.full((), 0, floats[0]), dtype_named("float32"))
            for output in outputs[: -len(inputs)] or inputs:
                if isinstance(output, DTensor):
                    if len({xp.needs_grad(shard) for shard in output.shards}) > 1:
                        raise AssertionError("Only some ranks' results are connected to the inputs for autograd.")
                    output = output.full_tensor()
                if is_array(output) and xp.dtype(output).kind == "f" and all(output.shape):
                    weights = xp.from_numpy(np.asarray(rng.uniform(0.5, 1.5, output.shape), np.float32), output)
                    total = total + xp.cast((output * xp.cast(weights, xp.dtype(output))).sum(), xp.dtype(total))
            return total

        return xp.gradients(loss, [subject.tensors[i] for i in self._floats])

    @contextlib.contextmanager
    def _watching_graphs(self) -> Iterator[None]:
        skipped: list[list[int]] = []
        self._subject.xp.on_unused_output = skipped.append
        try:
            yield
        finally:
            self._subject.xp.on_unused_output = None
        if skipped:
            raise AssertionError(
                f"The ranks at positions {skipped[0]} drop an input from their autograd graph, so on real processes "
                "backward would hang. Keep every result connected to the inputs: select, never return fresh zeros."
            )


def _joined(x: DTensor) -> DTensor:
    """`x` behind one node for all ranks, as if a collective had made it."""
    xp = x.spec.xp
    if not xp.needs_grad(x.shards[0]):
        return x
    return wrap(xp, xp.differentiable(lambda shards: list(map(xp.clone, shards)), list, x.shards), x.layout)


def _copied(x: Operand) -> Operand:
    if isinstance(x, DTensor):
        return wrap(x.spec.xp, list(map(x.spec.xp.clone, x.shards)), x.layout)
    return framework_of(x).clone(x)


def _identical(x: Any, other: Any) -> bool:
    """Whether both are tensors with the same layout, and the same bits on every rank."""
    if isinstance(x, DTensor) or isinstance(other, DTensor):
        alike = isinstance(x, DTensor) and isinstance(other, DTensor) and x.spec == other.spec
        return alike and len(x.shards) == len(other.shards) and all(map(_identical, x.shards, other.shards))
    if not is_array(x) or not is_array(other) or x.dtype != other.dtype or x.shape != other.shape:
        return False
    return _numbers(x).tobytes() == _numbers(other).tobytes()


def _is_value(value: Any) -> bool:
    return is_tensor(value) or isinstance(value, (int, float, complex, np.generic))


def _type_of(value: Any) -> str:
    if isinstance(value, DTensor):
        return value.spec.dtype.name
    return framework_of(value).dtype(value).name if is_array(value) else type(value).__name__


def _replicas(x: DTensor) -> list[Array]:
    """The whole value as each rank would see it."""
    check_shards(x.shards, x.layout, "The result")
    return moved(x, Layout.replicated(x.device_mesh, x.spec.shape), Why("verify", "", asked=True)).shards


def _numbers(value: Any) -> np.ndarray:
    if not is_array(value):
        return np.asarray(value)
    xp = framework_of(value)
    return xp.to_numpy(xp.cast(value, dtype_named("float32")) if xp.dtype(value).name == "bfloat16" else value)


def _close(found: np.ndarray, wanted: np.ndarray, tolerance: float) -> bool:
    if found.shape != wanted.shape or wanted.dtype.kind not in "fc":
        return np.array_equal(found, wanted)
    exact = np.array_equal(found, wanted)
    return exact or np.allclose(found, wanted, rtol=tolerance, atol=tolerance, equal_nan=True)


def _assembles(parts: list[np.ndarray], whole: np.ndarray) -> bool:
    if all(part.shape == whole.shape for part in parts):
        return all(_close(part, whole, 1e-5) for part in parts) or _close(np.sum(parts, 0), whole, 1e-5)
    for dim in range(whole.ndim):
        with contextlib.suppress(ValueError):
            if _close(np.concatenate(parts, dim), whole, 1e-5):
                return True
    return False


def _spoiled(x: Array) -> Array:
    """`x` with an inf first and a NaN last, which masking by multiplication would spread."""
    xp, size = framework_of(x), int(np.prod(x.shape))
    if xp.dtype(x).kind != "f" or size < 4:
        return x
    position = np.arange(size).reshape(x.shape)
    return xp.keep(xp.from_numpy(position < size - 1, x), xp.keep(xp.from_numpy(position > 0, x), x, np.inf), np.nan)


def _shown(case: Case) -> str:
    mesh = next(filter(None, case)).mesh
    return f"{', '.join('plain' if layout is None else str(layout) for layout in case)} on {mesh}"


def _message(subject: _Subject, number: int, case: Case, seed: int, difference: _Difference) -> str:
    sources = [source_of(layout) for layout in case]
    only = f"{number}, seed={seed}" if None in sources else f"[{', '.join(map(str, sources))}]"
    keywords = ", kwargs=kwargs" if subject.arguments[1] else ""
    return (
        f"{subject.name} differs from one device for {_shown(case)}. {difference}\n\n"
        f"To repeat this case with the same op and samples:\n    hp.verify(op, *args{keywords}, layouts={only})"
    )
