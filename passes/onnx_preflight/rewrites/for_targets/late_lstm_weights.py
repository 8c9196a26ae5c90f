"""Keep a converter from seeing an LSTM's weights as constants."""

from __future__ import annotations

import onnx_ir as ir

from onnx_preflight.rewrites.for_targets.base import TargetPass
from onnx_preflight.rewrites.support import PassContext

_RECURRENCE = 2
_USUAL = ("Sigmoid", "Tanh", "Tanh")


class LateLstmWeightsPass(TargetPass):
    """Fetch the recurrent weights at run time, so that a converter cannot unroll the LSTM.

    They are `R[[sum < sum]]`, where `sum` is that of the input. No number is less than itself, and
    R has one direction, so that is R.
    """

    name = "late-lstm-weights"

    def mend(self, context: PassContext, node: ir.Node) -> None:
        edit, call = context.edit, context.facts.call(node)
        if call.dtype() != ir.DataType.FLOAT or (call.fact(_RECURRENCE).dims or ())[:1] != (1,):
            context.left(node, "it is not a float32 LSTM of one direction")
            return
        if tuple(call.attr("activations", _USUAL)) != _USUAL:
            context.left(node, "MNN ignores the activations of an LSTM whose weights come late")
            return
        total = edit.insert(node, "ReduceSum", node.inputs[:1], keepdims=0)
        never = edit.insert(node, "Less", [total, total])
        zero = edit.insert(node, "Cast", [never], to=ir.DataType.INT64)
        index = edit.insert(node, "Unsqueeze", [zero], axes=[0])
        weights = edit.insert(node, "Gather", [node.inputs[_RECURRENCE], index])
        edit.set_input(node, _RECURRENCE, weights)
        context.applied(node, "made its recurrent weights wait for its input")
