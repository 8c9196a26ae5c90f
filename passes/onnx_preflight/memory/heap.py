"""Best-fit allocation of address ranges, on which every simulated allocator is built."""

from __future__ import annotations

import bisect


class FreeList:
    """Free ranges. Neighbours merge."""

    def __init__(self) -> None:
        self._by_size: list[tuple[int, int]] = []
        self._size_at: dict[int, int] = {}
        self._start_before: dict[int, int] = {}

    def take(self, size: int) -> tuple[int, int] | None:
        """Remove the smallest range that holds `size`, and return its start and whole size."""
        index = bisect.bisect_left(self._by_size, (size, 0))
        if index == len(self._by_size):
            return None
        start = self._by_size[index][1]
        return start, self._remove(start)

    def give(self, start: int, size: int) -> None:
        if not size:
            return
        if start + size in self._size_at:
            size += self._remove(start + size)
        if start in self._start_before:
            start = self._start_before[start]
            size += self._remove(start)
        bisect.insort(self._by_size, (size, start))
        self._size_at[start], self._start_before[start + size] = size, start

    def _remove(self, start: int) -> int:
        size = self._size_at.pop(start)
        del self._start_before[start + size]
        del self._by_size[bisect.bisect_left(self._by_size, (size, start))]
        return size


class Heap(FreeList):
    """One range that grows at its `top` and never shrinks."""

    top = 0

    def reuse(self, size: int, slack: int = 0) -> int | None:
        """The start of `size` bytes in a free range with `slack` to spare, if there is one."""
        found = self.take(size + slack)
        if found is None:
            return None
        self.give(found[0] + size, found[1] - size)
        return found[0]

    def grow(self, size: int) -> int:
        start = self._start_before.get(self.top, self.top)
        if start < self.top:
            self._remove(start)
        self.give(start + size, max(self.top - start - size, 0))
        self.top = max(self.top, start + size)
        return start
