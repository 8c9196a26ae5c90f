"""Measure the error that each layer of B adds.

A runs step by step, and its values go to disk. Then B does, and each result that has a partner in A
is measured and replaced by that. So no layer inherits an error from those before it.
"""

from __future__ import annotations

import itertools
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field

import numpy as np
import onnx_ir as ir

from onnx_preflight.comparison.causes import (
    NOTABLE,
    Explanation,
    histogram,
    misfit,
    seen_in_result,
)
from onnx_preflight.comparison.forms import (
    Form,
    Grid,
    NarrowFloat,
    behind_conversions,
    constant_data,
    dynamic_grid,
    form_of,
    is_conversion,
    is_quantized,
)
from onnx_preflight.comparison.matching import Flow, LayerNodes, Matcher
from onnx_preflight.comparison.outputs import Progress
from onnx_preflight.comparison.pair import Axes, ModelPair
from onnx_preflight.comparison.report import Histogram, LayerError
from onnx_preflight.comparison.spool import Spool, spooling
from onnx_preflight.comparison.sums import Array, ErrorSums, masked, widened
from onnx_preflight.graph import is_op, label
from onnx_preflight.runtime import Feed
from onnx_preflight.verification import StepwiseRun, is_float, operands

_PRODUCTS = ("Conv", "ConvTranspose", "Einsum", "Gemm", "GRU", "LSTM", "MatMul", "RNN")
_DRAWN = 0.001  # the least error that is worth a histogram


@dataclass(eq=False)
class Layer:
    """The nodes of A that compute one value, and what B makes of them over the traced samples.

    Attributes:
        twins: The values of B that stand for it.
        fits: Whether A's values survive the form in which B stores them.
        inherits: Whether an input could not be given to it as A has it.
        worst: The error on the worst sample, from which `explanation` and `histogram` are.
    """

    value: ir.Value
    region: LayerNodes
    node: ir.Node
    twins: list[ir.Value] = field(default_factory=list)
    sums: ErrorSums = field(default_factory=ErrorSums)
    fits: bool = True
    inherits: bool = False
    worst: float = -1.0
    accumulated: float | None = None
    explanation: Explanation | None = None
    histogram: Histogram | None = None


