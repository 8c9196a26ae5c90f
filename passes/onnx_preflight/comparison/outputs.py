"""Measure B's outputs against A's over many samples, and say whether they pass."""

from __future__ import annotations

import math
import re
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
import onnx_ir as ir

from onnx_preflight.comparison.forms import behind_conversions
from onnx_preflight.comparison.pair import Axes, ModelPair
from onnx_preflight.comparison.report import OutputQuality, decibels, show_cosine
from onnx_preflight.comparison.spool import spooling
from onnx_preflight.comparison.sums import Array, Energy, ErrorSums, widened
from onnx_preflight.errors import InputError
from onnx_preflight.graph import all_nodes, is_op
from onnx_preflight.runtime import Feed, Mode, Results, RunError
from onnx_preflight.verification import Sample, is_float

Progress = Callable[[str, int, int], None]  # the step, and how much is done of a total
RunB = Callable[[Feed], Results]

_BATCH_BYTES = 2**29  # of A's results on disk, before B takes its turn
_SCORES = re.compile(r"logit|prob|score|class|pred", re.IGNORECASE)
_NOT_SCORES = re.compile(r"hidden|embed|feat|state|present|cache|pool|box", re.IGNORECASE)
_LOST = 0.5  # the cosine under which channels count as lost
_BAND_SLACK = 10  # small channels suffer more than the whole, in a healthy copy too
_LEAST_GAIN_LIMIT = 1.25
_LABELS_AGREE = 0.8  # by default, for a model that gives no floats
_LABELS_LOST = 0.5  # by default, for labels beside floats
_FEW_LABELS = 8  # so few can differ by chance
_FEW = 16  # elements, which can all be near 0 by chance


@dataclass(frozen=True)
class Gate:
    """What each output must reach."""

    min_cosine: float
    min_top1: float | None

    def __post_init__(self) -> None:
        if not -1 <= self.min_cosine <= 1:
            raise InputError(f"--min-cosine must be from -1 to 1, not {self.min_cosine}")
        if self.min_top1 is not None and not 0 <= self.min_top1 <= 1:
            raise InputError(f"--min-top1 must be from 0 to 1, such as 0.99, not {self.min_top1}")

    def for_channels(self) -> Gate:
        limit = max(round(1 - _BAND_SLACK * (1 - self.min_cosine), 9), _LOST)
        return replace(self, min_cosine=min(limit, self.min_cosine))

    def objection(self, energy: Energy) -> str | None:
        """A cosine is blind to scale, so the size of the values has a limit that follows it."""
        if energy.cosine < self.min_cosine - 1e-12:
            what = f"cosine {show_cosine(energy.cosine)} is under {self.min_cosine}"
            return what if energy.b else "B's values are all 0"
        if self.min_cosine > 0:
            limit = max(_LEAST_GAIN_LIMIT, self.min_cosine**-2)
            if not 1 / limit <= energy.gain <= limit:
                return f"B's values are {energy.gain:.3g} times as large as A's"
        return None


@dataclass
class _Tally:
    """One output, on one sample or on many."""

    sums: ErrorSums = field(default_factory=ErrorSums)
    picks: int = 0
    agreed: int = 0
    mismatch: str | None = None  # why the two cannot be compared

    def add(self, other: _Tally) -> None:
        self.sums.add(other.sums)
        self.picks += other.picks
        self.agreed += other.agreed
        self.mismatch = self.mismatch or other.mismatch

    @property
    def badness(self) -> float:
        if self.mismatch:
            return math.inf
        return self.sums.error if self.sums.count else 1 - self.agreed / (self.picks or 1)

    def quality(self, name: str) -> OutputQuality:
        top1 = self.agreed / self.picks if self.picks else None
        sums = self.sums
        if sums.nonfinite:
            return OutputQuality(name, max_error=math.inf, top1=top1, nonfinite=sums.nonfinite)
        if not sums.count:
            return OutputQuality(name, top1=top1)
        cosines = [group.energy.cosine for group in (*sums.bands(), *sums.outliers())]
        snr = decibels(sums.whole.error)
        lowest = min(cosines, default=None)
        return OutputQuality(name, sums.whole.cosine, snr, sums.max_error, top1, lowest)


