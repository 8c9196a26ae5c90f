"""Compare the results of two runs."""

from __future__ import annotations

import enum
import math
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import onnx_ir as ir
from numpy.typing import NDArray

from onnx_preflight.errors import InputError
from onnx_preflight.runtime import Feed
from onnx_preflight.verification.samples import callable_inputs

_RTOL = {"float64": 1e-10, "float32": 1e-4, "float16": 5e-3, "bfloat16": 4e-2}
_CHUNK = 2**20


class Grade(enum.IntEnum):
    SAME = 0
    CLOSE = 1
    NEAR = 2  # a little past the tolerance: close only if tracing shows that it is all rounding
    APART = 3


@dataclass(frozen=True)
class Tolerance:
    """The user's tolerances, where given."""

    rtol: float | None = None
    atol: float | None = None

    def __post_init__(self) -> None:
        for name, value in (("rtol", self.rtol), ("atol", self.atol)):
            if value is not None and not 0 <= value < math.inf:
                raise InputError(f"--{name} must be a finite number from 0 up, not {value}")

    @property
    def given(self) -> bool:
        return self.rtol is not None or self.atol is not None


@dataclass(frozen=True)
class Gap:
    """How far two results are apart. `error` is absolute, and `share` relative to the largest."""

    grade: Grade = Grade.SAME
    error: float = 0.0
    share: float = 0.0
    message: str = ""
    output: str = ""


def rounding_tolerance(dtype: np.dtype[Any]) -> float:
    """The relative error that we put down to rounding; 0 for types that do not round."""
    return _RTOL.get(dtype.name, 0.0)


def is_float(array: NDArray[Any]) -> bool:
    return "float" in array.dtype.name


def compare_runs(a: Feed, b: Feed, tolerance: Tolerance) -> Gap:
    """The gap of the first of the worst outputs, with the largest error of any."""
    gaps = [replace(compare(a[name], b[name], tolerance), output=name) for name in a]
    worst = max(gaps, key=lambda gap: gap.grade, default=Gap())
    error, share = (max((getattr(g, k) for g in gaps), default=0) for k in ("error", "share"))
    return replace(worst, error=error, share=share)


def compare(a: Any, b: Any, tolerance: Tolerance) -> Gap:
    """Compare tensors, sequences, maps or absent optionals."""
    if isinstance(a, list) and isinstance(b, list):
        if len(a) != len(b):
            return _unlike(f"has {len(a)} elements in A and {len(b)} in B")
        gap = compare_runs(dict(enumerate(a)), dict(enumerate(b)), tolerance)  # type: ignore[arg-type]
        return replace(gap, message=f"element {gap.output} {gap.message}")
    if isinstance(a, dict) and isinstance(b, dict):
        if a.keys() != b.keys():
            return _unlike("has other keys in B")
        a, b = (np.array([side[key] for key in a], np.float32) for side in (a, b))
    if a is None and b is None:
        return Gap()
    if not isinstance(a, np.ndarray) or not isinstance(b, np.ndarray):
        return _unlike(f"is {_kind(a)} in A and {_kind(b)} in B")
    if a.dtype != b.dtype:
        return _unlike(f"is {a.dtype} in A and {b.dtype} in B")
    if a.shape != b.shape:
        return _unlike(f"has shape {list(a.shape)} in A and {list(b.shape)} in B")
    return _compare_values(a, b, tolerance)


def evidence(value: Any) -> bool:
    """Whether a result holds anything but NaN."""
    if isinstance(value, list):
        return any(map(evidence, value))
    if not isinstance(value, np.ndarray):
        return bool(value)
    return value.size > 0 and not (is_float(value) and np.isnan(value).all())


def interface_difference(a: ir.Model, b: ir.Model) -> tuple[ir.Value, str] | None:
    """A change of inputs or outputs that would break a caller of A."""
    ours, theirs = ({value.name: value for value in callable_inputs(m)} for m in (a, b))
    for name, value in theirs.items():
        if not value.is_initializer() and name not in ours:
            return value, f"B needs an input {name} that A does not have"
        if not value.is_initializer() and ours[name].is_initializer():
            return value, f"input {name} has a default in A and none in B"
    outputs = [{value.name: value for value in model.graph.outputs} for model in (a, b)]
    for role, (mine, other) in {"input": [ours, theirs], "output": outputs}.items():
        for name, value in mine.items():
            if name not in other:
                kind = "overridable input" if role == "input" and value.is_initializer() else role
                return value, f"B has no {kind} {name}"
            types = value.type, other[name].type
            if None not in types and types[0] != types[1]:
                return value, f"{role} {name} is {types[0]} in A and {types[1]} in B"
    for name, value in outputs[1].items():
        if name not in outputs[0]:
            return value, f"B has an output {name} that A does not have"
    for first, second in zip(*outputs):
        if first != second:
            return outputs[0][first], f"B has output {second} in the place of {first}"
    return None


