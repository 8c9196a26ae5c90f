"""What `--outputs` names: an output or an inner value, whole or as a part like `y[:, -1:]`."""

from __future__ import annotations

import difflib
import re
from collections.abc import Container, Iterable, Mapping
from typing import NamedTuple

import onnx_ir as ir

from onnx_preflight.errors import InputError
from onnx_preflight.graph import all_nodes

_PARTS_KEY = "onnx_preflight.parts."  # in the model's metadata, before an output's name
_INDEXED = re.compile(r"(.+?)\s*\[([^\[\]]*)\]", re.DOTALL)
_OUTER_COMMA = re.compile(r",(?![^\[\]]*\])")
_MAX_INDEX = 10**9 - 2  # from there on, tools read a bound as "to the end"


class AxisPart(NamedTuple):
    """`start:stop:step` on one axis, as in Python. The step is positive."""

    start: int = 0
    stop: int | None = None
    step: int = 1

    def __str__(self) -> str:
        step = "" if self.step == 1 else f":{self.step}"
        return f"{self.start or ''}:{'' if self.stop is None else self.stop}{step}"

    def of(self, length: int) -> range:
        return range(length)[self.start : self.stop : self.step]


class OutputChoice(NamedTuple):
    """One entry of `--outputs`.

    Attributes:
        parts: What is kept of each axis that the index names. Those after `...` are negative.
        dropped: The axes that have a single index, and so go.
    """

    name: str
    parts: Mapping[int, AxisPart]
    dropped: tuple[int, ...] = ()

    @property
    def index_text(self) -> str:
        """The same text for every way to write the index, and none for a whole value."""
        return "".join(
            f"[{axis}: {part.start if axis in self.dropped else part}]"
            for axis, part in self.parts.items()
            if part != AxisPart()
        )


def split_outputs(text: str) -> list[str]:
    """Split at the commas outside brackets."""
    return [spec.strip() for spec in _OUTER_COMMA.split(text) if spec.strip()]


def choose_output(spec: str, names: Container[str]) -> OutputChoice:
    """Read one entry. A name that the model has is taken as it is, brackets and all."""
    match = _INDEXED.fullmatch(spec)
    if spec in names or match is None or match[1] not in names:
        return OutputChoice(spec, {})
    items = [item.strip() for item in match[2].split(",")]
    skip = items.index("...") if "..." in items else len(items)
    axes = {at if at < skip else at - len(items): x for at, x in enumerate(items) if at != skip}
    try:
        parts = {axis: _axis_part(item) for axis, item in axes.items()}
    except ValueError:
        raise InputError(
            f"cannot read --outputs {spec}: write numbers, slices with a positive step and one "
            f'"..." as NumPy does, such as "{match[1]}[:, -1:]"'
        ) from None
    return OutputChoice(match[1], parts, tuple(a for a, item in axes.items() if ":" not in item))


def _axis_part(text: str) -> AxisPart:
    if ":" not in text:
        part = AxisPart(int(text), int(text) + 1 or None)
    else:
        fields = [int(field) if field.strip() else None for field in text.split(":")]
        start, stop, step = fields if len(fields) > 2 else [*fields, None]
        part = AxisPart(start or 0, stop, 1 if step is None else step)
    if part.step < 1 or any(abs(number or 0) > _MAX_INDEX for number in part):
        raise ValueError(text)
    return part


def output_candidates(model: ir.Model) -> dict[str, ir.Value]:
    """The outputs, and the results of the main graph's nodes."""
    results = (value for node in model.graph for value in node.outputs)
    return {value.name: value for value in (*results, *model.graph.outputs) if value.name}


def find_outputs(model: ir.Model, specs: Iterable[str]) -> dict[ir.Value, OutputChoice]:
    candidates, found = output_candidates(model), {}
    for spec in specs:
        choice = choose_output(spec, candidates)
        if choice.name not in candidates:
            raise InputError(_no_such_output(model, spec, candidates))
        if candidates[choice.name] in found:
            raise InputError(f"--outputs names {choice.name} twice; keep one")
        found[candidates[choice.name]] = choice
    return found


def _no_such_output(model: ir.Model, spec: str, candidates: Mapping[str, ir.Value]) -> str:
    name = match[1] if (match := _INDEXED.fullmatch(spec)) else spec
    for node in all_nodes(model):
        results = [value.name for value in node.outputs if value.name]
        if node.graph is not model.graph and name in results:
            return f"{name} is inside a subgraph or a function; name a value of the main graph"
        if node.graph is model.graph and node.name == name and results:
            return f"{name} is a node; name its result, {' or '.join(results)}"
    outputs = ", ".join(str(value.name) for value in model.graph.outputs)
    similar = difflib.get_close_matches(name, candidates, 1)
    example = f" such as {similar[0]}" if similar else ""
    return f"the model has no output {name}; choose from {outputs}, or an inner value{example}"


def parts_taken(model: ir.Model, name: str) -> str:
    """The indices by which `--outputs` has made this output a part of an earlier one."""
    return model.metadata_props.get(_PARTS_KEY + name, "")


def record_part(model: ir.Model, choice: OutputChoice) -> None:
    """So that `verify` takes the part of the original, and not again of this model."""
    model.metadata_props[_PARTS_KEY + choice.name] = (
        parts_taken(model, choice.name) + choice.index_text
    )
