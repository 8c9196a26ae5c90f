"""Sparse weights, which onnx-ir drops: dense to the passes, and sparse again in the file."""

from __future__ import annotations

import copy
from collections.abc import Iterator

import numpy as np
import onnx
import onnx_ir as ir
from numpy.typing import NDArray

from onnx_preflight.errors import InputError
from onnx_preflight.storage.protos import Body, Tokens, bodies_in, check_size, declared_bytes
from onnx_preflight.storage.tensors.streams import Chunk, StreamedTensor


class SparseTensor(StreamedTensor):
    """A sparse tensor that reads as a dense one. `proto` is the form that it is saved in."""

    def __init__(self, proto: onnx.SparseTensorProto) -> None:
        _check_parts(proto)
        values = ir.serde.deserialize_tensor(proto.values)
        super().__init__(values, values.dtype, list(proto.dims))
        self.proto = proto
        self._values = values.numpy()
        indices = ir.serde.deserialize_tensor(proto.indices).numpy()
        try:
            self._positions = self._flat_positions(indices)
        except (ValueError, TypeError):
            raise InputError(
                f"sparse tensor {self.name} has bad indices; export it again"
            ) from None

    def _flat_positions(self, indices: NDArray[np.int64]) -> NDArray[np.intp]:
        """Where each value is in the flat tensor. NumPy raises for an index out of range."""
        if indices.ndim == 2:  # a row of coordinates for each value
            positions = np.ravel_multi_index(tuple(indices.T), list(self.proto.dims))
        else:  # flat already
            positions = np.ravel_multi_index([indices], [self.size])
        return np.asarray(positions, np.intp).reshape(self._values.shape)

    def chunks(self) -> Iterator[Chunk]:
        dense = np.zeros(self.size, self._values.dtype)
        dense[self._positions] = self._values
        yield ir.Tensor(dense, self.dtype).tobytes()


def _check_parts(proto: onnx.SparseTensorProto) -> None:
    for part in (proto.values, proto.indices):
        if part.data_location == part.EXTERNAL or part.data_type == part.STRING:
            raise InputError(
                f"sparse tensor {proto.values.name} holds strings or external data, "
                "which is not supported; store it dense"
            )
        raw_length = len(part.raw_data) if part.HasField("raw_data") else None
        check_size(part, declared_bytes(part), raw_length)


def hide_sparse(body: Body, tokens: Tokens[SparseTensor]) -> None:
    """Turn one graph's sparse weights into dense ones whose data is a token."""

    def stand_in(dense: onnx.TensorProto, sparse: onnx.SparseTensorProto) -> None:
        dense.name = sparse.values.name
        dense.data_type = sparse.values.data_type
        dense.dims.extend(sparse.dims)
        declared_bytes(dense)  # refuses impossible dims before NumPy sees them
        dense.raw_data = tokens.add(SparseTensor(copy.deepcopy(sparse)))

    if isinstance(body, onnx.GraphProto):
        for sparse in body.sparse_initializer:
            stand_in(body.initializer.add(), sparse)
        body.ClearField("sparse_initializer")
    for attribute in _constant_attributes(body):
        if attribute.name == "sparse_value" and not attribute.ref_attr_name:
            stand_in(attribute.t, attribute.sparse_tensor)
            attribute.name = "value"
            attribute.type = attribute.TENSOR
            attribute.ClearField("sparse_tensor")


def restore_sparse(model: onnx.ModelProto, tokens: Tokens[SparseTensor]) -> None:
    """Undo `hide_sparse` in a model that is about to be written."""
    if not tokens.items:
        return
    for body in bodies_in(model):
        if isinstance(body, onnx.GraphProto):
            _restore_initializers(body, tokens)
        for attribute in _constant_attributes(body):
            if tensor := tokens.get(attribute.t.raw_data):
                attribute.sparse_tensor.CopyFrom(tensor.proto)
                attribute.name = "sparse_value"
                attribute.type = attribute.SPARSE_TENSOR
                attribute.ClearField("t")


def _restore_initializers(graph: onnx.GraphProto, tokens: Tokens[SparseTensor]) -> None:
    for index in reversed(range(len(graph.initializer))):  # so that deleting moves none to come
        dense = graph.initializer[index]
        if tensor := tokens.get(dense.raw_data):
            graph.sparse_initializer.insert(0, tensor.proto)
            graph.sparse_initializer[0].values.name = dense.name  # a pass may have renamed it
            del graph.initializer[index]


def _constant_attributes(body: Body) -> Iterator[onnx.AttributeProto]:
    for node in body.node:
        if node.op_type == "Constant":
            yield from node.attribute
