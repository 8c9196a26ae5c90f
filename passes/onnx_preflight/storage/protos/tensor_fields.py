"""What a TensorProto says about its size and its external data, and whether that can be so."""

from __future__ import annotations

import math
import posixpath
from collections.abc import Sequence
from pathlib import PureWindowsPath

import onnx
import onnx_ir as ir

from onnx_preflight.errors import InputError
from onnx_preflight.storage.protos.messages import EXPORT_AGAIN

_MAX_RANK = 64  # NumPy's
_MAX_ELEMENTS = 2**60
_DATA_TYPES = frozenset(onnx.TensorProto.DataType.values()) - {onnx.TensorProto.UNDEFINED}


def byte_count(dtype: ir.DataType, dims: Sequence[int]) -> int:
    """The length of a tensor's raw data. Elements below 8 bits are packed, and padded once."""
    return (math.prod(dims) * dtype.bitwidth + 7) // 8


def declared_bytes(tensor: onnx.TensorProto) -> int:
    """The size of a tensor's raw data, going by its type and dims, which must be possible."""
    if tensor.data_type not in _DATA_TYPES:
        raise InputError(
            f"tensor {tensor.name} has the unknown data type {tensor.data_type}; "
            f"upgrade onnx, or {EXPORT_AGAIN}"
        )
    dims = list(tensor.dims)
    if not _is_possible_shape(dims):
        raise InputError(
            f"tensor {tensor.name} declares the impossible size {dims[:8]}; {EXPORT_AGAIN}"
        )
    if tensor.data_type == tensor.STRING:
        return 0
    return byte_count(ir.DataType(tensor.data_type), dims)


def _is_possible_shape(dims: list[int]) -> bool:
    if len(dims) > _MAX_RANK or min(dims, default=0) < 0:
        return False
    # NumPy refuses huge dims even beside a 0, so zeros do not count.
    return math.prod(dim for dim in dims if dim) < _MAX_ELEMENTS


def check_size(tensor: onnx.TensorProto, nbytes: int, raw_length: int | None) -> None:
    """Compare a tensor's dims with its data.

    Args:
        nbytes: Its `declared_bytes`.
        raw_length: The length of its raw data, or None if its data is in a typed field.
    """
    dtype = ir.DataType(tensor.data_type)
    if raw_length is not None and dtype != ir.DataType.STRING:
        needed, held, unit = nbytes, raw_length, "bytes"
    else:
        typed_field = getattr(tensor, onnx.helper.tensor_dtype_to_field(dtype))
        needed, held, unit = _typed_length(dtype, tensor.dims, nbytes), len(typed_field), "values"
    if held != needed:
        raise InputError(
            f"the declared size of tensor {tensor.name or '(unnamed)'}, {dtype}{tensor.dims[:]}, "
            f"needs {needed:,} {unit}, but its data holds {held:,}; {EXPORT_AGAIN}"
        )


def _typed_length(dtype: ir.DataType, dims: Sequence[int], nbytes: int) -> int:
    """How many entries a tensor has in a field such as `int32_data`."""
    if dtype in (ir.DataType.COMPLEX64, ir.DataType.COMPLEX128):
        return 2 * math.prod(dims)
    if dtype != ir.DataType.STRING and dtype.bitwidth in (2, 4):
        return nbytes  # an entry for each packed byte
    return math.prod(dims)


def normalize_bools(tensor: onnx.TensorProto) -> None:
    """In `int32_data`, ONNX Runtime takes all but 0 as true, and onnx-ir keeps the lowest byte."""
    if tensor.data_type == tensor.BOOL:
        tensor.int32_data[:] = [int(number != 0) for number in tensor.int32_data]


def external_entries(tensor: onnx.TensorProto) -> dict[str, str]:
    return {entry.key: entry.value for entry in tensor.external_data}


def check_location(location: str, tensor_name: str) -> None:
    """Refuse a data location that leaves the model's folder on any system."""
    if not isinstance(location, str):  # protobuf returns invalid UTF-8 as bytes
        raise InputError(
            f"the name of the data file of tensor {tensor_name} is not UTF-8, as ONNX requires; "
            f"{EXPORT_AGAIN} under another name"
        )
    if not location or "\0" in location:
        raise InputError(
            f"tensor {tensor_name} is external but names no data file; export it again"
        )
    first_part = posixpath.normpath(location.replace("\\", "/")).split("/")[0]
    if PureWindowsPath(location).anchor:  # which a POSIX root is too
        fault = "is absolute"
    elif first_part == "..":
        fault = "climbs out of the folder"
    else:
        return
    raise InputError(
        f"the data location {location} of tensor {tensor_name} {fault}; "
        "data files must lie in the model's folder"
    )
