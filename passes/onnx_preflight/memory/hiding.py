"""Which annotations and Reshapes would keep ONNX Runtime from reusing a model's large buffers.

A shape equals no other once one of its dims has a name of its own. On an open dim, stating such a
name is enough. On a static dim the runtime overrules the name by the number that it infers, so the
number must be hidden where it enters: in the target of a Reshape or Expand, or in an operand.
"""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Container, Iterator
from dataclasses import dataclass, field

import onnx_ir as ir

from onnx_preflight.analysis import Analysis
from onnx_preflight.memory.ort.kernels import IN_PLACE
from onnx_preflight.memory.ort.known_shapes import inferred_shapes, is_known, is_static, joined
from onnx_preflight.memory.program import VIEWS, Block, KnownShape, ProgramStep, Tensor

_SHAPED_BY_TARGET = ("Reshape", "Expand")


@dataclass
class Hiding:
    """The edits that hide sizes.

    Attributes:
        shapes: The annotation that each value gets.
        targets: The Reshape and Expand nodes whose target the runtime must not be able to read.
        operands: The values that must be read through such a Reshape, with its annotation.
    """

    shapes: dict[ir.Value, KnownShape] = field(default_factory=dict)
    targets: list[ir.Node] = field(default_factory=list)
    operands: dict[ir.Value, KnownShape] = field(default_factory=dict)


class HidingPlanner:
    """Follows the runtime's inference through a program, and changes its `known` shapes.

    Args:
        large: The results whose buffers must not be reused.
        names: Dim names that the model does not have.
        may_change: Whether a value's annotation, and the node that makes it, may be changed.
        static: Hide static sizes too, which takes new nodes.
    """

    def __init__(
        self,
        facts: Analysis,
        large: Container[Tensor],
        names: Iterator[str],
        may_change: Callable[[ir.Value], bool],
        *,
        static: bool,
    ) -> None:
        self._facts, self._large, self._names = facts, large, names
        self._may_change, self._static = may_change, static
        self._hiding = Hiding()
        self._stored: set[Tensor] = set()
        self._weights: set[Tensor] = set()  # and all that is computed from them alone
        self._reshaped: dict[Tensor | None, Tensor] = {}

    def plan(self, program: Block) -> Hiding:
        for block in program.walk():
            self._stored.update(weight for weight in block.weights if weight.constant)
            self._weights.update(block.weights)
            for step in block.steps:
                self._visit(step)
        return self._hiding

    def _visit(self, step: ProgramStep) -> None:
        data = step.reads[:1] if step.op == "Reshape" else step.reads
        if self._weights.issuperset(data):
            self._weights.update(step.outputs)
            return
        step.inputs = [self._reshaped.get(tensor, tensor) for tensor in step.inputs]
        results = [tensor for tensor in step.outputs if self._can_hide(tensor)]
        if not results:
            return
        inferred = self._infer(step)
        shows_size = any(t in self._large and is_static(inferred[t]) for t in results)
        if shows_size and self._static:
            inferred = self._hide_source(step) or inferred
        for result in results:
            if result.fact.count is None:
                self._rename_open_dim(step, result, inferred[result])
            elif self._static and not is_static(inferred[result]):
                self._rename_static_dims(step, result, inferred[result])

    def _can_hide(self, tensor: Tensor) -> bool:
        is_shape_arithmetic = tensor.fact.elements is not None
        if not tensor.dims or tensor.dtype is None or is_shape_arithmetic:
            return False
        return not tensor.value.is_graph_output() and self._may_change(tensor.value)

    def _infer(self, step: ProgramStep) -> dict[Tensor, KnownShape | None]:
        return inferred_shapes(step, self._facts, self._stored)

    def _hide_source(self, step: ProgramStep) -> dict[Tensor, KnownShape | None] | None:
        """Hide where a step's static size comes from, and return what is inferred then."""
        if step.op in _SHAPED_BY_TARGET and step.input(1) is not None:
            self._hiding.targets.append(step.node)
            return dict.fromkeys(step.outputs)
        reshaped = {
            tensor: dataclasses.replace(tensor, known=self._own_names((None,) * len(tensor.dims)))
            for tensor in filter(None, step.inputs)
            if self._can_reshape(tensor)
        }
        inputs = [None if t is None else reshaped.get(t, t) for t in step.inputs]
        inferred = self._infer(dataclasses.replace(step, inputs=inputs))
        if any(is_static(inferred[t]) for t in step.outputs if t in self._large):
            return None  # the size comes from a weight or an attribute
        step.inputs = inputs
        for tensor, view in reshaped.items():
            self._reshaped[tensor] = view
            self._hiding.operands[tensor.value] = view.known or ()
        return inferred

    def _can_reshape(self, tensor: Tensor) -> bool:
        """A new node on a float16 tensor could change where the runtime rounds."""
        is_activation = tensor not in self._weights and tensor.fact.elements is None
        has_size = bool(tensor.dims and tensor.fact.count) and is_static(tensor.known)
        return is_activation and has_size and tensor.dtype not in (None, ir.DataType.FLOAT16)

    def _rename_open_dim(
        self, step: ProgramStep, result: Tensor, inferred: KnownShape | None
    ) -> None:
        known = joined(result.known, inferred)
        if result not in self._large or step.op in VIEWS or known is None or not is_known(known):
            return
        open_axes = [axis for axis, dim in enumerate(known) if isinstance(dim, str)]
        if open_axes:
            last = open_axes[-1]
            self._state(step, result, (*known[:last], None, *known[last + 1 :]))

    def _rename_static_dims(
        self, step: ProgramStep, result: Tensor, inferred: KnownShape | None
    ) -> None:
        seen = inferred or (None,) * len(result.dims)
        numbers = (dim if dim == proven else None for dim, proven in zip(seen, result.dims))
        self._state(step, result, tuple(numbers))

    def _state(self, step: ProgramStep, result: Tensor, shape: KnownShape) -> None:
        """A result that can overwrite its operand gets the operand's shape, and so still does."""
        source = step.input(IN_PLACE[step.op]) if step.op in IN_PLACE else None
        if source is not None and source.dims == result.dims and self._is_hidden(source):
            result.known = source.known
        else:
            result.known = self._own_names(shape)
        self._hiding.shapes[result.value] = result.known or ()

    def _is_hidden(self, tensor: Tensor) -> bool:
        return tensor.value in self._hiding.shapes or tensor.value in self._hiding.operands

    def _own_names(self, shape: KnownShape) -> KnownShape:
        return tuple(next(self._names) if dim is None else dim for dim in shape)
