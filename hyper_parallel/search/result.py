"""A plan with all that goes with it, which people read, edit and store."""

import dataclasses
import difflib
import functools
import json
import operator
import os
from collections.abc import Callable, Iterable, Sequence
from typing import Any

from hyper_parallel.base import Array, LayoutError
from hyper_parallel.base.display import readable_bytes, readable_mesh
from hyper_parallel.base.imports import import_with_extra
from hyper_parallel.base.json_files import loaded, parsed, pop_format, saved
from hyper_parallel.base.modules import Module, modules_of
from hyper_parallel.base.tree import JsonObject, Tree
from hyper_parallel.layout import Blocked, DeviceMesh, Layout
from hyper_parallel.search.copies import framework_name, stepping, trained_parameters
from hyper_parallel.tensor import Why, share_values
from hyper_parallel.tools.dry_report import DryRun
from hyper_parallel.training.accumulation import deferred_reduction, reduce_gradients
from hyper_parallel.training.fully_shard.apply import fully_shard
from hyper_parallel.training.pipeline.apply import pipeline
from hyper_parallel.training.pipeline.step import pipeline_step
from hyper_parallel.training.plans.resolve import mesh_of
from hyper_parallel.training.plans.shard_module import Model, shard_module

_FORMAT = 1
_WIDEST_ENTRY = 72  # characters, past which a reason is no longer lined up


@dataclasses.dataclass(repr=False)
class FoundPlan:
    """What `hp.find_plan` returns. Change any field, and `apply` follows.

    Args:
        mesh: the size of each axis that it was found for.
        plan: an ordinary plan, as for `hp.shard_module`, of values that JSON can carry.
        fully_shard: the axes over which `hp.fully_shard` splits the parameters further.
        pipeline: the axis along which `hp.pipeline` puts the stages, if any.
        micro_batches: how many calls of the step make one of the optimizer.
        reasons: by pattern, and for "fully_shard" and "pipeline", why it was chosen.
        report: its dry run as it was found, which a file does not keep.
    """

    mesh: dict[str, int]
    plan: dict[str, Any]
    fully_shard: tuple[str, ...] = ()
    pipeline: str | None = None
    micro_batches: int = 1
    reasons: dict[str, str] = dataclasses.field(default_factory=dict, compare=False)
    report: DryRun | None = dataclasses.field(default=None, compare=False)

    def __setattr__(self, name: str, value: Any) -> None:
        """`fully_shard` may also be spelled as it is printed."""
        if name == "fully_shard":
            value = tuple(map(str.strip, value.split("+")) if isinstance(value, str) and value else value or ())
        super().__setattr__(name, value)

    def apply(self, model: Model, mesh: DeviceMesh | Layout, *, initialize: bool = True) -> Model:
        """Shard any copy of the model in place, and return it. `initialize` is that of `hp.shard_module`."""
        mesh = mesh_of(mesh)
        self._check(mesh)
        if self.pipeline is not None:
            axes = self.fully_shard or None
            pipeline(model, mesh, self.pipeline, plan=self.plan, fully_shard=axes, initialize=initialize)
        elif self.fully_shard:
            fully_shard(model, mesh, self.fully_shard, plan=self.plan, initialize=initialize)
        else:
            shard_module(model, mesh, self.plan, initialize=initialize)
        _route_experts(model)
        return model

    def _check(self, mesh: DeviceMesh) -> None:
        if missing := [name for name, size in self.mesh.items() if size > 1 and name not in mesh.mesh_dim_names]:
            raise LayoutError(f"This plan is for a mesh of {self.mesh}, but {mesh} lacks {missing}. Name its axes so.")
        own = repr((self.plan, list(self.fully_shard), self.pipeline))
        if len(set(share_values(mesh.rank_list, own, Why("find_plan", "ranks compare their plans")))) > 1:
            raise LayoutError(
                "The ranks are about to apply different plans. Give find_plan the same arguments on all, with a step "
                "that makes the whole batch, or have all load one file."
            )

    def accumulate(self, model: Module, loss_fn: Callable[[Tree], Array], micro_batches: Sequence[Tree]) -> Any:
        """Run ``loss_fn(micro_batch)`` and its backward pass for each, on the pipeline's schedule if there is one.

        The result is the sum of the losses. In MindSpore it comes with the gradients of ``model.trainable_params()``.
        """
        framework, parameters = framework_name(model), trained_parameters(model)
        if not isinstance(micro_batches, (list, tuple)) or not micro_batches:
            raise TypeError(f"accumulate needs a list of one or more micro-batches, but got {micro_batches!r}.")
        if self.pipeline is not None:
            return pipeline_step(loss_fn, list(micro_batches), params=parameters if framework == "mindspore" else None)
        losses, total = [], None
        for number, batch in enumerate(micro_batches, 1):
            with deferred_reduction(number < len(micro_batches)):
                loss, terms = stepping(framework).differentiate(functools.partial(loss_fn, batch), parameters)
            losses.append(loss)
            total = terms if total is None else tuple(map(operator.add, total, terms))
            del terms
        loss = functools.reduce(operator.add, losses)
        return loss if total is None else (loss, reduce_gradients(total))

    # For people

    def __repr__(self) -> str:
        settings = {"fully_shard": "+".join(self.fully_shard), "pipeline": self.pipeline}
        entries = {pattern: f"    {_spelled(pattern)}: {_spelled(entry)}," for pattern, entry in self.plan.items()}
        lines = [("", "plan = {"), *entries.items(), ("", "}")] if entries else [("", "plan = {}")]
        lines += [(name, f"{name} = {_spelled(value)}") for name, value in settings.items() if value]
        width = min(max(len(line) for _, line in lines), _WIDEST_ENTRY)
        commented = (f"{line:{width}}  # {self.reasons[key]}" if key in self.reasons else line for key, line in lines)
        return "\n".join([f"# {self.summary()}", *commented])

    def summary(self) -> str:
        """One line: the mesh, the time and the memory."""
        text = readable_mesh(self.mesh)
        text += f", {self.micro_batches} micro-batches" * (self.micro_batches > 1)
        if self.report is not None:
            peak = readable_bytes(self.report.memory.peak or 0)
            text += f": {self.report.step_seconds:.3g} s a step, at most {peak} on a rank"
        return text + ". Everything is replicated" * (not (self.plan or self.fully_shard or self.pipeline))

    # Files

    def to_dict(self) -> JsonObject:
        plan = {pattern: _stored(pattern, value) for pattern, value in self.plan.items()}
        return {"format": _FORMAT, **{name: getattr(self, name) for name in _FIELDS}, "plan": plan}

    def to_json(self, path: str | os.PathLike[str] | None = None) -> str:
        """The plan as JSON with a line for each pattern, which is also written to `path` if there is one."""

        def lines(items: Iterable[tuple[str, str]], indent: str) -> str:
            return "{" + ",".join(f"\n{indent}  {json.dumps(key)}: {text}" for key, text in items) + f"\n{indent}}}"

        def field(name: str, value: Any) -> tuple[str, str]:
            is_long = name in ("plan", "reasons") and value
            return name, lines(((k, json.dumps(v)) for k, v in value.items()), "  ") if is_long else json.dumps(value)

        text = lines((field(*item) for item in self.to_dict().items()), "") + "\n"
        return saved(text, path)

    @classmethod
    def from_json(cls, text: str | bytes) -> "FoundPlan":
        """The reverse of `to_json`."""
        fields = parsed(text)
        if not isinstance(fields, dict) or not {"mesh", "plan"} <= set(fields):
            raise ValueError('A stored plan is one JSON object with a "mesh" and a "plan", as to_json writes it.')
        pop_format(fields, _FORMAT)
        for name, value in fields.items():
            if name not in _FIELDS:
                near = difflib.get_close_matches(name.lower(), _FIELDS, 1, cutoff=0)
                raise ValueError(f"A stored plan has no field {name!r}. The nearest is {near[0]!r}.")
            if not _FIELDS[name][0](value):
                raise ValueError(f"{name} must be {_FIELDS[name][1]}, but is {json.dumps(value)}.")
        return cls(**fields | {"plan": _with_tuples(fields["plan"])})

    @classmethod
    def load(cls, path: str | os.PathLike[str]) -> "FoundPlan":
        """The plan in a file that `to_json` or `hyper-parallel plan` wrote."""
        return loaded(path, cls.from_json, "holds no plan", "to_json and `hyper-parallel plan --output` write one")


