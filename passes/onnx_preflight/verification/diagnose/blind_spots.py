"""Given that the outputs agreed: could the runs have seen each mismatch that the proof left?

They could not in three cases.
1. The values differ there, and A's outputs ignore the elements that do.
2. The sizes are equal there in every run, and differ at a size that did not run.
3. It is in a branch that no run took.
"""

from __future__ import annotations

import contextlib
import itertools
from collections.abc import Iterable, Iterator, Mapping, Sequence
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import onnx_ir as ir
from numpy.typing import NDArray

from onnx_preflight.analysis import MAX_DIM, Int, analyze, evaluate, symbols_of
from onnx_preflight.dims import DimRange
from onnx_preflight.graph import is_op, label
from onnx_preflight.proof import Mismatch
from onnx_preflight.runtime import RunError
from onnx_preflight.sizes import find_sizes
from onnx_preflight.verification.compare import (
    Grade,
    compare,
    compare_runs,
    is_float,
    is_like,
    magnitudes,
    rounding_tolerance,
)
from onnx_preflight.verification.diagnose.inner_values import InnerValues, values_by_name
from onnx_preflight.verification.inputs import Sample
from onnx_preflight.verification.report import show_sizes
from onnx_preflight.verification.runs import (
    Branch,
    Branches,
    Comparison,
    Trial,
    affordable,
    force_branches,
)
from onnx_preflight.verification.verdict import BlindSpot

_SECONDS = 1.0  # of A's runs, as estimated
_MOST_RUNS = 400
_MOST_LOADS = 8  # a changed copy is loaded for each mismatch, and with random ops for each run
_MOST_WITNESSES = 48
_LARGEST_SIZE = 2**29  # a bound above this is a sentinel, which tools may drop
_STAND_IN = "inner value"


class _Witness(NamedTuple):
    """A run in which the two values of a mismatch differ."""

    inner: Trial  # holds A's value
    elements: NDArray[np.bool_]


class BlindSpotSearch:
    def __init__(
        self, comparison: Comparison, mismatches: Sequence[Mismatch], ranges: Mapping[str, DimRange]
    ) -> None:
        self._comparison, self._mismatches, self._ranges = comparison, mismatches, ranges
        self._inner = InnerValues(comparison, mismatches)
        self._witnesses: dict[str, list[_Witness]] = {}

    def compare_inside(self, trials: Iterable[Trial]) -> list[Sample]:
        """Compare the values at the mismatches. Returns the samples on which some differ."""
        inner = self._inner.comparison
        recorded = []
        for trial in self._chosen(trials) if self._inner.mismatches else ():
            with contextlib.suppress(RunError):
                recorded.append(inner.run_a(trial.sample))
        differing = []
        for trial in recorded:
            ours = trial.expected()
            with contextlib.suppress(RunError):
                theirs = inner.b.run(trial.sample.feed(), time_limit=inner.time_limit(trial))
                names = [name for name in ours if self._differ(ours[name], theirs[name])]
                for name in names:
                    self._keep(name, trial, ours[name], theirs[name])
                if names:
                    differing.append(trial.sample)
        return differing

    def find(self, branches_not_run: Sequence[str]) -> list[BlindSpot]:
        spots = [*self._ignored_values(), *self._sizes_not_run(), *self._in(branches_not_run)]
        return list(dict.fromkeys(spots))

    def _chosen(self, trials: Iterable[Trial]) -> list[Trial]:
        most = _MOST_LOADS if self._comparison.a.stateful else _MOST_RUNS
        ranked = sorted(trials, key=lambda trial: (-len(trial.filled), trial.sample.cost))
        return affordable(ranked, _SECONDS, most)

    # Case 1.

    def _differ(self, ours: Any, theirs: Any) -> bool:
        """Values of other shapes or types are two forms of one thing, as far as we can tell."""
        if not is_like(ours, theirs) or ours.dtype == object:
            return False
        return compare(ours, theirs, self._comparison.tolerance).grade is Grade.APART

    def _keep(self, name: str, trial: Trial, ours: NDArray[Any], theirs: NDArray[Any]) -> None:
        if name not in self._witnesses and len(self._witnesses) >= _MOST_LOADS:
            return
        witnesses = self._witnesses.setdefault(name, [])
        if len(witnesses) < _MOST_WITNESSES:
            with np.errstate(all="ignore"):
                rtol = rounding_tolerance(ours.dtype)
                alike = np.isclose(ours, theirs, rtol, 0, True) if rtol else ours == theirs
            witnesses.append(_Witness(trial, np.asarray(~alike)))

    def _ignored_values(self) -> Iterator[BlindSpot]:
        for name, witnesses in self._witnesses.items():
            mismatch = self._inner.mismatches[name]
            if not mismatch.a.value.is_graph_output() and not self._outputs_react(name, witnesses):
                why = "has other values in B, which reached no output in any run"
                yield BlindSpot(_named(mismatch), why, changes_a_value=True)

    def _outputs_react(self, name: str, witnesses: list[_Witness]) -> bool:
        """Feed A gross errors in the elements that differ. If they show, B makes up for its own."""
        value = self._inner.mismatches[name].a.value
        dtype = ir.DataType.from_numpy(witnesses[0].inner.expected()[name].dtype)
        fed = self._comparison.a.variant(partial(_make_input, name=value.name, dtype=dtype))
        for trial, elements in witnesses:
            feed, true = trial.sample.feed(), trial.expected()[name]
            try:
                expected = fed.run(feed | {_STAND_IN: true})
                for wrong in _gross_errors(true):
                    disturbed = {_STAND_IN: np.where(elements, wrong, true)}
                    results = fed.run(
                        feed | disturbed, time_limit=self._comparison.time_limit(trial)
                    )
                    if (
                        compare_runs(expected, results, self._comparison.tolerance).grade
                        > Grade.SAME
                    ):
                        return True
            except RunError:
                return True
        return False

    # Case 2.

    def _sizes_not_run(self) -> Iterator[BlindSpot]:
        ran = [trial.sample.dims for trial in self._comparison.trials]
        for mismatch in self._mismatches:
            pairs = _unlike_sizes(mismatch)
            if pairs and not any(_part_at(pairs, sizes) for sizes in ran):
                if sizes := self._parting_sizes(pairs, ran[0]):
                    why = f"differs at {show_sizes(sizes)}, and at no size that ran"
                    yield BlindSpot(_named(mismatch), why, changes_a_value=True)

    def _parting_sizes(
        self, pairs: list[tuple[Int, Int]], base: dict[str, int]
    ) -> dict[str, int] | None:
        """Sizes that A's requirements and the user's ranges allow, and at which a pair differs."""
        requirements = analyze(self._comparison.a.inlined).requirements
        allowed = {}
        for name in base:
            bounds = self._ranges.get(name, DimRange())
            allowed[name] = range(bounds.low, (MAX_DIM if bounds.high is None else bounds.high) + 1)
        symbols = [each for each in symbols_of(itertools.chain(*pairs)) if each.name in base]
        for power, symbol in itertools.product(range(_LARGEST_SIZE.bit_length()), symbols):
            size = min(2**power, allowed[symbol.name][-1], symbol.hi)
            wanted = base | {symbol.name: size}
            if size >= max(symbol.lo, allowed[symbol.name][0]) and _part_at(pairs, wanted):
                sizes = find_sizes(requirements, wanted, allowed)
                if sizes and _part_at(pairs, sizes):
                    return sizes
        return None

    # Case 3.

    def _in(self, branches_not_run: Sequence[str]) -> Iterator[BlindSpot]:
        if not branches_not_run:
            return
        a, b = self._comparison.a, self._comparison.b
        in_a, in_b = Branches(a.inlined), Branches(b.inlined)
        differs: dict[tuple[Branch, ...], bool] = {}
        for mismatch in self._mismatches:
            ours, theirs = in_a.around(mismatch.a.value), in_b.around(mismatch.b.value)
            # One side may be a value from outside, which its branch merely reads.
            ours, theirs = ours or in_a.named_like(theirs), theirs or in_b.named_like(ours)
            if missed := [str(branch) for branch in ours if str(branch) in branches_not_run]:
                if ours not in differs and len(differs) < _MOST_LOADS:
                    differs[ours] = self._differ_if_taken(ours, theirs)
                why = f"is in a branch that no run took ({missed[-1]})"
                if known := differs.get(ours, False):
                    why += ", and that gives other results in B"
                yield BlindSpot(_named(mismatch, within=ours[0].graph), why, known)

    def _differ_if_taken(self, ours: Sequence[Branch], theirs: Sequence[Branch]) -> bool:
        if len(ours) != len(theirs):
            return False
        forced = self._comparison.between(
            self._comparison.a.variant(partial(force_branches, branches=ours)),
            self._comparison.b.variant(partial(force_branches, branches=theirs)),
        )
        trials = []
        for trial in self._chosen(self._comparison.trials)[:_MOST_LOADS]:
            with contextlib.suppress(RunError):
                trials.append(forced.run_a(trial.sample))
        return any(o.gap.grade is Grade.APART and not o.failure for o in forced.grade(trials))


