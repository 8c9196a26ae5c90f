"""Say why a layer adds much error, where its values show it."""

from __future__ import annotations

import math
from collections.abc import Iterable
from typing import NamedTuple

import numpy as np

from onnx_preflight.comparison.forms import Form, Grid, NarrowFloat
from onnx_preflight.comparison.report import Histogram
from onnx_preflight.comparison.sums import Array, Channels, ErrorSums, masked

NOTABLE = 0.05  # the least error that is worth a cause
_LOST_BAND = 0.3
_ODD_GAIN = 1.5
_BINS = 40
_MOST_DECADES = 14
_COUNTED = 8192  # elements for a histogram


class Explanation(NamedTuple):
    """A cause as in `LayerError`, and the error that it makes alone."""

    cause: str
    why: str
    error: float


def misfit(real: Array, forms: Iterable[Form], axes: list[int], what: str) -> Explanation | None:
    """The most that A's values lose by being stored in one of these forms, if that is notable."""
    found = []
    for form in forms:
        stored = form.stored(real)
        sums = ErrorSums.of(real, stored, axes)
        if sums.error >= NOTABLE:
            if isinstance(form, NarrowFloat):
                found.append(_out_of_float_range(real, stored, form, sums, what))
            else:
                found.append(_off_the_grid(real, stored, form, sums, what))
    return max(found, key=lambda each: each.error, default=None)


def seen_in_result(
    b: Array, sums: ErrorSums, forms: Iterable[Form], quantized: bool
) -> Explanation | None:
    """What the result says of a layer whose values would fit their forms."""
    error, whole = sums.error, sums.whole
    advice = "check the scales of its weights" if quantized else "check its weights"
    if sums.nonfinite:
        return Explanation("nan", "it gives NaN or infinity where A's values would fit", error)
    band = _lost_band(sums)
    if quantized and band and whole.error < band.energy.error / 2 and band.energy.gain < 4:
        why = (
            f"one step for all channels is too coarse for {band}, which are far smaller than others"
        )
        return Explanation("step", why, error)
    for grid in (form for form in forms if isinstance(form, Grid)):
        if (share := float(np.mean(b >= grid.ends[1] - grid.step / 2))) > 0.1:
            why = f"{share:.0%} of its results saturate where A's would fit; {advice}"
            return Explanation("scale", why, error)
    for channel in sums.outliers():
        if not 1 / _ODD_GAIN < channel.energy.gain < _ODD_GAIN:
            why = f"{channel} is {_times(channel.energy.gain)}; {advice}"
            return Explanation("scale", why, error)
    if not 1 / _ODD_GAIN < whole.gain < _ODD_GAIN:
        return Explanation("scale", f"its result is {_times(whole.gain)}; {advice}", error)
    return None


def histogram(a: Array, b: Array) -> Histogram:
    stride = (a.size // _COUNTED + 1) | 1
    ours, theirs = a.reshape(-1), b.reshape(-1)
    # The largest value and the first broken one may be the whole story, so they always count.
    places = np.r_[0 : a.size : stride, np.abs(ours).argmax(), np.isfinite(theirs).argmin()]
    ours, theirs = ours[np.unique(places)], theirs[np.unique(places)]
    sizes = [np.abs(values[~masked(ours, theirs)]) for values in (ours, theirs)]
    logs = [np.log10(each[np.isfinite(each) & (each > 0)]) for each in sizes]
    both = np.concatenate(logs)
    high = math.floor(both.max()) + 1 if both.size else 1
    low = max(math.floor(np.quantile(both, 0.005)) if both.size else 0, high - _MOST_DECADES)

    def counts(size: Array, log: Array) -> list[int]:
        between = np.histogram(np.maximum(log, low), _BINS, (low, high))[0].tolist()
        return [int((size == 0).sum()), *between, int((~np.isfinite(size)).sum())]

    return Histogram(low, high, counts(sizes[0], logs[0]), counts(sizes[1], logs[1]))


def _out_of_float_range(
    real: Array, stored: Array, form: NarrowFloat, sums: ErrorSums, what: str
) -> Explanation:
    kind = form.dtype.numpy().name
    if sums.nonfinite:
        largest = np.abs(real[np.isfinite(real) & ~masked(real, stored)]).max()
        limit = float(form.dtype.max)
        why = f"{what} overflows: it reaches {largest:.3g}, and {kind} ends at {limit:.5g}"
        return Explanation("overflow", why, sums.error)
    share = np.count_nonzero((stored == 0) & (real != 0)) / np.count_nonzero(real)
    why = f"{what} underflows in {kind}" + (f", so {share:.0%} of it becomes 0" if share else "")
    return Explanation("underflow", why, sums.error)


def _off_the_grid(
    real: Array, stored: Array, grid: Grid, sums: ErrorSums, what: str
) -> Explanation:
    low, high = grid.ends
    clipped = ErrorSums.of(real, np.clip(real, low, high))
    if clipped.error > sums.error / 2:
        finite = real[np.isfinite(real)]
        why = (
            f"{what} saturates: it spans {finite.min():.3g} to {finite.max():.3g}, and "
            f"its quantized range only {low.min():.3g} to {high.max():.3g}"
        )
        return Explanation("saturation", why, sums.error)
    band = _lost_band(sums)
    why = f"a step of {grid.step.max():.3g} is too coarse for "
    if band:
        return Explanation("step", f"{why}{band} of {what}", sums.error)
    share = np.count_nonzero((stored == 0) & (real != 0)) / np.count_nonzero(real)
    return Explanation("step", f"{why}{what}, so {share:.0%} of it becomes 0", sums.error)


def _lost_band(sums: ErrorSums) -> Channels | None:
    lost = (band for band in sums.bands() if band.energy.error > _LOST_BAND)
    return max(lost, key=lambda band: band.share, default=None)


def _times(gain: float) -> str:
    if not gain:
        return "all 0"
    return (
        f"{gain:.3g} times as large as in A"
        if gain >= 1
        else f"{1 / gain:.3g} times as small as in A"
    )
