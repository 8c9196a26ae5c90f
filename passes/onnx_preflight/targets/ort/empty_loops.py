"""After zero iterations, a Loop's scan output has the dims that ONNX Runtime inferred for it.

The other dims are 0. So a rewrite must neither show the runtime more of such a value, nor less.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping

import onnx_ir as ir

from onnx_preflight.analysis import Analysis, Fact, Visit
from onnx_preflight.graph import is_op, nested_graphs
from onnx_preflight.targets.ort.inference import Shapes, inferred_shapes, is_hidden


def scan_outputs(loop: ir.Node) -> list[ir.Value]:
    body = loop.attributes.get("body")
    if body is None or not isinstance(body.value, ir.Graph):
        return []
    return list(body.value.outputs[max(len(loop.inputs), 2) - 1 :])


def open_loops(facts: Analysis, seen_now: Callable[[], Shapes]) -> Iterator[Visit]:
    """The Loops that may run no iteration, with a scan output that we know more of."""
    loops = set(facts.maybe_empty_loops)
    latest: dict[ir.Value, Fact] = {}  # inside a function, what holds for the current call
    for visit in facts.visits if loops else ():
        if visit.callers:
            latest.update(zip(visit.node.outputs, visit.outputs))
        if visit.node in loops and visit.node.graph is not None:
            rows = {row: latest.get(row, facts[row]) for row in scan_outputs(visit.node)}
            if _any_hidden(rows, {}) and _any_hidden(rows, seen_now()):
                yield visit


def _any_hidden(facts: Mapping[ir.Value, Fact], seen: Shapes) -> bool:
    return any(is_hidden(fact, seen.get(value, value.shape)) for value, fact in facts.items())


def unstated_rows(model: ir.Model) -> dict[tuple[ir.Node, int], ir.Shape]:
    """The shapes of scan outputs that the runtime infers beyond their annotations.

    They go by the Loop and their position, since an edit may put another value there.
    """
    nodes = (node for graph in nested_graphs(model.graph) for node in graph)
    rows = {
        (loop, index): row
        for loop in nodes
        if is_op(loop, "Loop")
        for index, row in enumerate(scan_outputs(loop))
        if row.type is not None and (row.shape is None or not row.shape.is_static())
    }
    inferred = inferred_shapes(model, set(model.graph)) if rows else {}
    found = {}
    for place, row in rows.items():
        seen = inferred.get(row)
        if seen is None:
            continue
        stated = [ir.SymbolicDim(None)] * len(seen) if row.shape is None else row.shape
        shape = ir.Shape([new if isinstance(new, int) else old for new, old in zip(seen, stated)])
        if shape != row.shape:
            found[place] = shape
    return found
