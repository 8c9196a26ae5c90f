"""Compare the results of two runs."""

from __future__ import annotations

import enum
import math
import zlib
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from onnx_preflight.errors import InputError
from onnx_preflight.runtime import Feed

Masks = dict[str, NDArray[np.bool_]]  # some elements of each output

_RTOL = {"float64": 1e-10, "float32": 1e-4, "float16": 5e-3, "bfloat16": 4e-2}
_CHUNK = 2**16  # elements at a time, so that their errors stay in the processor's cache
_SAMPLE = 2**20  # the most elements that magnitudes are taken from
_LEAST_MASK = 900.0  # -1e3, with a logit added
_MASK_RATIO = 20  # how far above all other elements a mask's values are
_DENORMAL = 2e-38  # kernels may flush what is smaller to 0
_FEW_CHANNELS = 16
_FEW_ELEMENTS = 4

EXAGGERATION = 32  # how much further than rounding the jitter moves a value (diagnose/jitter.py)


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
    """How far two results are apart.

    Attributes:
        error: The largest absolute error.
        share: That error, relative to the largest element.
        is_noise: Whether the grade allows for how much rounding moves A's own result.
    """

    grade: Grade = Grade.SAME
    error: float = 0.0
    share: float = 0.0
    message: str = ""
    output: str = ""
    is_noise: bool = False


def rounding_tolerance(dtype: np.dtype[Any]) -> float:
    """The relative error that we put down to rounding; 0 for types that do not round."""
    return _RTOL.get(dtype.name, 0.0)


def is_float(array: NDArray[Any]) -> bool:
    return "float" in array.dtype.name


def compare_runs(a: Feed, b: Feed, tolerance: Tolerance, jittered: Sequence[Feed] = ()) -> Gap:
    """`jittered` holds results of A with jitter, whose spread widens the tolerance."""
    gaps = {n: compare(a[n], b[n], tolerance, [run[n] for run in jittered]) for n in a}
    return replace(worst_output(gaps), is_noise=bool(jittered))


def worst_output(gaps: dict[str, Gap]) -> Gap:
    return _worst([replace(gap, output=name) for name, gap in gaps.items()])


def unequal_elements(a: Feed, b: Feed) -> Masks:
    """Where the bits differ, in those numeric tensors that have one shape in both runs."""
    masks = {}
    for name, ours in a.items():
        theirs = b[name]
        if is_like(ours, theirs) and ours.dtype != object:
            bits = f"V{ours.itemsize}"
            masks[name] = np.asarray(ours.view(bits) != theirs.view(bits))
    return {name: mask for name, mask in masks.items() if mask.any()}


def zeroed(result: object, mask: NDArray[np.bool_] | None) -> object:
    """The result with 0 in these elements."""
    if mask is None or not isinstance(result, np.ndarray) or result.shape != mask.shape:
        return result
    changed = result.copy()
    changed[mask] = 0
    return changed


def is_like(a: object, b: object) -> bool:
    """Whether both are tensors, of one type and shape."""
    if not isinstance(a, np.ndarray) or not isinstance(b, np.ndarray):
        return False
    return bool(a.dtype == b.dtype and a.shape == b.shape)


def _worst(gaps: list[Gap]) -> Gap:
    """The first gap of the worst grade, with the largest error of any."""
    if not gaps:
        return Gap()
    return replace(
        max(gaps, key=lambda gap: gap.grade),
        error=max(gap.error for gap in gaps),
        share=max(gap.share for gap in gaps),
    )


def compare(a: object, b: object, tolerance: Tolerance, jittered: Sequence[Any] = ()) -> Gap:
    """Compare tensors, sequences, maps or absent optionals."""
    if isinstance(a, list) and isinstance(b, list):
        if len(a) != len(b):
            return _unlike(f"has {len(a)} elements in A and {len(b)} in B")
        rows = zip(a, b, *(each for each in jittered if len(each or ()) == len(a)))
        gaps = [compare(ours, theirs, tolerance, moved) for ours, theirs, *moved in rows]
        gap = _worst([replace(each, output=str(index)) for index, each in enumerate(gaps)])
        return replace(gap, message=f"element {gap.output} {gap.message}")
    if isinstance(a, dict) and isinstance(b, dict):
        if a.keys() != b.keys():
            return _unlike("has other keys in B")
        a, b, *jittered = [np.array([m[key] for key in a], np.float32) for m in (a, b, *jittered)]
    if a is None and b is None:
        return Gap()
    if not isinstance(a, np.ndarray) or not isinstance(b, np.ndarray):
        return _unlike(f"is {_kind(a)} in A and {_kind(b)} in B")
    if a.dtype != b.dtype:
        return _unlike(f"is {a.dtype} in A and {b.dtype} in B")
    if a.shape != b.shape:
        return _unlike(f"has shape {list(a.shape)} in A and {list(b.shape)} in B")
    return _compare_values(a, b, tolerance, [each for each in jittered if is_like(a, each)])


