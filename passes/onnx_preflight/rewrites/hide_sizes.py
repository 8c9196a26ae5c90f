"""Keep ONNX Runtime from seeing sizes where that would make it hold much more memory."""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterator

import numpy as np
import onnx_ir as ir

from onnx_preflight.analysis import Analysis
from onnx_preflight.copies import inline_functions, inlined
from onnx_preflight.graph import all_nodes, is_op
from onnx_preflight.memory import (
    BufferReuse,
    Hiding,
    HidingPlanner,
    Loss,
    shapes_in,
)
from onnx_preflight.rewrites.support import PassContext, RewritePass
from onnx_preflight.targets import HIDDEN_DIM, SIZE_TYPES, hidden_zeros
from onnx_preflight.units import show_bytes


class HideSizesPass(RewritePass):
    """Hide the sizes of large tensors, if the memory plan says that knowing them costs much.

    The runtime keeps a dead buffer for a later node whose result it knows to have the same shape,
    however much later that is. In a pipeline, this pass acts only if the other passes have made
    that worse than it was in the original. On its own, it acts wherever the cost is large.

    1. An open dim gets a name of its own in the tensor's annotation.
    2. A static size is hidden by adding `Size(x) + Neg(Size(x))` to a Reshape or Expand target.
       ONNX Runtime does not fold that zero. Other runtimes do, if x has a static size.
    3. Where a static size enters otherwise, as from an input, such a Reshape is put in.
    4. Functions are inlined first, since each call needs dim names of its own.

    Args:
        keep_static: Leave static sizes in sight, and remark on what that costs. Static sizes
            that were hidden earlier are shown again.
    """

    name = "hide-sizes"

    def __init__(self, *, keep_static: bool = False) -> None:
        super().__init__()
        self._keep_static = keep_static

    def rewrite(self, context: PassContext) -> None:
        if self._keep_static and _show_static_sizes(context):
            return
        where = context.model.graph.name or "graph"
        flat = inlined(context.model)  # the runtime plans its memory after inlining
        reuse = BufferReuse(flat, context.facts if flat is context.model else Analysis(flat))
        baseline = context.original_shapes or dict.fromkeys(reuse.known)
        if (loss := reuse.large_loss(baseline)) is None:
            return
        if flat is context.model:
            is_hidden = self._hide(context, reuse)
        elif self._keep_static:
            is_hidden = False
        else:  # case 4
            inline_functions(context.model)
            context.applied(where, "inlined the functions, to hide the sizes of tensors in them")
            context.reanalyze()
            is_hidden = self._hide(context, BufferReuse(context.model, context.facts))
        if is_hidden:
            return
        if self._keep_static:
            reason = f"shapes stay static, so {_cost(loss)}, about {show_bytes(loss.bytes)}"
        else:
            reason = f"found no way to hide the sizes, so {_cost(loss)}"
        context.left(where, reason, warning=True)

    def _hide(self, context: PassContext, reuse: BufferReuse) -> bool:
        """Hide what can be hidden, if that saves much memory. Returns whether it does."""
        anchor = None if self._keep_static else _anchor(context)
        # A size that the original showed stays in sight, since fusions may depend on it.
        original = context.original_shapes or {}
        hiding = HidingPlanner(
            context.facts,
            {tensor for tensor in reuse.large if original.get(tensor.name) != tensor.known},
            _unused_names(context.model),
            context.may_annotate,
            static=anchor is not None,
        ).plan(reuse.program)
        if (saved := reuse.large_loss(shapes_in(reuse.program))) is None:
            return False
        _apply(context, hiding, anchor)
        where = context.model.graph.name or "graph"
        message = f"hid the sizes of {len(hiding.shapes):,} tensors; with them, {_cost(saved)}"
        context.applied(where, message, new_work=bool(hiding.targets or hiding.operands))
        return True


def _cost(loss: Loss) -> str:
    return f"ONNX Runtime keeps dead buffers for reuse and needs {loss.share:.0%} more memory"


def _show_static_sizes(context: PassContext) -> bool:
    """Make each hidden zero a constant. The other passes then fold what it was added to."""
    zeros = hidden_zeros(context.model)
    for node in zeros:
        context.applied(node, "the sizes that this hid are static again")
        context.edit.replace(node.outputs[0], context.edit.integers(node.graph, 0))
    return bool(zeros)


def _anchor(context: PassContext) -> ir.Value | None:
    """The `x` of case 2, if the model can have those nodes.

    An input of static size is best, since other runtimes can fold its Size.
    """
    graph = context.model.graph
    if not context.edit.takes(graph, "Constant", ir.DataType.INT64):
        return None
    fed = (value for value in graph.inputs if value.uses() and not value.is_initializer())
    facts = context.facts
    tensors = [v for v in fed if facts[v].dtype in SIZE_TYPES and facts[v].container is None]
    return min(tensors, key=lambda value: facts[value].count or math.inf, default=None)


def _unused_names(model: ir.Model) -> Iterator[str]:
    shapes = (value.shape or () for node in all_nodes(model) for value in node.outputs)
    taken = {str(dim) for shape in shapes for dim in shape}
    names = (f"{HIDDEN_DIM}{number}" for number in itertools.count())
    return (name for name in names if name not in taken)


def _apply(context: PassContext, hiding: Hiding, anchor: ir.Value | None) -> None:
    edit = context.edit
    for value, shape in hiding.shapes.items():  # case 1, and what follows from cases 2 and 3
        edit.annotate(value, context.facts[value].dtype, ir.Shape(shape))
    if anchor is None or not (hiding.targets or hiding.operands):
        return
    first = context.model.graph[0]
    size = edit.insert(first, "Size", [anchor])
    zero = edit.insert(first, "Add", [size, edit.insert(first, "Neg", [size])])
    reshapes = set(hiding.targets)
    for value, shape in hiding.operands.items():  # case 3
        reshapes.add(_read_through_reshape(context, value, ir.Shape(shape), first))
    for node in [node for node in all_nodes(context.model) if node in reshapes]:  # case 2
        target = node.inputs[1]
        assert target is not None
        edit.set_input(node, 1, edit.insert_once(node, "Add", [target, zero]))


def _read_through_reshape(
    context: PassContext, value: ir.Value, shape: ir.Shape, first: ir.Node
) -> ir.Node:
    """Put a Reshape to its own shape between a value and its readers.

    Args:
        first: The first node of the main graph behind those that make the zero.
    """
    edit, fact, graph = context.edit, context.facts[value], value.graph
    assert graph is not None
    readers = value.uses()
    target = edit.constant(graph, np.array(fact.dims, np.int64))
    view = edit.insert(first if first.graph is graph else graph[0], "Reshape", [value, target])
    reshape = view.producer()
    assert reshape is not None
    if (producer := value.producer()) is not None:
        edit.move_after(reshape, producer)
    edit.annotate(view, fact.dtype, shape)
    for reader, index in readers:
        if not is_op(reader, "Shape", "Size"):
            edit.set_input(reader, index, view)
    return reshape
