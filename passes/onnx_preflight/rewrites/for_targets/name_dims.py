"""Name the inputs' dynamic dims that have no name."""

from __future__ import annotations

import re

import onnx_ir as ir

from onnx_preflight.dims import real_name
from onnx_preflight.rewrites.for_targets.base import TargetPass
from onnx_preflight.rewrites.support import PassContext
from onnx_preflight.targets import unnamed_axes


class NameDimsPass(TargetPass):
    """Give each a name of its own, such as `audio_1`. The model takes the same inputs."""

    name = "name-dims"

    def mend(self, context: PassContext, node: ir.Node) -> None:
        graph = context.model.graph
        for value in filter(None, node.inputs):
            if axes := unnamed_axes(value):
                taken = {
                    real_name(d) for v in (*graph.inputs, *graph.outputs) for d in v.shape or ()
                }
                names = {axis: _new_name(f"{value.name}_{axis}", taken) for axis in axes}
                _rename(context, value, names)
                context.applied(str(value.name), f"named its dims: {value.shape}")


def _new_name(stem: str, taken: set[str | None]) -> str:
    """A plain identifier, since such a runtime reads a name as an expression."""
    name = re.sub(r"\W|^(?=\d)", "_", stem, flags=re.ASCII)
    while name in taken:
        name += "_"
    return name


def _rename(context: PassContext, value: ir.Value, names: dict[int, str]) -> None:
    assert value.shape is not None
    shape = value.shape.copy()
    for axis, name in names.items():
        shape[axis] = name
    context.edit.annotate(value, None, shape)
