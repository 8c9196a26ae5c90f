"""Keep weights 16-bit, and make each Cast wait until its result is needed."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np
import onnx_ir as ir

from onnx_preflight.analysis import is_lazy_weight_gate, is_small_vector
from onnx_preflight.graph import RANDOM_OPS, all_nodes, is_fixed_initializer, is_op, subgraphs
from onnx_preflight.pieces import first_cut_input, piece_loops
from onnx_preflight.rewrites.support import PassContext, RewritePass, copy_notes
from onnx_preflight.rewrites.weights.casts import (
    WeightCast,
    cast_rows,
    find_weight_casts,
    looks_up_rows,
    repeat_move,
)
from onnx_preflight.storage import prefer_external_data
from onnx_preflight.targets import unannotated_values
from onnx_preflight.units import show_bytes

_BOOL, _FLOAT, _INT64 = ir.DataType.BOOL, ir.DataType.FLOAT, ir.DataType.INT64
_INTEGERS = {dtype for dtype in ir.DataType if dtype.is_integer() and dtype.bitwidth >= 8}
_NUMBERS = {_BOOL, ir.DataType.FLOAT16, _FLOAT, ir.DataType.DOUBLE, *_INTEGERS}
# All inputs of these are numeric tensors, even where the analysis cannot tell which kind.
_ARITHMETIC = ("MatMul", "Gemm", "Conv", "ConvTranspose", "LSTM", "GRU", "RNN", "Add", "Mul")
_MAX_DERIVED_NODES = 16


class LazyWeightsPass(RewritePass):
    """Make the Cast of each fp16 or bf16 weight depend on the activation that it is used with.

    The runtime can then neither fold the Cast at load nor run it early, so one fp32 weight exists
    at a time and the 16-bit ones stay mapped. The weight is reshaped to `shape * flag`, where
    `flag` says whether the activation sums to anything. A 0 in a Reshape copies the dim, so both
    values of the flag give the weight's own shape, for NaN and empty activations too.

    1. For Gather, the gathered rows are cast.
    2. For each other user the weight is cast anew, in the branch or loop body that uses it. Up to
       16 constant nodes in between, such as a weight norm, move with it.
    3. For a user in a Loop over pieces it is cast once, ahead of the Loop.

    Left alone: small vectors such as biases, weights whose users have no activation, and those
    that PrecastWeightsPass leaves.
    """

    name = "lazy-weights"

    def rewrite(self, context: PassContext) -> None:
        casts = [cast for cast in find_weight_casts(context) if _is_worth_delaying(context, cast)]
        if not casts:
            return
        delayer = _Delayer(context, casts)
        for node in list(all_nodes(context.model)):
            delayer.visit(node)
        for cast in casts:
            if cast in delayer.delayed:
                name, size = cast.weight.name, show_bytes(cast.tensor.nbytes)
                context.applied(cast.node, f"weight {name} ({size}) is cast just before each use")
        context.edit.sweep()
        if delayer.delayed:
            prefer_external_data(context.model)
            _erase_dims(context)
        for cast in casts:
            if cast.node.graph is not None:  # it still has a user
                reason = f"a use of {cast.weight.name} has no activation to wait for"
                context.left(cast.node, reason)


def _is_worth_delaying(context: PassContext, cast: WeightCast) -> bool:
    if any(map(is_lazy_weight_gate, cast.moves)) or cast.tensor.size == 0:
        return False
    if is_small_vector(cast.tensor):
        context.left(cast.node, f"weight {cast.weight.name} is too small to be worth delaying")
        return False
    return True


def _erase_dims(context: PassContext) -> None:
    for value in unannotated_values(context.model):
        if value.shape is not None:
            context.edit.annotate(value, None, ir.Shape([None] * len(value.shape)))


class _Delayer:
    """Walks the nodes in order, and gives each user of a weight a copy that waits.

    `is_lazy_weight_gate` recognizes the nodes that this builds, in files of every release: add a
    new form there, and keep the old one.
    """

    def __init__(self, context: PassContext, casts: Sequence[WeightCast]) -> None:
        self.delayed: set[WeightCast] = set()
        self._model, self._edit, self._facts = context.model, context.edit, context.facts
        self._casts: dict[ir.Node | None, WeightCast] = {cast.node: cast for cast in casts}
        self._piece_loops: dict[ir.Graph | None, ir.Node] = {
            subgraphs(loop)[0]: loop for loop in piece_loops(context.model)
        }
        self._constant_nodes: set[ir.Node | None] = set()
        # The constant nodes downstream of a weight, and how many nodes each takes to make.
        self._derived: dict[ir.Node | None, int] = {}
        self._flags: dict[tuple[ir.Value, ir.Graph | None], ir.Value] = {}
        self._copies: dict[tuple[ir.Node, ir.Value], Sequence[ir.Value]] = {}

    def visit(self, node: ir.Node) -> None:
        inputs = [value for value in node.inputs if value is not None]
        if node in self._casts:
            self._constant_nodes.add(node)
            self._derived[node] = 1
        elif _is_pure(node) and all(map(self._is_constant, inputs)):
            self._constant_nodes.add(node)
            cost = sum(self._derived.get(value.producer(), 0) for value in inputs)
            if 0 < cost < _MAX_DERIVED_NODES:
                self._derived[node] = cost + 1
        else:
            for index, value in enumerate(node.inputs):
                if value is not None and value.producer() in self._derived:
                    self._delay(node, index, value)

    def _is_constant(self, value: ir.Value) -> bool:
        if is_fixed_initializer(value, self._model):
            return True
        return value.producer() is not None and value.producer() in self._constant_nodes

    def _delay(self, user: ir.Node, index: int, value: ir.Value) -> None:
        cast = self._casts.get(value.producer())
        if (loop := self._piece_loops.get(user.graph)) is not None:  # case 3
            flag = self._flag(first_cut_input(loop), loop)
            self._edit.set_input(user, index, self._waiting_copy(value, flag, loop))
        elif cast is not None and looks_up_rows(self._model, user, index):  # case 1
            cast_rows(self._edit, user, cast)
            self.delayed.add(cast)
        elif (activation := self._activation(user)) is not None:  # case 2
            flag = self._flag(activation, user)
            self._edit.set_input(user, index, self._waiting_copy(value, flag, user))

    def _activation(self, user: ir.Node) -> ir.Value | None:
        """The user's first input that comes at run time and can be summed."""
        for value in user.inputs:
            if value is None or self._is_constant(value):
                continue
            fact = self._facts[value]
            if not fact.container and (fact.dtype in _NUMBERS or is_op(user, *_ARITHMETIC)):
                return value
        return None

    def _flag(self, activation: ir.Value, user: ir.Node) -> ir.Value:
        """An int64 that is 0 or 1, and that exists only once the activation does."""
        key = (activation, user.graph)
        if key not in self._flags:
            if self._facts[activation].dtype != _FLOAT:
                activation = self._cast(user, activation, _FLOAT)
            # From the data and not the shape, which the runtime folds wherever it is static.
            total = self._edit.insert(user, "ReduceSum", [activation], keepdims=0)
            self._edit.annotate(total, _FLOAT, ir.Shape([]))
            self._flags[key] = self._cast(user, self._cast(user, total, _BOOL), _INT64)
        return self._flags[key]

    def _waiting_copy(
        self, value: ir.Value | None, flag: ir.Value, user: ir.Node
    ) -> ir.Value | None:
        """An equal value whose weights are cast only once `flag` exists."""
        if value is None or (node := value.producer()) is None or node not in self._derived:
            return value
        if (node, flag) not in self._copies:
            if node in self._casts:
                outputs = [self._waiting_cast(self._casts[node], flag, user)]
            else:
                inputs = [self._waiting_copy(operand, flag, user) for operand in node.inputs]
                outputs = self._edit.insert_copy(user, node, inputs)
            for new, old in zip(outputs, node.outputs):
                self._edit.inherit(new, old)
            self._copies[node, flag] = outputs
            self._constant_nodes.add(outputs[0].producer())  # never wait for a weight
        return self._copies[node, flag][node.outputs.index(value)]

    def _waiting_cast(self, cast: WeightCast, flag: ir.Value, user: ir.Node) -> ir.Value:
        edit, dims = self._edit, cast.tensor.shape.numpy()
        target = edit.insert(user, "Mul", [flag, self._dims_constant(dims, user)])
        edit.annotate(target, _INT64, ir.Shape([len(dims)]))
        held = edit.insert(user, "Reshape", [cast.weight, target])
        edit.annotate(held, cast.tensor.dtype, ir.Shape(dims))
        wide = self._cast(user, held, _FLOAT)
        widen = wide.producer()
        assert widen is not None
        copy_notes(widen, cast.node)
        for move in cast.moves:  # after the Cast: before it, they would be folded into a copy
            wide = repeat_move(edit, user, move, wide)
        self.delayed.add(cast)
        return wide

    def _dims_constant(self, dims: Sequence[int], user: ir.Node) -> ir.Value:
        if self._edit.can_store(user.graph, _INT64):
            return self._edit.integers(user.graph, dims)
        return self._cast(user, self._edit.constant(user.graph, np.array(dims, np.float64)), _INT64)

    def _cast(self, before: ir.Node, value: ir.Value, dtype: ir.DataType) -> ir.Value:
        result = self._edit.insert(before, "Cast", [value], to=int(dtype))
        self._edit.annotate(result, dtype, None if value.shape is None else ir.Shape(value.shape))
        return result


def _is_pure(node: ir.Node) -> bool:
    return node.domain == "" and node.op_type not in RANDOM_OPS and not subgraphs(node)
