"""What travels to the worker and back. The worker sends plain tuples; here they get names."""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import numpy as np
import onnx_ir as ir

Feed = dict[str, Any]  # arrays, lists of arrays (sequences), or None (an absent optional)
Results = Iterator[tuple[str, Any]]  # a run's outputs, one at a time

_USER_DEFINED = 2  # `dtype.isbuiltin` of the types that NumPy lacks, such as bf16 and int4


class Tiled(NamedTuple):
    """A tensor that the worker makes, by repeating a pattern until the dims are filled."""

    pattern: np.ndarray[Any, Any]
    dims: tuple[int, ...]


class Summary(NamedTuple):
    """What is told of a result that stays in the worker. All is None unless it holds numbers.

    Attributes:
        elements: Of a small result, unless a checksum was asked for.
        ends: Its least and greatest integer, likewise.
    """

    dims: tuple[int, ...] | None
    elements: list[Any] | None
    ends: tuple[int, int] | None
    checksum: int | None


class Reply(NamedTuple):
    error: str | None
    result: Any
    seconds: float  # of processor time


class Port(NamedTuple):
    """An input or output as a session describes it."""

    name: str
    type: str  # such as `seq(tensor(float))`
    shape: list[int | str | None]


class Ports(NamedTuple):
    inputs: list[Port]
    overridable: list[Port]
    outputs: list[Port]


def encode(feed: Mapping[str, Any]) -> Feed:
    """The feed, with each tensor of a type that NumPy lacks as `(ONNX type, carrier array)`."""
    return {name: _encode(value) for name, value in feed.items()}


def decode(results: Feed) -> Feed:
    return {name: _decode(value) for name, value in results.items()}


def _encode(value: object) -> object:
    if not isinstance(value, np.ndarray) or value.dtype.isbuiltin != _USER_DEFINED:
        return value
    tensor = ir.Tensor(value)
    carrier = np.zeros(value.shape, np.uint16 if tensor.dtype.bitwidth == 16 else np.uint8)
    raw = np.frombuffer(tensor.tobytes(), np.uint8)
    carrier.reshape(-1).view(np.uint8)[: raw.size] = raw
    return int(tensor.dtype), carrier


def _decode(value: object) -> object:
    if not isinstance(value, tuple):
        return value
    onnx_type, carrier = value
    dtype = ir.DataType(onnx_type)
    if dtype.bitwidth >= 8:
        return carrier.view(dtype.numpy())
    packed = carrier.reshape(-1)[: math.ceil(carrier.size * dtype.bitwidth / 8)]
    return ir.PackedTensor(packed, dtype, shape=carrier.shape).numpy()
