"""Fold what is the same in every run, without changing a bit or bloating the model."""

from __future__ import annotations

from typing import Any

import numpy as np
import onnx_ir as ir
from numpy.typing import NDArray

from onnx_preflight.analysis import (
    FLOAT_BITS,
    INTEGER_RANGES,
    MALFORMED,
    Call,
    Fact,
    describe_overflow,
    kernels,
)
from onnx_preflight.errors import InputError
from onnx_preflight.graph import all_graphs, is_op, label, stored_tensor, subgraphs
from onnx_preflight.rewrites.support.branches import inline_branch
from onnx_preflight.rewrites.support.oversized import oversized_constants, rederive
from onnx_preflight.rewrites.support.rounds import Round, RoundsPass
from onnx_preflight.units import show_bytes

_MAX_MOVED = 2**20  # bytes of one tensor; anything larger is a weight, and stays on disk
_MAX_HELD = 32 * 2**20  # bytes of all results, which stay in memory until the model is saved
_MAX_COMPUTED = 2**14  # elements, for arithmetic in Python integers
_TRIVIAL = 16  # bytes; a copy of this much is no duplicate
_OVERHEAD = 64  # bytes that a stored tensor takes beside its data
_GROWN = "pf_grown"  # names the constants that count against the budget, in later runs too


