"""Which input sizes a model works at, and which are worth trying. Nothing here runs a model."""

from onnx_preflight.sizes.annotations import (
    Stated,
    annotated_values,
    equal_in_every_run,
    fault,
    meanings_of,
)
from onnx_preflight.sizes.bisection import largest_within
from onnx_preflight.sizes.constraints import Case, Constraint, are_input_dims, cases_of, is_met
from onnx_preflight.sizes.cost import CostModel
from onnx_preflight.sizes.input_constraints import InputConstraints, Sizes, size_at
from onnx_preflight.sizes.nearest import Direction, distinct_requirements, find_sizes, symbols_in
from onnx_preflight.sizes.space import SizeSpace
from onnx_preflight.sizes.trials import (
    RESTING_SIZES,
    all_near,
    constants_in,
    searched_range,
    some_of,
    trial_assignments,
    trial_sizes,
)
from onnx_preflight.sizes.working import WorkingSizes, sizes_to_try, working_sizes

__all__ = [
    "RESTING_SIZES",
    "Case",
    "Constraint",
    "CostModel",
    "Direction",
    "InputConstraints",
    "SizeSpace",
    "Sizes",
    "Stated",
    "WorkingSizes",
    "all_near",
    "annotated_values",
    "are_input_dims",
    "cases_of",
    "constants_in",
    "distinct_requirements",
    "equal_in_every_run",
    "fault",
    "find_sizes",
    "is_met",
    "largest_within",
    "meanings_of",
    "searched_range",
    "size_at",
    "sizes_to_try",
    "some_of",
    "symbols_in",
    "trial_assignments",
    "trial_sizes",
    "working_sizes",
]
