"""Putting one branch of an If in the If's place."""

from __future__ import annotations

import onnx_ir as ir

from onnx_preflight.rewrites.support.editing import Editor


def inline_branch(edit: Editor, node: ir.Node, branch: ir.Graph) -> list[ir.Node]:
    """Replace an If by a branch, and return the nodes that moved out of it."""
    graph = node.graph
    assert graph is not None
    results, moved, stored = list(branch.outputs), list(branch), list(branch.initializers.values())
    # Other subgraphs may use the same names, which would now shadow these.
    named: list[ir.Value | ir.Node] = [*stored, *moved, *(v for n in moved for v in n.outputs)]
    for item in named:
        if item.name:
            item.name = edit.unshared_name(item.name)
    branch.outputs.clear()
    branch.initializers.clear()
    branch.remove(moved)
    for value in stored:
        if edit.holds_initializers(graph) or value.const_value is None:
            graph.initializers.add(value)
        else:
            constant = edit.insert(node, "Constant", [], value=value.const_value)
            value.replace_all_uses_with(constant)
            results = [constant if result is value else result for result in results]
    unnamed = [member for member in moved if not member.name]
    graph.insert_before(node, moved)
    for member in unnamed:
        member.name = ""
    for old, new in zip(node.outputs, results):
        if new.producer() in moved and old.is_graph_output() and not new.is_graph_output():
            new.name, old.name = old.name, edit.fresh_name("pf_unused")
            new.type, new.shape, new.doc_string = old.type, old.shape, old.doc_string
            new.metadata_props.update(old.metadata_props)
            old.replace_all_uses_with(new, replace_graph_outputs=True)
        else:
            edit.replace(old, new)
        edit.release(new)
    edit.remove(node)
    return moved