def _is_count(value: object) -> bool:
    return type(value) is int and value > 0


_FIELDS: dict[str, tuple[Callable[[Any], bool], str]] = {
    "mesh": (lambda x: isinstance(x, dict) and all(map(_is_count, x.values())), 'sizes by axis, as in {"dp": 8}'),
    "plan": (lambda x: isinstance(x, dict), "an object with an entry for each pattern"),
    "fully_shard": (
        lambda x: x is None or (isinstance(x, (str, list)) and all(isinstance(name, str) for name in x)),
        'a list of axes, as in ["dp"]',
    ),
    "pipeline": (lambda x: x is None or isinstance(x, str), "the name of an axis, or null"),
    "micro_batches": (_is_count, "a positive whole number"),
    "reasons": (lambda x: isinstance(x, dict), "an object with a text for each pattern"),
}


def _stored(pattern: str, value: Any, is_entry: bool = False) -> Any:
    """A plan's value in the spellings that suit JSON. A tuple of axes would be read back as a layout of its own."""
    if isinstance(value, Blocked) and value == Blocked(value.axes, value.groups, value.unit, value.sizes):
        options = {"groups": value.groups, "unit": value.unit, "sizes": value.sizes}
        return {"axes": "+".join(value.axes)} | {name: x for name, x in options.items() if x not in (1, None)}
    if isinstance(value, (tuple, list)) and is_entry and all(isinstance(axis, str) for axis in value):
        return "+".join(value) or None
    if isinstance(value, (tuple, list)):
        return type(value)(_stored(pattern, item, isinstance(value, tuple)) for item in value)
    if isinstance(value, dict):
        return {key: _stored(pattern, item) for key, item in value.items()}
    if value is None or isinstance(value, (str, int)):
        return value
    raise TypeError(
        f"The plan's entry {pattern!r} holds a {type(value).__name__}, which a file cannot. Give each tensor a tuple "
        'of axes, as in {"*.weight": ("tp", None)}.'
    )


def _with_tuples(value: Any) -> Any:
    """A layout is a tuple again. A list of layouts stays a list."""
    if isinstance(value, dict):
        return {key: _with_tuples(item) for key, item in value.items()}
    if isinstance(value, list):
        return list(map(_with_tuples, value)) if any(isinstance(item, list) for item in value) else tuple(value)
    return value


def _spelled(value: object) -> str:
    """As Python, with the quotes that JSON has too."""
    text = repr(value)
    return text if '"' in text else text.replace("'", '"')


def _route_experts(model: Module) -> None:
    """The fused experts of `transformers` have a forward pass of their own, which no rule could split."""
    for _, module in modules_of(model).walk(model):
        if type(module).__module__.startswith("transformers") and hasattr(module, "is_transposed"):
            experts = import_with_extra("hyper_parallel.hf.experts", "hf")
            if experts.is_experts(module):
                experts.route(module)
