"""MNN, on the CPU."""

from __future__ import annotations

import onnx_ir as ir

from onnx_preflight.analysis import Analysis, Call, Int, SliceBound, at_least
from onnx_preflight.graph import is_op, upstream
from onnx_preflight.targets import common_hazards, spotting
from onnx_preflight.targets.target import DRIVERS, Hazard, Target, needs_module

_MISSING_OPS = """
    AffineGrid Attention Bernoulli BitCast BitwiseAnd BitwiseNot BitwiseOr BitwiseXor
    BlackmanWindow CausalConvWithState CenterCropPad Col2Im ConvInteger CumProd DFT DeformConv
    DequantizePacked GeGLU GroupNormalization GroupedMatMul HammingWindow HannWindow Hardmax
    ImageDecoder IsInf IsNaN LinearAttention LogCumSumExp MatMulInteger MelWeightMatrix Mish
    Optional OptionalGetElement OptionalHasElement Pack QLinearConv QLinearMatMul RMSNormalization
    RegexFullMatch RotaryEmbedding Scan SequenceMap StringConcat StringNormalizer StringSplit
    SwiGLU Swish TensorScatter TfIdfVectorizer Unpack
"""


def _may_stride_from_past_the_end(bound: SliceBound, dim: Int) -> bool:
    return at_least(bound.step, 2) and at_least(bound.start, 2) and not at_least(dim, bound.start)


def _crops_an_end(call: Call) -> bool:
    pads = call.vector("pads")
    return any(isinstance(amount, int) and amount < 0 for amount in pads[len(pads) // 2 :])


def _may_crop(call: Call) -> bool:
    """A crop at the front alone is sometimes right."""
    return spotting.may_crop(call) or (spotting.crops(call) and not _crops_an_end(call))


def _starts_with_a_boxed_number(call: Call) -> bool:
    return (
        len(call.inputs) == 2
        and call.fact().count == 1
        and 2 <= len(call.shape()) <= len(call.shape(1))
    )


def _follows_a_conv(node: ir.Node, facts: Analysis) -> bool:
    return any(is_op(each, "Conv", "ConvTranspose") for each in upstream(node.inputs[1:]))


def _may_look_like_one_step(call: Call) -> bool:
    """The converter takes each dynamic dim for 1, and unrolls what then has a single step."""
    steps = call.shape(rank=3)[0]
    return not isinstance(steps, int) and call.str_attr("direction", "forward") == "forward"


def _has_stored_recurrence(node: ir.Node, facts: Analysis) -> bool:
    feeders = upstream(node.inputs[2:3])
    read = [node.inputs[2], *(value for each in feeders for value in each.inputs)]
    return all(v is None or v.producer() is not None or v.is_initializer() for v in read)


def _has_rare_option(call: Call) -> bool:
    is_reversed = call.str_attr("direction", "forward") == "reverse"
    return is_reversed or call.has_attr("clip") or call.flag("input_forget") or call.has(7)


_HAZARDS = (
    *common_hazards.missing_ops("MNN", _MISSING_OPS),
    *common_hazards.beyond_plain_graphs("MNN"),
    *common_hazards.narrowed_types("MNN"),
    Hazard(
        name="cropping-pad",
        ops=("Pad",),
        spot=_crops_an_end,
        message="MNN silently gives wrong values for a Pad with a negative amount",
        rewrite="pad-then-slice",
    ),
    Hazard(
        name="maybe-cropping-pad",
        ops=("Pad",),
        spot=_may_crop,
        message="where an amount of this Pad is negative, MNN may be wrong or crash",
        certain=False,
        rewrite="pad-then-slice",
    ),
    Hazard(
        name="boxed-number",
        ops=("Add", "Div", "Mul", "Sub"),
        spot=_starts_with_a_boxed_number,
        confirm=_follows_a_conv,
        message="after a Conv, MNN may silently miscompute a {op} whose first operand is [[[n]]]",
        certain=False,
        rewrite="scalar-operands",
    ),
    Hazard(
        name="one-step-lstm",
        ops=("LSTM",),
        spot=lambda call: call.has(6) and _may_look_like_one_step(call),
        confirm=_has_stored_recurrence,
        message="MNN may take the steps of an LSTM with initial states for a batch, if their "
        "number is dynamic",
        certain=False,
        rewrite="late-lstm-weights",
    ),
    Hazard(
        name="one-step-gru",
        ops=("GRU",),
        spot=_may_look_like_one_step,
        message="MNN may run a GRU for one step only, if the number of steps is dynamic",
        certain=False,
        fix="Pin that dim with --dim.",
    ),
    Hazard(
        name="lstm-outputs",
        ops=("LSTM",),
        spot=lambda call: sum(bool(value.name) for value in call.node.outputs) < 3,
        message="MNN's converter may crash on an LSTM that leaves out an output",
        certain=False,
        rewrite="lstm-outputs",
    ),
    Hazard(
        name="lstm-option",
        ops=("LSTM",),
        spot=_has_rare_option,
        message="MNN ignores or refuses an LSTM's clip, input_forget, peepholes and reverse "
        "direction",
        certain=False,
        fix="Export it without them.",
    ),
    Hazard(
        name="pad-value",
        ops=("Pad",),
        spot=lambda call: call.attr("value", 0.0) != 0,
        message="before opset 11, MNN may ignore the value that a Pad fills with",
        certain=False,
        fix="Export at opset 11 or later.",
    ),
    Hazard(
        name="quantized",
        ops=("QuantizeLinear",),
        message="MNN may refuse a QuantizeLinear, or give other values for it",
        certain=False,
        fix="Start from the float model, and quantize it with MNN's own tools.",
    ),
    Hazard(
        name="lone-conv",
        ops=("Conv",),
        spot=lambda call: len(call.shape(1)) == 3,
        confirm=lambda node, facts: len(node.graph or ()) == 1,
        message="MNN gives the result an axis too many if a 1-D Conv is the only node",
        fix="Drop the last axis of the result.",
    ),
    Hazard(
        name="start-before-the-axis",
        ops=("Slice",),
        spot=spotting.on_some_axis(spotting.may_start_before_the_axis),
        message="MNN takes too little where the axis is shorter than a negative start reaches",
        certain=False,
        rewrite="slice-as-gather",
        fix="On a dynamic axis, that needs opset 11 or later.",
    ),
    Hazard(
        name="stride-past-the-end",
        ops=("Slice",),
        spot=spotting.on_some_axis(_may_stride_from_past_the_end),
        message="where a strided Slice starts past the end of its axis, MNN gives one element",
        certain=False,
        rewrite="slice-as-gather",
        fix="On a dynamic axis, that needs opset 11 or later.",
    ),
)

MNN = Target(
    name="mnn",
    title="MNN",
    hazards=_HAZARDS,
    backends={"CPU": DRIVERS / "mnn.py"},
    missing=needs_module("MNN", extra="mnn"),
    int32=True,
    single_file=True,
    precision=1e-2,  # a Sigmoid near 0 is off by half a percent
)
