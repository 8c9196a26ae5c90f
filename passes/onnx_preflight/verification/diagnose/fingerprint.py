"""A few bytes that stand for a value of any size."""

from __future__ import annotations

import hashlib
import math
from dataclasses import dataclass
from functools import cache
from typing import Any

import numpy as np
from numpy.typing import NDArray

from onnx_preflight.verification.compare import is_float

_SKETCH = 31  # numbers in a sketch
_SMALL = 8  # elements


@dataclass(frozen=True)
class Fingerprint:
    """Equal digests mean equal bits. The distance of two sketches estimates that of the tensors."""

    digest: bytes
    dtype: np.dtype[Any] | None = None
    shape: tuple[int, ...] | None = None
    sketch: NDArray[np.float64] | None = None
    elements: object = None  # of a small tensor

    @property
    def is_size(self) -> bool:
        """Whether it is a few integers, which unrelated values often share."""
        return self.elements is not None and self.sketch is None

    def distance(self, other: Fingerprint) -> float:
        """An estimate of the relative error between two float tensors."""
        if self.sketch is None or other.sketch is None or self.shape != other.shape:
            return np.inf
        scale = max(np.linalg.norm(self.sketch), np.linalg.norm(other.sketch))
        return float(np.linalg.norm(self.sketch - other.sketch) / scale) if scale else 0.0


def fingerprint(value: object) -> Fingerprint:
    if not isinstance(value, np.ndarray):
        parts = [fingerprint(v).digest for v in value] if isinstance(value, list) else value
        return Fingerprint(hashlib.sha256(repr(parts).encode()).digest())
    flat = np.ascontiguousarray(value).reshape(-1)
    digest = hashlib.sha256(f"{value.dtype}{value.shape}".encode())
    if flat.dtype == object:
        digest.update(repr(flat.tolist()).encode())
    else:
        digest.update(flat.view(np.uint8).data)
    sketch = _sketch(flat) if is_float(value) else None
    small = value.tolist() if value.size <= _SMALL else None
    return Fingerprint(digest.digest(), value.dtype, value.shape, sketch, small)


@cache
def _weights() -> NDArray[np.float64]:
    return np.random.default_rng(0).uniform(-1, 1, 2**13)


def _sketch(flat: NDArray[Any]) -> NDArray[np.float64]:
    """Randomly weighted sums of the elements, without NaN, infinities and values past 1e30."""
    total, step = np.zeros(_SKETCH), _SKETCH * len(_weights())
    for start in range(0, flat.size, step):
        part = flat[start : start + step]
        block = np.zeros(math.ceil(part.size / _SKETCH) * _SKETCH)
        with np.errstate(invalid="ignore"):
            block[: part.size] = part
            block[~(np.abs(block) < 1e30)] = 0
        rows = block.reshape(-1, _SKETCH)
        total = np.roll(total, 1) + np.einsum("r,rk->k", _weights()[: len(rows)], rows)
    return total
