"""Running sums over pairs of tensors, from which every measure of their difference follows."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from onnx_preflight.verification import magnitudes

Array = NDArray[Any]

WHOLLY_WRONG = 0.95  # a relative error
_MASK = -9000.0  # -1e4, with a score added
_SURE_MASK = -1e8  # no activation is this large by chance
_BAND_RATIO = 16
_MANY = 16  # elements that tell a channel's magnitude
_LEAST_BAND_ELEMENTS = 4
_LEAST_BAND_SHARE = 0.02
_DEAD = 1e-5  # the magnitude of a channel that carries nothing
_OUTLIER_RATIO = 8


class Energy(NamedTuple):
    """The sums of the squares of A's values, of B's, and of their differences."""

    a: float
    b: float
    difference: float

    @property
    def cosine(self) -> float:
        if not self.a or not self.b:
            return float(self.a == self.b)
        product = (self.a + self.b - self.difference) / 2
        return max(-1.0, min(1.0, product / math.sqrt(self.a) / math.sqrt(self.b)))

    @property
    def error(self) -> float:
        """Relative to A's norm. Where A is all 0, any difference counts as 1."""
        return math.sqrt(self.difference / self.a) if self.a else float(self.difference > 0)

    @property
    def gain(self) -> float:
        """How many times as large as A's values B's are."""
        return math.sqrt(self.b / self.a) if self.a else 1.0


@dataclass(frozen=True)
class Channels:
    """Some of the channels along an axis. `share` is their part of all that are not 0."""

    axis: int
    indices: Array
    share: float
    energy: Energy

    def __str__(self) -> str:
        first = ", ".join(map(str, self.indices[:3]))
        if len(self.indices) == 1:
            return f"channel {first} of axis {self.axis}"
        more = f" and {len(self.indices) - 3:,} more" if len(self.indices) > 3 else ""
        return f"channels {first}{more} of axis {self.axis}"


