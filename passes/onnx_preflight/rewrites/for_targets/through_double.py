"""Keep a node off a device by giving it a type that the device lacks."""

from __future__ import annotations

import onnx_ir as ir

from onnx_preflight.rewrites.for_targets.base import TargetPass
from onnx_preflight.rewrites.support import PassContext

_DOUBLE = ir.DataType.DOUBLE


class ThroughDoublePass(TargetPass):
    """Run a GatherND or a ScatterND on doubles, which only the CPU has.

    These ops copy elements, and a double holds every float and int32, so nothing is rounded.
    """

    name = "through-double"

    def mend(self, context: PassContext, node: ir.Node) -> None:
        call, edit = context.facts.call(node), context.edit
        dtype = call.dtype()
        if dtype not in (ir.DataType.FLOAT, ir.DataType.INT32):
            context.left(node, "only float and int32 go through double and back unchanged")
        elif call.attr("reduction", "none") != "none":
            context.left(node, "its reduction would round differently in double")
        else:
            assert dtype is not None
            inputs = [
                edit.insert_once(node, "Cast", [value], to=_DOUBLE.value) if index != 1 else value
                for index, value in enumerate(filter(None, node.inputs))
            ]
            attributes = {name: call.attr(name) for name in node.attributes}
            context.applied(node, "now copies doubles, so that it runs on the CPU")
            copied = edit.insert(node, node.op_type, inputs, **attributes)
            edit.become(node, "Cast", [copied], to=dtype.value)
