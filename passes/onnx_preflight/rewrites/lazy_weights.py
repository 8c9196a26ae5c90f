"""Keep weights 16-bit, and make each Cast wait until its result is needed."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np
import onnx_ir as ir

from onnx_preflight.analysis import WAIT_PREFIX, is_small_vector, is_wait
from onnx_preflight.graph import RANDOM_OPS, all_nodes, is_fixed_initializer, is_op, subgraphs
from onnx_preflight.rewrites.support.base import RewritePass
from onnx_preflight.rewrites.support.narrow_weights import (
    FLOAT,
    WeightCast,
    WeightEditor,
    add_notes,
    unannotated_values,
)
from onnx_preflight.storage import prefer_external_data
from onnx_preflight.units import show_bytes

_BOOL, _INT64 = ir.DataType.BOOL, ir.DataType.INT64
_NUMBERS = {_BOOL, ir.DataType.FLOAT16, FLOAT, ir.DataType.DOUBLE} | {
    dtype for dtype in ir.DataType if dtype.is_integer() and dtype.bitwidth >= 8
}
# All inputs of these are numeric tensors, even where the analysis cannot tell which kind.
_ARITHMETIC = ("MatMul", "Gemm", "Conv", "ConvTranspose", "LSTM", "GRU", "RNN", "Add", "Mul")
_MAX_DERIVED_NODES = 16


class LazyWeightsPass(RewritePass):
    """Make the Cast of each fp16 or bf16 weight depend on the activation that it is used with.

    The runtime can then neither fold the Cast at load nor run it early, so one fp32 weight exists
    at a time and the 16-bit ones stay mapped. The weight is reshaped to `shape * flag`, where
    `flag` says whether the activation sums to anything. A 0 in a Reshape copies the dim, so both
    values of the flag give the weight's own shape, for NaN and empty activations too.

    - A weight with several users is cast for each, with the constant nodes in between.
    - For Gather, the gathered rows are cast.
    - Left alone: small vectors such as biases, weights whose users have no activation, and those
      that PrecastWeightsPass leaves.
    """

    name = "lazy-weights"

    def _rewrite(self, model: ir.Model) -> None:
        editor = WeightEditor(model, self._applied, self._left)
        casts = [cast for cast in editor.weight_casts() if self._is_worth_delaying(cast)]
        if not casts:
            editor.finish()
            return
        delayer = _Delayer(editor, casts)
        for node in list(all_nodes(model)):
            delayer.visit(node)
        for cast in casts:
            name, size = cast.weight.name, show_bytes(cast.tensor.nbytes)
            if cast in delayer.delayed:
                self._applied(cast.node, f"weight {name} ({size}) is cast just before each use")
                prefer_external_data(model)
        editor.finish()
        for value in unannotated_values(model) if delayer.delayed else ():
            value.shape = None if value.shape is None else ir.Shape([None] * len(value.shape))
        for cast in casts:
            if cast.node.graph is not None:
                self._left(cast.node, f"a use of {cast.weight.name} has no activation to wait for")

    def _is_worth_delaying(self, cast: WeightCast) -> bool:
        if any(map(is_wait, cast.moves)) or not cast.tensor.size:
            return False
        if is_small_vector(cast.tensor):
            self._left(cast.node, f"weight {cast.weight.name} is too small to be worth delaying")
            return False
        return True


class _Delayer:
    """Walks the nodes in order, and gives each user of a weight a copy that waits."""

    def __init__(self, editor: WeightEditor, casts: Sequence[WeightCast]) -> None:
        self.delayed: set[WeightCast] = set()
        self._editor = editor
        self._casts = {cast.node: cast for cast in casts}
        self._constant_nodes: set[ir.Node] = set()
        # The constant nodes downstream of a weight, and how many nodes each takes to make.
        self._derived: dict[ir.Node | None, int] = {}
        self._flags: dict[tuple[ir.Value, ir.Graph | None], ir.Value] = {}
        self._copies: dict[tuple[ir.Node, ir.Value], Sequence[ir.Value]] = {}
        self._analysis = editor.analysis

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
        model = self._editor.model
        return value.producer() in self._constant_nodes or is_fixed_initializer(value, model)

    def _delay(self, user: ir.Node, index: int, value: ir.Value) -> None:
        cast = self._casts.get(value.producer() or user)
        if cast is not None and self._editor.looks_up_rows(user, index):
            self._editor.cast_rows(user, cast)
            self.delayed.add(cast)
        elif (flag := self._flag(user)) is not None:
            self._editor.set_input(user, index, self._waiting(value, flag, user))

    def _flag(self, user: ir.Node) -> ir.Value | None:
        """An int64 that is 0 or 1, and that exists only once the user's activation does."""
        for value in user.inputs:
            if value is None or self._is_constant(value):
                continue
            fact = self._analysis[value]
            if fact.container or not (fact.dtype in _NUMBERS or is_op(user, *_ARITHMETIC)):
                continue
            key = (value, user.graph)
            if key not in self._flags:
                # From the data and not the shape, which the runtime folds wherever it is static.
                if fact.dtype != FLOAT:
                    value = self._insert(user, "Cast", [value], FLOAT, value.shape, to=int(FLOAT))
                total = self._insert(user, "ReduceSum", [value], FLOAT, (), keepdims=0)
                truth = self._insert(user, "Cast", [total], _BOOL, (), to=int(_BOOL))
                self._flags[key] = self._insert(user, "Cast", [truth], _INT64, (), to=int(_INT64))
            return self._flags[key]
        return None

    def _waiting(self, value: ir.Value | None, flag: ir.Value, user: ir.Node) -> ir.Value | None:
        """An equal value whose weights are cast only once `flag` exists."""
        node = value and value.producer()
        if value is None or node is None or node not in self._derived:
            return value
        if (node, flag) not in self._copies:
            if node in self._casts:
                outputs = [self._waiting_cast(self._casts[node], flag, user)]
            else:
                inputs = [self._waiting(operand, flag, user) for operand in node.inputs]
                outputs = self._editor.copy(node, user, inputs)
            for new, old in zip(outputs, node.outputs):
                self._editor.inherit(new, old)
            self._copies[node, flag] = outputs
            self._constant_nodes.add(outputs[0].producer() or node)  # never wait for a weight
        return self._copies[node, flag][value.index() or 0]

    def _waiting_cast(self, cast: WeightCast, flag: ir.Value, user: ir.Node) -> ir.Value:
        editor, dims = self._editor, cast.tensor.shape.numpy()
        target = self._insert(user, "Mul", [flag, self._shape(dims, user)], _INT64, [len(dims)])
        held = self._insert(user, "Reshape", [cast.weight, target], cast.tensor.dtype, dims)
        wide = self._insert(user, "Cast", [held], FLOAT, dims, to=int(FLOAT))
        wait, widen = held.producer(), wide.producer()
        assert wait is not None and widen is not None
        wait.name = editor.fresh_name(WAIT_PREFIX)
        add_notes(widen, cast.node)
        for move in cast.moves:  # after the Cast: before it, they would be folded into a copy
            wide = editor.moved(wide, move, user)
        self.delayed.add(cast)
        return wide

    def _shape(self, dims: Sequence[int], user: ir.Node) -> ir.Value:
        assert user.graph is not None
        if self._editor.can_store(user.graph, _INT64):
            return self._editor.constant(user.graph, np.array(dims, np.int64))
        floats = self._editor.constant(user.graph, np.array(dims, np.float64))
        return self._insert(user, "Cast", [floats], _INT64, [len(dims)], to=int(_INT64))

    def _insert(
        self,
        before: ir.Node,
        op_type: str,
        inputs: Sequence[ir.Value],
        dtype: ir.DataType,
        dims: ir.Shape | Sequence[int] | None,
        **attributes: int,
    ) -> ir.Value:
        value = self._editor.insert(before, op_type, inputs, **attributes)
        value.type, value.shape = ir.TensorType(dtype), None if dims is None else ir.Shape(dims)
        return value


def _is_pure(node: ir.Node) -> bool:
    return node.domain == "" and node.op_type not in RANDOM_OPS and not subgraphs(node)
