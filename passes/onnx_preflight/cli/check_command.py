"""`onnx-preflight check`."""

from __future__ import annotations

import argparse
from collections.abc import Sequence
from itertools import groupby
from typing import TYPE_CHECKING

from onnx_preflight.cli import folder_tables, options, output
from onnx_preflight.units import show_bytes

if TYPE_CHECKING:
    from onnx_preflight.checks import CheckReport, Finding
    from onnx_preflight.memory import Peaks

NAME = "check"
HELP = "report what will break in a model, and at which size"
_SHOWN = 5  # entries of a group, without --verbose
_CONTRACT_LINES = 12


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "model", metavar="IN", help="a .onnx file, ONNX text, or a folder of models"
    )
    options.add_dim(parser, "the sizes to check at")
    options.add_set(parser, "check with the input fixed at it")
    parser.add_argument(
        "--int32", action="store_true", help="also check for runtimes that narrow int64 to int32"
    )
    options.add_list(
        parser,
        "--ignore",
        metavar="KIND,...",
        help="kinds of finding or warning to leave out, such as cast-weights",
    )
    options.add_target(parser, "also report what will fail or be wrong there")
    parser.add_argument("--strict", action="store_true", help="let warnings fail the check too")
    parser.add_argument(
        "--custom-ops", action="append", metavar="LIBRARY", help="custom-op library (repeatable)"
    )
    parser.add_argument("-v", "--verbose", action="store_true", help="list every entry")


def run(args: argparse.Namespace) -> int:
    from onnx_preflight.checks import check
    from onnx_preflight.folders import FolderReport

    report = check(
        args.model,
        dims=args.dim,
        set=args.set,
        int32=args.int32,
        ignore=args.ignore or (),
        target=args.target,
        strict=args.strict,
        custom_ops=args.custom_ops,
    )
    if isinstance(report, FolderReport):
        return folder_tables.print_check(report, args, details=lambda one: _print_report(one, True))
    if args.json:
        output.print_json(report.to_json())
    else:
        _print_report(report, args.verbose)
    return 0 if report.ok else 1


def _print_report(report: CheckReport, verbose: bool) -> None:
    from onnx_preflight.checks import KINDS

    _print_contract(report.contract, verbose)
    if report.memory:
        _print_memory(report.memory)
    output.say(f"Oldest ONNX Runtime: {report.oldest_runtime}", hang=2)
    output.say()
    for kind, group in groupby(report.findings, key=lambda finding: finding.kind):
        _print_group(f"{KINDS[kind]} [{kind}]", list(group), verbose)
    for kind, group in groupby(report.warnings, key=lambda warning: warning.kind):
        _print_group(f"Warning: {KINDS[kind]} [{kind}]", list(group), verbose)
    # The contract already covers the requirements of nodes that always run.
    uncertain = [entry for entry in report.requirements if entry.message.endswith("node runs")]
    shown = report.requirements if verbose or not report.contract else uncertain
    _print_group("What the inputs must meet", shown, verbose)
    _print_group("Neither shown nor excluded", report.unproven, verbose)
    summary = _counted(report.findings, "finding")
    if report.warnings:
        summary += f", {_counted(report.warnings, 'warning')}"
    runs = f"it ran at {len(report.ran_at):,} sampled size{'s' * (len(report.ran_at) > 1)}"
    if not report.sizes_decided:
        summary += ", but which sizes work is not fully decided"
        summary += f"; {runs}" if report.ran_at else ""
    output.say(summary)


def _print_contract(lines: Sequence[str], verbose: bool) -> None:
    if not lines:
        return
    output.say("Sizes that work")
    shown = lines if verbose else lines[:_CONTRACT_LINES]
    for line in shown:
        output.say(line, indent=2, hang=2)
    if len(shown) < len(lines):
        output.say(f"and {len(lines) - len(shown):,} more; --verbose lists them", indent=2)
    output.say()


def _print_memory(peaks: Peaks) -> None:
    output.say(f"Memory at {peaks.at}" if peaks.at else "Memory", hang=4)
    prefix = "" if peaks.complete else "at least "
    live, ort = (prefix + show_bytes(n) for n in (peaks.live_peak_bytes, peaks.ort_peak_bytes))
    output.say(f"{live} of activations, and {ort} in ONNX Runtime", indent=2)
    output.say()


def _counted(entries: Sequence[Finding], noun: str) -> str:
    if not entries:
        return f"no {noun}s"
    return f"1 {noun}" if len(entries) == 1 else f"{len(entries):,} {noun}s"


def _print_group(title: str, entries: Sequence[Finding], verbose: bool) -> None:
    from onnx_preflight.checks import grouped

    if not entries:
        return
    output.say(f"{title}: {len(entries):,}")
    groups = entries if verbose else grouped(entries)
    shown = groups if verbose else groups[:_SHOWN]
    for entry in shown:
        others = f" and {len(entry.also):,} more" if entry.also and not verbose else ""
        output.say(f"{entry.node}{others}: {entry.message}", indent=2, hang=2)
        if entry.also and verbose:
            output.say(f"also {', '.join(entry.also)}", indent=4, hang=2)
    if len(shown) < len(groups):
        output.say(f"and {len(groups) - len(shown):,} more; --verbose lists them", indent=2)
    distinct_fixes = list(dict.fromkeys(entry.fix for entry in entries if entry.fix))
    for fix in distinct_fixes[:_SHOWN]:
        output.say(f"Fix: {fix}", indent=2, hang=5)
    output.say()
