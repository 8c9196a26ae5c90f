"""Make valid values for a model's inputs, at given sizes.

An input's `Role` decides what it gets, over the runs:

- An index (Gather, Scatter, OneHot): rows across the table, the first, the last and negative ones.
- A mask: full rows, rows padded on the right and on the left, causal ones, and an empty row.
- A length, which is compared with a range or has one integer for each row of another input: full,
  nearly full and short ones.
- A flag, or a scalar that is compared with a constant: each side, and their combinations.
- A few floats, a divisor or a scale: positive values near 1.
- Other data: ordinary, large, faint and negative values, silence, and the recipe's marks.
- A sequence, an optional, or no stated rank: several lengths; present and absent; ranks 0 to 4.
- An input with a default: that in most runs, and other values or sizes in some.

Data and indices fill a range that the user gives. Masks, lengths and marks are clipped to it.
"""

from __future__ import annotations

import enum
import itertools
import math
import zlib
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
import onnx_ir as ir

from onnx_preflight.analysis import Symbol
from onnx_preflight.errors import InputError
from onnx_preflight.runtime import Feed
from onnx_preflight.sizes import InputConstraints, Sizes, size_at
from onnx_preflight.value_ranges import ValueRange
from onnx_preflight.verification.inputs.fitting import is_sequence
from onnx_preflight.verification.inputs.roles import (
    Mark,
    Role,
    decides_sizes,
    find_role,
    held_values,
)

_WORDS = ("a", "The quick fox", "", "42", "naïve 語", "b", "A", "two words")
_MOST_PICKS = 48
_FEW = 4  # a float input of at most this many elements holds settings, not data
_MOST_COUNT = 4096  # for an input that says how often to loop, or how large a tensor is
_MOST_TRIPS = 2**17  # likewise, if it only says how often to loop
_LAST_POSITION = 2**17
_LARGEST_INTEGER = 2**31 - 1  # products of these wrap in int32, and not in int64
_LARGE = 200  # Exp overflows fp32 at 89
_LARGE_FOR_FP16 = 20  # Exp overflows at 11, and a square at 256


class Style(enum.Enum):
    """The kind of values in a feed."""

    PLAIN = "what a model expects: a full first row, and the others padded on the right"
    POSITIVE = "positive floats, integers of 1, and no padding"
    ZEROS = "positive floats, and integers of 0"
    LEFT_PADDED = "masks that pad on the left and are causal, and lengths just short of full"
    WIDE = "large floats with exact zeros, and positions and indices up to their limits"
    SILENT = "floats of 0"
    FAINT = "small floats, and short lengths"
    NEGATIVE = "negative floats, integers and indices"
    LARGE = "floats and integers that are large enough to be clipped, to overflow or to wrap"
    EMPTY_ROW = "masks and lengths that leave nothing of the last row"


@dataclass(frozen=True)
class Recipe:
    """Everything that decides a generated feed, but for the seed.

    Attributes:
        picks: For some inputs, the value of all elements, `absent`, or a rank.
        draw: Which of many random draws.
        overrides: The overridable initializers to feed.
        resized: For some of their axes, by input and number, a size other than the default's.
        marks: For some inputs, values to put among the others.
        density: The share of the elements that the marks take.
        columns: For some inputs, the values to draw each index of the last axis from.
        scale: A factor for float data.
        vectors: For some inputs that are declared as scalars, the length to feed instead.
    """

    sizes: Sizes
    style: Style = Style.PLAIN
    picks: dict[str, Any] = field(default_factory=dict)
    draw: int = 0
    overrides: tuple[str, ...] = ()
    resized: dict[tuple[str, int], int] = field(default_factory=dict)
    marks: dict[str, list[Mark]] = field(default_factory=dict)
    density: float = 0.2
    columns: dict[str, list[list[Mark]]] = field(default_factory=dict)
    scale: float = 1
    vectors: dict[str, int] = field(default_factory=dict)

    def at(self, sizes: Sizes) -> Recipe:
        return replace(self, sizes=self.sizes | sizes)


