"""Find a few nodes of A that restore the quality if they keep A's precision.

Each guess is tried in a copy of B that has those nodes of A in the place of its own. Between two of
them a value stays as A has it.
"""

from __future__ import annotations

import itertools
from collections.abc import Iterable, Sequence
from typing import NamedTuple

import onnx_ir as ir

from onnx_preflight.comparison.forms import Grid, behind_conversions
from onnx_preflight.comparison.layers import Layer, LayerMeter
from onnx_preflight.comparison.outputs import OutputMeter, OutputRuns, Progress
from onnx_preflight.comparison.pair import ModelPair
from onnx_preflight.comparison.sums import WHOLLY_WRONG
from onnx_preflight.copies import snapshot
from onnx_preflight.graph import all_nodes, is_op, subgraphs
from onnx_preflight.runtime import RunError
from onnx_preflight.verification import Sample, Tracer

_BROKEN = 0.5  # an error that no rounding makes
_HARMLESS_LOSS = 1e-3
_CLEARLY_LESS = 0.8
_MOST_SUSPECTS = 64
_MOST_DROPS = 24  # runs to make a set smaller that passes


class Mending(NamedTuple):
    nodes: list[ir.Node]
    confirmed: OutputRuns
    passes_wide_values: bool  # from one of the nodes to the next, which fp16 could not hold


class Mender:
    def __init__(
        self, pair: ModelPair, layers: LayerMeter, outputs: OutputMeter, progress: Progress
    ) -> None:
        self._pair, self._layers, self._outputs = pair, layers, outputs
        self._progress = progress
        self._ranked = layers.ranked()
        self._readers: dict[ir.Value, list[Layer]] = {}
        for layer in self._ranked:
            for source in layer.region.sources:
                self._readers.setdefault(source, []).append(layer)
        self._runs = 0

    def find(self, traced: Sequence[Sample], samples: Sequence[Sample]) -> Mending | None:
        """Take the broken layers, and ever more of the worst until B passes. Then spare some.

        The search runs on the traced samples, and its result is confirmed on all.
        """
        suspects: list[Layer] = []
        for layer in self._ranked:
            is_new = layer.sums.error > 0 and len(suspects) < _MOST_SUSPECTS
            if is_new and layer not in self._with_readers(suspects):
                suspects.append(layer)
        broken = sum(layer.sums.error >= _BROKEN for layer in suspects) or 1
        for count in sorted({min(broken * 2**n, len(suspects)) for n in range(7)} - {0}):
            chosen = suspects[:count]
            if tried := self._passing(chosen, traced):
                for layers in (self._fewer(chosen, traced, tried), chosen):
                    if confirmed := self._passing(layers, samples):
                        return Mending(self._nodes(layers), confirmed, self._leaves_fp16(layers))
        return None

    def of_wrong_scale(self, measured: OutputRuns) -> Mending | None:
        """The worst layer, if it is off by a factor and the outputs are clearly better without it.

        That takes a run, since a quantizer may move a factor from one layer to the next.
        """
        worst = self._ranked[:1]
        for layer in worst:
            is_scaled = layer.explanation is not None and layer.explanation.cause == "scale"
            if is_scaled and layer.sums.error >= WHOLLY_WRONG and measured.loss > _HARMLESS_LOSS:
                tried = self._passing(worst, measured.samples)
                if tried and tried.loss < _CLEARLY_LESS * measured.loss:
                    return Mending(self._nodes(worst), tried, passes_wide_values=False)
        return None

    def _fewer(
        self, chosen: list[Layer], samples: Sequence[Sample], full: OutputRuns
    ) -> list[Layer]:
        """Try to do without ever smaller groups of layers, the least faulty first.

        A group stays if B would still pass without it, but with clearly worse results.
        """
        most_loss = 2 * full.loss + (1 - self._outputs.gate.min_cosine) / 20
        last_run, size = self._runs + _MOST_DROPS, len(chosen) // 4 or 1
        while size:
            for end in range(len(chosen), 0, -size):
                rest = chosen[: max(end - size, 0)] + chosen[end:]
                tried = self._passing(rest, samples) if rest and self._runs < last_run else None
                if tried and tried.loss <= most_loss:
                    chosen = rest
            size //= 2
        return chosen

    def _leaves_fp16(self, layers: list[Layer]) -> bool:
        explanations = (layer.explanation for layer in layers if not layer.fits)
        return any(each and each.cause in ("overflow", "underflow") for each in explanations)

    def _with_readers(self, layers: Iterable[Layer]) -> set[Layer]:
        """A value that does not fit B's form must reach its readers in A's."""
        found: set[Layer] = set()
        pending = list(layers)
        while pending:
            layer = pending.pop()
            if layer not in found and not is_op(layer.node, "Shape", "Size"):
                found.add(layer)
                pending += [] if layer.fits else self._readers.get(layer.value, [])
        return found

    def _nodes(self, layers: list[Layer]) -> list[ir.Node]:
        """With the Constant nodes that a converter would spoil."""
        nodes = set()
        for layer in self._with_readers(layers):
            nodes.update(self._layers.nodes_of(layer))
            for constant, _ in self._layers.misfit_constants(layer):
                nodes.update(filter(None, (v.producer() for v in behind_conversions(constant))))
        return sorted(nodes, key=self._layers.a.positions.__getitem__)

    def _passing(self, layers: list[Layer], samples: Sequence[Sample]) -> OutputRuns | None:
        self._runs += 1

        def progress(step: str, done: int, total: int) -> None:
            self._progress(f"keep_fp32, try {self._runs}", done, total)

        try:
            model = Graft(self._pair, self._layers, self._with_readers(layers)).model
            part = Tracer(self._pair.b, model).cut()
            measured = self._outputs.measure(samples, progress, part.results)
        except RunError:
            # B's graph cannot take these nodes, so nothing is shown
            return None
        part.file.unlink()
        return measured if measured.passes else None


