"""Which input sizes a model works at, and which are worth trying. Nothing here runs a model."""

from onnx_preflight.sizes.annotations import (
    Stated,
    annotated_values,
    equal_in_every_run,
    fault,
    meanings_of,
)
from onnx_preflight.sizes.bisection import first_where, largest_within
from onnx_preflight.sizes.constraints import (
    Case,
    Constraint,
    are_input_dims,
    cases_of,
    constraints_of,
)
from onnx_preflight.sizes.cost import CostModel
from onnx_preflight.sizes.faults import FaultReason, FaultSearch, starting_from_smallest
from onnx_preflight.sizes.input_constraints import InputConstraints, Sizes, size_at
from onnx_preflight.sizes.nearest import Direction, distinct_requirements, find_sizes, is_met
from onnx_preflight.sizes.origins import Origins
from onnx_preflight.sizes.regions import RegionSizes, dims_at, sizes_in
from onnx_preflight.sizes.space import SizeSpace
from onnx_preflight.sizes.trials import (
    all_near,
    constants_in,
    input_ranges,
    scattered,
    searched_range,
    trial_assignments,
    trial_sizes,
)
from onnx_preflight.sizes.working import WorkingSizes, working_sizes

__all__ = [
    "Case",
    "Constraint",
    "CostModel",
    "Direction",
    "FaultReason",
    "FaultSearch",
    "InputConstraints",
    "Origins",
    "RegionSizes",
    "SizeSpace",
    "Sizes",
    "Stated",
    "WorkingSizes",
    "all_near",
    "annotated_values",
    "are_input_dims",
    "cases_of",
    "constants_in",
    "constraints_of",
    "dims_at",
    "distinct_requirements",
    "equal_in_every_run",
    "fault",
    "find_sizes",
    "first_where",
    "input_ranges",
    "is_met",
    "largest_within",
    "meanings_of",
    "scattered",
    "searched_range",
    "size_at",
    "sizes_in",
    "starting_from_smallest",
    "trial_assignments",
    "trial_sizes",
    "working_sizes",
]
