"""`onnx-preflight compare`: how good an fp16 or quantized copy is, and which layer is at fault."""

from __future__ import annotations

import argparse
import json
from typing import TYPE_CHECKING

from onnx_preflight.cli import options, output, progress

if TYPE_CHECKING:
    from onnx_preflight.comparison import CompareReport

NAME = "compare"
HELP = "measure an fp16 or quantized copy B against the original A, and rank its layers"

# What fits one screen.
_OUTPUTS = 2
_LAYERS = 5
_LAYERS_ABOVE_KEEP = 3
_KEEP_CHARACTERS = 236
_NAME_WIDTH = 52


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("a", metavar="A", help="the original model")
    add("b", metavar="B", help="its fp16 or quantized copy")
    options.add_inputs(parser)
    options.add_range(parser)
    options.add_dim(parser, "keeps generated inputs to those sizes")
    add(
        "--min-cosine",
        type=float,
        metavar="X",
        help="the least cosine of each output, also on the worst sample and by channel "
        "(default: 0.99, or 0.8 if B is quantized)",
    )
    add(
        "--min-top1",
        type=float,
        metavar="X",
        help="the least share of positions at which both pick the same class, such as 0.99",
    )
    add("--html", metavar="FILE", help="also write the whole report as one page")


def run(args: argparse.Namespace) -> int:
    from onnx_preflight.comparison import compare

    with progress.shown(in_bytes=False) as update:
        report = compare(
            args.a,
            args.b,
            inputs=args.inputs,
            range=args.range,
            dims=args.dim,
            min_cosine=args.min_cosine,
            min_top1=args.min_top1,
            html=args.html,
            progress=update,
        )
    if args.json:
        output.print_json(report.to_json())
        return report.exit_status
    failed = [each for each in report.worst_outputs() if each.failure]
    reason = f". Output {failed[0].name}: {failed[0].failure}" if failed else ""
    output.say(f"{report.headline}{reason}.")
    _print_outputs(report)
    _print_layers(report)
    _print_keep(report)
    if report.notes or args.html:
        output.say()
    for note in report.notes:
        output.say(f"note: {note}", hang=2)
    if args.html:
        output.verbatim(f"Wrote {args.html}")
    return report.exit_status


def _print_outputs(report: CompareReport) -> None:
    outputs = report.worst_outputs()
    rows = [["output", "cosine", "SNR", "max error", "top-1"]]
    for each in outputs[:_OUTPUTS]:
        rows.append([_shortened(each.name, 36), *each.cells()])
        if each is outputs[0] and each.worst and report.samples > 1:
            rows.append(["  on the worst sample", *each.worst.cells()])
    output.say()
    output.table(rows, right=(1, 2, 3, 4), wrap=False)
    if rest := outputs[_OUTPUTS:]:
        failing = sum(bool(each.failure) for each in rest)
        output.say(f"and {len(rest)} more, of which {failing or 'none'} fail", indent=2)


def _print_layers(report: CompareReport) -> None:
    from onnx_preflight.comparison import show_error

    count = _LAYERS_ABOVE_KEEP if report.keep_fp32 else _LAYERS
    layers = [layer for layer in report.layers[:count] if layer.error]
    if not layers:
        return
    rows = [[show_error(x.error), x.op_type, _shortened(x.node, _NAME_WIDTH)] for x in layers]
    widths = [max(len(row[column]) for row in (*rows, ("adds", "op"))) for column in (0, 1)]
    output.say()
    output.verbatim(f"  {'adds':>{widths[0]}}  {'op':{widths[1]}}  layer")
    for rank, (layer, (error, op, node)) in enumerate(zip(layers, rows)):
        output.verbatim(f"  {error:>{widths[0]}}  {op:{widths[1]}}  {node}")
        if layer.why and rank == 0:
            output.say(layer.why, indent=widths[0] + 4)


def _print_keep(report: CompareReport) -> None:
    from onnx_preflight.comparison import show_cosine

    nodes = report.keep_fp32
    if not nodes:
        return
    cosines = [each.cosine for each in report.mended if each.cosine is not None]
    reached = f" (cosine {show_cosine(min(cosines))})" if cosines else ""
    count = f"{len(nodes)} node{'s' * (len(nodes) > 1)}"
    names = json.dumps(nodes)
    output.say()
    output.say(f"keep_fp32: B passed{reached} with {count} as in A")
    output.verbatim(
        f"  {names if len(names) <= _KEEP_CHARACTERS else '--json and --html list them'}"
    )


def _shortened(name: str, width: int) -> str:
    """The end of a name says the most."""
    name = output.plain(name)
    return name if len(name) <= width else f"...{name[3 - width :]}"
