"""Offsets in one arena, as an ahead-of-time planner assigns them."""

from __future__ import annotations

import bisect
import heapq
from collections.abc import Sequence
from typing import NamedTuple

from onnx_preflight.memory.heap import Heap
from onnx_preflight.memory.sizing import round_up

ALIGNMENT = 64
_BY_SIZE = 1000  # placing by size is quadratic, so only the largest buffers get it


class Request(NamedTuple):
    first: int
    last: int
    size: int


def assign_offsets(requests: Sequence[Request]) -> tuple[list[int], int]:
    """An offset for each request such that none overlap while alive, and the arena's size."""
    padded = {
        index: request._replace(size=round_up(request.size, ALIGNMENT))
        for index, request in enumerate(requests)
        if request.size
    }

    def end(offsets: dict[int, int]) -> int:
        return max((offset + padded[i].size for i, offset in offsets.items()), default=0)

    ranked = sorted(padded, key=lambda index: -padded[index].size)
    large = _by_size({index: padded[index] for index in ranked[:_BY_SIZE]})
    base, small = end(large), _by_time({index: padded[index] for index in ranked[_BY_SIZE:]})
    best = min(large | {i: base + at for i, at in small.items()}, _by_time(padded), key=end)
    return [best.get(index, 0) for index in range(len(requests))], end(best)


def _by_size(requests: dict[int, Request]) -> dict[int, int]:
    """In the order given, each goes in the lowest gap between those alive with it."""
    offsets: dict[int, int] = {}
    placed: list[tuple[int, int, int, int]] = []
    for index, (first, last, size) in requests.items():
        offset = 0
        for start, stop, born, dies in placed:
            if born <= last and first <= dies:
                if offset + size <= start:
                    break
                offset = max(offset, stop)
        offsets[index] = offset
        bisect.insort(placed, (offset, offset + size, first, last))
    return offsets


def _by_time(requests: dict[int, Request]) -> dict[int, int]:
    """In order of birth, each goes in the smallest free gap."""
    heap, offsets = Heap(), dict[int, int]()
    alive: list[tuple[int, int, int]] = []
    for index, (first, last, size) in sorted(requests.items(), key=lambda item: item[1].first):
        while alive and alive[0][0] < first:
            heap.give(*heapq.heappop(alive)[1:])
        start = heap.reuse(size)
        offsets[index] = heap.grow(size) if start is None else start
        heapq.heappush(alive, (last, offsets[index], size))
    return offsets
