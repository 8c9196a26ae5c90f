"""Recognizing 16-bit weights behind Casts."""

from __future__ import annotations

import onnx_ir as ir

from onnx_preflight.graph import is_op

NARROW_FLOATS = (ir.DataType.FLOAT16, ir.DataType.BFLOAT16)
WAIT_PREFIX = "pf_wait"  # names the Reshape that holds a lazy weight back

_MOVES = ("Transpose", "Reshape", "Flatten", "Squeeze", "Unsqueeze", "Identity")
_MAX_MOVES = 16
_SMALL_VECTOR_BYTES = 16 << 10


def behind_moves(value: ir.Value | None) -> tuple[ir.Value | None, list[ir.Node]]:
    """The value that this one is a rearrangement of, and the nodes in between, in order."""
    moves: list[ir.Node] = []
    while value and (move := value.producer()) and is_op(move, *_MOVES) and move.inputs:
        if len(moves) == _MAX_MOVES:
            return None, moves
        value, moves = move.inputs[0], [move, *moves]
    return value, moves


def is_wait(node: ir.Node) -> bool:
    return node.op_type == "Reshape" and (node.name or "").startswith(WAIT_PREFIX)


def is_small_vector(tensor: ir.TensorProtocol) -> bool:
    """Whether a weight is like a bias: too small for its Cast to be worth delaying."""
    return sum(dim > 1 for dim in tensor.shape.numpy()) < 2 and tensor.nbytes < _SMALL_VECTOR_BYTES
