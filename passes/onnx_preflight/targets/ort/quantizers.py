"""ONNX Runtime's quantizers change some initializers in place, whoever else reads them."""

from __future__ import annotations

import onnx_ir as ir

from onnx_preflight.analysis import is_sentinel
from onnx_preflight.graph import is_op

# Runtimes match each of these with one neighbour, so exporters repeat them on purpose.
QUANTIZERS = {"DequantizeLinear", "DynamicQuantizeLinear", "QuantizeLinear"}
# ONNX Runtime's quantizers fail in these two modes on any tensor that a Gather and a MatMul share.
TIED_WEIGHT_WARNING = (
    "ONNX Runtime can no longer quantize this model statically per channel, "
    "nor its Gathers to 4 bits"
)


def is_changed_in_place(user: ir.Node, index: int) -> bool:
    """Whether a quantizer takes this operand for the node's own, and would change it for others.

    It transposes some weights, and scales a bias for the first node alone.
    """
    is_bias = index == 2 and is_op(user, "Conv", "ConvTranspose", "Gemm")
    return is_bias or is_transposed_in_place(user, index)


def is_transposed_in_place(user: ir.Node, index: int) -> bool:
    """Whether this operand is a weight of an LSTM, or that of a Gemm with `transB`."""
    if index == 1 and is_op(user, "Gemm"):
        transposes = user.attributes.get("transB")
        return transposes is not None and transposes.value != 0
    return index in (1, 2) and is_op(user, "LSTM")


def weight_roles(value: ir.Value) -> frozenset[tuple[str, int]]:
    """Each (op, operand) by which a quantizable op reads a weight. Each is quantized its way."""
    ops = ("Conv", "ConvTranspose", "Gather", "Gemm", "MatMul")
    return frozenset((user.op_type, index) for user, index in value.uses() if is_op(user, *ops))


def shields_weight(node: ir.Node) -> bool:
    """Whether a node is an Identity that keeps a quantizer from changing a shared weight."""
    source = node.inputs[0] if is_op(node, "Identity") and node.inputs else None
    if source is None or not source.is_initializer():
        return False
    own = weight_roles(node.outputs[0])
    if own and len(source.shape or ()) > 1:
        copies = [user.outputs[0] for user in source.consumers() if is_op(user, "Identity")]
        if any(weight_roles(value) - own for value in (source, *copies)):
            return True
    uses = node.outputs[0].uses()
    return any(is_transposed_in_place(*use) for use in uses) and len(source.uses()) + len(uses) > 2


def feeds_quantizer(node: ir.Node) -> bool:
    """Whether a runtime may match the node with a QuantizeLinear that must be its only user."""
    return any(is_op(use.node, "QuantizeLinear") for value in node.outputs for use in value.uses())


def inferable_reversal(dim: int) -> tuple[int, int] | None:
    """The start and end that reverse a whole static axis, unless they would be huge.

    The symbolic inference on which the quantizer relies adds the dim twice to a negative end, and
    clamps both bounds to [0, dim]. It finds no element between -1 and `-dim - 1`, and all between
    `dim` and `-2 * dim`. Runtimes clamp both pairs to the same.
    """
    return None if is_sentinel(2 * dim) else (dim, -2 * dim)
