"""Make valid values for a model's inputs, at given sizes."""

from __future__ import annotations

import itertools
import math
import zlib
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

import numpy as np
import onnx_ir as ir
from numpy.typing import NDArray

from onnx_preflight.dims import input_axes
from onnx_preflight.errors import InputError
from onnx_preflight.runtime import Feed
from onnx_preflight.verification.inputs.constraints import InputConstraints, Sizes, size_at
from onnx_preflight.verification.inputs.roles import Role, find_role
from onnx_preflight.verification.inputs.samples import Sample, callable_inputs, is_sequence

# `plain` is what a model expects. `positive` and `zeros` suit one that rejects it.
SAFE_STYLES = ("plain", "positive", "zeros")
STYLES = ("wide", "faint", "positive", "negative", "plain")

_WORDS = ("a", "The quick fox", "", "42", "naïve 語", "b", "A", "two words")
_MOST_PICKS = 48
_FEW = 4  # a float input of at most this many elements holds settings, not data


@dataclass(frozen=True)
class Recipe:
    """Everything that decides a generated feed, but for the seed.

    Attributes:
        picks: For inputs that choose a path: a value, `absent`, or a rank.
        draw: Which of many random draws.
        overrides: The overridable initializers to feed.
    """

    sizes: Sizes
    style: str = "plain"
    picks: dict[str, Any] = field(default_factory=dict)
    draw: int = 0
    overrides: tuple[str, ...] = ()

    def at(self, sizes: Sizes) -> Recipe:
        return replace(self, sizes=self.sizes | sizes)


