"""The steps of a verification, in order. Each adds to what is known, and none judges."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace
from functools import partial

from onnx_preflight.analysis import analyze
from onnx_preflight.dims import (
    PINS_KEY,
    DimRange,
    effective_dims,
    resolve_dims,
    show_ranges,
    stored_dims,
)
from onnx_preflight.errors import InputError
from onnx_preflight.proof import Proof, prove
from onnx_preflight.runtime import FailureKind, Mode, RunError
from onnx_preflight.sizes import InputConstraints
from onnx_preflight.storage import is_map_or_opaque
from onnx_preflight.verification.compare import Grade
from onnx_preflight.verification.diagnose import (
    BlindSpotSearch,
    blank_outputs,
    check_optimized,
    data_outputs,
    find_divergence,
    measure_noise,
    narrowed_interface,
    never_varied,
)
from onnx_preflight.verification.inputs import InputGenerator, InputSearch, Sample
from onnx_preflight.verification.interface import fixed_dims, interface_difference
from onnx_preflight.verification.options import VerifyOptions
from onnx_preflight.verification.report import Verification, show_sizes
from onnx_preflight.verification.runs import (
    Comparison,
    branches_not_run,
    drop_unrepeatable,
    excuse_unwritten,
    load_a,
    measure_fp16_error,
    round_fp16_alike,
    run_b,
    run_more,
    seed_alike,
)
from onnx_preflight.verification.verdict import Observations, decide

_LISTED_OBSTACLES = 3
_KERNEL_DOMAINS = ("", "ai.onnx.ml", "com.microsoft")
_LIMIT_FLAGS = {FailureKind.TIME: "--time-limit", FailureKind.MEMORY: "--memory-limit"}


class Observer:
    """Runs both models. Counts and notes go into the report; what decides the verdict does not."""

    def __init__(self, comparison: Comparison, options: VerifyOptions, report: Verification):
        self._comparison = comparison
        self._options = options
        self._report = report
        self._a, self._b = comparison.a, comparison.b
        self._fixed = fixed_dims(self._a.model, self._b.model)
        self._ranges = self._find_ranges()

    def observe(self) -> Observations:
        samples, skipped = self._a.restriction.samples(self._options.inputs)
        if skipped:
            self._note(f"skipped {skipped} of the samples for another value of a fixed input")
        if mismatch := interface_difference(self._a.model, self._b.model):
            return Observations(interface=mismatch)
        if self._options.prove_only:
            proof = self._prove()
            obstacle = None if proof.proven else f"not proven: {_obstacles(proof)}"
            return Observations(proven=proof.proven, prove_only=True, obstacle=obstacle)
        pairings = seed_alike(self._a, self._b, self._options.seed)
        next(pairings)
        self._load_ahead()
        proof = self._prove()
        try:
            seen = self._run(samples, proof, pairings)
        except RunError as error:
            obstacle = f"{_with_advice(error)}. {_proof_as_way_out(proof)}"
            return Observations(proven=proof.proven, obstacle=obstacle)
        if proof.proven and seen.worst is not Grade.SAME:
            self._note(
                "the models were proven equal, and a run contradicts that. The run counts. "
                "This is a bug in onnx-preflight: please report it"
            )
            return seen
        return replace(seen, proven=proof.proven)

    def _load_ahead(self) -> None:
        """Have the sessions of a passing comparison opened while the proof is made."""
        self._b.load_ahead(Mode.OPTIMIZED)
        round_fp16_alike(self._comparison, self._a)
        self._b.load_ahead()

    def _prove(self) -> Proof:
        if self._a.opaque or self._b.opaque:
            return Proof(obstacles=("a .ort file has no graph",))
        for domain, name, _ in (*self._a.model.functions, *self._b.model.functions):
            if domain in _KERNEL_DOMAINS:
                return Proof(obstacles=(f"a kernel may run in the place of the function {name}",))
        # A mere range is left out: the proof is for every size of a dim that stays open.
        pins = {name: bounds for name, bounds in self._ranges.items() if bounds.pinned}
        self._report.pins = {name: bounds.low for name, bounds in pins.items()}
        proof = prove(self._a.inlined, self._b.inlined, pins or None)
        # Only a rewrite for a target may rest on ranges, and its result carries them.
        stored = stored_dims(self._b.model)
        bounded = {
            name: bounds
            for name, bounds in self._ranges.items()
            if name in stored and bounds.high is not None and not bounds.equals and name not in pins
        }
        if proof.proven or not bounded:
            return proof
        within = prove(self._a.inlined, self._b.inlined, pins | bounded)
        if within.proven:
            self._report.proven_within = show_ranges(bounded)
        return within if within.proven else proof

    def _run(self, samples: list[Sample], proof: Proof, pairings: Iterator[None]) -> Observations:
        comparison = self._comparison
        if not proof.proven:
            round_fp16_alike(comparison, self._b)
        load_a(comparison)
        if self._a.bare:
            self._note("A ran without its stored shapes and types, with which it does not load")
        constraints = InputConstraints(self._a.inlined)
        for value in self._a.model.graph.inputs:
            if is_map_or_opaque(value.type):
                raise RunError(
                    f"input {value.name} is a map or an opaque type, which cannot be fed"
                )
        search = None
        if samples:
            self._run_a_on_samples(samples)
        else:
            search = self._run_a_on_generated_inputs(constraints, proof)
        run_b(comparison, pairings)
        self._sift_trials()

        blind_spots = BlindSpotSearch(comparison, proof.mismatches, self._ranges)
        if not comparison.failing():
            differing_inside = blind_spots.compare_inside(comparison.trials)
            if search and differing_inside:
                added = run_more(comparison, partial(search.search_on, differing_inside))
                self._sift_trials()
                if not comparison.failing():
                    blind_spots.compare_inside(added)
        self._count_runs()

        seen = self._diagnose(proof)
        self._list_branches_not_run()
        if decide(seen).verdict.passes:  # what follows can only take a pass away
            seen = self._doubt(seen, blind_spots, constraints, proof)
        for name in sorted(comparison.unwritten):
            self._note(f"A leaves a part of output {name} unwritten, which was not compared")
        return seen

    def _sift_trials(self) -> None:
        excuse_unwritten(self._comparison)
        if skipped := drop_unrepeatable(self._comparison):
            self._note(f"skipped {skipped} inputs on which A differs from itself")

    def _doubt(
        self,
        seen: Observations,
        blind_spots: BlindSpotSearch,
        constraints: InputConstraints,
        proof: Proof,
    ) -> Observations:
        """What speaks against runs that agree."""
        if seen.divergence is not None:
            self._note("the outputs are a little past the tolerance; tracing finds only rounding")
        if self._outputs_are_blank(constraints, proof):
            return replace(seen, blank=True)
        spots = blind_spots.find(self._report.branches_not_run)
        self._report.notes += map(str, spots)
        self._report.fp16_error = measure_fp16_error(self._comparison)
        return replace(
            seen,
            blind_spots=tuple(spots),
            constant=not proof.proven and self._outputs_are_constant(),
            optimization=check_optimized(self._comparison, self._report, proven=proof.proven),
        )

    def _find_ranges(self) -> dict[str, DimRange]:
        a, b = self._a.model, self._b.model
        ranges = effective_dims(a, self._options.dims)
        if unasked := [name for name in stored_dims(b) if name not in ranges]:
            self._note(f"B's stored range of {', '.join(unasked)} was not applied; --dim does that")
        # A dim that B fixes unasked is a bug like any other. PinDimsPass says which were asked for.
        asked = b.meta.get(PINS_KEY, {})
        pins = {name: size for name, size in self._fixed.items() if name in asked}
        ranges |= resolve_dims(a, pins)
        if self._fixed.keys() - ranges.keys():  # pins of P and T also fix a dim named `P + T`
            ranges |= resolve_dims(a, analyze(a).implied_sizes(ranges))
        return ranges

    def _run_a_on_samples(self, samples: list[Sample]) -> None:
        pins = {name: bounds.low for name, bounds in self._ranges.items() if bounds.pinned}
        fitting = [sample for sample in samples if sample.agrees_with(pins)]
        if not fitting:
            raise InputError(
                f"no sample has the pinned sizes {show_sizes(pins)}; give one, or drop --inputs"
            )
        if skipped := len(samples) - len(fitting):
            self._note(f"skipped {skipped} of the samples for not having {show_sizes(pins)}")
        errors = []
        for sample in fitting:
            try:
                self._comparison.record(sample, None)
            except RunError as error:
                errors.append(error)
                self._note(f"A does not run on {sample.origin}: {error}")
        if not self._comparison.trials:
            self._report.notes.clear()
            raise _nothing_ran("any of the given inputs", errors[0])

    def _run_a_on_generated_inputs(
        self, constraints: InputConstraints, proof: Proof
    ) -> InputSearch:
        comparison = self._comparison
        generator = InputGenerator(constraints, self._options.seed)
        search = InputSearch(
            generator, constraints, self._ranges, comparison.runtime, comparison.record
        )
        search.explore(InputConstraints(self._b.inlined), proof)
        self._report.notes += search.notes
        if not comparison.trials:
            assert search.error is not None
            raise _nothing_ran("any generated input", search.error)
        return search

    def _count_runs(self) -> None:
        trials, report = self._comparison.trials, self._report
        report.runs, report.rejected = len(trials), self._comparison.rejected
        sizes = {tuple(trial.sample.dims.values()): trial.sample.dims for trial in trials}
        report.sizes = [sizes[key] for key in sorted(sizes) if key]
        errors = [trial.gap.error for trial in trials if not trial.failure]
        report.max_error = max(errors, default=None)

    def _diagnose(self, proof: Proof) -> Observations:
        """What the runs showed, and where the models part if some did not pass."""
        comparison = self._comparison
        if any(trial.gap.grade > Grade.SAME and not trial.failure for trial in comparison.trials):
            self._report.noise = measure_noise(comparison)
        seen = Observations(
            strict=comparison.exact or comparison.tolerance.given,
            worst=max((trial.gap.grade for trial in comparison.trials), default=None),
            interface=narrowed_interface(comparison, self._fixed),
        )
        if seen.interface is None and comparison.failing():
            return replace(seen, divergence=find_divergence(comparison, self._ranges, proof))
        return seen

    def _outputs_are_blank(self, constraints: InputConstraints, proof: Proof) -> bool:
        """Whether no output ever had content. If only some had none, they are noted."""
        trials = self._comparison.trials
        if not any(trial.filled for trial in trials):
            by_design = self._comparison.exact and (proof.proven or constraints.always_empty())
            if not by_design:
                return True
        for name in blank_outputs(self._a.model, trials):
            self._note(f"output {name} was empty or all NaN in every run")
        return False

    def _outputs_are_constant(self) -> bool:
        """Whether generated inputs moved no output that reads data. Each such output is noted."""
        watched = data_outputs(self._a.inlined)
        constant = [name for name in watched if never_varied(name, self._comparison.trials)]
        for name in constant:
            self._note(f"output {name} never varied with the input")
        return bool(constant) and constant == watched and self._options.inputs is None

    def _list_branches_not_run(self) -> None:
        samples = [trial.sample for trial in self._comparison.trials]
        try:
            self._report.branches_not_run = branches_not_run(self._a, samples)
        except RunError as error:
            self._note(f"could not tell which If branches ran: {error}")

    def _note(self, text: str) -> None:
        self._report.notes.append(text)


def _obstacles(proof: Proof) -> str:
    text = "; ".join(proof.obstacles[:_LISTED_OBSTACLES])
    more = len(proof.obstacles) - _LISTED_OBSTACLES
    return f"{text}; and {more} more" if more > 0 else text


def _proof_as_way_out(proof: Proof) -> str:
    if proof.proven:
        return "The graphs are proven equal, so --prove-only passes them without a run"
    return f"--prove-only needs no run, but would not pass: {proof.obstacles[0]}"


def _nothing_ran(what: str, error: RunError) -> RunError:
    message = f"A did not run on {what}. The runtime says: {error}"
    if not error.kind.is_limit:
        message += "; give a valid sample with --inputs, or valid sizes with --dim"
    return RunError(message, error.kind)


def _with_advice(error: RunError) -> str:
    if not error.kind.is_limit:
        return str(error)
    flag = _LIMIT_FLAGS[error.kind]
    return f"{error}; raise {flag}, or give smaller inputs with --dim or --inputs"
