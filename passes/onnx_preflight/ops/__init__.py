"""What an op's operands mean, and how a node is written for an opset.

Each reading is tested against the kernel over all small operands, in `tests/ops/`.
"""

from onnx_preflight.ops.building import (
    AttributeValue,
    alone,
    for_opset,
    identity_takes_containers,
    integer_extreme,
    takes_type,
)
from onnx_preflight.ops.operands import (
    DATA_TYPES,
    REDUCTIONS,
    Operands,
    expect,
    is_given,
    normalized,
)
from onnx_preflight.ops.readings import (
    pad_amounts,
    pad_mode,
    permutation,
    reduced_axes,
    reshape_operands,
    slice_axes,
    squeezed_axes,
    unsqueezed_axes,
)

__all__ = [
    "DATA_TYPES",
    "REDUCTIONS",
    "AttributeValue",
    "Operands",
    "alone",
    "expect",
    "for_opset",
    "identity_takes_containers",
    "integer_extreme",
    "is_given",
    "normalized",
    "pad_amounts",
    "pad_mode",
    "permutation",
    "reduced_axes",
    "reshape_operands",
    "slice_axes",
    "squeezed_axes",
    "takes_type",
    "unsqueezed_axes",
]
