"""Input dims: their names, and the pins, ranges and relations that users give them."""

from __future__ import annotations

import contextlib
import json
import operator
import re
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from fractions import Fraction
from typing import TYPE_CHECKING, Any, NamedTuple, TypeGuard

from onnx_preflight.errors import InputError

if TYPE_CHECKING:
    import onnx_ir as ir

INT32_MAX = 2**31 - 1
INT64_MAX = 2**63 - 1
METADATA_KEY = "onnx_preflight.dims"
PINS_KEY = "onnx_preflight.pins"  # in `model.meta`, which is not saved: the dims pinned so far
_SET_SIZES_KEY = "onnx_preflight.set_sizes"  # likewise: the dims of inputs that are now constant
_FORMAT_VERSION = 1
TORCH_RANGES_KEY = "pkg.torch.export.ExportedProgram.range_constraints"
_TORCH_RANGE = re.compile(r"[{,]([^{,:]+): VR\[(\d{1,19}), (?:(\d{1,12})|\d+|int_oo)\]")

_NUMBER = r"(\d[\d_]*(?:\.\d+)?)"
_DURATION = re.compile(rf"{_NUMBER}\s*(ms|s|min)\s*@\s*{_NUMBER}\s*(hz|khz)", re.IGNORECASE)
_UNITS: dict[str, Fraction | int] = {
    "ms": Fraction(1, 1000),
    "s": 1,
    "min": 60,
    "hz": 1,
    "khz": 1000,
}
_TERM = re.compile(
    r"\s*(?P<sign>[+-])\s*(?:(?P<factor>\d{1,18})\s*\*\s*)?"
    r"(?:(?P<name>[^\s\d.+*-][^\s+*:-]*(?::-?\d+)*)|(?P<number>\d{1,18}))"
)


@dataclass(frozen=True)
class DimSum:
    """A size that follows from other dims, such as `P + 2*T - 1`."""

    terms: tuple[tuple[str, int], ...]  # each dim with its factor
    constant: int = 0

    @classmethod
    def parse(cls, text: str) -> DimSum | None:
        """None unless the text is a sum with at least one name in it."""
        text = text.strip() if text.lstrip().startswith("-") else f"+{text.strip()}"
        matches = list(_TERM.finditer(text))
        if "".join(match[0] for match in matches) != text or ".." in text:
            return None
        terms, constant = [], 0
        for match in matches:
            factor = int(match["sign"] + (match["factor"] or "1"))
            if match["name"]:
                terms.append((match["name"], factor))
            else:
                constant += factor * int(match["number"])
        return cls(tuple(terms), constant) if terms else None

    @property
    def names(self) -> list[str]:
        return [name for name, _ in self.terms]

    def at(self, sizes: Mapping[str, Any]) -> Any:
        """Its value, from numbers or from the analysis's expressions."""
        return sum((factor * sizes[name] for name, factor in self.terms), self.constant)


@dataclass(frozen=True)
class DimRange:
    """The sizes that a dim takes, both ends included.

    Attributes:
        rate: In samples per second.
        equals: Its relation to other dims, none of which has a relation of its own once resolved.
        step: From one size to the next, starting at `low`.
    """

    low: int = 0
    high: int | None = None
    pinned: bool = False
    rate: float | None = None
    equals: DimSum | None = None
    step: int = 1

    def __contains__(self, size: int) -> bool:
        is_between = self.low <= size and (self.high is None or size <= self.high)
        return is_between and (size - self.low) % self.step == 0

    def __str__(self) -> str:
        """As `--dim` takes it."""
        step = f":{self.step}" if self.step > 1 else ""
        return f"{self.low}..{'' if self.high is None else self.high}{step}"

    def on_steps(self, sizes: range) -> range:
        """Those of some consecutive sizes that are a whole number of steps from `low`."""
        return sizes[(self.low - sizes.start) % self.step :: self.step]

    def at_most(self, size: int) -> int:
        """The largest of its sizes up to `size`, or else its smallest."""
        size = size if self.high is None else min(size, self.high)
        return max(size - (size - self.low) % self.step, self.low)

    def at_least(self, size: int) -> int:
        """The smallest of its sizes from `size` up, or else its largest."""
        return self.at_most(size + self.step - 1)

    @property
    def is_bounded(self) -> bool:
        """Whether it rules out any size."""
        return self.low > 0 or self.high is not None or self.step > 1

    def show(self, size: int) -> str:
        """A size as the user thinks of it: `4,800,000 = 300 s at 16 kHz`."""
        if not self.rate:
            return f"{size:,}"
        return f"{size:,} = {size / self.rate:.6g} s at {self.rate / 1000:g} kHz"


