"""Store 16-bit weights as the fp32 that the runtime would make of them."""

from __future__ import annotations

from collections import defaultdict
from typing import NamedTuple

import onnx_ir as ir

from onnx_preflight.analysis import Unknown, is_lazy_weight_gate, moved_dims
from onnx_preflight.ops import permutation
from onnx_preflight.rewrites.support import Editor, PassContext, RewritePass, copy_notes
from onnx_preflight.rewrites.weights.casts import (
    WeightCast,
    cast_whole_tables,
    find_weight_casts,
    repeat_move,
)
from onnx_preflight.storage import WidenedTensor
from onnx_preflight.units import show_bytes

_MAX_TRANSPOSED_BYTES = 64 << 20  # transposing holds the 16-bit weight in memory

_Dims = tuple[int, ...]


class _Transpose(NamedTuple):
    input_dims: _Dims
    perm: tuple[int, ...]


class _View(NamedTuple):
    """What a chain of moves does to a weight: reshapes, around one transpose at most."""

    dims: _Dims
    transpose: _Transpose | None


class PrecastWeightsPass(RewritePass):
    """Replace a Cast or CastLike of an fp16 or bf16 weight by an fp32 weight.

    The weight is cast in chunks when the model is saved; the pass reads none of it.

    1. A table whose gathered rows are cast is stored as fp32 too, so that no 16-bit op is left.
    2. A weight that several Casts share is stored once. Its other users keep the 16-bit one.
    3. Transposes and reshapes before the Cast are applied to the stored weight. Where that would
       store it twice or need much memory, they stay, and work on the fp32 weight.
    4. A function that casts an argument, for which every call gives a weight, takes it as fp32.

    Left alone: weights that a caller may override, that have no data yet, that are sparse, or
    that are cast to another type.
    """

    name = "precast-weights"
    shares_facts = True

    def rewrite(self, context: PassContext) -> None:
        cast_whole_tables(context)  # case 1
        by_weight: dict[ir.Value, list[WeightCast]] = defaultdict(list)
        for cast in find_weight_casts(context):  # which sees to case 4
            by_weight[cast.weight].append(cast)
        for casts in by_weight.values():
            _precast(context, casts)  # cases 2 and 3


def _precast(context: PassContext, casts: list[WeightCast]) -> None:
    """Replace all Casts of one weight."""
    edit, narrow = context.edit, casts[0]
    views = {_view(context.model, cast) for cast in casts}
    view = views.pop() if len(views) == 1 else None
    if view is None:
        tensor = WidenedTensor(narrow.tensor)
    else:
        tensor = WidenedTensor(narrow.tensor, view.dims, view.transpose)
    stored = _store(edit, tensor, narrow.weight)
    size = show_bytes(tensor.nbytes)
    repeated: dict[ir.Node, ir.Value] = {}  # Casts may have moves in common
    for cast in casts:
        value = stored
        for move in _real_moves(cast) if view is None else ():
            if move not in repeated:
                repeated[move] = repeat_move(edit, move, move, value)
            value = repeated[move]
        context.applied(cast.node, f"weight {cast.weight.name} is stored as fp32 ({size})")
        edit.inherit(value, cast.result)
        copy_notes(value, cast.node)
        edit.replace(cast.result, value)


def _real_moves(cast: WeightCast) -> list[ir.Node]:
    """The moves but for the gate of a lazy weight, a Reshape that changes nothing."""
    return [move for move in cast.moves if not is_lazy_weight_gate(move)]


def _store(edit: Editor, tensor: WidenedTensor, narrow: ir.Value) -> ir.Value:
    """A new weight, visible wherever the narrow one is, and with its notes."""
    assert narrow.graph is not None
    tensor.name = edit.names.fresh(f"{narrow.name}_fp32")
    value = edit.store(narrow.graph, tensor, beside=narrow)
    copy_notes(value, narrow)
    if (constant := narrow.producer()) is not None:
        copy_notes(value.producer() or value, constant)
    return value


def _view(model: ir.Model, cast: WeightCast) -> _View | None:
    """None if the moves are unknown or invalid, or cannot be made while the weight is saved."""
    dims, transpose = tuple(cast.tensor.shape.numpy()), None
    for move in _real_moves(cast):
        try:
            call, moved = moved_dims(model, move, dims)
        except Unknown:
            return None
        if move.op_type == "Transpose":
            if transpose is not None or cast.tensor.nbytes > _MAX_TRANSPOSED_BYTES:
                return None
            if len(dims) > 1:
                transpose = _Transpose(dims, permutation(call))
        dims = moved
    return _View(dims, transpose)
