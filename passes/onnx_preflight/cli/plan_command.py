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
_WORTH_NAMING = 1 << 20  # bytes of copies


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("model", metavar="IN", help="a .onnx file, or ONNX text")
    options.add_dim(parser, "the plan is for the upper bound")
    options.add_set(parser, "plan with the input fixed at it")
    parser.add_argument(
        "--budget",
        metavar="SIZE",
        help="exit with 1 if ONNX Runtime would need more than this, such as 256MiB or 200MB",
    )
    parser.add_argument("--fit", metavar="DIM", help="find the largest DIM within the budget")
    parser.add_argument(
        "--measure", action="store_true", help="also run ONNX Runtime, and go by its real peak"
    )
    parser.add_argument(
        "--plot", metavar="FILE", help="draw memory over the node order, as .png, .svg or .pdf"
    )


def run(args: argparse.Namespace) -> int:
    from onnx_preflight.planning import plan

    result = plan(
        args.model,
        dims=args.dim,
        set=args.set,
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
        _print_runtime_parts(result)
        _print_peak(result)
        _print_growth(result)
        _print_left_out(result)
        _print_unbounded(result)
        _print_budget(result, args.fit)
    if result.measure_error:
        output.error(f"could not measure: {result.measure_error}")
        if result.budget_bytes is None or result.ort_peak_bytes <= result.budget_bytes:
            return 3
    return 1 if result.within_budget is False else 0  # None without a budget


def _print_sizes(plan: Plan, *, fitted: bool) -> None:
    for name, size in plan.sizes.items():
        high = plan.bounds[name].high if name in plan.bounds else None
        lowered = not fitted and high is not None and size < high
        note = f" (the largest up to {high:,} that the model accepts)" if lowered else ""
        output.say(f"{plan.label(name)} = {plan.show(name, size)}{note}", hang=2)
    if plan.sizes:
        output.say()


def _print_totals(plan: Plan) -> None:
    prefix = "at least " if plan.unbounded else ""
    ort = ("at least " if plan.unmodelled_ops else prefix) + show_bytes(plan.ort_peak_bytes)
    rows = [
        ("Live peak", prefix + show_bytes(plan.live_peak_bytes), "activations alive at once"),
        ("Arena", prefix + show_bytes(plan.arena_bytes), "one buffer, planned ahead of time"),
        (
            "ONNX Runtime",
            ort,
            "estimated peak RSS, on CPU",
        ),
    ]
    if plan.measured_bytes:
        ratio = f"the estimate is {plan.ort_peak_bytes / plan.measured_bytes:.2f} times this"
        rows.append(("Measured", show_bytes(plan.measured_bytes), ratio))
    output.table(rows, right=[1], indent=0)


def _print_runtime_parts(plan: Plan) -> None:
    def row(name: str, *, loading: int, running: int) -> tuple[str, str, str]:
        return f"  {name}", show_bytes(loading), show_bytes(running)

    ort = plan.ort
    weights_at_load = ort.load_peak_bytes - ort.runtime_bytes - ort.load_copies_bytes
    rows = [
        ("ONNX Runtime", "loading", "running"),
        row("code and graph", loading=ort.runtime_bytes, running=ort.runtime_bytes),
        row("weights", loading=weights_at_load, running=ort.weights_bytes),
        row("load-time copies", loading=ort.load_copies_bytes, running=ort.retained_bytes),
        row("inputs and activations", loading=0, running=ort.run_bytes),
        row("total", loading=ort.load_peak_bytes, running=ort.run_peak_bytes),
    ]
    output.say()
    output.table(rows, right=[1, 2], indent=0)
    copies = [
        f"{_COPIES[kind]} {show_bytes(size)}"
        for kind, size in ort.copied_bytes.items()
        if size >= _WORTH_NAMING
    ]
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
    if not plan.growth:
        return
    output.say()
    output.say("Growth of the live peak")
    for growth in plan.growth:
        bounds, dim = plan.bounds[growth.dim], plan.label(growth.dim)
        law = f"as {dim}^{growth.exponent:.1f}, "
        if growth.exponent < 1.1:  # below 1, most of the peak does not depend on this dim
            law = "linear, " if growth.exponent > 0.9 else ""
        if not growth.bytes_per_unit:
            cost = "flat"
        elif bounds.rate:
            cost = f"{law}{show_bytes(growth.bytes_per_unit * bounds.rate)} per second"
        else:
            cost = f"{law}{show_bytes(growth.bytes_per_unit)} per unit"
        output.say(f"{dim}: {cost}", indent=2, hang=2)
        there = f"{show_bytes(growth.ort_peak_bytes)} at {bounds.show(growth.other_size)}"
        output.say(f"ONNX Runtime needs {there}", indent=4, hang=2)


def _print_left_out(plan: Plan) -> None:
    if plan.unmodelled_ops or plan.failing_branches:
        output.say()
    if plan.unmodelled_ops:
        ops = ", ".join(plan.unmodelled_ops)
        output.say(f"The estimate leaves out the scratch memory of {ops}, which is unknown.")
    for reason in plan.failing_branches[:_SHOWN]:
        output.say(f"A branch cannot run at these sizes, and is left out: {reason}.")


def _print_unbounded(plan: Plan) -> None:
    if not plan.unbounded:
        return
    output.say()
    output.say("Unbounded, so the figures above are lower limits. Give your own bounds, as in:")
    for name in plan.unbounded[:_SHOWN]:
        if name in plan.opaque:
            what, bound = "the bytes of {}, whose shape is unknown", 1_000_000
        else:
            what, bound = "{}, which depends on data", 1000
        output.verbatim(f"  --dim {shlex.quote(f'{name}=..{bound}')}")
        output.say(f"for {what.format(plan.sources[name])}", indent=4)
    if len(plan.unbounded) > _SHOWN:
        output.say(f"and {len(plan.unbounded) - _SHOWN:,} more; --json lists them", indent=2)


def _print_budget(plan: Plan, fit: str | None) -> None:
    if plan.budget_bytes is None:
        return
    output.say()
    budget = show_bytes(plan.budget_bytes)
    spare = plan.budget_bytes - plan.peak_bytes
    measured = ", as measured" if plan.measured_bytes else ""
    if spare >= 0 and plan.measure_error:
        output.say(f"The estimate is within the budget of {budget}, but no run confirms it.")
    elif plan.within_budget and fit is not None:
        [(name, size)] = plan.fit.items()  # `fit` may be another spelling of this name
        shown = plan.show(name, size)
        capped = ", its upper bound" if size == plan.bounds[name].high else ""
        output.say(f"The largest {plan.label(name)} within {budget} is {shown}{capped}.")
    elif plan.within_budget:
        output.say(f"Within the budget of {budget}, with {show_bytes(spare)} to spare.")
    elif spare >= 0 and plan.unbounded:
        output.say(f"The budget of {budget} cannot pass while anything is unbounded.")
    elif spare >= 0:
        ops = ", ".join(plan.unmodelled_ops)
        output.say(f"The budget of {budget} cannot pass on an estimate of {ops}; add --measure.")
    else:
        output.say(f"Over the budget of {budget} by {show_bytes(-spare)}{measured}.")
        if advice := _way_into_budget(plan, plan.budget_bytes, fit):
            output.say(advice)


def _way_into_budget(plan: Plan, budget_bytes: int, fit: str | None) -> str | None:
    if plan.ort_peak_bytes <= budget_bytes:
        return "The estimate is too low for this model; lower a dim, and measure again."
    if plan.fit:
        choices = [f"{plan.label(dim)} to {plan.show(dim, size)}" for dim, size in plan.fit.items()]
        return f"Lower {', or '.join(choices)}."
    load_peak = plan.ort.load_peak_bytes
    if load_peak > budget_bytes:
        copies_matter = plan.ort.load_copies_bytes > load_peak // 5
        hint = "; `rewrite --weights` can avoid load-time copies" if copies_matter else ""
        return f"No size fits: loading takes {show_bytes(load_peak)}{hint}."
    if fit is not None:
        return f"No size of {fit} fits; lower another dim, or raise the budget."
    if plan.sizes and not plan.unbounded and not plan.unmodelled_ops:
        return "No one dim is enough to lower; lower several, or raise the budget."
    return None