def _named(mismatch: Mismatch, within: ir.Graph | None = None) -> str:
    """The node that makes A's value, or else the first that reads it."""
    value = mismatch.a.value
    for node in (value.producer(), *value.consumers()):
        if node is not None and not is_op(node, "Constant") and within in (None, node.graph):
            return label(node)
    return str(value.name)


def _make_input(model: ir.Model, name: str | None, dtype: ir.DataType) -> None:
    stand_in = ir.val(_STAND_IN, dtype)
    model.graph.inputs.append(stand_in)
    for node, index in list(values_by_name(model.graph)[name].uses()):
        node.replace_input_with(index, stand_in)


def _gross_errors(true: NDArray[Any]) -> list[NDArray[Any]]:
    """Both signs, for a Relu, and uneven, for a Softmax or a normalization."""
    if not is_float(true):
        return [(true != 1).astype(true.dtype)]
    scale = 10 * (magnitudes(true).largest + 1)
    wrong = scale * np.random.default_rng(0).uniform(1, 2, true.shape)
    with np.errstate(over="ignore"):
        return [np.asarray(sign * wrong).astype(true.dtype) for sign in (1, -1)]


def _unlike_sizes(mismatch: Mismatch) -> list[tuple[Int, Int]]:
    """The dims, and the elements of a small integer tensor, that are other expressions in B."""
    ours, theirs = mismatch.a.fact, mismatch.b.fact
    if ours.dims is None or theirs.dims is None or len(ours.dims) != len(theirs.dims):
        return []
    pairs = list(zip(ours.dims, theirs.dims))
    if ours.dtype == theirs.dtype and ours.dtype is not None and ours.dtype.is_integer():
        pairs += zip(ours.elements or (), theirs.elements or ())
    return [(x, y) for x, y in pairs if x != y]


def _part_at(pairs: list[tuple[Int, Int]], sizes: Mapping[str, int]) -> bool:
    try:
        return any(evaluate(x, sizes) != evaluate(y, sizes) for x, y in pairs)
    except (KeyError, ArithmeticError):  # a length that depends on data, or an empty divisor
        return False