class _Output:
    """One output's tally over all samples, and on the worst."""

    def __init__(self, value: ir.Value, axes: Axes) -> None:
        self._value, self._axes = value, axes
        self.total = _Tally()
        self._worst: tuple[float, str, _Tally] | None = None

    def add(self, sample: str, a: object, b: object) -> float:
        """Returns how bad this sample is."""
        tally = self._tally(_as_tensor(a), _as_tensor(b))
        badness = tally.badness if tally.sums.count or tally.picks or tally.mismatch else 0
        self.total.add(tally)
        if self._worst is None or badness > self._worst[0]:
            self._worst = badness, sample, tally
        return badness

    def quality(self, gate: Gate) -> OutputQuality:
        assert self._worst is not None
        name, (_, sample, worst) = str(self._value.name), self._worst
        return replace(
            self.total.quality(name),
            worst=replace(worst.quality(name), sample=sample),
            failure=next(self._objections(gate, sample, worst), None),
        )

    def _objections(self, gate: Gate, sample: str, worst: _Tally) -> Iterator[str]:
        total, sums = self.total, self.total.sums
        if total.mismatch:
            yield total.mismatch
        if sums.nonfinite:
            yield f"{sums.nonfinite:,} of {sums.count:,} values are NaN or infinite in B alone"
        if objection := gate.objection(sums.whole):
            yield objection
        for channels in (*sums.bands(), *sums.outliers()):
            if objection := gate.for_channels().objection(channels.energy):
                yield f"in {channels}, {objection}"
        is_faint = worst.sums.whole.a * sums.count < sums.whole.a * worst.sums.count / _FEW
        if worst.sums.count >= _FEW or not is_faint:
            if objection := gate.objection(worst.sums.whole):
                yield f"on {sample}, {objection}"
        if gate.min_top1 is not None and total.agreed < gate.min_top1 * total.picks - 1e-9:
            yield f"top-1 agreement {total.agreed / total.picks:.2%} is under {gate.min_top1:.2%}"

    def _tally(self, a: Array, b: Array) -> _Tally:
        if a.shape != b.shape:
            return _Tally(mismatch=f"its shape is {list(a.shape)} in A and {list(b.shape)} in B")
        if not is_float(a):
            return _Tally(picks=a.size, agreed=int((a == b).sum()))
        if b.dtype == object:
            return _Tally(mismatch="it holds numbers in A and text in B")
        a, b = widened(a), widened(b)
        tally = _Tally(ErrorSums.of(a, b, self._axes.of_channels(self._value, a.shape)))
        # Inside a model a mask may become infinite and do no harm. The caller gets no such grace.
        tally.sums.nonfinite = max(tally.sums.nonfinite, int((np.isinf(b) & np.isfinite(a)).sum()))
        if tally.sums.count and (axis := self._class_axis(a.shape)) is not None:
            # B agrees if it picks any class that is best in A. A tie in B goes to the first.
            picked = np.take_along_axis(a, b.argmax(axis, keepdims=True), axis)
            agreed = (picked == a.max(axis, keepdims=True)) & ~np.isnan(b).any(axis, keepdims=True)
            tally.picks, tally.agreed = agreed.size, int(agreed.sum())
        return tally

    def _class_axis(self, shape: Sequence[int]) -> int | None:
        """The axis along which the output seems to hold the scores of classes."""
        value, rank = self._value, len(shape)
        producer = behind_conversions(value)[-1].producer()
        if producer is not None and is_op(producer, "Softmax", "LogSoftmax") and rank:
            axis = (producer.attributes.get_int("axis", -1) or 0) % rank
        elif _SCORES.search(str(value.name)):
            axis = rank - 1 if rank < 4 else 1
        elif rank < 4 and not _NOT_SCORES.search(str(value.name)):
            axis = rank - 1
        else:
            return None
        return axis if rank and shape[axis] > 1 and self._axes.is_fixed(value, axis) else None


@dataclass(frozen=True)
class OutputRuns:
    """The outputs on some samples.

    Attributes:
        samples: Those that A ran on, the worst first.
        skipped: Why it did not run on each of the others.
    """

    outputs: tuple[OutputQuality, ...]
    samples: list[Sample]
    skipped: list[str]

    @property
    def passes(self) -> bool:
        return not any(output.failure for output in self.outputs)

    @property
    def loss(self) -> float:
        """How far the lowest cosine is from 1."""
        return max((1 - each.cosine for each in self.outputs if each.cosine is not None), default=0)


