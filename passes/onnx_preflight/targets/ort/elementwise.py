"""When an elementwise op may be moved or dropped, with the same bits and the same fusions."""

from __future__ import annotations

import math

import numpy as np
import onnx_ir as ir
from numpy.typing import NDArray

from onnx_preflight.analysis import Fact
from onnx_preflight.graph import is_op, producer_of

MAX_OPERAND_ELEMENTS = 2**14  # of a bias or a scale; a larger constant is not read
_TYPES = (ir.DataType.FLOAT, ir.DataType.DOUBLE)
_ONE_ANSWER = frozenset(
    {"Abs", "Add", "Ceil", "Clip", "Div", "Floor", "LeakyRelu", "Mul", "Neg", "PRelu", "Relu"}
    | {"Round", "Sign", "Sub"}
)
_APPROXIMATED = frozenset(
    {"Celu", "Cos", "Elu", "Erf", "Exp", "Gelu", "HardSigmoid", "HardSwish", "Log", "Mish"}
    | {"Reciprocal", "Selu", "Sigmoid", "Sin", "Softplus", "Softsign", "Sqrt", "Tanh"}
)
_WIDEST_VECTOR = 16  # floats, in AVX-512
# Adding +0.0 is not among them: it turns -0.0 into +0.0.
_NEUTRAL = {
    ("Add", 0): -0.0, ("Add", 1): -0.0, ("Sub", 1): 0.0,
    ("Mul", 0): 1.0, ("Mul", 1): 1.0, ("Div", 1): 1.0,
}  # fmt: skip


def ignores_order(node: ir.Node, result: Fact) -> bool:
    """Whether each element gets the same bits wherever it stands in the tensor.

    A kernel computes the elements after the last whole vector with scalar code, which for an Elu
    or a Log rounds differently. Such an op qualifies only if no elements are left over.
    """
    if node.domain != "" or result.dtype not in _TYPES or result.dims is None:
        return False
    if node.op_type in _APPROXIMATED:
        return math.prod(dim for dim in result.dims if isinstance(dim, int)) % _WIDEST_VECTOR == 0
    return node.op_type in _ONE_ANSWER


def may_be_neutral(node: ir.Node, index: int, operand: Fact) -> bool:
    """Whether a constant operand is worth reading for `is_neutral`."""
    is_small = isinstance(operand.count, int) and operand.count <= MAX_OPERAND_ELEMENTS
    return (node.op_type, index) in _NEUTRAL and operand.dtype in _TYPES and is_small


def is_neutral(node: ir.Node, index: int, array: NDArray[np.generic]) -> bool:
    """Whether the node leaves each element of its other operand as it is, as `x * 1` does."""
    return array.tobytes() == np.full_like(array, _NEUTRAL[node.op_type, index]).tobytes()


def may_be_normalized(value: ir.Value | None) -> bool:
    """Whether a value may come from a normalization, which is fused only with its scale."""
    while (node := producer_of(value)) is not None and is_op(node, "Cast", "Reshape"):
        value = node.inputs[0]
    return is_op(node, "Div", "InstanceNormalization", "Mul")
