"""What the commands print for a folder: one table, and below it what needs a word more."""

from __future__ import annotations

import argparse
import traceback
from collections import Counter
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, TypeVar

from onnx_preflight.cli import output, verdicts
from onnx_preflight.errors import PreflightError
from onnx_preflight.units import show_bytes

if TYPE_CHECKING:
    from onnx_preflight.checks import CheckReport
    from onnx_preflight.folders import FolderReport
    from onnx_preflight.verification import Verification
    from onnx_preflight.workflow import RewriteReport

R = TypeVar("R", bound="CheckReport | RewriteReport | Verification")


def print_rewrite(
    folder: FolderReport[RewriteReport],
    args: argparse.Namespace,
    details: Callable[[RewriteReport], None],
) -> int:
    reports = _reports(folder)
    _save_failing_inputs([report.verification for report in reports.values()], args)
    notes = [note for name, report in reports.items() for note in _rewrite_notes(name, report)]
    if folder.copied:
        notes.append(f"other files copied: {len(folder.copied):,}")
    if any(result.error for result in folder.models.values()):
        notes.append("Where a model failed nothing was written, and any older file is still there.")
    header = ["nodes", "size", "result"]
    return _print(folder, args, header, _rewrite_cells, notes, details if args.verbose else None)


def print_check(
    folder: FolderReport[CheckReport],
    args: argparse.Namespace,
    details: Callable[[CheckReport], None],
) -> int:
    notes = []
    if not args.verbose and any(r.findings or r.warnings for r in _reports(folder).values()):
        notes.append("--verbose lists each finding and warning, with its fix")
    header = ["findings", "warnings", "oldest runtime", "kinds"]
    return _print(folder, args, header, _check_cells, notes, details if args.verbose else None)


def print_verify(folder: FolderReport[Verification], args: argparse.Namespace) -> int:
    reports = _reports(folder)
    _save_failing_inputs(list(reports.values()), args)
    notes = [f"{name}: {report}" for name, report in reports.items() if not report.ok]
    notes += [note for name, report in reports.items() for note in _replay_notes(name, report)]
    return _print(folder, args, ["runs", "result"], _verify_cells, notes, None)


def _print(
    folder: FolderReport[R],
    args: argparse.Namespace,
    header: list[str],
    cells: Callable[[R], list[str]],
    notes: list[str],
    details: Callable[[R], None] | None,
) -> int:
    """Print the result and then the errors, and return the exit status."""
    if args.json:
        output.print_json(folder.to_json())
    else:
        rows = [["model", *header]]
        for name, result in folder.models.items():
            if result.report is None:
                rows.append([name, *["-"] * (len(header) - 1), "failed"])
                continue
            rows.append([name, *cells(result.report)])
            if details is not None:
                output.say(f"== {name}")
                details(result.report)
                output.say()
        output.table(rows, indent=0, wrap=False)
        notes = [*notes, *(f"skipped {name}: {why}" for name, why in folder.skipped.items())]
        if notes:
            output.say()
        for note in notes:
            output.say(note, hang=2)

    for name, result in folder.models.items():
        if isinstance(result.error, PreflightError):
            output.error(f"{name}: {result.error}")
        elif result.error is not None:
            output.log("".join(traceback.format_exception(result.error)))
            output.error(f"{name}: this is a bug in onnx-preflight; please report it")
    for reason in folder.not_copied.values():
        output.error(reason)
    return folder.exit_status


def _reports(folder: FolderReport[R]) -> dict[str, R]:
    return {name: r.report for name, r in folder.models.items() if r.report is not None}


def _rewrite_cells(report: RewriteReport) -> list[str]:
    verdict = "not verified" if report.verification is None else _verdict(report.verification)
    if report.findings:
        verdict = "wrong in the target; `check --target` says why"
    if not report.files:
        return ["-", "-", f"not written: {verdict}"]
    return [
        f"{report.nodes_before:,} -> {report.nodes_after:,}",
        f"{show_bytes(report.bytes_before)} -> {show_bytes(report.bytes_after)}",
        verdict,
    ]


def _rewrite_notes(name: str, report: RewriteReport) -> list[str]:
    warnings = [remark for remark in report.remarks if remark.warning]
    notes = [f"warning: {name}: {w.message}" for w in warnings if w.pass_name == "save"]
    if others := len(warnings) - len(notes):
        notes.append(f"{name}: warnings from the passes: {others:,}; --verbose lists them")
    if report.data_files_line:
        notes.append(f"{name}: give InferenceSession.create {report.data_files_line}")
    if change := describe_file_count(report):
        notes.append(f"{name}: {change}")
    if report.verification is not None:
        notes += _replay_notes(name, report.verification)
    return notes


def describe_file_count(report: RewriteReport) -> str | None:
    """What to tell a user who now has another number of files to ship."""
    before, after = report.files_before, len(report.files)
    if after in (0, before):
        return None
    data = ", ".join(file.name for file in report.files[1:])
    if before == 1:
        count = "two" if after == 2 else str(after)
        return f"one file became {count}: the weights are now in {data}, to ship beside the model"
    if after == 1:
        return f"{before} files became one: the model needs no data file any more"
    return f"{before} files became {after}: the weights are now in {data}"


def _check_cells(report: CheckReport) -> list[str]:
    counts = Counter(entry.kind for entry in (*report.findings, *report.warnings))
    kinds = ", ".join(f"{count:,} {kind}" for kind, count in counts.items())
    if not report.sizes_decided:
        kinds = f"{kinds or 'none'}; sizes undecided"
    oldest = (report.oldest_runtime and report.oldest_runtime.release) or "none"
    return [f"{len(report.findings):,}", f"{len(report.warnings):,}", oldest, kinds or "none"]


def _verify_cells(report: Verification) -> list[str]:
    return [str(report.runs), _verdict(report)]


def _verdict(report: Verification) -> str:
    parts = [str(report.verdict)]
    if report.ok:
        parts.append("proven" if report.proven else "not proven")
    if report.unobserved:
        parts.append(f"{len(report.unobserved):,} unobserved")
    if report.target is not None:
        parts.append(f"in {report.target.name}: {report.target.verdict}")
    return ", ".join(parts)


def _replay_notes(name: str, report: Verification) -> list[str]:
    difference = report.first_difference
    if difference is None or not difference.input_file:
        return []
    return [f"{name}: its failing input is in {difference.input_file}"]


def _save_failing_inputs(reports: Sequence[Verification | None], args: argparse.Namespace) -> None:
    """The first goes to `--save-input`, and the others to temporary files."""
    for report in reports:
        if report is not None and report.first_difference is not None:
            verdicts.save_failing_input(report, args)
            args = argparse.Namespace(**vars(args) | {"save_input": None})
