"""Do each piece of shape work once, or not at all."""

from __future__ import annotations

from collections import ChainMap, Counter
from collections.abc import Hashable

import onnx_ir as ir

from onnx_preflight.analysis import INTEGER_RANGES, Fact
from onnx_preflight.graph import (
    RANDOM_OPS,
    is_op,
    producer_of,
    root_graphs,
    stored_tensor,
    subgraphs,
)
from onnx_preflight.rewrites.cleanup.size_table import SizeTable
from onnx_preflight.rewrites.support import (
    NEVER_SHARED,
    PassContext,
    RewritePass,
    does_nothing,
    is_size,
    make_target_constant,
    node_key,
)


class SimplifyShapesPass(RewritePass):
    """Remove repeated and needless shape arithmetic.

    1. A Reshape, Expand, Cast, Pad or Slice that is proven to do nothing goes, as does the Equal
       and Where around an Expand where it is decided.
    2. Small integer tensors with the same proven contents are computed once. A dim of an input
       is read from that input, and any other from the first tensor that was asked for it.
    3. A computed Reshape or Expand target becomes a constant where one is exact at every size.
    4. Equal nodes over shapes and constants, such as masks and position tables, are shared.
    5. A tensor is not computed only to have its shape read.

    Left alone: float math on data, random ops, the nodes that delay lazy weights, and those by
    which ONNX Runtime recognizes a position embedding.
    """

    name = "simplify-shapes"
    shares_facts = True

    def rewrite(self, context: PassContext) -> None:
        for root in root_graphs(context.model):
            _ShapeSimplifier(context, root).visit_graph(root)


class _ShapeSimplifier:
    """One walk through a main graph or a function, in order."""

    def __init__(self, context: PassContext, root: ir.Graph) -> None:
        self._context = context
        self._edit, self._facts = context.edit, context.facts
        self._sizes = SizeTable(context.edit)
        for value in root.inputs:
            self._sizes.note_input(value)
        self._node_by_key: ChainMap[Hashable, ir.Node] = ChainMap()
        self._shape_only: set[ir.Value] = set()  # values that depend on no input's data
        # For case 5: how many nodes ahead read each value's data, and which values one has read.
        self._readers_ahead: Counter[ir.Value | None] = Counter()
        for graph in context.edit.graphs.within(root):
            self._readers_ahead.update([v for n in graph if n.op_type != "Shape" for v in n.inputs])
        self._read: set[ir.Value | None] = set()

    def visit_graph(self, graph: ir.Graph) -> None:
        if not self._context.may_edit(graph) or not self._facts.covers(graph):
            return
        self._node_by_key = self._node_by_key.new_child()
        with self._sizes.scope():
            for value in graph.inputs:
                self._sizes.note_tensor(value)
            for node in graph:
                self._visit(node)
        self._node_by_key = self._node_by_key.parents

    def _visit(self, node: ir.Node) -> None:
        if node.op_type != "Shape":
            for value in node.inputs:
                self._readers_ahead[value] -= 1
        bodies = subgraphs(node)
        for body in bodies:
            self.visit_graph(body)
        is_plain = node.domain == "" and not bodies
        if not is_plain or self._context.why_must_stay(node) or not self._simplify(node):
            self._keep(node, is_pure=is_plain and node.op_type not in RANDOM_OPS)

    def _simplify(self, node: ir.Node) -> bool:
        """Returns whether the node is gone."""
        if len(node.outputs) == 1:
            if does_nothing(node, self._facts):  # case 1
                self._bypass(node, node.inputs[0], f"removed a {node.op_type} that does nothing")
                return True
            fact = self._facts[node.outputs[0]]
            if is_size(fact) and self._reuse_size(node, fact):  # case 2
                return True
            if node.op_type in ("Reshape", "Expand"):  # case 3
                make_target_constant(self._context, node)
        return self._share(node)  # case 4

    def _reuse_size(self, node: ir.Node, fact: Fact) -> bool:
        sizes = self._sizes
        if fact in sizes.computed:
            if is_op(node, "Constant") and not is_op(producer_of(sizes.computed[fact]), "Constant"):
                return False  # load-time inference may misread a computed one
            self._bypass(node, sizes.computed[fact], "reused an equal size")
            return True
        if fact.constant is not None or not self._edit.can_store(node.graph, ir.DataType.INT64):
            return False
        if is_op(node, "Identity") and node.outputs[0].is_graph_output():
            return False  # it would be needed all the same
        source = sizes.cheaper(node, fact)
        if source is None and is_op(node, "Shape") and self._is_only_measured(node.inputs[0]):
            source = sizes.without_tensor(node, fact)  # case 5
        if source is None:
            return False
        self._shape_only.add(source)
        sizes.note_computed(source, fact)
        self._bypass(node, source, "read a size from where it first appears")
        return True

    def _is_only_measured(self, value: ir.Value | None) -> bool:
        """Whether the node that makes a value could go, if nothing read the value's shape."""
        producer = producer_of(value)
        if producer is None:
            return False
        return not any(
            output.is_graph_output() or self._readers_ahead[output] or output in self._read
            for output in producer.outputs
        )

    def _bypass(self, node: ir.Node, source: ir.Value | None, message: str) -> None:
        assert source is not None
        (output,) = node.outputs
        self._readers_ahead[source] += self._readers_ahead[output]
        if output.is_graph_output():
            self._readers_ahead[source] += 1
        if self._edit.bypass(node, source):
            self._context.applied(node, message)

    def _share(self, node: ir.Node) -> bool:
        if not self._is_shape_work(node):
            return False
        first = self._node_by_key.setdefault(node_key(node, self._facts, self._context.model), node)
        if first is node or any(self._edit.is_used_by_name(value) for value in node.outputs):
            return False
        for old, new in zip(node.outputs, first.outputs):
            self._edit.replace(old, new)
        self._edit.remove(node)
        self._context.applied(node, "shared with an equal node")
        return True

    def _is_shape_work(self, node: ir.Node) -> bool:
        if node.op_type in NEVER_SHARED:
            return False
        makes_indices = all(self._facts[value].dtype in INTEGER_RANGES for value in node.outputs)
        return makes_indices or self._reads_no_data(node)

    def _reads_no_data(self, node: ir.Node) -> bool:
        model = self._context.model
        return all(
            value is None or value in self._shape_only or stored_tensor(value, model) is not None
            for value in node.inputs
        )

    def _keep(self, node: ir.Node, *, is_pure: bool) -> None:
        """Note what a node that stays reads and makes."""
        if is_op(node, "Shape", "Size") or (is_pure and self._reads_no_data(node)):
            self._shape_only.update(node.outputs)
        if not is_op(node, "Shape"):
            self._read.update(node.inputs)
        for value in node.outputs:
            fact = self._facts[value]
            self._sizes.note_tensor(value)
            if is_size(fact) and value.name:
                self._sizes.computed.setdefault(fact, value)
