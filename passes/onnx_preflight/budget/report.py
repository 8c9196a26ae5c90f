"""What `rewrite --budget` tells: what it did and what that costs, or why it is not enough."""

from __future__ import annotations

import re
from dataclasses import dataclass
from typing import Any

from onnx_preflight.budget.choice import Cut
from onnx_preflight.errors import PreflightError
from onnx_preflight.graph import label
from onnx_preflight.memory import Plan
from onnx_preflight.remarks import Remark
from onnx_preflight.units import show_bytes
from onnx_preflight.verification import Measurement

_NAMED_TENSORS = 2
_ADDED_SUFFIX = re.compile(r"_(piece|inner)_\d+")
_UNEXPLAINED = 4  # times the live tensors. The runtime's arena alone does not take so much.


class BudgetError(PreflightError):
    """The model cannot be made to fit, and nothing was written."""

    exit_status = 1


@dataclass(frozen=True)
class BudgetReport:
    """How a model was made to fit.

    Attributes:
        before: The measurement after the passes, and before any step for the budget. None if that
            model needs more memory than this machine has.
        after: That of the model that is written.
        steps: What was done. Nothing is for a model that fits as it is.
    """

    budget_bytes: int
    before: Measurement | None
    after: Measurement
    steps: list[Remark]

    def to_json(self) -> dict[str, Any]:
        return {
            "budget_bytes": self.budget_bytes,
            "before": None if self.before is None else self.before._asdict(),
            "after": self.after._asdict(),
            "steps": [step.to_json() for step in self.steps],
        }


def cut_remark(cut: Cut) -> Remark:
    region = cut.region
    first, *others = region.axes
    band = region.outputs[0]
    nodes = f"{len(region.axes)} nodes, up to {label(others[-1])}, run" if others else "it runs"
    message = (
        f"{nodes} in {cut.pieces:,} pieces of {cut.block * band.scale:,} along axis {band.axis}"
    )
    if overlap := sum(region.margin) * band.scale:
        message += f", with an overlap of {overlap:,}"
    return Remark("budget", label(first), True, message)


def too_large(budget: int, least: int, plan: Plan, way_out: str) -> str:
    """The least that can be reached, what holds it there, and the way out."""
    ort = plan.ort
    causes = [f"the weights and the runtime take {show_bytes(ort.run_peak_bytes - ort.run_bytes)}"]
    if ort.load_peak_bytes > ort.run_peak_bytes:
        causes = [f"loading the weights takes {show_bytes(ort.load_peak_bytes)}"]
    if plan.peak_tensors:
        causes.append(_held_by(plan))
        if ort.run_bytes > _UNEXPLAINED * plan.live_peak_bytes:
            causes.append("the kernels take much more than that while they run")
    return (
        f"the model does not fit in {show_bytes(budget)}, so nothing was written. The least that "
        f"can be reached is {show_bytes(least)}: {', and '.join(causes)}. {way_out}."
    )


def _held_by(plan: Plan) -> str:
    """In the user's names, and not in those of the Loop and the If that were never written."""
    node, tensors = plan.peak_node, plan.peak_tensors[:_NAMED_TENSORS]
    if any(tensor.name.startswith("pf_") for tensor in tensors):
        size = show_bytes(tensors[0].bytes)
        return f"a tensor of {size} is needed whole, and beside it its pieces"
    names = " and ".join(f"{each.name} ({show_bytes(each.bytes)})" for each in tensors)
    is_piece = "_piece" in tensors[0].name
    needs = f"a piece of {names}" if is_piece else f"{names} whole"
    return _ADDED_SUFFIX.sub("", f"node {node} needs {needs}")
