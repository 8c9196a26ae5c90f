"""Looking for the least that must be computed in pieces, by the memory plan."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from dataclasses import dataclass

import onnx_ir as ir

from onnx_preflight.analysis import Analysis
from onnx_preflight.budget.choice import Cut, choose_cuts
from onnx_preflight.budget.liveness import Liveness, fixed_values
from onnx_preflight.budget.looping import in_pieces
from onnx_preflight.budget.rounding import RoundingCheck, SizedModel
from onnx_preflight.dims import DimSpecs
from onnx_preflight.graph import is_op, subgraphs
from onnx_preflight.memory import Planner
from onnx_preflight.runtime import Runtime

_STEP = 0.8  # from one level to the next
_FUTILE_STEPS = 4  # in a row, before lower levels are given up
_PROGRESS = 0.98
_BLOCK_TO_MARGIN = 4  # so that at most a quarter more is computed
_ODD_SHARE = 0.37  # of each open dim, for a second look at rounding

# What is done to each candidate after its Loops are in.
Finish = tuple[Callable[[ir.Model], None], ...]


@dataclass(frozen=True)
class Candidate:
    """A model with regions in pieces, and the plan's figure for its inputs and activations."""

    model: ir.Model
    cuts: list[Cut]
    run_bytes: int


class PieceSearch:
    """Tries lower and lower levels of live activations on one model, which it leaves as it is."""

    def __init__(self, model: ir.Model, dims: DimSpecs, runtime: Runtime) -> None:
        self._model, self._dims = model, dims
        planner = Planner(model, dims)
        self._facts, self._weights = Analysis(model), fixed_values(model)
        self._planned = SizedModel(*planner.shapes())
        odd = SizedModel(*planner.shapes(_ODD_SHARE))
        trials = [self._planned] if odd.shapes == self._planned.shapes else [odd, self._planned]
        self._rounding = RoundingCheck(model, trials, runtime)
        self._least_lengths: dict[tuple[ir.Node, int], int] = {}
        self._block_to_margin = _BLOCK_TO_MARGIN
        self._candidates: dict[object, Candidate] = {}
        peaks = (live.bytes_at(node) for live in self._graphs() for node in live.nodes)
        self._live_peak = max(peaks, default=0)

    def within(self, run_bytes: int, finish: Finish) -> Candidate:
        """The first candidate that is within the bytes, or else the least. Its bits are exact."""
        while True:
            found = self._first_within(run_bytes, finish)
            faults = [(cut, node) for cut in found.cuts for node in self._rounding.at_fault(cut)]
            if not faults:
                return found
            for cut, node in faults:  # try it on longer pieces, until it is left whole
                window = cut.block + sum(cut.region.margin)
                length = window * cut.region.results[node.outputs[0]].scale
                self._least_lengths[node, cut.region.axes[node]] = 4 * length

    def allow_more_overlap(self) -> bool:
        """Let a block be as short as its overlap, which doubles the work. False if none has one."""
        self._block_to_margin = 1
        cuts = (cut for candidate in self._candidates.values() for cut in candidate.cuts)
        return any(sum(cut.region.margin) for cut in cuts)

    def _first_within(self, run_bytes: int, finish: Finish) -> Candidate:
        best, futile = self._candidate([], finish), 0
        level = int(self._live_peak * min(run_bytes / max(best.run_bytes, 1) / _STEP, _STEP))
        while best.run_bytes > run_bytes and futile < _FUTILE_STEPS:
            cuts = [
                c
                for live in self._graphs()
                for c in choose_cuts(live, level, self._least_lengths, self._block_to_margin)
            ]
            candidate = self._candidate(cuts, finish)
            futile = 0 if candidate.run_bytes < _PROGRESS * best.run_bytes else futile + 1
            if not futile or candidate.run_bytes <= run_bytes:
                best = candidate
            level = int(level * _STEP)
        return best

    def _candidate(self, cuts: list[Cut], finish: Finish) -> Candidate:
        key = (finish, *((cut.block, *cut.region.axes.items()) for cut in cuts))
        if key not in self._candidates:
            model = in_pieces(self._model, [(cut.region, cut.block) for cut in cuts])
            for step in finish:
                step(model)
            run_bytes = Planner(model, self._dims).ort_memory().run_bytes
            self._candidates[key] = Candidate(model, cuts, run_bytes)
        return self._candidates[key]

    def _graphs(self) -> Iterator[Liveness]:
        """The main graph and the branches of its Ifs, of which a merged decoder consists."""
        pending = [self._model.graph]
        while pending:
            graph = pending.pop()
            yield Liveness(graph, self._facts, self._planned.shapes, self._weights)
            pending += [body for node in graph if is_op(node, "If") for body in subgraphs(node)]
