"""What `check` reports."""

from __future__ import annotations

import enum
from collections.abc import Mapping
from dataclasses import asdict, dataclass, field
from typing import Any

import onnx_ir as ir

from onnx_preflight.dims import DimRange
from onnx_preflight.graph import label

RUN_REWRITE = "Run `onnx-preflight rewrite`."


class Kind(enum.Enum):
    """What an entry of the report is about. `Finding.kind` holds the value."""

    SLICE_SENTINEL = "slice-sentinel"
    AMBIGUOUS_SLICE = "ambiguous-slice"
    POISONED_SHAPE = "poisoned-shape"
    INT64_OVERFLOW = "int64-overflow"
    INT32_OVERFLOW = "int32-overflow"
    CAST_WEIGHTS = "cast-weights"
    SIZE_CONFLICT = "size-conflict"
    TARGET = "target"
    REQUIREMENT = "requirement"  # no fault, and so not among the KINDS


# The heading of each kind of fault, in the order of the report.
KINDS = {
    Kind.SLICE_SENTINEL.value: "Slices that end or start at a huge number",
    Kind.AMBIGUOUS_SLICE.value: "Slices that runtimes read differently",
    Kind.POISONED_SHAPE.value: "Annotations that are not true",
    Kind.INT64_OVERFLOW.value: "Integers that overflow int64",
    Kind.INT32_OVERFLOW.value: "Integers that overflow int32",
    Kind.CAST_WEIGHTS.value: "Weights that are cast at load",
    Kind.SIZE_CONFLICT.value: "Sizes that do not fit together",
    Kind.TARGET.value: "What the target refuses or gets wrong",
}


@dataclass(frozen=True)
class Finding:
    """One problem. `dims` are sizes that show it, and are empty if any size does."""

    kind: str
    node: str
    message: str
    fix: str = ""
    dims: dict[str, int] = field(default_factory=dict)


@dataclass
class CheckReport:
    """The result of `check`.

    Attributes:
        findings: Problems that are shown to exist.
        unproven: Problems that can be neither shown nor excluded.
        requirements: What the model asks of its inputs' sizes. These are no faults.
        warnings: Problems that are likely, but not certain.
        strict: Whether warnings fail the check.
    """

    findings: list[Finding] = field(default_factory=list)
    unproven: list[Finding] = field(default_factory=list)
    requirements: list[Finding] = field(default_factory=list)
    warnings: list[Finding] = field(default_factory=list)
    strict: bool = False

    @property
    def ok(self) -> bool:
        return not self.findings and not (self.strict and self.warnings)

    def to_json(self) -> dict[str, Any]:
        record = asdict(self)
        del record["strict"]
        return record


def finding_at(
    node: ir.Node, kind: Kind, message: str, fix: str = "", dims: Mapping[str, int] | None = None
) -> Finding:
    return Finding(kind.value, label(node), message, fix, dict(dims or {}))


def pinned_sizes(ranges: Mapping[str, DimRange]) -> dict[str, int]:
    return {name: limits.low for name, limits in ranges.items() if limits.pinned}


def show_sizes(sizes: Mapping[str, int], ranges: Mapping[str, DimRange]) -> str:
    return ", ".join(f"{n} = {ranges.get(n, DimRange()).show(size)}" for n, size in sizes.items())
