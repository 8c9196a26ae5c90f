"""Take rounding out of B's trace, by giving it A's values in place of those that are near."""

from __future__ import annotations

import bisect
import os
from collections import defaultdict
from operator import attrgetter
from typing import IO, Any, NamedTuple

import numpy as np
import onnx_ir as ir
from numpy.typing import NDArray

from onnx_preflight.verification.compare import rounding_tolerance, within_rounding
from onnx_preflight.verification.diagnose.fingerprint import Fingerprint

SKETCH_SLACK = 10  # how far a sketch's estimate of an error may be off
_MOST_CANDIDATES = 3
_BY_NORM = attrgetter("norm")


class _Stored(NamedTuple):
    """A value of A, whose data is at `offset` in the file."""

    value: ir.Value
    fingerprint: Fingerprint
    norm: float
    offset: int


class RoundingFilter:
    """Two hooks for a `Trace`: `remember` for A's, and then `replace` for B's.

    Attributes:
        errors: For each value of A that replaced one of B's, how far apart they were.
        partners: The value of B that it replaced.
    """

    def __init__(self, file: IO[bytes], in_b: set[bytes]) -> None:
        self.errors: dict[ir.Value, float] = {}
        self.partners: dict[ir.Value, ir.Value] = {}
        self._file = file
        self._in_a: set[bytes] = set()
        self._in_b = in_b
        # By dtype and shape, each list in the order of the norms.
        self._stored: dict[tuple[object, object], list[_Stored]] = defaultdict(list)

    def remember(self, value: ir.Value, data: Any, found: Fingerprint) -> None:
        """Keep on disk a float value of A that B lacks."""
        is_new = found.digest not in self._in_a and found.digest not in self._in_b
        if found.sketch is not None and is_new:
            norm = float(np.linalg.norm(found.sketch))
            entry = _Stored(value, found, norm, offset=self._file.seek(0, os.SEEK_END))
            self._file.write(data.tobytes())
            bisect.insort(self._stored[found.dtype, found.shape], entry, key=_BY_NORM)
        self._in_a.add(found.digest)

    def replace(self, value: ir.Value, data: Any, found: Fingerprint) -> NDArray[Any] | None:
        """A's data, if some value of A is within rounding of this one of B."""
        if found.sketch is None or found.digest in self._in_a:
            return None
        tolerance = rounding_tolerance(data.dtype)
        reach = SKETCH_SLACK * tolerance
        norm = float(np.linalg.norm(found.sketch))
        stored = self._stored[found.dtype, found.shape]
        low = bisect.bisect(stored, norm * (0.999 - reach), key=_BY_NORM)
        high = bisect.bisect(stored, norm * (1.001 + reach), key=_BY_NORM)
        near = [entry for entry in stored[low:high] if found.distance(entry.fingerprint) <= reach]
        near.sort(key=lambda e: (e.value.name != value.name, found.distance(e.fingerprint)))
        for entry in near[:_MOST_CANDIDATES]:
            self._file.seek(entry.offset)
            original = np.frombuffer(self._file.read(data.nbytes), data.dtype).reshape(data.shape)
            if within_rounding(original, data):
                self.errors.setdefault(entry.value, found.distance(entry.fingerprint))
                self.partners.setdefault(entry.value, value)
                return original
        return None