class GuardedFoldConstantsPass(RoundsPass):
    """Fold integer and boolean arithmetic, proven shapes, data movement and constant Ifs.

    A result outside its type is folded to what the runtime wraps it to, with a warning.

    Left alone: float math; results that runtimes do not agree on, such as a huge Pow;
    overridable initializers; tensors above 1 MiB; moves that would copy a shared weight.

    Args:
        max_growth: The most bytes that all folds together may add to the model.
    """

    name = "fold-constants"

    def __init__(self, max_growth: int = 64 * 1024) -> None:
        super().__init__()
        self.max_growth = max_growth

    def _rewrite(self, model: ir.Model) -> None:
        for node, message in rederive(model):
            self._applied(node, message, warning=True)
        for node, numbers in oversized_constants(model):
            raise InputError(
                f"the Constant {label(node)} holds {numbers}, which is outside int64. An earlier "
                "tool did arithmetic on a Slice sentinel; run ReplaceSliceSentinelsPass before it"
            )
        self._held = 0
        super()._rewrite(model)

    def _round(self, look: Round) -> None:
        self._grown: int | None = None  # counted when first needed
        self._shared: set[ir.Value] = set()
        proven: list[ir.Value] = []
        for node in look.nodes():
            self._visit(look, node, proven)
        # Last first: a value needs no constant of its own once all its users are folded.
        for value in reversed(proven):
            self._fold_proven(look, value)

    def _visit(self, look: Round, node: ir.Node, proven: list[ir.Value]) -> None:
        if is_op(node, "Constant"):
            return
        if is_op(node, "If") and (condition := look.facts[node.inputs[0]].constant):
            name = "then_branch" if condition[0] else "else_branch"
            if not node.attributes[name].is_ref() and look.may_edit(
                node.attributes[name].as_graph()
            ):
                self._applied(node, f"its condition is constant; kept the {name}")
                for moved in inline_branch(look.edit, node, node.attributes[name].as_graph()):
                    if moved not in look.fragile:
                        self._visit(look, moved, proven)
                return
        found = [value for value in node.outputs if _is_proven(node, look, look.facts[value])]
        proven += found
        if not found and node.domain == "" and len(node.outputs) == 1:
            self._fold_stored(look, node)

    def _fold_proven(self, look: Round, value: ir.Value) -> None:
        node, fact = value.producer(), look.facts[value]
        assert node is not None and fact.dtype is not None
        if node.graph is None:
            return
        overflow = _overflow(look, node, look.facts.unwrapped(node), fact.constant)
        if value.is_graph_output() or value.uses():
            array = np.array(fact.constant, fact.dtype.numpy()).reshape(fact.dims or ())
            if not self._store(look, value, array, freed=[]):
                return
        elif len(node.outputs) == 1:
            look.edit.remove(node)
        else:
            return
        self._applied(node, overflow or "folded", warning=bool(overflow))

    def _fold_stored(self, look: Round, node: ir.Node) -> None:
        """Fold a node over constants that are too large, or not integer, for the analysis."""
        op, fact = node.op_type, look.facts[node.outputs[0]]
        if op not in kernels.MOVES and op not in kernels.ARITHMETIC and op != "ConstantOfShape":
            return
        dtype, count = fact.dtype, fact.count
        if dtype is None or count is None or dtype == ir.DataType.STRING or dtype.bitwidth < 8:
            return
        operands = [value for value in node.inputs if value is not None]
        tensors = {value: stored_tensor(value, look.model) for value in operands}
        if any(t is None and not _is_integer_constant(look.facts[v]) for v, t in tensors.items()):
            return
        if op in kernels.ARITHMETIC and not all(
            look.facts[v].dtype in INTEGER_RANGES for v in (*operands, *node.outputs)
        ):
            return
        if exact := look.facts.unwrapped(node):
            reason = f"{op} gives {max(exact, key=abs)}, which runtimes compute differently"  # type: ignore[arg-type]
            self._left(node, _overflow(look, node, exact, None) or reason, warning=True)
            return
        stored = {value: tensor for value, tensor in tensors.items() if tensor is not None}
        size = count * int(dtype.itemsize)
        if any(t.nbytes > _MAX_MOVED for t in stored.values()) or self._held > _MAX_HELD:
            self._left(node, "it reads a weight, which stays on disk")
            return
        data = operands if op in kernels.ARITHMETIC or op == "Concat" else operands[:1]
        large = [value for value in data if value in stored and stored[value].nbytes > _TRIVIAL]
        shared = next((value for value in large if self._is_shared(value, node)), None)
        if shared is not None and size > _TRIVIAL:
            self._left(node, f"folding would duplicate {shared.name}, which has other users")
            return
        freed = [stored[value] for value in dict.fromkeys(large) if value not in self._shared]
        if not self._affordable(look, node, size, freed):
            return
        try:
            array, overflow = _evaluate(look, node, fact)
        except (*MALFORMED, OSError):
            return
        if self._store(look, node.outputs[0], array, freed):
            self._held += size
            self._applied(node, overflow or "folded", warning=bool(overflow))

    def _is_shared(self, value: ir.Value, user: ir.Node) -> bool:
        if value not in self._shared and (value.is_graph_output() or value.consumers() != (user,)):
            self._shared.add(value)
        return value in self._shared

    def _cost(self, node: ir.Node, size: int, freed: list[ir.TensorProtocol]) -> int:
        """What a result counts against the budget: nothing if it is no larger than what goes."""
        names = [node.name, node.op_type, *(v and v.name for v in (*node.inputs, *node.outputs))]
        gone = sum(len(name or "") + 2 for name in names) + 12 * len(node.attributes)
        gone += sum(tensor.nbytes for tensor in freed if not _charge(tensor))
        return 0 if size <= max(gone, _TRIVIAL) else size + _OVERHEAD

    def _affordable(
        self, look: Round, node: ir.Node, size: int, freed: list[ir.TensorProtocol]
    ) -> bool:
        cost = self._cost(node, size, freed)
        # The last eighth is for shapes, which unlock other folds.
        budget = self.max_growth if size <= 256 else self.max_growth * 7 // 8
        if self._grown is None and (cost or any(map(_charge, freed))):
            self._grown = sum(map(_charge, _stored(look.model)))
        if cost and (self._grown or 0) - sum(map(_charge, freed)) + cost > budget:
            self._left(node, f"its result of {show_bytes(size)} would grow the model too much")
            return False
        return True

    def _store(
        self, look: Round, value: ir.Value, array: NDArray[Any], freed: list[ir.TensorProtocol]
    ) -> bool:
        node, edit = value.producer(), look.edit
        assert node is not None and node.graph is not None
        dtype = ir.DataType.from_numpy(array.dtype)
        as_node = value.is_graph_output()
        if not edit.can_store(node.graph, dtype, as_node=as_node):
            self._left(node, f"before opset 9, a Constant node cannot be {dtype}")
            return False
        if not self._affordable(look, node, array.nbytes, freed):
            return False
        if as_node and (len(node.outputs) > 1 or subgraphs(node)):
            return False
        cost = self._cost(node, array.nbytes, freed)
        if self._grown is not None:
            self._grown += cost - sum(map(_charge, freed))
        stem = _GROWN if cost else "pf_const"
        if as_node:
            tensor = ir.Tensor(np.array(array, order="C"), name=stem)
            edit.become(node, "Constant", [], value=tensor)
        else:
            edit.replace(value, edit.constant(node.graph, array, stem))
            if len(node.outputs) == 1:
                edit.remove(node)
        return True