class InputGenerator:
    """Feeds for one model.

    Args:
        ranges: As `resolve_value_ranges` gives them. No value of such an input lies outside.

    Attributes:
        overridable: The inputs that have a default.
    """

    def __init__(
        self,
        constraints: InputConstraints,
        seed: int,
        ranges: Mapping[str, ValueRange] | None = None,
    ) -> None:
        self._ranges = ranges or {}
        self._constraints, self._seed = constraints, seed
        self._ports, self._axes = constraints.ports, constraints.axes
        for name, port in self._ports.items():
            if not port.dtype and not port.is_initializer():
                raise InputError(f"cannot make up a value for input {name}; give one with --inputs")
        self._roles = {name: find_role(port, constraints) for name, port in self._ports.items()}
        self.overridable = [n for n, port in self._ports.items() if port.const_value is not None]

    def picks(self) -> list[dict[str, Any]]:
        """Settings for the inputs that choose a path: each change alone, then combinations."""
        choices = {name: found for name in self._axes if (found := self._choices(name))}
        first = {name: options[0] for name, options in choices.items()}
        alone = [first | {n: option} for n, options in choices.items() for option in options[1:]]
        mixed = (dict(zip(choices, options)) for options in itertools.product(*choices.values()))
        every = [first, *alone[: 4 * _MOST_PICKS], *itertools.islice(mixed, _MOST_PICKS)]
        return list({repr(picks): picks for picks in every}.values())

    def symbols(self, picks: dict[str, Any]) -> Sizes:
        """The value that each picked integer gives its symbol in the analysis."""
        return {
            element.name: int(pick)
            for name, pick in picks.items()
            for element in self._constraints.fact(self._ports[name]).elements or ()
            if isinstance(element, Symbol) and isinstance(pick, int)
        }

    def steering(self) -> list[str]:
        """The overridable inputs that are few integers or flags, and so worth trying alone."""
        tensors = {name: self._ports[name].const_value for name in self.overridable}
        return [
            n for n, t in tensors.items() if t and t.size <= 8 and not t.dtype.is_floating_point()
        ]

    def around(self, name: str, marks: Sequence[Mark], sizes: Sizes) -> list[Mark]:
        """The values at and on both sides of some marks that are valid for an input."""
        role, dtype = self._roles[name], self._ports[name].dtype
        if is_sequence(self._ports[name]) or dtype in (None, ir.DataType.BOOL):
            return []
        if dtype == ir.DataType.STRING:
            return [mark for mark in marks if isinstance(mark, str)]
        numbers = [mark for mark in marks if not isinstance(mark, str)]
        assert dtype is not None
        if not dtype.is_integer() and not role.tables and "count" not in role.kinds:
            finite = list(filter(math.isfinite, numbers))
            sides = [m + step * (abs(m) or 1) for step in (0.5, -0.5) for m in finite]
            return self._inside(name, [*sides, *numbers])
        low, high = dtype.min, dtype.max
        sizes = self._constraints.with_twins(sizes)
        if sizes and (longest := self._longest(name, sizes)) is not None:
            low, high = 0, longest
        elif sizes and role.tables:
            low, high = _index_range(role, sizes)
        elif "count" in role.kinds:
            most = _MOST_TRIPS if role.only_counts_trips else _MOST_COUNT
            high = min(high, most) if sizes else high
            numbers += [2 * m for m in numbers]  # one more trip may vanish in a long sum
        near = [round(m) + step for step in (0, -1, 1) for m in numbers if math.isfinite(m)]
        return self._inside(name, [number for number in near if low <= number <= high])

    def _inside(self, name: str, numbers: Sequence[float]) -> list[Mark]:
        """Each number once, with the nearest end of the input's range for one outside it."""
        if ends := self._ranges.get(name):
            numbers = [min(max(n, ends.low), ends.high) for n in numbers if not math.isnan(n)]
        return list(dict.fromkeys(numbers))

    def is_float_data(self, name: str) -> bool:
        """Whether an input is many floats, and not a few settings such as a speed."""
        port, axes = self._ports[name], self._axes.get(name, ())
        return bool(port.dtype and port.dtype.is_floating_point()) and not _is_few(axes)

    def feed(self, recipe: Recipe) -> Feed:
        recipe = recipe.at(self._constraints.with_twins(recipe.sizes))
        feed: Feed = {}
        for name in (*self._axes, *recipe.overrides):
            rng = np.random.default_rng([self._seed, recipe.draw, zlib.crc32(name.encode())])
            make = self._value if name in self._axes else self._override
            with np.errstate(over="ignore"):  # a large value may become infinite in fp16
                feed[name] = make(name, recipe, rng)
            if name in self._ranges:
                feed[name] = _clipped(feed[name], self._ranges[name])
        return feed

    def _choices(self, name: str) -> list[Any]:
        port, role = self._ports[name], self._roles[name]
        if isinstance(port.type, ir.OptionalType):
            return [None, "absent"]
        if is_sequence(port):
            return []
        if port.shape is None:
            return [f"rank {rank}" for rank in (2, 1, 3, 4, 0)]
        if any(axis != 1 for axis in self._axes[name]):
            return []
        if port.dtype == ir.DataType.BOOL:
            return [bool(flag) for flag in self._inside(name, [1, 0])]
        near = self.around(name, role.constants[:8] or ([1] if "mask" in role.kinds else []), {})
        # An input with a use besides the comparison gets an ordinary value first.
        has_other_use = role.tables or role.kinds - {"mask"}
        return [None, *near] if near and has_other_use else near

    def _value(self, name: str, recipe: Recipe, rng: np.random.Generator) -> Any:
        port, pick = self._ports[name], recipe.picks.get(name)
        shape = _shape(self._axes[name], recipe.sizes)
        if name in recipe.vectors:
            shape = (recipe.vectors[name],)
        if pick == "absent":
            return None
        if isinstance(pick, str):
            rank = int(pick.removeprefix("rank "))
            shape = (*(min(shape[0], 3),) * (rank - 1), *shape)[:rank]  # only the last grows large
        elif pick is not None:
            return np.full(shape, pick, _numpy_type(port))
        if is_sequence(port):
            count = (3, 1, 2, 0, 4)[recipe.draw % 5]
            return [self._array(name, shape, recipe, rng) for _ in range(count)]
        return self._array(name, shape, recipe, rng)

    def _array(
        self, name: str, shape: tuple[int, ...], recipe: Recipe, rng: np.random.Generator
    ) -> Any:
        role, dtype = self._roles[name], _numpy_type(self._ports[name])
        if dtype.kind == "O":
            held = (x for _, node, _ in role.readers for x in held_values(node, self._constraints))
            known = [x for x in dict.fromkeys(held) if isinstance(x, str)]
            # An encoder may refuse a word that it does not know.
            words = known if known and recipe.style is Style.POSITIVE else _WORDS
            data: Any = rng.choice(np.array(words, object), shape)
        elif (filled := self._range_to_fill(name, shape, recipe.sizes)) is not None:
            is_whole = "int" in dtype.name or bool(role.tables)
            data = _filling(shape, filled, recipe.style, rng, is_whole=is_whole)
        elif dtype.kind == "b":
            data = _mask(shape, recipe.style, rng)
        elif "int" in dtype.name:
            data = self._integers(name, shape, recipe, rng)
        elif "mask" in role.kinds and len(shape) > 1:
            data = _mask(shape, recipe.style, rng)
        elif role.tables or role.kinds & {"count", "target"}:
            data = self._integers(name, shape, recipe, rng)
        else:
            is_setting = _is_few(self._axes.get(name, shape))
            if recipe.style is Style.LARGE and is_setting and decides_sizes(self._ports[name]):
                recipe = replace(recipe, style=Style.PLAIN, scale=1)
            data = _floats(shape, dtype, role, recipe, is_setting, rng)
        return _with_marks(np.asarray(data).astype(dtype, order="C"), name, recipe, rng)

    def _range_to_fill(self, name: str, shape: tuple[int, ...], sizes: Sizes) -> ValueRange | None:
        """The user's range, within the input's tables. None if its values need a structure."""
        ends, role, port = self._ranges.get(name), self._roles[name], self._ports[name]
        if ends is None or port.dtype == ir.DataType.BOOL or role.kinds & {"count", "target"}:
            return None
        is_integer = "int" in _numpy_type(port).name
        if "mask" in role.kinds and len(shape) > 1 and ends == (0, 1):
            return None
        if is_integer and self._longest(name, sizes) is not None:
            return None
        if not role.tables:
            return ends
        least, most = _index_range(role, sizes, from_end=ends.low < 0)
        low, high = max(math.ceil(ends.low), least), min(math.floor(ends.high), most)
        return ValueRange(low, high) if low <= high else None

    def _integers(
        self, name: str, shape: tuple[int, ...], recipe: Recipe, rng: np.random.Generator
    ) -> Any:
        role, style, dtype = self._roles[name], recipe.style, _numpy_type(self._ports[name])
        if style is Style.ZEROS:
            return np.zeros(shape)
        if style is Style.LARGE and role.is_data and not decides_sizes(self._ports[name]):
            largest = min(int(ir.DataType.from_numpy(dtype).max), _LARGEST_INTEGER)
            if recipe.scale == 1:  # of every magnitude, for a product that wraps
                return largest ** rng.random(shape)
            is_negative = recipe.scale < 0 and dtype.kind == "i" and not role.kinds
            return rng.uniform(0.5, 1, shape) * (-largest if is_negative else largest)
        if (longest := self._longest(name, recipe.sizes)) is not None:
            return _lengths(shape, longest, style, rng)
        if role.tables:
            return _indices(shape, role, recipe, rng)
        if math.prod(shape) > 1 and role.kinds == {"target"}:
            entries = [1] if recipe.draw == 0 else [0, 1, 2, 3]
            target = rng.choice([0] if style is Style.SILENT else entries, shape)  # 0 copies a dim
            target.flat[rng.integers(target.size)] = -1
            return target
        if len(role.constants) > _FEW:  # a one-hot encoding or a vocabulary
            return rng.choice(role.constants, shape)
        if "mask" in role.kinds:
            return _mask(shape, style, rng)
        if style is Style.POSITIVE:
            return np.ones(shape)
        if not role.kinds and dtype.itemsize <= 2:  # pixels, audio samples, quantized values
            limits = ir.DataType.from_numpy(dtype)
            return rng.integers(int(limits.min), int(limits.max), shape, endpoint=True)
        if not role.kinds and len(shape) > 1:  # may be positions, segments or a mask
            if style is Style.WIDE:
                return _LAST_POSITION ** rng.random(shape)
            if style in (Style.LEFT_PADDED, Style.EMPTY_ROW):
                return _mask(shape, style, rng)
        ranges = {Style.WIDE: (-9, 40), Style.NEGATIVE: (-3, 0), Style.FAINT: (0, 2)}
        low, high = ranges.get(style, (1, 5))
        if dtype.kind == "u" or "positive" in role.kinds:
            low = max(low, int("positive" in role.kinds))
        data = rng.integers(low, max(min(high, 8) if role.kinds else high, low + 1), shape)
        return _sprinkled(data, role.constants, rng)

    def _longest(self, name: str, sizes: Sizes) -> int | None:
        """The size of the axis that this input gives lengths along, if that is what it does."""
        role, axes = self._roles[name], self._axes.get(name, ())
        if any(axis != 1 for axis in axes[1:]) or (role.tables and not role.positions):
            return None
        rows = self._constraints.names_in(self._constraints.dims(self._ports[name]) or ())
        for dims, unscaled in role.positions:
            along = [dim for dim in dims if dim != 1 and str(dim) not in map(str, axes[:1])]
            if unscaled and len(along) == 1 and (size := size_at(along, sizes)) is not None:
                return min(size, _index_range(role, sizes)[1])
            if names := [n for n in self._constraints.names_in(along) if n not in rows]:
                return sizes.get(names[-1])
        if "length" not in role.kinds and (not axes or role.constants or "mask" in role.kinds):
            return None
        # The graph does not say: take the nearest earlier input that has one row for each length.
        order = list(self._axes)
        place = order.index(name) if name in order else 0
        for other in (*reversed(order[:place]), *order[place + 1 :]):
            theirs, twins = self._axes[other], self._constraints.twins
            if len(theirs) < 2:
                continue
            firsts = {twins.get(str(each[0]), each[0]) for each in (axes, theirs) if each}
            if len(firsts) == 1 or str(axes[0]).startswith(f"{name}:"):
                dynamic = [sizes[axis] for axis in theirs[1:] if isinstance(axis, str)]
                if dynamic or "length" in role.kinds:
                    return dynamic[0] if dynamic else max(_shape(theirs[1:], sizes))
        return None

    def _override(self, name: str, recipe: Recipe, rng: np.random.Generator) -> Any:
        tensor = self._ports[name].const_value
        assert tensor is not None
        shape = [recipe.resized.get((name, i), size) for i, size in enumerate(tensor.shape.numpy())]
        default = np.resize(tensor.numpy(), shape)
        if tensor.dtype.is_floating_point():  # near the default, and of its sign
            moved = default * rng.uniform(0.7, 1.3, default.shape) + 0.01 * (default == 0)
            return np.asarray(moved).astype(default.dtype)
        if tensor.dtype == ir.DataType.BOOL:
            return np.asarray(~default)
        return self._array(name, default.shape, recipe, rng)