class Graft:
    """B with some layers of A in the place of its own, as `model`."""

    def __init__(self, pair: ModelPair, meter: LayerMeter, kept: set[Layer]) -> None:
        self.model = snapshot(meter.b.model)
        self._dtypes, self._forms = meter.dtypes, meter.forms
        self._in_copy = dict(zip(_values(meter.b.model), _values(self.model), strict=True))
        self._grafted: dict[tuple[ir.Value, ir.Graph], ir.Value] = {}
        self._numbers = itertools.count()
        # What B has for those values of A that are not computed anew.
        self._twins = {layer.value: layer.twins for layer in meter.ranked() if layer not in kept}
        self._twins |= {ours: [theirs] for theirs, ours in meter.inputs.items()}
        for layer in kept:
            for twin in layer.twins:
                self._replace(twin, layer.value)
        self.model.graph.sort()

    def _replace(self, twin: ir.Value, value: ir.Value) -> None:
        """The readers of B's value get A's. Its old node is left without any."""
        old = self._in_copy[twin]
        graph = old.graph
        assert isinstance(graph, ir.Graph)
        new = self._converted(self._computed(value, graph), value, twin, graph)
        new.name, old.name = old.name, new.name
        new.type = old.type
        old.replace_all_uses_with(new, replace_graph_outputs=True)
        self._in_copy[twin] = new

    def _computed(self, value: ir.Value, graph: ir.Graph) -> ir.Value:
        """A's value in a graph of the copy: from B's twin if that stays, else from A's nodes."""
        if (value, graph) in self._grafted:
            return self._grafted[value, graph]
        node = value.producer()
        if twins := self._twins.get(value):
            stored = self._in_copy[twins[0]]
            self._grafted[value, graph] = self._converted(stored, twins[0], value, graph)
        elif node is None and value.const_value is not None:
            self._grafted[value, graph] = self._weight(value.const_value)
        elif node is None or subgraphs(node):
            raise RunError(f"{value.name} cannot be computed in B")
        else:
            inputs = [v and self._computed(v, graph) for v in node.inputs]
            outputs = [ir.Value(name=v.name and self._new_name()) for v in node.outputs]
            attributes = list(node.attributes.values())
            graph.append(ir.Node(node.domain, node.op_type, inputs, attributes, outputs=outputs))
            self._grafted |= {(old, graph): new for old, new in zip(node.outputs, outputs)}
        return self._grafted[value, graph]

    def _converted(self, data: ir.Value, old: ir.Value, new: ir.Value, graph: ir.Graph) -> ir.Value:
        """Data in the form of the value `old`, in that of `new`."""
        if new not in self._dtypes:
            raise RunError(f"{new.name} holds no numbers")

        def apply(op: str, *others: ir.Value, **attributes: int) -> ir.Value:
            result = ir.Value(name=self._new_name())
            graph.append(ir.node(op, [data, *others], attributes, outputs=[result]))
            return result

        if isinstance(grid := self._forms.get(old), Grid):
            data = apply("DequantizeLinear", *self._step_and_zero(grid))
        if isinstance(grid := self._forms.get(new), Grid):
            return apply("QuantizeLinear", *self._step_and_zero(grid))
        # Without two Identities on each side, the CPU would skip a rounding to fp16.
        for op in ("Identity", "Identity", "Cast", "Identity", "Identity"):
            data = apply(op, to=int(self._dtypes[new])) if op == "Cast" else apply(op)
        return data

    def _step_and_zero(self, grid: Grid) -> list[ir.Value]:
        arrays = (grid.step.astype("float32"), grid.zero.astype(grid.dtype.numpy()))
        return [self._weight(ir.tensor(array.squeeze())) for array in arrays]

    def _weight(self, tensor: ir.TensorProtocol) -> ir.Value:
        weight = ir.Value(name=self._new_name(), const_value=tensor)
        self.model.graph.register_initializer(weight)
        return weight

    def _new_name(self) -> str:
        return f"kept from A {next(self._numbers)}"


def _values(model: ir.Model) -> list[ir.Value]:
    return [*model.graph.inputs, *(value for node in all_nodes(model) for value in node.outputs)]
