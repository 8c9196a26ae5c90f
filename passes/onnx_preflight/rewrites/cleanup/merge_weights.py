"""Store each weight once."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Hashable, Mapping, Sequence

import onnx_ir as ir

from onnx_preflight.graph import is_op, stored_tensor
from onnx_preflight.rewrites.support import PassContext, RewritePass, copy_notes
from onnx_preflight.storage import equal_tensors, is_transpose_of
from onnx_preflight.targets import (
    TIED_WEIGHT_WARNING,
    is_changed_in_place,
    is_fused_embedding,
    weight_roles,
)
from onnx_preflight.units import show_bytes

# A smaller constant may be a shape, which inference reads only in the graph that stores it.
_WEIGHT_BYTES = 1024

_Tensors = Mapping[ir.Value, ir.TensorProtocol]


class MergeWeightsPass(RewritePass):
    """Store equal weights once. They are compared in chunks, and only if their ends agree.

    1. Initializers with the same type, shape and bits become one. Those of two subgraphs move to
       the main graph.
    2. With `tied`, a table that is also stored transposed, as a tied embedding is, goes. Its
       lookups take columns of the other tensor, and transpose those.

    Left alone: overridable initializers, weights that quantizers change in place or would cut
    along different axes, and a table whose lookup ONNX Runtime fuses into EmbedLayerNormalization.

    Args:
        tied: Merge tied embeddings too. Two of ONNX Runtime's quantizer modes then fail.
    """

    name = "merge-weights"
    shares_facts = True

    def __init__(self, *, tied: bool = False) -> None:
        super().__init__()
        self.tied = tied

    def rewrite(self, context: PassContext) -> None:
        tensors = _mergeable(context)
        for group in equal_tensors(tensors):  # case 1
            _merge_equal(context, {value: tensors[value] for value in group})
        if self.tied:
            matrices = {v: t for v, t in tensors.items() if _is_matrix(t) and v.uses()}
            _merge_transposed(context, matrices)


def _mergeable(context: PassContext) -> _Tensors:
    """The stored tensors that only nodes refer to, those of outer graphs first."""
    model = context.model
    found = {}
    for graph in context.edit.graphs.within(model.graph):
        for value in graph.initializers.values():
            tensor = stored_tensor(value, model)
            if tensor is not None and not context.edit.is_used_by_name(value) and value.uses():
                found[value] = tensor
    return found


def _merge_equal(context: PassContext, equal: _Tensors) -> None:
    is_weight = next(iter(equal.values())).nbytes >= _WEIGHT_BYTES
    kept_in: dict[Hashable, ir.Value] = {}
    for value, tensor in equal.items():
        if any(is_changed_in_place(*use) for use in value.uses()):
            if is_weight:
                context.left(
                    str(value.name), "another weight equals it, but quantizers change it in place"
                )
            continue
        roles = weight_roles(value) if len(tensor.shape) > 1 else None
        kept = kept_in.setdefault((None if is_weight else value.graph, roles), value)
        if kept is value:
            continue
        if kept.graph is not value.graph:
            context.edit.hoist(kept)
        context.applied(str(value.name), f"stored once: it equals {kept.name}")
        copy_notes(kept, value)
        context.edit.replace(value, kept)


def _is_matrix(tensor: ir.TensorProtocol) -> bool:
    return len(tensor.shape) == 2 and tensor.dtype != ir.DataType.STRING


def _merge_transposed(context: PassContext, matrices: _Tensors) -> None:  # case 2
    by_dims: dict[Sequence[int], list[ir.Value]] = defaultdict(list)
    tables = []
    for value, tensor in matrices.items():
        if tensor.nbytes < _WEIGHT_BYTES:
            continue
        if all(_looks_up_rows(context.model, *use) for use in value.uses()):
            tables.append(value)
        elif not any(is_changed_in_place(*use) for use in value.uses()):
            by_dims[tensor.shape.numpy()].append(value)
    for table in tables:
        tensor = matrices[table]
        candidates = by_dims[tensor.shape.numpy()[::-1]]
        if not candidates:
            continue
        lookups = table.consumers()
        if any(map(is_fused_embedding, lookups)):
            reason = "ONNX Runtime can fuse its lookup, so it stays even if it is a tied embedding"
            context.left(str(table.name), reason)
            continue
        tied = next((v for v in candidates if is_transpose_of(matrices[v], tensor)), None)
        if tied is not None and all(_may_change(context, lookup) for lookup in lookups):
            if tied.graph is not table.graph:
                context.edit.hoist(tied)
            for lookup in lookups:
                _look_up_columns(context, lookup, tied)
            saving = f"saved {show_bytes(tensor.nbytes)}: it is {tied.name} transposed"
            context.applied(str(table.name), f"{saving}. {TIED_WEIGHT_WARNING}", warning=True)


def _looks_up_rows(model: ir.Model, node: ir.Node, index: int) -> bool:
    if not is_op(node, "Gather") or index != 0 or len(node.inputs) != 2:
        return False
    axis = node.attributes.get("axis")
    is_constant = stored_tensor(node.inputs[1], model) is not None
    return (axis is None or axis.value in (0, -2)) and not is_constant


def _may_change(context: PassContext, lookup: ir.Node) -> bool:
    indices = context.facts[lookup.inputs[1]]
    if indices.dims is None or indices.constant is not None or lookup.graph is None:
        return False
    return context.may_edit(lookup.graph) and not context.why_must_stay(lookup)


def _look_up_columns(context: PassContext, lookup: ir.Node, matrix: ir.Value) -> None:
    """`table[ids]` is `matrix[:, ids]` with its first axis moved last. The MatMul is untouched."""
    edit, indices = context.edit, lookup.inputs[1]
    rank = len(context.facts[indices].dims or ())
    assert indices is not None
    if rank == 0:
        edit.become(lookup, "Gather", [matrix, indices], axis=1)
    else:
        columns = edit.insert(lookup, "Gather", [matrix, indices], axis=1)
        edit.become(lookup, "Transpose", [columns], perm=[*range(1, rank + 1), 0])
