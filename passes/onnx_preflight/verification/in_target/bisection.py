"""Find the first node of B that a target gets wrong, by running ever shorter beginnings of B."""

from __future__ import annotations

import bisect
from functools import partial

import onnx_ir as ir
from onnx_ir.passes.common import RemoveUnusedNodesPass

from onnx_preflight.analysis import analyze
from onnx_preflight.runtime import Feed, RunError
from onnx_preflight.verification.in_target.session import TargetSession
from onnx_preflight.verification.runs import ModelUnderTest


def first_wrong_node(
    b: ModelUnderTest, session: TargetSession, feed: Feed
) -> tuple[ir.Node, str] | None:
    """A node that turns right results wrong, and what goes wrong. It may be an If or a Loop."""
    facts = analyze(b.model)
    nodes = list(b.model.graph)
    # Sizes are not cut off at: some runtimes keep them symbolic, and cannot give them out.
    dtypes = {
        str(value.name): fact.dtype
        for node in nodes
        for value in node.outputs
        if value.name and (fact := facts[value]).dtype is not None and fact.container is None
        if fact.elements is None or value.is_graph_output()
    }
    ends = [i for i, node in enumerate(nodes) if any(v.name in dtypes for v in node.outputs)]
    faults: dict[int, str] = {}

    def is_wrong(end: int) -> bool:
        model = b.copy(partial(_keep_beginning, count=end + 1, dtypes=dtypes))
        b.runtime.load(b.write(model))
        expected = b.runtime.run(feed)
        try:
            session.load(model)
            if gap := session.gap(feed, expected):
                faults[end] = f"{gap.output} {gap.message}"
        except RunError as error:
            if error.kind.is_limit:
                raise
            faults[end] = f"{session.target.title} fails here, and runs the nodes before"
        return end in faults

    try:
        index = bisect.bisect_left(ends, True, key=is_wrong)
    except RunError:
        return None
    return (nodes[ends[index]], faults[ends[index]]) if index < len(ends) else None


def _keep_beginning(model: ir.Model, count: int, dtypes: dict[str, ir.DataType]) -> None:
    """Keep the first nodes. What the others would have read from them becomes the outputs."""
    graph = model.graph
    kept = dict.fromkeys(list(graph)[:count])
    outputs = [
        value
        for node in kept
        for value in node.outputs
        if value.name in dtypes
        if value.is_graph_output()
        or node is graph[count - 1]
        or any(user not in kept for user in value.consumers())
    ]
    for value in outputs:
        value.dtype = value.dtype or dtypes[str(value.name)]
    graph.outputs.clear()
    graph.outputs.extend(outputs)
    RemoveUnusedNodesPass()(model)
