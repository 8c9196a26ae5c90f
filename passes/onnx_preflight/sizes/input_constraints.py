"""What the analysis knows about sizes. It only chooses inputs; it never judges a result."""

from __future__ import annotations

import contextlib
import logging
import math
from collections.abc import Collection, Mapping, Sequence
from functools import cached_property
from typing import Any

import onnx_ir as ir

from onnx_preflight.analysis import (
    Analysis,
    Call,
    Fact,
    Int,
    Requirement,
    Unknown,
    analyze,
    evaluate,
    symbols_of,
)
from onnx_preflight.dims import InputAxis, dim_names, dynamic_axes, input_axes
from onnx_preflight.graph import callable_inputs, is_op, label, live_nodes, stored_tensor
from onnx_preflight.ops import pad_amounts, pad_mode
from onnx_preflight.sizes.nearest import distinct_requirements

Sizes = dict[str, int]


class InputConstraints:
    """The sizes of the values of a model whose functions have been inlined."""

    def __init__(self, model: ir.Model) -> None:
        self.model = model
        self.ports = {str(value.name): value for value in callable_inputs(self.model)}
        self._declared = dim_names(model)

    @cached_property
    def dynamic_axes(self) -> Sequence[InputAxis]:
        return self._analysis.input_axes if self._analysis else dynamic_axes(self.model)

    @cached_property
    def twins(self) -> dict[str, str]:
        """A twin is an axis with the declared name of an earlier one. This maps it to that name."""
        named = (axis for axis in self.dynamic_axes if axis.dim != axis.declared)
        return {axis.dim: axis.declared for axis in named if axis.declared}

    @cached_property
    def axes(self) -> dict[str, tuple[int | str, ...]]:
        """The dims of each required input. One of unknown rank has the single dim `input:*`."""
        axes_of = self._analysis.axes_of if self._analysis else input_axes
        return {
            name: (f"{name}:*",) if (axes := axes_of(port)) is None else axes
            for name, port in self.ports.items()
            if not port.is_initializer()
        }

    @cached_property
    def loose_scalars(self) -> list[str]:
        """The inputs that are declared as scalars, which the runtime does not check."""
        tensors = (n for n, port in self.ports.items() if isinstance(port.type, ir.TensorType))
        return [name for name in tensors if self.axes.get(name) == ()]

    def may_run(self, sizes: Sizes) -> bool:
        """Whether these sizes meet every requirement that depends on them alone."""
        sizes = self.with_twins(sizes)
        return all(_holds(requirement, sizes) for requirement in self.requirements)

    @cached_property
    def live(self) -> set[ir.Node]:
        return live_nodes(self.model)

    @property
    def expression_names(self) -> dict[str, Int]:
        """What the dims with names such as `P + T` mean."""
        return self._analysis.expression_names if self._analysis else {}

    def with_twins(self, sizes: Sizes) -> Sizes:
        """A twin that has no size of its own gets that of its name."""
        return {twin: sizes[name] for twin, name in self.twins.items() if name in sizes} | sizes

    @cached_property
    def _analysis(self) -> Analysis | None:
        try:
            return analyze(self.model).with_declared_ranks()
        except Exception:  # a broken model must still get its verdict from the runtime
            logging.getLogger("onnx_preflight").debug("no analysis", exc_info=True)
            return None

    def fact(self, value: ir.Value | None) -> Fact:
        if value is not None and self._analysis is not None:
            with contextlib.suppress(KeyError):
                return self._analysis[value]
        return Fact()

    def call(self, node: ir.Node) -> Call:
        """A node with the facts about its inputs. Raises `Unknown` if it was not analyzed."""
        if self._analysis is None or node.graph is None or not self._analysis.covers(node.graph):
            raise Unknown
        return self._analysis.call(node)

    def dims(self, value: ir.Value | None) -> tuple[Any, ...] | None:
        if value is not None and value.is_initializer() and value.const_value is not None:
            return tuple(value.const_value.shape.numpy())
        return self.fact(value).dims

    def constant(self, value: ir.Value | None, most: int = 64) -> list[Any] | None:
        """The elements of a small numeric constant."""
        tensor = stored_tensor(value, self.model) if value else None
        if tensor is not None and tensor.size <= most and tensor.dtype != ir.DataType.STRING:
            return list(tensor.numpy().reshape(-1).tolist())
        known = self.fact(value).constant
        return list(known) if known and all(isinstance(x, int | float) for x in known) else None

    def names_in(self, expressions: Collection[Any]) -> list[str]:
        """The input dims in some expressions, by their declared names."""
        names = (self.twins.get(symbol.name, symbol.name) for symbol in symbols_of(expressions))
        return [name for name in dict.fromkeys(names) if name in self._declared]

    def always_empty(self) -> bool:
        """Whether no output has an element at small sizes or at huge ones."""
        shapes = [self.dims(value) for value in self.model.graph.outputs]
        trials = [
            dict.fromkeys([*self._declared, *self.twins], size) for size in (1, 7, 2**20, 2**40)
        ]
        return all(
            dims is not None and any(size_at([dim], sizes) == 0 for dim in dims)
            for dims in shapes
            for sizes in trials
        )

    def stray_memory(self, sizes: Sizes) -> str | None:
        """Why a result would have unwritten elements at these sizes, with no runtime error."""
        sizes = self.with_twins(sizes)
        for pad in self.requirements:
            if (
                is_op(pad.node, "Pad")
                and not _holds(pad, sizes)
                and self._overruns(pad.node, sizes)
            ):
                return f"{label(pad.node)} would reflect or crop more than its input has"
        for node in self._checked_concats:
            if self._leaves_gap(node, sizes):
                return f"{label(node)} would leave part of its output unwritten"
        return None

    def _overruns(self, pad: ir.Node, sizes: Sizes) -> bool:
        """By its operands. If its own rule decided, a wrong one could bar the run that shows it."""
        try:
            call = self.call(pad)
            for axis, amounts in pad_amounts(call).items():
                length, front, back = (evaluate(x, sizes) for x in (call.shape()[axis], *amounts))
                reach = max(front, back, 0) if pad_mode(call) == "reflect" else 0
                if length + front + back < 0 or (reach and length <= reach):
                    return True
        except (Unknown, KeyError, ArithmeticError, ValueError):
            return True
        return False

    def _leaves_gap(self, concat: ir.Node, sizes: Sizes) -> bool:
        """No dim of an empty operand is checked: [2,5] and [2,0] on axis 0 give [4,5]."""
        try:
            call = self.call(concat)
            indices = range(len(concat.inputs))
            shapes = [[evaluate(dim, sizes) for dim in call.shape(index)] for index in indices]
            axis = call.axis(min(map(len, shapes)))
        except (Unknown, KeyError, TypeError, ValueError, ArithmeticError):
            return False
        empty = [shape for shape in shapes if 0 in shape]
        return len(empty) < len(shapes) and any(shape[axis] > 0 for shape in empty)

    @cached_property
    def _checked_concats(self) -> list[ir.Node]:
        """The Concats that always run, and whose operands do not always match."""
        found = self._analysis.requirements if self._analysis else ()
        nodes = dict.fromkeys(requirement.node for requirement in found)
        return [node for node in nodes if is_op(node, "Concat") and node.graph is self.model.graph]

    @cached_property
    def requirements(self) -> list[Requirement]:
        return distinct_requirements(self._analysis.requirements) if self._analysis else []


def size_at(dims: Collection[Any], sizes: Mapping[str, int]) -> int | None:
    """The product of some dims, if these sizes decide it."""
    try:
        return int(math.prod(evaluate(dim, sizes) for dim in dims))
    except (KeyError, TypeError, ValueError, ArithmeticError):
        return None


def _holds(requirement: Requirement, sizes: Sizes) -> bool:
    try:
        return bool(requirement.holds(sizes))
    except (KeyError, ArithmeticError, ValueError):
        return True
