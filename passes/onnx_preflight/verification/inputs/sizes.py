"""The sizes worth trying for a model's dims. Nothing here runs the model."""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterable, Iterator, Mapping

from onnx_preflight.dims import DimRange
from onnx_preflight.verification.inputs.constraints import InputConstraints, Sizes
from onnx_preflight.verification.inputs.generator import InputGenerator

_MOST_INPUT = 2**23  # elements, unless the user asks for more
_MOST_TENSOR = 2**26
_LADDER = (5, 8, 16, 32, 64, 128, 256, 512, 1024, 224, 400, 576, 1536, 2048, 4096, 16000, 48000)


class SizeSpace:
    """The dims of a model, within the user's ranges.

    Attributes:
        free: The dims that can take more than one size.
        rows: The dims that most likely count the rows of a batch.
    """

    def __init__(
        self,
        generator: InputGenerator,
        constraints: InputConstraints,
        ranges: Mapping[str, DimRange],
    ) -> None:
        self._generator, self._constraints = generator, constraints
        self.ranges = {name: ranges.get(name, DimRange()) for name in generator.names}
        self.free = [name for name, bounds in self.ranges.items() if bounds.low != bounds.high]
        leading = (axes[0] for axes in generator.axes.values() if len(axes) > 1)
        self.rows = {axis for axis in leading if isinstance(axis, str)}

    def guesses(self) -> Iterator[Sizes]:
        """Sizes that the model may accept: small and distinct ones, then what picky models want."""
        small, batch = itertools.cycle((7, 5, 9, 6, 11, 4, 13)), itertools.cycle((2, 3))
        distinct = self.clamped({n: next(batch if n in self.rows else small) for n in self.ranges})
        yield distinct
        yield self._repaired(distinct)
        dynamic = (
            [d for d in axes if isinstance(d, str)] for axes in self._generator.axes.values()
        )
        batches = [self.rows, {names[0] for names in dynamic if names}, set()]
        for size in (*_LADDER, 1, 2, 3, 4):
            for rows, names in itertools.product((2, 1), batches):
                sizes = self.clamped({name: rows if name in names else size for name in distinct})
                yield sizes
                yield self._repaired(sizes)
                if size in (5, 32):  # one dim may be the sum of two, or one more than another
                    for name, total in itertools.product(self.free[:8], (2 * size, size + 1)):
                        yield self.clamped(sizes | {name: total})

    def groups(self, sizes: Sizes) -> list[list[str]]:
        """The free dims, with those of one size together: the model may need them equal."""
        groups: dict[int, list[str]] = {}
        for name in self.free:
            groups.setdefault(sizes[name], []).append(name)
        return list(groups.values())

    def moves(self, start: Sizes, group: list[str], size: int) -> Iterator[Sizes]:
        """Ways to give some dims a size: alone, or with other dims following."""
        moved, old = start | dict.fromkeys(group, size), start[group[0]]
        yield moved
        yield self._repaired(moved, group)
        for other in dict.fromkeys(start[name] for name in self.free[:8] if name not in group):
            if other >= old:
                followers = [n for n in self.free if start[n] == other and n not in group]
                yield moved | dict.fromkeys(followers, other + size - old)

    def edges(self, constraints: InputConstraints, sizes: Sizes) -> set[tuple[int, str]]:
        """The sizes of free dims at which a model's Slices and comparisons change sides."""
        long = [name for name in self.free if name not in self.rows] or self.free
        return {
            (size, each)
            for name, size in constraints.edges(sizes)
            for each in ([name] if name else long)
            if each in self.free
        }

    def clamped(self, sizes: Sizes) -> Sizes:
        def clamp(size: int, bounds: DimRange) -> int:
            return max(bounds.low, size if bounds.high is None else min(size, bounds.high))

        return {name: clamp(size, self.ranges[name]) for name, size in sizes.items()}

    def fits(self, sizes: Sizes) -> bool:
        """Whether the tensors are of a modest size, or no larger than they have to be."""
        least = self.clamped(dict.fromkeys(sizes, 8))
        if self._generator.elements(sizes) > max(_MOST_INPUT, self._generator.elements(least)):
            return False
        return self.largest(sizes) <= _MOST_TENSOR or self.largest(sizes) <= self.largest(least)

    def largest(self, sizes: Sizes) -> int:
        """The elements in the largest tensor that we know of."""
        return max(self._generator.elements(sizes), self._constraints.work(sizes)[1])

    def work(self, sizes: Sizes) -> int:
        """A number that grows as the time of a run does."""
        return max(self._constraints.work(sizes)[0] or math.prod(sizes.values()), 1)

    def _repaired(self, sizes: Sizes, fixed: Iterable[str] = ()) -> Sizes:
        fixed = {*fixed, *sizes.keys() - self.free}
        return self.clamped(self._constraints.nearest_valid(sizes, fixed))


def upward(size: int) -> list[int]:
    """A size, and the next ones above it that picky models tend to take."""
    return list(dict.fromkeys(-(-size // step) * step for step in (1, 2, 8, 32, 64, 160, 512)))
