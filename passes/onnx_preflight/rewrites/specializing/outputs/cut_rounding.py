"""Whether a node gives the same bits on cut operands. A kernel may round by its data's size."""

from __future__ import annotations

import math
from collections.abc import Hashable, Mapping
from typing import Any

import numpy as np
import onnx_ir as ir
from numpy.typing import NDArray

from onnx_preflight import storage
from onnx_preflight.analysis import Analysis, can_evaluate, evaluate, symbols_of
from onnx_preflight.conditions import AxisPart
from onnx_preflight.graph import stored_tensor
from onnx_preflight.runtime import MachineError, RunError, Runtime
from onnx_preflight.sizes import find_sizes, input_ranges

_OTHER_SIZES = (1, 3)  # for the dims that are not cut
_LENGTHS = (1, 2, 3, 37)  # and those beside the cut's ends
_ENOUGH_ELEMENTS = 512  # at each size, to see a kernel that rounds only a few differently
_MOST_DRAWS = 8
_MOST_ELEMENTS = 2**28

_Shapes = dict[int, tuple[int, ...]]  # by the operand's index


class CutRounding:
    """Runs single nodes whole and cut, on random data. Nodes that are alike are run once."""

    def __init__(self, model: ir.Model, facts: Analysis, runtime: Runtime) -> None:
        self._model, self._facts, self._runtime = model, facts, runtime
        self._verdicts: dict[Hashable, bool] = {}
        self._rng = np.random.default_rng(0)
        free = input_ranges(facts, least=1)
        wishes = (dict.fromkeys(free, size) for size in _OTHER_SIZES)
        self._sizes = [find_sizes(facts.requirements, wish, free) or wish for wish in wishes]

    def is_exact(self, node: ir.Node, axis: int, axes: Mapping[int, int], cut: AxisPart) -> bool:
        """`axis` is that of the result, and `axes` are those of the operands that are cut."""
        if can_evaluate(node):  # such an op has one right answer
            return True
        operands = {index: self._facts[value] for index, value in enumerate(node.inputs) if value}
        if any(fact.dims is None or fact.dtype is None for fact in operands.values()):
            return False
        length = (self._facts[node.outputs[0]].dims or ())[axis]
        beside = {abs(end or 0) + more for end in (cut.start, cut.stop) for more in (1, 2, 3)}
        lengths = (length,) if isinstance(length, int) else tuple(sorted({*_LENGTHS, *beside}))
        for sizes in self._sizes:
            shapes = {index: _at(fact.dims or (), sizes) for index, fact in operands.items()}
            known = [(fact.dtype, fact.constant) for fact in operands.values()]
            key = repr((node.op_identifier(), node.attributes, known, shapes, axes, cut, lengths))
            if key not in self._verdicts:
                try:
                    self._load(node, shapes, axes)
                    self._verdicts[key] = all(
                        self._agree(node, _resized(shapes, axes, each), axis, axes, cut)
                        for each in lengths
                    )
                except (RunError, MachineError):
                    self._verdicts[key] = False
            if not self._verdicts[key]:
                return False
        return True

    def _load(self, node: ir.Node, shapes: _Shapes, axes: Mapping[int, int]) -> None:
        """A model of the node alone, whose inputs are the operands to cut."""
        operands: dict[int, ir.Value] = {}
        for index, shape in shapes.items():
            fact = self._facts[node.inputs[index]]
            operands[index] = operand = ir.val(f"x{index}", fact.dtype)
            if index in axes:
                continue
            if (tensor := stored_tensor(node.inputs[index], self._model)) is not None:
                operand.const_value = tensor
            elif fact.constant is not None and fact.dtype is not None:
                array = np.array(fact.constant, fact.dtype.numpy())
                operand.const_value = ir.tensor(array.reshape(shape))
            else:
                operand.const_value = ir.tensor(self._random(node.inputs[index], shape))
        inputs = [operands.get(index) for index in range(len(node.inputs))]
        result = ir.val("y", self._facts[node.outputs[0]].dtype)
        graph = ir.Graph(
            [operands[index] for index in axes],
            [result],
            nodes=[
                ir.Node(
                    node.domain, node.op_type, inputs, node.attributes.values(), outputs=[result]
                )
            ],
            initializers=[value for index, value in operands.items() if index not in axes],
            opset_imports=self._model.opset_imports,
            name="node",
        )
        path = self._runtime.scratch / "node.onnx"
        storage.save(ir.Model(graph, ir_version=max(self._model.ir_version, 4)), path)
        self._runtime.load(path)

    def _agree(
        self, node: ir.Node, shapes: _Shapes, axis: int, axes: Mapping[int, int], cut: AxisPart
    ) -> bool:
        compared = 0
        for _ in range(_MOST_DRAWS):
            whole = {index: self._random(node.inputs[index], shapes[index]) for index in axes}
            parts = {index: _cut(array, axes[index], cut) for index, array in whole.items()}
            if all(parts[index].shape == shapes[index] for index in axes):
                break  # the cut keeps everything
            expected, found = _cut(self._run(whole), axis, cut), self._run(parts)
            if expected.shape != found.shape or expected.tobytes() != found.tobytes():
                return False
            compared += found.size or _ENOUGH_ELEMENTS
            if compared >= _ENOUGH_ELEMENTS:
                break
        return True

    def _run(self, operands: Mapping[int, NDArray[Any]]) -> NDArray[Any]:
        return np.asarray(self._runtime.run({f"x{i}": x for i, x in operands.items()})["y"])

    def _random(self, value: ir.Value | None, shape: tuple[int, ...]) -> NDArray[Any]:
        """Floats are positive, so that a Log or a Sqrt gives numbers. Integers may be indices."""
        dtype = self._facts[value].dtype or ir.DataType.FLOAT
        if math.prod(shape) > _MOST_ELEMENTS or dtype == ir.DataType.STRING:
            raise RunError("no operand can be made up")
        if dtype.is_floating_point():
            data: NDArray[Any] = self._rng.random(shape, np.float32) * 3 + 0.01
        else:
            data = self._rng.integers(0, 2, shape, np.uint8)
        return np.asarray(data).astype(dtype.numpy(), copy=False)


def _at(dims: tuple[Any, ...], sizes: Mapping[str, int]) -> tuple[int, ...]:
    """Lengths that depend on data get a small size too."""
    others = {each.name: min(max(each.lo, 3), each.hi) for each in symbols_of(dims)}
    return tuple(max(evaluate(dim, {**others, **sizes}), 1) for dim in dims)


def _resized(shapes: _Shapes, axes: Mapping[int, int], length: int) -> _Shapes:
    return {i: (*shapes[i][:axis], length, *shapes[i][axis + 1 :]) for i, axis in axes.items()}


def _cut(array: NDArray[Any], axis: int, cut: AxisPart) -> NDArray[Any]:
    return np.take(array, np.array(cut.of(array.shape[axis]), np.intp), axis)
