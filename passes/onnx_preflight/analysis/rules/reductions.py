"""Ops that collapse axes."""

from __future__ import annotations

import onnx_ir as ir

from onnx_preflight.analysis.call import Call, normalized, register_rule
from onnx_preflight.analysis.facts import Fact
from onnx_preflight.analysis.rules.elementwise import MICROSOFT

_KINDS = ["L1", "L2", "LogSum", "LogSumExp", "Max", "Mean", "Min", "Prod", "Sum", "SumSquare"]


@register_rule(*(f"Reduce{kind}" for kind in _KINDS))
def _reduce(call: Call) -> Fact:
    axes = () if call.fact(1).count == 0 else call.ints(1, "axes")
    if not axes and call.attr("noop_with_empty_axes", 0):
        return call.result(call.fact().dims)
    return _collapsed(call, axes or tuple(range(len(call.shape()))))


@register_rule("ArgMax", "ArgMin")
def _arg_extreme(call: Call) -> Fact:
    return _collapsed(call, (call.attr("axis", 0),), ir.DataType.INT64)


def _collapsed(call: Call, axes: tuple[int, ...], dtype: ir.DataType | None = None) -> Fact:
    dims = call.shape()
    gone = {normalized(axis, len(dims)) for axis in axes}
    if call.attr("keepdims", 1):
        return call.result([1 if axis in gone else dim for axis, dim in enumerate(dims)], dtype)
    return call.result([dim for axis, dim in enumerate(dims) if axis not in gone], dtype)


@register_rule("GlobalAveragePool", "GlobalLpPool", "GlobalMaxPool")
@register_rule("QLinearGlobalAveragePool", domain=MICROSOFT)
def _global_pool(call: Call) -> Fact:
    dims = call.shape()
    ones = (1,) * (len(dims) - 2)
    if call.attr("channels_last", 0):
        return call.result((dims[0], *ones, dims[-1]))
    return call.result((*dims[:2], *ones))
