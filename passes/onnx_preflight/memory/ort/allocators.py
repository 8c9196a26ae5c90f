"""The two allocators, reduced to what decides how many pages are resident."""

from __future__ import annotations

import itertools

from onnx_preflight.memory.heap import FreeList, Heap, HeapChunk, round_up

_MAPPED = -1  # the start of a chunk that lies outside the heap


class Arena:
    """The arena for activations: best fit in regions that double and are never returned.

    A page counts from the first time that it is written, so the unused end of a region is free.
    """

    _UNIT = 256
    _HANDLE = 8  # bytes of bookkeeping for each unit of a region
    _MOST_WASTE = 128 << 20
    _LARGEST_STEP = 1 << 30

    def __init__(self) -> None:
        self._free = FreeList()
        self._written: dict[int, int] = {}  # the most bytes ever written from each start
        self._next_region_size = 1 << 20
        self._lowest = 0
        self._reserved = 0

    def allocate(self, size: int) -> HeapChunk:
        if not size:
            return HeapChunk(0, 0)
        size = round_up(size, self._UNIT)
        chunk = self._free.take(size) or self._add_region(size)
        spare = chunk.size - size
        # A smaller remainder is not split off, so nothing else can use it.
        if spare >= min(size, self._MOST_WASTE):
            self._free.give(HeapChunk(chunk.start + size, spare))
            chunk = HeapChunk(chunk.start, size)
        self._written[chunk.start] = max(self._written.get(chunk.start, 0), size)
        return chunk

    def release(self, chunk: HeapChunk) -> None:
        self._free.give(chunk)

    @property
    def resident(self) -> int:
        written, counted_up_to = 0, self._lowest
        for start, size in sorted(self._written.items()):
            written += max(start + size - max(start, counted_up_to), 0)
            counted_up_to = max(counted_up_to, start + size)
        return written + self._reserved // self._UNIT * self._HANDLE

    def _add_region(self, least: int) -> HeapChunk:
        size = self._next_region_size
        while size < least:
            size *= 2
        if size > self._next_region_size:  # it has doubled for this request already
            self._next_region_size = size
        else:
            self._next_region_size = min(2 * size, self._LARGEST_STEP)
        # Linux maps each region below the last, so of two equal free chunks the newer is taken.
        self._lowest -= size + self._UNIT  # the gap keeps regions from merging
        region = HeapChunk(self._lowest, size)
        self._reserved += size
        return region


class Malloc:
    """glibc's allocator, which holds the weights.

    A block above a threshold is mapped, and goes back to the system when freed. Freeing one raises
    the threshold to its size, and what is freed below the threshold stays resident.
    """

    _HIGHEST_THRESHOLD = 32 << 20
    _ALIGNMENT = 64  # an aligned block does not fit the hole of another of its size

    def __init__(self) -> None:
        self._heap = Heap()
        self._threshold = 128 << 10
        self._mapped = 0
        self._merges = itertools.cycle([True, False])
        self.peak = 0

    @property
    def resident(self) -> int:
        return self._heap.top + self._mapped

    def allocate(self, size: int) -> HeapChunk:
        if not size:
            return HeapChunk(0, 0)
        if chunk := self._heap.reuse(size, slack=self._ALIGNMENT):
            return chunk
        if size >= self._threshold:
            return self.map(size)
        chunk = self._heap.grow(size)
        self.peak = max(self.peak, self.resident)
        return chunk

    def map(self, size: int) -> HeapChunk:
        self._mapped += size
        self.peak = max(self.peak, self.resident)
        return HeapChunk(_MAPPED, size)

    def unmap(self, chunk: HeapChunk) -> None:
        self._mapped -= chunk.size

    def release(self, chunk: HeapChunk) -> None:
        if chunk.start != _MAPPED:
            self._heap.give(chunk)
            return
        self.unmap(chunk)
        if chunk.size <= self._HIGHEST_THRESHOLD:
            self._threshold = max(self._threshold, chunk.size)

    def release_aligned(self, chunk: HeapChunk) -> None:
        """Free a block whose padding may hold a small object, which keeps holes from merging.

        That is chance: in DINOv2 hardly any merge, and in wav2vec2 all do. So every second does.
        """
        if chunk.start != _MAPPED and chunk.size and not next(self._merges):
            chunk = HeapChunk(chunk.start, chunk.size - 1)
        self.release(chunk)
