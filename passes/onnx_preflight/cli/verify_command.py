"""`onnx-preflight verify`: compare two models."""

from __future__ import annotations

import argparse
import os
import tempfile
from typing import TYPE_CHECKING, Any

from onnx_preflight.cli import options, output
from onnx_preflight.errors import InputError

if TYPE_CHECKING:
    from onnx_preflight.verification import Difference, Verification

NAME = "verify"
HELP = "compare model B with the original A under ONNX Runtime"

_LISTED = 8
_WHERE = {"jump": "jump at", "failure": "fails at", "rounding": "starts at"}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("a", metavar="A", help="the original model")
    parser.add_argument("b", metavar="B", help="the model to check against it")
    options.add_dim(parser, "keeps generated inputs to those sizes")
    parser.add_argument(
        "--rtol", type=float, metavar="R", help="relative tolerance (default: by dtype)"
    )
    parser.add_argument(
        "--atol", type=float, metavar="A", help="absolute tolerance (default: by dtype)"
    )
    parser.add_argument("--exact", action="store_true", help="accept only identical bits")
    add_run_options(parser)


def add_run_options(parser: argparse.ArgumentParser) -> None:
    """The options of every command that verifies. `run_options` reads them back."""
    add = parser.add_argument_group("verification").add_argument
    add(
        "--inputs",
        nargs="+",
        action="extend",
        metavar="FILE",
        help="samples to run in place of generated ones: .npz files, folders of them, or "
        "test_data_set_* folders",
    )
    add("--seed", type=int, default=0, metavar="N", help="for generated inputs and random ops")
    add("--provider", metavar="NAME", help="execution provider, such as CUDA (default: CPU)")
    add("--custom-ops", action="append", metavar="LIBRARY", help="custom-op library (repeatable)")
    add("--time-limit", type=float, metavar="SECONDS", help="for one run (default: 60)")
    add(
        "--memory-limit",
        metavar="SIZE",
        help="for the runtime, such as 4GiB (default: 3/4 of free memory)",
    )
    add(
        "--save-input",
        metavar="FILE",
        help="where a failing input goes (default: a temporary .npz)",
    )


def run_options(args: argparse.Namespace) -> dict[str, Any]:
    """The keyword arguments of `verify` that `add_run_options` stands for."""
    names = ("inputs", "seed", "provider", "custom_ops", "time_limit", "memory_limit")
    return {name: getattr(args, name) for name in names}


def run(args: argparse.Namespace) -> int:
    from onnx_preflight.verification import verify

    tolerances = {"rtol": args.rtol, "atol": args.atol, "exact": args.exact}
    report = verify(args.a, args.b, dims=args.dim, **tolerances, **run_options(args))
    save_failing_input(report, args)
    if args.json:
        output.print_json(report.to_json())
    else:
        print_verification(report)
    return report.exit_status


def save_failing_input(report: Verification, args: argparse.Namespace) -> None:
    """Write the input that shows the difference, unless it is a file of the user's already."""
    difference = report.first_difference
    if (
        difference is None
        or not difference.inputs
        or (difference.input_file and not args.save_input)
    ):
        return
    try:
        path = args.save_input
        if path is None:
            handle, path = tempfile.mkstemp(".npz", "failing-input-")
            os.close(handle)
        difference.save_input(path)
    except (InputError, OSError) as error:  # the verdict matters more than the file
        report.notes.append(f"the failing input was not saved: {error}")


def print_verification(report: Verification) -> None:
    runs = f"{report.runs} run{'s' * (report.runs != 1)}"
    difference, rows = report.first_difference, []
    headlines = {
        "identical": f"the same bits in {runs}",
        "close": f"within tolerance in {runs}",
        "different": difference and difference.message,
        "unverified": report.reason,
    }
    output.say(f"{report.verdict}: {headlines[report.verdict]}", hang=2)
    if difference:
        rows += _difference_rows(difference, report.seed)
    if report.max_error and report.max_error < float("inf"):
        noise = "unknown" if report.noise is None else f"{report.noise:.2g}"
        rows.append(
            (
                "max error",
                f"{report.max_error:.2g}; A's own noise is {noise} (optimization on against off)",
            )
        )
    names = dict.fromkeys(name for sizes in report.sizes for name in sizes)
    lines = [f"{name} = {_sizes([s[name] for s in report.sizes if name in s])}" for name in names]
    if report.rejected and report.runs:
        lines.append(f"({report.rejected} more skipped: A does not run on them)")
    rows += _rows("sizes run", lines) + _rows("never ran", report.branches_not_run)
    rows += _rows("note", report.notes)
    if report.ok and report.optimized_runs:
        rows.append(("optimized", "B also runs with ONNX Runtime's default optimizations"))
    output.table(rows)


def _difference_rows(difference: Difference, seed: int) -> list[tuple[str, str]]:
    rows = []
    if difference.pass_name:
        rows.append(("by pass", difference.pass_name))
    if difference.cause in _WHERE:
        rows.append((_WHERE[difference.cause], str(difference.node)))
        rows.append(("", f"{difference.op_type}: {difference.detail}"))
        rows.append(("its output", str(difference.value)))
    if difference.dims:
        rows.append(("at sizes", ", ".join(f"{n}={size}" for n, size in difference.dims.items())))
    if difference.input_file:
        rows.append(
            ("replay", f"--inputs {difference.input_file}" + f" --seed {seed}" * bool(seed))
        )
    return rows


def _rows(title: str, lines: list[str]) -> list[tuple[str, str]]:
    if len(lines) > _LISTED + 1:
        lines = [*lines[:_LISTED], f"and {len(lines) - _LISTED} more; --json lists them"]
    return [("" if index else title, line) for index, line in enumerate(lines)]


def _sizes(sizes: list[int]) -> str:
    """Sizes in order, with runs of consecutive ones joined: `0..4, 7, 131`."""
    spans: list[list[int]] = []
    for size in sorted(set(sizes)):
        if spans and spans[-1][-1] == size - 1:
            spans[-1].append(size)
        else:
            spans.append([size])
    return ", ".join(f"{s[0]}..{s[-1]}" if len(s) > 2 else ", ".join(map(str, s)) for s in spans)
