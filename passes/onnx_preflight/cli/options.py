"""Options that several commands share."""

from __future__ import annotations

import argparse
from typing import Any, Protocol, TypedDict


class Flags(Protocol):
    """A parser, or one of its groups."""

    def add_argument(self, *names: str, **settings: Any) -> argparse.Action: ...


class RunOptions(TypedDict):
    """Keywords that `verify` and `rewrite` share."""

    inputs: list[str] | None
    range: list[str] | None
    seed: int
    provider: str | None
    custom_ops: list[str] | None
    time_limit: float | None
    memory_limit: str | None
    prove_only: bool


def add_dim(parser: argparse.ArgumentParser, effect: str) -> None:
    parser.add_argument(
        "--dim",
        action="append",
        default=[],
        metavar="D",
        help="NAME=SIZE, NAME=LOW..HIGH such as N=..300s@16kHz, NAME=LOW..HIGH:STEP, "
        f"or a relation such as S=P+T; {effect} (repeatable)",
    )


def add_target(parser: argparse.ArgumentParser, effect: str) -> None:
    # Written out: `--help` must not load them.
    names = "openvino, tract, mnn, web, webgpu, or a release of ONNX Runtime such as ort-1.20"
    parser.add_argument("--target", metavar="NAME", help=f"a runtime: {names}; {effect}")


def add_set(parser: Flags, effect: str) -> None:
    parser.add_argument(
        "--set",
        action="append",
        metavar="INPUT=VALUE",
        help=f"a number, true, false or a list such as [1,2]; {effect} (repeatable)",
    )


def add_range(parser: Flags) -> None:
    parser.add_argument(
        "--range",
        action="append",
        metavar="INPUT=LOW..HIGH",
        help="bounds for an input's generated values, such as pixels=0..255 (repeatable)",
    )


def add_outputs(parser: Flags, verb: str) -> None:
    parser.add_argument(
        "--outputs",
        action="extend",
        type=_output_list,
        metavar="A,B",
        help=f'{verb} only these outputs or inner values, or parts such as "logits[:, -1:]"',
    )


def add_list(parser: Flags, flag: str, *, metavar: str, help: str) -> None:
    """A repeatable flag that takes names with commas between them. It is None if not given."""
    parser.add_argument(flag, action="extend", type=_comma_list, metavar=metavar, help=help)


def add_inputs(parser: Flags) -> None:
    parser.add_argument(
        "--inputs",
        nargs="+",
        action="extend",
        metavar="FILE",
        help="samples to run in place of generated ones: .npz or .npy files, folders of them, "
        "or test_data_set_* folders",
    )


def add_run_options(parser: argparse.ArgumentParser) -> None:
    """The options of every command that verifies. `run_options` reads those of `verify` back."""
    group = parser.add_argument_group("verification")
    add = group.add_argument
    add_inputs(group)
    add_range(group)
    add("--prove-only", action="store_true", help="run nothing, and pass only a full proof")
    add("--seed", type=int, default=0, metavar="N", help="for generated inputs and random ops")
    add("--provider", metavar="NAME", help="execution provider, such as CUDA (default: CPU)")
    add("--custom-ops", action="append", metavar="LIBRARY", help="custom-op library (repeatable)")
    add(
        "--time-limit",
        type=float,
        metavar="SECONDS",
        help="processor time for one run or load (default: 60 and 600)",
    )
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


def run_options(args: argparse.Namespace) -> RunOptions:
    return RunOptions(
        inputs=args.inputs,
        range=args.range,
        seed=args.seed,
        provider=args.provider,
        custom_ops=args.custom_ops,
        time_limit=args.time_limit,
        memory_limit=args.memory_limit,
        prove_only=args.prove_only,
    )


def _comma_list(text: str) -> list[str]:
    return [name.strip() for name in text.split(",") if name.strip()]


def _output_list(text: str) -> list[str]:
    from onnx_preflight.conditions import split_outputs  # `--help` must not load it

    return split_outputs(text)
