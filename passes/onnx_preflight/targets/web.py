"""onnxruntime-web on WebAssembly. Its kernels are ONNX Runtime's own, so little differs."""

from __future__ import annotations

import json
from collections.abc import Sequence

import onnx_ir as ir

from onnx_preflight.analysis import Call
from onnx_preflight.graph import is_op
from onnx_preflight.targets.common_hazards import default_inputs
from onnx_preflight.targets.hosts import NODE
from onnx_preflight.targets.releases import RELEASES
from onnx_preflight.targets.target import DRIVERS, Hazard, Target

_TYPE_NAMES = (
    "BOOL STRING FLOAT16 FLOAT DOUBLE INT4 UINT4 INT8 UINT8 INT16 UINT16 INT32 UINT32 INT64 UINT64"
)
_JAVASCRIPT_TYPES = {ir.DataType[name] for name in _TYPE_NAMES.split()}


def _has_foreign_port(call: Call) -> bool:
    """Whether a node reads an input or gives an output that JavaScript has no tensor for."""
    node = call.node
    ports = [v for v in node.inputs if v and v.is_graph_input() and not v.is_initializer()]
    ports += [value for value in node.outputs if value.is_graph_output()]
    return any(
        not isinstance(port.type, ir.TensorType) or port.dtype not in _JAVASCRIPT_TYPES
        for port in ports
        # Of all graphs, only the model's own has opset imports and is no function.
        if port.type is not None and port.graph is not None and port.graph.opset_imports
    )


def _is_fused_with_its_target(call: Call) -> bool:
    target = call.node.inputs[1] if call.has(1) else None
    stated = call.node.outputs[0].shape  # the optimizer fuses only where that is known
    if target is None or call.fact(1).constant is not None or not (stated and stated.is_static()):
        return False
    return is_op(target.producer(), "Reshape") and len(target.uses()) == 1


def external_data_line(names: Sequence[str]) -> str:
    quoted = [json.dumps(name, ensure_ascii=False) for name in names]
    return f"externalData: [{', '.join(f'{{ path: {name}, data: {name} }}' for name in quoted)}]"


WEB_HAZARDS = (
    default_inputs("onnxruntime-web"),
    Hazard(
        name="reshaped-target",
        ops=("Reshape",),
        spot=_is_fused_with_its_target,
        message="onnxruntime-web may fuse this Reshape with the one that makes its target, and "
        "then refuses the model",
        certain=False,
        fix='Create the session with `graphOptimizationLevel: "disabled"`.',
    ),
    Hazard(
        name="port-type",
        spot=_has_foreign_port,
        message="onnxruntime-web cannot pass a sequence, a map, bfloat16 or float8, "
        "and this {op} has one as an input or output of the model",
        fix="Export the model with plain tensors at its edges.",
    ),
)

WEB = Target(
    name="web",
    title="onnxruntime-web",
    hazards=WEB_HAZARDS,
    backends={"WebAssembly": DRIVERS / "web.py"},
    missing=NODE.missing,
    release=RELEASES["1.31"],
    static_shapes=False,
    runs_loops=True,
    data_files_line=external_data_line,
)
