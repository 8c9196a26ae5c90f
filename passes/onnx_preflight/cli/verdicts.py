"""What every command that verifies shows of the result."""

from __future__ import annotations

import argparse
import math
import os
import tempfile
from typing import TYPE_CHECKING

from onnx_preflight.cli import output
from onnx_preflight.cli.output import Row
from onnx_preflight.errors import InputError

if TYPE_CHECKING:
    from onnx_preflight.verification import Difference, Verification

_LISTED = 8  # lines under one title
_NODE_TITLES = {"jump": "jump at", "failure": "fails at", "rounding": "starts at"}  # by cause


def check_input_path(args: argparse.Namespace) -> None:
    """Refuse a `--save-input` that would overwrite another file, before any slow work."""
    from onnx_preflight import storage

    path, samples = args.save_input, args.inputs or []
    if not path or path == os.devnull or _replays_in_place(args):
        return
    storage.ARRAYS.check(path)
    storage.check_not_a_sample(path, samples)


def _replays_in_place(args: argparse.Namespace) -> bool:
    """Whether the only sample is the file of `--save-input`, which then needs no saving."""
    from onnx_preflight.storage import is_one_of

    return len(args.inputs or ()) == 1 and is_one_of(args.save_input, args.inputs)


def save_failing_input(report: Verification, args: argparse.Namespace) -> None:
    """Write the input that shows the difference to `--save-input`, or else to a temporary file."""
    difference, path = report.first_difference, args.save_input
    if difference is None or not difference.inputs or path == os.devnull:
        return
    if difference.input_file and not path:
        return  # it is a file of the user's already
    if path and _replays_in_place(args):
        return
    try:
        if path is None:
            handle, path = tempfile.mkstemp(".npz", "failing-input-")
            os.close(handle)
        difference.save_input(path)
    except (InputError, OSError) as error:  # the verdict matters more than the file
        report.notes.append(f"the failing input was not saved: {error}")


def print_verification(report: Verification, *, of_rewrite: bool = False) -> None:
    from onnx_preflight.dims import with_labels

    output.say(with_labels(f"{report.verdict}: {_headline(report)}", report.labels), hang=2)
    rows = [Row("compared", "the original (A) with the result (B)")] if of_rewrite else []
    if report.first_difference is not None:
        rows += _difference_rows(report.first_difference, report)
    if report.max_error and math.isfinite(report.max_error):
        noise = "unknown" if report.noise is None else f"{report.noise:.2g}"
        scale = f"A's own noise is {noise} (optimization on against off)"
        rows.append(Row("max error", f"{report.max_error:.2g}; {scale}"))
    if report.fp16_error is not None:
        drift = f"differ by up to {report.fp16_error:.2g}" if report.fp16_error else "agree too"
        how = "compared with every op rounded to fp16; where ONNX Runtime rounds as it likes, they"
        rows.append(Row("fp16", f"{how} {drift}"))
    if report.target is not None:
        rows.append(Row("target", str(report.target)))
    rows += _titled("sizes run", _sizes_run(report))
    rows += _titled("never ran", report.branches_not_run)
    rows += _titled("given", [report.condition] if report.condition else [])
    rows += _titled("unobserved", report.unobserved)
    rows += _titled("note", report.notes)
    if report.ok and report.optimized_runs:
        rows.append(Row("optimized", "B also runs with ONNX Runtime's default optimizations"))
    output.table(rows)


def _headline(report: Verification) -> str | None:
    runs = "1 run" if report.runs == 1 else f"{report.runs} runs"
    agreed = "the same bits" if report.verdict == "identical" else "within tolerance"
    if report.ok and report.proven:
        pins = ", ".join(f"{name}={size}" for name, size in report.pins.items())
        pins = ", ".join(filter(None, (pins, report.proven_within)))
        proven = f"proven for every size with {pins}" if pins else "proven for every size"
        return f"{proven}, and {agreed} in {runs}" if report.runs else f"{proven}; nothing was run"
    if report.ok and report.unobserved:
        nodes = "1 node" if len(report.unobserved) == 1 else f"{len(report.unobserved)} nodes"
        return f"{agreed} in {runs}; not proven, and {nodes} stayed unobserved"
    if report.ok:
        return f"{agreed} in {runs}; not proven"
    if report.verdict == "different" and report.first_difference is not None:
        return report.first_difference.message
    return report.reason


def _difference_rows(difference: Difference, report: Verification) -> list[Row]:
    rows = []
    if difference.pass_name:
        rows.append(Row("by pass", difference.pass_name))
    if difference.cause in _NODE_TITLES:
        rows.append(Row(_NODE_TITLES[difference.cause], str(difference.node)))
        rows.append(Row("", f"{difference.op_type}: {difference.detail}"))
        rows.append(Row("its output", str(difference.value)))
    if difference.dims:
        sizes = [
            f"{report.labels.get(name, name)}={size}" for name, size in difference.dims.items()
        ]
        rows.append(Row("at sizes", ", ".join(sizes)))
    if difference.input_file:
        flags = f"--inputs {difference.input_file}"
        if report.seed:
            flags += f" --seed {report.seed}"
        rows.append(Row("replay", flags))
    return rows


def _sizes_run(report: Verification) -> list[str]:
    sizes_by_dim: dict[str, set[int]] = {}
    for run in report.sizes:
        for name, size in run.items():
            sizes_by_dim.setdefault(report.labels.get(name, name), set()).add(size)
    lines = [f"{name} = {_show_sizes(sizes)}" for name, sizes in sizes_by_dim.items()]
    if report.rejected and report.runs:
        lines.append(f"({report.rejected} more skipped: A fails on them, or passes a limit)")
    return lines


def _show_sizes(sizes: set[int]) -> str:
    """Sizes in order, with three or more consecutive ones joined: `0..4, 7, 8, 131`."""
    streaks: list[list[int]] = []
    for size in sorted(sizes):
        if size - 1 in sizes:
            streaks[-1].append(size)
        else:
            streaks.append([size])
    parts = []
    for streak in streaks:
        if len(streak) >= 3:
            parts.append(f"{streak[0]}..{streak[-1]}")
        else:
            parts += [str(size) for size in streak]
    return ", ".join(parts)


def _titled(title: str, lines: list[str]) -> list[Row]:
    """Rows with the title beside the first."""
    if len(lines) > _LISTED + 1:  # "and 1 more" would save no line
        lines = [*lines[:_LISTED], f"and {len(lines) - _LISTED} more; --json lists them"]
    return [Row(title if index == 0 else "", line) for index, line in enumerate(lines)]
