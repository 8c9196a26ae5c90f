"""Just enough of protobuf's wire format to take large tensors' bytes out and put them back.

A payload is swapped for a short token in the same field, so protobuf still parses, merges and
judges everything else. What this module does not understand, it passes on untouched.
"""

from __future__ import annotations

import enum
import io
import os
import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import IO, Generic, NamedTuple, TypeVar

import onnx

from onnx_preflight.storage.protos.tokens import Tokens

MAX_NESTING = 30  # subgraphs; protobuf itself gives up soon after
LIFT_FROM = 4096  # bytes

T = TypeVar("T")


class _Message(enum.Enum):
    MODEL = enum.auto()
    FUNCTION = enum.auto()
    GRAPH = enum.auto()
    NODE = enum.auto()
    ATTRIBUTE = enum.auto()
    TENSOR = enum.auto()


# The fields that lead from a model to its tensors, by their numbers in onnx.proto.
_CHILDREN = {
    _Message.MODEL: {7: _Message.GRAPH, 25: _Message.FUNCTION},
    _Message.FUNCTION: {7: _Message.NODE, 11: _Message.ATTRIBUTE},
    _Message.GRAPH: {1: _Message.NODE, 5: _Message.TENSOR},
    _Message.NODE: {5: _Message.ATTRIBUTE},
    _Message.ATTRIBUTE: {
        5: _Message.TENSOR,
        6: _Message.GRAPH,
        10: _Message.TENSOR,
        11: _Message.GRAPH,
    },
}
_ATTRIBUTE_T = 5
_DATA_TYPE, _FLOAT_DATA, _RAW_DATA = 2, 4, 9  # of a tensor

# Wire types. A field's key is `number << 3 | wire type`.
_VARINT, _FIXED64, _SIZED, _GROUP, _FIXED32 = 0, 1, 2, 3, 5
_PAYLOAD_BYTES = {_VARINT: 0, _FIXED64: 8, _FIXED32: 4}  # a varint is read with the key
_LONGEST_VARINT = 10
_LONGEST_VARINT32 = 5

# Each item of an attribute's list is a field, and a forest has millions: `floats`, `ints` and
# short `strings`. This matches a run of them.
_LONGEST_ITEM = 32  # bytes
_SHORT_STRING = b"|".join(rb"\x%02x.{%d}" % (length, length) for length in range(_LONGEST_ITEM + 1))
_LIST_ITEMS = re.compile(
    rb"(?s)(?:\x3d.{4}|\x40[\x80-\xff]{0,9}[\x00-\x7f]|\x4a(?:%s))*" % _SHORT_STRING
)
_LIST_FIELDS = (7, 8, 9)
_RUN_BYTES = 1 << 12


class Malformed(Exception):
    """Bytes that protobuf would refuse too."""


class Truncated(Malformed):
    """A field runs past the end of the file."""


class TooDeep(Malformed):
    """Subgraphs nest past MAX_NESTING."""


def lift(file: IO[bytes], token: Callable[[int, int], bytes], smallest: int = LIFT_FROM) -> bytes:
    """A model file's bytes, with `token(offset, length)` for each large tensor's data."""

    def is_large(start: int, end: int) -> bool:
        return end - start >= smallest

    def token_for(start: int, end: int) -> _Payload[bytes]:
        data = token(start, end - start)
        return _Payload([data], len(data))

    return b"".join(_Editor(file, is_large, token_for).edit_model())


def splice(data: bytes, tokens: Tokens[T], length: Callable[[T], int]) -> Sequence[bytes | T]:
    """A serialized model in pieces, with each token's item in place of the token."""

    def has_token(start: int, end: int) -> bool:
        return data.find(tokens.prefix, start, end) >= 0

    def item_for(start: int, end: int) -> _Payload[T]:
        item = tokens.get(data[start:end])
        assert item is not None
        return _Payload([item], length(item))

    if not tokens.items:
        return [data]
    return _Editor(io.BytesIO(data), has_token, item_for).edit_model()


class _Field(NamedTuple):
    """A field in the file: its key is at `start`, and its content from `payload` to `end`."""

    number: int
    wire_type: int
    start: int
    payload: int
    end: int

    @property
    def is_opaque(self) -> bool:
        """Whether this is the unread rest of a message, which may hold any field."""
        return self.wire_type == _GROUP


@dataclass(frozen=True)
class _Payload(Generic[T]):
    """The new content of a field, and the bytes that it will take."""

    pieces: list[bytes | T]
    length: int


