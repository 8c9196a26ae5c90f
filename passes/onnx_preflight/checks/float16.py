"""Constants and positions that reach a float16 tensor, although float16 cannot hold them."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence

import onnx_ir as ir

from onnx_preflight.analysis import (
    INTEGER_RANGES,
    RESHAPES,
    Analysis,
    Int,
    Need,
    Origin,
    Requirement,
    evaluate,
    span_of,
    symbols_of,
    upper,
)
from onnx_preflight.checks.findings import (
    Entry,
    Kind,
    warning,
)
from onnx_preflight.graph import is_op, stored_tensor
from onnx_preflight.sizes import find_sizes, input_ranges

FLOAT16 = ir.DataType.FLOAT16
_OVERFLOWS_FROM = 65520.0  # what rounds to infinity
_UNDERFLOWS_UP_TO = 2.0**-25  # what rounds to 0
_LAST_EXACT = 2048  # every integer up to here is a float16
_MASKS_FROM = 1e4  # a negative number this large is a mask's value
_MAX_READ = 2**16  # elements; a larger constant is not read
_FLOATS = (FLOAT16, ir.DataType.BFLOAT16, ir.DataType.FLOAT, ir.DataType.DOUBLE)
_KEEPS_VALUES = (*RESHAPES, "Cast", "CastLike", "Expand", "Tile", "Transpose")
_SELECTS_VALUES = ("Slice", "Gather", "Trilu")
_NORMS = ("BatchNormalization", "InstanceNormalization", "LayerNormalization", "RMSNormalization")


def float16_hazards(model: ir.Model, facts: Analysis) -> Iterator[Entry]:
    nodes = facts.running_nodes()
    if any(facts[node.outputs[0]].dtype == FLOAT16 for node in nodes):
        extremes = _ExtremeValues(model, facts)
        for node in nodes:
            yield from extremes.visit(node)


class _ExtremeValues:
    """Follows extreme numbers forward from the constants that they start in."""

    def __init__(self, model: ir.Model, facts: Analysis) -> None:
        self._model, self._facts = model, facts
        self._largest: dict[ir.Value | None, float] = {}  # in magnitude, with its sign
        self._epsilons: dict[ir.Value | None, float] = {}  # tiny constants added to a value
        self._positions: dict[ir.Value | None, Int] = {}  # the greatest whole number in a float

    def visit(self, node: ir.Node) -> Iterator[Entry]:
        result = node.outputs[0]
        dtype = self._facts[result].dtype
        if dtype not in _FLOATS:
            return
        for value in node.inputs:
            self._read_constant(value)
        self._propagate(node)
        if dtype != FLOAT16:
            return
        yield from self._overflow(node)
        yield from self._lost_epsilon(node)
        if is_op(node, "Cast", "CastLike") and result in self._positions:
            yield from self._rounded_positions(node, self._positions.pop(result))

    def _read_constant(self, value: ir.Value | None) -> None:
        if value is None or value in self._largest or self._facts[value].dtype not in _FLOATS:
            return
        tensor = stored_tensor(value, self._model)
        numbers: Sequence[float] = self._facts[value].constant or ()
        producer = value.producer()
        if producer is not None and is_op(producer, "ConstantOfShape"):
            fill = producer.attributes.get("value")
            tensor = fill.value if fill and fill.type is ir.AttributeType.TENSOR else None
        elif producer is not None and not is_op(producer, "Constant"):
            return
        if tensor is not None and 0 < tensor.size <= _MAX_READ:
            array = tensor.numpy().astype(float)
            numbers = [array.min(), array.max()]
        if numbers:
            self._largest[value] = float(max(numbers, key=abs))
            if min(numbers) == max(numbers) and 0 <= numbers[0] <= _UNDERFLOWS_UP_TO:
                self._epsilons[value] = float(numbers[0])

    def _propagate(self, node: ir.Node) -> None:
        result, first = node.outputs[0], node.inputs[0] if node.inputs else None
        sources: Sequence[ir.Value | None] = ()
        if is_op(node, *_KEEPS_VALUES, *_SELECTS_VALUES):
            sources = [first]
        elif is_op(node, "Where"):
            sources = node.inputs[1:]
        elif is_op(node, "Concat", "Add", "Mul", "Min"):
            sources = node.inputs
        largest = [self._largest[value] for value in sources if value in self._largest]
        if is_op(node, "Add", "Mul", "Min"):  # only mask values carry through arithmetic
            largest = [x for x in largest if x <= -_MASKS_FROM]
            if is_op(node, "Add") and len(largest) == 2 and math.isfinite(sum(largest)):
                largest = [sum(largest)]
        if largest:
            self._largest[result] = max(largest, key=abs)

        operands = [first] if is_op(node, *_KEEPS_VALUES) else []
        if is_op(node, "Add", "Max", "Clip"):
            operands = list(node.inputs[:2])
        if epsilons := [self._epsilons[v] for v in operands if self._epsilons.get(v)]:
            self._epsilons[result] = max(epsilons)

        if is_op(node, *_KEEPS_VALUES):
            span = (
                span_of(self._facts[first]) if self._facts[first].dtype in INTEGER_RANGES else None
            )
            if span is not None and span.attained:
                self._positions[result] = span.most
            elif first in self._positions:
                self._positions[result] = self._positions[first]
        elif is_op(node, "Range") and len(node.inputs) == 3 and (dims := self._facts[result].dims):
            start, _, step = (self._facts[value].constant for value in node.inputs)
            if start == (0,) and step == (1,):
                self._positions[result] = dims[0] - 1

    def _overflow(self, node: ir.Node) -> Iterator[Entry]:
        result = node.outputs[0]
        largest = self._largest.get(result, 0.0)
        fix = "Use a mask value that float16 holds with room to spare, such as -10,000."
        if math.isinf(largest) and is_op(node, "Mul"):
            message = "it multiplies by -inf in float16, which gives NaN where the mask is 0"
        elif math.isfinite(largest) and abs(largest) >= _OVERFLOWS_FROM:
            message = f"{largest:.6g} becomes {math.copysign(math.inf, largest)} in float16"
            if largest < 0:
                message += ", and a row that is all masked then gives NaN"
            else:
                fix = "Keep this part of the model in float."
        else:
            return
        del self._largest[result]
        yield warning(node, Kind.FLOAT16, message, fix)

    def _lost_epsilon(self, node: ir.Node) -> Iterator[Entry]:
        fix = "Use an epsilon of 1e-7 or more, or keep this part of the model in float."
        result = node.outputs[0]
        epsilon = self._epsilons.pop(result, None)
        if is_op(node, *_NORMS) and (attr := node.attributes.get("epsilon")) is not None:
            computes_in_float = is_op(node, "LayerNormalization", "RMSNormalization") and (
                node.attributes.get_int("stash_type", 1) == ir.DataType.FLOAT
            )
            if not computes_in_float and isinstance(attr.value, float):
                epsilon = attr.value if 0 < attr.value <= _UNDERFLOWS_UP_TO else None
        if epsilon:
            yield warning(
                node, Kind.FLOAT16, f"the epsilon {epsilon:.3g} becomes 0 in float16", fix
            )
        elif is_op(node, "Add") and any(self._epsilons.get(v) == 0 for v in node.inputs):
            if _is_divisor(result):
                message = "the epsilon that it adds before a division is 0 in float16"
                yield warning(node, Kind.FLOAT16, message, fix)

    def _rounded_positions(self, node: ir.Node, most: Int) -> Iterator[Entry]:
        symbols = symbols_of([most])
        if upper(most) <= _LAST_EXACT or any(s.origin is not Origin.INPUT for s in symbols):
            return
        free = input_ranges(self._facts, least=1)
        beyond = Requirement(node, Need.AT_LEAST, most, _LAST_EXACT + 1)
        sizes = find_sizes([beyond, *self._facts.requirements], dict.fromkeys(free, 1), free)
        if sizes is None or any(s.name not in sizes for s in symbols):
            return
        shown = {s.name: sizes[s.name] for s in symbols}
        message = (
            f"it casts whole numbers up to {most} to float16, which rounds "
            f"{evaluate(most, sizes):,} and others beyond {_LAST_EXACT:,}"
        )
        fix = "Compute positions in float, or give a --dim range that stays below that."
        yield warning(node, Kind.FLOAT16, message, fix, shown)


def _is_divisor(value: ir.Value) -> bool:
    """Whether something is divided by it, or by its root."""
    return any(
        is_op(node, "Reciprocal")
        or (is_op(node, "Div") and index == 1)
        or (is_op(node, "Sqrt") and _is_divisor(node.outputs[0]))
        for node, index in value.uses()
    )
