"""What `rewrite --budget` tells: what it did and what that costs, or why it is not enough."""

from __future__ import annotations

from collections.abc import Mapping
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


def too_large(budget: int, least: int, plan: Plan, fitting: Mapping[str, int]) -> str:
    """The least that can be reached, what holds it there, and the sizes that would fit."""
    ort = plan.ort
    causes = [f"the weights and the runtime take {show_bytes(ort.run_peak_bytes - ort.run_bytes)}"]
    if ort.load_peak_bytes > ort.run_peak_bytes:
        causes = [f"loading the weights takes {show_bytes(ort.load_peak_bytes)}"]
    if tensors := plan.peak_tensors[:_NAMED_TENSORS]:
        whole = " and ".join(f"{tensor.name} ({show_bytes(tensor.bytes)})" for tensor in tensors)
        causes.append(f"node {plan.peak_node} needs {whole} whole")
    sizes = (f"{plan.labels.get(dim, dim)} up to {plan.show(dim, n)}" for dim, n in fitting.items())
    if fitting:
        way_out = f"It would fit with {', or '.join(sizes)}"
    elif plan.sizes:
        way_out = "Lowering one dim alone is not enough; lower several, or raise the budget"
    else:
        way_out = "Its sizes are fixed, so export it for smaller inputs, or raise the budget"
    return (
        f"the model does not fit in {show_bytes(budget)}, so nothing was written. The least that "
        f"can be reached is {show_bytes(least)}: {', and '.join(causes)}. {way_out}."
    )