class _Editor(Generic[T]):
    """Swaps tensor data, and corrects the lengths of the messages around it.

    Args:
        wanted: Whether a range of bytes may be, or hold, data to swap. No other range is read.
        swap: What goes in place of the data in a range.
    """

    def __init__(
        self,
        file: IO[bytes],
        wanted: Callable[[int, int], bool],
        swap: Callable[[int, int], _Payload[T]],
    ) -> None:
        self._file = file
        self._wanted = wanted
        self._swap = swap
        self._size = file.seek(0, os.SEEK_END)

    def edit_model(self) -> list[bytes | T]:
        # The main graph is at depth 0.
        return self._edit(_Message.MODEL, 0, self._size, depth=-1, merged=False).pieces

    def _edit(self, kind: _Message, start: int, end: int, depth: int, merged: bool) -> _Payload[T]:
        """One message. `merged` says that protobuf may merge a tensor with another."""
        if kind in (_Message.GRAPH, _Message.FUNCTION):
            depth += 1
        if depth > MAX_NESTING:
            raise TooDeep

        fields: Iterable[_Field] = self._fields(start, end, kind is _Message.ATTRIBUTE)
        if kind is _Message.TENSOR:
            fields = list(fields)
            # Merging appends `float_data` but replaces `raw_data`, so there the two differ.
            floats_are_raw = not merged and self._floats_are_raw(fields)
            numbers = {_FLOAT_DATA if floats_are_raw else _RAW_DATA}
        else:
            numbers = set(_CHILDREN[kind])
        if kind is _Message.ATTRIBUTE:
            fields = list(fields)
            maybe_tensors = [f for f in fields if f.number == _ATTRIBUTE_T or f.is_opaque]
            merged = len(maybe_tensors) > 1

        pieces: list[bytes | T] = []
        length = end - start
        copied_to = start
        for field in fields:
            if field.number not in numbers or field.wire_type != _SIZED:
                continue
            if not self._wanted(field.payload, field.end):
                continue
            if kind is _Message.TENSOR:
                number = _RAW_DATA
                payload = self._swap(field.payload, field.end)
            else:
                number = field.number
                child = _CHILDREN[kind][number]
                payload = self._edit(child, field.payload, field.end, depth, merged)
            header = _encode_varint(number << 3 | _SIZED) + _encode_varint(payload.length)
            pieces.append(self._read(copied_to, field.start) + header)
            pieces.extend(payload.pieces)
            length += len(header) + payload.length - (field.end - field.start)
            copied_to = field.end
        pieces.append(self._read(copied_to, end))
        return _Payload(pieces, length)

    def _floats_are_raw(self, fields: list[_Field]) -> bool:
        """Whether a tensor's data is one packed `float_data`, whose bytes are its `raw_data`."""
        maybe_data = [f for f in fields if f.number in (_FLOAT_DATA, _RAW_DATA) or f.is_opaque]
        if len(maybe_data) != 1:
            return False
        (data,) = maybe_data
        if data.number != _FLOAT_DATA or (data.end - data.payload) % 4 != 0:
            return False
        types = [self._read(f.start, f.end) for f in fields if f.number == _DATA_TYPE]
        return types == [bytes([_DATA_TYPE << 3 | _VARINT, onnx.TensorProto.FLOAT])]

    def _fields(self, position: int, end: int, skips_lists: bool) -> Iterator[_Field]:
        while position < end:
            head = self._read(position, position + 2 * _LONGEST_VARINT)
            key, key_end = _decode_varint(head, 0)
            number, wire_type = key >> 3, key & 7
            value, head_end = 0, key_end
            if wire_type in (_VARINT, _SIZED):
                value, head_end = _decode_varint(head, key_end)

            # No writer of ONNX makes these. Protobuf may judge the rest of the message.
            long_key = key_end > _LONGEST_VARINT32
            long_length = wire_type == _SIZED and head_end - key_end > _LONGEST_VARINT32
            if wire_type == _GROUP or long_key or long_length:
                yield _Field(0, _GROUP, start=position, payload=position, end=end)
                return
            if number == 0 or wire_type not in (_VARINT, _FIXED64, _SIZED, _FIXED32):
                raise Malformed

            payload = position + head_end
            field_end = payload + (value if wire_type == _SIZED else _PAYLOAD_BYTES[wire_type])
            if field_end > end:
                raise Truncated if end == self._size else Malformed
            yield _Field(number, wire_type, position, payload, field_end)
            position = field_end
            if skips_lists and number in _LIST_FIELDS and field_end - payload <= _LONGEST_ITEM:
                run = _LIST_ITEMS.match(self._read(position, min(position + _RUN_BYTES, end)))
                position += run.end() if run else 0

    def _read(self, start: int, end: int) -> bytes:
        self._file.seek(start)
        return self._file.read(end - start)


def _decode_varint(data: bytes, position: int) -> tuple[int, int]:
    """The number at `position`, and the position after it."""
    if position < len(data) and data[position] < 0x80:  # by far the commonest case
        return data[position], position + 1
    value = 0
    for index, byte in enumerate(data[position : position + _LONGEST_VARINT]):
        value |= (byte & 0x7F) << (7 * index)
        if byte < 0x80:
            return value, position + index + 1
    raise Truncated if len(data) < position + _LONGEST_VARINT else Malformed


def _encode_varint(value: int) -> bytes:
    data = bytearray()
    while value >= 0x80:
        data.append((value & 0x7F) | 0x80)
        value >>= 7
    data.append(value)
    return bytes(data)
