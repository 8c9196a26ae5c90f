"""What `check` reports."""

from __future__ import annotations

import enum
import re
from collections.abc import Iterable, Mapping
from dataclasses import asdict, dataclass, field, replace
from functools import partial
from typing import Any, NamedTuple

import onnx_ir as ir

from onnx_preflight.dims import DimRange
from onnx_preflight.graph import label
from onnx_preflight.memory import Peaks

RUN_REWRITE = "Run `onnx-preflight rewrite`."
MODEL = "the model"  # `Finding.node` of a finding about no particular node


class Kind(enum.Enum):
    """What an entry of the report is about. `Finding.kind` holds the `key`."""

    LOAD = "load", "What ONNX Runtime does not load"
    SLICE_SENTINEL = "slice-sentinel", "Slices that end or start at a huge number"
    AMBIGUOUS_SLICE = "ambiguous-slice", "Slices that runtimes read differently"
    POISONED_SHAPE = "poisoned-shape", "Annotations that are not true"
    INT64_OVERFLOW = "int64-overflow", "Integers that overflow int64"
    INT32_OVERFLOW = "int32-overflow", "Integers that overflow int32"
    CAST_WEIGHTS = "cast-weights", "Weights that are cast at load"
    SIZE_CONFLICT = "size-conflict", "Sizes that do not fit together"
    TARGET = "target", "What the target refuses or gets wrong"
    SPEC = "spec", "What the ONNX spec forbids"
    DATA_DEPENDENT = "data-dependent", "Nodes that fail for some values of the inputs"
    UNDECIDED_RANGE = "undecided-range", "Ranges that could not be decided"
    FLOAT16 = "float16", "Numbers that float16 cannot hold"
    MIXED_BATCH = "mixed-batch", "Nodes that mix the rows of a batch"
    INT8_SATURATION = "int8-saturation", "Products that saturate on x86 without VNNI"
    SHARED_DIM_NAME = "shared-dim-name", "Dim names that unrelated axes share"
    WEIGHTS_AS_INPUTS = "weights-as-inputs", "Weights that are listed as inputs"
    DUPLICATE_WEIGHTS = "duplicate-weights", "Weights that are stored twice"
    SOURCE_PATHS = "source-paths", "Source paths in the metadata"
    MEMORY = "memory", "Activations above 2 GiB"
    REQUIREMENT = "requirement", ""  # not a fault, so it is not in KINDS

    def __init__(self, key: str, heading: str) -> None:
        self.key, self.heading = key, heading


# The heading of each kind of fault, in the order of the report.
KINDS = {kind.key: kind.heading for kind in Kind if kind.heading}


@dataclass(frozen=True)
class Finding:
    """One problem.

    Attributes:
        dims: Sizes that show it. They are empty if any size does.
        also: The other nodes that have the same problem.
    """

    kind: str
    node: str
    message: str
    fix: str = ""
    dims: dict[str, int] = field(default_factory=dict)
    also: list[str] = field(default_factory=list)


@dataclass(frozen=True)
class OldestRuntime:
    """The oldest release of ONNX Runtime that loads a model.

    Attributes:
        release: Such as `1.18`. None if no release does.
        reason: What sets it, such as "it needs IR version 10".
        node: The node that has that need, if one does.
    """

    release: str | None
    reason: str
    node: str | None = None

    def __str__(self) -> str:
        where = f", at {self.node}" if self.node else ""
        return f"{self.release or 'none'} ({self.reason}{where})"


@dataclass(frozen=True)
class CheckReport:
    """The result of `check`.

    Attributes:
        findings: Problems that are certain.
        unproven: Possible problems that could be neither confirmed nor ruled out.
        requirements: What the model asks of its inputs' sizes. These are no faults.
        warnings: Problems that are likely, but not certain.
        strict: Whether warnings fail the check.
        contract: The input sizes that work, one rule to a line.
        memory: What the model needs at the upper ends of its ranges, if every dim has one.
        oldest_runtime: The oldest release of ONNX Runtime that loads it, and what sets that.
        ran_at: The sizes from the ranges at which the model was run, and worked.
    """

    findings: list[Finding] = field(default_factory=list)
    unproven: list[Finding] = field(default_factory=list)
    requirements: list[Finding] = field(default_factory=list)
    warnings: list[Finding] = field(default_factory=list)
    strict: bool = False
    contract: list[str] = field(default_factory=list)
    memory: Peaks | None = None
    oldest_runtime: OldestRuntime | None = None
    ran_at: list[dict[str, int]] = field(default_factory=list)

    @property
    def ok(self) -> bool:
        return not self.findings and not (self.strict and self.warnings)

    @property
    def sizes_decided(self) -> bool:
        """Whether the analysis could tell for every node at which sizes it works."""
        return all(entry.kind != Kind.SIZE_CONFLICT.key for entry in self.unproven)

    def to_json(self) -> dict[str, Any]:
        record = asdict(self) | {"sizes_decided": self.sizes_decided}
        del record["strict"]
        return record


class Section(enum.Enum):
    """The lists of a `CheckReport`."""

    FINDINGS = enum.auto()
    UNPROVEN = enum.auto()
    REQUIREMENTS = enum.auto()
    WARNINGS = enum.auto()


class Entry(NamedTuple):
    """What a check yields: a finding, and the list of the report that it belongs in."""

    section: Section
    finding: Finding


def _entry(
    section: Section,
    where: ir.Node | str,
    kind: Kind,
    message: str,
    fix: str = "",
    dims: Mapping[str, int] | None = None,
    also: Iterable[str] = (),
) -> Entry:
    name = where if isinstance(where, str) else label(where)
    return Entry(section, Finding(kind.key, name, message, fix, dict(dims or {}), list(also)))


finding = partial(_entry, Section.FINDINGS)
unproven = partial(_entry, Section.UNPROVEN)
requirement = partial(_entry, Section.REQUIREMENTS)
warning = partial(_entry, Section.WARNINGS)


def in_section(entries: Iterable[Entry], section: Section) -> list[Finding]:
    return [entry.finding for entry in entries if entry.section is section]


def grouped(entries: Iterable[Finding], *, ignore_numbering: bool = False) -> list[Finding]:
    """Merge the entries that differ only in their node, such as one for each layer.

    Args:
        ignore_numbering: Also merge those whose names differ in a number, as `h.0` and `h.1` do.
    """
    groups: dict[tuple[str, str, str], list[Finding]] = {}
    for entry in entries:
        message = re.sub(r"(?<=[._])\d+", "", entry.message) if ignore_numbering else entry.message
        groups.setdefault((entry.kind, message, entry.fix), []).append(entry)
    merged = []
    for first, *repeats in groups.values():
        others = (name for entry in repeats for name in (entry.node, *entry.also))
        also = [name for name in dict.fromkeys((*first.also, *others)) if name != first.node]
        merged.append(replace(first, also=also))
    return merged


def pinned_sizes(ranges: Mapping[str, DimRange]) -> dict[str, int]:
    return {name: limits.low for name, limits in ranges.items() if limits.pinned}


def show_sizes(sizes: Mapping[str, int], ranges: Mapping[str, DimRange]) -> str:
    return ", ".join(f"{n} = {ranges.get(n, DimRange()).show(size)}" for n, size in sizes.items())
