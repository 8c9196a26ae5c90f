"""Faults in how a model is written down: they can stop a load, and have no effect on results."""

from __future__ import annotations

from collections.abc import Iterator
from typing import NamedTuple

import onnx_ir as ir

from onnx_preflight.graph import all_graphs, all_nodes, root_graphs, values_read

_STANDARD_DOMAINS = ("", "ai.onnx")
_AS_READ = "onnx_preflight.misplaced_nodes"


class Misplaced(NamedTuple):
    """A node that is listed before the one that makes a value for it."""

    node: ir.Node
    value: ir.Value


def misplaced_nodes(model: ir.Model) -> list[Misplaced]:
    found = []
    for graph in all_graphs(model):
        later = set(graph)
        for node in graph:
            early = (value for value in values_read(node) if value.producer() in later)
            if (value := next(early, None)) is not None:
                found.append(Misplaced(node, value))
            later.remove(node)
    return found


def sort_nodes(model: ir.Model) -> None:
    """List each node after those that it reads. Raises ValueError on a cycle."""
    for graph in root_graphs(model):
        graph.sort()


def sort_as_read(model: ir.Model) -> None:
    """Sort a model that was just read, and keep for `take_misplaced_as_read` what was wrong."""
    model.graph.meta[_AS_READ] = misplaced_nodes(model)
    sort_nodes(model)


def take_misplaced_as_read(model: ir.Model) -> list[Misplaced]:
    """What was out of order in the model's file. Only the first caller is told."""
    found: list[Misplaced] = model.graph.meta.pop(_AS_READ, [])
    return found


def repeated_names(model: ir.Model) -> Iterator[ir.Node]:
    """The nodes that have the name of an earlier node of their graph."""
    for graph in all_graphs(model):
        names = set()
        for node in graph:
            if node.name and node.name in names:
                yield node
            names.add(node.name)


def unused_opsets(model: ir.Model) -> list[str]:
    """The domains that the model imports for no node or function. One import must stay."""
    imported = list(model.opset_imports)
    unused = [domain for domain in imported if domain not in _STANDARD_DOMAINS]
    if not unused:
        return []
    used = {node.domain for node in all_nodes(model)}
    for function in model.functions.values():
        used.update(function.opset_imports)
    return [domain for domain in unused if domain not in used][: len(imported) - 1]
