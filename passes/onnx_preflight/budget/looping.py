"""Putting Loops in place of regions."""

from __future__ import annotations

from collections.abc import Sequence

import onnx_ir as ir

from onnx_preflight.analysis import Analysis
from onnx_preflight.graph import all_nodes, name_maker, opset_version
from onnx_preflight.pieces import (
    Looped,
    Region,
    as_loop,
    move_filters_inside,
    region_of,
)


def in_pieces(model: ir.Model, regions: Sequence[tuple[Region, int]]) -> ir.Model:
    """A copy of the model in which each region is a Loop over blocks of the given size."""
    copy = model.clone()
    twin = dict(zip(all_nodes(model), all_nodes(copy), strict=True))
    facts, fresh, opset = Analysis(copy), name_maker(copy), opset_version(copy.graph) or 0
    built = []
    for region, block in regions:
        moved = _same_region(region, twin, facts)
        built.append((moved, as_loop(moved, block, facts, opset, fresh)))
    for region, looped in built:
        _replace(region, looped)
    copy.graph.sort()
    return copy


def _same_region(region: Region, twin: dict[ir.Node, ir.Node], facts: Analysis) -> Region:
    values = {a: b for node in region.axes for a, b in zip(node.outputs, twin[node].outputs)}
    axes = {twin[node]: axis for node, axis in region.axes.items()}
    moved = region_of(axes, [values[band.value] for band in region.outputs], facts)
    assert moved is not None
    return moved


def _replace(region: Region, looped: Looped) -> None:
    last = next(reversed(region.axes))
    graph = last.graph
    assert graph is not None
    graph.insert_after(last, looped.nodes)
    for band, new in zip(region.outputs, looped.outputs):
        old = band.value
        new.name, new.type, new.shape, new.doc_string = (
            old.name,
            old.type,
            old.shape,
            old.doc_string,
        )
        new.metadata_props.update(old.metadata_props)
        old.replace_all_uses_with(new, replace_graph_outputs=True)
    graph.remove(list(region.axes), safe=True)
    move_filters_inside(graph, looped.loop.attributes["body"].as_graph())
