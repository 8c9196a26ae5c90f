"""Nodes that are listed out of order, or under another node's name."""

from __future__ import annotations

import os
from collections.abc import Iterator

import onnx_ir as ir

from onnx_preflight.analysis import ModelSource, as_model
from onnx_preflight.checks.findings import RUN_REWRITE, Entry, Kind, finding, warning
from onnx_preflight.copies import snapshot
from onnx_preflight.errors import InputError
from onnx_preflight.graph import all_graphs
from onnx_preflight.well_formed import (
    misplaced_nodes,
    repeated_names,
    sort_nodes,
    take_misplaced_as_read,
)


def read_in_order(source: ModelSource) -> tuple[ir.Model, list[Entry]]:
    """The model with its nodes sorted, and what was wrong with their order and their names."""
    model = as_model(source)
    is_file = isinstance(source, str | os.PathLike)
    misplaced = take_misplaced_as_read(model) if is_file else misplaced_nodes(model)
    entries = list(_name_clashes(model))
    for node, value in misplaced:
        what = f"it is listed before the node that makes {value.name}"
        if node.graph is model.graph:
            message = f"{what}. ONNX Runtime sorts the main graph, but other runtimes may refuse it"
            entries.append(warning(node, Kind.SPEC, message, RUN_REWRITE))
        else:
            message = f"{what}, which ONNX Runtime refuses in a subgraph or a function"
            entries.append(finding(node, Kind.LOAD, message, RUN_REWRITE))
    return (_sorted_copy(model) if misplaced and not is_file else model), entries


def _name_clashes(model: ir.Model) -> Iterator[Entry]:
    for node in repeated_names(model):
        message = "two nodes have this name, which ONNX Runtime refuses"
        yield finding(node, Kind.LOAD, message, RUN_REWRITE)


def _sorted_copy(model: ir.Model) -> ir.Model:
    """Only a sorted model can be copied, so the caller's gets its order back afterwards."""
    orders = [(graph, list(graph)) for graph in all_graphs(model)]
    try:
        sort_nodes(model)
        return snapshot(model)
    except ValueError:
        raise InputError(
            "the model's graph has a cycle: a node depends on its own output; export it again"
        ) from None
    finally:
        for graph, nodes in orders:
            graph.remove(nodes)
            graph.extend(nodes)
