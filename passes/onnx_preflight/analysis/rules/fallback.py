"""ONNX's own inference for one node, where we have no rule or the rule lacks an operand."""

from __future__ import annotations

import functools
from collections.abc import Sequence

import numpy as np
import onnx
import onnx_ir as ir

from onnx_preflight.analysis.call import RULES, Call, Unknown
from onnx_preflight.analysis.expr import Expr, Int
from onnx_preflight.analysis.facts import UNKNOWN, Fact
from onnx_preflight.graph import subgraphs

_FAILURES = (
    Unknown,
    onnx.checker.ValidationError,
    onnx.defs.SchemaError,
    onnx.shape_inference.InferenceError,
    ir.serde.SerdeError,
    IndexError,
    OverflowError,
    RuntimeError,
    ValueError,
)
# ONNX gets these wrong for some inputs, even in rank.
_TYPE_ONLY = frozenset({"Squeeze", "SplitToSequence"})


def infer_with_onnx(call: Call) -> Sequence[Fact]:
    node = call.node
    if subgraphs(node) or any(f is not None and f.dtype is None for f in call.inputs):
        return ()
    tokens: dict[str, Int] = {}
    try:
        types = _infer(call, tokens)
    except _FAILURES:
        return ()
    # Where our own rule gave up, ONNX's sizes are those that it distrusts: take only the rank.
    trusted = (node.domain, node.op_type) not in RULES
    facts = []
    for index in range(len(node.outputs)):
        found = types.get(f"out{index}")
        if found is None or not found.tensor_type.elem_type:
            facts.append(UNKNOWN)
            continue
        tensor, dims = found.tensor_type, None
        if tensor.HasField("shape") and node.op_type not in _TYPE_ONLY:
            dims = tuple(_dim(dim, tokens) if trusted else None for dim in tensor.shape.dim)
        facts.append(Fact(ir.DataType(tensor.elem_type), dims))
    return facts


def _dim(dim: onnx.TensorShapeProto.Dimension, tokens: dict[str, Int]) -> Int | None:
    return dim.dim_value if dim.HasField("dim_value") else tokens.get(dim.dim_param)


def _infer(call: Call, tokens: dict[str, Int]) -> dict[str, onnx.TypeProto]:
    node = call.node
    schema = _schema(node.op_type, call.opset, node.domain)
    proto = onnx.NodeProto(op_type=node.op_type, domain=node.domain)
    proto.input.extend("" if f is None else f"in{i}" for i, f in enumerate(call.inputs))
    proto.output.extend("" if v.name == "" else f"out{i}" for i, v in enumerate(node.outputs))
    for name, attr in node.attributes.items():
        bound = call.engine.frame.attribute(attr.ref_attr_name) if attr.ref_attr_name else attr
        if bound is not None:
            proto.attribute.append(ir.serde.serialize_attribute(bound))
            proto.attribute[-1].name = name
    types, data = {}, {}
    for name, fact in zip(proto.input, call.inputs):
        if fact is None or fact.dtype is None:
            continue
        tokens.update((f"d{id(d)}", d) for d in fact.dims or () if isinstance(d, Expr))
        dims = fact.dims and [f"d{id(d)}" if isinstance(d, Expr) else d for d in fact.dims]
        types[name] = onnx.helper.make_tensor_type_proto(fact.dtype, dims)
        if fact.constant is not None:
            array = np.array(fact.constant, fact.dtype.numpy()).reshape(fact.dims or ())
            data[name] = onnx.numpy_helper.from_array(array)
    opsets = [onnx.helper.make_opsetid(*pair) for pair in call.engine.frame.opsets.items()]
    return onnx.shape_inference.infer_node_outputs(schema, proto, types, data, opset_imports=opsets)


@functools.lru_cache(maxsize=512)
def _schema(op_type: str, version: int, domain: str) -> onnx.defs.OpSchema:
    return onnx.defs.get_schema(op_type, version, domain)
