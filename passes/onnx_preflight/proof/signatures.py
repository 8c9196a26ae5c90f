"""What makes two nodes the same op, and whether a node fits its op's schema."""

from __future__ import annotations

import functools
from collections.abc import Hashable, Mapping, Sequence
from typing import NamedTuple

import numpy as np
import onnx
import onnx_ir as ir

from onnx_preflight.analysis import Fact
from onnx_preflight.proof.contents import Contents
from onnx_preflight.proof.terms import Head

_Type = ir.AttributeType


class Signature(NamedTuple):
    """All but the name that makes an op: `outputs` says which of them are asked for."""

    version: int
    overload: str
    attributes: tuple[tuple[str, Hashable], ...]
    outputs: tuple[bool, ...]


def head_of(node: ir.Node, opsets: Mapping[str, int]) -> Head:
    """The op in the version that is in force, its attributes, and which outputs it gives."""
    version = opsets.get(node.domain, 1)
    schema = _schema(node.domain, node.op_type, version)
    attributes = dict(_defaults(schema))
    attributes.update((name, _attribute_key(attr)) for name, attr in node.attributes.items())
    outputs = tuple(bool(value.name) for value in node.outputs)
    version = version if schema is None else schema.since_version
    kind = f"{node.domain}.{node.op_type}" if node.domain else node.op_type
    return Head(kind, Signature(version, node.overload, tuple(sorted(attributes.items())), outputs))


def fits_schema(node: ir.Node, opsets: Mapping[str, int], inputs: Sequence[Fact | None]) -> bool:
    """Whether the op takes these attributes and operands. An unknown type is given the benefit."""
    schema = _schema(node.domain, node.op_type, opsets.get(node.domain, 1))
    if schema is None or not schema.min_input <= len(inputs) <= schema.max_input:
        return False
    required = {name for name, attr in schema.attributes.items() if attr.required}
    if not required <= node.attributes.keys() <= schema.attributes.keys():
        return False
    bound: dict[str, ir.DataType] = {}
    for index, fact in enumerate(inputs):
        parameter = schema.inputs[min(index, len(schema.inputs) - 1)]  # the last may be variadic
        if fact is None or fact.dtype is None:
            continue
        if f"tensor({fact.dtype.name.lower()})" not in parameter.types:
            return False
        if bound.setdefault(parameter.type_str, fact.dtype) != fact.dtype:
            return False
    return True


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
