"""All that a pass works with: the model, the facts about it, the editor and the remarks."""

from __future__ import annotations

from collections.abc import Iterator
from typing import TYPE_CHECKING

import onnx_ir as ir

from onnx_preflight.analysis import Overlay
from onnx_preflight.graph import is_op, label, subgraphs
from onnx_preflight.remarks import Remark
from onnx_preflight.rewrites.support.editor import Editor
from onnx_preflight.rewrites.support.wide_concats import is_group
from onnx_preflight.targets import Reason, frozen_nodes, recognized_nodes

if TYPE_CHECKING:
    from onnx_preflight.memory import KnownShapes


class PassContext:
    """The state of a rewrite. Nothing is analyzed until a pass asks for `facts`.

    Attributes:
        edit: The way to change the model. `reanalyze` replaces it, so do not keep it.
        changes: How many rewrites the current pass has applied in this round.
        has_new_work: Whether a change in this round calls for another round.
        modified: Whether any pass has changed the model.
        original_shapes: What ONNX Runtime knew before the first pass, if a pipeline has noted it.
        literal_constants: The Constants that held plain numbers at first. Some may be gone.
        folding_work: The work that computing constants has taken, over all rounds.
    """

    def __init__(self, model: ir.Model) -> None:
        self.changes = 0
        self.has_new_work = False
        self.modified = False
        self.original_shapes: KnownShapes | None = None
        self.folding_work = 0
        self._pass_name = ""
        self._applied: list[Remark] = []
        self._left: dict[str, list[Remark]] = {}  # by pass, from its latest round
        self._explained: dict[ir.Node, Remark] = {}  # by the node that makes others stay
        self._start_on(model)

    def _start_on(self, model: ir.Model) -> None:
        self.model = model
        self._drop_facts()
        nodes = list(self.edit.graphs.nodes())
        self._original_nodes = set(nodes)
        self._original_ops = {node.op_type for node in nodes}
        constants = (node for node in nodes if is_op(node, "Constant"))
        self.literal_constants = [n for n in constants if "value" not in n.attributes.data]

    def had_op(self, op_type: str) -> bool:
        """Whether the model had such a node at first. It saves a search for what no pass adds."""
        return op_type in self._original_ops

    # Facts

    @property
    def facts(self) -> Overlay:
        """What is proven about each value, those that the editor has made included."""
        return self.edit.facts

    def reanalyze(self) -> None:
        """Drop the facts, to prove more after edits, or because an edit changed what holds."""
        self.edit.sweep()
        self._drop_facts()

    def _drop_facts(self) -> None:
        self.edit = Editor(self.model)
        self._frozen: dict[ir.Node, Reason] | None = None
        self._frozen_inputs: set[ir.Value] = set()
        self._recognized: dict[ir.Node, Reason] | None = None

    # What may be changed

    def why_must_stay(self, node: ir.Node) -> Reason | None:
        """Why a node must not be removed, shared or joined with another. The user is told once."""
        if self._recognized is None:
            self._recognized = recognized_nodes(self.model)
        reason = self.frozen_nodes().get(node) or self._recognized.get(node)
        if reason is not None and reason.node not in self._explained:
            remark = Remark(self._pass_name, label(reason.node), False, reason.message)
            self._explained[reason.node] = remark
        return reason

    def frozen_nodes(self) -> dict[ir.Node, Reason]:
        """Those of the nodes that must stay which may not be edited, folded or annotated either."""
        if self._frozen is None:
            self._frozen = frozen_nodes(self.model, self.edit.analysis)
            bodies = (body for node in self._frozen for body in subgraphs(node))
            self._frozen_inputs = {value for body in bodies for value in body.inputs}
        return self._frozen

    def may_edit(self, graph: ir.Graph) -> bool:
        # A subgraph that cannot run is harmless until a runtime can see that at load time.
        return graph is self.model.graph or not self.facts.fails(graph)

    def may_annotate(self, value: ir.Value) -> bool:
        """Whether the runtime may be told more about a value."""
        if value.graph is None or not self.may_edit(value.graph) or is_group(value.producer()):
            return False
        return value.producer() not in self.frozen_nodes() and value not in self._frozen_inputs

    def nodes(self) -> Iterator[ir.Node]:
        """The nodes that may be rewritten, in order. The current one may be removed meanwhile."""
        frozen = self.frozen_nodes()
        for graph in filter(self.may_edit, self.facts.graphs()):
            for node in graph:
                if node in frozen:
                    self.why_must_stay(node)  # for its remark
                else:
                    yield node

    # Remarks

    def applied(
        self, where: ir.Node | str, message: str, *, warning: bool = False, new_work: bool = True
    ) -> None:
        """Remark on a change. Every change needs one.

        Args:
            new_work: False spares a round, if the change can give no pass anything to do.
        """
        self.changes += 1
        self.modified = True
        self.has_new_work |= new_work
        self._applied.append(Remark(self._pass_name, _place(where), True, message, warning))

    def left(self, where: ir.Node | str, reason: str, *, warning: bool = False) -> None:
        """Say why something that a user would expect to be rewritten was not.

        Only the pass's last round counts, since a later one may rewrite what an earlier one left.
        """
        remark = Remark(self._pass_name, _place(where), False, reason, warning)
        self._left.setdefault(self._pass_name, []).append(remark)

    # For the loop

    def begin_round(self) -> None:
        self.has_new_work = False
        self._explained.clear()

    def begin_pass(self, name: str) -> None:
        self._pass_name = name
        self._left[name] = []
        self.changes = 0
        if self.has_new_work:  # folding an If may have moved a pattern into the main graph
            self._recognized = None

    def take_result(self, result: ir.passes.PassResult) -> None:
        """Go on after a pass that is not ours, which may have changed anything."""
        self.modified |= result.modified
        self.has_new_work |= result.modified
        self._start_on(result.model)

    def final_remarks(self) -> list[Remark]:
        """What was applied, and then what is left. Nodes that the passes made get no remark."""
        left = [remark for remarks in self._left.values() for remark in remarks]
        stayed = [why for node, why in self._explained.items() if node in self._original_nodes]
        return self._applied + left + stayed


def _place(where: ir.Node | str) -> str:
    return where if isinstance(where, str) else label(where)
