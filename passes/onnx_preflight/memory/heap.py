"""Best-fit allocation of address ranges, on which every simulated allocator is built."""

from __future__ import annotations

import bisect
from typing import NamedTuple


class HeapChunk(NamedTuple):
    start: int
    size: int

    @property
    def end(self) -> int:
        return self.start + self.size


def round_up(size: int, multiple: int) -> int:
    return (size + multiple - 1) // multiple * multiple


class FreeList:
    """Free chunks. Neighbours merge."""

    def __init__(self) -> None:
        self._sizes_and_starts: list[tuple[int, int]] = []  # sorted, for the best fit
        self._size_by_start: dict[int, int] = {}
        self._start_by_end: dict[int, int] = {}

    def take(self, size: int) -> HeapChunk | None:
        """Remove the smallest chunk that holds `size`, and return all of it."""
        index = bisect.bisect_left(self._sizes_and_starts, (size, 0))
        if index == len(self._sizes_and_starts):
            return None
        _, start = self._sizes_and_starts[index]
        return HeapChunk(start, self._remove(start))

    def give(self, chunk: HeapChunk) -> None:
        start, size = chunk
        if not size:
            return
        if start + size in self._size_by_start:
            size += self._remove(start + size)
        if start in self._start_by_end:
            start = self._start_by_end[start]
            size += self._remove(start)
        bisect.insort(self._sizes_and_starts, (size, start))
        self._size_by_start[start] = size
        self._start_by_end[start + size] = start

    def _remove(self, start: int) -> int:
        size = self._size_by_start.pop(start)
        del self._start_by_end[start + size]
        del self._sizes_and_starts[bisect.bisect_left(self._sizes_and_starts, (size, start))]
        return size


class Heap(FreeList):
    """One range that grows at its `top` and never shrinks."""

    top = 0

    def reuse(self, size: int, slack: int = 0) -> HeapChunk | None:
        """`size` bytes of a free chunk that has `slack` to spare, if there is one."""
        free = self.take(size + slack)
        if free is None:
            return None
        self.give(HeapChunk(free.start + size, free.size - size))
        return HeapChunk(free.start, size)

    def grow(self, size: int) -> HeapChunk:
        """`size` bytes at the top, starting in the free chunk that ends there, if there is one."""
        chunk = HeapChunk(self._start_by_end.get(self.top, self.top), size)
        if chunk.start < self.top:
            self._remove(chunk.start)
        if chunk.end < self.top:
            self.give(HeapChunk(chunk.end, self.top - chunk.end))
        self.top = max(self.top, chunk.end)
        return chunk
