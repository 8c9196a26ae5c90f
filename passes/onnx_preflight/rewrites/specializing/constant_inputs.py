"""Turning inputs of the model into constants."""

from __future__ import annotations

from collections.abc import Mapping

import onnx_ir as ir

from onnx_preflight.analysis import analyze, first_failure
from onnx_preflight.errors import InputError
from onnx_preflight.rewrites.specializing.hidden_inputs import hide_inputs
from onnx_preflight.rewrites.support import PassContext


def make_constant(
    context: PassContext, tensors: Mapping[ir.Value, ir.TensorProtocol], condition: str
) -> None:
    """Store these tensors in the inputs' place, unless the model is then proven to fail.

    Args:
        condition: What the user asked for, for the error.
    """
    model, graph = context.model, context.model.graph
    inputs, defaults = list(graph.inputs), {value: value.const_value for value in tensors}
    for value, tensor in tensors.items():
        value.const_value = tensor
        graph.initializers.add(value)
    if model.ir_version >= 4:  # before that, every constant is listed as an input
        graph.inputs[:] = [value for value in inputs if value not in tensors]

    facts = analyze(model)
    if failure := first_failure(facts):
        graph.inputs[:] = inputs
        for value, default in defaults.items():
            if default is None:
                del graph.initializers[str(value.name)]
            value.const_value = default
        raise InputError(f"the model cannot run with {condition}: {failure}; set other values")

    context.reanalyze()
    hide_inputs(context, list(tensors), facts)
    for value, tensor in tensors.items():
        context.edit.annotate(value, tensor.dtype, ir.Shape(tensor.shape.numpy()))
        context.edit.release(value)
    context.reanalyze()
