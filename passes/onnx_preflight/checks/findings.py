"""What `check` reports."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import asdict, dataclass, field
from typing import Any

from onnx_preflight.dims import DimRange

KINDS = {
    "slice-sentinel": "Slices that end or start at a huge number",
    "ambiguous-slice": "Slices that runtimes read differently",
    "poisoned-shape": "Annotations that are not true",
    "int64-overflow": "Integers that overflow int64",
    "int32-overflow": "Integers that overflow int32",
    "cast-weights": "Weights that are cast at load",
    "size-conflict": "Sizes that do not fit together",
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
    """

    findings: list[Finding] = field(default_factory=list)
    unproven: list[Finding] = field(default_factory=list)
    requirements: list[Finding] = field(default_factory=list)

    def to_json(self) -> dict[str, Any]:
        return asdict(self)


def show_sizes(sizes: Mapping[str, int], ranges: Mapping[str, DimRange]) -> str:
    return ", ".join(f"{n} = {ranges.get(n, DimRange()).show(size)}" for n, size in sizes.items())
