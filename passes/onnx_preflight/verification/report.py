"""What verification found."""

from __future__ import annotations

import dataclasses
import enum
import math
import os
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, Protocol

import onnx_ir as ir

from onnx_preflight.dims import with_labels
from onnx_preflight.errors import PreflightError
from onnx_preflight.graph import label
from onnx_preflight.remarks import Remark
from onnx_preflight.runtime import Feed
from onnx_preflight.verification.inputs import save_feed


class _Word(str, enum.Enum):
    """An enum whose members compare, hash and print as their plain strings."""

    __str__ = str.__str__
    __repr__ = str.__repr__

    def __format__(self, spec: str) -> str:
        return format(str(self), spec)


class Verdict(_Word):
    IDENTICAL = "identical"
    CLOSE = "close"
    DIFFERENT = "different"
    UNVERIFIED = "unverified"

    @property
    def passes(self) -> bool:
        return self in _PASSING


class Cause(_Word):
    JUMP = "jump"  # the node gives another result from the same inputs
    ROUNDING = "rounding"  # only rounding starts at the node
    FAILURE = "failure"  # B does not run
    INTERFACE = "interface"  # inputs or outputs differ
    OPTIMIZATION = "optimization"  # B is wrong only under the runtime's default optimizations
    UNLOCATED = "unlocated"  # the node is merely the last before the output


_PASSING = (Verdict.IDENTICAL, Verdict.CLOSE)
_EXIT_STATUS = {Verdict.DIFFERENT: 1, Verdict.UNVERIFIED: 3}
_LOCATED = (Cause.JUMP, Cause.ROUNDING, Cause.FAILURE)


@dataclass
class Difference:
    """Where two models start to differ, named as in A.

    Attributes:
        node: The first node of A whose output really diverges.
        value: That output.
        dims: The smallest sizes at which the difference was seen.
        message: How the models' results differ.
        cause: What kind of difference it is.
        detail: What was seen at the node.
        pass_name: The pass at fault, when the passes are known.
        inputs: The failing input, which `save_input` writes to `input_file`.
    """

    node: str | None
    value: str | None
    dims: dict[str, int]
    message: str
    cause: Cause = Cause.UNLOCATED
    op_type: str | None = None
    detail: str | None = None
    pass_name: str | None = None
    input_file: str | None = None
    inputs: Feed | None = field(default=None, repr=False, compare=False)

    @classmethod
    def at(
        cls, value: ir.Value, dims: dict[str, int], message: str, cause: Cause = Cause.UNLOCATED
    ) -> Difference:
        """A difference in this value, named after its node if it has one."""
        node = value.producer()
        if node is None:
            return cls(None, value.name, dims, message, cause)
        return cls(label(node), value.name, dims, message, cause, node.op_type)

    def save_input(self, path: str | os.PathLike[str]) -> None:
        """Write the failing input as a .npz file that `inputs=` or `--inputs` replays."""
        save_feed(self.inputs or {}, path)
        self.input_file = os.fspath(path)

    def to_json(self) -> dict[str, Any]:
        return {
            "node": self.node,
            "value": self.value,
            "dims": self.dims,
            "message": self.message,
            "cause": str(self.cause),
            "op_type": self.op_type,
            "detail": self.detail,
            "pass": self.pass_name,
            "input_file": self.input_file,
        }

    def __str__(self) -> str:
        text = self.message
        if self.dims:
            text += f" at {show_sizes(self.dims)}"
        if self.node and self.cause in _LOCATED:
            text += f"; first at node {self.node}"
            if self.detail:
                text += f" ({self.detail})"
        return text


@dataclass(frozen=True)
class TargetVerdict:
    """How B did in another runtime: `close` to A, `different`, or `unverified`."""

    name: str
    verdict: Verdict
    runs: int = 0

    def __str__(self) -> str:
        if not self.verdict.passes:
            return f"{self.name}: {self.verdict}"
        noun = "run" if self.runs == 1 else "runs"
        return f"{self.name}: {self.verdict}, within rounding of A in {self.runs} {noun}"


