"""New nodes, with arithmetic on sizes that is done at once where the sizes are numbers."""

from __future__ import annotations

from collections.abc import Callable, Sequence

import numpy as np
import onnx_ir as ir

from onnx_preflight.ops import AttributeValue, for_opset, takes_type

# A number, or an int64 scalar that is known at run time.
Size = int | ir.Value


class NodeList:
    """Collects nodes in order. They belong to no graph yet.

    Args:
        fresh: Gives a name that the model does not have, from a stem.
    """

    def __init__(self, opset: int, fresh: Callable[[str], str]) -> None:
        self.nodes: list[ir.Node] = []
        self._opset, self._fresh = opset, fresh
        self._constants: dict[int | tuple[int, ...], ir.Value] = {}

    def op(self, op_type: str, *operands: Size, **attributes: AttributeValue) -> ir.Value:
        values = [self.constant(x) if isinstance(x, int) else x for x in operands]
        inputs, kept = for_opset(op_type, self._opset, values, attributes, self.constant)
        output = ir.Value(name=self._fresh(f"pf_{op_type.lower()}"))
        self.nodes.append(ir.node(op_type, inputs, kept, outputs=[output], name=output.name))
        return output

    def constant(self, numbers: int | Sequence[int]) -> ir.Value:
        key = numbers if isinstance(numbers, int) else tuple(numbers)
        if key not in self._constants:
            self._constants[key] = self.op("Constant", value=ir.tensor(np.array(key, np.int64)))
        return self._constants[key]

    def vector(self, sizes: Sequence[Size]) -> ir.Value:
        numbers = [size for size in sizes if isinstance(size, int)]
        if len(numbers) == len(sizes):
            return self.constant(numbers)
        parts = [
            self.constant([size]) if isinstance(size, int) else self.op("Unsqueeze", size, axes=[0])
            for size in sizes
        ]
        return parts[0] if len(parts) == 1 else self.op("Concat", *parts, axis=0)

    def vector_with(self, numbers: Sequence[int], position: int, size: Size) -> ir.Value:
        """The numbers, with a size in place of the 0 at one position.

        A Concat would not do for a Reshape's target. ONNX Runtime's optimizer turns its one unknown
        size into -1, which fails on an empty tensor.
        """
        chosen = [int(at == position) for at in range(len(numbers))]
        if isinstance(size, int):
            return self.constant([x + size * is_chosen for x, is_chosen in zip(numbers, chosen)])
        return self.op("Add", self.op("Mul", size, self.constant(chosen)), self.constant(numbers))

    def dim(self, tensor: ir.Value, axis: int) -> ir.Value:
        return self.op("Gather", self.op("Shape", tensor), axis)

    def band(self, tensor: ir.Value, axis: int, start: Size, end: Size) -> ir.Value:
        return self.op("Slice", tensor, self.vector([start]), self.vector([end]), axes=[axis])

    def add(self, a: Size, b: Size) -> Size:
        if isinstance(a, int) and isinstance(b, int):
            return a + b
        return a if b == 0 else self.op("Add", a, b)

    def sub(self, a: Size, b: Size) -> Size:
        return self.add(a, -b) if isinstance(b, int) else self.op("Sub", a, b)

    def mul(self, a: Size, b: Size) -> Size:
        if isinstance(a, int) and isinstance(b, int):
            return a * b
        return a if b == 1 else self.op("Mul", a, b)

    def div(self, a: Size, b: int) -> Size:
        if isinstance(a, int):
            return a // b
        return a if b == 1 else self.op("Div", a, b)

    def min(self, a: Size, b: Size) -> Size:
        if isinstance(a, int) and isinstance(b, int):
            return min(a, b)
        if takes_type("Min", self._opset, ir.DataType.INT64):
            return self.op("Min", a, b)
        return self.op("Where", self.op("Less", a, b), a, b)

    def max(self, a: Size, b: Size) -> Size:
        if isinstance(a, int) and isinstance(b, int):
            return max(a, b)
        if takes_type("Max", self._opset, ir.DataType.INT64):
            return self.op("Max", a, b)
        return self.op("Where", self.op("Less", a, b), b, a)

    def if_equal(self, a: Size, b: Size, then: Size, otherwise: Size) -> Size:
        if isinstance(a, int) and isinstance(b, int):
            return then if a == b else otherwise
        return self.op("Where", self.op("Equal", a, b), then, otherwise)