def _unlike(message: str) -> Gap:
    return Gap(Grade.APART, math.inf, math.inf, message)


def _kind(value: Any) -> str:
    return (
        "absent" if value is None else "a tensor" if isinstance(value, np.ndarray) else "a sequence"
    )


def _chunks(array: NDArray[Any]) -> Iterator[NDArray[Any]]:
    flat = array.reshape(-1)
    return (flat[start : start + _CHUNK] for start in range(0, flat.size, _CHUNK))


def _compare_values(a: NDArray[Any], b: NDArray[Any], tolerance: Tolerance) -> Gap:
    unlike = [
        index
        for index, (x, y) in enumerate(zip(_chunks(a), _chunks(b)))
        if (x.tolist() != y.tolist() if a.dtype == object else x.tobytes() != y.tobytes())
    ]
    if not unlike:
        return Gap()
    typical, large, largest = magnitudes(a) if a.dtype != object else (0, 0, 0)
    grade, error, worst, count = Grade.CLOSE, 0.0, (-1.0, 0), 0
    for index in unlike:
        span = slice(index * _CHUNK, (index + 1) * _CHUNK)
        with np.errstate(all="ignore"):
            errors, allowed, loose = _errors(a.flat[span], b.flat[span], typical, large, tolerance)
        outside = errors > allowed
        count += int(outside.sum())
        error = max(error, float(errors.max()))
        if outside.any():
            grade = max(grade, Grade.APART if (errors > loose).any() else Grade.NEAR)
        ranked = np.where(outside, errors, 0) if count else errors
        worst = max(worst, (float(ranked.max()), span.start + int(ranked.argmax())))
    place = [int(i) for i in np.unravel_index(worst[1], a.shape)]
    example = f"{a.flat[worst[1]]!s} in A and {b.flat[worst[1]]!s} in B"
    if count:
        message = f"differs in {count:,} of {a.size:,} values, such as {example} at index {place}"
    elif error:
        message = f"has other bits, such as {example} at index {place}"
    else:
        message = "has other bits in a zero's sign or a NaN"
    return Gap(grade, error, error / largest if largest else math.inf if error else 0.0, message)


def magnitudes(array: NDArray[Any]) -> tuple[float, float, float]:
    """The median, 99th percentile and largest size of the finite elements that are not 0."""
    with np.errstate(invalid="ignore"):
        sizes = np.abs(array.flat[:: (array.size // _CHUNK + 1) | 1].astype(np.float64))
    sizes = sizes[(sizes > 0) & (sizes < 1e30)]  # above that it is a mask's stand-in for infinity
    if not sizes.size:
        return 0, 0, 0
    typical, large, largest = np.quantile(sizes, [0.5, 0.99, 1], method="lower").tolist()
    return typical, large, largest


def _errors(
    a: NDArray[Any], b: NDArray[Any], typical: float, large: float, tolerance: Tolerance
) -> tuple[NDArray[Any], Any, Any]:
    """The absolute errors, what the tolerance allows, and what rounding might explain."""
    if a.dtype == object:
        return np.where(a == b, 0, np.inf), 0, 0
    x, y = a.astype(np.float64), b.astype(np.float64)
    if not is_float(a):  # two integers past 2**53 may be one float
        return np.where(a == b, 0, np.maximum(np.abs(x - y), 1)), 0, 0
    alike = (x == y) | (np.isnan(x) & np.isnan(y))
    errors = np.where(alike, 0, np.nan_to_num(np.abs(x - y), nan=np.inf, posinf=np.inf))
    size, default = np.where(np.isfinite(x), np.abs(x), 0), rounding_tolerance(a.dtype)
    rtol = default if tolerance.rtol is None else tolerance.rtol
    atol = min(rtol, default) * typical if tolerance.atol is None else tolerance.atol
    allowed = atol + rtol * size
    loose = allowed if tolerance.given else default * (10 * (size + large) + 0.01)
    return errors, allowed, loose