class ErrorSums:
    """How far B's tensors are from A's, as a whole and by channel. Its size does not grow.

    Attributes:
        count: The elements so far.
        nonfinite: Those that are NaN or infinite in B alone. The other measures leave them out.
    """

    def __init__(self) -> None:
        self.count = self.nonfinite = 0
        self.max_error = 0.0
        self._whole = np.zeros(3)
        self._by_axis: dict[int, Array] = {}  # the three sums of `Energy` for each channel
        self._are_probabilities = True

    @classmethod
    def of(cls, a: Array, b: Array, axes: Sequence[int] = ()) -> ErrorSums:
        """For two tensors of one shape, whose channels may lie along these axes."""
        sums = cls()
        a, b = widened(a), widened(b)
        if not a.size:
            return sums
        if not (a.min() > _MASK and np.isfinite(a.max()) and np.isfinite(b).all()):
            if np.isnan(a).all():  # which shows nothing
                return sums
            agreed = masked(a, b) | (a == b) & np.isinf(a) | np.isnan(a)
            broken = ~np.isfinite(b) & ~agreed
            sums.nonfinite = int(broken.sum())
            left_out = agreed | broken | np.isinf(a)
            a, b = np.where(left_out, 0, a), np.where(left_out, 0, b)
        sums.count = a.size
        with np.errstate(over="ignore"):
            difference = np.asarray(a - b)
        sums.max_error = float(max(difference.max(), -difference.min())) + 0.0
        sums._are_probabilities = bool(a.min() >= 0 and a.max() <= 1)
        tensors = (a, b, difference) if sums.max_error else (a,)
        sums._by_axis = {axis: _squares(tensors, axis) for axis in axes}
        some = sums._by_axis[axes[0]] if axes else _squares(tensors, None)
        sums._whole = some.sum(axis=1)
        return sums

    def add(self, other: ErrorSums) -> None:
        if not other.count:
            return
        if not self.count:
            self._by_axis = dict(other._by_axis)
        else:  # an axis whose length varies holds no channels
            self._by_axis = {
                axis: ours + other._by_axis[axis]
                for axis, ours in self._by_axis.items()
                if axis in other._by_axis and ours.shape == other._by_axis[axis].shape
            }
        self.count += other.count
        self.nonfinite += other.nonfinite
        self.max_error = max(self.max_error, other.max_error)
        self._whole = self._whole + other._whole
        self._are_probabilities &= other._are_probabilities

    @property
    def whole(self) -> Energy:
        return Energy(*map(float, self._whole))

    @property
    def error(self) -> float:
        """The relative error, or more if one channel is wholly wrong or small ones are lost."""
        if self.nonfinite:
            return math.inf
        by_axis: dict[int, float] = {}
        for band in self.bands():
            part = band.share * min(band.energy.error, 1) ** 2
            by_axis[band.axis] = by_axis.get(band.axis, 0) + part
        wrong = [
            1.0
            for channel in self.outliers()
            if channel.energy.error >= WHOLLY_WRONG
            if max(channel.energy[:2]) >= self.whole.a * channel.share / _BAND_RATIO
        ]
        return max([self.whole.error, *wrong, *map(math.sqrt, by_axis.values())])

    def bands(self) -> Iterator[Channels]:
        """Groups of channels of like magnitude, where there are several: boxes, and scores.

        Probabilities have none, since the small ones among them may well round to 0. With few
        elements a channel can be small by chance, so only a gap between magnitudes parts two bands.
        """
        for axis, sums in {} if self._are_probabilities else self._by_axis.items():
            each = self.count // sums.shape[1]
            sizes = np.sqrt(sums[0] / each)
            live = np.flatnonzero(sizes > _DEAD * min(1, sizes.max()))
            order = live[np.argsort(-sizes[live])]
            if not live.size:
                continue
            if each >= _MANY:
                levels = np.log(sizes[order[0]] / sizes[order]) // math.log(_BAND_RATIO)
                starts = np.diff(levels) > 0
            else:
                starts = sizes[order[:-1]] > _BAND_RATIO * sizes[order[1:]]
            for band in np.split(order, np.flatnonzero(starts) + 1) if starts.any() else ():
                share = band.size / live.size
                if share >= _LEAST_BAND_SHARE and band.size * each >= _LEAST_BAND_ELEMENTS:
                    yield Channels(axis, np.sort(band), share, _energy(sums, band))

    def outliers(self) -> Iterator[Channels]:
        """Along each axis, the one channel whose error is far above that of most, if there is one.

        A small channel is measured against the usual size, since it gets the usual noise.
        """
        for axis, (a, b, difference) in self._by_axis.items():
            # A class that wins in a few places only may lose them by a hair.
            usual = 2 * _MANY if self._are_probabilities else np.median(a) / 4
            if usual and self.count >= _MANY * a.size:
                errors = np.sqrt(difference / np.maximum(a, usual))
                typical = np.quantile(errors, 0.5, method="lower")
                worst = int(np.argmax(errors * (np.maximum(a, b) >= usual)))
                if max(a[worst], b[worst]) >= usual and errors[worst] > _OUTLIER_RATIO * typical:
                    energy = Energy(*map(float, (a[worst], b[worst], difference[worst])))
                    yield Channels(axis, np.array([worst]), 1 / a.size, energy)


def widened(data: Array) -> Array:
    """As float32, or as float64 if that would lose digits."""
    is_wide = data.itemsize > 4 or (data.itemsize == 4 and data.dtype.kind in "iu")
    return np.asarray(data, np.float64 if is_wide else np.float32)


def masked(a: Array, b: Array) -> Array:
    """Where both hold a stand-in for minus infinity, such as -3e38 in A and -65504 in B."""
    if a.min(initial=0) > _MASK:
        return np.zeros(a.shape, bool)
    both = (a <= _MASK) & (b <= _MASK) & (np.isfinite(b) | (a <= _SURE_MASK))
    if both.any():
        both = both & ((a <= _SURE_MASK) | (a < -magnitudes(a).largest))
    return np.asarray(both)


def _squares(tensors: Sequence[Array], axis: int | None) -> Array:
    """The sums of `Energy` for each channel. A's tensor alone stands for two that are equal."""
    shape = tensors[0].shape
    folded = (1, 1, -1) if axis is None else (math.prod(shape[:axis]), shape[axis], -1)
    views = (tensor.reshape(folded) for tensor in tensors)
    sums = [np.einsum("icj,icj->c", x, x, dtype=np.float64) for x in views]
    return np.stack(sums if len(sums) > 1 else [*sums, *sums, 0 * sums[0]])


def _energy(sums: Array, channels: Array) -> Energy:
    return Energy(*map(float, sums[:, channels].sum(axis=1)))
