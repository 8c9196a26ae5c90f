"""Recognizing 16-bit weights behind Casts, and those that were made lazy."""

from __future__ import annotations

import math

import onnx_ir as ir

from onnx_preflight.analysis.call import RULES, Call, Frame
from onnx_preflight.analysis.facts import UNKNOWN, Fact
from onnx_preflight.analysis.rules import tensor_fact
from onnx_preflight.graph import constant_tensor, is_op, opset_versions, producer_of, stored_tensor
from onnx_preflight.ops import expect, is_given

NARROW_FLOATS = (ir.DataType.FLOAT16, ir.DataType.BFLOAT16)

_MOVES = ("Transpose", "Reshape", "Flatten", "Squeeze", "Unsqueeze", "Identity")
_MAX_MOVES = 16
_SMALL_VECTOR_BYTES = 16 << 10


def behind_moves(value: ir.Value | None) -> tuple[ir.Value | None, list[ir.Node]]:
    """The value that this one is a rearrangement of, and the nodes in between, in order."""
    moves: list[ir.Node] = []
    while True:
        move = producer_of(value)
        if move is None or not is_op(move, *_MOVES) or not move.inputs:
            return value, moves
        if len(moves) == _MAX_MOVES:
            return None, moves
        moves.insert(0, move)
        value = move.inputs[0]


def moved_dims(
    model: ir.Model, move: ir.Node, dims: tuple[int, ...]
) -> tuple[Call, tuple[int, ...]]:
    """One of those nodes applied to a weight of these dims, without an analysis of the model.

    Raises `Unknown` unless its other operands are constant and suit the dims.
    """

    def constant(value: ir.Value) -> Fact:
        node = value.producer()
        tensor = stored_tensor(value, model) if node is None else constant_tensor(node)
        return UNKNOWN if tensor is None else tensor_fact(tensor)

    expect(not any(attr.is_ref() for attr in move.attributes.values()))
    inputs = [Fact(dims=dims), *(None if v is None else constant(v) for v in move.inputs[1:])]
    call = Call(move, inputs, Frame(opset_versions(model.graph)))
    result = RULES["", move.op_type](call)
    assert isinstance(result, Fact)
    expect(result.count == math.prod(dims))
    return call, result.dims or ()


def is_small_vector(tensor: ir.TensorProtocol) -> bool:
    """Whether a weight is like a bias: too small for its Cast to be worth delaying."""
    long_axes = sum(dim > 1 for dim in tensor.shape.numpy())
    return long_axes < 2 and tensor.nbytes < _SMALL_VECTOR_BYTES


def is_lazy_weight_gate(node: ir.Node) -> bool:
    """Whether a node is the Reshape that delays a lazy weight until an activation exists.

        flag = Cast<INT64>(Cast<BOOL>(ReduceSum(activation)))
        held = Reshape(weight, flag * dims)

    The flag is a scalar 0 or 1, and `dims` are the 16-bit weight's own. The target is therefore
    `dims` or all zeros, and a zero copies a dim: either way, `held` is the weight.
    """
    if not is_op(node, "Reshape") or len(node.inputs) != 2 or not _is_off(node, "allowzero"):
        return False
    product = producer_of(node.inputs[1])
    if product is None or not is_op(product, "Mul") or len(product.inputs) != 2:
        return False
    weight = _tensor(node.inputs[0])
    if weight is None or weight.dtype not in NARROW_FLOATS:
        return False
    flag, dims = product.inputs
    if not _is_flag(flag):
        flag, dims = dims, flag
    return _is_flag(flag) and _holds_dims_of(dims, weight)


def _is_flag(value: ir.Value | None) -> bool:
    truth = _cast_from(value, ir.DataType.INT64)
    total = producer_of(_cast_from(truth, ir.DataType.BOOL))
    if total is None or not is_op(total, "ReduceSum"):
        return False
    drops_dims = "keepdims" in total.attributes and _is_off(total, "keepdims")
    return drops_dims and not is_given(total, "axes") and _is_off(total, "noop_with_empty_axes")


def _holds_dims_of(value: ir.Value | None, weight: ir.TensorProtocol) -> bool:
    # Where a Constant cannot be an integer, before opset 9, the dims are cast from doubles.
    value = _cast_from(value, ir.DataType.INT64) or value
    if value is None or value.is_graph_input():  # a caller could give other numbers
        return False
    tensor = _tensor(value)
    if tensor is None or tensor.shape.numpy() != (len(weight.shape),):
        return False
    try:
        return tuple(tensor.numpy().tolist()) == weight.shape.numpy()
    except (OSError, ValueError):  # its file is not there
        return False


def _cast_from(value: ir.Value | None, dtype: ir.DataType) -> ir.Value | None:
    """The input of the Cast to `dtype` that makes a value, if one does."""
    node = producer_of(value)
    if node is None or not is_op(node, "Cast") or not node.inputs:
        return None
    to = node.attributes.get("to")
    return node.inputs[0] if to is not None and to.value == dtype else None


def _tensor(value: ir.Value | None) -> ir.TensorProtocol | None:
    if value is None:
        return None
    node = value.producer()
    return value.const_value if node is None else constant_tensor(node)


def _is_off(node: ir.Node, attribute: str) -> bool:
    """Whether an attribute is absent or 0. One that a function's caller sets could be anything."""
    attr = node.attributes.get(attribute)
    return attr is None or attr.value == 0