def _numpy_type(port: ir.Value) -> np.dtype[Any]:
    dtype = port.dtype or (port.const_value and port.const_value.dtype)
    assert dtype
    return dtype.numpy()


def _shape(axes: tuple[int | str, ...], sizes: Sizes) -> tuple[int, ...]:
    return tuple(sizes[axis] if isinstance(axis, str) else axis for axis in axes)


def _is_few(axes: Sequence[int | str]) -> bool:
    return len(axes) < 2 and all(isinstance(size, int) and size <= _FEW for size in axes)


def _floats(
    shape: tuple[int, ...],
    dtype: np.dtype[Any],
    role: Role,
    recipe: Recipe,
    is_setting: bool,
    rng: np.random.Generator,
) -> Any:
    style, is_positive = recipe.style, "positive" in role.kinds
    if style is Style.LARGE:
        spread = _LARGE_FOR_FP16 if dtype == np.float16 else _LARGE * abs(recipe.scale)
        data = rng.normal(0, spread, shape) * np.sign(recipe.scale)
        return np.abs(data) if is_positive else data
    is_usual = style in (Style.PLAIN, Style.LEFT_PADDED, Style.EMPTY_ROW)
    if is_setting and (is_usual or is_positive or style in (Style.FAINT, Style.SILENT)):
        return rng.uniform(0.7, 1.3, shape) * (1 if is_positive else recipe.scale)
    if style is Style.SILENT:
        return np.zeros(shape)
    if style in (Style.POSITIVE, Style.ZEROS) or (is_positive and is_usual):
        return rng.uniform(0.1, 1, shape) * recipe.scale
    if style is Style.WIDE:
        return _sprinkled(rng.normal(0, 1.5 if is_setting else 4 * recipe.scale, shape), [0], rng)
    low, high = {Style.FAINT: (-0.02, 0.02), Style.NEGATIVE: (-1, -0.1)}.get(style, (-1, 1))
    return rng.uniform(low, high, shape) * recipe.scale