def has_content(value: object) -> bool:
    """Whether a result holds anything but NaN."""
    if isinstance(value, list):
        return any(map(has_content, value))
    if not isinstance(value, np.ndarray):
        return bool(value)
    return value.size > 0 and not (is_float(value) and np.isnan(value).all())


def content_digest(value: object) -> bytes:
    """A checksum of a result. Tensors that repeat one number have the same, at any length."""
    if isinstance(value, list):
        return b"".join(dict.fromkeys(map(content_digest, value)))
    if not isinstance(value, np.ndarray):
        return repr(value).encode()
    flat = np.ascontiguousarray(value).reshape(-1)
    if (flat == flat[:1]).all():
        flat = flat[:1]
    data = repr(flat.tolist()).encode() if flat.dtype == object else flat.view(np.uint8).data
    return zlib.crc32(data).to_bytes(4, "little")


def _unlike(message: str) -> Gap:
    return Gap(Grade.APART, math.inf, math.inf, message)


def _kind(value: object) -> str:
    if value is None:
        return "absent"
    return "a tensor" if isinstance(value, np.ndarray) else "a sequence"


class Magnitudes(NamedTuple):
    """The sizes of a tensor's elements, without zeros, infinities and mask values."""

    typical: float = 0.0  # the median
    large: float = 0.0  # the 99th percentile
    largest: float = 0.0


