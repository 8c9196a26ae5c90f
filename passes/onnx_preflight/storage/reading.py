"""From a file to an ir.Model whose weights stay on disk."""

from __future__ import annotations

import os
import stat
from pathlib import Path

import onnx
import onnx_ir as ir

from onnx_preflight.errors import InputError
from onnx_preflight.storage import formats, wire
from onnx_preflight.storage.locations import DataFiles
from onnx_preflight.storage.slots import tensor_slots
from onnx_preflight.storage.sources import Span
from onnx_preflight.storage.sparse import SparseTensor, hide_sparse
from onnx_preflight.storage.tensors import FileTensor
from onnx_preflight.storage.validation import Structure, check_size, declared_bytes, root_cause


def load(path: str | os.PathLike[str]) -> ir.Model:
    """Read a binary or text model, with its nodes in topological order.

    Large tensors stay in their files, inline ones too, so leave those in place while the model
    is in use. Only `save` may overwrite them.

    Raises:
        InputError: The file is missing, damaged or not an ONNX model.
    """
    return load_with_size(path)[0]


def load_with_size(path: str | os.PathLike[str]) -> tuple[ir.Model, int]:
    """The model, and the size of its file and data files together."""
    file = Path(path)
    try:
        status = file.stat()
        if not stat.S_ISREG(status.st_mode):
            kind = "a folder" if file.is_dir() else "a pipe or a device"
            raise InputError(f"it is {kind}; give the model's file")
        data_files = DataFiles(file)
        model = _read(file, data_files)
    except InputError as error:
        raise InputError(f"cannot load {file}: {error}") from None
    except FileNotFoundError:
        raise InputError(f"cannot load {file}: no such file; check the path") from None
    except OSError as error:
        raise InputError(f"cannot load {file}: {error.strerror}") from None
    sizes = {source.path: source.size for source in data_files.opened.values()}
    return model, status.st_size + sum(sizes.values())


def _read(path: Path, data_files: DataFiles) -> ir.Model:
    tokens, sparse = wire.Tokens[Span](), wire.Tokens[SparseTensor]()

    def check_tensor(tensor: onnx.TensorProto) -> None:
        nbytes = declared_bytes(tensor)
        if tensor.data_location == tensor.EXTERNAL:
            tensor.raw_data = tokens.add(data_files.span(tensor, nbytes))
            tensor.ClearField("data_location")
        raw = tensor.raw_data if tensor.HasField("raw_data") else None
        span = tokens.get(raw or b"")
        if not sparse.get(raw or b""):
            check_size(tensor, nbytes, None if raw is None else span.length if span else len(raw))

    proto = formats.parse(path, tokens)
    structure = Structure(proto, lambda body: hide_sparse(body, sparse), check_tensor)
    model = _deserialize(proto)
    for slot in tensor_slots(model) if tokens.items or sparse.items else ():
        token = slot.tensor.raw.raw_data if isinstance(slot.tensor.raw, onnx.TensorProto) else b""
        if span := tokens.get(token):
            slot.put(FileTensor(slot.tensor, span))
        elif tensor := sparse.get(token):
            slot.put(tensor)
    if not structure.is_sorted:
        _sort(model)
    return model


def _deserialize(proto: onnx.ModelProto) -> ir.Model:
    try:
        model = ir.serde.deserialize_model(proto)
    except (ir.serde.SerdeError, ValueError, TypeError) as error:
        raise InputError(f"it is not valid ({root_cause(error)}); export it again") from None
    # onnx-ir drops what a function says about its inputs.
    for written in proto.functions:
        infos = {info.name: info for info in written.value_info}
        for value in model.functions[written.domain, written.name, written.overload].inputs:
            if value.name in infos:
                ir.serde.deserialize_value_info_proto(infos[value.name], value)
    return model


def _sort(model: ir.Model) -> None:
    try:
        for graph in (model.graph, *(function.graph for function in model.functions.values())):
            graph.sort()
    except ValueError:
        raise InputError(
            "its graph has a cycle: a node depends on its own output; export the model again"
        ) from None
