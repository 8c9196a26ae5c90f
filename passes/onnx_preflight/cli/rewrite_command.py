"""`onnx-preflight rewrite`: run the passes, verify the result, write it."""

from __future__ import annotations

import argparse
from typing import TYPE_CHECKING, NamedTuple

from onnx_preflight.cli import folder_tables, options, output, progress, verdicts
from onnx_preflight.cli.output import Row
from onnx_preflight.errors import PreflightError
from onnx_preflight.remarks import Remark
from onnx_preflight.units import show_bytes

if TYPE_CHECKING:
    from onnx_preflight.budget import BudgetReport
    from onnx_preflight.workflow import RewriteReport

NAME = "rewrite"
HELP = "rewrite a model, and write it only if its results are bit-identical"

_LISTED_WARNINGS = 5
_LISTED_STEPS = 8


class _Advice(NamedTuple):
    """For one kind of output: what it costs and gains, and the session options that suit it."""

    trade: str
    session: str


_PRECAST = _Advice(
    trade="precast: twice the disk for cast weights, a lower peak at load, full speed",
    session="defaults; or session.disable_prepacking=1 to keep the weights mapped, "
    "with slower runs",
)
_PREPACKED = _Advice(
    trade="prepacked: up to four times the disk, weights mapped and not copied, full speed. "
    "Tied to {packed_for}; elsewhere the weights are packed again at load",
    session="defaults, on the CPU; load it by path, and leave optimization and prepacking on",
)
_LAZY = _Advice(
    trade="lazy: about the same disk, the least memory, slower runs: "
    "each weight is cast at each use",
    session="no option is needed; load it by path, so that the weights are mapped",
)
_INLINE = _Advice(trade="{weights}, inline: the weights are copied at load", session="defaults")
_ORT = _Advice(
    trade=".ort: the same graph, unfused, for this version of ONNX Runtime or a later one",
    session="to keep the weights mapped, set session.use_memory_mapped_ort_model, "
    "session.use_ort_model_bytes_for_initializers and session.disable_prepacking to 1",
)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("source", metavar="IN", help="a .onnx file, ONNX text, or a folder of models")
    add("-o", "--output", required=True, metavar="OUT", help=".onnx, .ort or folder; it may be IN")
    options.add_target(parser, "also rewrite for it, and run the result there if it is installed")
    options.add_dim(parser, "a size fixes the dim, and a range is stored and guides verification")
    add(
        "--budget",
        metavar="SIZE",
        help="make its peak memory fit, such as 700MiB, at the pins and upper bounds",
    )
    add("--no-verify", action="store_true", help="write the result without verifying it")
    add("-v", "--verbose", action="store_true", help="list every decision of every pass")

    add = parser.add_argument_group("weights and files").add_argument
    add(
        "--weights",
        choices=("precast", "prepacked", "lazy", "keep"),
        help="for fp16 weights behind Casts: store fp32 (default); also store them packed, for "
        "the least dirty memory at full speed; cast each at its use, for the least memory and "
        "disk; or leave them",
    )
    add("--single-file", action="store_true", help="keep all weights inline, at a cost in memory")
    add("--external-data", action="store_true", help="put all large weights in a data file")
    add(
        "--data-file",
        metavar="NAME",
        help="its name, such as {model}_data, where {model} is the output's name "
        "(default: as the input's, or OUT.data)",
    )
    add("--shard-size", metavar="SIZE", help="split it into files of at most SIZE, such as 2GB")

    specializing = parser.add_argument_group("specializing")
    add = specializing.add_argument
    options.add_set(specializing, "it takes the place of the input")
    add("--freeze-defaults", action="store_true", help="make overridable initializers constant")
    options.add_outputs(specializing, "keep")
    add("--strip", action="store_true", help="drop doc strings and exporter traces")

    passes = parser.add_argument_group("passes")
    add = passes.add_argument
    options.add_list(passes, "--passes", metavar="A,B", help="run only these, in this order")
    options.add_list(passes, "--skip", metavar="A,B", help="leave these out, such as merge-weights")
    add(
        "--fold-floats",
        action="store_true",
        help="also fold Exp and the like, as ONNX Runtime does",
    )
    add("--max-growth", metavar="SIZE", help="the most that folding may add to the model")
    add(
        "--merge-tied",
        action="store_true",
        help="store a tied embedding once; not for a model that you will quantize",
    )
    options.add_run_options(parser)


def run(args: argparse.Namespace) -> int:
    from onnx_preflight.folders import FolderReport
    from onnx_preflight.workflow import rewrite

    verdicts.check_input_path(args)
    try:
        with progress.shown() as notify:
            report = rewrite(
                args.source,
                args.output,
                passes=args.passes,
                skip=args.skip or (),
                weights=args.weights,
                single_file=args.single_file,
                external_data=args.external_data,
                data_file=args.data_file,
                shard_size=args.shard_size,
                dims=args.dim,
                set=args.set,
                freeze_defaults=args.freeze_defaults,
                outputs=args.outputs,
                strip=args.strip,
                fold_floats=args.fold_floats,
                max_growth=args.max_growth,
                merge_tied=args.merge_tied,
                budget=args.budget,
                target=args.target,
                verify=not args.no_verify,
                progress=notify,
                **options.run_options(args),
            )
    except PreflightError as error:
        _print_if_rejected(error, args)
        raise
    if isinstance(report, FolderReport):
        return folder_tables.print_rewrite(report, args, details=lambda one: _print(one, args))
    _print(report, args)
    return report.exit_status


