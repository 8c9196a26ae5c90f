"""Nodes that make the result for one row of a batch depend on the other rows.

The batch's axis is followed forward from the inputs. Where it is lost from sight, nothing is said:
a warning needs a node that is known to mix it.
"""

from __future__ import annotations

import re
from collections.abc import Iterator
from typing import NamedTuple

import onnx_ir as ir

from onnx_preflight.analysis import Analysis, Int, Unknown, equal, symbols_of, upper
from onnx_preflight.checks.findings import Entry, Kind, warning
from onnx_preflight.dims import input_axes
from onnx_preflight.graph import is_op, label, subgraphs
from onnx_preflight.ops import reduced_axes
from onnx_preflight.pieces import dependence

_BATCH_NAME = re.compile(r"batch", re.IGNORECASE)
_SHORT_BATCH_NAME = re.compile(r"b|bs|n", re.IGNORECASE)  # they may count anything else too
# Their axis rules give up on just those axes that they mix.
_ALONG_AXES = (
    *("Softmax", "LogSoftmax", "Hardmax", "TopK", "ArgMax", "ArgMin"),
    *("LpNormalization", "LayerNormalization", "RMSNormalization", "InstanceNormalization"),
    *("GroupNormalization", "GlobalAveragePool", "GlobalMaxPool"),
)
_WINDOWS = ("Conv", "MaxPool", "AveragePool")
_SIZES_FROM_SECOND = ("Reshape", "Expand", "Slice", "Tile", "Resize", "Pad", "TopK")
_FIX = "Export the model again with a dynamic batch, or run it on one row at a time."


class _Rows(NamedTuple):
    """Where the rows of a batch lie in a tensor.

    Attributes:
        name: The batch's dim, as the model names it.
        is_batch: Whether that name says that it is one.
        joined_by: The Reshape that laid the rows end to end, in what looks like a batch of one.
    """

    axis: int
    size: Int
    name: str
    is_batch: bool
    joined_by: ir.Node | None = None


def mixed_batches(model: ir.Model, facts: Analysis) -> Iterator[Entry]:
    rows = dict(_input_rows(model, facts))
    results = _nodes_behind_results(model) if rows else set()
    for node in facts.running_nodes():
        tracked = [(index, rows[value]) for index, value in enumerate(node.inputs) if value in rows]
        if not tracked or node not in results:
            continue
        followed = [_followed(node, index, each, facts) for index, each in tracked]
        for (index, each), after in zip(tracked, followed):
            if message := _mixing(node, index, each, after, facts):
                yield warning(node, Kind.MIXED_BATCH, message, _FIX)
                break
        else:
            places = [each for each in followed if each is not None]
            if len({each.axis for each in places}) == 1:  # two axes pair each row with each
                rows |= dict.fromkeys(node.outputs, places[0])


def _input_rows(model: ir.Model, facts: Analysis) -> Iterator[tuple[ir.Value, _Rows]]:
    leading = {str(value.shape[0]) for value in model.graph.outputs if value.shape}
    for value in model.graph.inputs:
        axes, dims = input_axes(value) or (), facts[value].dims or ()
        if len(dims) < 2 or not axes or upper(dims[0]) < 2 or isinstance(name := axes[0], int):
            continue
        if _BATCH_NAME.search(name):
            yield value, _Rows(0, dims[0], name, is_batch=True)
        elif value.shape and str(value.shape[0]) in leading:
            yield value, _Rows(0, dims[0], name, is_batch=False)


def _nodes_behind_results(model: ir.Model) -> set[ir.Node]:
    """The nodes whose numbers reach an output, and not only its size or a choice of branch."""
    found: set[ir.Node] = set()
    pending: list[ir.Value | None] = list(model.graph.outputs)
    while pending:
        value = pending.pop()
        node = None if value is None else value.producer()
        if (
            node is None
            or node in found
            or is_op(node, "Shape", "Size", "Range", "ConstantOfShape")
        ):
            continue
        found.add(node)
        pending += [value for graph in subgraphs(node) for value in graph.outputs]
        if not is_op(node, "If"):
            pending += node.inputs[:1] if is_op(node, *_SIZES_FROM_SECOND) else node.inputs
    return found


