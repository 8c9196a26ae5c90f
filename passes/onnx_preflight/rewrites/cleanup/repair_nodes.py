"""List the nodes in order, each under a name of its own."""

from __future__ import annotations

from onnx_preflight.rewrites.support import PassContext, RewritePass
from onnx_preflight.well_formed import (
    misplaced_nodes,
    repeated_names,
    sort_nodes,
    take_misplaced_as_read,
)


class RepairNodesPass(RewritePass):
    """Mend what converters leave behind, and runtimes refuse.

    1. A node is listed before one that it reads: sort the nodes. `load` has done so for a file.
    2. A node has the name of an earlier one of its graph: give it a suffix.
    """

    name = "repair-nodes"
    shares_facts = True

    def rewrite(self, context: PassContext) -> None:
        model = context.model
        misplaced = misplaced_nodes(model)
        if misplaced:
            sort_nodes(model)
            context.reanalyze()
        for node, value in (*take_misplaced_as_read(model), *misplaced):
            context.applied(node, f"listed it after the node that makes {value.name}")
        for node in list(repeated_names(model)):
            name = context.edit.names.fresh(str(node.name))
            context.applied(node, f"renamed to {name}: another node has its name", new_work=False)
            node.name = name
