"""OpenVINO, on the CPU."""

from __future__ import annotations

import onnx_ir as ir

from onnx_preflight.analysis import Analysis, Fact, Int, SliceBound, at_least
from onnx_preflight.targets import common_hazards, spotting
from onnx_preflight.targets.target import DRIVERS, Hazard, Target, needs_module

_MISSING_OPS = """
    Bernoulli BitCast CausalConvWithState CumProd DequantizePacked Det Expm1 GeGLU GroupedMatMul
    ImageDecoder LinearAttention Log1p LogCumSumExp MelWeightMatrix Optional OptionalGetElement
    OptionalHasElement Pack RegexFullMatch SequenceMap StringConcat StringNormalizer StringSplit
    SwiGLU TfIdfVectorizer Unpack
"""


def why_no_constant_node(fact: Fact) -> str | None:
    """Why no pass may write this value as a Constant node, whatever the target."""
    return "OpenVINO would read an empty Constant node as a scalar" if fact.count == 0 else None


def _reverses_to_a_computed_end(bound: SliceBound, dim: Int) -> bool:
    return bound.backward and not isinstance(bound.end, int) and not isinstance(dim, int)


def _is_an_empty_output(constant: ir.Node, facts: Analysis) -> bool:
    return any(value.is_graph_output() and facts[value].count == 0 for value in constant.outputs)


_HAZARDS = (
    *common_hazards.missing_ops("OpenVINO", _MISSING_OPS, classical_ops="Normalizer"),
    *common_hazards.beyond_plain_graphs("OpenVINO"),
    *common_hazards.narrowed_types("OpenVINO"),
    Hazard(
        name="unknown-rank",
        ops=("Reshape", "Squeeze", "Unsqueeze"),
        confirm=lambda node, facts: facts[node.outputs[0]].dims is None,
        message="OpenVINO refuses a {op} whose rank is not known before the run",
        certain=False,
        fix="Give it constant axes, or pin the dims with --dim.",
    ),
    Hazard(
        name="empty-constant",
        ops=("Constant",),
        confirm=_is_an_empty_output,
        message="OpenVINO reads an empty Constant as a scalar, and may refuse an If that gives it",
        certain=False,
        fix="Export it as ConstantOfShape. For a merged decoder, ship the two unmerged ones.",
    ),
    Hazard(
        name="abs-of-dims",
        ops=("Abs",),
        spot=lambda call: not all(at_least(x, 0) for x in call.sizes(0)),
        message="OpenVINO drops an Abs of dims, although this one's operand may be negative",
        certain=False,
        fix="Write it as Max(x, -x).",
    ),
    Hazard(
        name="maybe-cropping-pad",
        ops=("Pad",),
        spot=spotting.may_crop,
        message="at sizes where an amount of this Pad is negative, OpenVINO may give nothing",
        certain=False,
        rewrite="pad-then-slice",
    ),
    Hazard(
        name="computed-reversal",
        ops=("Slice",),
        spot=spotting.on_some_axis(_reverses_to_a_computed_end),
        message="OpenVINO may silently give nothing for a reversal whose end comes from a dim",
        certain=False,
        rewrite="slice-as-gather",
        fix="On a dynamic axis, that needs opset 11 or later.",
    ),
)

OPENVINO = Target(
    name="openvino",
    title="OpenVINO",
    hazards=_HAZARDS,
    backends={"CPU": DRIVERS / "openvino.py"},
    missing=needs_module("openvino", extra="openvino"),
    int32=True,
)
