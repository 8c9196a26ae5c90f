"""Computing one node on constants with ONNX Runtime, for math that has no one right answer."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np
import onnx_ir as ir
from numpy.typing import NDArray

from onnx_preflight import runtime
from onnx_preflight.analysis import FLOAT_BITS, INTEGER_RANGES, Analysis, can_evaluate
from onnx_preflight.graph import subgraphs
from onnx_preflight.ops import alone
from onnx_preflight.rewrites.support import NEVER_SHARED

# A MatMul or a Conv takes more than linear time, so large tensors go only through these.
_LINEAR = frozenset(
    {"Atan", "Cos", "Erf", "Exp", "Log", "Pow", "ReduceMean", "ReduceSum"}
    | {"Sigmoid", "Sin", "Softmax", "Tan", "Tanh"}
)
_MAX_OPERAND_BYTES = 2**20


def is_float_math(node: ir.Node, facts: Analysis) -> bool:
    """Whether a standard node works on float32 or float64, and gives the same in every run."""
    if node.domain != "" or node.op_type in NEVER_SHARED or subgraphs(node):
        return False
    if any(attr.is_ref() for attr in node.attributes.values()):
        return False
    types = {facts[value].dtype for value in (*node.inputs, *node.outputs) if value is not None}
    return bool(types & FLOAT_BITS.keys()) and types <= {*FLOAT_BITS, *INTEGER_RANGES}


def run_in_runtime(
    node: ir.Node, opset: int, arrays: Sequence[NDArray[np.generic] | None]
) -> NDArray[np.generic] | None:
    """A node's only result, where an omitted operand is None. None if it cannot be had."""
    feed = {f"x{i}": np.asarray(x, order="C") for i, x in enumerate(arrays) if x is not None}
    is_linear = node.op_type in _LINEAR or can_evaluate(node)
    if not is_linear and any(array.nbytes > _MAX_OPERAND_BYTES for array in feed.values()):
        return None
    inputs = {
        name: ir.val(name, ir.DataType.from_numpy(array.dtype), array.shape)
        for name, array in feed.items()
    }
    operands = [inputs.get(f"x{index}") for index in range(len(arrays))]
    return runtime.run_constant_node(alone(node, operands, {"": opset}), feed)
