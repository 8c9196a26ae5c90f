"""Store 16-bit weights as the fp32 that the runtime would make of them."""

from __future__ import annotations

import math
from collections import defaultdict
from typing import NamedTuple

import numpy as np
import onnx_ir as ir

from onnx_preflight.analysis import is_wait
from onnx_preflight.graph import is_op, stored_tensor
from onnx_preflight.rewrites.support.base import RewritePass
from onnx_preflight.rewrites.support.narrow_weights import (
    FLOAT,
    WeightCast,
    WeightEditor,
    add_notes,
)
from onnx_preflight.storage import WidenedTensor
from onnx_preflight.units import show_bytes

_MAX_TRANSPOSED_BYTES = 64 << 20  # transposing holds the 16-bit weight in memory


class PrecastWeightsPass(RewritePass):
    """Replace a Cast or CastLike of an fp16 or bf16 weight by an fp32 weight.

    The weight is cast in chunks when the model is saved; the pass reads none of it.

    - A weight that several Casts share is stored once. Its other users keep the 16-bit one.
    - Transposes and reshapes before the Cast are applied to the stored weight. Where that would
      store it twice or need much memory, they stay, and work on the fp32 weight.
    - A table that only feeds Gather stays 16-bit, and the gathered rows are cast.
    - A function that casts an argument, for which every call gives a weight, takes it as fp32.
    - Left alone: weights that a caller may override, that have no data yet, that are sparse, or
      that are cast to another type.
    """

    name = "precast-weights"

    def _rewrite(self, model: ir.Model) -> None:
        editor = WeightEditor(model, self._applied, self._left)
        by_weight: dict[ir.Value, list[WeightCast]] = defaultdict(list)
        for cast in editor.weight_casts():
            by_weight[cast.weight].append(cast)
        for casts in by_weight.values():
            if all(_only_looked_up(cast, editor) for cast in casts):
                self._cast_rows(casts, editor)
            else:
                self._precast(casts, editor)
        editor.finish()

    def _cast_rows(self, casts: list[WeightCast], editor: WeightEditor) -> None:
        for cast in casts:
            self._applied(cast.node, f"kept table {cast.weight.name} 16-bit; its rows are cast")
            for gather, _ in cast.result.uses():
                editor.cast_rows(gather, cast)

    def _precast(self, casts: list[WeightCast], editor: WeightEditor) -> None:
        views = {_view(cast, editor.model) for cast in casts}
        view = views.pop() if len(views) == 1 else None
        tensor = WidenedTensor(casts[0].tensor, *(view or ()))
        stored = _store(tensor, casts[0].weight, editor)
        moved: dict[ir.Node, ir.Value] = {}
        for cast in casts:
            value = stored
            for move in () if view else cast.moves:
                if move not in moved:
                    moved[move] = value if is_wait(move) else editor.moved(value, move, move)
                value = moved[move]
            size = show_bytes(tensor.nbytes)
            self._applied(cast.node, f"weight {cast.weight.name} is stored as fp32 ({size})")
            editor.inherit(value, cast.result)
            add_notes(value, cast.node)
            editor.replace(cast.result, value)


class _View(NamedTuple):
    """What a chain of moves does to a weight, as WidenedTensor takes it."""

    dims: tuple[int, ...]
    transpose: tuple[tuple[int, ...], tuple[int, ...]] | None = None


def _only_looked_up(cast: WeightCast, editor: WeightEditor) -> bool:
    uses = cast.result.uses()
    return not cast.result.is_graph_output() and all(editor.looks_up_rows(*use) for use in uses)


def _store(tensor: WidenedTensor, narrow: ir.Value, editor: WeightEditor) -> ir.Value:
    """A new weight, visible wherever the narrow one is."""
    graph, constant = narrow.graph, narrow.producer()
    assert graph is not None
    tensor.name = editor.fresh_name(f"{narrow.name}_fp32")
    value = ir.val(tensor.name, FLOAT, tensor.shape)
    add_notes(value, narrow)
    if constant is None or editor.holds_initializers(graph):
        add_notes(value, constant or narrow)
        value.const_value = tensor
        graph.register_initializer(value)
        if narrow.is_graph_input():  # before IR 4, as every initializer is
            graph.inputs.append(value)
    else:
        node = ir.node("Constant", [], {"value": tensor}, outputs=[value], name=value.name)
        add_notes(node, constant)
        constant.prepend(node)
    return value


def _view(cast: WeightCast, model: ir.Model) -> _View | None:
    """The moves as reshapes around one transpose at most, or None if they are not that."""
    dims, transpose = tuple(cast.tensor.shape.numpy()), None
    for move in cast.moves:
        if is_wait(move):
            continue
        if any(attr.is_ref() for attr in move.attributes.values()):
            return None
        try:
            if move.op_type == "Transpose":
                if transpose or cast.tensor.nbytes > _MAX_TRANSPOSED_BYTES:
                    return None
                perm = tuple(move.attributes.get_ints("perm") or reversed(range(len(dims))))
                transpose = (dims, perm) if len(dims) > 1 else None
                dims = np.empty(dims, []).transpose(perm).shape
            else:
                dims = _reshaped(dims, move, model)
        except (ValueError, IndexError, TypeError):
            return None
    return _View(dims, transpose)


def _reshaped(dims: tuple[int, ...], move: ir.Node, model: ir.Model) -> tuple[int, ...]:
    """The dims after a move that keeps the order. Raises if they are unknown or invalid."""
    array = np.empty(dims, [])  # an empty dtype takes no memory
    if move.op_type == "Identity":
        return dims
    if move.op_type == "Flatten":
        axis = move.attributes.get_int("axis", 1)
        return math.prod(dims[:axis]), math.prod(dims[axis:])
    operand = move.inputs[1] if len(move.inputs) > 1 else None
    ints = _known_ints(operand, model) if operand else move.attributes.get_ints("axes")
    if move.op_type == "Squeeze" and ints is None:
        return array.squeeze().shape
    if not ints:
        raise ValueError
    if move.op_type == "Squeeze":
        return array.squeeze(tuple(ints)).shape
    if move.op_type == "Unsqueeze":
        return np.expand_dims(array, tuple(ints)).shape
    copies = not move.attributes.get_int("allowzero", 0)
    return array.reshape([dims[i] if n == 0 and copies else n for i, n in enumerate(ints)]).shape


def _known_ints(value: ir.Value, model: ir.Model) -> list[int]:
    producer, tensor = value.producer(), stored_tensor(value, model)
    if tensor is not None:
        return [int(n) for n in tensor.numpy().ravel()]
    attr = producer.attributes.get("value_ints") if producer else None
    if attr is None or attr.is_ref() or not is_op(producer, "Constant"):
        raise ValueError
    return list(attr.as_ints())