def _print_if_rejected(error: PreflightError, args: argparse.Namespace) -> None:
    """Show what the passes did, if they ran and verification refused their result."""
    from onnx_preflight.verification import VerificationError
    from onnx_preflight.workflow import RewriteReport

    if isinstance(error, VerificationError) and isinstance(error.rewrite_report, RewriteReport):
        verdicts.save_failing_input(error.report, args)
        _print(error.rewrite_report, args)


def _print(report: RewriteReport, args: argparse.Namespace) -> None:
    if args.json:
        output.print_json(report.to_json())
        return
    busy = {remark.pass_name for remark in report.remarks}
    shown = [name for name in report.passes if args.verbose or name in busy]
    output.table([Row(name, _tally(report, name)) for name in shown], indent=0)
    if not shown:
        output.say("no pass had anything to do")
    _print_remarks(report.remarks, args.verbose)
    for finding in report.findings if report.files else ():  # or else the error names it
        output.say(f"finding: {finding.node}: {finding.message}. {finding.fix}", hang=2)
    if report.files:
        output.say()
        output.table(_result_rows(report), indent=0)
    if report.data_files_line:
        output.say()
        output.say("give InferenceSession.create this option, with the URL that you serve it at:")
        output.verbatim(report.data_files_line)
    if report.verification is None:
        output.say()
        output.say("not verified: --no-verify was given")
    elif report.verification.verdict != "unverified":  # the error gives that reason
        output.say()
        verdicts.print_verification(report.verification, of_rewrite=True)


def _tally(report: RewriteReport, name: str) -> str:
    decisions = [remark.applied for remark in report.remarks if remark.pass_name == name]
    parts = []
    if applied := decisions.count(True):
        parts.append(f"{applied:,} applied")
    if left_alone := decisions.count(False):
        parts.append(f"{left_alone:,} left alone")
    return ", ".join(parts) or "nothing to do"


def _print_remarks(remarks: list[Remark], verbose: bool) -> None:
    if verbose:
        lines = [f"{_kind_of(remark)}: {remark}" for remark in remarks]
        unlisted = 0
    else:
        warnings = [remark for remark in remarks if remark.warning]
        # The writer's warnings come first: they are few, and about the whole output.
        warnings.sort(key=lambda remark: remark.pass_name != "save")
        lines = [f"warning: {w.node}: {w.message}" for w in warnings[:_LISTED_WARNINGS]]
        unlisted = len(warnings) - len(lines)
    if lines:
        output.say()
    for line in lines:
        output.say(line, hang=2)
    if unlisted:
        output.say(f"and {unlisted:,} more warnings; --verbose lists them")


def _kind_of(remark: Remark) -> str:
    if remark.warning:
        return "warning"
    return "applied" if remark.applied else "left"


def _result_rows(report: RewriteReport) -> list[Row]:
    model_file, *data_files = report.files
    rows = [
        Row("nodes", f"{report.nodes_before:,} -> {report.nodes_after:,}"),
        Row("size", f"{show_bytes(report.bytes_before)} -> {show_bytes(report.bytes_after)}"),
        Row("wrote", str(model_file)),
    ]
    if report.budget is not None:
        rows[2:2] = _budget_rows(report.budget, report.memory_before)
    elif report.memory_before is not None and report.memory_after is not None:
        peaks = f"{show_bytes(report.memory_before)} -> {show_bytes(report.memory_after)}"
        rows.insert(2, Row("memory", f"{peaks} in ONNX Runtime, estimated"))
    if report.open_dims is not None:
        names = [report.dim_labels.get(name, name) for name in report.open_dims]
        rows.insert(1, Row("dims", f"still open: {', '.join(names) or 'none'}"))
    rows += [Row("", f"{path} (keep it beside the model)") for path in data_files]
    if change := folder_tables.describe_file_count(report):
        rows.append(Row("files", change))
    if advice := _advice_for(report):
        trade = advice.trade.format(weights=report.weights, packed_for=report.packed_for)
        rows += [Row("weights", trade), Row("session", advice.session)]
    return rows


def _budget_rows(budget: BudgetReport, original_bytes: int | None) -> list[Row]:
    original = "" if original_bytes is None else f"{show_bytes(original_bytes)}, estimated -> "
    peak = f"{show_bytes(budget.after.peak_bytes)}, measured"
    rows = [Row("memory", f"{original}{peak}; the budget is {show_bytes(budget.budget_bytes)}")]
    if not budget.steps:
        return [*rows, Row("budget", "it fits as it is")]
    lines = [f"{step.node}: {step.message}" for step in budget.steps[:_LISTED_STEPS]]
    if unlisted := len(budget.steps) - len(lines):
        lines.append(f"and {unlisted:,} more; --verbose lists them")
    rows += [Row("" if index else "budget", line) for index, line in enumerate(lines)]
    time = f"a run takes {budget.after.seconds:.2f} s here"
    if budget.before is not None:
        time += f", against {budget.before.seconds:.2f} s without these steps"
    return [*rows, Row("time", time)]


def _advice_for(report: RewriteReport) -> _Advice | None:
    """The advice for what was written, which may be less than what was asked for."""
    from onnx_preflight.storage import OutputFormat

    model_file, *data_files = report.files
    if OutputFormat.of(model_file) is OutputFormat.ORT:
        return _ORT
    if report.packed_for:
        return _PREPACKED
    applied = {remark.pass_name for remark in report.remarks if remark.applied}
    if "precast-weights" in applied:
        return _PRECAST if data_files else _INLINE
    if "lazy-weights" in applied or (report.budget and report.weights == "lazy"):
        return _LAZY if data_files else _INLINE
    return None
