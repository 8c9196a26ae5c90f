"""One scratch file for the weights of all the copies of a model."""

from __future__ import annotations

import os
from pathlib import Path

import onnx
import onnx_ir as ir

_INLINE_BYTES = 1024  # ONNX Runtime wants the small tensors that feed shapes inline
_ALIGNMENT = 64


class WeightFile:
    """Writes each tensor once, however many copies hold it."""

    def __init__(self, path: Path) -> None:
        self._path = path
        self._offsets: dict[int, int] = {}  # by the tensor's id
        self._written: list[ir.TensorProtocol] = []  # kept alive, so that no id is used again

    def store(self, tensor: ir.TensorProtocol) -> ir.TensorProtocol:
        """The tensor in a form that can be saved beside this file."""
        shape = ir.Shape(tensor.shape.numpy())
        if tensor.dtype == ir.DataType.STRING:
            return ir.StringTensor(tensor.numpy(), shape=shape)
        if tensor.nbytes <= _INLINE_BYTES:
            proto = onnx.TensorProto(data_type=int(tensor.dtype), dims=shape.numpy())
            proto.raw_data = bytes(tensor.tobytes())
            return ir.serde.deserialize_tensor(proto)
        if id(tensor) not in self._offsets:
            self._offsets[id(tensor)] = self._append(tensor)
            self._written.append(tensor)
        return ir.ExternalTensor(
            self._path.name,
            self._offsets[id(tensor)],
            tensor.nbytes,
            tensor.dtype,
            shape=shape,
            name=tensor.name or "",
            base_dir=self._path.parent,
        )

    def _append(self, tensor: ir.TensorProtocol) -> int:
        self._path.touch()
        with self._path.open("r+b") as file:
            end = file.seek(0, os.SEEK_END)
            file.write(bytes(-end % _ALIGNMENT))
            offset = file.tell()
            if hasattr(tensor, "tofile"):
                tensor.tofile(file)
            else:
                file.write(tensor.tobytes())
        return offset
