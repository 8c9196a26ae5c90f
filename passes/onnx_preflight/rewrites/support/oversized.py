"""Constants outside int64, which a tool leaves in memory after it adds to a sentinel."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

import onnx_ir as ir

from onnx_preflight.dims import INT64_MAX
from onnx_preflight.graph import all_nodes, is_op, upstream
from onnx_preflight.rewrites.support.editing import Editor


def oversized_constants(model: ir.Model) -> Iterator[tuple[ir.Node, list[int]]]:
    """Each Constant that no file could hold, with its numbers."""
    for node in all_nodes(model):
        if node.op_type == "Constant" and "value" not in node.attributes and node.domain == "":
            attr = node.attributes.get("value_ints") or node.attributes.get("value_int")
            if attr is not None and not attr.is_ref():
                numbers = list(attr.value) if isinstance(attr.value, Sequence) else [attr.value]
                if not all(map(_fits, numbers)):
                    yield node, numbers


def rederive(model: ir.Model) -> Iterator[tuple[ir.Node, str]]:
    """Mend each oversized Constant whose meaning is clear, and say how."""
    editor = Editor(model)
    for node, numbers in list(oversized_constants(model)):
        (output,) = node.outputs
        if not output.uses() and not output.is_graph_output():
            editor.remove(node)
            yield node, "removed an unused constant outside int64"
        elif source := _from_annotations(editor, node, numbers):
            yield node, f"a constant outside int64 was a dim of {source}, and is read from it again"
        elif meaning := _from_users(output, numbers):
            name = next(iter(node.attributes))
            value = meaning if name == "value_ints" else meaning[0]
            editor.become(node, "Constant", [], **{name: value})
            yield node, f"{numbers} is outside int64, and means {meaning} where it is used"
    editor.sweep()


def _from_annotations(editor: Editor, node: ir.Node, numbers: list[int]) -> str | None:
    """The folder that made the constant copied it from a poisoned annotation: find that tensor."""
    assert node.graph is not None
    made = [value for other in node.graph for value in other.outputs if value.shape is not None]
    sources: dict[int, tuple[ir.Value, int]] = {}
    for number in (n for n in numbers if not _fits(n)):
        holders = ((v, a) for v in made for a, dim in enumerate(v.shape or ()) if dim == number)
        first = next(holders, None)
        if first is None or node in upstream([first[0]]):
            return None
        # Unrelated tensors with the same poison could have different real sizes.
        if any(first[0].producer() not in upstream([value]) for value, _ in holders):
            return None
        sources[number] = first
    graph, listed = node.graph, "value_ints" in node.attributes
    pieces = []
    for number in numbers:
        if number in sources:
            tensor, axis = sources[number]
            shape = editor.insert(node, "Shape", [tensor])
            index = editor.integers(graph, [axis] if listed else axis)
            pieces.append(editor.insert(node, "Gather", [shape, index]))
        else:
            pieces.append(editor.integers(graph, [number]))
    if listed:
        editor.become(node, "Concat", pieces, axis=0)
    else:
        editor.become(node, "Identity", pieces)
    graph.sort()
    return ", ".join(str(tensor.name) for tensor, _ in sources.values())


def _from_users(value: ir.Value, numbers: list[int]) -> list[int] | None:
    if value.is_graph_output():
        return None
    if all(is_op(user, "Slice") and index in (1, 2) for user, index in value.uses()):
        # Slice clamps its bounds. One below the limit is not ambiguous with a negative step.
        return [n if _fits(n) else INT64_MAX - 1 if n > 0 else -INT64_MAX for n in numbers]
    targets = all(is_op(user, "Reshape") and index == 1 for user, index in value.uses())
    if targets and sum(n == -1 or not _fits(n) for n in numbers) == 1:
        return [n if _fits(n) else -1 for n in numbers]
    return None


def _fits(number: int) -> bool:
    return -INT64_MAX - 1 <= number <= INT64_MAX
