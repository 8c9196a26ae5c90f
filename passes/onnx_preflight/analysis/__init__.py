"""A sound forward analysis of types, dims and small integer tensors, kept in a side table."""

from onnx_preflight.analysis.annotations import Stated, annotated_values, fault
from onnx_preflight.analysis.bounds import at_least, equal, upper
from onnx_preflight.analysis.call import MALFORMED, Call, Unknown, register_rule
from onnx_preflight.analysis.evaluation import Evaluation, Overflow, can_evaluate, evaluate_node
from onnx_preflight.analysis.explain import clash, first_failure, source_of
from onnx_preflight.analysis.expr import (
    Atom,
    Expr,
    Int,
    Origin,
    Symbol,
    evaluate,
    substitute,
    symbols_of,
)
from onnx_preflight.analysis.facts import (
    FLOAT_BITS,
    INTEGER_RANGES,
    MAX_DIM,
    MAX_ELEMENTS,
    Fact,
    Need,
    Requirement,
    is_sentinel,
    show_integer,
)
from onnx_preflight.analysis.kernels import ARITHMETIC, MOVES, RESHAPES
from onnx_preflight.analysis.overflow import describe_overflow, sentinel_origin
from onnx_preflight.analysis.result import Analysis, ModelSource, Overlay, analyze, as_model
from onnx_preflight.analysis.size_search import (
    Direction,
    distinct_requirements,
    find_sizes,
    symbols_in,
)
from onnx_preflight.analysis.slices import SliceBound, axis_length, slice_bounds
from onnx_preflight.analysis.weights import (
    NARROW_FLOATS,
    behind_moves,
    is_small_vector,
    is_wait,
)

__all__ = [
    "ARITHMETIC",
    "FLOAT_BITS",
    "INTEGER_RANGES",
    "MALFORMED",
    "MAX_DIM",
    "MAX_ELEMENTS",
    "MOVES",
    "NARROW_FLOATS",
    "RESHAPES",
    "Analysis",
    "Atom",
    "Call",
    "Direction",
    "Evaluation",
    "Expr",
    "Fact",
    "Int",
    "ModelSource",
    "Need",
    "Origin",
    "Overflow",
    "Overlay",
    "Requirement",
    "SliceBound",
    "Stated",
    "Symbol",
    "Unknown",
    "analyze",
    "annotated_values",
    "as_model",
    "at_least",
    "axis_length",
    "behind_moves",
    "can_evaluate",
    "clash",
    "describe_overflow",
    "distinct_requirements",
    "equal",
    "evaluate",
    "evaluate_node",
    "fault",
    "find_sizes",
    "first_failure",
    "is_sentinel",
    "is_small_vector",
    "is_wait",
    "register_rule",
    "sentinel_origin",
    "show_integer",
    "slice_bounds",
    "source_of",
    "substitute",
    "symbols_in",
    "symbols_of",
    "upper",
]
