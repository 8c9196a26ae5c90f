"""A's runs, made while the passes are at work on B and leave a core idle.

The search for inputs is rehearsed as if A accepted each one and B were proven. The real search
then finds its results ready, as far as it asks for the same inputs.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, nullcontext

from onnx_preflight.dims import effective_dims
from onnx_preflight.runtime import FailureKind, Mode, RunError
from onnx_preflight.value_ranges import resolve_value_ranges
from onnx_preflight.verification.inputs import InputGenerator, InputSearch, Sample
from onnx_preflight.verification.options import VerifyOptions
from onnx_preflight.verification.runs import (
    EarlyTrials,
    ModelUnderTest,
    record_trial,
    rounded_values,
)


def head_start(
    a: ModelUnderTest, options: VerifyOptions, trials: EarlyTrials
) -> AbstractContextManager[Callable[[], None] | None]:
    """During the block, the spare worker that loads A fills `trials`.

    Gives a function that waits for the last of them, or None if there is no head start.
    """
    has_other_inputs = options.inputs is not None or options.condition
    # A random model is edited, and each of its runs depends on those before.
    if has_other_inputs or a.edit or not a.is_loading_ahead(Mode.PLAIN):
        return nullcontext()
    if rounded_values(a.inlined):  # it will run as a copy
        return nullcontext()
    samples = _likely_samples(a, options)
    return a.runtime.in_background(lambda runtime: _run(a.on(runtime), samples, trials))


def _likely_samples(a: ModelUnderTest, options: VerifyOptions) -> dict[Sample, float | None]:
    """Each with its time limit."""
    samples: dict[Sample, float | None] = {}

    def accept(sample: Sample, time_limit: float | None) -> float:
        samples[sample] = time_limit
        return 1

    value_ranges = resolve_value_ranges(a.model, options.range)
    generator = InputGenerator(a.constraints, options.seed, value_ranges)
    ranges = effective_dims(a.model, options.dims)
    InputSearch(generator, a.constraints, ranges, a.runtime, accept).explore_proven()
    return samples


def _run(
    a: ModelUnderTest, samples: dict[Sample, float | None], trials: EarlyTrials
) -> Iterator[None]:
    """Each step is one run. At a failure the real search takes another course, so this stops."""
    try:
        a.load()  # the inputs of a model that does not load may be impossible to make
    except RunError:
        return
    for sample, time_limit in samples.items():
        key = a.file(), sample.recipe
        try:
            results = a.results(sample.feed(), Mode.PLAIN, time_limit)
            trials[key] = record_trial(a.runtime, sample, results)
        except RunError as error:
            if error.kind is FailureKind.TIME and time_limit is None:  # it had all the time
                trials[key] = error
            return
        yield
