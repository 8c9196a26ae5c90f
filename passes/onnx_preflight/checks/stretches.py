"""A very deep graph in overlapping parts, for trial loads.

ONNX Runtime's optimizer takes quadratic time on a long chain: its search for equal nodes and its
fusion of Reshapes both do. What it can fail on is a pattern of neighbouring nodes, which may lie
far apart in the list of nodes.
"""

from __future__ import annotations

from collections.abc import Sequence

import onnx_ir as ir

from onnx_preflight.analysis import Analysis, symbols_of
from onnx_preflight.graph import is_op, values_read
from onnx_preflight.sizes import are_input_dims
from onnx_preflight.targets import misinferences

_DEEP = 8000  # nodes on one path; a decoder has about 70 for each layer
_LENGTH = 2000
_STEPS = 50  # further than any pattern of the optimizer reaches

_Sources = dict[ir.Node, list[ir.Node]]


def stretches(nodes: Sequence[ir.Node]) -> list[list[ir.Node]]:
    """Runs of nodes in order, each with the nodes that lead to it. Empty unless they are deep."""
    if len(nodes) <= _DEEP:
        return []
    sources = _sources(nodes)
    if _depth(sources) <= _DEEP:
        return []
    places = {node: place for place, node in enumerate(nodes)}
    runs = (nodes[at : at + _LENGTH] for at in range(0, len(nodes), _LENGTH))
    foldable = _foldable(sources)
    return [sorted(_with_sources(run, sources, foldable), key=places.__getitem__) for run in runs]


def may_know_more(facts: Analysis, graph: ir.Graph) -> bool:
    """Whether the runtime may infer a shape in the whole graph that no fact tells a part."""
    if facts.fails(graph) or misinferences(facts):
        return True
    for node in graph:
        for value in (value for value in node.outputs if value.name):
            dims = facts[value].dims
            if dims is None or node.domain != "":
                return True
            # A false annotation is left out, but one on a length that we do not know is believed.
            if value.shape is not None and not are_input_dims(symbols_of(dims)):
                return True
    return False


def _sources(nodes: Sequence[ir.Node]) -> _Sources:
    """For each node, the earlier ones whose results it or its subgraphs read."""
    sources: _Sources = {}
    for node in nodes:
        producers = (value.producer() for value in values_read(node))
        sources[node] = [each for each in producers if each is not None and each in sources]
    return sources


def _depth(sources: _Sources) -> int:
    depths: dict[ir.Node, int] = {}
    for node, before in sources.items():
        depths[node] = 1 + max((depths[each] for each in before), default=0)
    return max(depths.values())


def _foldable(sources: _Sources) -> set[ir.Node]:
    """The nodes that depend on constants and shapes alone."""
    found: set[ir.Node] = set()
    for node, before in sources.items():
        # Before IR version 4, constants are listed as inputs too.
        is_fed = any(v.is_graph_input() and not v.is_initializer() for v in values_read(node))
        if is_op(node, "Shape", "Size") or (not is_fed and found.issuperset(before)):
            found.add(node)
    return found


def _with_sources(
    run: Sequence[ir.Node], sources: _Sources, foldable: set[ir.Node]
) -> set[ir.Node]:
    """Folding brings a constant next to its reader, however many steps it takes to compute."""
    found, newest, steps = set(run), set(run), 0
    while newest:
        newest = {source for node in newest for source in sources[node]} - found
        if steps >= _STEPS:
            newest &= foldable
        found |= newest
        steps += 1
    return found
