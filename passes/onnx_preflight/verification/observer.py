"""The steps of a verification, in order. They collect observations and give no verdict."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from contextlib import nullcontext
from dataclasses import replace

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
from onnx_preflight.proof import Proof
from onnx_preflight.runtime import FailureKind, Mode, RunError
from onnx_preflight.sizes import InputConstraints
from onnx_preflight.storage import is_map_or_opaque
from onnx_preflight.value_ranges import parse_value_ranges, resolve_value_ranges
from onnx_preflight.verification.compare import Grade
from onnx_preflight.verification.diagnose import (
    BlindSpotSearch,
    blank_outputs,
    data_outputs,
    excuse_rounding,
    find_divergence,
    measure_noise,
    narrowed_interface,
    never_varied,
    optimized_runs_ahead,
    with_optimized_runs,
)
from onnx_preflight.verification.inputs import InputGenerator, InputSearch, Sample, unused_note
from onnx_preflight.verification.interface import fixed_dims, interface_difference
from onnx_preflight.verification.options import VerifyOptions
from onnx_preflight.verification.proving import prove_within
from onnx_preflight.verification.regions import check_regions
from onnx_preflight.verification.report import show_sizes
from onnx_preflight.verification.runs import (
    Comparison,
    Seeding,
    Trial,
    drop_unrepeatable,
    ignore_unwritten,
    load_original,
    measure_fp16_error,
    round_fp16_alike,
    run_b,
    runs_of_b_ahead,
    seed_alike,
)
from onnx_preflight.verification.tracing import branches_not_run
from onnx_preflight.verification.verdict import Observations, decide

_LISTED_OBSTACLES = 3
_LIMIT_FLAGS = {FailureKind.TIME: "--time-limit", FailureKind.MEMORY: "--memory-limit"}


class Observer:
    """Proves, runs and diagnoses one pair of models. Call `observe` once."""

    def __init__(
        self, comparison: Comparison, options: VerifyOptions, wait_for_a: Callable[[], None] | None
    ) -> None:
        """`wait_for_a` returns when A's worker has finished its head start."""
        self._wait_for_a = wait_for_a
        self._comparison = comparison
        self._options = options
        self._a, self._b = comparison.a, comparison.b
        self._notes: list[str] = []
        self._fixed = fixed_dims(self._a.model, self._b.model)
        self._ranges = self._find_ranges()
        self._value_ranges = resolve_value_ranges(self._a.model, options.range)
        self._pins = {name: bounds.low for name, bounds in self._ranges.items() if bounds.pinned}

    def observe(self) -> Observations:
        seen = self._prove_and_run()
        return replace(seen, notes=(*self._notes, *seen.notes))

    def _prove_and_run(self) -> Observations:
        samples, skipped = self._a.restriction.samples(self._options.inputs)
        if skipped:
            self._note(f"skipped {skipped} of the samples for another value of a fixed input")
        if note := unused_note(samples):
            self._note(note)
        if mismatch := interface_difference(self._a.model, self._b.model):
            return Observations(interface=mismatch)
        pairings = []
        if not self._options.prove_only:
            pairings = seed_alike(self._a, self._b, self._options.seed)
            self._load_ahead()
        proof, needed = prove_within(self._a, self._b, self._ranges)
        within = show_ranges(needed) if needed else None
        seen = Observations(proven=proof.proven, pins=self._pins, proven_within=within)
        if self._options.prove_only:
            obstacle = None if proof.proven else f"not proven: {_obstacles(proof)}"
            return replace(seen, prove_only=True, obstacle=obstacle)
        try:
            seen = self._run(seen, samples, proof, pairings)
        except RunError as error:
            return replace(seen, obstacle=f"{_with_advice(error)}. {_proof_as_way_out(proof)}")
        if seen.proven and seen.worst is not Grade.SAME:
            self._note(
                "the models were proven equal, and a run contradicts that. The run counts. "
                "This is a bug in onnx-preflight: please report it"
            )
            return replace(seen, proven=False)
        return seen

    def _load_ahead(self) -> None:
        """Have spare workers open B's sessions while the proof is made."""
        self._b.load_ahead(Mode.OPTIMIZED)
        round_fp16_alike(self._comparison, self._a)
        self._b.load_ahead()

    def _run(
        self, seen: Observations, samples: list[Sample], proof: Proof, pairings: list[Seeding]
    ) -> Observations:
        comparison = self._comparison
        if not proof.proven:
            round_fp16_alike(comparison, self._b)
        if self._wait_for_a:
            self._wait_for_a()
        load_original(self._a, self._b)
        if self._a.bare:
            self._note("A ran without its stored shapes and types, with which it does not load")
        elif self._a.mended:
            self._note("A does not load as it is, and ran with its node names and versions mended")
        constraints = self._a.constraints
        for value in self._a.model.graph.inputs:
            if is_map_or_opaque(value.type):
                raise RunError(
                    f"input {value.name} is a map or an opaque type, which cannot be fed"
                )
        search = None
        if samples:
            self._run_a_on_samples(samples)
        else:
            search = self._run_a_on_generated_inputs(proof)
        optimized = optimized_runs_ahead(comparison) if proof.proven else nullcontext()
        with optimized, runs_of_b_ahead(comparison):
            contradictions = check_regions(proof, comparison.runtime)
        self._run_b(pairings)
        if search and contradictions:
            search.try_sizes([each.sizes for each in contradictions])
            if comparison.recorded:
                self._run_b()

        blind_spots = BlindSpotSearch(comparison, proof.mismatches, self._ranges)
        if not comparison.failing():
            differing_inside = blind_spots.compare_inside(comparison.trials)
            if search and differing_inside:
                search.search_on(differing_inside)
                added = self._run_b()
                if not comparison.failing():
                    blind_spots.compare_inside(added)

        seen = self._diagnose(self._with_counts(seen))
        seen = replace(seen, branches_not_run=self._branches_not_run())
        if contradictions and contradictions[0].certain:
            seen = replace(seen, proven=False)
            if decide(seen).verdict.passes:
                return replace(seen, obstacle=str(contradictions[0]))
            self._note(str(contradictions[0]))
        if decide(seen).verdict.passes:  # what follows can only take a pass away
            seen = self._check_evidence(seen, blind_spots, constraints)
        for name in sorted(comparison.unwritten):
            self._note(f"A leaves a part of output {name} unwritten, which was not compared")
        return seen

    def _run_b(self, pairings: Iterable[Seeding] = ()) -> list[Trial]:
        """Run B on the new trials, and drop the differences that come from A itself."""
        trials = run_b(self._comparison, pairings)
        ignore_unwritten(self._comparison)
        if skipped := drop_unrepeatable(self._comparison):
            self._note(f"skipped {skipped} inputs on which A differs from itself")
        excuse_rounding(self._comparison)
        return trials

    def _check_evidence(
        self, seen: Observations, blind_spots: BlindSpotSearch, constraints: InputConstraints
    ) -> Observations:
        """The runs agree. Could they have shown a difference, and do they agree when optimized?"""
        if seen.divergence is not None:
            self._note("the outputs are a little past the tolerance; tracing finds only rounding")
        if self._outputs_are_blank(constraints, seen.proven):
            return replace(seen, blank=True)
        spots = blind_spots.find(seen.branches_not_run)
        self._notes += map(str, spots)
        seen = replace(
            seen,
            blind_spots=tuple(spots),
            fp16_error=measure_fp16_error(self._comparison),
            constant=not seen.proven and self._outputs_are_constant(),
        )
        return with_optimized_runs(self._comparison, seen)

    def _find_ranges(self) -> dict[str, DimRange]:
        a, b = self._a.model, self._b.model
        ranges = effective_dims(a, self._options.dims)
        if unasked := [name for name in stored_dims(b) if name not in ranges]:
            self._note(f"B's stored range of {', '.join(unasked)} was not applied; --dim does that")
        # B may fix only the dims that the user gave to PinDimsPass. Any other is a difference.
        asked = b.meta.get(PINS_KEY, {})
        pins = {name: size for name, size in self._fixed.items() if name in asked}
        ranges |= resolve_dims(a, pins)
        if self._fixed.keys() - ranges.keys():  # pins of P and T also fix a dim named `P + T`
            ranges |= resolve_dims(a, analyze(a).implied_sizes(ranges))
        return ranges

    def _run_a_on_samples(self, samples: list[Sample]) -> None:
        pins = self._pins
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
        if len(errors) == len(fitting):
            self._notes.clear()
            raise _nothing_ran("any of the given inputs", errors[0])

    def _run_a_on_generated_inputs(self, proof: Proof) -> InputSearch:
        comparison, constraints = self._comparison, self._a.constraints
        generator = InputGenerator(constraints, self._options.seed, self._value_ranges)
        for name, ends in parse_value_ranges(self._options.range).items():
            self._note(f"generated values of {name} stayed within {ends}")
        search = InputSearch(
            generator, constraints, self._ranges, comparison.runtime, comparison.record
        )
        if proof.proven:
            search.explore_proven()
        else:
            search.explore_unproven(self._b.constraints, proof)
        self._notes += search.notes
        if not comparison.recorded:
            assert search.error is not None
            raise _nothing_ran("any generated input", search.error)
        return search

    def _with_counts(self, seen: Observations) -> Observations:
        outcomes, trials = self._comparison.outcomes, self._comparison.trials
        sizes = {tuple(trial.sample.dims.values()): trial.sample.dims for trial in trials}
        return replace(
            seen,
            runs=len(outcomes),
            rejected=self._comparison.rejected,
            sizes=tuple(sizes[key] for key in sorted(sizes) if key),
            worst=max((each.gap.grade for each in outcomes), default=None),
            max_error=self._max_error(),
        )

    def _max_error(self) -> float | None:
        """The rounding of very large values would dwarf the rest, so it counts only if alone."""
        ran = [each for each in self._comparison.outcomes if not each.failure]
        telling = [o for o in ran if self._comparison.fails(o) or not o.trial.sample.is_extreme]
        largest = max((each.gap.error for each in telling), default=None)
        return largest or max((each.gap.error for each in ran), default=None)

    def _diagnose(self, seen: Observations) -> Observations:
        """Add A's own noise if any bits differ, and the cause if a run did not pass."""
        comparison = self._comparison
        noise = {}
        if any(each.gap.grade > Grade.SAME and not each.failure for each in comparison.outcomes):
            noise = measure_noise(comparison)
        seen = replace(
            seen,
            strict=comparison.exact or comparison.tolerance.given,
            noise=max((gap.error for gap in noise.values()), default=None),
            interface=narrowed_interface(comparison, self._fixed),
        )
        if seen.interface is None and comparison.failing():
            return replace(seen, divergence=find_divergence(comparison, self._ranges, noise))
        return seen

    def _outputs_are_blank(self, constraints: InputConstraints, proven: bool) -> bool:
        """Whether no output ever had content. If only some had none, they are noted."""
        trials = self._comparison.trials
        if not any(trial.filled for trial in trials):
            by_design = self._comparison.exact and (proven or constraints.always_empty())
            if not by_design:
                return True
        for name in blank_outputs(self._a.model, trials):
            self._note(f"output {name} was empty or all NaN in every run")
        return False

    def _outputs_are_constant(self) -> bool:
        """Whether no output that should vary with generated inputs did. Each such is noted."""
        watched = data_outputs(self._a.inlined)
        constant = [name for name in watched if never_varied(name, self._comparison.trials)]
        for name in constant:
            self._note(f"output {name} never varied with the input")
        return bool(constant) and constant == watched and self._options.inputs is None

    def _branches_not_run(self) -> tuple[str, ...]:
        samples = [trial.sample for trial in self._comparison.trials]
        try:
            return tuple(branches_not_run(self._a, samples))
        except RunError as error:
            self._note(f"could not tell which If branches ran: {error}")
            return ()

    def _note(self, text: str) -> None:
        self._notes.append(text)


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
