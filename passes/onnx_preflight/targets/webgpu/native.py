"""What the native backend gets wrong: `onnxruntime-web/webgpu`, which Transformers.js imports."""

from __future__ import annotations

import onnx_ir as ir

from onnx_preflight.analysis import Analysis, Call
from onnx_preflight.targets.target import Hazard
from onnx_preflight.targets.webgpu.kernels import on_device

_TITLE = "the native WebGPU backend"
_MISSING_TYPES = {ir.DataType[name] for name in ("BFLOAT16", "DOUBLE", "INT16", "STRING", "UINT16")}


def _reads_channels_in_threes(call: Call) -> bool:
    """The kernel then takes four filters at a time, and finds only the first three channels."""
    filters, channels, *kernel = call.shape(1, min_rank=3)
    if not isinstance(filters, int) or not isinstance(channels, int) or len(kernel) > 2:
        return False
    is_unpadded = not any(call.ints_attr("pads"))
    is_pointwise = set(kernel) | set(call.ints_attr("strides")) == {1}
    is_matmul = is_unpadded and is_pointwise
    in_threes = channels > 3 and channels % 3 == 0 and channels % 4 != 0
    return in_threes and filters % 4 == 0 and call.int_attr("group", 1) == 1 and not is_matmul


def _has_missing_type(node: ir.Node, facts: Analysis) -> bool:
    if node.op_type in ("Constant", "Identity", "Shape"):
        return False
    return any(facts[value].dtype in _MISSING_TYPES for value in (*node.inputs, *node.outputs))


NATIVE_HAZARDS = (
    Hazard(
        name="channels-in-threes",
        ops=("Conv",),
        spot=on_device(_reads_channels_in_threes),
        message=f"in {_TITLE}, a Conv is silently wrong if its input channels are a multiple of 3 "
        "but not of 4, and its filters a multiple of 4",
        rewrite="spare-filter",
    ),
    Hazard(
        name="missing-type",
        confirm=_has_missing_type,
        message=f"{_TITLE} is built without float64, bfloat16, 16-bit integers and strings, and "
        "this {op} has one of them",
        fix="Export the model in float32 and int32.",
    ),
    Hazard(
        name="classical-op",
        spot=lambda call: call.node.domain == "ai.onnx.ml",
        message=f"{_TITLE} is built without {{op}} and the rest of ai.onnx.ml",
        fix="Such a model gains nothing from a GPU; use --target web.",
    ),
)
