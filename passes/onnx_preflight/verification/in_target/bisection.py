"""Find the first node of B that a target gets wrong, by running ever shorter beginnings of B."""

from __future__ import annotations

import onnx_ir as ir

from onnx_preflight import storage
from onnx_preflight.analysis import analyze
from onnx_preflight.runtime import Feed, RunError
from onnx_preflight.sizes import first_where
from onnx_preflight.verification.in_target.session import TargetSession
from onnx_preflight.verification.runs import ModelUnderTest
from onnx_preflight.verification.tracing import Tracer


def first_wrong_node(
    b: ModelUnderTest, session: TargetSession, feed: Feed
) -> tuple[ir.Node, str] | None:
    """A node that turns right results wrong, and what goes wrong. It may be an If or a Loop."""
    facts = analyze(b.model)
    nodes = list(b.model.graph)
    # The values that can be outputs. Some runtimes keep sizes symbolic, and cannot return them.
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
        beginning = tracer.cut(name for name in _live_after(nodes[: end + 1]) if name in dtypes)
        expected = beginning.run(feed)
        model = storage.load(beginning.file)
        for output in model.graph.outputs:
            output.dtype = output.dtype or dtypes[str(output.name)]
        try:
            session.load(model)
            if gap := session.gap(feed, expected):
                faults[end] = f"{gap.output} {gap.message}"
        except RunError as error:
            if error.kind.is_limit:
                raise
            faults[end] = f"{session.title} fails here, and runs the nodes before"
        return end in faults

    try:
        tracer = Tracer(b, b.copy())
        end = first_where(ends, is_wrong)
    except RunError:
        return None
    return None if end is None else (nodes[end], faults[end])


def _live_after(nodes: list[ir.Node]) -> list[str | None]:
    """What the last of a graph's first nodes gives, and what the rest of the graph needs of all."""
    kept = set(nodes)
    return [
        value.name
        for node in nodes
        for value in node.outputs
        if node is nodes[-1] or value.is_graph_output() or not kept.issuperset(value.consumers())
    ]