# ["N=1..300s@16kHz", "B=1", "S=P+T"], or {"H": (32, 640, 32), "T": "..512", "B": 1}.
DimSpecs = Iterable[str | tuple[str, Any]] | Mapping[str, Any] | None


def real_name(dim: int | ir.SymbolicDim) -> str | None:
    """The dim's name, unless it is a number or a placeholder that unrelated dims share."""
    name = None if isinstance(dim, int) else dim.value
    return None if name is None or name.strip() in ("", "?", "-1") else name


class InputAxis(NamedTuple):
    """A dynamic axis of one of the model's inputs.

    Attributes:
        declared: Its name in the model, if it has one.
        label: `input:axis`, which means this axis alone and is no name in the model.
        dim: The dim that it is. Of several dims with one declared name, the first goes by that
            name and each other by the label of its first axis.
        default: Its size where the caller leaves the input to its default.
    """

    input: str
    axis: int
    declared: str | None
    label: str
    dim: str
    default: int | None = None


def dynamic_axes(model: ir.Model) -> list[InputAxis]:
    """Each dynamic input axis as a dim of its own, since no runtime checks a name."""
    taken = _declared_names(model.graph.inputs)
    axes = []
    for value in model.graph.inputs:
        default = value.const_value if value.is_initializer() else None
        if value.shape is None or (default is not None and model.ir_version < 4):  # a constant
            continue
        if default is not None and len(default.shape) != len(value.shape):
            continue
        for index, dim in enumerate(value.shape):
            size = None if default is None else default.shape.numpy()[index]
            if not _is_size(dim) or size not in (None, dim):
                label = _label(value, index, taken)
                axes.append(InputAxis(str(value.name), index, real_name(dim), label, label, size))
    owners: dict[str | None, InputAxis] = {}
    for axis in sorted(axes, key=lambda axis: axis.default is not None):
        owners.setdefault(axis.declared, axis)
    return [a._replace(dim=a.declared or a.label) if owners[a.declared] is a else a for a in axes]


def axis_ranges(axes: Sequence[InputAxis], ranges: Mapping[str, DimRange]) -> dict[str, DimRange]:
    """The range of each axis, by its label. It is the first of these that is given.

    1. The range for the axis itself.
    2. That for its dim, under the dim's name or under the label of another axis of it.
    3. That for its declared name, unless the input's default lies outside it.
    """
    by_dim = {axis.dim: ranges[axis.label] for axis in axes if axis.label in ranges} | dict(ranges)
    found = {}
    for axis in axes:
        shared = ranges.get(axis.declared or "")
        if shared is not None and axis.default is not None and axis.default not in shared:
            shared = None
        if bounds := ranges.get(axis.label) or by_dim.get(axis.dim) or shared:
            found[axis.label] = bounds
    return found


def input_axes(value: ir.Value) -> tuple[int | str, ...] | None:
    """A graph input's dims as declared: sizes and names. One with no name goes by its label."""
    if value.shape is None:
        return None
    has_unnamed = not all(_is_size(dim) or real_name(dim) for dim in value.shape)
    inputs = value.graph.inputs if has_unnamed and value.graph is not None else [value]
    taken = _declared_names(inputs)
    return tuple(
        dim if _is_size(dim) else real_name(dim) or _label(value, axis, taken)
        for axis, dim in enumerate(value.shape)
    )


def _is_size(dim: int | ir.SymbolicDim) -> TypeGuard[int]:
    return isinstance(dim, int) and dim >= 0


def _declared_names(inputs: Iterable[ir.Value]) -> set[str | None]:
    return {real_name(dim) for value in inputs for dim in value.shape or ()}


def _label(value: ir.Value, axis: int, taken: Collection[str | None]) -> str:
    label = f"{value.name}:{axis}"
    while label in taken:
        label += "_"
    return label


