"""Sparse weights, which onnx-ir drops: dense to the passes, and sparse again in the file."""

from __future__ import annotations

from collections.abc import Iterator

import numpy as np
import onnx
import onnx_ir as ir

from onnx_preflight.errors import InputError
from onnx_preflight.storage.tensors import Chunk, StreamedTensor
from onnx_preflight.storage.validation import bodies_in, check_size, declared_bytes
from onnx_preflight.storage.wire import Tokens


class SparseTensor(StreamedTensor):
    def __init__(self, proto: onnx.SparseTensorProto) -> None:
        for part in (proto.values, proto.indices):
            if part.data_location == part.EXTERNAL or part.data_type == part.STRING:
                raise InputError(
                    f"sparse tensor {proto.values.name} holds strings or external data, "
                    "which is not supported; store it dense"
                )
            raw_length = len(part.raw_data) if part.HasField("raw_data") else None
            check_size(part, declared_bytes(part), raw_length)
        values = ir.serde.deserialize_tensor(proto.values)
        super().__init__(values, values.dtype, proto.dims[:])
        self.proto, self._values = proto, values.numpy()
        where = ir.serde.deserialize_tensor(proto.indices).numpy()
        try:
            axes, dims = (
                (tuple(where.T), proto.dims[:]) if where.ndim == 2 else ([where], self.size)
            )
            self._where = np.ravel_multi_index(axes, dims).reshape(self._values.shape)
        except (ValueError, TypeError):
            raise InputError(
                f"sparse tensor {self.name} has bad indices; export it again"
            ) from None

    def chunks(self) -> Iterator[Chunk]:
        dense = np.zeros(self.size, self._values.dtype)
        dense[self._where] = self._values
        yield ir.Tensor(dense, self.dtype).tobytes()


def hide_sparse(body: onnx.GraphProto | onnx.FunctionProto, tokens: Tokens[SparseTensor]) -> None:
    """Turn one graph's sparse weights into dense ones whose data is a token."""

    def fill(dense: onnx.TensorProto, sparse: onnx.SparseTensorProto) -> None:
        dense.name, dense.data_type = sparse.values.name, sparse.values.data_type
        dense.dims.extend(sparse.dims)
        declared_bytes(dense)
        dense.raw_data = tokens.add(
            SparseTensor(type(sparse).FromString(sparse.SerializeToString()))
        )

    if isinstance(body, onnx.GraphProto):
        for sparse in body.sparse_initializer:
            fill(body.initializer.add(), sparse)
        body.ClearField("sparse_initializer")
    for attribute in _constant_attributes(body):
        if attribute.name == "sparse_value" and not attribute.ref_attr_name:
            fill(attribute.t, attribute.sparse_tensor)
            attribute.name, attribute.type = "value", attribute.TENSOR
            attribute.ClearField("sparse_tensor")


def restore_sparse(model: onnx.ModelProto, tokens: Tokens[SparseTensor]) -> None:
    """Undo `hide_sparse` in a model that is about to be written."""
    for body in bodies_in(model) if tokens.items else ():
        if isinstance(body, onnx.GraphProto):
            for index, dense in reversed(list(enumerate(body.initializer))):
                if tensor := tokens.get(dense.raw_data):
                    body.sparse_initializer.insert(0, tensor.proto)
                    body.sparse_initializer[0].values.name = dense.name
                    del body.initializer[index]
        for attribute in _constant_attributes(body):
            if tensor := tokens.get(attribute.t.raw_data):
                attribute.sparse_tensor.CopyFrom(tensor.proto)
                attribute.name, attribute.type = "sparse_value", attribute.SPARSE_TENSOR
                attribute.ClearField("t")


def _constant_attributes(body: onnx.GraphProto | onnx.FunctionProto) -> list[onnx.AttributeProto]:
    return [a for node in body.node if node.op_type == "Constant" for a in node.attribute]
