"""What `rewrite` returns."""

from __future__ import annotations

import os
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Any

from onnx_preflight.remarks import Remark

if TYPE_CHECKING:
    from onnx_preflight.budget import BudgetReport
    from onnx_preflight.checks import Finding
    from onnx_preflight.verification import Verification


@dataclass
class RewriteReport:
    """What `rewrite` did.

    Attributes:
        passes: The names of the passes that ran, in order.
        verification: None if it was turned off.
        files: The model file and then its data files, or nothing if the result was not published.
        files_before: How many files the input has.
        packed_for: The runtime and processor that the packed weights suit, if there are any.
        data_files_line: What an app on the target has to write to load the data file, if anything.
        open_dims: The input dims that are still dynamic after a pin. None without a pin.
        memory_before, memory_after: ONNX Runtime's estimated peak in bytes, as `plan` gives it.
            None unless every size has an upper bound.
        budget: How it was made to fit, if there was a budget. `memory_after` is then measured.
        dim_labels: What to call each of `open_dims` whose name an exporter made up.
        findings: What is still sure to fail or be wrong in the target.
    """

    weights: str
    passes: list[str]
    nodes_before: int
    bytes_before: int
    nodes_after: int = 0
    bytes_after: int = 0
    remarks: list[Remark] = field(default_factory=list)
    verification: Verification | None = None
    files: list[Path] = field(default_factory=list)
    packed_for: str | None = None
    data_files_line: str | None = None
    open_dims: list[str] | None = None
    files_before: int = 1
    memory_before: int | None = None
    memory_after: int | None = None
    budget: BudgetReport | None = None
    dim_labels: dict[str, str] = field(default_factory=dict)
    findings: list[Finding] = field(default_factory=list)

    @property
    def exit_status(self) -> int:
        return 1 if self.findings else 0

    def to_json(self) -> dict[str, Any]:
        return {
            "weights": self.weights,
            "passes": self.passes,
            "nodes_before": self.nodes_before,
            "bytes_before": self.bytes_before,
            "nodes_after": self.nodes_after,
            "bytes_after": self.bytes_after,
            "memory_before": self.memory_before,
            "memory_after": self.memory_after,
            **({"budget": self.budget.to_json()} if self.budget else {}),
            "remarks": [remark.to_json() for remark in self.remarks],
            "verification": None if self.verification is None else self.verification.to_json(),
            "files": [os.fspath(path) for path in self.files],
            "files_before": self.files_before,
            "packed_for": self.packed_for,
            **({"data_files_line": self.data_files_line} if self.data_files_line else {}),
            "open_dims": self.open_dims,
            "findings": [asdict(finding) for finding in self.findings],
        }
