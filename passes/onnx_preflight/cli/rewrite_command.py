"""`onnx-preflight rewrite`: run the passes, verify the result, write it."""

from __future__ import annotations

import argparse
from typing import TYPE_CHECKING

from onnx_preflight.cli import options, output, progress, verify_command
from onnx_preflight.errors import PreflightError
from onnx_preflight.remarks import Remark
from onnx_preflight.units import show_bytes

if TYPE_CHECKING:
    from onnx_preflight.workflow import RewriteReport

NAME = "rewrite"
HELP = "rewrite a model, and write it only if its results are bit-identical"

_LISTED_WARNINGS = 5
# For each strategy: its trade, and the session options that suit it.
_ADVICE = {
    "precast": (
        "precast: twice the disk for cast weights, a lower peak at load, full speed",
        "defaults; or session.disable_prepacking=1 to keep the weights mapped, with slower runs",
    ),
    "prepacked": (
        "prepacked: up to four times the disk, weights mapped and not copied, full speed. "
        "Tied to {packed_for}; elsewhere the weights are packed again at load",
        "defaults, on the CPU; load it by path, and leave optimization and prepacking on",
    ),
    "lazy": (
        "lazy: about the same disk, the least memory, slower runs: each weight is cast at each use",
        "no option is needed; load it by path, so that the weights are mapped",
    ),
    "inline": (
        "{weights}, inline: the weights are copied at load",
        "defaults",
    ),
    ".ort": (
        ".ort: the same graph, unfused, for this version of ONNX Runtime or a later one",
        "to keep the weights mapped, set session.use_memory_mapped_ort_model, "
        "session.use_ort_model_bytes_for_initializers and session.disable_prepacking to 1",
    ),
}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("source", metavar="IN", help="a .onnx file, or ONNX text")
    add("-o", "--output", required=True, metavar="OUT", help="a .onnx or .ort file; it may be IN")
    names = {"type": options.comma_list, "action": "extend", "metavar": "A,B"}
    add("--passes", **names, help="run only these passes")  # type: ignore[arg-type]
    add("--skip", **names, default=[], help="leave these passes out")  # type: ignore[arg-type]
    add(
        "--weights",
        choices=("precast", "prepacked", "lazy", "keep"),
        default="precast",
        help="for fp16 weights behind Casts: store fp32 (default); also store them packed, for "
        "the least dirty memory at full speed; cast each at its use, for the least memory and "
        "disk; or leave them",
    )
    add("--single-file", action="store_true", help="write no data file, although it saves memory")
    options.add_dim(parser, "a size fixes the dim, and a range is stored and guides verification")
    add("--no-verify", action="store_true", help="write the result without running it")
    add("-v", "--verbose", action="store_true", help="list every decision of every pass")
    verify_command.add_run_options(parser)


def run(args: argparse.Namespace) -> int:
    from onnx_preflight.workflow import rewrite

    try:
        with progress.shown() as notify:
            report = rewrite(
                args.source,
                args.output,
                passes=args.passes,
                skip=args.skip,
                weights=args.weights,
                single_file=args.single_file,
                dims=args.dim,
                verify=not args.no_verify,
                progress=notify,
                **verify_command.run_options(args),
            )
    except PreflightError as error:
        if rejected := getattr(error, "rewrite_report", None):
            verify_command.save_failing_input(rejected.verification, args)
            _print(rejected, args)
        raise
    _print(report, args)
    return 0


def _print(report: RewriteReport, args: argparse.Namespace) -> None:
    if args.json:
        output.print_json(report.to_json())
        return
    output.table([(name, _tally(report, name)) for name in report.passes], indent=0)
    _print_remarks(report.remarks, args.verbose)
    if report.files:
        output.say()
        output.table(_result_rows(report), indent=0)
    if report.verification is None:
        output.say()
        output.say("not verified: --no-verify was given")
    elif report.verification.verdict != "unverified":  # the error gives that reason
        output.say()
        verify_command.print_verification(report.verification)


def _tally(report: RewriteReport, name: str) -> str:
    decisions = [remark.applied for remark in report.remarks if remark.pass_name == name]
    applied, left = decisions.count(True), decisions.count(False)
    parts = [f"{applied:,} applied"] * bool(applied) + [f"{left:,} left alone"] * bool(left)
    return ", ".join(parts) or "nothing to do"


def _print_remarks(remarks: list[Remark], verbose: bool) -> None:
    # The writer's warnings come first: they are few, and about the whole output.
    warnings = sorted((r for r in remarks if r.warning), key=lambda r: r.pass_name != "save")
    listed = remarks if verbose else warnings[:_LISTED_WARNINGS]
    if listed:
        output.say()
    for remark in listed:
        kind = "warning" if remark.warning else "applied" if remark.applied else "left"
        text = str(remark) if verbose else f"{remark.node}: {remark.message}"
        output.say(f"{kind}: {text}", hang=2)
    if not verbose and len(warnings) > len(listed):
        output.say(f"and {len(warnings) - len(listed):,} more warnings; --verbose lists them")


def _result_rows(report: RewriteReport) -> list[tuple[str, str]]:
    rows = [
        ("nodes", f"{report.nodes_before:,} -> {report.nodes_after:,}"),
        ("size", f"{show_bytes(report.bytes_before)} -> {show_bytes(report.bytes_after)}"),
        ("wrote", str(report.files[0])),
        *(("", f"{path} (keep it beside the model)") for path in report.files[1:]),
    ]
    if kind := _kind_of_output(report):
        trade, session = _ADVICE[kind]
        rows += [("weights", trade.format_map(vars(report))), ("session", session)]
    return rows


def _kind_of_output(report: RewriteReport) -> str | None:
    if report.files[0].suffix.lower() == ".ort":
        return ".ort"
    if report.packed_for:
        return "prepacked"
    changed = {remark.pass_name for remark in report.remarks if remark.applied}
    for kind in ("precast", "lazy"):
        if f"{kind}-weights" in changed:
            return kind if len(report.files) > 1 else "inline"
    return None
