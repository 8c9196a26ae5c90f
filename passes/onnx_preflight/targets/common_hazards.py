"""Kinds of hazard that most runtimes have, as functions of the runtime's name."""

from __future__ import annotations

import onnx_ir as ir

from onnx_preflight.analysis import Analysis, Call
from onnx_preflight.dims import INT32_MAX
from onnx_preflight.graph import is_op
from onnx_preflight.targets.target import Hazard

_CLASSICAL = "ai.onnx.ml"
_ONNX_RUNTIME_DOMAINS = ("com.microsoft", "ai.onnx.contrib")
_FIRST_OPSET_WITH_DEFAULTS = 9  # it came with IR version 4; before, every weight is an input too


def missing_ops(title: str, names: str, *, classical_ops: str = "") -> tuple[Hazard, ...]:
    """The standard ops of these names, and all of `ai.onnx.ml` but `classical_ops`."""
    return (
        Hazard(
            name="missing-op",
            ops=tuple(names.split()),
            message=f"{title} has no {{op}}",
            fix="Export the model without it, or compute it outside.",
        ),
        Hazard(
            name="classical-op",
            spot=lambda call: (
                call.node.domain == _CLASSICAL and call.node.op_type not in classical_ops.split()
            ),
            message=f"{title} has no {{op}}",
            fix="Export the model without it. For ZipMap, give skl2onnx `zipmap=False`.",
        ),
    )


def default_inputs(title: str) -> Hazard:
    return Hazard(
        name="default-input",
        spot=_reads_a_default,
        message=f"it reads an input that has a default, which {title} takes for a constant",
        certain=False,
        fix="If callers feed that input, export it without a default.",
    )


def beyond_plain_graphs(title: str) -> tuple[Hazard, ...]:
    """The hazards of a runtime that takes one graph of standard ops, with fixed weights."""
    return (
        Hazard(
            name="contributed-op",
            spot=lambda call: call.node.domain in _ONNX_RUNTIME_DOMAINS,
            message=f"{{op}} is outside the default domain, of which {title} has only a few ops",
            certain=False,
            fix="Start from the export, before ONNX Runtime's optimizer or quantizer.",
        ),
        Hazard(
            name="function",
            spot=lambda call: call.node.domain not in ("", _CLASSICAL, *_ONNX_RUNTIME_DOMAINS),
            message=f"{title} may not know {{op}}, which is a function or a custom op",
            certain=False,
            rewrite="inline-functions",
            fix="It inlines functions; a custom op needs a kernel there.",
        ),
        default_inputs(title),
    )


def narrowed_types(title: str) -> tuple[Hazard, ...]:
    """The hazards of a runtime that computes in float32 and int32."""
    return (
        Hazard(
            name="double",
            spot=lambda call: call.dtype() == ir.DataType.DOUBLE and call.node.op_type != "Shape",
            message=f"{title} has the float64 that this {{op}} reads as float32",
            certain=False,
            fix="Make sure that float32 has the range and the precision.",
        ),
        Hazard(
            name="wide-integer",
            confirm=_has_a_wide_integer,
            message=f"{title} narrows integers to int32, and this {{op}} has a larger one",
            certain=False,
            fix="Keep the model's integers within int32.",
        ),
        Hazard(
            name="float16",
            ops=("Cast",),
            spot=_rounds_to_float16,
            message=f"on the CPU {title} may keep float32 here, and not round to float16",
            certain=False,
            fix="Do not rely on the rounding or the overflow.",
        ),
    )


def _reads_a_default(call: Call) -> bool:
    return (
        any(
            value is not None and value.is_initializer() and value.is_graph_input()
            for value in call.node.inputs
        )
        and call.opset >= _FIRST_OPSET_WITH_DEFAULTS
    )


def _has_a_wide_integer(node: ir.Node, facts: Analysis) -> bool:
    """Whether arithmetic or an output exceeds int32. In a Slice, that only means "no limit"."""
    values = [value for value in node.outputs if value.is_graph_output()]
    if is_op(node, "Add", "Div", "Equal", "Greater", "Less", "Mod", "Mul", "Pow", "Sub"):
        values += filter(None, node.inputs)
    numbers = (x for value in values for x in facts[value].elements or ())
    return any(isinstance(x, int) and not -INT32_MAX - 1 <= x <= INT32_MAX for x in numbers)


def _rounds_to_float16(call: Call) -> bool:
    return call.dtype() == ir.DataType.FLOAT and call.dtype_attr("to") == ir.DataType.FLOAT16
