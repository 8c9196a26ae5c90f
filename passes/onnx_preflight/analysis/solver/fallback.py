"""ONNX's own inference for one node, where we have no rule or the rule lacks an operand."""

from __future__ import annotations

import functools
from collections.abc import Sequence

import numpy as np
import onnx
import onnx_ir as ir

from onnx_preflight.analysis.call import Call
from onnx_preflight.analysis.facts import UNKNOWN, Fact
from onnx_preflight.analysis.symbolic import Expr, Int, Unknown
from onnx_preflight.graph import subgraphs
from onnx_preflight.ops import DATA_TYPES, expect

# How ONNX refuses a node. Its C++ errors arrive as the built-in ones.
_REFUSALS = (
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


def infer_with_onnx(call: Call, *, rank_only: bool) -> Sequence[Fact]:
    node = call.node
    if subgraphs(node) or any(fact is not None and fact.dtype is None for fact in call.inputs):
        return ()
    try:
        types = _output_types(call)
    except (Unknown, *_REFUSALS):
        return ()
    inputs = filter(None, call.inputs)
    by_token = {_token(d): d for fact in inputs for d in fact.dims or () if isinstance(d, Expr)}

    def size(dim: onnx.TensorShapeProto.Dimension) -> Int | None:
        if rank_only:
            return None
        return dim.dim_value if dim.HasField("dim_value") else by_token.get(dim.dim_param)

    facts = []
    for index in range(len(node.outputs)):
        tensor = types.get(f"out{index}", onnx.TypeProto()).tensor_type
        if not tensor.elem_type or tensor.elem_type not in DATA_TYPES:
            facts.append(UNKNOWN)
        elif tensor.HasField("shape") and node.op_type not in _TYPE_ONLY:
            facts.append(Fact(DATA_TYPES[tensor.elem_type], tuple(map(size, tensor.shape.dim))))
        else:
            facts.append(Fact(DATA_TYPES[tensor.elem_type]))
    return facts


def _token(dim: Expr) -> str:
    """A dim name that stands for an expression while ONNX passes it along."""
    return f"d{id(dim)}"


def _output_types(call: Call) -> dict[str, onnx.TypeProto]:
    node = call.node
    expect(0 <= call.opset < 2**31)
    schema = _schema(node.op_type, call.opset, node.domain)
    proto = onnx.NodeProto(op_type=node.op_type, domain=node.domain)
    proto.input.extend("" if f is None else f"in{i}" for i, f in enumerate(call.inputs))
    proto.output.extend("" if v.name == "" else f"out{i}" for i, v in enumerate(node.outputs))
    for name in node.attributes:
        if (attr := call.attribute(name)) is not None:
            proto.attribute.append(ir.serde.serialize_attribute(attr))
            proto.attribute[-1].name = name
    types, data = {}, {}
    for name, fact in zip(proto.input, call.inputs):
        if fact is None or fact.dtype is None:
            continue
        dims = fact.dims and [_token(d) if isinstance(d, Expr) else d for d in fact.dims]
        types[name] = onnx.helper.make_tensor_type_proto(fact.dtype, dims)
        if fact.constant is not None:
            array = np.array(fact.constant, fact.dtype.numpy()).reshape(fact.dims or ())
            data[name] = onnx.numpy_helper.from_array(array)
    opsets = [onnx.helper.make_opsetid(*pair) for pair in call.frame.opsets.items()]
    return onnx.shape_inference.infer_node_outputs(schema, proto, types, data, opset_imports=opsets)


@functools.lru_cache(maxsize=512)
def _schema(op_type: str, version: int, domain: str) -> onnx.defs.OpSchema:
    return onnx.defs.get_schema(op_type, version, domain)
