"""The CPU kernels that overwrite an input, and those that copy their weights."""

from __future__ import annotations

import onnx_ir as ir

from onnx_preflight.memory.program import ProgramStep, Tensor

# The input that a kernel may overwrite with its result. Binary arithmetic never does.
IN_PLACE = {"ConvSum": 3} | dict.fromkeys(
    {"Cast", "Celu", "Clip", "Elu", "HardSigmoid", "LeakyRelu", "LogSoftmax", "Relu", "Selu"}
    | {"Sigmoid", "Softmax", "Softplus", "Softsign", "Tanh", "ThresholdedRelu"},
    0,
)

# The constant inputs that a kernel copies into a layout of its own at load.
_MATRIX_PRODUCTS = ("MatMul", "FusedMatMul", "Gemm", "MatMulInteger", "MatMulIntegerToFloat")
_PACKED = dict.fromkeys(_MATRIX_PRODUCTS, (1,)) | {
    "Attention": (1,),
    "ConvTranspose": (1,),
    "DynamicQuantizeLSTM": (1, 2),
    "DynamicQuantizeMatMul": (1,),
    "FusedGemm": (1,),
    "GRU": (1, 2),
    "LSTM": (1, 2),
    "MatMulNBits": (1,),
    "QAttention": (1,),
    "QConv": (1,),
    "QGemm": (1, 3),
    "QLinearConv": (3,),
    "QLinearMatMul": (3,),
    "QMatMul": (1,),
}


def packed_weights(step: ProgramStep) -> list[Tensor]:
    operands = (step.input(index) for index in _PACKED.get(kernel_of(step), ()))
    weights = [tensor for tensor in operands if tensor is not None and tensor.constant]
    if kernel_of(step) in _MATRIX_PRODUCTS:
        weights = [weight for weight in weights if len(weight.dims) == 2]
    return [weight for weight in weights if weight.dtype is not ir.DataType.DOUBLE]


def kernel_of(step: ProgramStep) -> str:
    return step.op.removeprefix("com.microsoft.")
