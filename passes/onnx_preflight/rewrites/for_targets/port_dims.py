"""Name the dims of inputs and outputs in the way that a runtime with symbolic shapes needs."""

from __future__ import annotations

import re

import onnx_ir as ir

from onnx_preflight.dims import real_name
from onnx_preflight.rewrites.for_targets.base import TargetPass
from onnx_preflight.rewrites.support import PassContext
from onnx_preflight.targets import unnamed_axes, unproven_names


class PortDimsPass(TargetPass):
    """Change dim names alone, and never what a port takes or gives.

    1. A dynamic dim of an input that has no name gets one of its own, such as `audio_1`.
    2. A dim of an output loses its name, unless it is the input dim of that name.
    """

    name = "port-dims"

    def mend(self, context: PassContext, node: ir.Node) -> None:
        graph = context.model.graph
        for value in filter(None, node.inputs):
            if axes := unnamed_axes(value):  # case 1
                taken = {
                    real_name(d) for v in (*graph.inputs, *graph.outputs) for d in v.shape or ()
                }
                names = {axis: _new_name(f"{value.name}_{axis}", taken) for axis in axes}
                _rename(context, value, names)
                context.applied(str(value.name), f"named its dims: {value.shape}")
        for value in node.outputs:
            if axes := unproven_names(value, context.facts[value]):  # case 2
                old = value.shape
                _rename(context, value, dict.fromkeys(axes))
                context.applied(str(value.name), f"{old} is now {value.shape}")


def _new_name(stem: str, taken: set[str | None]) -> str:
    """A plain identifier, since such a runtime reads a name as an expression."""
    name = re.sub(r"\W|^(?=\d)", "_", stem, flags=re.ASCII)
    while name in taken:
        name += "_"
    return name


def _rename(context: PassContext, value: ir.Value, names: dict[int, str] | dict[int, None]) -> None:
    assert value.shape is not None
    shape = value.shape.copy()
    for axis, name in names.items():
        shape[axis] = name
    context.edit.annotate(value, None, shape)
