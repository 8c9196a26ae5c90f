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
from functools import cached_property, partial
from typing import Any, NamedTuple

import numpy as np
import onnx_ir as ir
from numpy.typing import NDArray

from onnx_preflight.analysis import MAX_DIM, Int, analyze, evaluate, symbols_of
from onnx_preflight.dims import DimRange
from onnx_preflight.graph import callable_inputs, is_op, label
from onnx_preflight.proof import Mismatch, Side
from onnx_preflight.runtime import Feed, RunError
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
from onnx_preflight.verification.inputs import Sample
from onnx_preflight.verification.report import show_sizes
from onnx_preflight.verification.runs import (
    Comparison,
    ModelUnderTest,
    Trial,
    affordable,
    record_trial,
)
from onnx_preflight.verification.tracing import Branch, Branches, ModelPart, Tracer, force_branches
from onnx_preflight.verification.verdict import BlindSpot

_SECONDS = 1.0  # of A's runs, as estimated
_MOST_RUNS = 400
_MOST_LOADS = 8  # a changed copy is loaded for each mismatch, and with random ops for each run
_MOST_WITNESSES = 48
_MOST_VALUES = 256
_MOST_ELEMENTS = 2**25  # of a weight
_LARGEST_SIZE = 2**29  # a larger bound stands for "no limit", and tools may drop it


class _Witness(NamedTuple):
    """A run in which the two values of a mismatch differ."""

    inner: Trial  # holds A's value
    elements: NDArray[np.bool_]


class BlindSpotSearch:
    """Call `compare_inside` with the trials, and then `find`."""

    def __init__(
        self, comparison: Comparison, mismatches: Sequence[Mismatch], ranges: Mapping[str, DimRange]
    ) -> None:
        self._comparison, self._mismatches, self._ranges = comparison, mismatches, ranges
        self._readable = _readable(comparison, mismatches)
        self._witnesses: dict[int, list[_Witness]] = {}  # by the index in `_readable`

    def compare_inside(self, trials: Iterable[Trial]) -> list[Sample]:
        """Compare the values at the mismatches. Returns the samples on which some differ."""
        differing = {}
        with contextlib.suppress(RunError):  # a model may be too broken to cut
            runs = self._run_both(*self._parts, self._chosen(trials)) if self._readable else ()
            for trial, results in runs:
                for index, each in enumerate(self._readable):
                    ours = trial.output(str(each.a.value.name)).value
                    theirs = results[str(each.b.value.name)]
                    if self._differ(ours, theirs):
                        self._keep(index, trial, ours, theirs)
                        differing[trial] = trial.sample
        return list(differing.values())

    def find(self, branches_not_run: Sequence[str]) -> list[BlindSpot]:
        spots = [
            *self._ignored_values(),
            *self._sizes_not_run(),
            *self._in_branches(branches_not_run),
        ]
        return list(dict.fromkeys(spots))

    def _chosen(self, trials: Iterable[Trial]) -> list[Trial]:
        most = _MOST_LOADS if self._comparison.a.stateful else _MOST_RUNS
        ranked = sorted(trials, key=lambda trial: (-len(trial.filled), trial.sample.cost))
        return affordable(ranked, _SECONDS, most)

    def _run_both(
        self, a: ModelPart, b: ModelPart, trials: Iterable[Trial]
    ) -> Iterator[tuple[Trial, Feed]]:
        """The results of both parts, wherever both run. All of A's come first, to save loads."""
        comparison, recorded = self._comparison, []
        for sample in (trial.sample for trial in trials):
            with contextlib.suppress(RunError):
                recorded.append(record_trial(comparison.runtime, sample, a.results(sample.feed())))
        for trial in recorded:
            try:
                yield trial, b.run(trial.sample.feed(), comparison.time_limit(trial))
            except RunError as error:
                if error.kind.is_limit:
                    return

    # Case 1.

    @cached_property
    def _parts(self) -> tuple[ModelPart, ModelPart]:
        ours, theirs = zip(*((each.a, each.b) for each in self._readable))
        return _cut_at(self._comparison.a, ours), _cut_at(self._comparison.b, theirs)

    def _differ(self, ours: Any, theirs: Any) -> bool:
        """Values of different shapes or types cannot be compared, and count as not differing."""
        if not is_like(ours, theirs) or ours.dtype == object:
            return False
        return compare(ours, theirs, self._comparison.tolerance).grade is Grade.APART

    def _keep(self, index: int, trial: Trial, ours: NDArray[Any], theirs: NDArray[Any]) -> None:
        if index not in self._witnesses and len(self._witnesses) >= _MOST_LOADS:
            return
        witnesses = self._witnesses.setdefault(index, [])
        if len(witnesses) < _MOST_WITNESSES:
            with np.errstate(all="ignore"):
                rtol = rounding_tolerance(ours.dtype)
                alike = np.isclose(ours, theirs, rtol, 0, True) if rtol else ours == theirs
            witnesses.append(_Witness(trial, np.asarray(~alike)))

    def _ignored_values(self) -> Iterator[BlindSpot]:
        for index, witnesses in self._witnesses.items():
            mismatch = self._readable[index]
            try:
                if self._outputs_react(str(mismatch.a.value.name), witnesses):
                    continue
            except RunError:  # an error that makes A fail is not ignored
                continue
            why = "has other values in B, which reached no output in any run"
            yield BlindSpot(_node_of(mismatch), why, changes_a_value=True)

    def _outputs_react(self, name: str, witnesses: list[_Witness]) -> bool:
        """Whether large errors in the elements that differ would change A's outputs.

        If so, the outputs do depend on those elements, and B must undo its difference later on.
        """
        comparison = self._comparison
        tracer = Tracer(comparison.a, comparison.a.inlined_copy())
        dtype = ir.DataType.from_numpy(witnesses[0].inner.output(name).value.dtype)
        rest = tracer.cut(inputs=[*callable_inputs(tracer.model), ir.val(name, dtype)])
        for trial, elements in witnesses:
            feed, true = trial.sample.feed(), trial.output(name).value
            expected = rest.run(feed | {name: true})
            for wrong in _large_errors(true):
                disturbed = feed | {name: np.where(elements, wrong, true)}
                results = rest.run(disturbed, comparison.time_limit(trial))
                if compare_runs(expected, results, comparison.tolerance).grade > Grade.SAME:
                    return True
        return False

    # Case 2.

    def _sizes_not_run(self) -> Iterator[BlindSpot]:
        ran = [trial.sample.dims for trial in self._comparison.trials]
        for mismatch in self._mismatches:
            pairs = mismatch.unequal_sizes
            if pairs and not any(_differ_at(pairs, sizes) for sizes in ran):
                if sizes := self._sizes_that_differ(pairs, ran[0]):
                    why = f"differs at {show_sizes(sizes)}, and at no size that ran"
                    yield BlindSpot(_node_of(mismatch), why, changes_a_value=True)

    def _sizes_that_differ(
        self, pairs: list[tuple[Int, Int]], base: dict[str, int]
    ) -> dict[str, int] | None:
        """Sizes that A's requirements and the user's ranges allow, and at which a pair differs."""
        requirements = analyze(self._comparison.a.inlined).requirements
        allowed = {}
        for name in base:
            bounds = self._ranges.get(name, DimRange())
            allowed[name] = range(bounds.low, bounds.at_most(MAX_DIM) + 1, bounds.step)
        symbols = [each for each in symbols_of(itertools.chain(*pairs)) if each.name in base]
        for power, symbol in itertools.product(range(_LARGEST_SIZE.bit_length()), symbols):
            size = min(2**power, allowed[symbol.name][-1], symbol.hi)
            wanted = base | {symbol.name: size}
            if size >= max(symbol.lo, allowed[symbol.name][0]) and _differ_at(pairs, wanted):
                sizes = find_sizes(requirements, wanted, allowed)
                if sizes and _differ_at(pairs, sizes):
                    return sizes
        return None

    # Case 3.

    def _in_branches(self, branches_not_run: Sequence[str]) -> Iterator[BlindSpot]:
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
                yield BlindSpot(_node_of(mismatch, within=ours[0].graph), why, known)

    def _differ_if_taken(self, ours: Sequence[Branch], theirs: Sequence[Branch]) -> bool:
        if len(ours) != len(theirs):
            return False
        comparison = self._comparison
        with contextlib.suppress(RunError):
            a, b = (
                Tracer(tested, tested.inlined_copy(partial(force_branches, branches=taken))).cut()
                for tested, taken in ((comparison.a, ours), (comparison.b, theirs))
            )
            trials = self._chosen(comparison.trials)[:_MOST_LOADS]
            return any(
                compare_runs(trial.expected(), results, comparison.tolerance).grade is Grade.APART
                for trial, results in self._run_both(a, b, trials)
            )
        return False


