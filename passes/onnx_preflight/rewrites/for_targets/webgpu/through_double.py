"""Keep a GatherND or a ScatterND off a device that has no int64."""

from __future__ import annotations

import onnx_ir as ir

from onnx_preflight.rewrites.for_targets.base import TargetPass
from onnx_preflight.rewrites.support import PassContext


class ThroughDoublePass(TargetPass):
    """Run a GatherND or a ScatterND on a stand-in for its data: each element's position.

    Positions are int64, which only the CPU has. A plain Gather then fetches the elements. No
    float64 is used, since the build `onnxruntime-web/webgpu` lacks it.

    1. `GatherND(x, i)` is `flat(x)[GatherND(positions(x), i)]`.
    2. `ScatterND(x, i, u)` picks from `flat(x)` and `flat(u)` joined, in the same way.

    Left alone: a ScatterND with a reduction, and float16.
    """

    name = "through-double"

    def mend(self, context: PassContext, node: ir.Node) -> None:
        call, edit, graph = context.facts.call(node), context.edit, node.graph
        if call.attr("reduction", "none") != "none":
            context.left(node, "it has a reduction, so it does not just copy elements")
            return
        if not self.may_change_form(context, node):
            return

        def op(op_type: str, *inputs: ir.Value | None, **attributes: int) -> ir.Value:
            return edit.insert(node, op_type, inputs, **attributes)

        operands, flat = list(node.inputs), []
        start, one = edit.integers(graph, 0), edit.integers(graph, 1)
        for index in range(0, len(operands), 2):  # the data, and any updates
            data = operands[index]
            # A 0 in a Reshape's target copies a dim, and Expand turns a 1 into that 0.
            shape = op("Shape", data)
            filled = op("Where", op("Less", shape, one), one, shape)
            count = op("ReduceProd", filled, keepdims=0)
            positions = op("Range", start, op("Add", start, count), one)
            operands[index] = op("Expand", op("Reshape", positions, filled), shape)
            flat.append(op("Reshape", data, edit.integers(graph, [-1])))
            start = op("Size", data)
        chosen = op(node.op_type, *operands, **{name: call.attr(name) for name in node.attributes})
        context.applied(node, "now picks int64 positions, so that it runs on the CPU")
        elements = flat[0] if len(flat) == 1 else op("Concat", *flat, axis=0)
        edit.become(node, "Gather", [elements, chosen])
