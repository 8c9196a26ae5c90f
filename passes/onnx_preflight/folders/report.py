"""What became of each model in a folder."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Generic, Protocol, TypeVar


class Report(Protocol):
    def to_json(self) -> dict[str, object]: ...


R = TypeVar("R", bound=Report)


@dataclass
class ModelResult(Generic[R]):
    """One model's result.

    Attributes:
        exit_status: What the command would give for this model alone.
        report: What the function returned for it, unless it raised `error`.
    """

    exit_status: int
    report: R | None = None
    error: Exception | None = None

    def to_json(self) -> dict[str, object]:
        return {
            "exit_status": self.exit_status,
            "error": None if self.error is None else str(self.error),
            "report": None if self.report is None else self.report.to_json(),
        }


@dataclass
class FolderReport(Generic[R]):
    """The result of `rewrite`, `check` or `verify` on a folder. Paths are relative to it.

    Attributes:
        models: Each model's result, by its path.
        copied: The other files, which `rewrite` has copied.
        not_copied: Those that it could not copy, each with the reason.
        skipped: What was left out, each with the reason. These are no failures.
    """

    models: dict[str, ModelResult[R]]
    copied: list[str] = field(default_factory=list)
    not_copied: dict[str, str] = field(default_factory=dict)
    skipped: dict[str, str] = field(default_factory=dict)

    @property
    def exit_status(self) -> int:
        """The highest of the models' statuses. A failed copy counts as bad input."""
        highest = max(result.exit_status for result in self.models.values())
        return max(highest, 2) if self.not_copied else highest

    @property
    def ok(self) -> bool:
        return self.exit_status == 0

    def __bool__(self) -> bool:
        return self.ok

    def to_json(self) -> dict[str, object]:
        return {
            "exit_status": self.exit_status,
            "models": {name: result.to_json() for name, result in self.models.items()},
            "copied": self.copied,
            "not_copied": self.not_copied,
            "skipped": self.skipped,
        }
