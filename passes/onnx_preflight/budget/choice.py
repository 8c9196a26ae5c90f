"""Choosing the regions, and their blocks, that keep a graph's live activations under a level."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from dataclasses import dataclass

import onnx_ir as ir

from onnx_preflight.budget.growth import Grower
from onnx_preflight.budget.liveness import Liveness
from onnx_preflight.pieces import Band, Region, ceil_div

_LEAST_PIECE_BYTES = 256 << 10  # below this, the Loop's own work would show in the run time
_LEAST_ROWS = 8  # of a matrix. Kernels for fewer are slower, and add in another order.
_VECTOR = 16  # elements. A kernel may compute what is left over after whole vectors differently.
_WORTHWHILE = 0.9  # of the memory without the region

# For a node and an axis, the fewest elements with which it gives the bits of the whole.
LeastLengths = Mapping[tuple[ir.Node, int], int]


@dataclass(frozen=True)
class Cut:
    """A region with its block.

    Attributes:
        units: Its length at the planned sizes.
        memory: The live bytes that are expected around it.
        effort: The bytes that it copies, or computes a second time.
    """

    region: Region
    block: int
    units: int
    memory: int
    effort: int

    @property
    def pieces(self) -> int:
        return ceil_div(self.units, self.block)


def choose_cuts(
    live: Liveness, level: int, least_lengths: LeastLengths, block_to_margin: int
) -> list[Cut]:
    """Go through the nodes that are over the level, from the one with the largest tensors down.

    A block is at least `block_to_margin` times as long as its overlap.
    """
    return _Chooser(live, level, least_lengths, block_to_margin).choose()


class _Chooser:
    def __init__(
        self, live: Liveness, level: int, least_lengths: LeastLengths, block_to_margin: int
    ) -> None:
        self._block_to_margin = block_to_margin
        self._live, self._level, self._least_lengths = live, level, least_lengths
        self._taken: set[ir.Node] = set()
        self._gone: set[ir.Value] = set()  # the tensors that no longer exist whole
        self._grower = Grower(live, self._taken)

    def choose(self) -> list[Cut]:
        live, cuts = self._live, []

        def own_bytes(node: ir.Node) -> int:
            buffers = {live.buffer(value) for value in [*live.reads(node), *node.outputs]}
            return sum(map(live.bytes, buffers)) + live.scratch_bytes(node)

        for seed in sorted(live.nodes, key=own_bytes, reverse=True):
            alive = [value for value in live.alive_at(seed) if value not in self._gone]
            memory = sum(map(live.bytes, alive)) + live.scratch_bytes(seed)
            can_help = own_bytes(seed) > (1 - _WORTHWHILE) * memory
            if seed in self._taken or memory <= self._level or not can_help:
                continue
            best = min(self._cuts_around(seed, alive), key=self._rank, default=None)
            if best is not None and best.memory <= max(self._level, _WORTHWHILE * memory):
                cuts.append(best)
                region = best.region
                self._taken.update(region.axes)
                self._gone.update(region.results.keys() - {band.value for band in region.outputs})
                live.join(list(region.axes))
        return cuts

    def _rank(self, cut: Cut) -> tuple[int, int]:
        return max(cut.memory, self._level), cut.effort

    def _cuts_around(self, seed: ir.Node, alive: list[ir.Value]) -> Iterator[Cut]:
        """For each axis, regions up to the first that reaches the level."""
        for axis, length in enumerate(self._live.shapes.get(seed.outputs[0], ())):
            for region in self._grower.regions(seed, axis) if length > 1 else ():
                if (cut := self._with_block(region, alive)) is None:
                    break
                yield cut
                if cut.memory <= self._level:
                    break

    def _with_block(self, region: Region, alive: list[ir.Value]) -> Cut | None:
        """The largest block that the level has room for. None if that is the whole."""
        live, margin = self._live, sum(region.margin)
        units = min(self._length(band) // band.scale for band in region.outputs)
        read = {live.buffer(v) for node in region.axes for v in live.reads(node)}
        # An input of the model is the caller's, and there whatever we do.
        outside = {v for v in [*alive, *read] if v.producer() and v not in region.results}
        outputs = sum(live.bytes(band.value) for band in region.outputs)
        held = sum(map(live.bytes, outside)) + outputs
        # The body gets a memory pattern of its own, beside what its first iteration took.
        whole = max(2 * _peak_inside(region, live), 1)
        room = max(self._level - held, outputs, _LEAST_PIECE_BYTES)
        block = max(units * room // whole - margin, self._least_block(region))
        block = self._rounded(region, block, units)
        if block + margin >= units:
            return None
        inside = whole * (block + margin) // units
        computed = sum(map(live.bytes, region.results)) * ceil_div(units, block) * (block + margin)
        again = computed // units - sum(map(live.bytes, region.results))
        copied = sum(self._copy_effort(band) for band in [*region.inputs, *region.outputs * 3])
        return Cut(region, block, units, held + max(outputs, inside), again + copied)

    def _length(self, band: Band) -> int:
        return self._live.shapes[band.value][band.axis]

    def _copy_effort(self, band: Band) -> int:
        """Along the last axis a copy goes element by element."""
        is_last = band.axis == len(self._live.shapes[band.value]) - 1
        return self._live.bytes(band.value) * (2 if is_last else 1)

    def _least_block(self, region: Region) -> int:
        least = max(region.least_block, self._block_to_margin * sum(region.margin))
        for node, axis in region.axes.items():
            band = region.results[node.outputs[0]]
            is_matrix_axis = axis >= len(self._live.shapes[band.value]) - 2
            rows = self._least_lengths.get((node, axis), _LEAST_ROWS if is_matrix_axis else 1)
            least = max(least, ceil_div(rows, band.scale))
        return least

    def _rounded(self, region: Region, block: int, units: int) -> int:
        """A block of about this size that leaves little of the last piece unused."""
        least, margin = self._least_block(region), sum(region.margin)
        pieces = max(ceil_div(units, block), 2)
        evenly = (units // count for count in range(pieces, 2 * pieces) if units % count == 0)
        if (block := next(evenly, 0)) >= least:
            return block
        block = max(ceil_div(units, pieces), least)
        return block if block < 4 * _VECTOR else block + -(block + margin) % _VECTOR


def _peak_inside(region: Region, live: Liveness) -> int:
    """The most bytes that the region would hold if its one piece were the whole."""
    kept = {band.value for band in region.outputs}
    last_reader = {value: node for node in region.axes for value in live.reads(node)}
    now = peak = sum(live.bytes(band.value) for band in region.inputs)
    cut_inputs = {band.value for band in region.inputs}
    for node in region.axes:
        now += sum(map(live.bytes, node.outputs))
        peak = max(peak, now + live.scratch_bytes(node))
        done = [v for v in live.reads(node) if last_reader[v] is node and v not in kept]
        now -= sum(live.bytes(v) for v in done if v in region.results or v in cut_inputs)
    return peak
