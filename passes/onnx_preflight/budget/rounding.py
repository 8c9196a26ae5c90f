"""Whether a region gives the same bits in pieces. A kernel may round by its data's size."""

from __future__ import annotations

from collections.abc import Hashable, Sequence
from dataclasses import dataclass

import numpy as np
import onnx_ir as ir
from numpy.typing import NDArray

from onnx_preflight import storage
from onnx_preflight.analysis import Analysis
from onnx_preflight.budget.choice import Cut
from onnx_preflight.budget.liveness import Shapes
from onnx_preflight.budget.looping import in_pieces
from onnx_preflight.graph import stored_tensor
from onnx_preflight.pieces import Region, region_of
from onnx_preflight.runtime import Feed, RunError, Runtime


@dataclass(frozen=True)
class SizedModel:
    """A model at one size of each dim: the shapes, and the contents of its shape arithmetic."""

    shapes: Shapes
    facts: Analysis


class RoundingCheck:
    """Runs regions whole and in pieces, on random data. Regions that are alike are run once."""

    def __init__(self, model: ir.Model, trials: Sequence[SizedModel], runtime: Runtime) -> None:
        self._model, self._trials, self._runtime = model, trials, runtime
        self._verdicts: dict[Hashable, bool] = {}

    def at_fault(self, cut: Cut) -> list[ir.Node]:
        """The nodes that round differently on the cut's pieces. None do if the region is exact."""
        region = cut.region
        if self._is_exact(region.axes, [band.value for band in region.outputs], cut.block):
            return []
        window = cut.block + sum(region.margin)
        found = [
            node
            for node, axis in region.axes.items()
            if not self._is_exact({node: axis}, node.outputs[:1], window, region)
        ]
        return found or list(region.axes)

    def _is_exact(
        self,
        axes: dict[ir.Node, int],
        outputs: Sequence[ir.Value],
        block: int,
        part_of: Region | None = None,
    ) -> bool:
        """With `part_of`, the block is in the units of that larger region."""
        for sizes in self._trials:
            if not all(value in sizes.shapes for node in axes for value in node.inputs if value):
                return False
            whole, feed = self._extracted(list(axes), outputs, sizes)
            twins = dict(zip(whole.graph, axes.values()))
            region = region_of(twins, list(whole.graph.outputs), Analysis(whole))
            if region is None:  # at these sizes an axis is 1, so one piece is the whole
                continue
            units = block
            if part_of is not None:
                length = block * part_of.results[outputs[0]].scale
                units = length // region.outputs[0].scale - sum(region.margin)
            units = max(units, region.least_block)
            key = _signature(region, units, sizes.shapes, axes)
            if key not in self._verdicts:
                self._verdicts[key] = self._agree(whole, in_pieces(whole, [(region, units)]), feed)
            if not self._verdicts[key]:
                return False
        return True

    def _agree(self, whole: ir.Model, looped: ir.Model, feed: Feed) -> bool:
        try:
            a, b = (self._run(model, feed) for model in (whole, looped))
        except RunError:
            return False
        return all(a[name].tobytes() == b[name].tobytes() for name in a)

    def _run(self, model: ir.Model, feed: Feed) -> Feed:
        path = self._runtime.scratch / "region.onnx"
        storage.save(model, path, single_file=True)
        self._runtime.load(path)
        return self._runtime.run(feed)

    def _extracted(
        self, nodes: list[ir.Node], outputs: Sequence[ir.Value], sizes: SizedModel
    ) -> tuple[ir.Model, Feed]:
        """The nodes as a model with static shapes, and data for its inputs."""
        graph = ir.Graph([], [], nodes=[], opset_imports=self._model.opset_imports, name="region")
        twins: dict[ir.Value, ir.Value] = {}
        feed, rng = {}, np.random.default_rng(0)
        for node in nodes:
            for value in filter(None, node.inputs):
                if value in twins:
                    continue
                fact, dims, name = sizes.facts[value], sizes.shapes[value], f"in{len(twins)}"
                dtype = fact.dtype or ir.DataType.FLOAT
                twins[value] = twin = ir.val(name, dtype, dims)
                if (tensor := stored_tensor(value, self._model)) is not None:
                    twin.const_value = tensor
                elif fact.constant is not None:
                    twin.const_value = ir.tensor(
                        np.array(fact.constant, dtype.numpy()).reshape(dims)
                    )
                if twin.const_value is not None:
                    graph.register_initializer(twin)
                else:
                    graph.inputs.append(twin)
                    feed[name] = _random(rng, dtype, dims)
            inputs = [None if value is None else twins[value] for value in node.inputs]
            results = [
                ir.Value(name=v.name and f"out{len(graph)}_{v.index()}") for v in node.outputs
            ]
            attributes = list(node.attributes.values())
            graph.append(ir.Node(node.domain, node.op_type, inputs, attributes, outputs=results))
            twins |= dict(zip(node.outputs, results))
        for value in outputs:
            twins[value].dtype = sizes.facts[value].dtype or ir.DataType.FLOAT
            graph.outputs.append(twins[value])
        return ir.Model(graph, ir_version=max(self._model.ir_version, 4)), feed


def _random(
    rng: np.random.Generator, dtype: ir.DataType, dims: tuple[int, ...]
) -> NDArray[np.generic]:
    """Floats are positive, so that a Log or a Sqrt gives numbers. Integers may be indices."""
    if dtype.is_floating_point():
        return (rng.random(dims, np.float32) + np.float32(0.01)).astype(dtype.numpy())
    return rng.integers(0, 2, dims).astype(dtype.numpy())


def _signature(
    region: Region, block: int, shapes: Shapes, originals: dict[ir.Node, int]
) -> Hashable:
    nodes = [
        (
            node.op_identifier(),
            axis,
            str(list(node.attributes.values())),
            *(
                value and (value.name, shapes[old])
                for value, old in zip(twin.inputs, node.inputs)
                if old
            ),
        )
        for (node, axis), twin in zip(originals.items(), region.axes)
    ]
    return block, *nodes
