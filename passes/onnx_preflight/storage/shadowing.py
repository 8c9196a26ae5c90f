"""An initializer in one branch of an If, with the name of an outer value that the other reads.

ONNX Runtime then feeds the outer value to both branches, unless its optimizer has already folded
the inner one. So the model has no one meaning that a rewrite could keep.
"""

from __future__ import annotations

import onnx_ir as ir

from onnx_preflight.errors import InputError
from onnx_preflight.graph import all_nodes, captured_values, label, stored_tensor, subgraphs
from onnx_preflight.storage.tensors import equal_tensors


def refuse_shadowed_reads(model: ir.Model) -> None:
    """Raise an InputError at the first such initializer that is no copy of the outer value."""
    for node in all_nodes(model):
        branches = subgraphs(node)
        if len(branches) < 2:
            continue
        inner = [value for branch in branches for value in branch.initializers.values()]
        outer = {value.name: value for value in captured_values(node)} if inner else {}
        for value in inner:
            if value.name in outer and not _are_copies(value, outer[value.name], model):
                raise InputError(
                    f"in {label(node)}, {value.name} is an initializer of one branch and an outer "
                    "value that the other reads, and runtimes mix up the two; rename one"
                )


def _are_copies(a: ir.Value, b: ir.Value, model: ir.Model) -> bool:
    ours, theirs = stored_tensor(a, model), stored_tensor(b, model)
    return ours is not None and theirs is not None and bool(equal_tensors({a: ours, b: theirs}))