class LayerMeter:
    """Call `trace` for some samples, and then read `ranked`.

    Attributes:
        inputs: A's input for each of B's.
        dtypes: Of the values of both models that were seen.
        forms: In which B's values are stored.
        failures: The runtime's reason for each node that did not run on its own.
        spooled: The bytes of A's values in the latest trace.
    """

    def __init__(self, pair: ModelPair, progress: Progress) -> None:
        self._pair, self._progress = pair, progress
        self.a = Flow(pair.tracer_a.model, pair.a.inlined)
        self.b = Flow(pair.tracer_b.model, pair.b.inlined)
        self._axes = Axes(self.a.model)
        self._layers: dict[ir.Value, Layer] = {}
        self.forms: dict[ir.Value, Form | None] = {}
        self.dtypes: dict[ir.Value, ir.DataType] = {}
        names = {name: str(port.name) for name, port in pair.inputs.items()}
        self.inputs = _ports(self.a.model.graph.inputs, self.b.model.graph.inputs, names)
        self.inputs = {b: a for b, a in self.inputs.items() if a in self.a.varying}
        self._outputs = _ports(self.a.model.graph.outputs, self.b.model.graph.outputs, pair.outputs)
        self.failures: dict[ir.Node, str] = {}
        self.spooled = 0

    def trace(self, feed: Feed, step: str, *, accumulate: bool) -> None:
        """With `accumulate`, also measure the error at each layer when B runs on its own."""
        pair = self._pair
        matcher = Matcher(self.a, self.b, self.inputs, self._outputs)
        with spooling(pair.runtime.scratch) as spool:
            run = StepwiseRun(pair.tracer_a, feed)
            for value, data in self._values(run, self.a, f"{step}, A"):
                spool[value] = data
                matcher.offer(value, data)
            self.spooled = spool.size
            self._run_on_data_of_a(pair.feed_for_b(feed), matcher, spool, step)
            if accumulate:
                run = StepwiseRun(pair.tracer_b, pair.feed_for_b(feed))
                for value, data in self._values(run, self.b, f"{step}, B alone"):
                    layer = self._layers.get(matcher.partners.get(value, value))
                    if layer and (a := spool[layer.value]).shape == data.shape and is_float(a):
                        layer.accumulated = self._sums(layer, a, self._real(value, data)).error

    def ranked(self) -> list[Layer]:
        """The worst first. Of two with like errors, the earlier one is the source."""

        def order(layer: Layer) -> tuple[float, bool, int]:
            return -float(f"{layer.sums.error:.3g}"), layer.inherits, self.a.positions[layer.node]

        return sorted(self._layers.values(), key=order)

    def errors(self) -> tuple[LayerError, ...]:
        """One for each node, although it may have several outputs."""
        found: dict[ir.Node, LayerError] = {}
        for layer in self.ranked():
            node, explanation = layer.node, layer.explanation
            if layer.sums.count and node in self.a.own and node not in found:
                found[node] = LayerError(
                    node=label(node),
                    op_type=node.op_type,
                    error=layer.sums.error,
                    cause=explanation and explanation.cause,
                    why=explanation and explanation.why,
                    nodes=tuple(map(label, self.nodes_of(layer))),
                    position=self.a.positions[node],
                    accumulated=layer.accumulated,
                    histogram=layer.histogram,
                )
        return tuple(found.values())

    def nodes_of(self, layer: Layer) -> list[ir.Node]:
        return sorted(self.a.own.intersection(layer.region.nodes), key=self.a.positions.__getitem__)

    def _values(self, run: StepwiseRun, flow: Flow, step: str) -> Iterator[tuple[ir.Value, Array]]:
        """The inputs of a run, and the numbers that it computes from them."""
        for value, data in itertools.chain(run.fed.items(), run):
            if (node := value.producer()) is not None:
                self._progress(step, flow.positions[node], len(flow.positions))
            if value in flow.varying and isinstance(data, np.ndarray) and data.dtype != object:
                self.dtypes[value] = ir.DataType.from_numpy(data.dtype)
                if data.size:
                    yield value, data
        self.failures |= run.failures

    def _run_on_data_of_a(self, feed: Feed, matcher: Matcher, spool: Spool, step: str) -> None:
        run = StepwiseRun(self._pair.tracer_b, feed)
        spoiled: set[ir.Value] = set()  # B's values that could not hold A's data
        for value, data in self._values(run, self.b, f"{step}, B"):
            if value not in self.forms:
                self.forms[value] = form_of(value, data.dtype, data.shape)
            if value not in self.b.results:
                continue
            b = self._real(value, data)
            if (partner := matcher.match(value, b)) is None:
                continue
            layer, a = self._layer_of(partner, matcher), spool[partner]
            if value not in layer.twins:
                layer.twins.append(value)
            form = self.forms[value]
            if is_float(a):
                a = widened(a)
                region = self.b.region(value, matcher.partners)
                inputs = {source: matcher.partners[source] for source in region.sources}
                inherits = not spoiled.isdisjoint(inputs)
                fits = self._measure(layer, a, value, b, region, inputs, spool, inherits)
                if form is not None and not fits:
                    spoiled.add(value)
                a = np.where(mask, b, a) if (mask := masked(a, b)).any() else a
            elif spoiled.isdisjoint(self.b.region(value, matcher.partners).sources):
                if (a != b).any() or layer.sums.count:  # as for floats, 1 means that all differ
                    layer.sums.add(ErrorSums.of(np.ones(a.shape, np.float32), a == b))
            exact = np.asarray(form.encode(a) if form else a.astype(data.dtype, copy=False))
            if not np.array_equal(exact.view(bits := f"u{data.itemsize}"), data.view(bits)):
                run.replace(value, exact)

    def _real(self, value: ir.Value, data: Array) -> Array:
        form = self.forms.get(value)
        if isinstance(form, Grid):
            return form.decode(data)
        return widened(data) if is_float(data) else data

    def _layer_of(self, value: ir.Value, matcher: Matcher) -> Layer:
        if value not in self._layers:
            region = self.a.region(value, matcher.matched)

            def weight(node: ir.Node) -> tuple[bool, bool, int]:
                tensors = [v.const_value for v in node.inputs if v and v.const_value is not None]
                largest = max((t.size for t in tensors if t.dtype.is_floating_point()), default=0)
                return not is_conversion(node), is_op(node, *_PRODUCTS), largest * (largest > 1)

            self._layers[value] = Layer(value, region, max(region.nodes, key=weight))
        return self._layers[value]

    def _sums(self, layer: Layer, a: Array, b: Array) -> ErrorSums:
        return ErrorSums.of(a, b, self._axes.of_channels(layer.value, a.shape))

    def _measure(
        self,
        layer: Layer,
        a: Array,
        twin: ir.Value,
        b: Array,
        region: LayerNodes,
        inputs: dict[ir.Value, ir.Value],
        spool: Spool,
        inherits: bool,
    ) -> bool:
        """Add one result to the layer, and say whether A's values fit the form of B's."""
        forms = [form for link in behind_conversions(twin) if (form := self.forms.get(link))]
        sums = self._sums(layer, a, b)
        loss = None
        if sums.error >= NOTABLE:
            loss = misfit(a, forms, self._axes.of_channels(layer.value, a.shape), "its result")
        if inherits:  # of its error, only what storing the result loses is surely its own
            layer.inherits = True
            b = a
            for form in forms:
                b = form.stored(b)
            sums = self._sums(layer, a, b)
        layer.fits &= loss is None
        layer.sums.add(sums)
        if sums.error > layer.worst:
            layer.worst, layer.explanation = sums.error, loss
            layer.histogram = histogram(a, b) if sums.error >= _DRAWN else None
            if sums.error >= NOTABLE and (loss is None or loss.error < sums.error / 2):
                losses = self._losses_on_the_way_in(layer, region, inputs, spool, forms)
                explaining = (each for each in losses if each.error >= min(sums.error, 1) / 4)
                quantized = any(map(is_quantized, self._with_weights(region)))
                layer.explanation = next(explaining, None) or seen_in_result(
                    b, sums, forms, quantized
                )
        return loss is None

    def _with_weights(self, region: LayerNodes) -> Iterator[ir.Node]:
        """The region's nodes, and those that decode their weights."""
        for node in region.nodes:
            yield node
            constants = (value for value in operands(node) if value not in self.b.varying)
            yield from filter(None, (value.producer() for value in constants))

    def _losses_on_the_way_in(
        self,
        layer: Layer,
        region: LayerNodes,
        inputs: dict[ir.Value, ir.Value],
        spool: Spool,
        forms: list[Form],
    ) -> Iterator[Explanation]:
        """What the layer's inputs and constants lose when B converts them."""
        for source, partner in inputs.items():
            data = spool[partner] if source in self.forms else None
            if data is not None and is_float(data):
                real, own = widened(data), [self.forms[source]]
                for node in region.nodes:
                    if source not in behind_conversions(operands(node)[0]):
                        continue
                    if "DynamicQuantize" in node.op_type and np.isfinite(real).all():
                        own.append(dynamic_grid(real))
                    elif is_conversion(node):
                        own.append(self.forms.get(node.outputs[0]))
                axes = self._axes.of_channels(partner, real.shape)
                if loss := misfit(real, filter(None, own), axes, "its input"):
                    yield loss
        # A fused op may hold a constant, such as an epsilon, in an fp32 attribute.
        if len(self.nodes_of(layer)) <= len(self.b.own.intersection(region.nodes)):
            yield from (loss for _, loss in self.misfit_constants(layer, forms))

    def misfit_constants(
        self, layer: Layer, forms: list[Form] | None = None
    ) -> Iterator[tuple[ir.Value, Explanation]]:
        """The layer's constants that do not survive the narrow float in which B computes it."""
        if forms is None:
            links = (link for twin in layer.twins for link in behind_conversions(twin))
            forms = [form for link in links if (form := self.forms.get(link))]
        narrow = {form for form in forms if isinstance(form, NarrowFloat)}
        read = (v for node in layer.region.nodes for v in operands(node) if v not in self.a.varying)
        for value in read if narrow else ():
            data = constant_data(behind_conversions(value)[-1])
            if data is not None and is_float(data):
                if loss := misfit(widened(data), narrow, [], f"its constant {value.name}"):
                    yield value, loss


def _ports(
    ours: Iterable[ir.Value], theirs: Iterable[ir.Value], names: Mapping[str, str]
) -> dict[ir.Value, ir.Value]:
    """A's port for each of B's, from the name in B for each name in A."""
    by_name = {value.name: value for value in theirs}
    return {by_name[names[str(value.name)]]: value for value in ours if value.name in names}
