"""ONNX's own inference for one node, where we have no rule or the rule lacks an operand."""

from __future__ import annotations

import functools
from collections.abc import Hashable, Mapping, Sequence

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
_PLAIN_ATTRIBUTES = frozenset(
    ir.AttributeType[kind] for kind in ("INT", "INTS", "FLOAT", "FLOATS", "STRING", "STRINGS")
)
_MAX_ANSWERS = 10_000

# Layers repeat, and so do analyses, so nearly every question has been asked before.
_answers: dict[Hashable, Sequence[Fact]] = {}


def infer_with_onnx(call: Call, *, rank_only: bool) -> Sequence[Fact]:
    if subgraphs(call.node) or any(fact is not None and fact.dtype is None for fact in call.inputs):
        return ()
    # While ONNX passes an expression along, a dim name stands for it.
    names: dict[Expr, str] = {}

    def named(dim: Int | None) -> int | str | None:
        return names.setdefault(dim, f"d{len(names)}") if isinstance(dim, Expr) else dim

    inputs = [
        fact and Fact(fact.dtype, fact.dims and tuple(map(named, fact.dims)), fact.constant)
        for fact in call.inputs
    ]
    try:
        answer = _answer(call, inputs)
    except (Unknown, *_REFUSALS):
        return ()
    by_name = {name: dim for dim, name in names.items()}

    def size(dim: int | str) -> Int | None:
        if rank_only:
            return None
        return dim if isinstance(dim, int) else by_name.get(dim)

    return [Fact(fact.dtype, fact.dims and tuple(map(size, fact.dims))) for fact in answer]


def _answer(call: Call, inputs: Sequence[Fact | None]) -> Sequence[Fact]:
    """Like `inputs`, the facts have a name for each dim that is no number."""
    node = call.node
    expect(0 <= call.opset < 2**31)
    schema = _schema(node.op_type, call.opset, node.domain)
    bound = {name: call.attribute(name) for name in node.attributes.data}
    attributes = {name: attr for name, attr in bound.items() if attr is not None}
    if (strides := attributes.get("strides")) and strides.type is ir.AttributeType.INTS:
        expect(0 not in strides.value)  # onnx 1.19 divides by it, which ends the process
    if not all(attr.type in _PLAIN_ATTRIBUTES for attr in attributes.values()):
        return _ask(call, schema, attributes, inputs)
    question = (
        schema,
        tuple(call.frame.opsets.items()),
        tuple((name, attr.type, repr(attr.value)) for name, attr in attributes.items()),
        tuple(value.name == "" for value in node.outputs),
        *inputs,
    )
    if (answer := _answers.get(question)) is None:
        if len(_answers) >= _MAX_ANSWERS:
            _answers.clear()
        answer = _answers[question] = _ask(call, schema, attributes, inputs)
    return answer


def _ask(
    call: Call,
    schema: onnx.defs.OpSchema,
    attributes: Mapping[str, ir.Attr],
    inputs: Sequence[Fact | None],
) -> Sequence[Fact]:
    node = call.node
    proto = onnx.NodeProto(op_type=node.op_type, domain=node.domain)
    proto.input.extend("" if f is None else f"in{i}" for i, f in enumerate(inputs))
    proto.output.extend("" if v.name == "" else f"out{i}" for i, v in enumerate(node.outputs))
    for name, attr in attributes.items():
        proto.attribute.append(ir.serde.serialize_attribute(attr))
        proto.attribute[-1].name = name
    types, data = {}, {}
    for name, fact in zip(proto.input, inputs):
        if fact is None or fact.dtype is None:
            continue
        types[name] = onnx.helper.make_tensor_type_proto(fact.dtype, fact.dims)
        if fact.elements is not None:
            array = np.array(fact.elements, fact.dtype.numpy()).reshape(fact.dims or ())
            data[name] = onnx.numpy_helper.from_array(array)
    opsets = [onnx.helper.make_opsetid(*pair) for pair in call.frame.opsets.items()]
    try:
        found = onnx.shape_inference.infer_node_outputs(
            schema, proto, types, data, opset_imports=opsets
        )
    except _REFUSALS:
        return ()
    return [_fact(node, found.get(f"out{i}", onnx.TypeProto())) for i in range(len(node.outputs))]


def _fact(node: ir.Node, inferred: onnx.TypeProto) -> Fact:
    tensor = inferred.tensor_type
    if not tensor.elem_type or tensor.elem_type not in DATA_TYPES:
        return UNKNOWN
    if not tensor.HasField("shape") or node.op_type in _TYPE_ONLY:
        return Fact(DATA_TYPES[tensor.elem_type])
    dims = (d.dim_value if d.HasField("dim_value") else d.dim_param for d in tensor.shape.dim)
    return Fact(DATA_TYPES[tensor.elem_type], tuple(dims))


@functools.lru_cache(maxsize=512)
def _schema(op_type: str, version: int, domain: str) -> onnx.defs.OpSchema:
    return onnx.defs.get_schema(op_type, version, domain)