class InputGenerator:
    """Feeds for one model.

    Attributes:
        axes: The dims of each required input. One of unknown rank has the single dim `input:*`.
        overridable: The inputs that have a default.
    """

    def __init__(self, constraints: InputConstraints, seed: int) -> None:
        self._constraints, self._seed = constraints, seed
        self._ports = {str(value.name): value for value in callable_inputs(constraints.model)}
        for name, port in self._ports.items():
            if port.dtype is None and not port.is_initializer():
                raise InputError(f"cannot make up a value for input {name}; give one with --inputs")
        self._roles = {name: find_role(port, constraints) for name, port in self._ports.items()}
        self.overridable = [n for n, port in self._ports.items() if port.const_value is not None]
        self.axes = {
            name: (f"{name}:*",) if (axes := input_axes(port)) is None else axes
            for name, port in self._ports.items()
            if not port.is_initializer()
        }
        self.names = list(
            dict.fromkeys(d for axes in self.axes.values() for d in axes if isinstance(d, str))
        )

    def sample(self, recipe: Recipe) -> Sample:
        return Sample(
            recipe.sizes,
            partial(self.feed, recipe),
            resized=lambda sizes: self.sample(recipe.at(sizes)),
        )

    def elements(self, sizes: Sizes) -> int:
        """How many elements the inputs hold together, at most."""
        return sum(
            math.prod(_shape(axes, sizes)) * (27 if self._ports[name].shape is None else 1)
            for name, axes in self.axes.items()
        )

    def picks(self) -> list[dict[str, Any]]:
        """Settings for the inputs that choose a path: each change alone, then combinations."""
        choices = {name: found for name in self.axes if (found := self._choices(name))}
        first = {name: options[0] for name, options in choices.items()}
        alone = [first | {n: option} for n, options in choices.items() for option in options[1:]]
        mixed = (dict(zip(choices, options)) for options in itertools.product(*choices.values()))
        every = [first, *alone[: 4 * _MOST_PICKS], *itertools.islice(mixed, _MOST_PICKS)]
        return list({repr(picks): picks for picks in every}.values())

    def steering(self) -> list[str]:
        """The overridable inputs that are few integers or flags, and so worth trying alone."""
        tensors = {name: self._ports[name].const_value for name in self.overridable}
        return [
            n for n, t in tensors.items() if t and t.size <= 8 and not t.dtype.is_floating_point()
        ]

    def feed(self, recipe: Recipe) -> Feed:
        feed: Feed = {}
        for name in (*self.axes, *recipe.overrides):
            rng = np.random.default_rng([self._seed, recipe.draw, zlib.crc32(name.encode())])
            if name in self.axes:
                feed[name] = self._value(name, recipe, rng)
            else:
                feed[name] = self._override(name, recipe, rng)
        return feed

    def _choices(self, name: str) -> list[Any]:
        port, role, axes = self._ports[name], self._roles[name], self.axes[name]
        if isinstance(port.type, ir.OptionalType):
            return [None, "absent"]
        if is_sequence(port):
            return []
        if port.shape is None:
            return [f"rank {rank}" for rank in (2, 1, 3, 4, 0)]
        if any(axis != 1 for axis in axes) or port.dtype in (None, ir.DataType.STRING):
            return []
        if port.dtype == ir.DataType.BOOL:
            return [True, False]
        assert port.dtype is not None
        marks = role.constants[:8] or ([1] if "mask" in role.kinds else [])
        near: list[float]
        if port.dtype.is_integer():
            near = [round(mark) + step for step in (0, -1, 1) for mark in marks]
            near = [n for n in near if port.dtype.min <= n <= port.dtype.max]
        else:
            near = [m + step * (abs(m) or 1) for step in (0.5, -0.5, 0) for m in marks]
        # An input with a use besides the comparison gets an ordinary value first.
        busy = role.tables or role.kinds - {"mask"}
        return list(dict.fromkeys([None, *near] if near and busy else near))

    def _value(self, name: str, recipe: Recipe, rng: np.random.Generator) -> Any:
        port, pick = self._ports[name], recipe.picks.get(name)
        shape = _shape(self.axes[name], recipe.sizes)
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
    ) -> NDArray[Any]:
        role, dtype = self._roles[name], _numpy_type(self._ports[name])
        if dtype.kind == "O":
            data: Any = rng.choice(np.array(_WORDS, object), shape)
        elif dtype.kind == "b":
            data = _mask(shape, recipe, rng)
        elif "int" in dtype.name:
            data = self._integers(name, shape, recipe, rng)
        elif "mask" in role.kinds and len(shape) > 1:
            data = _mask(shape, recipe, rng)
        elif role.tables or role.kinds & {"count", "target"}:
            data = self._integers(name, shape, recipe, rng)
        else:
            axes = self.axes.get(name, shape)
            setting = len(shape) < 2 and all(isinstance(d, int) and d <= _FEW for d in axes)
            data = _floats(shape, role, recipe.style, setting, rng)
        return np.asarray(data).astype(dtype, order="C")

    def _integers(
        self, name: str, shape: tuple[int, ...], recipe: Recipe, rng: np.random.Generator
    ) -> Any:
        role, style, dtype = self._roles[name], recipe.style, _numpy_type(self._ports[name])
        if style == "zeros":
            return np.zeros(shape)
        if role.tables:
            return _indices(shape, role, recipe.sizes, rng)
        if "target" in role.kinds and math.prod(shape) > 1 and role.kinds <= {"target"}:
            target = rng.choice([1] if recipe.draw == 0 else [0, 1, 2, 3], shape)
            target.flat[rng.integers(target.size)] = -1
            return target
        if (longest := self._longest(name, recipe.sizes)) is not None:
            return _lengths(shape, longest, recipe, rng)
        if len(role.constants) > _FEW:  # a one-hot encoding or a vocabulary
            return rng.choice(role.constants, shape)
        if "mask" in role.kinds or (not role.kinds and self._shadows_another(name)):
            return _mask(shape, recipe, rng)
        if style == "positive":
            return np.ones(shape)
        if dtype.itemsize <= 2 and not role.kinds and self._ports[name].dtype is not None:
            limits = ir.DataType.from_numpy(dtype)  # pixels, audio samples, quantized values
            return rng.integers(int(limits.min), int(limits.max), shape, endpoint=True)
        low, high = {"wide": (-9, 40), "negative": (-3, 0), "faint": (0, 2)}.get(style, (1, 5))
        if dtype.kind == "u" or "positive" in role.kinds:
            low = max(low, int("positive" in role.kinds))
        data = rng.integers(low, max(min(high, 8) if role.kinds else high, low + 1), shape)
        return _sprinkled(data, role.constants, rng)

    def _shadows_another(self, name: str) -> bool:
        """Whether it has a value for each position of another input, as masks and segments do."""
        axes = self.axes.get(name, ())
        return len(axes) >= 2 and any(
            other != name and (theirs[:1] == axes[:1] or str(axes[0]).startswith(f"{name}:"))
            and (self._roles[other].tables or "int" not in _numpy_type(self._ports[other]).name)
            for other, theirs in self.axes.items()
        )  # fmt: skip

    def _longest(self, name: str, sizes: Sizes) -> int | None:
        """The size of the axis that this input gives lengths along, if that is what it does."""
        role, axes = self._roles[name], self.axes.get(name, ())
        if any(axis != 1 for axis in axes[1:]):
            return None
        for dims, unscaled in role.positions:
            along = [dim for dim in dims if dim != 1 and str(dim) not in map(str, axes[:1])]
            if unscaled and len(along) == 1 and (size := size_at(along, sizes)) is not None:
                return size
            if names := [n for n in self._constraints.names_in(along) if n not in axes]:
                return sizes[names[-1]]
        if "length" not in role.kinds and (not axes or role.constants or "mask" in role.kinds):
            return None
        # The graph does not say: take the nearest earlier input that has one row for each length.
        order = list(self.axes)
        place = order.index(name) if name in order else 0
        for other in (*reversed(order[:place]), *order[place + 1 :]):
            theirs = self.axes[other]
            unnamed = axes and str(axes[0]).startswith(f"{name}:")
            if len(theirs) > 1 and (not axes or unnamed or theirs[0] == axes[0]):
                dynamic = [sizes[axis] for axis in theirs[1:] if isinstance(axis, str)]
                if dynamic or "length" in role.kinds:
                    return dynamic[0] if dynamic else max(_shape(theirs[1:], sizes))
        return None

    def _override(self, name: str, recipe: Recipe, rng: np.random.Generator) -> NDArray[Any]:
        tensor = self._ports[name].const_value
        assert tensor is not None
        default = np.asarray(tensor.numpy())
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


