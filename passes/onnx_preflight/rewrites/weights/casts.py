"""What the two weights passes share: finding 16-bit weights behind Casts, and moving the Casts."""

from __future__ import annotations

from collections import defaultdict
from dataclasses import dataclass

import onnx_ir as ir

from onnx_preflight.analysis import NARROW_FLOATS, behind_moves
from onnx_preflight.graph import all_nodes, is_op, stored_tensor
from onnx_preflight.rewrites.support import Editor, PassContext, copy_notes
from onnx_preflight.storage import SparseTensor

_FLOAT = ir.DataType.FLOAT


@dataclass(frozen=True, eq=False)
class WeightCast:
    """A Cast to fp32 of a stored weight, and the data movement between the two, in order."""

    node: ir.Node
    weight: ir.Value
    tensor: ir.TensorProtocol
    moves: tuple[ir.Node, ...]

    @property
    def result(self) -> ir.Value:
        return self.node.outputs[0]


def find_weight_casts(context: PassContext) -> list[WeightCast]:
    """The Casts that a weights pass can move, with a remark on each that it cannot.

    A Cast of a function's argument is first moved out to the calls, where the weight is known.
    """
    _take_casts_out_of_functions(context)
    found = []
    for node in context.edit.graphs.nodes():
        if is_op(node, "Cast", "CastLike") and (cast := _match(context, node)):
            found.append(cast)
    return found


def looks_up_rows(model: ir.Model, user: ir.Node, index: int) -> bool:
    """Whether this use of a weight picks rows of it by indices that come at run time."""
    indices = user.inputs[-1]
    if not is_op(user, "Gather") or index != 0 or indices is None:
        return False
    return not is_op(indices.producer(), "Constant") and stored_tensor(indices, model) is None


def cast_rows(edit: Editor, gather: ir.Node, cast: WeightCast) -> None:
    """Turn Gather(Cast(table)) into Cast(Gather(table)), in place so that the output stays."""
    rows = edit.insert_copy(gather, gather, [cast.node.inputs[0], gather.inputs[1]])[0]
    edit.annotate(rows, cast.tensor.dtype, rows.shape)
    narrow_gather = rows.producer()
    assert narrow_gather is not None
    narrow_gather.name = gather.name
    gather.name = edit.names.fresh("pf_cast")
    edit.become(gather, "Cast", [rows], to=int(_FLOAT))


def cast_whole_tables(context: PassContext) -> None:
    """Turn Cast(Gather(table)) into Gather(Cast(table)), where the 16-bit table can then go."""
    edit = context.edit
    only_widened: dict[ir.Value, bool] = {}
    for gather in [node for node in edit.graphs.nodes() if is_op(node, "Gather")]:
        table, _ = behind_moves(gather.inputs[0] if len(gather.inputs) == 2 else None)
        tensor = stored_tensor(table, context.model)
        if table is None or tensor is None or tensor.dtype not in NARROW_FLOATS:
            continue
        if table not in only_widened:
            only_widened[table] = _is_only_widened(context, table)
        if not only_widened[table] or isinstance(tensor, SparseTensor):
            continue
        casts = gather.outputs[0].consumers()
        if not all(_widens(context, cast) for cast in casts):
            continue
        for cast in casts:
            wide = edit.insert(cast, "Cast", gather.inputs[:1], to=int(_FLOAT))
            edit.become(cast, "Gather", [wide])
            edit.set_input(cast, 1, gather.inputs[1])
            cast.attributes.update(gather.attributes)
            copy_notes(cast, gather)
        if casts:
            casts[0].name, gather.name = gather.name, casts[0].name


def _is_only_widened(context: PassContext, weight: ir.Value) -> bool:
    """Whether every use of a weight ends in a Cast to fp32, after moves and lookups only."""
    pending = [weight]
    while pending:
        value = pending.pop()
        if value.is_graph_output():
            return False
        for user, index in value.uses():
            if index != 0 or len(user.outputs) != 1:
                return False
            if is_op(user, "Gather") or user in behind_moves(user.outputs[0])[1]:
                pending.append(user.outputs[0])
            elif not _widens(context, user):
                return False
    return True


