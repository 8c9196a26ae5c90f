"""An input that is also an output is declared twice, and onnx-ir keeps only the second."""

from __future__ import annotations

import onnx


def declare_outputs_as_inputs(graph: onnx.GraphProto) -> None:
    """Give each such output its input's type, which is the one that a runtime goes by."""
    inputs = {given.name: given for given in graph.input if given.type.WhichOneof("value")}
    for output in graph.output:
        if output.name in inputs:
            output.ClearField("type")
            output.MergeFrom(inputs[output.name])