@dataclass(frozen=True)
class Verification:
    """The verdict on two models, and the evidence for it.

    Attributes:
        runs: How many inputs both models were compared on.
        sizes: The distinct dim sizes of those runs.
        rejected: How many inputs were skipped because A fails on them, or passes a limit.
        max_error: The largest absolute difference between outputs.
        noise: The same between A with the runtime's optimizations on and off, if it was needed.
        fp16_error: For true fp16 models, which are compared with every op rounded: the largest
            difference on a few inputs when the runtime chooses where to round.
        branches_not_run: The If branches of A that no run took.
        reason: Why the verdict is `unverified`, and what would help.
        notes: What else limits the verdict.
        optimized_runs: How many inputs B also ran on with default optimizations.
        target: The verdict in the target runtime, if one was named.
        exact: Whether only `identical` passes.
        proven: Whether the graphs alone show that B gives A's results, at every size.
        condition: The set inputs, frozen defaults and chosen outputs that the verdict is for.
        pins: The dims that were pinned. The proof is for those sizes of them.
        proven_within: The ranges that the proof needs, such as `T=1..512`, if it needs any.
        unobserved: The nodes of A that are not proven equal, and that no run could have seen.
        labels: The `input:axis` that the text uses for each dim whose name an exporter made up.
    """

    verdict: Verdict = Verdict.UNVERIFIED
    runs: int = 0
    first_difference: Difference | None = None
    sizes: list[dict[str, int]] = field(default_factory=list)
    rejected: int = 0
    max_error: float | None = None
    noise: float | None = None
    branches_not_run: list[str] = field(default_factory=list)
    reason: str | None = None
    notes: list[str] = field(default_factory=list)
    optimized_runs: int = 0
    exact: bool = False
    seed: int = 0
    fp16_error: float | None = None
    proven: bool = False
    pins: dict[str, int] = field(default_factory=dict)
    proven_within: str | None = None
    condition: str | None = None
    unobserved: list[str] = field(default_factory=list)
    target: TargetVerdict | None = None
    labels: dict[str, str] = field(default_factory=dict)

    @property
    def ok(self) -> bool:
        return self.verdict in _PASSING

    @property
    def exit_status(self) -> int:
        return _EXIT_STATUS.get(self.verdict, 0)

    def __bool__(self) -> bool:
        return self.ok

    def to_json(self) -> dict[str, Any]:
        record = {f.name: getattr(self, f.name) for f in dataclasses.fields(self)}
        record["verdict"] = str(self.verdict)
        for name in ("max_error", "noise", "fp16_error"):
            if record[name] is not None and not math.isfinite(record[name]):
                record[name] = None
        if target := record.pop("target"):
            record["target"] = {"name": target.name, "verdict": str(target.verdict)}
        if self.first_difference:
            record["first_difference"] = self.first_difference.to_json()
        return record

    def __str__(self) -> str:
        if self.verdict == Verdict.UNVERIFIED:
            return f"could not verify: {self.reason}"
        if self.ok and not self.runs:
            return f"{self.verdict} by proof"
        if self.first_difference is None:
            noun = "run" if self.runs == 1 else "runs"
            return f"{self.verdict} on {self.runs} {noun}"
        culprit = self.first_difference.pass_name
        lead = f"{culprit} changed the results" if culprit else "the models differ"
        return with_labels(f"{lead}: {self.first_difference}", self.labels)


class RejectedRewrite(Protocol):
    """The report of a rewrite whose result was not written."""

    @property
    def remarks(self) -> Sequence[Remark]: ...

    @property
    def verification(self) -> Verification | None: ...

    def to_json(self) -> dict[str, Any]: ...


class VerificationError(PreflightError, ir.passes.PassError):
    """A rewrite changed the results (exit status 1), or could not be verified (3).

    Attributes:
        report: The verdict and its evidence.
        rewrite_report: What the passes did, if the error comes from `rewrite`.
    """

    def __init__(
        self,
        report: Verification,
        message: str | None = None,
        rewrite_report: RejectedRewrite | None = None,
    ) -> None:
        super().__init__(message or str(report))
        self.report = report
        self.rewrite_report = rewrite_report
        self.exit_status = report.exit_status or 1

    def __reduce__(self) -> tuple[object, ...]:
        return type(self), (self.report, str(self), self.rewrite_report)


def show_sizes(sizes: dict[str, int]) -> str:
    return ", ".join(f"{name}={size}" for name, size in sizes.items())
