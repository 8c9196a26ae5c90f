"""Offsets in one arena, as an ahead-of-time planner assigns them."""

from __future__ import annotations

import bisect
import heapq
from collections.abc import Sequence
from typing import NamedTuple

from onnx_preflight.memory.heap import Heap, HeapChunk, round_up

ALIGNMENT = 64
_MOST_BY_SIZE = 1000  # placing by size is quadratic, so only the largest buffers get it


class Request(NamedTuple):
    """`size` bytes that are alive from position `first` to `last` inclusive."""

    first: int
    last: int
    size: int


class Layout(NamedTuple):
    offsets: list[int]
    arena_bytes: int


def assign_offsets(requests: Sequence[Request]) -> Layout:
    """An offset for each request such that none overlap while alive: the better of two ways."""
    padded = {
        index: request._replace(size=round_up(request.size, ALIGNMENT))
        for index, request in enumerate(requests)
        if request.size
    }
    best = min(_place_largest_first(padded), _place_by_time(padded), key=_end)
    offsets = [best[index].start if index in best else 0 for index in range(len(requests))]
    return Layout(offsets, _end(best))


def _end(chunks: dict[int, HeapChunk]) -> int:
    return max((chunk.end for chunk in chunks.values()), default=0)


def _place_largest_first(requests: dict[int, Request]) -> dict[int, HeapChunk]:
    ranked = sorted(requests, key=lambda index: -requests[index].size)
    large = _place_in_lowest_gaps({index: requests[index] for index in ranked[:_MOST_BY_SIZE]})
    small = _place_by_time({index: requests[index] for index in ranked[_MOST_BY_SIZE:]})
    base = _end(large)
    return large | {
        index: HeapChunk(base + chunk.start, chunk.size) for index, chunk in small.items()
    }


def _place_in_lowest_gaps(requests: dict[int, Request]) -> dict[int, HeapChunk]:
    """In the order given, each goes in the lowest gap between those alive with it."""
    chunks: dict[int, HeapChunk] = {}
    placed: list[tuple[HeapChunk, Request]] = []  # by address
    for index, request in requests.items():
        offset = 0
        for chunk, other in placed:
            if other.first <= request.last and request.first <= other.last:
                if offset + request.size <= chunk.start:
                    break
                offset = max(offset, chunk.end)
        chunks[index] = HeapChunk(offset, request.size)
        bisect.insort(placed, (chunks[index], request))
    return chunks


def _place_by_time(requests: dict[int, Request]) -> dict[int, HeapChunk]:
    """In order of birth, each goes in the smallest free gap."""
    heap = Heap()
    chunks: dict[int, HeapChunk] = {}
    alive: list[tuple[int, int]] = []  # last position and index, the next to die on top
    for index in sorted(requests, key=lambda index: requests[index].first):
        request = requests[index]
        while alive and alive[0][0] < request.first:
            _, dead = heapq.heappop(alive)
            heap.give(chunks[dead])
        chunks[index] = heap.reuse(request.size) or heap.grow(request.size)
        heapq.heappush(alive, (request.last, index))
    return chunks