def _filling(
    shape: tuple[int, ...], ends: ValueRange, style: Style, rng: np.random.Generator, is_whole: bool
) -> Any:
    """Values across a range, or across the part of it that suits the style."""
    low, high = ends
    quiet = min(max(0, low), high)
    if style is Style.SILENT or (style is Style.ZEROS and is_whole):
        low = high = quiet
    elif style is Style.FAINT:
        faint = (high - low) // 100 + 1 if is_whole else (high - low) / 100
        low, high = max(low, quiet - faint), min(high, quiet + faint)
    elif style is Style.NEGATIVE and low < 0:
        high = quiet
    elif style in (Style.POSITIVE, Style.ZEROS) and high > 0:
        low = quiet
    if is_whole:
        wide_type = np.int64 if low < 0 else np.uint64
        data = rng.integers(int(low), int(high), shape, wide_type, endpoint=True)
    else:
        data = rng.uniform(low, high, shape)
    return _sprinkled(np.array(data), ends if style in (Style.WIDE, Style.LARGE) else [], rng)


def _clipped(value: Any, ends: ValueRange) -> Any:
    """A tensor, a sequence or None, with no number outside the range, and so no NaN."""
    if not isinstance(value, np.ndarray):
        return value and [_clipped(element, ends) for element in value]
    low, high = (np.array(end).astype(value.dtype) for end in ends)
    return np.where(value > high, high, np.where(value >= low, value, low))


