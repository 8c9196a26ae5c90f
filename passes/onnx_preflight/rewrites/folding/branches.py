"""Putting one branch of an If in the If's place."""

from __future__ import annotations

import onnx_ir as ir

from onnx_preflight.rewrites.support import Editor


def inline_branch(edit: Editor, node: ir.Node, branch: ir.Graph) -> list[ir.Node]:
    """Replace an If by the branch that it always takes, and return the nodes that moved out."""
    graph = node.graph
    assert graph is not None
    results = list(branch.outputs)
    moved = list(branch)
    initializers = list(branch.initializers.values())

    # Other subgraphs may use the same names, which would now shadow these.
    named: list[ir.Value | ir.Node] = [*initializers, *moved]
    named += [value for member in moved for value in member.outputs]
    for item in named:
        if item.name:
            item.name = edit.names.unshared(item.name)
    branch.outputs.clear()
    branch.initializers.clear()
    branch.remove(moved)

    for value in initializers:
        if edit.holds_initializers(graph) or value.const_value is None:
            graph.initializers.add(value)
        else:
            constant = edit.insert(node, "Constant", [], value=value.const_value)
            edit.redirect(value, constant)
            results = [constant if result is value else result for result in results]
    unnamed = [member for member in moved if not member.name]
    graph.insert_before(node, moved)
    for member in unnamed:  # onnx-ir has just made up names for them
        member.name = ""

    for old, new in zip(node.outputs, results):
        if old.is_graph_output() and new.producer() in moved and not new.is_graph_output():
            edit.replace_output(old, new)  # which saves an Identity
        else:
            edit.replace(old, new)
        edit.release(new)
    edit.remove(node)
    return moved
