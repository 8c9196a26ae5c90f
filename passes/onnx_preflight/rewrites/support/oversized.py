"""Constants outside int64, which a tool leaves in memory after it adds to a sentinel."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import onnx_ir as ir

from onnx_preflight.dims import INT64_MAX
from onnx_preflight.graph import is_op, upstream
from onnx_preflight.rewrites.support.context import PassContext
from onnx_preflight.rewrites.support.editor import Editor


class _AnnotatedDim(NamedTuple):
    tensor: ir.Value
    axis: int


_INTEGER_ATTRIBUTES = (ir.AttributeType.INT, ir.AttributeType.INTS)


def oversized_constants(context: PassContext) -> Iterator[tuple[ir.Node, list[int]]]:
    """Each Constant that no file could hold, with its numbers."""
    for node in context.literal_constants:
        if node.graph is None or not is_op(node, "Constant"):
            continue
        attr = node.attributes.get("value_ints") or node.attributes.get("value_int")
        if attr is None or attr.is_ref() or attr.type not in _INTEGER_ATTRIBUTES:
            continue
        numbers = list(attr.value) if isinstance(attr.value, Sequence) else [attr.value]
        if not all(map(_fits, numbers)):
            yield node, numbers


def mend_oversized_constants(context: PassContext) -> None:
    """Mend each oversized Constant whose meaning is clear, with a warning.

    1. One that nothing reads goes.
    2. One that was copied from a poisoned annotation is read from that tensor's Shape again.
    3. One that is only a Slice bound or a Reshape target becomes a number that means the same.
    """
    changes_before = context.changes
    for node, numbers in list(oversized_constants(context)):
        message = _mend(context.edit, node, numbers)
        if message is not None:
            context.applied(node, message, warning=True)
    if context.changes > changes_before:
        context.reanalyze()  # the constants hold other numbers now


def _mend(edit: Editor, node: ir.Node, numbers: list[int]) -> str | None:
    (output,) = node.outputs
    if not output.uses() and not output.is_graph_output():  # case 1
        edit.remove(node)
        return "removed an unused constant outside int64"
    if dims := _annotated_dims(node, numbers):  # case 2
        _read_from_shapes(edit, node, numbers, dims)
        source = ", ".join(str(dim.tensor.name) for dim in dims.values())
        return f"a constant outside int64 was a dim of {source}, and is read from it again"
    if meaning := _meaning_to_users(output, numbers):  # case 3
        if "value_ints" in node.attributes:
            edit.become(node, "Constant", [], value_ints=meaning)
        else:
            edit.become(node, "Constant", [], value_int=meaning[0])
        return f"{numbers} is outside int64, and means {meaning} where it is used"
    return None


def _annotated_dims(node: ir.Node, numbers: list[int]) -> dict[int, _AnnotatedDim] | None:
    """For each oversized number, the first dim that is annotated with it."""
    assert node.graph is not None
    values = [value for other in node.graph for value in other.outputs]
    found: dict[int, _AnnotatedDim] = {}
    for number in numbers:
        if _fits(number):
            continue
        holders = [
            _AnnotatedDim(value, axis)
            for value in values
            for axis, dim in enumerate(value.shape or ())
            if dim == number
        ]
        if not holders:
            return None
        first, *later = holders
        if node in upstream([first.tensor]):  # reading it would make a cycle
            return None
        # Unrelated tensors with the same poison could have different real sizes.
        if any(first.tensor.producer() not in upstream([dim.tensor]) for dim in later):
            return None
        found[number] = first
    return found


def _read_from_shapes(
    edit: Editor, node: ir.Node, numbers: list[int], dims: dict[int, _AnnotatedDim]
) -> None:
    graph = node.graph
    assert graph is not None
    is_vector = "value_ints" in node.attributes
    pieces = []
    for number in numbers:
        if number in dims:
            tensor, axis = dims[number]
            shape = edit.insert(node, "Shape", [tensor])
            index = edit.integers(graph, [axis] if is_vector else axis)
            pieces.append(edit.insert(node, "Gather", [shape, index]))
        else:
            pieces.append(edit.integers(graph, [number]))
    if is_vector:
        edit.become(node, "Concat", pieces, axis=0)
    else:
        edit.become(node, "Identity", pieces)
    graph.sort()  # the tensor may have come after the Constant


def _meaning_to_users(value: ir.Value, numbers: list[int]) -> list[int] | None:
    if value.is_graph_output():
        return None
    if all(is_op(user, "Slice") and index in (1, 2) for user, index in value.uses()):
        return [_as_slice_bound(number) for number in numbers]
    is_target = all(is_op(user, "Reshape") and index == 1 for user, index in value.uses())
    open_dims = sum(number == -1 or not _fits(number) for number in numbers)
    if is_target and open_dims == 1:  # a Reshape works out one dim by itself
        return [number if _fits(number) else -1 for number in numbers]
    return None


def _as_slice_bound(number: int) -> int:
    if _fits(number):
        return number
    # Slice clamps its bounds. One below the limit is not ambiguous with a negative step.
    return INT64_MAX - 1 if number > 0 else -INT64_MAX


def _fits(number: int) -> bool:
    return -INT64_MAX - 1 <= number <= INT64_MAX
