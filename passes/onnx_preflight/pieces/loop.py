"""A region as a Loop over its pieces. This is the one form that the proof knows.

With `window = front margin + block + back margin`, all in units:

    spare = max(units - window, 0)                     how many units each piece leaves out
    for k in range(ceil(units / block)):
        start = min(max(k * block - front margin, 0), spare)
        run the region on each input, less `start` units in front and `spare - start` behind
        keep the block that begins at `k * block`

Every piece has one size, since the last ones reach back over earlier data. So no kernel meets an
odd remainder, which it might round differently. The last block is filled up, and trimmed later.

Where `spare` is 0, one piece is the whole. That covers small and empty inputs, and inputs whose
lengths do not agree, as when one row is broadcast over a batch.
"""

from __future__ import annotations

import functools
from collections.abc import Callable
from dataclasses import dataclass

import onnx_ir as ir

from onnx_preflight.analysis import Analysis, Int, equal
from onnx_preflight.pieces.axis_rules import Follow
from onnx_preflight.pieces.node_list import NodeList, Size
from onnx_preflight.pieces.region import Band, Region

LEAST_OPSET = 11  # for Range, and for negative indices
# Metadata that helps to find the form again. What it says is checked, never believed.
BLOCK_KEY = "onnx_preflight.block"  # on the Loop: the units in a block
AXIS_KEY = "onnx_preflight.axis"  # on each node of the region: the axis of its results
LOWERED_KEY = "onnx_preflight.lowered"  # on a node that makes a length fit a piece
ADDED_KEY = "onnx_preflight.added"  # on a node that makes an operand which the whole left out
RESULT_KEY = "onnx_preflight.result"  # on the last node of each output: its place among the Loop's


@dataclass(frozen=True)
class Looped:
    """The nodes that replace a region, and the value that replaces each of its outputs."""

    nodes: list[ir.Node]
    loop: ir.Node
    outputs: list[ir.Value]


def as_loop(
    region: Region, block: int, facts: Analysis, opset: int, fresh: Callable[[str], str]
) -> Looped:
    """Build the nodes, in no graph yet. They read the region's operands where those are."""
    assert block >= region.least_block and opset >= LEAST_OPSET
    return _Builder(region, block, facts, opset, fresh).build()


