"""Read the values inside a model, by cutting parts out of it and running them in the worker.

`Tracer.cut` gives one part, to run on many inputs. `StepwiseRun` runs a whole model part by part,
and yields every value while it holds only those that later nodes need.
"""

from onnx_preflight.verification.tracing.branches import (
    Branch,
    Branches,
    branches_not_run,
    force_branches,
)
from onnx_preflight.verification.tracing.steps import StepwiseRun, as_array
from onnx_preflight.verification.tracing.tracer import ModelPart, Tracer, operands

__all__ = [
    "Branch",
    "Branches",
    "ModelPart",
    "StepwiseRun",
    "Tracer",
    "as_array",
    "branches_not_run",
    "force_branches",
    "operands",
]
