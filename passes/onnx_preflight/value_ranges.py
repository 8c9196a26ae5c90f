"""The values that an input takes, as `--range` gives them. They bound generated inputs only."""

from __future__ import annotations

import math
from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple

import numpy as np
import onnx_ir as ir

from onnx_preflight.errors import InputError
from onnx_preflight.graph import callable_inputs


class ValueRange(NamedTuple):
    """Both ends belong to it."""

    low: float
    high: float

    def __str__(self) -> str:
        return f"{self.low}..{self.high}"

    def holds(self, number: float) -> bool:
        return self.low <= number <= self.high


# ["pixels=0..255"], or {"pixels": (0, 255)}.
RangeSpecs = Mapping[str, tuple[float, float] | str] | Iterable[str] | None


def parse_value_ranges(specs: RangeSpecs) -> dict[str, ValueRange]:
    """From the keyword `range`."""
    if isinstance(specs, Mapping):
        return {name: _parsed(name, ends, f"{name}={ends}") for name, ends in specs.items()}
    found: dict[str, ValueRange] = {}
    for spec in [specs] if isinstance(specs, str) else specs or ():
        name, _, text = (part.strip() for part in str(spec).rpartition("="))
        ends = _parsed(name, text, spec)
        if found.setdefault(name, ends) != ends:
            raise InputError(f"input {name} has the ranges {found[name]} and {ends}; keep one")
    return found


def _parsed(name: str, ends: Any, spec: str) -> ValueRange:
    try:
        low, high = map(_number, ends.split("..") if isinstance(ends, str) else ends)
        is_read = bool(name) and math.isfinite(high - low)
    except (ValueError, TypeError, OverflowError):
        is_read = False
    if not is_read:
        raise InputError(f"cannot read --range {spec}: write INPUT=LOW..HIGH, such as audio=-1..1")
    if low > high:
        raise InputError(f"--range {spec} is empty; put the lower end first")
    return ValueRange(low, high)


def _number(given: object) -> float:
    """An integer stays one, since a float cannot hold every int64."""
    text = str(given).strip()
    return int(text) if text.lstrip("+-").isdigit() else float(text)


def resolve_value_ranges(model: ir.Model, specs: RangeSpecs) -> dict[str, ValueRange]:
    """Each range, narrowed to the least and the greatest value in it that its input can hold."""
    ports = {str(port.name): port for port in callable_inputs(model)}
    resolved = {}
    for name, ends in parse_value_ranges(specs).items():
        if name not in ports:
            required = ", ".join(key for key, port in ports.items() if not port.is_initializer())
            raise InputError(f"--range names {name}, but the open inputs are {required or 'none'}")
        default = ports[name].const_value
        dtype = ports[name].dtype or (default.dtype if default else ir.DataType.UNDEFINED)
        resolved[name] = _within_type(ends, dtype, name)
    return resolved


def _within_type(ends: ValueRange, dtype: ir.DataType, name: str) -> ValueRange:
    described = f"input {name} is {dtype.name.lower()}"
    if dtype.is_floating_point():
        low, high = max(ends.low, float(dtype.min)), min(ends.high, float(dtype.max))
        if low == high:  # `0.1..0.1` means the float that stands for 0.1
            low = high = float(dtype.numpy().type(low))
        elif low < high:
            low, high = _rounded_toward(low, high, dtype), _rounded_toward(high, low, dtype)
    elif dtype.is_integer() or dtype == ir.DataType.BOOL:
        least, most = (int(dtype.min), int(dtype.max)) if dtype.is_integer() else (0, 1)
        low, high = max(math.ceil(ends.low), least), min(math.floor(ends.high), most)
    else:
        raise InputError(f"{described}, which has no range; give samples with --inputs")
    if low > high:
        raise InputError(f"{described}, which has no value in {ends}; widen its --range")
    return ValueRange(low, high)


def _rounded_toward(number: float, other: float, dtype: ir.DataType) -> float:
    typed = dtype.numpy().type
    nearest = typed(number)
    if float(nearest) < number < other:
        nearest = np.nextafter(nearest, typed(dtype.max))
    elif float(nearest) > number > other:
        nearest = np.nextafter(nearest, typed(dtype.min))
    return float(nearest)