def dim_names(model: ir.Model) -> list[str]:
    """The names of the model's dynamic input axes as declared, in order of first use."""
    return list(dict.fromkeys(axis.declared or axis.label for axis in dynamic_axes(model)))


def show_ranges(ranges: Mapping[str, DimRange]) -> str:
    """Ranges as `--dim` takes them."""
    return ", ".join(f"{name}={each}" for name, each in ranges.items())


def parse_dims(specs: DimSpecs) -> list[tuple[str, DimRange]]:
    """Read pins and ranges, with their names as the user wrote them."""
    if isinstance(specs, Mapping):
        return [(name, _to_range(name, spec)) for name, spec in specs.items()]
    parsed = []
    for spec in [specs] if isinstance(specs, str) else specs or ():
        if not isinstance(spec, str):
            parsed.append((spec[0], _to_range(*spec)))
            continue
        name, _, text = (part.strip() for part in spec.rpartition("="))
        if not name or not text:
            raise InputError(
                f"cannot read --dim {spec}: write NAME=SIZE, NAME=LOW..HIGH, NAME=LOW..HIGH:STEP "
                "or a relation, S=P+T"
            )
        parsed.append((name, _to_range(name, text)))
    return parsed


def resolve_dims(
    model: ir.Model, specs: DimSpecs, *, others: Collection[str] = ()
) -> dict[str, DimRange]:
    """The user's pins and ranges under the names that `find_dim` gives, or names in `others`."""
    resolved: dict[str, DimRange] = {}
    for written, wanted in parse_dims(specs):
        name = written if written in others else find_dim(model, written, others=others)
        if isinstance(name, int):
            if name not in wanted or wanted.equals is not None:
                raise InputError(f"dim {written} is fixed at {name} in the model; drop its --dim")
            continue
        if wanted.equals is not None:
            wanted = replace(wanted, equals=_resolve_sum(model, wanted.equals))
        resolved[name] = _both(name, resolved[name], wanted) if name in resolved else wanted
    _check_relations(resolved)
    return resolved


def _resolve_sum(model: ir.Model, written: DimSum) -> DimSum:
    terms, constant = [], written.constant
    for name, factor in written.terms:
        dim = find_dim(model, name)
        if isinstance(dim, int):
            constant += factor * dim
        else:
            terms.append((dim, factor))
    return DimSum(tuple(terms), constant)


def _check_relations(ranges: Mapping[str, DimRange]) -> None:
    for name, bounds in ranges.items():
        if bounds.equals is None:
            continue
        least = most = float(bounds.equals.constant)
        for other, factor in bounds.equals.terms:
            part = ranges.get(other, DimRange())
            if part.equals is not None:
                raise InputError(
                    f"the relation for dim {name} uses {other}, which has a relation itself; "
                    "write it with dims that have none"
                )
            ends = (factor * part.low, factor * (INT64_MAX if part.high is None else part.high))
            least, most = least + min(ends), most + max(ends)
        if most < bounds.low or (bounds.high is not None and least > bounds.high):
            raise InputError(
                f"the relation for dim {name} holds at none of the given sizes; change one --dim"
            )


def find_dim(model: ir.Model, name: str, *, others: Collection[str] = ()) -> int | str:
    """What `name` or `input:axis` means: a name, or a size if that is fixed.

    A declared name stands for all axes that have it, so one of several goes by its label.
    """
    dynamic, names = dynamic_axes(model), dim_names(model)
    if name in names:
        return name
    input_name, _, index = name.rpartition(":")
    position = None
    for value in model.graph.inputs:
        if value.name == input_name and re.fullmatch(r"-?\d{1,9}", index):
            axes = input_axes(value) or ()
            if -len(axes) <= int(index) < len(axes):
                position = int(index) % len(axes)
                if isinstance(size := axes[position], int):
                    return size
    for axis in dynamic:
        if name == axis.label or (axis.input, axis.axis) == (input_name, position):
            is_shared = sum(other.declared == axis.declared for other in dynamic) > 1
            return axis.label if is_shared else axis.dim
    set_sizes: dict[str, int] = model.meta.get(_SET_SIZES_KEY, {})
    if name in set_sizes:
        return set_sizes[name]
    known = ", ".join([*names, *others])
    hint = f"its dims are {known}" if known else "all its input dims are fixed"
    if any(value.name == input_name and input_axes(value) is None for value in model.graph.inputs):
        hint = f"the input {input_name} declares no shape, so give it one in the model first"
    raise InputError(f"the model has no dim {name}; {hint}")


