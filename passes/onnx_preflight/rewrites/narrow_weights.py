"""What the two weights passes share: finding 16-bit weights behind Casts, and moving the Casts."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property

import onnx_ir as ir

from onnx_preflight.analysis import Analysis, analyze
from onnx_preflight.graph import all_graphs, all_nodes, is_op, stored_tensor
from onnx_preflight.rewrites.editing import Editor

FLOAT = ir.DataType.FLOAT
WAIT_PREFIX = "pf_wait"  # names the Reshape that holds a lazy weight back

_NARROW = (ir.DataType.FLOAT16, ir.DataType.BFLOAT16)
_MOVES = ("Transpose", "Reshape", "Flatten", "Squeeze", "Unsqueeze", "Identity")
_MAX_MOVES = 16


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


def is_wait(node: ir.Node) -> bool:
    return node.op_type == "Reshape" and (node.name or "").startswith(WAIT_PREFIX)


class WeightEditor(Editor):
    """An editor for one run of a weights pass. `left` hears of each weight that must stay."""

    def __init__(self, model: ir.Model, left: Callable[[ir.Node, str], None]) -> None:
        super().__init__(model)
        self._left = left
        self._heirs: dict[ir.Value, tuple[str | None, str | None]] = {}

    @cached_property
    def analysis(self) -> Analysis:
        """Facts about the model. Ask before the first edit."""
        return analyze(self.model)

    def weight_casts(self) -> list[WeightCast]:
        found = []
        for node in all_nodes(self.model):
            if is_op(node, "Cast", "CastLike") and (cast := self._match(node)):
                found.append(cast)
            elif self.model.functions and node.op_identifier() in self.model.functions:
                self._note_arguments(node)
        return found

    def _match(self, node: ir.Node) -> WeightCast | None:
        if not node.inputs or len(node.outputs) != 1:
            return None
        weight, moves = node.inputs[0], list[ir.Node]()
        while weight and (move := weight.producer()) and is_op(move, *_MOVES) and move.inputs:
            if len(moves) == _MAX_MOVES:
                return None
            weight, moves = move.inputs[0], [move, *moves]
        if weight is None or not (node.outputs[0].is_graph_output() or node.outputs[0].uses()):
            return None
        tensor = stored_tensor(weight, self.model)
        if tensor is None:
            if weight.is_initializer() and weight.dtype in _NARROW:
                no_data = weight.const_value is None
                reason = "has no data yet" if no_data else "is an input, which callers may override"
                self._left(node, f"weight {weight.name} {reason}")
            return None
        if tensor.dtype not in _NARROW:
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

    def _note_arguments(self, call: ir.Node) -> None:
        for value in call.inputs:
            tensor = value and stored_tensor(value, self.model)
            if value and tensor is not None and tensor.dtype in _NARROW:
                self._left(call, f"weight {value.name} goes into a function; inline it first")

    def looks_up_rows(self, user: ir.Node, index: int) -> bool:
        """Whether this use of a weight picks rows of it by indices that come at run time."""
        indices = user.inputs[-1]
        if not is_op(user, "Gather") or index != 0 or indices is None:
            return False
        return not is_op(indices.producer(), "Constant") and not stored_tensor(indices, self.model)

    def cast_rows(self, gather: ir.Node, cast: WeightCast) -> ir.Value:
        """Turn Gather(Cast(table)) into Cast(Gather(table)), and return the new result."""
        rows = self.copy(gather, gather, [cast.node.inputs[0], gather.inputs[1]])[0]
        rows.type = ir.TensorType(cast.tensor.dtype)
        wide = self.insert(gather, "Cast", [rows], to=int(FLOAT))
        wide.type, wide.shape = ir.TensorType(FLOAT), gather.outputs[0].shape
        self.inherit(wide, gather.outputs[0])
        self.replace(gather.outputs[0], wide)
        return wide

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
