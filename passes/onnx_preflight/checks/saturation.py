"""Products of uint8 and int8 that clip on x86 processors without VNNI.

There the kernel adds two products in 16 bits. With weights within ±64, as `reduce_range` makes
them, 2 * 255 * 64 = 32,640 still fits.
"""

from __future__ import annotations

import math
from collections.abc import Iterator

import numpy as np
import onnx_ir as ir
from numpy.typing import NDArray

from onnx_preflight.analysis import Analysis, behind_moves
from onnx_preflight.checks.findings import Entry, Kind, warning
from onnx_preflight.graph import constant_tensor, producer_of
from onnx_preflight.storage import chunks_of, in_pieces

_SAFE_WEIGHT = 64
_PIECE_BYTES = 1 << 18
_KERNEL_DOMAINS = ("", "com.microsoft")
# The places of the weights. ConvInteger is missing since its kernel adds in 32 bits.
_INTEGER_OPS = {
    "MatMulInteger": (1,),
    "MatMulIntegerToFloat": (1,),
    "QAttention": (1,),
    "QGemm": (3,),
    "QLinearConv": (3,),
    "QLinearMatMul": (3,),
}
_DYNAMIC_OPS = {"DynamicQuantizeLSTM": (1, 2), "DynamicQuantizeMatMul": (1,)}  # always to uint8
_MESSAGE = (
    "it multiplies uint8 activations by full-range int8 weights; on x86 without VNNI, "
    "each pair of products saturates at 16 bits"
)
_FIX = (
    "Quantize with reduce_range=True, or with uint8 weights. If the model never runs on such a "
    "processor, give --ignore int8-saturation."
)


def saturating_products(facts: Analysis) -> Iterator[Entry]:
    for node in facts.running_nodes():
        weights = _factors_of_uint8(node, facts)
        if weights and not _is_depthwise(node, weights[0], facts):
            if any(_is_full_range(weight, facts) for weight in weights):
                is_signed = facts[_dequantized(_input(node, 0))].dtype == ir.DataType.INT8
                why = " (ONNX Runtime turns int8 activations into uint8 there)" * is_signed
                yield warning(node, Kind.INT8_SATURATION, _MESSAGE + why, _FIX)


def _factors_of_uint8(node: ir.Node, facts: Analysis) -> list[ir.Value | None]:
    """What the node multiplies uint8 activations by, once ONNX Runtime has fused it."""
    if node.domain not in _KERNEL_DOMAINS:
        return []
    if node.op_type in _DYNAMIC_OPS:
        return [_input(node, index) for index in _DYNAMIC_OPS[node.op_type]]
    if node.op_type in _INTEGER_OPS and facts[_input(node, 0)].dtype == ir.DataType.UINT8:
        return [_input(node, index) for index in _INTEGER_OPS[node.op_type]]
    if node.op_type not in ("MatMul", "Gemm", "Conv"):
        return []
    activation, weight = _dequantized(_input(node, 0)), _dequantized(_input(node, 1))
    dtype = facts[activation].dtype
    becomes_uint8 = dtype == ir.DataType.INT8 and _made_by(activation, "QuantizeLinear")
    is_fused = node.op_type != "Conv" or _is_quantized_next(node.outputs[0])
    return [weight] if is_fused and (dtype == ir.DataType.UINT8 or becomes_uint8) else []


def _input(node: ir.Node, index: int) -> ir.Value | None:
    return node.inputs[index] if index < len(node.inputs) else None


def _made_by(value: ir.Value | None, op_type: str) -> ir.Node | None:
    node = producer_of(behind_moves(value)[0])
    return node if node and node.op_type == op_type and node.domain in _KERNEL_DOMAINS else None


def _dequantized(value: ir.Value | None) -> ir.Value | None:
    node = _made_by(value, "DequantizeLinear")
    return None if node is None else _input(node, 0)


def _is_quantized_next(value: ir.Value) -> bool:
    clipped = [n.outputs[0] for n in value.consumers() if n.op_type in ("Relu", "Clip")]
    return any(n.op_type == "QuantizeLinear" for v in (value, *clipped) for n in v.consumers())


def _is_depthwise(node: ir.Node, weight: ir.Value | None, facts: Analysis) -> bool:
    """Such a convolution has a kernel of its own, which adds in 32 bits."""
    groups = facts.call(node).attr("group", 1) if node.op_type.endswith("Conv") else None
    return (facts[weight].dims or ())[:2] == (groups, 1)


def _is_full_range(weight: ir.Value | None, facts: Analysis) -> bool:
    if facts[weight].dtype != ir.DataType.INT8:
        return False
    quantize = _made_by(weight, "QuantizeLinear")  # as training with fake quantization leaves it
    pieces = _elements(_stored(weight)) if quantize is None else _quantized(quantize, facts)
    return any(piece.min() < -_SAFE_WEIGHT or piece.max() > _SAFE_WEIGHT for piece in pieces)


def _stored(value: ir.Value | None) -> ir.TensorProtocol | None:
    source = behind_moves(value)[0]
    if source is None:
        return None
    node = source.producer()
    return source.const_value if node is None else constant_tensor(node)


def _elements(tensor: ir.TensorProtocol | None) -> Iterator[NDArray[np.number]]:
    if tensor is not None:
        for piece in in_pieces(chunks_of(tensor), _PIECE_BYTES):
            yield np.frombuffer(piece, tensor.dtype.numpy())


def _quantized(node: ir.Node, facts: Analysis) -> Iterator[NDArray[np.number]]:
    """What a QuantizeLinear makes of a stored weight, with one scale or one for each channel."""
    weight, scale, zero = (_stored(_input(node, index)) for index in range(3))
    if weight is None or scale is None or len(scale.shape) > 1 or not scale.size:
        return
    axis, is_moved = facts.call(node).attr("axis", 1), behind_moves(_input(node, 0))[1]
    if scale.size > 1 and is_moved:
        return
    stride = math.prod(weight.shape.numpy()[axis:][1:]) if scale.size > 1 else 1
    scales = scale.numpy().astype(np.float32).ravel()
    zeros = np.resize(0 if zero is None else zero.numpy(), scale.size)
    start = 0
    for piece in _elements(weight):
        channels = np.arange(start, start + piece.size) // stride % scale.size
        with np.errstate(all="ignore"):
            numbers = np.rint(piece / scales[channels]) + zeros[channels]
        yield numbers
        start += piece.size