def record_set_sizes(model: ir.Model, port: ir.Value, sizes: Sequence[int]) -> None:
    """Note the sizes of an input that is about to become constant, so its dims keep a meaning."""
    found = {}
    for index, (axis, size) in enumerate(zip(input_axes(port) or (), sizes)):
        found[f"{port.name}:{index}"] = size
        if isinstance(axis, str):
            found[axis] = size
    model.meta[_SET_SIZES_KEY] = model.meta.get(_SET_SIZES_KEY, {}) | found


def effective_dims(
    model: ir.Model, specs: DimSpecs, *, others: Collection[str] = ()
) -> dict[str, DimRange]:
    """The ranges stored in the model, overridden by the user's."""
    known = {*dim_names(model), *(axis.label for axis in dynamic_axes(model)), *others}
    given = resolve_dims(model, specs, others=others)
    stored = {name: r for name, r in stored_besides(model, given).items() if name in known}
    return stored | given


def stored_besides(model: ir.Model, given: Collection[str]) -> dict[str, DimRange]:
    """The stored ranges, but for those of single axes whose declared name is given anew."""
    overruled = {axis.label for axis in dynamic_axes(model) if axis.declared in given}
    return {name: bounds for name, bounds in stored_dims(model).items() if name not in overruled}


def stored_dims(model: ir.Model) -> dict[str, DimRange]:
    """The ranges that `store_dims` left in the model, and else those from PyTorch's exporter."""
    return _exported_dims(model) | _own_dims(model)


def unread_ranges(model: ir.Model) -> str | None:
    """The ranges from PyTorch's exporter, if they limit anything but none can be given its dim."""
    limits_something = any(found != DimRange() for found in _torch_ranges(model).values())
    if limits_something and dim_names(model) and not _matched_ranges(model):
        return model.graph.metadata_props[TORCH_RANGES_KEY][:200]
    return None


def _exported_dims(model: ir.Model) -> dict[str, DimRange]:
    return {name: found for name, found in _matched_ranges(model).items() if found != DimRange()}


def _torch_ranges(model: ir.Model) -> dict[str, DimRange]:
    entries = _TORCH_RANGE.findall(model.graph.metadata_props.get(TORCH_RANGES_KEY, "")[:100_000])
    return {
        # PyTorch itself does not enforce a lower bound of 2 or less.
        symbol.strip(): DimRange(int(low) if int(low) > 2 else 0, int(high) if high else None)
        for symbol, low, high in entries
        if not re.fullmatch(r"u\d+", symbol.strip())  # a length that depends on data
    }


def _matched_ranges(model: ir.Model) -> dict[str, DimRange]:
    """The exporter lists ranges in input order, under its symbols from before it renames dims.

    The root of a derived dim, `s1` of `4*s1`, comes last if it is no dim itself.
    """
    ranges = _torch_ranges(model)
    names = dim_names(model) if ranges else []
    symbols = list(ranges)
    roots = {root for x in symbols if not x.isidentifier() for root in re.findall(r"\w+", x)}
    while len(symbols) > len(names) and symbols[-1] in roots:
        symbols.pop()
    if len(names) == len(symbols) and all(
        name == symbol or not re.fullmatch(r"s\d+", name) for name, symbol in zip(names, symbols)
    ):
        return {name: ranges[symbol] for name, symbol in zip(names, symbols)}
    return {name: ranges[name] for name in names if name in ranges}


def _own_dims(model: ir.Model) -> dict[str, DimRange]:
    text = model.metadata_props.get(METADATA_KEY)
    if text is None:
        return {}
    try:
        record = json.loads(text)
        if record["version"] == _FORMAT_VERSION:
            return {name: _from_record(name, entry) for name, entry in record["dims"].items()}
    except (ValueError, TypeError, KeyError, AttributeError, RecursionError):
        raise InputError(
            f"the model's metadata entry {METADATA_KEY} is damaged; remove it and give --dim"
        ) from None
    raise InputError(
        f"the model's dim ranges are in format {record['version']}, and this release reads "
        f"format {_FORMAT_VERSION}; upgrade onnx-preflight"
    )


