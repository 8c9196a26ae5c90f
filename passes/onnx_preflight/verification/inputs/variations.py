"""Plans that vary an input that runs, in its sizes or its values."""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace

from onnx_preflight.dims import InputAxis
from onnx_preflight.sizes import InputConstraints, Sizes, SizeSpace
from onnx_preflight.verification.inputs.aim import Edge
from onnx_preflight.verification.inputs.attempts import BUDGET, PROVEN_BUDGET, Attempts, RunPlan
from onnx_preflight.verification.inputs.generator import InputGenerator, Recipe, Style
from onnx_preflight.verification.inputs.marks import Marks
from onnx_preflight.verification.inputs.roles import Mark

_GROWTH = (37, 131, 261, 521, 2053, 16411, 80021)
_MOST_APART = 12  # axes that are tried alone at another size than their name says
_MOST_MIXTURES = 64
_SWEEPS = 3
_SWEEP_VALUES = 4096
_HEAVY_BYTES = 2**24  # after a proof, a cache that is larger runs with a single row
_VARIED_STYLES = (Style.LEFT_PADDED, Style.WIDE, Style.SILENT, Style.NEGATIVE, Style.FAINT)


class Variations:
    """Each plan starts from `base`, and makes its attempts as it is iterated."""

    def __init__(
        self,
        generator: InputGenerator,
        constraints: InputConstraints,
        space: SizeSpace,
        attempts: Attempts,
    ) -> None:
        self._generator, self._constraints = generator, constraints
        self._space, self._attempts = space, attempts

    def essentials(self, base: Recipe, *, proven: bool = False) -> RunPlan:
        """What always runs: sizes of 1, or for a decoder a step at a long cache and a prefill."""
        space, padded = self._space, _styled(base, Style.LEFT_PADDED, 1)
        if not space.cache:
            yield self._attempts.move(base, dict.fromkeys(space.free, 1))
            return
        step = dict.fromkeys(space.new, 1)
        longest = base.sizes | dict.fromkeys(space.cache, _GROWTH[2])
        if proven and self._attempts.input_bytes(longest) > _HEAVY_BYTES:
            step |= {name: 1 for name in space.free if name in space.rows}
        most = max(PROVEN_BUDGET, 8 * self._attempts.seconds(base.sizes))
        grown = self._grow(padded, space.cache, _GROWTH[:3], most, step)
        yield grown or self._attempts.move(base, step)
        yield self._attempts.move(padded, dict.fromkeys(space.cache, 0))

    def basics(self, base: Recipe) -> RunPlan:
        """Long, single and empty inputs, and different sizes for dims that only share a name."""
        space, twins = self._space, list(self._constraints.twins)
        del twins[2:-2]  # a decoder has dozens that are used alike, so keep the first and last two
        seconds = self._attempts.seconds(base.sizes)
        most = min(max(PROVEN_BUDGET / 16, 3 * seconds), PROVEN_BUDGET / 2)
        is_light = seconds < PROVEN_BUDGET / 50
        rows = {name: 3 for name in space.free if name in space.rows and is_light}
        yield self._roomy(_styled(base.at(rows), Style.LEFT_PADDED, 2), most)
        yield self._attempts.move(base, dict.fromkeys(space.free, 1))
        yield self._attempts.move(base, dict.fromkeys(space.new or space.long[-1:], 0))
        sizes = self._constraints.with_twins(base.sizes)
        apart = {twin: sizes[twin] + 1 + n for n, twin in enumerate(twins) if twin in sizes}
        apart = {twin: size for twin, size in apart.items() if space.allows({twin: size})}
        yield self._attempts.move(base.at(apart), {})
        yield self._attempts.run(_styled(base, Style.WIDE, 1))
        yield self._attempts.move(base, dict.fromkeys(space.free, 0))
        for size, name in itertools.product((1, 0), space.free[:8]):
            yield self._attempts.move(base, {name: size})
        for twin, size in apart.items():
            yield self._attempts.move(base, {twin: size})

    def undeclared(self, base: Recipe) -> RunPlan:
        """Inputs that go against their declarations, in ways that callers really use.

        1. One row, or an empty cache of one row, beside a larger batch of the same name.
        2. A vector where a scalar is declared.
        3. Any axis at 1 or one shorter than its name says, as that of a mask may be.
        """
        constraints, attempts = self._constraints, self._attempts
        usual = constraints.with_twins(base.sizes)

        def may_run(change: Sizes) -> bool:
            return self._space.allows(change) and constraints.may_run(usual | change)

        def tried(changes: Iterable[Sizes]) -> RunPlan:
            for change in sorted(changes, key=lambda change: not may_run(change)):
                is_new = any(usual[name] != size for name, size in change.items())
                if is_new and self._space.allows(change):
                    # The other axes of a name would follow the first.
                    kept = {t: usual[t] for t, name in constraints.twins.items() if name in change}
                    yield attempts.run(base.at(kept | change))

        namesakes = [a for a in constraints.dynamic_axes if a.dim in usual and self._is_shared(a)]
        caches = {a.input for a in namesakes if a.declared in self._space.cache}
        caches |= {a.input for a in constraints.dynamic_axes if a.dim in self._space.cache}
        others = [axis for axis in namesakes if axis.input not in caches]
        rows = [axis.dim for axis in others if axis.declared in self._space.rows]
        together: Sizes = {}
        for twin in (row for row in rows if row in constraints.twins):
            # The analysis only says which rows to combine. Case 3 tries each, whatever it says.
            together |= {twin: 1} if may_run(together | {twin: 1}) else {}
        empty = {a.dim: 1 for a in namesakes if a.input in caches and a.axis == 0}
        yield from tried([together])  # case 1
        if empty:
            yield self._empty_cache(base, empty)
        lengths = dict.fromkeys((1, *(size for size in base.sizes.values() if size > 1), 2))
        for length, name in itertools.product(list(lengths)[:3], constraints.loose_scalars[:4]):
            yield attempts.run(replace(base, vectors={name: length}))  # case 2
        dims = [*rows, *(axis.dim for axis in others), *constraints.expression_names]
        dims = [dim for dim in dict.fromkeys(dims) if usual.get(dim, 0) > 1][:_MOST_APART]
        yield from tried({dim: 1} for dim in dims)  # case 3
        yield from tried({dim: usual[dim] - 1} for dim in dims)

    def _is_shared(self, axis: InputAxis) -> bool:
        return axis.declared in self._constraints.twins.values()

    def _empty_cache(self, base: Recipe, rows: Sizes) -> bool:
        """Run a decoder's first step with these rows in its cache, and the usual ones elsewhere."""
        for first in self._attempts.moves(base, dict.fromkeys(self._space.cache, 0)):
            apart = {name: size for name, size in rows.items() if self._space.allows({name: size})}
            return self._attempts.run(first.at(self._constraints.with_twins(first.sizes) | apart))
        return False

    def overrides(self, base: Recipe) -> RunPlan:
        every, steering = self._generator.overridable, self._generator.steering()
        for names in filter(None, ([name for name in every if name not in steering], every)):
            yield self._attempts.run(replace(base, overrides=tuple(names)))
        for (draw, style), name in itertools.product(enumerate(Style), steering[:16]):
            yield self._attempts.run(replace(base, overrides=(name,), style=style, draw=draw))

    def resized_defaults(self, base: Recipe) -> RunPlan:
        """Override defaults at other sizes: that of their dim's name, or else a few small ones."""
        for spare in dict.fromkeys([*base.sizes.values(), 2, 3]):
            resized = {}
            for axis, bounds in self._space.default_axes.items():
                size = base.sizes.get(axis.declared or "", spare)
                if size in bounds and size != axis.default:
                    resized[axis.input, axis.axis] = size
            if names := tuple(dict.fromkeys(name for name, _ in resized)):
                yield self._attempts.run(replace(base, overrides=names, resized=resized))

    def edges(self, base: Recipe, edges: Iterable[Edge]) -> RunPlan:
        for edge in edges:
            names = [edge.name] if edge.name else self._space.long[:4]
            for name, size in itertools.product(names, (edge.size + 1, edge.size, edge.size - 1)):
                if name in base.sizes and size > 1:
                    start = self.lean(replace(base, draw=size), {name: size})
                    yield self._attempts.move(start, {name: size}, or_above=size > edge.size)

    def marks(self, marks: Marks, base: Recipe) -> RunPlan:
        """Values at and around the marks: among ordinary ones, mixed, and one at a time."""
        generator, names = self._generator, self._constraints.axes
        if not any(map(marks.every, names)) and not any(map(marks.changed, names)):
            return
        base = self._roomy(base, self._attempts.seconds(base.sizes) * 1.1) or base
        changed = {name: generator.around(name, marks.changed(name), base.sizes) for name in names}
        for is_kind in (_is_ordinary, _is_infinite, _is_nan):  # a NaN would hide the rest
            chosen = {name: list(filter(is_kind, found)) for name, found in changed.items()}
            if any(chosen.values()):
                yield self._attempts.run(replace(base, marks=chosen))
        # Float data of one repeated number has no variance, so that only rounding is left of it
        # after a normalization. It is fed only where a comparison asks for it.
        for name in filter(generator.is_float_data, names):
            changed[name] = generator.around(name, marks.compared(name), base.sizes)
        picks = (
            [{name: value} for value in found if not isinstance(value, str)]
            for name, found in changed.items()
        )
        filled = filter(None, itertools.chain(*itertools.zip_longest(*picks)))
        one_at_a_time = (replace(base, picks=base.picks | pick) for pick in filled)
        both = itertools.zip_longest(self._mixtures(marks, base), one_at_a_time)
        yield from map(self._attempts.run, filter(None, itertools.chain.from_iterable(both)))

    def _mixtures(self, marks: Marks, base: Recipe) -> Iterator[Recipe]:
        """Inputs made of marks, since a leaf of a tree needs several to meet in one row."""
        ordinary, with_nan = {}, {}
        for name in self._constraints.axes:
            found = self._generator.around(name, marks.every(name), base.sizes)
            ordinary[name] = with_nan[name] = list(filter(_is_ordinary, found))
            if found and any(map(_is_nan, marks.changed(name))):
                with_nan[name] = ordinary[name] + [math.nan] * (1 + len(found) // 5)
        ways = {name: marks.by_column(name)[:2] for name in self._constraints.axes}
        most = max(map(len, ordinary.values()))
        count = _MOST_MIXTURES if any(ways.values()) else min(2 + most // 3, _MOST_MIXTURES)
        for draw in range(count if most else 0):
            chosen = with_nan if draw % 3 == 2 else ordinary
            recipe = replace(base, marks=chosen, density=(1, 0.6)[draw % 2], draw=base.draw + draw)
            for name in (name for name in ways if ways[name] and draw % 4):
                way = ways[name][draw // 4 % len(ways[name])]
                columns = [self._generator.around(name, column, base.sizes) for column in way]
                nan: list[Mark] = list(filter(_is_nan, chosen[name]))[:1]
                recipe = replace(recipe, marks={name: nan}, density=0.2, columns={name: columns})
            yield recipe
        # A threshold behind a scaling is not traced to the input, but is of a mark's magnitude.
        floats = filter(self._generator.is_float_data, ordinary)
        if between := {name: _between(ordinary[name]) for name in floats if ordinary[name]}:
            for draw in range(_SWEEPS):
                yield replace(base, marks=between, density=1, draw=base.draw + draw)

    def extremes(self, base: Recipe, scales: Iterable[float]) -> RunPlan:
        """Very large values, a wholly masked row, and float data of these magnitudes."""
        yield self._attempts.run(replace(base, style=Style.LARGE))
        yield self._attempts.run(replace(base, style=Style.EMPTY_ROW))
        for factor in (30, -30):
            large = replace(base, style=Style.LARGE, scale=factor, draw=base.draw + 1)
            yield self._attempts.run(large)
        ports = self._constraints.ports.values()
        if any(port.dtype and port.dtype.is_floating_point() for port in ports):
            for scale, style in itertools.product(scales, (Style.WIDE, Style.POSITIVE)):
                yield self._attempts.run(replace(_styled(base, style, 3), scale=scale))

    def values(self, base: Recipe, rounds: int = 1) -> RunPlan:
        roomy = self._roomy(base, 2 * self._attempts.seconds(base.sizes)) or base
        for draw, start in enumerate([roomy, base] * rounds, base.draw + 4):
            for style in (*_VARIED_STYLES, Style.POSITIVE, Style.PLAIN):
                yield self._attempts.run(replace(start, style=style, draw=draw))

    def growth(self, base: Recipe) -> RunPlan:
        space = self._space
        for size, name in itertools.product(_GROWTH, space.long[:4]):
            start = self.lean(replace(base, draw=base.draw + size), {name: size})
            yield self._attempts.move(start, {name: size}, or_above=True)
        for size, name in itertools.product((2, 3, 4), space.free[:8]):
            yield self._attempts.move(replace(base, draw=base.draw + size), {name: size})

    def lean(self, base: Recipe, change: Sizes) -> Recipe:
        """The input with a single row, if the change makes it slow."""
        rows = {n: 1 for n in self._space.free if n in self._space.rows and n not in change}
        is_slow = self._attempts.seconds(base.sizes | change) > BUDGET / 20
        return base.at(rows) if is_slow else base

    def _roomy(self, base: Recipe, seconds: float) -> Recipe | None:
        return self._grow(base, self._space.long, _GROWTH[:-1], seconds, {})

    def _grow(
        self, base: Recipe, names: list[str], sizes: Sequence[int], seconds: float, fixed: Sizes
    ) -> Recipe | None:
        """Run with some dims near the largest of `sizes` that takes at most so long."""
        known = self._generator.symbols(base.picks)
        tries = 0
        for size in reversed(sizes):
            wanted = (
                base.sizes
                | {name: size + size * (n % 4) // 3 for n, name in enumerate(names)}
                | fixed
            )
            if not names or self._attempts.seconds(wanted) > seconds:
                continue
            for found in self._space.solutions(wanted, fixed, known):
                is_quick = self._attempts.seconds(found) <= 2 * seconds
                if is_quick and self._attempts.fits(found, base.sizes):
                    if self._attempts.run(base.at(found)):
                        return base.at(found)
                    tries += 1
            if tries > 8:
                break
        return None


def _between(marks: list[Mark]) -> list[Mark]:
    """Values in small steps from 0 to twice each mark."""
    steps = _SWEEP_VALUES // len(marks) + 1
    return [2 * float(mark) * step / steps for mark in marks for step in range(1, steps + 1)]


def _is_nan(mark: Mark) -> bool:
    return isinstance(mark, float) and math.isnan(mark)


def _is_infinite(mark: Mark) -> bool:
    return mark in (math.inf, -math.inf)


def _is_ordinary(mark: Mark) -> bool:
    return not _is_nan(mark) and not _is_infinite(mark)


def _styled(base: Recipe, style: Style, draw: int) -> Recipe:
    """Another draw, in another style unless the model has rejected ordinary values."""
    return replace(base, style=style if base.style is Style.PLAIN else base.style, draw=draw)