def magnitudes(array: NDArray[Any]) -> Magnitudes:
    if array.dtype == object:
        return Magnitudes()
    stride = (array.size // _SAMPLE + 1) | 1  # odd, so as not to fall in step with an even axis
    with np.errstate(invalid="ignore"):
        dtype = np.float32 if array.dtype == np.float32 else np.float64
        values = array.reshape(-1)[::stride].astype(dtype, copy=False)
        sizes = _unmasked_sizes(values[np.abs(values) < 1e30])
    sizes = sizes[sizes > 0]
    if not sizes.size:
        return Magnitudes()
    sizes.sort()  # much faster than np.quantile
    return Magnitudes(*(float(sizes[int(share * (sizes.size - 1))]) for share in (0.5, 0.99, 1)))


def _unmasked_sizes(values: NDArray[Any]) -> NDArray[Any]:
    """Leave out mask values, such as -1e4 or -1e9: of one sign, far above the rest."""
    sizes: NDArray[Any] = np.abs(values)
    if sizes.max(initial=0) < _LEAST_MASK:
        return sizes
    ranked = np.sort(sizes)
    below, above = ranked[:-1], ranked[1:]
    for floor in above[(above >= _LEAST_MASK) & (above > _MASK_RATIO * below)]:
        masked = values[sizes >= floor]
        if (masked < 0).all() or (masked > 0).all():
            return np.extract(sizes < floor, sizes)
    return sizes


class _Scale:
    """The magnitude that errors in a tensor are held against: its own, or a channel's if smaller.

    Scores in 0..1 may share a tensor with boxes in pixels. Any axis may be that of the channels,
    so an element gets the least of the largest magnitudes of the slices that it lies in.
    """

    def __init__(self, array: NDArray[Any]) -> None:
        self.whole, self._shape = magnitudes(array), array.shape
        self._slices: dict[int, NDArray[Any]] = {}  # by axis, the largest magnitude of each slice
        for axis, count in enumerate(array.shape if array.ndim > 1 and is_float(array) else ()):
            # In a slice of a few elements, all may be small by chance.
            if count > 1 and (count <= _FEW_CHANNELS or array.size >= _FEW_ELEMENTS * count):
                others = tuple(other for other in range(array.ndim) if other != axis)
                ends = np.fmax.reduce(array, others), np.fmin.reduce(array, others)
                largest = np.abs(np.array(ends, np.float64)).max(axis=0)
                if (largest < self.whole.large).any():
                    self._slices[axis] = largest

    def of_channels(self, places: NDArray[Any]) -> NDArray[Any]:
        """For elements at these places in the flattened tensor, the magnitude of their channel."""
        least = np.full(places.shape, np.inf)
        for axis, largest in self._slices.items():
            index = places // math.prod(self._shape[axis + 1 :]) % self._shape[axis]
            least = np.fmin(least, largest[index])
        return least


def within_rounding(a: NDArray[Any], b: NDArray[Any]) -> bool:
    """Whether two float tensors inside the models are as near as rounding explains."""
    scale, rtol = _Scale(a), rounding_tolerance(a.dtype)
    level = scale.whole.typical + scale.whole.largest / 100
    for span in _unequal_chunks(a, b):
        x, y = a.reshape(-1)[span], b.reshape(-1)[span]
        # A channel that a Relu has almost silenced keeps the errors of the values before it.
        channels = 10 * scale.of_channels(span.start + np.arange(x.size))
        levels = np.clip(channels, level / 1000, level)
        if (_distance(x, y) > rtol * (levels + _finite_sizes(x))).any():
            return False
    return True


def _distance(a: NDArray[Any], b: NDArray[Any]) -> NDArray[Any]:
    """The absolute errors. They are infinite between a number and NaN, or between two strings."""
    if a.dtype == object:
        return np.where(a == b, 0, np.inf)
    with np.errstate(all="ignore"):
        x, y = a.astype(np.float64), b.astype(np.float64)
        if not is_float(a):  # two integers past 2**53 may be one float
            return np.where(a == b, 0, np.maximum(np.abs(x - y), 1))
        alike = (x == y) | (np.isnan(x) & np.isnan(y))
        return np.where(alike, 0, np.nan_to_num(np.abs(x - y), nan=np.inf, posinf=np.inf))


def _finite_sizes(array: NDArray[Any]) -> NDArray[Any]:
    with np.errstate(invalid="ignore"):
        return np.nan_to_num(np.abs(array.astype(np.float64)), nan=0, posinf=0)


def _bounds(
    a: NDArray[Any], span: slice, scale: _Scale, tolerance: Tolerance, jittered: list[NDArray[Any]]
) -> tuple[Any, Any]:
    """For a span of the flattened tensor, the largest errors that are CLOSE and that are NEAR."""
    if not is_float(a):
        return 0, 0
    x, rounding = a.reshape(-1)[span], rounding_tolerance(a.dtype)
    size, channels = _finite_sizes(x), scale.of_channels(span.start + np.arange(x.size))
    rtol = rounding if tolerance.rtol is None else tolerance.rtol
    typical = np.minimum(channels, scale.whole.typical)
    atol = min(rtol, rounding) * typical if tolerance.atol is None else tolerance.atol
    close = atol + rtol * size
    if tolerance.given:
        return close, close
    near = rounding * (10 * (size + np.minimum(channels, scale.whole.large)) + 0.01)
    moves = [_finite_sizes(_distance(x, each.reshape(-1)[span])) for each in jittered]
    allowance = np.max(moves, axis=0) / EXAGGERATION + _DENORMAL if moves else 0
    return close + allowance, near + allowance


def _unequal_chunks(a: NDArray[Any], b: NDArray[Any]) -> Iterator[slice]:
    """The spans of the flattened tensors in which some bit differs."""
    flat_a, flat_b = a.reshape(-1), b.reshape(-1)
    for start in range(0, a.size, _CHUNK):
        span = slice(start, start + _CHUNK)
        x, y = flat_a[span], flat_b[span]
        same = x.tolist() == y.tolist() if a.dtype == object else x.tobytes() == y.tobytes()
        if not same:
            yield span


def _compare_values(
    a: NDArray[Any], b: NDArray[Any], tolerance: Tolerance, jittered: list[NDArray[Any]]
) -> Gap:
    spans = list(_unequal_chunks(a, b))
    if not spans:
        return Gap()
    scale = _Scale(a)
    flat_a, flat_b = a.reshape(-1), b.reshape(-1)
    grade = Grade.CLOSE
    error = 0.0
    count = 0  # of the elements past the tolerance
    example_error, example_index = -1.0, 0
    for span in spans:
        errors = _distance(flat_a[span], flat_b[span])
        close, near = _bounds(a, span, scale, tolerance, jittered)
        outside = errors > close
        count += int(outside.sum())
        error = max(error, float(errors.max()))
        if outside.any():
            apart = (errors > near).any()
            grade = max(grade, Grade.APART if apart else Grade.NEAR)
        # The example is an element past the tolerance, if there is one.
        ranked = np.where(outside, errors, 0) if count else errors
        if ranked.max() >= example_error:
            example_error, example_index = float(ranked.max()), span.start + int(ranked.argmax())

    place = [int(i) for i in np.unravel_index(example_index, a.shape)]
    example = f"{a.flat[example_index]!s} in A and {b.flat[example_index]!s} in B at index {place}"
    if count:
        message = f"differs in {count:,} of {a.size:,} values, such as {example}"
    elif error:
        message = f"has other bits, such as {example}"
    else:
        return Gap(grade, message="has other bits in a zero's sign or a NaN")
    share = error / scale.whole.largest if scale.whole.largest else math.inf
    return Gap(grade, error, share, message)
