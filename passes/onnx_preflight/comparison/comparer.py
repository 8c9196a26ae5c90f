"""The entry point."""

from __future__ import annotations

import os
from collections.abc import Iterator, Sequence
from dataclasses import replace

from onnx_preflight import storage
from onnx_preflight.analysis import ModelSource
from onnx_preflight.comparison.forms import is_quantized
from onnx_preflight.comparison.generated import dim_ranges, generate_samples
from onnx_preflight.comparison.layers import LayerMeter
from onnx_preflight.comparison.mending import Mender, Mending
from onnx_preflight.comparison.outputs import Gate, OutputMeter, OutputRuns, Progress
from onnx_preflight.comparison.page import render_page
from onnx_preflight.comparison.pair import ModelPair
from onnx_preflight.comparison.report import CompareReport, LayerError, OutputQuality
from onnx_preflight.dims import DimSpecs, dim_labels
from onnx_preflight.errors import InputError
from onnx_preflight.graph import all_nodes, label
from onnx_preflight.runtime import Runtime, Settings
from onnx_preflight.value_ranges import RangeSpecs, resolve_value_ranges
from onnx_preflight.verification import Inputs, Sample, read_samples, unused_note

MIN_COSINE = 0.99
MIN_COSINE_QUANTIZED = 0.8
_MOST_TRACED = 3
_TRACED_BYTES = 2**28  # of A's values, after which no further sample is traced


def compare(
    a: ModelSource,
    b: ModelSource,
    *,
    inputs: Inputs = None,
    range: RangeSpecs = None,
    min_cosine: float | None = None,
    min_top1: float | None = None,
    html: str | os.PathLike[str] | None = None,
    dims: DimSpecs = None,
    progress: Progress | None = None,
) -> CompareReport:
    """Measure how good B is as an fp16 or quantized copy of A, and rank its layers by their error.

    Args:
        a: The original: a path, an `ir.Model` or a `ModelProto`.
        b: The copy. It may take and give fp16 where A has fp32.
        inputs: Samples for A, as in `verify`. Without them, inputs are generated.
        range: Bounds for generated values, as `["pixels=0..255"]` or `{"pixels": (0, 255)}`.
        min_cosine: The least cosine of each output: over all samples, on the worst one, and by
            channel. The default is 0.99, or 0.8 if B is quantized.
        min_top1: The least share of positions at which both models pick the same class.
        html: Where to write the report as one page.
        dims: Pins and ranges for generated inputs, as in `verify`.
        progress: Is called with a step's name, and how much of a total is done.

    Raises:
        InputError: A model, sample or argument cannot be used.
        RunError: A model does not load or run. A poor B is never an exception.
    """
    progress = progress or (lambda step, done, total: None)
    if html is not None:
        storage.PAGE.check(html)
    with Runtime(Settings()) as runtime:
        pair = ModelPair(a, b, runtime)
        gate = Gate(_default_cosine(pair) if min_cosine is None else min_cosine, min_top1)
        sizes, values = dim_ranges(pair, dims), resolve_value_ranges(pair.a.model, range)
        samples = read_samples(inputs, pair.a.model)
        if generated := not samples:
            if inputs is not None:
                raise InputError("inputs holds no sample; give some, or leave it out")
            pair.load(pair.a)
            samples = generate_samples(pair, sizes, values)
        meter = OutputMeter(pair, samples, gate)
        measured = meter.measure(samples, progress)

        layers, traced, mending = None, [], None
        if not pair.a.opaque and not pair.b.opaque:
            layers = LayerMeter(pair, progress)
            traced = _trace(layers, measured.samples, accumulate=html is not None)
            mender = Mender(pair, layers, meter, progress)
            if not measured.passes:
                mending = mender.find(traced, measured.samples)
            elif min_cosine is None and (mending := mender.of_wrong_scale(measured)):
                measured = _failed_for(layers.errors()[0], measured)
    report = CompareReport(
        outputs=(*measured.outputs, *_lacking(pair)),
        layers=layers.errors() if layers else (),
        keep_fp32=list(map(label, mending.nodes)) if mending else [],
        mended=mending.confirmed.outputs if mending else (),
        samples=len(measured.samples),
        traced=len(traced),
        generated=generated,
        min_cosine=gate.min_cosine,
        min_top1=min_top1,
        notes=tuple(_notes(pair, measured, layers, mending)),
    )
    if html is not None:
        with storage.PAGE.writing(html) as path:
            path.write_text(render_page(report, _title(a, "A"), _title(b, "B")), encoding="utf-8")
    return report


def _default_cosine(pair: ModelPair) -> float:
    """A .ort file does not show its nodes, so it gets the lower limit."""
    is_coarse = pair.b.opaque or any(map(is_quantized, all_nodes(pair.b.model)))
    return MIN_COSINE_QUANTIZED if is_coarse else MIN_COSINE


def _lacking(pair: ModelPair) -> Iterator[OutputQuality]:
    for value in pair.a.model.graph.outputs:
        if value.name not in pair.outputs:
            yield OutputQuality(str(value.name), failure="B does not have it")


def _failed_for(layer: LayerError, measured: OutputRuns) -> OutputRuns:
    """The default limit leaves room for rounding, which must not let a broken layer through."""
    worst = min(measured.outputs, key=lambda each: 1 if each.cosine is None else each.cosine)
    failed = replace(worst, failure=f"a wrong scale in {layer.node} spoils it")
    return replace(measured, outputs=tuple(failed if o is worst else o for o in measured.outputs))


def _trace(layers: LayerMeter, samples: Sequence[Sample], *, accumulate: bool) -> list[Sample]:
    """Measure the layers on the first few samples, and return those."""
    traced: list[Sample] = []
    for sample in samples[:_MOST_TRACED]:
        step = f"layers on sample {len(traced) + 1}"
        layers.trace(sample.feed(), step, accumulate=accumulate and not traced)
        traced.append(sample)
        if layers.spooled * len(traced) > _TRACED_BYTES:
            break
    return traced


def _notes(
    pair: ModelPair, measured: OutputRuns, layers: LayerMeter | None, mending: Mending | None
) -> Iterator[str]:
    first = measured.samples[0]
    if first.origin is None:
        labels = dim_labels(pair.a.model)
        sizes = ", ".join(f"{labels.get(name, name)}={size}" for name, size in first.dims.items())
        yield (
            f"the inputs were generated{f' ({sizes})' if sizes else ''}, and quality depends on "
            "real data; give some with --inputs"
        )
    if unused := unused_note(measured.samples):
        yield unused
    if measured.skipped:
        yield f"skipped {len(measured.skipped)} of the samples. {measured.skipped[0]}"
    if layers is None:
        yield "a .ort file shows no layers, and the CPU may widen its fp16; give the .onnx file"
    elif layers.failures:
        node, reason = next(iter(layers.failures.items()))
        yield f"the layers after {label(node)} were not measured, since it failed: {reason}"
    if layers and not measured.passes and not mending:
        yield "no small set of nodes was found that restores the quality in fp32"
    if mending and mending.passes_wide_values:
        yield "remove the Casts to fp16 that a converter leaves between kept nodes"
    if mending and not all(node.name for node in mending.nodes):
        yield "some nodes to keep have no name; name them in A, so that a converter can skip them"


def _title(source: ModelSource, default: str) -> str:
    return os.path.basename(source) if isinstance(source, str | os.PathLike) else default
