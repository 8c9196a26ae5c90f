"""Delete what no output depends on."""

from __future__ import annotations

import itertools

import onnx_ir as ir

from onnx_preflight.graph import is_fixed_initializer, nested_graphs
from onnx_preflight.rewrites.support import PassContext, RewritePass, mend_oversized_constants
from onnx_preflight.well_formed import unused_opsets


class RemoveUnusedPass(RewritePass):
    """Remove the nodes, weights, functions and opset imports that nothing uses.

    Left alone: the model's inputs with their defaults, a node's unused optional outputs, nodes
    that have no output at all, and the tensors that quantization annotations name.
    """

    # onnx-ir's passes for this also drop optional outputs, which can select another kernel.
    name = "remove-unused"
    shares_facts = True

    def rewrite(self, context: PassContext) -> None:
        mend_oversized_constants(context)  # from nodes that an earlier tool has left unused
        graphs = list(context.edit.graphs)
        # Inner graphs first, since they may be the last to read a value of an outer one.
        for graph in reversed(graphs):
            _remove_nodes(context, graph)
        if context.changes:
            context.reanalyze()  # the facts may rest on what the removed nodes required
        for graph in context.edit.graphs:
            _remove_weights(context, graph)
        _remove_functions(context)
        _remove_opsets(context)


def _is_unused(context: PassContext, value: ir.Value) -> bool:
    return not (value.uses() or value.is_graph_output() or context.edit.is_parameter(value))


def _remove_nodes(context: PassContext, graph: ir.Graph) -> None:
    for node in reversed(graph):
        if node.outputs and all(_is_unused(context, value) for value in node.outputs):
            context.applied(node, "removed: nothing uses its result")
            context.edit.remove(node)


def _remove_weights(context: PassContext, graph: ir.Graph) -> None:
    for name, value in graph.initializers.items():
        if is_fixed_initializer(value, context.model) and _is_unused(context, value):
            is_fed_by_owner = value.is_graph_input() and graph is not context.model.graph
            if not is_fed_by_owner:
                context.applied(name, "removed an unused weight")
                context.edit.release(value)


def _remove_functions(context: PassContext) -> None:
    functions = context.model.functions
    if not functions:
        return
    unused = dict(functions)
    pending = [context.model.graph]
    while pending:
        for node in itertools.chain.from_iterable(nested_graphs(pending.pop())):
            if (called := unused.pop(node.op_identifier(), None)) is not None:
                pending += [called.graph, *_default_graphs(called)]
    for identifier, function in unused.items():
        context.applied(function.name, "removed an unused function")
        del functions[identifier]


def _remove_opsets(context: PassContext) -> None:
    for domain in unused_opsets(context.model):
        context.applied(domain, "removed an unused opset import")
        del context.model.opset_imports[domain]


def _default_graphs(function: ir.Function) -> list[ir.Graph]:
    defaults = (attr.value for attr in function.attributes.values())
    return [value for value in defaults if isinstance(value, ir.Graph)]
