"""From a file to an ir.Model whose weights stay on disk."""

from __future__ import annotations

import os
import stat
from pathlib import Path
from typing import NamedTuple

import onnx
import onnx_ir as ir

from onnx_preflight.errors import InputError
from onnx_preflight.storage.access import Access
from onnx_preflight.storage.protos import (
    EXPORT_AGAIN,
    Body,
    Tokens,
    check_size,
    declared_bytes,
    deserialize_with_maps,
    normalize_bools,
    root_cause,
    settle_declarations,
)
from onnx_preflight.storage.reading.data_files import DataFiles
from onnx_preflight.storage.reading.formats import parse
from onnx_preflight.storage.reading.structure import StructureCheck
from onnx_preflight.storage.shadowing import refuse_shadowed_reads
from onnx_preflight.storage.tensors import (
    ByteRange,
    FileTensor,
    SparseTensor,
    WidenedTensor,
    hide_sparse,
    same_bytes,
    tensor_slots,
)
from onnx_preflight.well_formed import sort_as_read

_ORIGIN_KEY = "onnx_preflight.origin"


class ModelFiles(NamedTuple):
    """The folder of a model file, its data files, who may read them all, and its name if known."""

    folder: Path
    data_files: list[Path]
    access: list[Access]
    name: str | None = None


def load(path: str | os.PathLike[str]) -> ir.Model:
    """Read a binary or text model, with its nodes in topological order.

    Large tensors stay in their files, inline ones too, so leave those in place while the model
    is in use. Only `save` may overwrite them.

    Raises:
        InputError: The file is missing, damaged or not an ONNX model.
    """
    return load_with_size(path)[0]


def load_with_size(path: str | os.PathLike[str]) -> tuple[ir.Model, int]:
    """`load`, with the bytes of the model file and its data files."""
    file = Path(path)
    try:
        status = file.stat()
        if not stat.S_ISREG(status.st_mode):
            kind = "a folder" if file.is_dir() else "a pipe or a device"
            raise InputError(f"it is {kind}; give the model's file")
        reader = _Reader(file)
        model = reader.read()
    except InputError as error:
        raise InputError(f"cannot load {file}: {error}") from None
    except FileNotFoundError:
        raise InputError(f"cannot load {file}: no such file; check the path") from None
    except OSError as error:
        raise InputError(f"cannot load {file}: {error.strerror}") from None
    return model, status.st_size + reader.data_files.total_size


def data_locations(path: Path) -> list[str]:
    """The data files of a model file, as it names them."""
    reader = _Reader(path)
    reader.read()
    return reader.data_files.locations


def origins(model: ir.Model) -> list[ModelFiles]:
    """Where a model was read from: as `load` noted it, or as onnx-ir's tensors say."""
    tensors = (slot.tensor for slot in tensor_slots(model))
    stored = (t.narrow if isinstance(t, WidenedTensor) else t for t in tensors)
    places = {(t.base_dir, t.path) for t in stored if isinstance(t, ir.ExternalTensor)}
    found = [
        ModelFiles(Path(folder), [Path(file)], Access.of([Path(file)])) for folder, file in places
    ]
    if _ORIGIN_KEY in model.graph.meta:
        found.append(model.graph.meta[_ORIGIN_KEY])
    return found


class _Reader:
    """Reads one model.

    Large, external and sparse tensors pass through protobuf and onnx-ir with a token as their
    `raw_data`. At the end, each is swapped for a tensor of ours that knows the real data.
    """

    def __init__(self, path: Path) -> None:
        self._path = path
        self._spans = Tokens[ByteRange]()
        self._sparse = Tokens[SparseTensor]()
        self._bodies: list[Body] = []
        self.data_files = DataFiles(path)

    def read(self) -> ir.Model:
        proto = parse(self._path, self._spans)
        structure = StructureCheck(on_body=self._visit_body, on_tensor=self._visit_tensor)
        structure.check_model(proto)
        settle_declarations(proto, self._bodies, self._same_tensor)
        model = _deserialize(proto)
        folder = self._path.absolute().parent
        data = self.data_files.paths
        access = Access.of([self._path, *data])
        model.graph.meta[_ORIGIN_KEY] = ModelFiles(folder, data, access, self._path.name)
        if self._spans.items or self._sparse.items:
            self._replace_tokens(model)
        if not structure.is_sorted:
            _sort(model)
        refuse_shadowed_reads(model)
        return model

    def _visit_body(self, body: Body) -> None:
        self._bodies.append(body)
        hide_sparse(body, self._sparse)

    def _visit_tensor(self, tensor: onnx.TensorProto) -> None:
        """Give an external tensor its token, and check any tensor's size."""
        nbytes = declared_bytes(tensor)
        if tensor.data_location == tensor.EXTERNAL:
            tensor.raw_data = self._spans.add(self.data_files.span(tensor, nbytes))
            tensor.ClearField("data_location")
        if not tensor.HasField("raw_data"):
            check_size(tensor, nbytes, raw_length=None)
            normalize_bools(tensor)
            return
        raw_data = tensor.raw_data
        if span := self._spans.get(raw_data):
            check_size(tensor, nbytes, span.length)
        elif not self._sparse.get(raw_data):  # a sparse tensor has checked its own parts
            check_size(tensor, nbytes, len(raw_data))

    def _same_tensor(self, a: onnx.TensorProto, b: onnx.TensorProto) -> bool:
        ours, theirs = self._spans.get(a.raw_data), self._spans.get(b.raw_data)
        if ours is None or theirs is None:
            return a == b
        is_alike = a.data_type == b.data_type and a.dims == b.dims
        return is_alike and same_bytes(ours.chunks(), theirs.chunks())

    def _replace_tokens(self, model: ir.Model) -> None:
        for slot in tensor_slots(model):
            if not isinstance(slot.tensor.raw, onnx.TensorProto):
                continue
            raw_data = slot.tensor.raw.raw_data
            if span := self._spans.get(raw_data):
                slot.put(FileTensor(slot.tensor, span))
            elif sparse := self._sparse.get(raw_data):
                slot.put(sparse)


def _deserialize(proto: onnx.ModelProto) -> ir.Model:
    try:
        model = deserialize_with_maps(proto)
    except (ir.serde.SerdeError, ValueError, TypeError) as error:
        raise InputError(f"it is not valid ({root_cause(error)}); export it again") from None
    # onnx-ir drops what a function says about its inputs.
    for stored in proto.functions:
        function = model.functions[stored.domain, stored.name, stored.overload]
        infos = {info.name: info for info in stored.value_info}
        for value in function.inputs:
            if value.name in infos:
                ir.serde.deserialize_value_info_proto(infos[value.name], value)
    return model


def _sort(model: ir.Model) -> None:
    try:
        sort_as_read(model)
    except ValueError:
        raise InputError(
            f"its graph has a cycle: a node depends on its own output; {EXPORT_AGAIN}"
        ) from None
