"""Names for new values and nodes."""

from __future__ import annotations

from collections import Counter, defaultdict
from functools import cached_property
from typing import NamedTuple

import onnx_ir as ir

from onnx_preflight.graph import GraphList


class _Names(NamedTuple):
    """The names of a value and of the node that makes it."""

    value: str | None
    node: str | None


class NamePool:
    """One pool for the whole model: onnx-ir's own names can collide with a subgraph's."""

    def __init__(self, graphs: GraphList) -> None:
        self._graphs = graphs
        self._last_suffix: Counter[str] = Counter()
        self._renames: dict[ir.Value, _Names] = {}

    @cached_property
    def _holders(self) -> Counter[str | None]:
        """How many things have each name. A node and its own output count as one."""
        names: list[str | None] = []
        for graph in self._graphs:
            names += {*graph.initializers, *(value.name for value in graph.inputs)}
            for node in graph:
                names += {node.name, *(value.name for value in node.outputs)}
        return Counter(names)

    def fresh(self, stem: str) -> str:
        """A name that no value or node of the model has."""
        name = stem
        while name in self._holders:
            self._last_suffix[stem] += 1
            name = f"{stem}_{self._last_suffix[stem]}"
        self._holders[name] = 1
        return name

    def unshared(self, name: str) -> str:
        """`name`, or a fresh one if something else in the model has it too."""
        return name if self._holders[name] == 1 else self.fresh(name)

    def unshadow(self, value: ir.Value) -> None:
        """Rename the values of subgraphs that would hide this one, by having its name."""
        for inner in self._inner_values.get((value.graph, value.name), ()):
            if inner.name == value.name and inner.graph not in (None, value.graph):
                inner.name = self.fresh(str(inner.name))

    @cached_property
    def _inner_values(self) -> dict[tuple[ir.Graph | None, str | None], list[ir.Value]]:
        """By a graph and a name, the values so named in its subgraphs at any depth."""
        found: dict[tuple[ir.Graph | None, str | None], list[ir.Value]] = defaultdict(list)
        for outer in self._graphs:
            for graph in self._graphs.within(outer)[1:]:
                made = (value for node in graph for value in node.outputs if value.name)
                for value in (*graph.inputs, *graph.initializers.values(), *made):
                    found[outer, value.name].append(value)
        return dict(found)

    def rename_later(self, new: ir.Value, old: ir.Value) -> None:
        """Have `apply_renames` give `new` the names of `old` and its node, if those are gone."""
        producer = old.producer()
        self._renames.setdefault(new, _Names(old.name, producer.name if producer else None))

    def apply_renames(self) -> None:
        """Give each new value the names noted by `rename_later`, where they are free by now."""
        if not self._renames:
            return
        value_names: set[str | None] = set()
        node_names: set[str | None] = set()
        for graph in self._graphs:
            value_names.update(graph.initializers)
            value_names.update(value.name for value in graph.inputs)
            value_names.update(value.name for node in graph for value in node.outputs)
            node_names.update(node.name for node in graph)
        for new, wanted in self._renames.items():
            if wanted.value in value_names or new.graph is None:
                continue
            new.name = wanted.value
            value_names.add(wanted.value)
            producer = new.producer()
            if producer is not None and wanted.node and wanted.node not in node_names:
                producer.name = wanted.node
                node_names.add(wanted.node)
        self._renames.clear()
