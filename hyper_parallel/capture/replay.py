"""Turns a tape into one straight Python function, which frees each value after its last use."""

import itertools
import keyword
import linecache
import weakref
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from hyper_parallel.capture.inputs import Inputs
from hyper_parallel.capture.modes import ModeStack
from hyper_parallel.capture.tape import Check, Input, Node, Tape
from hyper_parallel.capture.templates import Build, Template, Value, values_in
from hyper_parallel.tensor.trace import active_traces, forward_site

_serials = itertools.count()


class Miss(NamedTuple):
    """A replay has stopped at a check, and all that came before it has taken effect."""

    check: Check
    values: dict[Value, Any]  # that the check reads


class Replay:
    """`run` takes a call's `Inputs`, and returns the step's result or a `Miss`."""

    def __init__(self, tape: Tape) -> None:
        writer = _Writer(tape)
        self.source = writer.source()
        name = f"<replay {next(_serials)}>"
        linecache.cache[name] = len(self.source), None, self.source.splitlines(True), name  # for tracebacks
        weakref.finalize(self, linecache.cache.pop, name, None)
        exec(compile(self.source, name, "exec"), writer.scope)
        self.run: Callable[[Inputs], Any] = writer.scope.pop("replay")


class _Writer:
    def __init__(self, tape: Tape) -> None:
        self._tape, self._modes = tape, tape.modes
        self.scope: dict[str, Any] = {"__name__": __name__}
        self._names: dict[Value, str] = {}
        self._constants: dict[int, str] = {}
        self._built: dict[Build, str] = {}
        self._site: tuple[str, str] | None = None

    def source(self) -> str:
        tape, lines = self._tape, list[str]()
        last_use = {value: place for place, node in enumerate(tape.nodes) for value in (*node.sets(), *node.reads())}
        last_use.update(dict.fromkeys(values_in(tape.result), -1))
        for place, node in enumerate(tape.nodes):
            lines += self._lines(node)
            dead = [
                self._name(value) for value in dict.fromkeys((*node.reads(), *node.sets())) if last_use[value] == place
            ]
            dead += self._built.values()
            self._built.clear()
            lines += [f"del {', '.join(dead)}"] if dead else []
        lines.append(f"return {self._spelled(tape.result)}")
        start, end = ["lists = inputs.lists"], list[str]()
        if any(node.modes not in (None, tape.modes) for node in tape.nodes):
            start.append(f"modes = {self._constant(ModeStack)}({self._constant(tape.frontend.modes)})")
            end.append("modes.leave()")
        if any(node.site for node in tape.nodes):
            site = self._constant(forward_site)
            start.append(f"traced = {self._constant(active_traces)} and {site}.set({site}.get())")
            end.append(f"if traced: {site}.reset(traced)")
        if end:
            lines = ["try:", *_indented(lines), "finally:", *_indented(end)]
        return "\n".join(["def replay(inputs):", *_indented(start + lines), ""])

    def _lines(self, node: Node) -> list[str]:
        if isinstance(node, Check):
            return self._check(node)
        if isinstance(node, Input):
            return [f"{self._pattern(node.results)} = lists[{node.args[0]}][{node.args[1]}]"]
        lines = []
        if node.modes is not None and node.modes != self._modes:
            lines.append(f"modes.switch({self._constant(self._modes)}, {self._constant(node.modes)})")
            self._modes = node.modes
        if node.site is not None and node.site != self._site:
            lines.append(f"if traced: {self._constant(forward_site)}.set({self._constant(node.site)})")
            self._site = node.site
        arguments = [*map(self._spelled, node.args)]
        if all(name.isidentifier() and not keyword.iskeyword(name) for name in node.kwargs):
            arguments += [f"{name}={self._spelled(item)}" for name, item in node.kwargs.items()]
        else:
            arguments.append(f"**{self._spelled(node.kwargs)}")
        call = f"{self._constant(node.function)}({', '.join(arguments)})"
        return [*lines, f"{self._pattern(node.results)} = {call}" if any(node.sets()) else call]

    def _check(self, check: Check) -> list[str]:
        raw = self._name(check.args[0])
        names = {self._name(value): value for value in check.reads()}
        miss = f"return {self._constant(_miss)}({self._constant(check)}, {self._constant(names)}, locals())"
        if check.expected == ((type(None), None),):
            return [f"if {raw} is not None: {miss}"]
        if len(check.expected) == 2 and len(check.results) == 1 and not check.same and check.expected[0][0] == "a leaf":
            (_, kind), description = check.expected
            describe = self._constant(self._tape.frontend.describe)
            differs = f"type({raw}) is not {self._constant(kind)} or {describe}({raw}) != {self._constant(description)}"
            return [f"if {differs}: {miss}", f"{self._name(check.results[0])} = {raw}"]
        tests = [f"outline != {self._constant(check.expected)}"]
        tests += [f"leaves[{place}] is not {self._name(value)}" for place, value in check.same]
        return [
            f"outline, leaves = inputs.outline({raw})",
            f"if {' or '.join(tests)}: {miss}",
            f"{self._pattern(check.results)} = leaves",
            "del leaves",
        ]

    def _name(self, value: Value) -> str:
        return self._names.setdefault(value, f"v{len(self._names)}")

    def _pattern(self, results: Template) -> str:
        if isinstance(results, list):
            return f"[{', '.join(map(self._pattern, results))}]"
        return "_" if results is None else self._name(results)

    def _constant(self, value: object) -> str:
        if id(value) not in self._constants:
            label = getattr(value, "__name__", "") if callable(value) else ""
            name = f"{label if isinstance(label, str) and label.isidentifier() else 'c'}_{len(self._constants)}"
            self._constants[id(value)], self.scope[name] = name, value
        return self._constants[id(value)]

    def _spelled(self, template: Template) -> str:
        kind = type(template)
        if kind is Value:
            return self._name(template)
        if kind is Build:
            if template in self._built:
                return self._built[template]
            call = f"{self._constant(template.function)}({', '.join(map(self._spelled, template.args))})"
            return f"({self._built.setdefault(template, f'b{len(self._built)}')} := {call})"
        if kind is dict:
            return (
                "{" + ", ".join(f"{self._spelled(key)}: {self._spelled(item)}" for key, item in template.items()) + "}"
            )
        if kind is list:
            return f"[{', '.join(map(self._spelled, template))}]"
        if kind is tuple:
            return f"({''.join(f'{self._spelled(item)}, ' for item in template)})"
        return repr(template) if kind in (int, bool, str, type(None)) else self._constant(template)


def _indented(lines: Sequence[str]) -> list[str]:
    return [f"    {line}" for line in lines]


def _miss(check: Check, names: dict[str, Value], variables: dict[str, Any]) -> Miss:
    return Miss(check, {value: variables[name] for name, value in names.items()})