def _floats(
    shape: tuple[int, ...], role: Role, style: str, setting: bool, rng: np.random.Generator
) -> Any:
    if setting and (style in ("plain", "faint") or "positive" in role.kinds):
        return rng.uniform(0.7, 1.3, shape)
    if style in ("positive", "zeros") or ("positive" in role.kinds and style == "plain"):
        return rng.uniform(0.1, 1, shape)
    if style == "wide":  # far enough out to meet a Clip, and with exact zeros
        data = rng.normal(0, 1.5 if setting else 4, shape)
        return _sprinkled(data, [0.0, *role.constants], rng)
    low, high = {"faint": (-0.02, 0.02), "negative": (-1, -0.1)}.get(style, (-1, 1))
    return rng.uniform(low, high, shape)


def _sprinkled(data: Any, numbers: list[float], rng: np.random.Generator) -> Any:
    """The data with about every fifth element one of the numbers."""
    data = np.array(data)
    if numbers and data.size > 1:
        places = rng.integers(data.size, size=1 + data.size // 5)
        data.flat[places] = rng.choice(numbers, places.size)
    return data


def _indices(shape: tuple[int, ...], role: Role, sizes: Sizes, rng: np.random.Generator) -> Any:
    low, high = 0, 2**31 - 1
    for size, path in role.tables:
        rows = size_at([size], sizes)
        ends = sorted((path.source_of(0), path.source_of((2 if rows is None else rows) - 1)))
        low, high = max(low, math.ceil(ends[0])), min(high, math.floor(ends[1]))
    data = rng.integers(low, max(low, high), shape, endpoint=True)
    return _sprinkled(data, [c for c in role.constants if low <= c <= high], rng)


def _lengths(shape: tuple[int, ...], longest: int, recipe: Recipe, rng: np.random.Generator) -> Any:
    """A full first row and shorter ones after it. In some draws the first is short too."""
    if recipe.style == "positive" or longest < 2:
        return np.full(shape, longest)
    count, spare = math.prod(shape), max(longest // 2, 1)
    cuts = 1 + rng.choice(spare, count, replace=count > spare)
    cuts[:1] *= recipe.style not in ("plain", "faint")
    return (longest - cuts).reshape(shape)


def _mask(shape: tuple[int, ...], recipe: Recipe, rng: np.random.Generator) -> Any:
    """Ones, with the end of each row padded as `_lengths` says."""
    if len(shape) < 2:
        return np.ones(shape) if recipe.style == "positive" else rng.random(shape) < 0.6
    rows = (shape[0], *(1,) * (len(shape) - 1))
    return np.broadcast_to(np.arange(shape[-1]) < _lengths(rows, shape[-1], recipe, rng), shape)
