"""Ordinary inputs for a user who gave none. `verify` seeks odd ones, which would mislead here."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import replace
from functools import partial

from onnx_preflight.comparison.pair import ModelPair
from onnx_preflight.dims import DimRange, DimSpecs, effective_dims, resolve_dims
from onnx_preflight.runtime import RunError
from onnx_preflight.sizes import CostModel, InputConstraints
from onnx_preflight.value_ranges import ValueRange
from onnx_preflight.verification import InputGenerator, InputSearch, Sample, fixed_dims

_LENGTH = 32  # of a dim that is not a batch: enough for statistics, and quick
_MOST_SAMPLES = 8
_SECONDS = 2.0  # for A on all samples, as estimated


def dim_ranges(pair: ModelPair, dims: DimSpecs) -> dict[str, DimRange]:
    """The user's ranges and the stored ones, with the dims that B fixes pinned."""
    a, b = pair.a.model, pair.b.model
    return effective_dims(a, dims) | resolve_dims(a, fixed_dims(a, b))


def generate_samples(
    pair: ModelPair, ranges: Mapping[str, DimRange], values: Mapping[str, ValueRange]
) -> list[Sample]:
    """A few draws at one size, at which A runs."""

    def attempt(sample: Sample, time_limit: float | None) -> float:
        pair.a.run(sample.feed(), time_limit=time_limit)
        return 1

    constraints = InputConstraints(pair.a.inlined)
    generator = InputGenerator(constraints, pair.runtime.settings.seed, values)
    search = InputSearch(generator, constraints, ranges, pair.runtime, attempt)
    first = search.first()
    if first is None:
        assert search.error is not None
        raise RunError(
            f"A did not run on any generated input. The runtime says: {search.error}; "
            "give samples with --inputs, or valid sizes with --dim",
            search.error.kind,
        )
    recipe = search.lengthened(first, _LENGTH)
    seconds = CostModel(constraints).at(recipe.sizes).seconds
    draws = range(max(2, min(_MOST_SAMPLES, int(_SECONDS / seconds))))
    feeds = (partial(generator.feed, replace(recipe, draw=recipe.draw + n)) for n in draws)
    return [Sample(recipe.sizes, feed) for feed in feeds]
