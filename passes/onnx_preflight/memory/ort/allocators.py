"""The two allocators, reduced to what decides how many pages are resident."""

from __future__ import annotations

from onnx_preflight.memory.heap import FreeList, Heap
from onnx_preflight.memory.sizing import round_up

Chunk = tuple[int, int]  # start and size
_MAPPED = -1


class Arena:
    """The arena for activations: best fit in regions that double and are never returned.

    A page counts from the first time that it is written, so the unused end of a region is free.
    """

    _UNIT = 256
    _HANDLE = 8  # bytes of bookkeeping for each unit of a region
    _MOST_WASTE = 128 << 20
    _LARGEST_STEP = 1 << 30

    def __init__(self) -> None:
        self._free, self._written = FreeList(), dict[int, int]()
        self._next_region, self._end, self._reserved = 1 << 20, 0, 0

    def allocate(self, size: int) -> Chunk:
        if not size:
            return 0, 0
        size = round_up(size, self._UNIT)
        start, room = self._free.take(size) or self._extend(size)
        if room >= 2 * size or room - size >= self._MOST_WASTE:
            self._free.give(start + size, room - size)
            room = size
        self._written[start] = max(self._written.get(start, 0), size)
        return start, room

    def release(self, chunk: Chunk) -> None:
        self._free.give(*chunk)

    @property
    def resident(self) -> int:
        total = covered = 0
        for start, size in sorted(self._written.items()):
            total += max(start + size - max(start, covered), 0)
            covered = max(covered, start + size)
        return total + self._reserved // self._UNIT * self._HANDLE

    def _extend(self, size: int) -> Chunk:
        region = self._next_region
        while region < size:
            region *= 2
        grown = region > self._next_region
        self._next_region = region if grown else min(2 * region, self._LARGEST_STEP)
        start = self._end + self._UNIT  # the gap keeps regions from merging
        self._end, self._reserved = start + region, self._reserved + region
        return start, region


class Malloc:
    """glibc's allocator, which holds the weights.

    A large block is mapped, and goes back to the system when freed. Freeing one raises the bar
    for "large" to its size, and what is freed below the bar stays resident.
    """

    _HIGHEST_BAR = 32 << 20
    _ALIGNMENT = 64  # an aligned block does not fit the hole of another of its size

    def __init__(self) -> None:
        self._heap, self._bar = Heap(), 128 << 10
        self._mapped = self.peak = 0

    @property
    def resident(self) -> int:
        return self._heap.top + self._mapped

    def allocate(self, size: int) -> Chunk:
        start = self._heap.reuse(size, self._ALIGNMENT) if size else 0
        if start is None and size >= self._bar:
            return self.map(size)
        chunk = self._heap.grow(size) if start is None else start, size
        self.peak = max(self.peak, self.resident)
        return chunk

    def map(self, size: int) -> Chunk:
        self._mapped += size
        self.peak = max(self.peak, self.resident)
        return _MAPPED, size

    def unmap(self, chunk: Chunk) -> None:
        self._mapped -= chunk[1]

    def release(self, chunk: Chunk) -> None:
        if chunk[0] != _MAPPED:
            self._heap.give(*chunk)
            return
        self.unmap(chunk)
        if chunk[1] <= self._HIGHEST_BAR:
            self._bar = max(self._bar, chunk[1])