class OutputMeter:
    """Runs A and a B on samples. They take turns in batches, so one session is open at a time."""

    def __init__(self, pair: ModelPair, samples: Sequence[Sample], gate: Gate) -> None:
        self._pair, self.gate = pair, gate
        self._axes = Axes(pair.a.inlined)
        self._ranks = any(is_op(n, "NonMaxSuppression", "TopK") for n in all_nodes(pair.a.model))
        self._names = {s: s.origin or f"generated input {n}" for n, s in enumerate(samples, 1)}

    def measure(
        self, samples: Sequence[Sample], progress: Progress, run_b: RunB | None = None
    ) -> OutputRuns:
        """With `run_b`, another model takes the place of B."""
        pair = self._pair
        ports = [v for v in pair.a.inlined.graph.outputs if v.name in pair.outputs]
        outputs = {str(value.name): _Output(value, self._axes) for value in ports}
        name_in_a = {theirs: ours for ours, theirs in pair.outputs.items()}
        badness: dict[Sample, float] = {}
        skipped = []
        pending = list(reversed(samples))
        while pending:
            with spooling(pair.runtime.scratch) as spool:
                pair.load(pair.a)
                batch = []
                while pending and spool.size < _BATCH_BYTES:
                    sample = pending.pop()
                    try:
                        for name, data in pair.a.results(sample.feed(), Mode.PLAIN, None):
                            spool[sample, name] = data
                        batch.append(sample)
                    except RunError as error:
                        skipped.append(f"A does not run on {self._names[sample]}: {error}")
                    progress(
                        "outputs", len(samples) - len(pending) + len(badness), 2 * len(samples)
                    )
                for sample in batch:
                    badness[sample] = max(
                        outputs[name].add(self._names[sample], spool[sample, name], data)
                        for theirs, data in self._results_of_b(sample, run_b)
                        if (name := name_in_a.get(theirs, ""))
                    )
                    progress(
                        "outputs", len(samples) - len(pending) + len(badness), 2 * len(samples)
                    )
        if not badness:
            raise RunError(f"{skipped[0]}; give a valid sample with --inputs")
        qualities = self._judged(list(outputs.values()))
        return OutputRuns(qualities, sorted(badness, key=lambda s: -badness[s]), skipped)

    def _results_of_b(self, sample: Sample, run_b: RunB | None) -> Results:
        pair = self._pair
        feed = pair.feed_for_b(sample.feed())
        if run_b:
            return run_b(feed)
        pair.load(pair.b)
        try:
            return pair.b.results(feed, Mode.PLAIN, None)
        except RunError as error:
            message = f"B does not run on {self._names[sample]}, which A does: {error}"
            raise RunError(message, error.kind) from None

    def _judged(self, outputs: list[_Output]) -> tuple[OutputQuality, ...]:
        gate, totals = self.gate, [output.total for output in outputs]
        if not any(total.sums.count or total.picks or total.mismatch for total in totals):
            raise RunError("A's outputs were all empty or NaN; give other samples with --inputs")
        if gate.min_top1 is None and not any(total.sums.count for total in totals):
            gate = replace(gate, min_top1=_LABELS_AGREE)
        if gate.min_top1 is not None and not any(t.picks or t.mismatch for t in totals):
            raise InputError("no output holds the scores of classes, or labels; drop --min-top1")
        return tuple(output.quality(self._for_labels(gate, output.total)) for output in outputs)

    def _for_labels(self, gate: Gate, total: _Tally) -> Gate:
        """Sound scores must not hide wrong labels. In a ranking, one swap moves many of them."""
        is_labels = not total.sums.count and total.picks >= _FEW_LABELS
        if gate.min_top1 is None and is_labels and not self._ranks:
            return replace(gate, min_top1=_LABELS_LOST)
        return gate


def _as_tensor(result: Any) -> Array:
    """A sequence or a map as one flat tensor, and an absent optional as an empty one."""
    if isinstance(result, dict):
        return np.array([result[key] for key in sorted(result)], np.float32)
    if isinstance(result, list) and result:
        return np.concatenate([_as_tensor(element).reshape(-1) for element in result])
    return result if isinstance(result, np.ndarray) else np.zeros(0, np.float32)