def _is_integer_constant(fact: Fact) -> bool:
    return fact.dtype in INTEGER_RANGES and fact.constant is not None


def _is_proven(node: ir.Node, look: Round, fact: Fact) -> bool:
    if fact.constant is None:
        return False
    if fact.dtype not in FLOAT_BITS:
        return True
    # A small integer has a float of its own, so this is no float math.
    source = look.facts[node.inputs[0]] if is_op(node, "Cast", "CastLike") else fact
    return _is_integer_constant(source) and source.constant == fact.constant


def _evaluate(look: Round, node: ir.Node, fact: Fact) -> tuple[NDArray[Any], str | None]:
    """A node's result on stored tensors, and the overflow in it, if any."""
    assert fact.dtype is not None and fact.dims is not None
    call = look.facts.call(node)
    if node.op_type == "ConstantOfShape":
        fill = call.attr("value")
        return np.full(
            fact.dims, 0 if fill is None else fill.numpy().flat[0], fact.dtype.numpy()
        ), None
    arrays = [None if value is None else _array(look, value) for value in node.inputs]
    facts = [None if a is None else Fact(ir.DataType.from_numpy(a.dtype), a.shape) for a in arrays]
    moves = node.op_type in kernels.MOVES
    for index, (array, known) in enumerate(zip(arrays, facts)):
        if array is not None and known is not None and known.dtype in INTEGER_RANGES:
            if max(array.size, 0 if moves else fact.count or 0) <= _MAX_COMPUTED:
                facts[index] = known._replace(elements=tuple(map(int, array.flat)))
    call = Call(call.engine, node, facts)
    if moves:
        present = [array for array in arrays if array is not None]
        return kernels.MOVES[node.op_type](call, fact.dims, *present).reshape(fact.dims), None
    for index in range(len(facts)):
        if call.has(index):
            call.elements(index)
    exact = kernels.compute(call, fact)
    held = kernels.wrapped(call, fact, exact)
    return np.array(held, fact.dtype.numpy()).reshape(fact.dims), _overflow(look, node, exact, held)


def _array(look: Round, value: ir.Value) -> NDArray[Any]:
    tensor, fact = stored_tensor(value, look.model), look.facts[value]
    if tensor is not None:
        return np.asarray(tensor.numpy())
    assert fact.dtype is not None
    return np.array(fact.constant, fact.dtype.numpy()).reshape(fact.dims or ())


def _overflow(
    look: Round, node: ir.Node, exact: tuple[Any, ...] | None, held: tuple[Any, ...] | None
) -> str | None:
    lo, hi = INTEGER_RANGES.get(look.facts[node.outputs[0]].dtype, (0, 0))
    for index, x in enumerate(exact or ()):
        if isinstance(x, int) and not lo <= x <= hi:
            outcome = (
                "left to the runtime" if held is None else f"the runtime wraps it to {held[index]}"
            )
            return f"{describe_overflow(look.facts, node, x)}; {outcome}"
    return None


def _stored(model: ir.Model) -> list[ir.TensorProtocol]:
    values = [
        value
        for graph in all_graphs(model)
        for value in (
            *graph.initializers.values(),
            *(n.outputs[0] for n in graph if is_op(n, "Constant")),
        )
    ]
    return [tensor for value in values if (tensor := stored_tensor(value, model)) is not None]


def _charge(tensor: ir.TensorProtocol) -> int:
    return tensor.nbytes + _OVERHEAD if (tensor.name or "").startswith(_GROWN) else 0
