"""Making a model fit a memory budget, with the same bits."""

from onnx_preflight.budget.fitting import fit
from onnx_preflight.budget.limits import Limits, data_bounds
from onnx_preflight.budget.report import BudgetError, BudgetReport

__all__ = ["BudgetError", "BudgetReport", "Limits", "data_bounds", "fit"]
