"""Nodes that must stay, because a runtime would act otherwise if it could infer more about them.

- After zero iterations, ONNX Runtime gives a Loop's scan output the dims that it inferred for the
  body's output, and 0 for the rest.
- Its load-time inference is stricter than its kernels. It refuses a model over sizes that clash in
  a branch that never runs, or in an empty operand of Concat, once it can see them.
- In opset 10 it gives a Slice with constant bounds its input's dim names, and then reuses a buffer
  of the wrong size. Inside a function no annotation can overrule that.
"""

from __future__ import annotations

from collections.abc import Mapping

import onnx_ir as ir

from onnx_preflight.analysis import Analysis
from onnx_preflight.graph import is_op, upstream
from onnx_preflight.rewrites.support.ort_quirks.disputes import disputed_nodes
from onnx_preflight.rewrites.support.ort_quirks.inference import inferred_shapes


def fragile_nodes(model: ir.Model, facts: Analysis) -> dict[ir.Node, ir.Node]:
    """Each node that must stay as it is, with the node that is the reason."""
    found: dict[ir.Node, ir.Node] = {}
    for reason in (*_open_loops(model, facts), *disputed_nodes(facts)):
        # An ambiguous Slice itself still needs its warning, and its other axes their rewrite.
        pending = list(reason.inputs if is_op(reason, "Slice") else reason.outputs)
        while pending:
            nodes = upstream(pending, skip=found)
            found |= dict.fromkeys(nodes, reason)
            called = (model.functions.get(node.op_identifier()) for node in nodes)
            pending = [
                value for function in called if function is not None for value in function.outputs
            ]
    return found


def why_fragile(reason: ir.Node) -> str:
    if is_op(reason, "Loop"):
        return (
            "what feeds this Loop stays: with no iteration, ONNX Runtime shapes its scan outputs "
            "by what it can infer; annotate them in the body to allow rewrites"
        )
    return "what feeds this node stays: made evident, its sizes could stop the model from loading"


def _open_loops(model: ir.Model, facts: Analysis) -> list[ir.Node]:
    at_risk = [loop for loop in facts.maybe_empty_loops if _hidden(loop, {}, facts)]
    inferred = inferred_shapes(model, set(model.graph)) if at_risk else {}
    return [loop for loop in at_risk if _hidden(loop, inferred, facts)]


def scan_outputs(loop: ir.Node) -> list[ir.Value]:
    return list(loop.attributes["body"].value.outputs[len(loop.inputs) - 1 :])


def _hidden(loop: ir.Node, inferred: Mapping[ir.Value, ir.Shape | None], facts: Analysis) -> bool:
    """Whether we know a rank or a size of a scan output that the runtime does not."""
    for value in scan_outputs(loop):
        dims, seen = facts[value].dims, inferred.get(value, value.shape)
        if dims is not None and seen is None:
            return True
        pairs = zip(dims or (), seen or ())
        if any(isinstance(dim, int) and not isinstance(stated, int) for dim, stated in pairs):
            return True
    return False
