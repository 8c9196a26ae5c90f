"""The few ordinary inputs that a target is tried on, and models whose results can be compared."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from dataclasses import replace
from functools import partial

import onnx_ir as ir

from onnx_preflight.dims import DimRange, effective_dims, stored_dims
from onnx_preflight.graph import RANDOM_OPS, all_nodes, is_op
from onnx_preflight.runtime import Feed, RunError
from onnx_preflight.sizes import InputConstraints
from onnx_preflight.value_ranges import resolve_value_ranges
from onnx_preflight.verification.compare import has_content
from onnx_preflight.verification.inputs import InputGenerator, InputSearch, Sample
from onnx_preflight.verification.interface import fixed_dims
from onnx_preflight.verification.options import VerifyOptions
from onnx_preflight.verification.runs import ModelUnderTest


def ordinary_runs(
    a: ModelUnderTest, b: ModelUnderTest, options: VerifyOptions
) -> Iterator[tuple[Sample, Feed]]:
    """Inputs that A accepts, with its results: the user's own, or else plain ones of a few sizes.

    Empty tensors and extreme values are left out: few runtimes agree on those.
    """
    ranges = stored_dims(b.model) | effective_dims(a.model, options.dims)
    pins = {name: bounds.low for name, bounds in ranges.items() if bounds.pinned}
    pins |= fixed_dims(a.model, b.model)
    ranges |= {name: DimRange(size, size, pinned=True) for name, size in pins.items()}
    given = [s for s in a.restriction.samples(options.inputs)[0] if s.agrees_with(pins)]
    for sample in given or _generated(a, ranges, options):
        with contextlib.suppress(RunError):
            yield sample, a.run(sample.feed())


def _generated(
    a: ModelUnderTest, ranges: dict[str, DimRange], options: VerifyOptions
) -> Iterator[Sample]:
    constraints = InputConstraints(a.inlined)
    value_ranges = resolve_value_ranges(a.model, options.range)
    generator = InputGenerator(constraints, options.seed, value_ranges)

    def attempt(sample: Sample, time_limit: float | None) -> float:
        results = a.run(sample.feed(), time_limit=time_limit)
        return sum(map(has_content, results.values())) / len(results)

    first = InputSearch(generator, constraints, ranges, a.runtime, attempt).first()
    if first is None:
        return
    yield Sample(first.sizes, partial(generator.feed, first))
    # Equal dims stay equal. An odd size can show a bug that a power of two hides, and a
    # doubled size may be the only other one that the model accepts.
    for draw, (factor, more) in enumerate([(2, 0), (3, 1)], 1):
        sizes = {name: factor * size + more for name, size in first.sizes.items()}
        for grown in (sizes, *({name: size} for name, size in list(sizes.items())[-4:])):
            within = {n: ranges.get(n, DimRange()).at_most(size) for n, size in grown.items()}
            recipe = replace(first.at(within), draw=draw)
            sample = Sample(recipe.sizes, partial(generator.feed, recipe))
            with contextlib.suppress(RunError):
                attempt(sample, None)
                yield sample
                break


def make_draws_constant(model: ir.Model) -> None:
    """No two runtimes draw the same numbers, so narrow each distribution to about one value."""
    for node in all_nodes(model):
        attributes = node.attributes
        if is_op(node, "RandomNormal", "RandomNormalLike"):
            mean, scale = attributes.get_float("mean", 0.0), attributes.get_float("scale", 1.0)
            narrowed = {"mean": mean + scale / 2, "scale": scale * 1e-12}
        elif is_op(node, "RandomUniform", "RandomUniformLike"):
            low, high = attributes.get_float("low", 0.0), attributes.get_float("high", 1.0)
            point = low + 0.7 * (high - low)
            narrowed = {"low": point, "high": point + 2e-7 * max(abs(point), high - low)}
        else:
            continue
        for name, value in narrowed.items():
            attributes[name] = ir.AttrFloat32(name, value)


def has_random_op(model: ir.Model) -> bool:
    return any(is_op(node, *RANDOM_OPS - {"Dropout"}) for node in all_nodes(model))
