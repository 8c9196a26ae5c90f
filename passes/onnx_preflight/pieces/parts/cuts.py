"""Where a Slice may go from a node's result to its operands. There it is called a *cut*.

A cut is the part itself, or a *hull* of it: a prefix or a suffix of at least two elements, of which
the same Slice takes the same part. `y[-1:]` is `y[-2:][-1:]`. A MatMul rounds a single row in
another way than several, so only the hull gets past it with the same bits.
"""

from __future__ import annotations

from collections.abc import Mapping

import onnx_ir as ir

from onnx_preflight.analysis import Analysis, Int, equal
from onnx_preflight.conditions import AxisPart
from onnx_preflight.pieces.axis_rules import dependence, is_by_element

CUT_KEY = "onnx_preflight.cut"  # on a cut: the axis of the output that it serves, and its name
_LEAST_HULL = 2


def cuts_for(part: AxisPart) -> list[AxisPart]:
    """The part, and its hull if it has one."""
    if part.start >= 0 and part.stop is not None and part.stop >= 0:
        hull = AxisPart(0, max(part.stop, _LEAST_HULL))
    elif part.start < 0 and (part.stop is None or part.stop < 0):
        hull = AxisPart(min(part.start, -_LEAST_HULL))
    else:
        hull = part
    return list(dict.fromkeys([part, hull]))


def part_of_cut(cut: AxisPart, part: AxisPart) -> AxisPart | None:
    """`y[cut][part]` as one part of `y`, if the cut is a prefix or a suffix that holds it."""
    if cut.step != 1:
        return None
    if cut.start == 0 and cut.stop is not None and min(cut.stop, part.start, part.stop or 0) >= 0:
        return part._replace(stop=cut.stop if part.stop is None else min(cut.stop, part.stop))
    is_from_end = cut.start <= part.start < 0 and (part.stop is None or part.stop < 0)
    return part if cut.stop is None and is_from_end else None


def operands_to_cut(
    node: ir.Node, axis: int, cut: AxisPart, facts: Analysis
) -> Mapping[int, int] | None:
    """The axis on which to cut each operand, by index, so that the result is cut on `axis`.

    None if the node cannot be run so wherever it runs whole.
    """
    found = dependence(node, axis, facts)
    if found is None or found.length_at or found.diagonal or any(v.name for v in node.outputs[1:]):
        return None
    if not all(follow.is_one_to_one for follow in found.follows.values()):
        return None
    axes = {index: follow.axis for index, follow in found.follows.items()}
    if _is_never_empty(cut):  # then an operand of length 1 stays so, and is broadcast as before
        return axes
    length = _length(node.outputs[0], axis, facts)
    if not all(equal(_length(node.inputs[index], at, facts), length) for index, at in axes.items()):
        return None
    # Many kernels refuse an empty tensor.
    has_elements = isinstance(length, int) and bool(cut.of(length))
    return axes if has_elements or is_by_element(node) or node.op_type == "Transpose" else None


def _is_never_empty(cut: AxisPart) -> bool:
    """Whether it keeps something of every axis that has something."""
    if cut.stop is None:
        return cut.start <= 0
    return cut.start == 0 and cut.stop > 0


def _length(value: ir.Value | None, axis: int, facts: Analysis) -> Int:
    dims: tuple[Int, ...] = facts[value].dims or ()
    return dims[axis]
