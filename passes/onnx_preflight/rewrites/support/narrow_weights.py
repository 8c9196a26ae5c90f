"""What the two weights passes share: finding 16-bit weights behind Casts, and moving the Casts."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property

import onnx_ir as ir

from onnx_preflight.analysis import NARROW_FLOATS, Analysis, analyze, behind_moves, is_wait
from onnx_preflight.graph import all_graphs, all_nodes, is_op, stored_tensor, subgraphs
from onnx_preflight.rewrites.support.editing import Editor
from onnx_preflight.storage import SparseTensor

FLOAT = ir.DataType.FLOAT

_Remark = Callable[[ir.Node, str], None]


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


def unannotated_values(model: ir.Model) -> set[ir.Value]:
    """The values of a lazy model whose dims must not be stated.

    They are the weights behind a wait, the constants made from them, and their MatMul products.
    ONNX Runtime holds on to a buffer of known shape for reuse, which doubles the dirty memory.
    """
    found: set[ir.Value] = set()
    constant: set[ir.Node | None] = set()
    for node in all_nodes(model) if any(map(is_wait, all_nodes(model))) else ():
        inputs = [value for value in node.inputs if value is not None]
        fixed = all(v.is_initializer() or v.producer() in constant for v in inputs)
        delayed = any(v in found and v.producer() in constant for v in inputs)
        if is_wait(node) or (fixed and not subgraphs(node)):
            constant.add(node)
        if is_wait(node) or (delayed and (node in constant or is_op(node, "MatMul"))):
            found.update(value for value in node.outputs if not value.is_graph_output())
    return found


class WeightEditor(Editor):
    """An editor for one run of a weights pass, which hears of it through `applied` and `left`."""

    def __init__(self, model: ir.Model, applied: _Remark, left: _Remark) -> None:
        super().__init__(model)
        self._applied, self._left = applied, left
        self._heirs: dict[ir.Value, tuple[str | None, str | None]] = {}

    @cached_property
    def analysis(self) -> Analysis:
        """Facts about the model. Ask before delaying or storing any weight."""
        return analyze(self.model)

    def weight_casts(self) -> list[WeightCast]:
        self._take_casts_out_of_functions()
        self.sweep()
        casts = (node for node in all_nodes(self.model) if is_op(node, "Cast", "CastLike"))
        return [cast for cast in map(self._match, casts) if cast]

    def _match(self, node: ir.Node) -> WeightCast | None:
        if not node.inputs or len(node.outputs) != 1:
            return None
        weight, moves = behind_moves(node.inputs[0])
        if weight is None or not (node.outputs[0].is_graph_output() or node.outputs[0].uses()):
            return None
        tensor = stored_tensor(weight, self.model)
        if tensor is None:
            if weight.is_initializer() and weight.dtype in NARROW_FLOATS:
                no_data = weight.const_value is None
                reason = "has no data yet" if no_data else "is an input, which callers may override"
                self._left(node, f"weight {weight.name} {reason}")
            return None
        if tensor.dtype not in NARROW_FLOATS:
            return None
        if isinstance(tensor, SparseTensor):
            self._left(node, f"weight {weight.name} is sparse")
            return None
        target = self._target(node)
        if target != FLOAT:
            kind = "a type that is not known here" if target is None else f"{target}, not FLOAT"
            self._left(node, f"weight {weight.name} is cast to {kind}")
            return None
        return WeightCast(node, weight, tensor, tuple(moves))

    def _target(self, node: ir.Node) -> ir.DataType | None:
        if node.op_type == "Cast":
            to = node.attributes.get("to")
            return next((t for t in ir.DataType if to is not None and t == to.value), None)
        like = node.inputs[-1]
        return None if like is None else self.analysis[like].dtype

    def _take_casts_out_of_functions(self) -> None:
        """Where a function only casts an argument that is always a weight, cast at the calls."""
        calls: dict[ir.OperatorIdentifier, list[ir.Node]] = defaultdict(list)
        for node in all_nodes(self.model) if self.model.functions else ():
            calls[node.op_identifier()].append(node)
        for identifier, function in self.model.functions.items():
            for index, parameter in enumerate(function.inputs):
                given = {call: self._narrow_input(call, index) for call in calls[identifier]}
                users = parameter.consumers() if any(given.values()) else ()
                casts = [n for n in users if is_op(n, "Cast") and self._target(n) == FLOAT]
                if casts and len(casts) == len(users) and all(given.values()):
                    self._cast_at_calls(parameter, casts, list(given), index)
                elif casts:
                    reason = "is not always a weight, or has other uses; inline the function"
                    self._left(casts[0], f"argument {parameter.name} {reason}")

    def _narrow_input(self, node: ir.Node, index: int) -> bool:
        value = node.inputs[index] if index < len(node.inputs) else None
        tensor = value and stored_tensor(value, self.model)
        return tensor is not None and tensor.dtype in NARROW_FLOATS

    def _cast_at_calls(
        self, parameter: ir.Value, casts: list[ir.Node], calls: list[ir.Node], index: int
    ) -> None:
        for call in calls:
            wide = self.insert(call, "Cast", [call.inputs[index]], to=int(FLOAT))
            self.set_input(call, index, wide)
        parameter.type = parameter.type and ir.TensorType(FLOAT)
        for cast in casts:
            self._applied(cast, f"weight argument {parameter.name} is cast outside its function")
            self.replace(cast.outputs[0], parameter)

    def looks_up_rows(self, user: ir.Node, index: int) -> bool:
        """Whether this use of a weight picks rows of it by indices that come at run time."""
        indices = user.inputs[-1]
        if not is_op(user, "Gather") or index != 0 or indices is None:
            return False
        return not is_op(indices.producer(), "Constant") and not stored_tensor(indices, self.model)

    def cast_rows(self, node: ir.Node, cast: WeightCast) -> None:
        """Turn Gather(Cast(table)) into Cast(Gather(table)), in place so that the output stays."""
        rows = self.copy(node, node, [cast.node.inputs[0], node.inputs[1]])[0]
        rows.type = ir.TensorType(cast.tensor.dtype)
        gather = rows.producer()
        assert gather is not None
        gather.name, node.name = node.name, self.fresh_name("pf_cast")
        node.op_type = "Cast"
        node.attributes.clear()
        node.attributes.add(ir.AttrInt64("to", FLOAT))
        node.resize_inputs(1)
        self.set_input(node, 0, rows)

    def copy(
        self, node: ir.Node, before: ir.Node, inputs: Sequence[ir.Value | None]
    ) -> list[ir.Value]:
        """Put a copy of a node, with other inputs, ahead of `before`."""
        stem = f"pf_{node.op_type.lower()}"
        outputs = [
            ir.Value(name=old.name and self.fresh_name(stem), type=old.type, shape=old.shape)
            for old in node.outputs
        ]
        attributes = list(node.attributes.values())
        twin = ir.Node(node.domain, node.op_type, inputs, attributes, outputs=outputs)
        twin.name = self.fresh_name(f"{stem}_node")
        add_notes(twin, node)
        before.prepend(twin)
        return outputs

    def moved(self, wide: ir.Value, move: ir.Node, before: ir.Node) -> ir.Value:
        """Apply to an fp32 weight a move that was made on the 16-bit one."""
        result = self.copy(move, before, [wide, *move.inputs[1:]])[0]
        result.type = ir.TensorType(FLOAT)
        return result

    def inherit(self, new: ir.Value, old: ir.Value) -> None:
        """Give `new` the notes of a value that it equals, and its name once that is free."""
        producer = old.producer()
        add_notes(new, old)
        self._heirs.setdefault(new, (old.name, producer.name if producer else None))

    def finish(self) -> None:
        self.sweep()
        values, nodes = set[str | None](), set[str | None]()
        for graph in all_graphs(self.model) if self._heirs else ():
            values.update(graph.initializers, (value.name for value in graph.inputs))
            values.update(value.name for node in graph for value in node.outputs)
            nodes.update(node.name for node in graph)
        for heir, (name, node_name) in self._heirs.items():
            if name in values or heir.graph is None:
                continue
            heir.name = name
            values.add(name)
            if (producer := heir.producer()) and node_name and node_name not in nodes:
                producer.name = node_name
                nodes.add(node_name)


def add_notes(new: ir.Node | ir.Value, old: ir.Node | ir.Value) -> None:
    """Carry a doc string and metadata over, where `new` has none of its own."""
    new.doc_string = new.doc_string or old.doc_string
    new.metadata_props.update(old.metadata_props | new.metadata_props)
