"""All that a pass works with: the model, the facts about it, the editor and the remarks."""

from __future__ import annotations

from collections.abc import Iterator
from functools import cached_property

import onnx_ir as ir

from onnx_preflight.analysis import Overlay
from onnx_preflight.graph import is_op, label, subgraphs
from onnx_preflight.remarks import Remark
from onnx_preflight.rewrites.support.editor import Editor
from onnx_preflight.targets import disputes, fragile_nodes


class PassContext:
    """The state of a rewrite. Nothing is analyzed until a pass asks for `facts`.

    Attributes:
        edit: The way to change the model. `reanalyze` replaces it, so do not keep it.
        changes: How many rewrites the current pass has applied.
        is_inert: Whether none of them can have given any pass new work.
        once: Whether the current pass is to make one round only, since its caller repeats it.
        awaits_annotations: Whether a pass has left a node for an annotation that may be repaired.
        folding_work: The work that computing constants has taken, over all rounds.
    """

    def __init__(self, model: ir.Model) -> None:
        self.model = model
        self.edit = Editor(model)
        self.changes = 0
        self.is_inert = True
        self.once = False
        self.awaits_annotations = False
        self.folding_work = 0
        self._pass_name = ""
        self._remarks: list[Remark] = []
        self._fragile: dict[ir.Node, ir.Node] | None = None
        self._fragile_inputs: set[ir.Value] | None = None

    @property
    def facts(self) -> Overlay:
        """What is proven about each value, those that the editor has made included."""
        return self.edit.facts

    @property
    def fragile(self) -> dict[ir.Node, ir.Node]:
        """Each node that must stay for ONNX Runtime's sake, with the node that is the reason."""
        if self._fragile is None:
            self._fragile = fragile_nodes(self.model, self.edit.analysis)
        return self._fragile

    @property
    def heeds_annotations(self) -> bool:
        """Whether annotations can bear on the facts, or on which nodes must stay."""
        analysis = self.edit.analysis
        return bool(self.awaits_annotations or analysis.maybe_empty_loops or disputes(analysis))

    def had_op(self, op_type: str) -> bool:
        """Whether the model had such a node at first. It saves a search for what no pass adds."""
        return op_type in self._op_types

    @cached_property
    def _op_types(self) -> set[str]:
        return {node.op_type for node in self.edit.graphs.nodes()}

    @cached_property
    def literal_constants(self) -> list[ir.Node]:
        """The Constants that held plain numbers at first, not a tensor. Some may be gone."""
        nodes = self.edit.graphs.nodes() if self.had_op("Constant") else ()
        return [n for n in nodes if is_op(n, "Constant") and "value" not in n.attributes.data]

    def reanalyze(self) -> None:
        """Drop the facts, to prove more after edits, or because an edit changed what holds."""
        self.edit.sweep()
        self.edit = Editor(self.model)
        self._fragile = self._fragile_inputs = None

    def may_edit(self, graph: ir.Graph) -> bool:
        # A subgraph that cannot run is harmless until a runtime can see that at load time.
        return graph is self.model.graph or not self.facts.fails(graph)

    def may_annotate(self, value: ir.Value) -> bool:
        """Whether the runtime may be told more about a value."""
        if value.graph is None or not self.may_edit(value.graph):
            return False
        if value.producer() is not None:
            return value.producer() not in self.fragile
        if self._fragile_inputs is None:
            bodies = (body for node in self.fragile for body in subgraphs(node))
            self._fragile_inputs = {value for body in bodies for value in body.inputs}
        return value not in self._fragile_inputs

    def nodes(self) -> Iterator[ir.Node]:
        """The nodes that may be rewritten, in order. The current one may be removed meanwhile."""
        fragile = self.fragile
        for graph in self.facts.graphs():
            if self.may_edit(graph):
                yield from (node for node in graph if node not in fragile)

    def applied(
        self, where: ir.Node | str, message: str, *, warning: bool = False, inert: bool = False
    ) -> None:
        """Remark on a change. Every change needs one. An `inert` one gives no pass new work."""
        self.changes += 1
        self.is_inert &= inert
        self._remarks.append(Remark(self._pass_name, _place(where), True, message, warning))

    def left(self, where: ir.Node | str, reason: str, *, warning: bool = False) -> None:
        """Say why something that a user would expect to be rewritten was not."""
        self._remarks.append(Remark(self._pass_name, _place(where), False, reason, warning))

    def retract_left(self) -> None:
        """Take back the remarks on what the current pass has left alone so far."""
        self._remarks[:] = [remark for remark in self._remarks if remark.applied]

    def begin_pass(self, name: str, *, once: bool = False) -> list[Remark]:
        """Start on a pass, and return the list that its remarks go to."""
        self._pass_name = name
        self.once = once
        self._remarks = []
        self.changes = 0
        self.is_inert = True
        return self._remarks


def _place(where: ir.Node | str) -> str:
    return where if isinstance(where, str) else label(where)
