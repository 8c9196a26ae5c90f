"""Making a model fit a memory budget, with the same bits."""

from onnx_preflight.budget.fitting import Attempt, fit
from onnx_preflight.budget.limits import Limits, data_bounds
from onnx_preflight.budget.report import BudgetError, BudgetReport

__all__ = ["Attempt", "BudgetError", "BudgetReport", "Limits", "data_bounds", "fit"]
