"""What makes two nodes the same op, and whether a node is valid and has a kernel."""

from __future__ import annotations

import functools
from collections.abc import Hashable, Mapping, Sequence
from typing import NamedTuple

import numpy as np
import onnx
import onnx_ir as ir

from onnx_preflight.ops import alone
from onnx_preflight.proof.contents import Contents
from onnx_preflight.proof.terms import Head
from onnx_preflight.runtime import has_kernel
from onnx_preflight.targets import Spelling

_Type = ir.AttributeType
_USUAL_TYPES = (ir.DataType.FLOAT, ir.DataType.INT64, ir.DataType.BOOL)


class Signature(NamedTuple):
    """All but the name that makes an op: `outputs` says which of them are asked for."""

    version: int
    overload: str
    attributes: tuple[tuple[str, Hashable], ...]
    outputs: tuple[bool, ...]


def head_of(node: ir.Node, opsets: Mapping[str, int], spelling: Spelling | None = None) -> Head:
    """The op in the version that is in force, its attributes, and which outputs it gives."""
    spelled = spelling or node
    version = opsets.get(spelled.domain, 1)
    schema = _schema(spelled.domain, spelled.op_type, version)
    attributes = dict(_defaults(schema))
    attributes.update((name, _attribute_key(attr)) for name, attr in spelled.attributes.items())
    outputs = tuple(bool(value.name) for value in node.outputs)
    version = version if schema is None else schema.since_version
    kind = f"{spelled.domain}.{spelled.op_type}" if spelled.domain else spelled.op_type
    return Head(kind, Signature(version, node.overload, tuple(sorted(attributes.items())), outputs))


def loads(node: ir.Node, opsets: Mapping[str, int], dtypes: Sequence[ir.DataType | None]) -> bool:
    """Whether ONNX Runtime takes this node alone, on operands of these types.

    An operand of unknown type, as after a custom op, is taken to have a usual one.
    """
    schema = _schema(node.domain, node.op_type, opsets.get(node.domain, 1))
    if schema is None or not schema.inputs:
        return False
    formals = [schema.inputs[min(i, len(schema.inputs) - 1)] for i in range(len(dtypes))]
    known = {formal.type_str: dtype for formal, dtype in zip(formals, dtypes) if dtype}
    operands: list[ir.Value | None] = []
    for index, (value, formal, dtype) in enumerate(zip(node.inputs, formals, dtypes)):
        allowed = (each for each in _USUAL_TYPES if f"tensor({each.name.lower()})" in formal.types)
        usual = next(allowed, None)
        operands.append(value and ir.val(f"x{index}", dtype or known.get(formal.type_str, usual)))
    return has_kernel(alone(node, operands, opsets))


@functools.lru_cache(maxsize=1024)
def _schema(domain: str, op_type: str, version: int) -> onnx.defs.OpSchema | None:
    try:
        return onnx.defs.get_schema(op_type, version, domain)
    except onnx.defs.SchemaError:
        return None


@functools.lru_cache(maxsize=1024)
def _defaults(schema: onnx.defs.OpSchema | None) -> dict[str, Hashable]:
    declared = {} if schema is None else schema.attributes
    return {
        name: _attribute_key(ir.serde.deserialize_attribute(attr.default_value))
        for name, attr in declared.items()
        if attr.default_value.type
    }


def _attribute_key(attr: ir.Attr) -> Hashable:
    if attr.type in (_Type.FLOAT, _Type.FLOATS):  # by bits, which tells 0.0 from -0.0
        return attr.type, np.array(attr.value, np.float32).tobytes()
    if attr.type in (_Type.TENSOR, _Type.TENSORS):
        tensors = [attr.value] if attr.type is _Type.TENSOR else attr.value
        return tuple((c.dtype, c.dims, c.digest()) for c in map(Contents.of, tensors))
    if attr.type is _Type.GRAPH:  # a body counts through the terms of its outputs
        return attr.type
    if attr.type is _Type.GRAPHS:
        return attr.type, len(attr.value)
    if attr.type in (_Type.INTS, _Type.STRINGS):
        return attr.type, tuple(attr.value)
    if attr.type in (_Type.INT, _Type.STRING):
        return attr.type, attr.value
    return ir.serde.serialize_attribute(attr).SerializeToString()
