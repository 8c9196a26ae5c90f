"""Just enough of protobuf's wire format to take large tensors' bytes out and put them back.

A payload is swapped for a short token in the same field, so protobuf still parses, merges and
judges everything else. What this module does not understand, it passes on untouched.
"""

from __future__ import annotations

import io
import os
from collections.abc import Callable, Iterator, Sequence
from typing import IO, Generic, NamedTuple, TypeVar

import onnx

MAX_NESTING = 30  # subgraphs; protobuf itself gives up soon after
LIFT_FROM = 4096  # bytes

T = TypeVar("T")

# The fields that lead from a model to its tensors.
_CHILDREN = {
    "model": {7: "graph", 25: "function"},
    "function": {7: "node", 11: "attribute"},
    "graph": {1: "node", 5: "tensor"},
    "node": {5: "attribute"},
    "attribute": {5: "tensor", 6: "graph", 10: "tensor", 11: "graph"},
}
_DATA_TYPE, _FLOAT_DATA, _RAW_DATA = 2, 4, 9
_VARINT, _FIXED64, _SIZED, _GROUP, _FIXED32 = 0, 1, 2, 3, 5
_WIDTHS = {_VARINT: 0, _FIXED64: 8, _FIXED32: 4}


class Malformed(Exception):
    """Bytes that protobuf would refuse too."""


class Truncated(Malformed):
    """A field runs past the end of the file."""


class TooDeep(Malformed):
    """Subgraphs nest past MAX_NESTING."""


class Tokens(Generic[T]):
    """Short byte strings that stand for payloads. No file can forge one."""

    def __init__(self) -> None:
        self.prefix = os.urandom(16)
        self.items: list[T] = []

    def add(self, item: T) -> bytes:
        self.items.append(item)
        return self.prefix + len(self.items).to_bytes(8, "little")

    def get(self, data: bytes) -> T | None:
        if not data.startswith(self.prefix):
            return None
        return self.items[int.from_bytes(data[16:], "little") - 1]


def lift(file: IO[bytes], token: Callable[[int, int], bytes], smallest: int = LIFT_FROM) -> bytes:
    """A model file's bytes, with `token(offset, length)` for each large tensor's data."""

    def swap(start: int, end: int) -> tuple[bytes, int]:
        data = token(start, end - start)
        return data, len(data)

    editor = _Editor(file, lambda start, end: end - start >= smallest, swap)
    return b"".join(editor.model())


def splice(data: bytes, tokens: Tokens[T], length: Callable[[T], int]) -> Sequence[bytes | T]:
    """A serialized model in pieces, with each token's item in place of the token."""

    def swap(start: int, end: int) -> tuple[T, int]:
        item = tokens.get(data[start:end])
        assert item is not None
        return item, length(item)

    if not tokens.items:
        return [data]
    return _Editor(io.BytesIO(data), lambda a, b: data.find(tokens.prefix, a, b) >= 0, swap).model()


class _Field(NamedTuple):
    number: int
    wire_type: int
    start: int  # of the tag
    payload: int
    end: int


class _Editor(Generic[T]):
    """Swaps tensor data in the byte ranges that are `wanted`, and corrects the lengths above."""

    def __init__(
        self,
        file: IO[bytes],
        wanted: Callable[[int, int], bool],
        swap: Callable[[int, int], tuple[T, int]],
    ) -> None:
        self._file, self._wanted, self._swap = file, wanted, swap
        self._size = file.seek(0, os.SEEK_END)

    def model(self) -> list[bytes | T]:
        return self._message("model", 0, self._size, depth=-1)[0]

    def _message(
        self, kind: str, start: int, end: int, depth: int, merged: bool = False
    ) -> tuple[list[bytes | T], int]:
        depth += kind in ("graph", "function")
        if depth > MAX_NESTING:
            raise TooDeep
        fields: list[_Field] | Iterator[_Field] = self._fields(start, end)
        children = _CHILDREN.get(kind, {_RAW_DATA: "data"})
        if kind in ("attribute", "tensor"):
            fields = list(fields)
            if kind == "attribute":  # protobuf merges a tensor that is given twice
                merged = sum(f.number == 5 or f.wire_type == _GROUP for f in fields) > 1
            elif not merged and self._floats_are_raw(fields):
                children = {_FLOAT_DATA: "data"}
        pieces: list[bytes | T] = []
        length, copied = end - start, start
        for number, wire_type, tag, payload, stop in fields:
            if number not in children or wire_type != _SIZED or not self._wanted(payload, stop):
                continue
            inner: list[bytes | T]
            if kind == "tensor":
                item, size = self._swap(payload, stop)
                inner, number = [item], _RAW_DATA
            else:
                inner, size = self._message(children[number], payload, stop, depth, merged)
            header = _encode(number << 3 | _SIZED) + _encode(size)
            pieces += [self._read(copied, tag) + header, *inner]
            length += len(header) + size - (stop - tag)
            copied = stop
        return [*pieces, self._read(copied, end)], length

    def _floats_are_raw(self, fields: list[_Field]) -> bool:
        """Whether a tensor's data is one packed `float_data`, whose bytes are its `raw_data`."""
        data = [f for f in fields if f.number in (_FLOAT_DATA, _RAW_DATA) or f.wire_type == _GROUP]
        if len(data) != 1 or data[0].number != _FLOAT_DATA or (data[0].end - data[0].payload) % 4:
            return False
        types = [self._read(f.start, f.end) for f in fields if f.number == _DATA_TYPE]
        return types == [bytes([_DATA_TYPE << 3, onnx.TensorProto.FLOAT])]

    def _fields(self, position: int, end: int) -> Iterator[_Field]:
        while position < end:
            head = self._read(position, position + 20)
            key, tag_size = _decode(head, 0)
            wire_type, used, size = key & 7, tag_size, 0
            if wire_type in (_VARINT, _SIZED):
                size, used = _decode(head, tag_size)
            if wire_type == _GROUP or tag_size > 5 or (wire_type == _SIZED and used - tag_size > 5):
                yield _Field(0, _GROUP, position, position, end)  # no writer of ONNX makes these
                return
            if key < 8 or wire_type not in (_VARINT, _FIXED64, _SIZED, _FIXED32):
                raise Malformed
            payload = position + used
            stop = payload + _WIDTHS.get(wire_type, size)
            if stop > end:
                raise Truncated if end == self._size else Malformed
            yield _Field(key >> 3, wire_type, position, payload, stop)
            position = stop

    def _read(self, start: int, end: int) -> bytes:
        self._file.seek(start)
        return self._file.read(end - start)


def _decode(data: bytes, position: int) -> tuple[int, int]:
    if position < len(data) and data[position] < 0x80:
        return data[position], position + 1
    value = 0
    for index, byte in enumerate(data[position : position + 10]):
        value |= (byte & 0x7F) << 7 * index
        if byte < 0x80:
            return value, position + index + 1
    raise Truncated if len(data) < position + 10 else Malformed


def _encode(value: int) -> bytes:
    data = bytearray()
    while value >= 0x80:
        data.append(value & 0x7F | 0x80)
        value >>= 7
    return bytes([*data, value])
