"""The `onnx-preflight` command. Each command's file only parses and prints.

A command imports the library inside its `run`, so that `--help` never loads onnx.
"""

from __future__ import annotations

import argparse
import ctypes
import gc
import logging
import signal
import sys
import traceback
from collections.abc import Sequence

from onnx_preflight import __version__
from onnx_preflight.cli import (
    check_command,
    compare_command,
    output,
    plan_command,
    rewrite_command,
    verify_command,
)
from onnx_preflight.errors import BUG_STATUS, PreflightError

_COMMANDS = (rewrite_command, verify_command, compare_command, check_command, plan_command)
# What a shell reports for a program that these signals end.
_SIGNAL_STATUS = 128  # plus the signal's number
_SIGPIPE_STATUS = 141
_STOP_SIGNALS = [s for s in signal.Signals if s.name in ("SIGINT", "SIGTERM", "SIGHUP")]
_M_ARENA_MAX = -8  # of glibc's mallopt


class _Stopped(KeyboardInterrupt):
    """A signal has asked us to end. As an exception, it lets each block clear its files."""

    def __init__(self, number: int) -> None:
        self.number = number


def _stop(number: int, frame: object) -> None:
    for each in _STOP_SIGNALS:  # a second signal must not cut the clearing short
        signal.signal(each, lambda *_: None)
    raise _Stopped(number)


def run() -> int:
    """The program's entry point. It may tune the process, which `main` must not."""
    # Imports and graphs make many objects and little garbage: collect seldom, and not at exit.
    gc.set_threshold(1_000_000, 2, 2)
    if sys.platform == "linux" and hasattr(libc := ctypes.CDLL(None), "mallopt"):
        libc.mallopt(_M_ARENA_MAX, 1)  # or each thread keeps the buffers that it has freed
    output.reopen_closed_streams()
    logging.basicConfig(format="%(message)s", handlers=[output.LogHandler()])
    for number in _STOP_SIGNALS:
        if signal.getsignal(number) is not signal.SIG_IGN:  # as under nohup
            signal.signal(number, _stop)
    try:
        return main()
    except Exception:
        output.log(traceback.format_exc())
        output.error("this is a bug in onnx-preflight; please report it")
        return BUG_STATUS
    finally:
        gc.freeze()


def main(argv: Sequence[str] | None = None) -> int:
    """Run the command line, and return its exit status."""
    try:
        with output.relayed():
            args = _parser().parse_args(argv)
        return int(args.run(args))
    except PreflightError as error:
        output.error(str(error))
        return error.exit_status
    except KeyboardInterrupt as stop:
        output.error("interrupted")
        return _SIGNAL_STATUS + (stop.number if isinstance(stop, _Stopped) else signal.SIGINT)
    except BrokenPipeError:
        return _SIGPIPE_STATUS
    except OSError as error:
        subject = f"cannot use {error.filename}: " if error.filename else ""
        output.error(f"{subject}{error.strerror or error}")
        return PreflightError.exit_status


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="onnx-preflight",
        description="Make an exported ONNX model safe to ship, and show that its results hold.",
        epilog="Exit status: 0 fine; 1 models differ, findings, or over budget; "
        "2 bad input or usage; 3 could not verify.",
    )
    parser.add_argument("--version", action="version", version=f"%(prog)s {__version__}")
    commands = parser.add_subparsers(title="commands", metavar="COMMAND", required=True)
    for command in _COMMANDS:
        sub = commands.add_parser(command.NAME, help=command.HELP, description=command.HELP)
        command.add_arguments(sub)
        sub.add_argument("--json", action="store_true", help="print one JSON object instead")
        sub.set_defaults(run=command.run)
    return parser