def _node_of(mismatch: Mismatch, within: ir.Graph | None = None) -> str:
    """The node that makes A's value, or else the first that reads it."""
    value = mismatch.a.value
    for node in (value.producer(), *value.consumers()):
        if node is not None and not is_op(node, "Constant") and within in (None, node.graph):
            return label(node)
    return str(value.name)


def _large_errors(true: NDArray[Any]) -> list[NDArray[Any]]:
    """Wrong values: of both signs, to pass a Relu, and uneven, to pass a Softmax or a norm."""
    if not is_float(true):
        return [(true != 1).astype(true.dtype)]
    scale = 10 * (magnitudes(true).largest + 1)
    wrong = scale * np.random.default_rng(0).uniform(1, 2, true.shape)
    with np.errstate(over="ignore"):
        return [np.asarray(sign * wrong).astype(true.dtype) for sign in (1, -1)]


def _differ_at(pairs: list[tuple[Int, Int]], sizes: Mapping[str, int]) -> bool:
    try:
        return any(evaluate(x, sizes) != evaluate(y, sizes) for x, y in pairs)
    except (KeyError, ArithmeticError):  # a length that depends on data, or an empty divisor
        return False


def _readable(comparison: Comparison, mismatches: Sequence[Mismatch]) -> list[Mismatch]:
    """The mismatches whose values can be fetched: tensors of the main graphs, and not too many."""
    a, b = comparison.a.inlined, comparison.b.inlined
    found = [each for each in mismatches if _is_readable(each.a, a) and _is_readable(each.b, b)]
    return found[:_MOST_VALUES]


def _cut_at(tested: ModelUnderTest, sides: Sequence[Side]) -> ModelPart:
    """The beginning of a model, with these values as its outputs."""
    return Tracer(tested, tested.inlined_copy()).cut(side.value.name for side in sides)


def _is_readable(side: Side, model: ir.Model) -> bool:
    fits = (side.fact.count or 0) <= _MOST_ELEMENTS
    return side.value.graph is model.graph and not side.fact.container and fits
