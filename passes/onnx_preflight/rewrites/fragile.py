"""Nodes whose results depend on how much a runtime can infer about them.

After zero iterations, ONNX Runtime gives a Loop's scan output the dims that it inferred for the
body's output, and 0 for the rest. Making one more dim evident would change that result.
"""

from __future__ import annotations

import onnx_ir as ir
from onnx_ir.passes.common import ShapeInferencePass

from onnx_preflight.analysis import Analysis
from onnx_preflight.graph import all_nodes, is_op, upstream


def fragile_nodes(model: ir.Model, facts: Analysis) -> dict[ir.Node, ir.Node]:
    """Each node that must stay as it is, with the Loop that is the reason."""
    at_risk = [loop for loop in facts.maybe_empty_loops if _hidden(loop, loop, facts)]
    if not at_risk:
        return {}
    inferred = model.clone()
    twins = dict(zip(all_nodes(model), all_nodes(inferred)))
    ShapeInferencePass(check_type=False, strict_mode=False, data_prop=False)(inferred)
    found: dict[ir.Node, ir.Node] = {}
    for loop in at_risk:
        if is_op(twins.get(loop), "Loop") and _hidden(loop, twins[loop], facts):
            found |= dict.fromkeys(upstream(loop.outputs), loop)
    return found


def scan_outputs(loop: ir.Node) -> list[ir.Value]:
    return list(loop.attributes["body"].as_graph().outputs[len(loop.inputs) - 1 :])


def _hidden(loop: ir.Node, annotated: ir.Node, facts: Analysis) -> bool:
    """Whether we know a rank or a size of a scan output that the annotations do not state."""
    for value, twin in zip(scan_outputs(loop), scan_outputs(annotated)):
        dims = facts[value].dims
        if dims is not None and twin.shape is None:
            return True
        pairs = zip(dims or (), twin.shape or ())
        if any(isinstance(dim, int) and not isinstance(stated, int) for dim, stated in pairs):
            return True
    return False
