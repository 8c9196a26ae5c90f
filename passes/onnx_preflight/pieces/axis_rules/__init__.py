"""Which part of its operands each part of a node's result depends on."""

# Importing a family registers its rules.
from onnx_preflight.pieces.axis_rules import arithmetic, movement, windows  # noqa: F401
from onnx_preflight.pieces.axis_rules.arithmetic import is_by_element
from onnx_preflight.pieces.axis_rules.table import Dependence, Follow, dependence

__all__ = ["Dependence", "Follow", "dependence", "is_by_element"]