def store_dims(model: ir.Model, ranges: Mapping[str, DimRange]) -> None:
    """Add ranges to those in the model's metadata. A pinned dim loses its stored range.

    Relations are not stored.
    """
    if not ranges:
        return
    limits = {name: r for name, r in ranges.items() if not r.equals or r.is_bounded}
    merged = sorted((stored_besides(model, limits) | limits).items())
    entries = {name: _to_record(bounds) for name, bounds in merged if not bounds.pinned}
    if entries:
        model.metadata_props[METADATA_KEY] = json.dumps(
            {"version": _FORMAT_VERSION, "dims": entries}
        )
    else:
        model.metadata_props.pop(METADATA_KEY, None)


def _to_record(bounds: DimRange) -> dict[str, Any]:
    step = {"step": bounds.step} if bounds.step > 1 else {}
    return {"low": bounds.low, "high": bounds.high, "rate": bounds.rate, **step}


def _from_record(name: str, entry: Mapping[str, Any]) -> DimRange:
    bounds = _to_range(name, (entry["low"], entry["high"], entry.get("step", 1)))
    rate = entry.get("rate")
    return replace(bounds, rate=None if rate is None else float(rate))


def _to_range(name: str, spec: Any) -> DimRange:
    if isinstance(spec, DimRange):
        return spec
    if isinstance(spec, str) and (relation := DimSum.parse(spec)):
        return DimRange(equals=relation)
    if isinstance(spec, str) and ".." in spec:
        ends, *steps = spec.split(":", 1)
        spec = [*(side.strip() or None for side in ends.partition("..")[::2]), *steps]
    if not isinstance(spec, tuple | list) or len(spec) not in (2, 3):
        size, rate = _size(name, spec)
        return DimRange(size, size, pinned=True, rate=rate)
    low, low_rate = (0, None) if spec[0] is None else _size(name, spec[0])
    high, high_rate = (None, None) if spec[1] is None else _size(name, spec[1])
    if high is not None and low > high:
        raise InputError(f"the range of dim {name} is empty: {low:,} is above {high:,}")
    step = _step(name, spec[2]) if len(spec) == 3 else 1
    bounds = DimRange(low, high, rate=high_rate or low_rate, step=step)
    return bounds if high is None else replace(bounds, high=bounds.at_most(high))


def _step(name: str, spec: Any) -> int:
    with contextlib.suppress(InputError):
        if step := _size(name, spec)[0]:
            return step
    raise InputError(
        f"cannot read {spec!r} as the step of dim {name}: write a size of 1 or more, "
        f"as in {name}=32..640:32"
    )


def _size(name: str, spec: Any) -> tuple[int, float | None]:
    rate = None
    try:
        if isinstance(spec, str) and (match := _DURATION.fullmatch(spec.strip())):
            seconds, per_second = (
                Fraction(match[i].replace("_", "")) * _UNITS[match[i + 1].lower()] for i in (1, 3)
            )
            size, rate = round(seconds * per_second), float(per_second)
        else:
            size = int(spec) if isinstance(spec, str) else operator.index(spec)
    except (ValueError, TypeError, OverflowError):
        size = -1
    if not 0 <= size <= INT64_MAX:
        raise InputError(
            f"cannot read {spec!r} as a size of dim {name}: write 4800000, 4_800_000 or "
            "300s@16kHz, or a sum of other dims such as P+2*T-1"
        )
    return size, rate


def _both(name: str, a: DimRange, b: DimRange) -> DimRange:
    low = max(a.low, b.low)
    high = min((r.high for r in (a, b) if r.high is not None), default=None)
    if high is not None and low > high:
        raise InputError(f"the sizes given for dim {name} conflict: {high:,} and {low:,}; keep one")
    if a.equals and b.equals and a.equals != b.equals:
        raise InputError(f"dim {name} is given two relations; keep one")
    fine, coarse = sorted((a, b), key=lambda r: r.step)
    low, high = coarse.at_least(low), None if high is None else coarse.at_most(high)
    if low not in fine or coarse.step % fine.step:
        raise InputError(f"the steps given for dim {name} conflict: {a} and {b}; keep one")
    pinned, rate, equals = a.pinned or b.pinned, a.rate or b.rate, a.equals or b.equals
    return DimRange(low, high, pinned, rate, equals, 1 if pinned else coarse.step)
