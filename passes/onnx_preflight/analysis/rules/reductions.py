"""Ops that collapse axes."""

from __future__ import annotations

from collections.abc import Sequence

import onnx_ir as ir

from onnx_preflight.analysis.call import MICROSOFT, Call, register_rule
from onnx_preflight.analysis.facts import Fact
from onnx_preflight.ops import normalized, reduced_axes

_KINDS = ["L1", "L2", "LogSum", "LogSumExp", "Max", "Mean", "Min", "Prod", "Sum", "SumSquare"]


@register_rule(*(f"Reduce{kind}" for kind in _KINDS))
def _reduce(call: Call) -> Fact:
    axes = reduced_axes(call)
    return _collapsed(call, axes) if axes else call.result(call.fact().dims)


@register_rule("QLinearReduceMean", domain=MICROSOFT)
def _quantized_mean(call: Call) -> Fact:
    return _collapsed(call, call.ints_attr("axes") or range(len(call.shape())))


@register_rule("ArgMax", "ArgMin")
def _arg_extreme(call: Call) -> Fact:
    return _collapsed(call, (call.int_attr("axis", 0),), ir.DataType.INT64)


def _collapsed(call: Call, axes: Sequence[int], dtype: ir.DataType | None = None) -> Fact:
    dims = call.shape()
    gone = {normalized(axis, len(dims)) for axis in axes}
    if call.flag("keepdims", True):
        return call.result([1 if axis in gone else dim for axis, dim in enumerate(dims)], dtype)
    return call.result([dim for axis, dim in enumerate(dims) if axis not in gone], dtype)


@register_rule("GlobalAveragePool", "GlobalLpPool", "GlobalMaxPool")
@register_rule("QLinearGlobalAveragePool", domain=MICROSOFT)
def _global_pool(call: Call) -> Fact:
    dims = call.shape(min_rank=1)
    ones = (1,) * (len(dims) - 2)
    if call.flag("channels_last"):
        return call.result((dims[0], *ones, dims[-1]))
    return call.result((*dims[:2], *ones))
