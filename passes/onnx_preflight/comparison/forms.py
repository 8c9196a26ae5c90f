"""The forms in which a model stores a real value: a narrow float, or integers on a grid."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import numpy as np
import onnx_ir as ir

from onnx_preflight.comparison.sums import Array, widened
from onnx_preflight.graph import constant_tensor, is_op
from onnx_preflight.verification import as_array, is_float

_GRID_OPS = ("QuantizeLinear", "DequantizeLinear")  # in the standard's domain or Microsoft's


@dataclass(frozen=True)
class NarrowFloat:
    """fp16 or bf16."""

    dtype: ir.DataType

    def encode(self, real: Array) -> Array:
        """The nearest finite values, or the same infinite ones."""
        limit = float(self.dtype.max)
        return self._rounded(np.where(np.isinf(real), real, np.clip(real, -limit, limit)))

    def stored(self, real: Array) -> Array:
        return widened(self._rounded(real))

    def _rounded(self, real: Array) -> Array:
        with np.errstate(over="ignore"):
            if self.dtype == ir.DataType.FLOAT16:
                # NumPy is many times slower where it has to round a subnormal, as in attention.
                real = np.where(np.abs(real) < 2**-14, np.rint(real * 2**24) * 2**-24, real)
            return real.astype(self.dtype.numpy())


@dataclass(frozen=True)
class Grid:
    """The real values `(q - zero) * step`, for the integers `q` of a type."""

    step: Array
    zero: Array
    dtype: ir.DataType

    def encode(self, real: Array) -> Array:
        with np.errstate(all="ignore"):
            steps = np.nan_to_num(np.rint(real / self.step) + self.zero)
        return np.asarray(np.clip(steps, self.dtype.min, self.dtype.max)).astype(self.dtype.numpy())

    def decode(self, data: Array) -> Array:
        return np.asarray((widened(data) - self.zero) * self.step)

    def stored(self, real: Array) -> Array:
        return self.decode(self.encode(real))

    @property
    def ends(self) -> tuple[Array, Array]:
        return (self.dtype.min - self.zero) * self.step, (self.dtype.max - self.zero) * self.step


Form = NarrowFloat | Grid


def is_conversion(node: ir.Node | None) -> bool:
    """Whether the node passes its first input on, at most in another form."""
    if node is not None and is_op(node, "Cast"):
        return ir.DataType(node.attributes["to"].as_int()).is_floating_point()
    return node is not None and (is_op(node, "Identity") or node.op_type in _GRID_OPS)


def behind_conversions(value: ir.Value) -> list[ir.Value]:
    """The value, and those that it was converted from, back to the one that was computed."""
    chain = [value]
    while (node := chain[-1].producer()) and is_conversion(node) and node.inputs[0] is not None:
        chain.append(node.inputs[0])
    return chain


def is_quantized(node: ir.Node) -> bool:
    words = ("uantize", "QLinear", "Integer", "NBits", "Bnb4", "QGemm", "QAttention")
    return any(word in node.op_type for word in words)


def constant_data(value: ir.Value | None) -> Array | None:
    """The data of an initializer or of a Constant node."""
    if value is None:
        return None
    producer = value.producer()
    tensor = value.const_value if producer is None else constant_tensor(producer)
    return None if tensor is None else as_array(tensor)


def narrow_float(dtype: np.dtype[Any]) -> NarrowFloat | None:
    is_narrow = dtype.name in ("float16", "bfloat16")
    return NarrowFloat(ir.DataType.from_numpy(dtype)) if is_narrow else None


def form_of(value: ir.Value, dtype: np.dtype[Any], shape: tuple[int, ...]) -> Form | None:
    """How data of this type holds a real value. The grid of integers is that of a reader."""
    if is_float(np.empty(0, dtype)) or dtype.itemsize > 2 or dtype.kind == "b":
        return narrow_float(dtype)
    for reader, index in value.uses():
        if reader.op_type == "DequantizeLinear" or reader.op_type.startswith(("QLinear", "QGemm")):
            step, zero, *_ = *map(constant_data, reader.inputs[index + 1 : index + 3]), None, None
            if step is None or not is_float(step) or step.ndim > 1:
                continue
            along = [1] * len(shape)
            if step.size > 1:
                along[reader.attributes.get_int("axis", 1) or 0] = -1
            zero = np.zeros(step.shape) if zero is None else zero
            step, zero = (widened(each).reshape(along) for each in (step, zero))
            return Grid(step, zero, ir.DataType.from_numpy(dtype))
    return None


def dynamic_grid(real: Array) -> Grid:
    """The grid that dynamic quantization gives these values."""
    low, high = min(float(real.min()), 0), max(float(real.max()), 0)
    step = (high - low) / 255 or 1.0
    return Grid(np.array([step]), np.rint([-low / step]), ir.DataType.UINT8)
