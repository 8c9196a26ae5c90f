"""Do each piece of work on data once, or not at all."""

from __future__ import annotations

from collections import ChainMap
from collections.abc import Hashable

import onnx_ir as ir

from onnx_preflight.graph import is_op, root_graphs, subgraphs
from onnx_preflight.rewrites.cleanup.chains import Chains
from onnx_preflight.rewrites.cleanup.copies import remove_copy, remove_neutral
from onnx_preflight.rewrites.cleanup.slices import SliceJoiner
from onnx_preflight.rewrites.support import (
    NEVER_SHARED,
    PassContext,
    RewritePass,
    node_key,
)
from onnx_preflight.targets import feeds_quantizer


class SimplifyGraphPass(RewritePass):
    """Remove nodes that pass a value on, shorten chains, and share repeated nodes.

    1. An Identity, a Dropout that is not training, or float math such as `x * 1` goes.
    2. A chain of Transposes, of reshaping ops or of Concats becomes one node or none, and so does
       a Cast to a wider type and back. A Concat loses its empty operands. Transposes that undo
       each other across elementwise ops go. Slices on different axes become one.
    3. Of two equal nodes on the same operands, the second goes.

    Left alone: random ops, quantizers and what they match, custom ops, float16 math, the nodes
    that delay lazy weights, and those by which ONNX Runtime recognizes a transformer. Concats of
    data are not joined past seven operands, which WebGPU cannot bind.
    """

    name = "simplify-graph"
    shares_facts = True

    def rewrite(self, context: PassContext) -> None:
        simplifier = _GraphSimplifier(context)
        for root in root_graphs(context.model):
            simplifier.visit_graph(root)


class _GraphSimplifier:
    """One walk through the model, in order."""

    def __init__(self, context: PassContext) -> None:
        self._context = context
        self._chains, self._slices = Chains(context), SliceJoiner(context)
        self._node_by_key: ChainMap[Hashable, ir.Node] = ChainMap()
        # Nodes that feed no quantizer. Asking again is slow, as each share gives them more users.
        self._shareable: set[ir.Node] = set()

    def visit_graph(self, graph: ir.Graph) -> None:
        context = self._context
        if not context.may_edit(graph) or not context.facts.covers(graph):
            return
        self._node_by_key = self._node_by_key.new_child()
        for node in graph:
            bodies = subgraphs(node)
            for body in bodies:
                self.visit_graph(body)
            if not bodies and self._may_change(node):
                self._visit(node)
        self._node_by_key = self._node_by_key.parents

    def _may_change(self, node: ir.Node) -> bool:
        if node.domain != "" or not node.outputs or not node.inputs or node.inputs[0] is None:
            return False
        return not self._context.why_must_stay(node)

    def _visit(self, node: ir.Node) -> None:
        if node.op_type == "Slice":  # case 2
            self._slices.join(node)
        else:
            self._chains.shorten(node)
        if node.graph is not None and node.op_type not in NEVER_SHARED:  # case 3
            self._share(node)
        if node.graph is not None and is_op(node, "Add", "Div", "Mul", "Sub"):  # case 1
            remove_neutral(self._context, node)
        if node.graph is not None and is_op(node, "Identity", "Dropout"):  # case 1
            remove_copy(self._context, node)

    def _share(self, node: ir.Node) -> None:
        context, edit = self._context, self._context.edit
        if is_op(node, "Identity"):
            return
        first = self._node_by_key.setdefault(node_key(node, context.facts, context.model), node)
        if first is node or first.graph is None:
            return
        values = (*node.inputs, *node.outputs)
        if any(context.facts[value].dtype == ir.DataType.FLOAT16 for value in values):
            context.left(node, "it repeats a node, but float16 math may round otherwise if shared")
            return
        if feeds_quantizer(node) or (first not in self._shareable and feeds_quantizer(first)):
            context.left(node, "it repeats a node, but runtimes match each with its quantizer")
            return
        self._shareable.add(first)
        if len(node.outputs) == 1:
            if edit.bypass(node, first.outputs[0]):
                context.applied(node, "shared with an equal node")
        elif not any(map(edit.is_used_by_name, node.outputs)):
            for old, new in zip(node.outputs, first.outputs):
                edit.replace(old, new)
            edit.remove(node)
            context.applied(node, "shared with an equal node")