def _followed(node: ir.Node, index: int, rows: _Rows, facts: Analysis) -> _Rows | None:
    """Where the rows of an operand lie in the node's results."""
    dims = facts[node.outputs[0]].dims or ()
    if _regroups_from_front(node, index, rows, facts):
        axis = _first_long_axis(dims)
        if axis is None or not _grows_with(dims[axis], rows):
            return None
        is_joined = axis > 0 and not equal(dims[axis], rows.size)
        return rows._replace(axis=axis, joined_by=(rows.joined_by or node) if is_joined else None)
    for axis in range(len(dims)):
        found = dependence(node, axis, facts) if _grows_with(dims[axis], rows) else None
        if found and index in found.follows and found.follows[index].axis == rows.axis:
            return rows._replace(axis=axis)
    return None


def _regroups_from_front(node: ir.Node, index: int, rows: _Rows, facts: Analysis) -> bool:
    """Whether it reshapes a tensor in which each row is one run of elements."""
    source = facts[node.inputs[index]].dims or ()
    is_reshape = is_op(node, "Reshape", "Flatten") and index == 0
    return is_reshape and all(dim == 1 for dim in source[: rows.axis])


def _first_long_axis(dims: tuple[Int, ...]) -> int | None:
    return next((axis for axis, dim in enumerate(dims) if dim != 1), None)


def _grows_with(dim: Int, rows: _Rows) -> bool:
    if isinstance(rows.size, int):  # pinned, so only the axis rules tell
        return isinstance(dim, int) and dim % rows.size == 0
    return not set(symbols_of([dim])).isdisjoint(symbols_of([rows.size]))


def _mixing(
    node: ir.Node, index: int, rows: _Rows, after: _Rows | None, facts: Analysis
) -> str | None:
    """How the node mixes the rows of an operand, if it does."""
    fact = facts[node.inputs[index]]
    if fact.dims is None or fact.dtype is None or not fact.dtype.is_floating_point():
        return None
    if after is None and _regroups_from_front(node, index, rows, facts):
        dims = facts[node.outputs[0]].dims or ()
        axis = _first_long_axis(dims)
        if axis is None or not isinstance(dims[axis], int) or not _may_be_batch(rows, dims):
            return None
        return (
            f"it deals the rows of the batch {rows.name} out over an axis of {dims[axis]}, "
            "so that each index of that axis holds other data than for a single row"
        )
    is_sure = rows.is_batch or rows.joined_by is not None
    if not is_sure and not _SHORT_BATCH_NAME.fullmatch(rows.name):
        return None
    is_mixed = after is None and _works_along(node, index, rows, facts)
    if not is_mixed and not (is_sure and _combines_neighbours(node, index, rows.axis, facts)):
        return None
    cause = f", which {label(rows.joined_by)} has joined into one" if rows.joined_by else ""
    return (
        f"it works across the rows of the batch {rows.name}{cause}, "
        "so a row's result depends on the others"
    )


def _may_be_batch(rows: _Rows, reshaped: tuple[Int, ...]) -> bool:
    """A leading 1 in a Reshape's result is what an export with one row leaves."""
    return rows.is_batch or reshaped[0] == 1


def _works_along(node: ir.Node, index: int, rows: _Rows, facts: Analysis) -> bool:
    """For a node whose rule does not follow this axis: whether that is because it mixes it."""
    if index != 0 or node.domain != "" or facts[node.outputs[0]].dims is None:
        return False
    if node.op_type.startswith("Reduce"):
        try:
            reduced = reduced_axes(facts.call(node))
        except Unknown:
            return False
        # One number for the whole tensor is the author's choice, as Whisper's loudest bin is.
        is_total = len(reduced) == len(facts[node.inputs[0]].dims or ()) and not rows.joined_by
        return rows.axis in reduced and not is_total
    if is_op(node, "CumSum"):
        return facts[node.inputs[1]].constant is not None
    has_one_result = is_op(node, "TopK") or not any(value.name for value in node.outputs[1:])
    return node.op_type in _ALONG_AXES and has_one_result


def _combines_neighbours(node: ir.Node, index: int, axis: int, facts: Analysis) -> bool:
    """Whether a product sums over the axis, or a window slides along it."""
    call, rank = facts.call(node), len(facts[node.inputs[index]].dims or ())
    if is_op(node, "MatMul"):
        return axis == (rank - 1 if index == 0 else max(rank - 2, 0))
    if is_op(node, "Gemm") and index < 2:
        is_transposed = bool(call.attr(("transA", "transB")[index], 0))
        return axis == (index if is_transposed else 1 - index)
    if is_op(node, *_WINDOWS) and index == 0 and axis >= 2:
        found = dependence(node, axis, facts)
        return found is not None and max(found.follows[0].front, found.follows[0].back) > 0
    return False
