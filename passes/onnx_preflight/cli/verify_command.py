"""`onnx-preflight verify`: compare two models."""

from __future__ import annotations

import argparse

from onnx_preflight.cli import folder_tables, options, output, verdicts

NAME = "verify"
HELP = "compare model B with the original A under ONNX Runtime"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("a", metavar="A", help="the original model, or a folder of them")
    parser.add_argument("b", metavar="B", help="the model or folder to check against it")
    options.add_dim(
        parser, "keeps generated inputs to those sizes; give the pins that B was made with"
    )
    options.add_set(parser, "compare only at that value; B need not have the input")
    parser.add_argument("--freeze-defaults", action="store_true", help="override no initializer")
    options.add_outputs(parser, "compare")
    parser.add_argument(
        "--rtol", type=float, metavar="R", help="relative tolerance (default: by dtype)"
    )
    parser.add_argument(
        "--atol",
        type=float,
        metavar="A",
        help="absolute tolerance (default: R times the median magnitude)",
    )
    parser.add_argument("--exact", action="store_true", help="accept only identical bits")
    options.add_target(parser, "also run B there, against A under ONNX Runtime")
    options.add_run_options(parser)


def run(args: argparse.Namespace) -> int:
    from onnx_preflight.folders import FolderReport
    from onnx_preflight.verification import verify

    verdicts.check_input_path(args)
    report = verify(
        args.a,
        args.b,
        dims=args.dim,
        set=args.set,
        freeze_defaults=args.freeze_defaults,
        outputs=args.outputs,
        rtol=args.rtol,
        atol=args.atol,
        exact=args.exact,
        target=args.target,
        **options.run_options(args),
    )
    if isinstance(report, FolderReport):
        return folder_tables.print_verify(report, args)
    verdicts.save_failing_input(report, args)
    if args.json:
        output.print_json(report.to_json())
    else:
        verdicts.print_verification(report)
    return report.exit_status