def _with_marks(data: Any, name: str, recipe: Recipe, rng: np.random.Generator) -> Any:
    if name in recipe.columns:
        for column, values in zip(np.moveaxis(data, -1, 0), recipe.columns[name]):
            if values:
                column[...] = rng.choice(values, column.shape)
    if not recipe.marks.get(name):
        return data
    marked = _sprinkled(data.copy(), recipe.marks[name], rng, recipe.density)
    if data.ndim > 1 and data.shape[-1] > 1 and data.dtype.kind == "f":
        # Of a row of equal floats, a normalization would leave nothing but rounding.
        is_even = (marked == marked[..., :1]).all(axis=-1)
        marked[is_even, 0] = data[is_even, 0]
    return marked


def _sprinkled(
    data: Any, numbers: Sequence[Mark] | None, rng: np.random.Generator, density: float = 0.2
) -> Any:
    """Put the numbers in this share of the elements, or in up to half if there are many."""
    if numbers and data.dtype.kind in "iu":
        limits = np.iinfo(data.dtype)
        numbers = [x for x in numbers if not isinstance(x, str) and limits.min <= x <= limits.max]
    if numbers and (np.size(data) > 1 or density == 1):
        needed = min(len(numbers), data.size // 2)
        count = max(math.ceil(density * data.size), needed)
        places = rng.choice(data.size, count, replace=False)
        shuffled = [numbers[index] for index in rng.permutation(len(numbers))]
        kind = data.dtype if data.dtype.kind in "iu" else None  # a float rounds large integers
        data.flat[places] = np.resize(np.array(shuffled, kind), count)
    return data


def _index_range(role: Role, sizes: Sizes, *, from_end: bool = False) -> tuple[int, int]:
    """The least and the greatest value that is inside all of an input's tables."""
    low, high = -(2**31) if from_end else 0, 2**31 - 1
    for size, path in role.tables:
        rows = size_at([size], sizes)
        rows = 2 if rows is None else rows
        ends = sorted((path.source_of(-rows if from_end else 0), path.source_of(rows - 1)))
        low, high = max(low, math.ceil(ends[0])), min(high, math.floor(ends[1]))
    return low, max(low, high)


def _indices(shape: tuple[int, ...], role: Role, recipe: Recipe, rng: np.random.Generator) -> Any:
    low, high = _index_range(role, recipe.sizes, from_end=recipe.style is Style.NEGATIVE)
    if low < 0:
        high = min(high, -1)
    data = np.array(rng.integers(low, high, shape, endpoint=True))
    marks = [low, high] if recipe.style in (Style.WIDE, Style.NEGATIVE) else []
    return _sprinkled(data, [*marks, *(c for c in role.constants if low <= c <= high)], rng)


def _lengths(shape: tuple[int, ...], longest: int, style: Style, rng: np.random.Generator) -> Any:
    """Lengths that differ, and that leave at least half unless the style is faint."""
    if style is Style.EMPTY_ROW:
        lengths = np.full(shape, longest)
        lengths.reshape(-1)[-1:] = 0
        return lengths
    if style in (Style.POSITIVE, Style.SILENT) or longest < 2:
        return np.full(shape, longest)
    spare = {Style.FAINT: longest - 1, Style.LEFT_PADDED: min(longest // 2, 8)}
    count, most = math.prod(shape), spare.get(style, longest // 2)
    cuts = 1 + rng.choice(most, count, replace=count > most)
    if style is Style.PLAIN:
        cuts[:1] = 0
    return (longest - cuts).reshape(shape)


def _mask(shape: tuple[int, ...], style: Style, rng: np.random.Generator) -> Any:
    """Ones, with each row padded as `_lengths` says."""
    if len(shape) < 2:
        return rng.random(shape) < {Style.POSITIVE: 1, Style.EMPTY_ROW: 0}.get(style, 0.6)
    rows = (shape[0], *(1,) * (len(shape) - 1))
    mask = np.broadcast_to(np.arange(shape[-1]) < _lengths(rows, shape[-1], style, rng), shape)
    if style is not Style.LEFT_PADDED:
        return mask
    # With an axis for the queries, each sees the keys up to its own.
    return np.tril(mask[..., ::-1], shape[-1] - shape[-2]) if len(shape) > 2 else mask[..., ::-1]
