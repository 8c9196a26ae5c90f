"""The shapes that the runtime knows at load, which decide what may share a buffer."""

from __future__ import annotations

from typing import NamedTuple

from onnx_preflight.analysis import Int, Origin, Symbol
from onnx_preflight.dims import real_name
from onnx_preflight.memory.program import Step, Tensor

# Shape inference gives up on these unless the operands from this index on are constant.
_SIZED_BY = {"ConstantOfShape": 0, "Range": 0} | dict.fromkeys(
    ("Expand", "Pad", "Reshape", "Resize", "Slice", "Split", "Tile", "TopK"), 1
)
_WINDOWED = ("MaxPool", "AveragePool", "Pad", "Resize")  # and every kind of Conv

_Shape = tuple[int | str | None, ...]


class SizeKey(NamedTuple):
    """Equal for tensors that the runtime knows to be the same size."""

    bitwidth: int
    shape: _Shape


class KnownShapes:
    """What ONNX's shape inference finds. It has numbers and names, but no arithmetic."""

    def __init__(self) -> None:
        self._known: dict[Tensor, _Shape] = {}

    def note(self, tensor: Tensor, producer: Step | None) -> None:
        shape = _annotated(tensor)
        if producer is not None and (shape is None or None in shape):
            shape = self._inferred(tensor, producer)
        if shape is not None and None not in shape:
            self._known[tensor] = shape

    def key(self, tensor: Tensor) -> SizeKey | None:
        if tensor not in self._known or tensor.dtype is None or tensor.dtype.is_string():
            return None
        return SizeKey(tensor.dtype.bitwidth, self._known[tensor])

    def _inferred(self, tensor: Tensor, step: Step) -> _Shape | None:
        if tensor.fact.dims is None or not all(t.constant or t in self._known for t in step.reads):
            return None
        size_operands = step.inputs[_SIZED_BY.get(step.op, len(step.inputs)) :]
        if not all(t is None or t.constant for t in size_operands):
            return None
        # A window's axes are computed, so they lose their names even where the size stays.
        is_windowed = "Conv" in step.op or step.op in _WINDOWED
        if is_windowed and not all(isinstance(dim, int) for dim in tensor.dims[2:]):
            return None
        return tuple(map(_number_or_name, tensor.dims))


def _annotated(tensor: Tensor) -> _Shape | None:
    """The shape in the file. A tensor in blocked layout is the runtime's own, and has none."""
    if tensor.value.shape is None or tensor.channel_block > 1:
        return None
    return tuple(d if isinstance(d, int) and d >= 0 else real_name(d) for d in tensor.value.shape)


def _number_or_name(dim: Int) -> int | str | None:
    if isinstance(dim, int):
        return dim
    # `x:0` is our name for an axis that has none in the model.
    is_named = isinstance(dim, Symbol) and dim.origin is Origin.INPUT and ":" not in dim.name
    return str(dim) if is_named else None
