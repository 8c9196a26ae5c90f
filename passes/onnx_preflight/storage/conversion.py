"""Between a ModelProto in memory and an ir.Model."""

from __future__ import annotations

import operator

import onnx
import onnx_ir as ir

from onnx_preflight.storage.protos import (
    Tokens,
    bodies_in,
    deserialize_with_maps,
    normalize_bools,
    serialize_with_maps,
    settle_declarations,
    tensors_in,
)
from onnx_preflight.storage.shadowing import refuse_shadowed_reads
from onnx_preflight.storage.tensors import SparseTensor, hide_sparse, tensor_slots


def from_proto(proto: onnx.ModelProto) -> ir.Model:
    """A model that shares nothing with the proto. onnx-ir's own writes new names into it."""
    copy = onnx.ModelProto()
    copy.CopyFrom(proto)
    for stored in tensors_in(copy):
        normalize_bools(stored)
    sparse = Tokens[SparseTensor]()
    bodies = list(bodies_in(copy))
    for body in bodies:
        hide_sparse(body, sparse)
    settle_declarations(copy, bodies, operator.eq)
    model = deserialize_with_maps(copy)
    for slot in tensor_slots(model) if sparse.items else ():
        raw = slot.tensor.raw
        if isinstance(raw, onnx.TensorProto) and (tensor := sparse.get(raw.raw_data)):
            slot.put(tensor)
    refuse_shadowed_reads(model)
    return model


def to_proto(model: ir.Model) -> onnx.ModelProto:
    """The model as a proto, with the map types that it came with."""
    proto = serialize_with_maps(model)
    if model.model_version == 0:  # onnx-ir omits it, and ONNX Runtime then reports INT64_MAX
        proto.model_version = 0
    for body in bodies_in(proto):
        if isinstance(body, onnx.GraphProto):
            _drop_initializer_annotations(body)
    return proto


def _drop_initializer_annotations(graph: onnx.GraphProto) -> None:
    """onnx-ir adds one for each. It repeats the tensor's own shape, and misleads some tools."""
    names = {tensor.name for tensor in graph.initializer}
    kept = [
        info
        for info in graph.value_info
        if info.name not in names or info.doc_string or info.metadata_props
    ]
    if len(kept) < len(graph.value_info):
        graph.ClearField("value_info")
        graph.value_info.extend(kept)