def _widens(context: PassContext, node: ir.Node) -> bool:
    return is_op(node, "Cast", "CastLike") and _target_type(context, node) == _FLOAT


def repeat_move(edit: Editor, before: ir.Node, move: ir.Node, wide: ir.Value) -> ir.Value:
    """Apply to an fp32 weight a move that was made on the 16-bit one."""
    result = edit.insert_copy(before, move, [wide, *move.inputs[1:]])[0]
    edit.annotate(result, _FLOAT, result.shape)
    return result


def _match(context: PassContext, node: ir.Node) -> WeightCast | None:
    if not node.inputs or len(node.outputs) != 1:
        return None
    weight, moves = behind_moves(node.inputs[0])
    is_used = node.outputs[0].is_graph_output() or node.outputs[0].uses()
    if weight is None or not is_used:
        return None
    tensor = stored_tensor(weight, context.model)
    if tensor is None:
        if weight.is_initializer() and weight.dtype in NARROW_FLOATS:
            no_data = weight.const_value is None
            reason = "has no data yet" if no_data else "is an input, which callers may override"
            context.left(node, f"weight {weight.name} {reason}")
        return None
    if tensor.dtype not in NARROW_FLOATS:
        return None
    if isinstance(tensor, SparseTensor):
        context.left(node, f"weight {weight.name} is sparse")
        return None
    target = _target_type(context, node)
    if target != _FLOAT:
        kind = "a type that is not known here" if target is None else f"{target}, not FLOAT"
        context.left(node, f"weight {weight.name} is cast to {kind}")
        return None
    return WeightCast(node, weight, tensor, tuple(moves))


def _target_type(context: PassContext, node: ir.Node) -> ir.DataType | None:
    if node.op_type == "CastLike":
        return context.facts[node.inputs[-1]].dtype
    to = node.attributes.get("to")
    if to is None:
        return None
    return next((dtype for dtype in ir.DataType if dtype == to.value), None)


def _take_casts_out_of_functions(context: PassContext) -> None:
    """Where a function only casts an argument that is always a weight, cast at the calls."""
    model = context.model
    if not model.functions:
        return
    changes_before = context.changes
    calls: dict[ir.OperatorIdentifier, list[ir.Node]] = defaultdict(list)
    for node in all_nodes(model):
        calls[node.op_identifier()].append(node)
    for identifier, function in model.functions.items():
        for index, parameter in enumerate(function.inputs):
            _cast_at_calls(context, parameter, index, calls[identifier])
    if context.changes > changes_before:
        context.reanalyze()  # parameters have changed their type


def _cast_at_calls(
    context: PassContext, parameter: ir.Value, index: int, calls: list[ir.Node]
) -> None:
    gives_weight = [_gives_narrow_weight(context.model, call, index) for call in calls]
    if not any(gives_weight):
        return
    users = parameter.consumers()
    casts = [n for n in users if is_op(n, "Cast") and _target_type(context, n) == _FLOAT]
    if not casts:
        return
    if len(casts) < len(users) or not all(gives_weight):
        reason = "is not always a weight, or has other uses; inline the function"
        context.left(casts[0], f"argument {parameter.name} {reason}")
        return
    edit = context.edit
    for call in calls:
        edit.set_input(call, index, edit.insert(call, "Cast", [call.inputs[index]], to=int(_FLOAT)))
    if parameter.type is not None:
        edit.annotate(parameter, _FLOAT, parameter.shape)
    for cast in casts:
        context.applied(cast, f"weight argument {parameter.name} is cast outside its function")
        edit.replace(cast.outputs[0], parameter)


def _gives_narrow_weight(model: ir.Model, call: ir.Node, index: int) -> bool:
    tensor = stored_tensor(call.inputs[index], model) if index < len(call.inputs) else None
    return tensor is not None and tensor.dtype in NARROW_FLOATS