class _Builder:
    def __init__(
        self, region: Region, block: int, facts: Analysis, opset: int, fresh: Callable[[str], str]
    ) -> None:
        self._region, self._block, self._facts, self._fresh = region, block, facts, fresh
        self._outer, self._body = NodeList(opset, fresh), NodeList(opset, fresh)
        self._lengths: dict[Band, Size] = {}
        self._must_agree: list[tuple[Size, Size]] = []
        self._measure()
        self._spare = self._spare_units()

    def build(self) -> Looped:
        outer, outputs = self._outer, self._region.outputs
        blocks = [self._count_blocks(band) for band in outputs]
        trips = outer.max(outer.if_equal(self._spare, 0, 1, functools.reduce(outer.max, blocks)), 1)
        body = self._make_body()
        trip_count = outer.constant(trips) if isinstance(trips, int) else trips
        keep_going = outer.op("Constant", value=ir.tensor(True))
        stacks = [ir.Value(name=self._fresh("pf_pieces")) for _ in outputs]
        loop = ir.node("Loop", [trip_count, keep_going], {"body": body}, outputs=stacks)
        loop.name = self._fresh("pf_loop")
        loop.metadata_props[BLOCK_KEY] = str(self._block)
        outer.nodes.append(loop)
        joined = []
        for place, (stack, band) in enumerate(zip(stacks, outputs)):
            joined.append(self._join(stack, band, trips))
            outer.nodes[-1].metadata_props[RESULT_KEY] = str(place)
        return Looped(outer.nodes, loop, joined)

    # Before the Loop

    def _measure(self) -> None:
        """Work out the whole length of every tensor from those of the inputs."""
        outer, region = self._outer, self._region
        for band in region.inputs:
            dim = self._dim(band)
            self._lengths[band] = dim if isinstance(dim, int) else outer.dim(band.value, band.axis)
        for node, bands in region.bands.items():
            if not bands:
                self._lengths[region.results[node.outputs[0]]] = self._spelled_length(node)
                continue
            follows = region.dependences[node].follows
            (index, first), *others = bands.items()
            length = self._result_length(first, follows[index])
            for at, other in others:
                is_as_long = equal(self._dim(first), self._dim(other))
                if not is_as_long or follows[at].up != follows[index].up:
                    self._must_agree.append((length, self._result_length(other, follows[at])))
            self._lengths |= {region.results[v]: length for v in node.outputs if v.name}

    def _result_length(self, operand: Band, follow: Follow) -> Size:
        outer = self._outer
        stretched = outer.add(outer.mul(self._lengths[operand], follow.up), follow.grow)
        return outer.div(stretched, follow.down)

    def _spelled_length(self, node: ir.Node) -> Size:
        """Of a result that is the same all along its axis."""
        if isinstance(dim := self._dim(self._region.results[node.outputs[0]]), int):
            return dim
        length_at = self._region.dependences[node].length_at
        assert length_at is not None
        operand = node.inputs[length_at[0]]
        assert operand is not None
        return self._outer.op("Gather", operand, length_at[1])

    def _dim(self, band: Band) -> Int:
        dims: tuple[Int, ...] = self._facts[band.value].dims or ()
        return dims[band.axis]

    def _spare_units(self) -> Size:
        outer, region = self._outer, self._region
        each = (outer.div(self._lengths[band], band.scale) for band in region.outputs)
        window = self._block + sum(region.margin)
        spare = outer.max(outer.sub(functools.reduce(outer.min, each), window), 0)
        for a, b in dict.fromkeys(self._must_agree):
            if a is not b:
                spare = outer.if_equal(a, b, spare, 0)
        return spare

    def _count_blocks(self, band: Band) -> Size:
        rows = self._block * band.scale
        return self._outer.div(self._outer.add(self._lengths[band], rows - 1), rows)

    # The body

    def _make_body(self) -> ir.Graph:
        body, region = self._body, self._region
        counter = ir.val(self._fresh("pf_piece"), ir.DataType.INT64, [])
        going = ir.val(self._fresh("pf_going"), ir.DataType.BOOL, [])
        still_going = body.op("Identity", going)
        still_going.type, still_going.shape = ir.TensorType(ir.DataType.BOOL), ir.Shape([])
        first = body.mul(counter, self._block)
        start = body.min(body.max(body.sub(first, region.margin.front), 0), self._spare)
        pieces = {band: self._cut(band, start) for band in region.inputs}
        for node in region.axes:
            pieces |= self._copy(node, pieces, start)
        skipped = body.sub(first, start)
        kept = [self._keep_block(pieces[band], band, skipped) for band in region.outputs]
        name = self._fresh("pf_one_piece")
        return ir.Graph([counter, going], [still_going, *kept], nodes=body.nodes, name=name)

    def _cut(self, band: Band, start: Size) -> ir.Value:
        body, outer = self._body, self._outer
        length = outer.sub(self._lengths[band], outer.mul(self._spare, band.scale))
        begin = body.mul(start, band.scale)
        return body.band(band.value, band.axis, begin, body.add(begin, length))

    def _copy(
        self, node: ir.Node, pieces: dict[Band, ir.Value], start: Size
    ) -> dict[Band, ir.Value]:
        region, inputs = self._region, list(node.inputs)
        for index, band in region.bands[node].items():
            inputs[index] = pieces[band]
        if (length_at := region.dependences[node].length_at) is not None:
            inputs[length_at[0]] = self._lowered(node, *length_at)
        if region.dependences[node].diagonal:
            inputs[1:] = [self._moved_diagonal(node, start)]
        outputs = [ir.Value(name=v.name and self._fresh(f"{v.name}_piece")) for v in node.outputs]
        attributes = list(node.attributes.values())
        copy = ir.Node(node.domain, node.op_type, inputs, attributes, outputs=outputs)
        copy.name, copy.doc_string = node.name, node.doc_string
        copy.metadata_props.update(node.metadata_props | {AXIS_KEY: str(region.axes[node])})
        self._body.nodes.append(copy)
        return {region.results[old]: new for old, new in zip(node.outputs, outputs) if old.name}

    def _lowered(self, node: ir.Node, index: int, position: int) -> ir.Value:
        """An operand that spells out a length, with that of a piece in its place."""
        outer, operand = self._outer, node.inputs[index]
        assert operand is not None
        fact = self._facts[operand]
        less: list[Size] = [0] * (fact.count or 0)
        less[position] = outer.mul(self._spare, self._region.results[node.outputs[0]].scale)
        amounts = outer.vector(less)
        if fact.dtype not in (ir.DataType.INT64, None):
            amounts = outer.op("Cast", amounts, to=int(fact.dtype))
        lowered = outer.op("Sub", operand, amounts)
        outer.nodes[-1].metadata_props[LOWERED_KEY] = str(position)
        return lowered

    def _moved_diagonal(self, node: ir.Node, start: Size) -> ir.Value:
        body, region = self._body, self._region
        per_unit = region.dependences[node].diagonal * region.results[node.outputs[0]].scale
        shift = body.mul(start, per_unit)
        if len(node.inputs) > 1 and node.inputs[1] is not None:
            return body.op("Add", node.inputs[1], shift)
        moved = body.op("Identity", shift)
        body.nodes[-1].metadata_props[ADDED_KEY] = "k"
        return moved

    def _keep_block(self, piece: ir.Value, band: Band, skipped: Size) -> ir.Value:
        body, rows = self._body, self._block * band.scale
        if isinstance(self._spare, int) and self._spare:
            length = self._outer.sub(self._lengths[band], self._spare * band.scale)
        else:
            length = body.dim(piece, band.axis)
        # Indices count from the end. Those that pass it start again from 0, and fill the block up.
        begin = body.min(body.sub(body.mul(skipped, band.scale), length), 0)
        count = body.if_equal(self._spare, 0, length, rows)
        indices = body.op("Add", body.op("Range", 0, count, 1), begin)
        kept = body.op("Gather", piece, indices, axis=band.axis)
        kept.type = ir.TensorType(self._facts[band.value].dtype or ir.DataType.UNDEFINED)
        return kept

    # After the Loop

    def _join(self, stack: ir.Value, band: Band, trips: Size) -> ir.Value:
        """Put the blocks, which the Loop has stacked on a new first axis, end to end."""
        outer, axis = self._outer, band.axis
        dims = self._facts[band.value].dims or ()
        length = self._lengths[band]
        if isinstance(self._spare, int) and self._spare:
            total = outer.mul(trips, self._block * band.scale)
        else:
            total = outer.mul(outer.dim(stack, axis + 1), trips)
        # A 0 in the target copies a dim. Keeping the rank makes that right for empty tensors too.
        leading = [1] * axis
        if any(dim != 1 for dim in dims[:axis]):
            perm = [*range(1, axis + 1), 0, *range(axis + 1, len(dims) + 1)]
            stack, leading = outer.op("Transpose", stack, perm=perm), [0] * axis
        target = outer.vector_with([*leading, 1, 0, *[0] * len(dims[axis + 1 :])], axis + 1, total)
        joined = outer.op("Squeeze", outer.op("Reshape", stack, target), axes=[axis])
        has_single_rows = self._block * band.scale == 1 and len(self._region.outputs) == 1
        if total == length or has_single_rows:
            return joined
        return outer.band(joined, axis, 0, outer.if_equal(self._spare, 0, total, length))
