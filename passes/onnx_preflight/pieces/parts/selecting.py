"""Give a model the outputs that `--outputs` names. A part is a Slice at the very end."""

from __future__ import annotations

from collections.abc import Iterable, Mapping

import onnx_ir as ir

from onnx_preflight.analysis import Analysis, analyze
from onnx_preflight.conditions import AxisPart, OutputChoice, find_outputs, record_part
from onnx_preflight.errors import InputError
from onnx_preflight.graph import name_maker, opset_version
from onnx_preflight.pieces.node_list import NodeList

PART_KEY = "onnx_preflight.part"  # on the Slice and the Squeeze that take a part
_TO_THE_END = 2**63 - 1
_FIRST_WITH_STEPS = 10  # an opset


def select_outputs(model: ir.Model, specs: Iterable[str]) -> dict[ir.Node, dict[int, AxisPart]]:
    """Set the graph's outputs, and remove nothing. Returns each new Slice with what it keeps."""
    graph, chosen = model.graph, find_outputs(model, specs)
    if all(value.is_graph_output() and not choice.parts for value, choice in chosen.items()):
        graph.outputs[:] = list(chosen)
        return {}
    facts, outputs, slices = analyze(model), [], {}
    for value in chosen:
        if not value.is_graph_output():
            _declare(value, facts)
    opset = opset_version(graph) or 0
    parts = {value: _checked_parts(value, choice, facts, opset) for value, choice in chosen.items()}
    for value, choice in chosen.items():
        if not parts[value]:
            outputs.append(value)
            continue
        nodes = NodeList(opset, name_maker(model))
        result = nodes.op("Slice", value, **slice_attributes(parts[value]))
        slices[nodes.nodes[-1]] = parts[value]
        nodes.nodes[-1].metadata_props[PART_KEY] = choice.name
        if choice.dropped:
            result = nodes.op("Squeeze", result, axes=_from_front(choice.dropped, value, facts))
            nodes.nodes[-1].metadata_props[PART_KEY] = choice.name
        result.type, result.doc_string = value.type, value.doc_string
        result.shape = _part_shape(value, choice, facts)
        result.metadata_props.update(value.metadata_props)
        value.name, result.name = name_maker(model)(f"{choice.name}_whole"), choice.name
        graph.extend(nodes.nodes)
        record_part(model, choice)
        outputs.append(result)
    graph.outputs[:] = outputs
    return slices


def slice_attributes(parts: Mapping[int, AxisPart]) -> dict[str, list[int]]:
    """The operands of a Slice that keeps these parts, as `for_opset` takes them."""
    steps = [part.step for part in parts.values()]
    return {
        "starts": [part.start for part in parts.values()],
        "ends": [_TO_THE_END if part.stop is None else part.stop for part in parts.values()],
        "axes": list(parts),
    } | ({"steps": steps} if max(steps) > 1 else {})


def _declare(value: ir.Value, facts: Analysis) -> None:
    """An output must state its type. A stored shape may be stale, so only the proven one counts."""
    fact = facts[value]
    if fact.container is None and fact.dtype is not None:
        value.type = ir.TensorType(fact.dtype)
    if value.type is None:
        raise InputError(
            f"cannot tell the type of {value.name}; state it in the model's value_info"
        )
    if fact.container is None and fact.dims is not None:
        value.shape = ir.Shape([dim if isinstance(dim, int) else None for dim in fact.dims])
    elif value.shape is not None:
        value.shape = ir.Shape([None] * len(value.shape))


def _rank(value: ir.Value, facts: Analysis) -> int | None:
    dims = facts[value].dims
    if dims is None:
        return len(value.shape) if value.shape else None
    return len(dims)


def _from_front(axes: Iterable[int], value: ir.Value, facts: Analysis) -> list[int]:
    """Where the rank is unknown, an axis stays counted from the end."""
    rank = _rank(value, facts)
    return [axis % rank if rank else axis for axis in axes]


def _checked_parts(
    value: ir.Value, choice: OutputChoice, facts: Analysis, opset: int
) -> dict[int, AxisPart]:
    refusal, rank = f"cannot keep a part of {value.name}", _rank(value, facts)
    if not choice.parts:
        return {}
    if not isinstance(value.type, ir.TensorType) or value.producer() is None:
        raise InputError(f"{refusal}: it is no tensor that a node computes; keep it whole")
    if rank is not None and len(choice.parts) > rank:
        raise InputError(f"{refusal}: its rank is {rank}; give at most that many indices")
    parts = dict(zip(_from_front(choice.parts, value, facts), choice.parts.values()))
    for axis, part in parts.items():
        length = (facts[value].dims or {axis: None})[axis]
        if isinstance(length, int) and length and not part.of(length):
            raise InputError(f"{refusal}: axis {axis} has {length} elements, and none in {part}")
        if part.step > 1 and opset < _FIRST_WITH_STEPS:
            raise InputError(f"{refusal}: a step needs opset {_FIRST_WITH_STEPS}; leave it out")
    return {axis: part for axis, part in parts.items() if part != AxisPart()}


def _part_shape(value: ir.Value, choice: OutputChoice, facts: Analysis) -> ir.Shape | None:
    if value.shape is None or len(value.shape) != _rank(value, facts):
        return None
    dims: list[int | ir.SymbolicDim | None] = list(value.shape)
    for axis, part in choice.parts.items():
        if part != AxisPart():
            length = (facts[value].dims or {axis: None})[axis]
            dims[axis] = len(part.of(length)) if isinstance(length, int) else None
    dropped = _from_front(choice.dropped, value, facts)
    return ir.Shape([dim for axis, dim in enumerate(dims) if axis not in dropped])
