"""What makes two nodes compute the same."""

from __future__ import annotations

from collections.abc import Hashable

import onnx_ir as ir

from onnx_preflight.analysis import INTEGER_RANGES, Analysis, Fact
from onnx_preflight.graph import RANDOM_OPS, stored_tensor
from onnx_preflight.targets import QUANTIZERS

NEVER_SHARED = RANDOM_OPS | QUANTIZERS | {"Constant"}
_MAX_COMPARED_BYTES = 256  # a larger constant only equals itself


def node_key(node: ir.Node, facts: Analysis, model: ir.Model) -> Hashable:
    """What equal standard nodes have in common."""
    present_outputs = [bool(value.name) for value in node.outputs]
    operands = [_operand_key(value, facts, model) for value in node.inputs]
    attributes = [(a.name, _attribute_key(a)) for a in node.attributes.data.values()]
    return node.op_type, tuple(present_outputs), tuple(operands), frozenset(attributes)


def is_size(fact: Fact) -> bool:
    """Whether a value is a small integer tensor whose contents are proven."""
    return fact.elements is not None and fact.dtype in INTEGER_RANGES


def _operand_key(value: ir.Value | None, facts: Analysis, model: ir.Model) -> Hashable:
    fact = facts[value]
    if is_size(fact):
        return fact
    tensor = stored_tensor(value, model)
    if tensor is None:
        return value
    # A loaded tensor is slow to tell its size.
    is_large = fact.dtype == ir.DataType.FLOAT and 4 * (fact.count or 0) > _MAX_COMPARED_BYTES
    return id(tensor) if is_large else _tensor_key(tensor)


def _tensor_key(tensor: ir.TensorProtocol) -> Hashable:
    if tensor.dtype == ir.DataType.STRING or tensor.nbytes > _MAX_COMPARED_BYTES:
        return id(tensor)
    try:
        return tensor.dtype, tensor.shape.numpy(), tensor.tobytes()
    except (OSError, ValueError):  # its file is not there
        return id(tensor)


def _attribute_key(attr: ir.Attr) -> Hashable:
    if attr.is_ref():
        return "@", attr.ref_attr_name
    if attr.type == ir.AttributeType.TENSOR:
        return _tensor_key(attr.value)
    is_plain = isinstance(attr.value, int | float | str | bytes | tuple | list)
    if is_plain and attr.type != ir.AttributeType.TENSORS:
        return repr(attr.value)  # which, unlike ==, tells 0.0 from -0.0
    return id(attr)
