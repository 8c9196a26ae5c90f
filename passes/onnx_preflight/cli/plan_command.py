"""`onnx-preflight plan`."""

from __future__ import annotations

import argparse
import shlex
from typing import TYPE_CHECKING

from onnx_preflight.cli import options, output
from onnx_preflight.units import show_bytes

if TYPE_CHECKING:
    from onnx_preflight.memory import Plan

NAME = "plan"
HELP = "work out how much memory a model needs at given sizes, without running it"
_SHOWN = 5  # names without a bound
_COPIES = {"inline": "inline data", "folded": "folded and cast weights", "prepacked": "prepacking"}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("model", metavar="IN", help="an .onnx or .onnxtxt file")
    options.add_dim(parser, "the plan is for the upper bound")
    parser.add_argument(
        "--budget",
        metavar="SIZE",
        help="exit with 1 if ONNX Runtime would need more than this, such as 256MiB or 200MB",
    )
    parser.add_argument("--fit", metavar="DIM", help="find the largest DIM within the budget")
    parser.add_argument(
        "--measure", action="store_true", help="also run ONNX Runtime, and print its real peak"
    )
    parser.add_argument(
        "--plot", metavar="FILE", help="draw memory over the node order, as .png, .svg or .pdf"
    )


def run(args: argparse.Namespace) -> int:
    from onnx_preflight.memory import plan

    result = plan(
        args.model,
        dims=args.dim,
        budget=args.budget,
        fit=args.fit,
        measure=args.measure,
        plot=args.plot,
    )
    if args.json:
        output.print_json(result.to_json())
    else:
        _print_sizes(result, fitted=args.fit is not None)
        _print_totals(result)
        _print_peak(result)
        _print_growth(result)
        _print_unbounded(result)
        _print_budget(result, args.fit)
    if result.measure_error:
        output.error(f"could not measure: {result.measure_error}")
    return 1 if result.within_budget is False else 3 if result.measure_error else 0


def _print_sizes(plan: Plan, *, fitted: bool) -> None:
    for name, size in plan.sizes.items():
        high = plan.bounds[name].high if name in plan.bounds else None
        lowered = not fitted and high is not None and size < high
        note = f" (the largest up to {high:,} that the model accepts)" if lowered else ""
        output.say(f"{name} = {plan.show(name, size)}{note}", hang=2)
    if plan.sizes:
        output.say()


def _print_totals(plan: Plan) -> None:
    least, ort = "at least " * bool(plan.unbounded), plan.ort
    rows = [
        ("Live peak", least + show_bytes(plan.live_peak_bytes), "activations alive at once"),
        ("Arena", least + show_bytes(plan.arena_bytes), "one buffer, planned ahead of time"),
        ("ONNX Runtime", least + show_bytes(plan.ort_peak_bytes), "estimated peak RSS, on CPU"),
    ]
    if plan.measured_bytes:
        ratio = f"the estimate is {plan.ort_peak_bytes / plan.measured_bytes:.2f} times this"
        rows.append(("Measured", show_bytes(plan.measured_bytes), ratio))
    output.table(rows, right=[1], indent=0)
    output.say()
    at_load = ort.load_peak_bytes - ort.runtime_bytes - ort.load_copies_bytes
    parts = [
        ("code and graph", ort.runtime_bytes, ort.runtime_bytes),
        ("weights", at_load, ort.weights_bytes),
        ("load-time copies", ort.load_copies_bytes, ort.retained_bytes),
        ("inputs and activations", 0, ort.run_bytes),
        ("total", ort.load_peak_bytes, ort.run_peak_bytes),
    ]
    cells = [(f"  {name}", show_bytes(a), show_bytes(b)) for name, a, b in parts]
    output.table([("ONNX Runtime", "loading", "running"), *cells], right=[1, 2], indent=0)
    copies = [f"{_COPIES[k]} {show_bytes(n)}" for k, n in ort.copied_bytes.items() if n >= 2**20]
    if copies:
        output.say(f"The load writes: {', '.join(copies)}.", indent=2)


def _print_peak(plan: Plan) -> None:
    if plan.peak_node is None:
        return
    output.say()
    output.say(f"Largest tensors at the live peak, in {plan.peak_node}", hang=2)
    for tensor in plan.peak_tensors:
        size = show_bytes(tensor.bytes).rjust(10)
        output.say(f"{size}  {tensor.name}: {tensor.dtype}{tensor.expression}", hang=14)


def _print_growth(plan: Plan) -> None:
    if plan.growth:
        output.say()
        output.say("Growth of the live peak")
    for growth in plan.growth:
        bounds, exponent = plan.bounds[growth.dim], growth.exponent
        law = "linear" if abs(exponent - 1) < 0.1 else f"as {growth.dim}^{exponent:.1f}"
        unit = "second" if bounds.rate else "unit"
        cost = f"{law}, {show_bytes(growth.bytes_per_unit * (bounds.rate or 1))} per {unit}"
        output.say(f"{growth.dim}: {cost if growth.bytes_per_unit else 'flat'}", indent=2, hang=2)
        there = f"{show_bytes(growth.ort_peak_bytes)} at {bounds.show(growth.other_size)}"
        output.say(f"ONNX Runtime needs {there}", indent=4, hang=2)


def _print_unbounded(plan: Plan) -> None:
    if not plan.unbounded:
        return
    output.say()
    output.say("Unbounded, so the figures above are lower limits")
    for name in plan.unbounded[:_SHOWN]:
        opaque = name in plan.opaque
        what = "a value of unknown size" if opaque else "a length that depends on data"
        option = shlex.quote(f"{name}=..{'BYTES' if opaque else 'HIGH'}")
        output.say(f"{what}: add --dim {option}", indent=2, hang=2)
    if len(plan.unbounded) > _SHOWN:
        output.say(f"and {len(plan.unbounded) - _SHOWN:,} more; --json lists them", indent=2)


def _print_budget(plan: Plan, fit: str | None) -> None:
    if plan.budget_bytes is None:
        return
    output.say()
    budget, spare = show_bytes(plan.budget_bytes), plan.budget_bytes - plan.ort_peak_bytes
    answers = [f"{name} to {plan.show(name, size)}" for name, size in plan.fit.items()]
    if plan.within_budget and fit is not None:
        ((name, size),) = plan.fit.items()
        capped = ", its upper bound" * (size == plan.bounds[name].high)
        output.say(f"The largest {name} within {budget} is {plan.show(name, size)}{capped}.")
    elif plan.within_budget:
        output.say(f"Within the budget of {budget}, with {show_bytes(spare)} to spare.")
    elif spare >= 0:
        output.say(f"The budget of {budget} cannot pass while anything is unbounded.")
    else:
        output.say(f"Over the budget of {budget} by {show_bytes(-spare)}.")
        if answers:
            output.say(f"Lower {', or '.join(answers)}.")
        elif plan.ort.load_peak_bytes > plan.budget_bytes:
            helps = plan.ort.load_copies_bytes > plan.ort.load_peak_bytes // 5
            hint = "; `rewrite --weights` can avoid load-time copies" * helps
            output.say(f"No size fits: loading takes {show_bytes(plan.ort.load_peak_bytes)}{hint}.")
        elif fit is not None:
            output.say(f"No size of {fit} fits; lower another dim, or raise the budget.")
        elif plan.sizes and not plan.unbounded:
            output.say("No one dim is enough to lower; lower several, or raise the budget.")
