"""Fold what is the same in every run, without changing a bit or bloating the model."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np
import onnx_ir as ir
from numpy.typing import NDArray

from onnx_preflight.analysis import (
    ARITHMETIC,
    FLOAT_BITS,
    INTEGER_RANGES,
    MOVES,
    Analysis,
    Evaluation,
    Fact,
    Int,
    can_evaluate,
    describe_overflow,
    evaluate_node,
)
from onnx_preflight.errors import InputError
from onnx_preflight.graph import is_op, label, producer_of, stored_tensor, subgraphs
from onnx_preflight.rewrites.folding.growth import GrowthBudget
from onnx_preflight.rewrites.folding.runtime_kernels import is_float_math, run_in_runtime
from onnx_preflight.rewrites.support import (
    PassContext,
    RewritePass,
    constant_target,
    inline_branch,
    mend_oversized_constants,
    oversized_constants,
    repeat_until_stable,
    shields_weight,
)
from onnx_preflight.units import parse_bytes, show_bytes

_MAX_OPERAND_BYTES = 2**20  # anything larger is a weight, and stays on disk
_MAX_HELD_BYTES = 32 * 2**20  # of all results, which stay in memory until the model is saved
_TRIVIAL_BYTES = 16  # a copy of this much is no duplicate
_KERNEL_DEPENDENT = "its bits depend on the kernel; --fold-floats folds it with ONNX Runtime's"


class GuardedFoldConstantsPass(RewritePass):
    """Fold exact arithmetic, proven shapes, data movement and constant Ifs.

    1. An If with a constant condition becomes the branch that it takes.
    2. A value whose elements the analysis has proven becomes a constant.
    3. Data movement and integer arithmetic on larger stored tensors are computed, and so are the
       float ops that IEEE 754 rounds one way, such as Add, Div, Sqrt and Floor.
    4. A Reshape target is folded whole, not in part, where that is exact. In a half-folded one,
       ONNX Runtime's optimizer puts a -1, which fails on an empty tensor.

    A result outside its type is folded to what the runtime wraps it to, with a warning.

    Left alone: float16 math; results that runtimes do not agree on, such as Exp or a huge Pow;
    overridable initializers; tensors above 1 MiB; moves that would copy a shared weight; empty
    results that only a Constant node could hold.

    Args:
        max_growth: The most bytes that all folds together may add to the model, such as `2MiB`.
        fold_floats: Fold the other float32 and float64 math too, with ONNX Runtime's kernels.
            Another runtime or processor might have rounded it otherwise.
    """

    name = "fold-constants"
    shares_facts = True

    def __init__(self, max_growth: int | str = 64 * 1024, *, fold_floats: bool = False) -> None:
        super().__init__()
        if isinstance(max_growth, str):
            max_growth = 0 if max_growth == "0" else parse_bytes(max_growth, "a limit on growth")
        self.max_growth = max_growth
        self.fold_floats = fold_floats

    def rewrite(self, context: PassContext) -> None:
        mend_oversized_constants(context)
        for node, numbers in oversized_constants(context):
            raise InputError(
                f"the Constant {label(node)} holds {numbers}, which is outside int64. An earlier "
                "tool did arithmetic on a Slice sentinel; run ReplaceSliceSentinelsPass before it"
            )
        repeat_until_stable(context, _Folder(context, self.max_growth, self.fold_floats).one_round)


class _Folder:
    """The state of one run of the pass."""

    def __init__(self, context: PassContext, max_growth: int, fold_floats: bool) -> None:
        self._context = context
        self._max_growth = max_growth
        self._fold_floats = fold_floats
        self._held_bytes = 0
        self._begin_round()

    def _begin_round(self) -> None:
        self._budget = GrowthBudget(self._context.model, self._max_growth)
        self._shared: set[ir.Value] = set()
        self._proven: list[ir.Value] = []

    def one_round(self) -> None:
        self._begin_round()
        for node in self._context.nodes():
            self._visit(node)
        # Last first: a value needs no constant of its own once all its users are folded.
        for value in reversed(self._proven):
            self._fold_proven(value)

    def _visit(self, node: ir.Node) -> None:
        if is_op(node, "Constant") or shields_weight(node):
            return
        if is_op(node, "If") and self._fold_if(node):  # case 1
            return
        proven = [value for value in node.outputs if _is_proven(node, value, self._context.facts)]
        if proven:  # case 2
            self._proven += proven
        elif len(node.outputs) == 1 and self._has_constant_operands(node):  # case 3
            self._fold_stored(node)
        if is_op(node, "Reshape") and not proven and node.graph is not None:  # case 4
            self._fold_target(node)

    def _fold_target(self, node: ir.Node) -> None:
        context, edit = self._context, self._context.edit
        target = constant_target(node, context.facts)
        if target is None or not self._may_gain_minus_one(node.inputs[1]):
            return
        if edit.can_store(node.graph, ir.DataType.INT64):
            edit.set_input(node, 1, edit.integers(node.graph, target))
            edit.set_attribute(node, "allowzero", None)
            context.applied(node, f"folded its target to {target}")

    def _may_gain_minus_one(self, target: ir.Value | None) -> bool:
        facts, joined = self._context.facts, producer_of(target)
        elements = facts[target].elements or ()
        if 0 in elements:
            return True
        if -1 in elements or joined is None or not is_op(joined, "Concat"):
            return False
        computed = (v for v in joined.inputs if stored_tensor(v, self._context.model) is None)
        return any(facts[piece].constant for piece in computed)

    def _fold_if(self, node: ir.Node) -> bool:
        context = self._context
        condition = context.facts[node.inputs[0]].constant if node.inputs else None
        if not condition:
            return False
        name = "then_branch" if condition[0] else "else_branch"
        branch = node.attributes.get(name)
        if branch is None or branch.type is not ir.AttributeType.GRAPH:
            return False
        if branch.is_ref() or not context.may_edit(branch.as_graph()):
            return False
        context.applied(node, f"its condition is constant; kept the {name}")
        for moved in inline_branch(context.edit, node, branch.as_graph()):
            if moved not in context.fragile:
                self._visit(moved)
        return True

    def _fold_proven(self, value: ir.Value) -> None:
        context = self._context
        node, fact = value.producer(), context.facts[value]
        assert node is not None and fact.constant is not None
        if node.graph is None:  # it went with an earlier fold
            return
        warning = None
        for exact, wrapped in zip(context.facts.unwrapped(node) or (), fact.constant):
            if isinstance(exact, int) and not _fits(exact, fact):
                warning = _wrap_warning(context.facts, node, exact, wrapped)
                break
        if context.edit.must_stay(value) or value.uses():
            if not self._store(value, _as_array(fact), freed=[]):
                return
        elif len(node.outputs) == 1:
            context.edit.remove(node)
        else:
            return
        context.applied(node, warning or "folded", warning=warning is not None)

    def _fold_stored(self, node: ir.Node) -> None:
        """Fold a node over constants that are too large, or not integer, for the analysis."""
        context, facts = self._context, self._context.facts
        size = _size_in_bytes(facts[node.outputs[0]])
        if size is None:
            return
        is_float = is_float_math(node, facts)
        if not (is_float or self._is_exact(node)):
            return
        if not (can_evaluate(node) or self._fold_floats):
            context.left(node, _KERNEL_DEPENDENT)
            return
        if exact := facts.unwrapped(node):
            # They are not numbers if only a later node showed the operands to be constant.
            if any(isinstance(number, int) for number in exact):
                context.left(node, _dispute_warning(facts, node, exact), warning=True)
            return
        freed = self._freed_tensors(node, size)
        if freed is None or not self._is_affordable(node, size, freed):
            return
        try:
            arrays = [None if value is None else self._read(value) for value in node.inputs]
        except (OSError, ValueError):  # a data file is missing, or too short
            return
        result = evaluate_node(facts, node, arrays)
        if result is None and is_float:
            result = self._run_in_runtime(node, arrays)
        if result is None:
            return
        warning = None if result.overflow is None else _wrap_warning(facts, node, *result.overflow)
        if self._store(node.outputs[0], result.array, freed):
            self._held_bytes += size
            context.applied(node, warning or "folded", warning=warning is not None)

    def _run_in_runtime(
        self, node: ir.Node, arrays: Sequence[NDArray[np.generic] | None]
    ) -> Evaluation | None:
        context = self._context
        if not self._fold_floats:
            context.left(node, _KERNEL_DEPENDENT)
            return None
        array = run_in_runtime(node, context.edit.opset(node.graph), arrays)
        if array is None or array.shape != context.facts[node.outputs[0]].dims:
            return None
        return Evaluation(array)

    def _has_constant_operands(self, node: ir.Node) -> bool:
        model, facts = self._context.model, self._context.facts
        return bool(node.inputs) and all(
            value is None
            or stored_tensor(value, model) is not None
            or _is_integer_constant(facts[value])
            for value in node.inputs
        )

    def _is_exact(self, node: ir.Node) -> bool:
        """Whether a node only moves data, or does arithmetic in integers."""
        if not can_evaluate(node):
            return False
        if _moves_data(node):
            return True
        values = filter(None, (*node.inputs, *node.outputs))
        is_integer = all(self._context.facts[value].dtype in INTEGER_RANGES for value in values)
        return is_integer and node.op_type in ARITHMETIC

    def _freed_tensors(self, node: ir.Node, size: int) -> list[ir.TensorProtocol] | None:
        """The stored data that would go with the node. None if it must not be read or copied."""
        context = self._context
        operands = [value for value in node.inputs if value is not None]
        stored = {v: t for v in operands if (t := stored_tensor(v, context.model)) is not None}
        reads_weight = any(tensor.nbytes > _MAX_OPERAND_BYTES for tensor in stored.values())
        if reads_weight or self._held_bytes > _MAX_HELD_BYTES:
            context.left(node, "it reads a weight, which stays on disk")
            return None
        # The other operands of a move are indices and shapes, which the result does not repeat.
        data = operands[:1] if _moves_data(node) and not is_op(node, "Concat") else operands
        # A formula such as sin(t) / t reads a table twice. The budget alone limits that.
        may_keep_operands = self._fold_floats and not _moves_data(node)
        freed = []
        for value in dict.fromkeys(data):
            if value not in stored or stored[value].nbytes <= _TRIVIAL_BYTES:
                continue
            if not self._is_shared(value, node):
                freed.append(stored[value])
            elif size > _TRIVIAL_BYTES and not may_keep_operands:
                context.left(node, f"folding would duplicate {value.name}, which has other users")
                return None
        return freed

    def _is_shared(self, value: ir.Value, user: ir.Node) -> bool:
        # Remembered for the round, since `consumers()` is slow on a value with many.
        if value not in self._shared and (value.is_graph_output() or value.consumers() != (user,)):
            self._shared.add(value)
        return value in self._shared

    def _read(self, value: ir.Value) -> NDArray[np.generic]:
        tensor = stored_tensor(value, self._context.model)
        if tensor is None:
            return _as_array(self._context.facts[value])
        return np.asarray(tensor.numpy())

    def _is_affordable(self, node: ir.Node, size: int, freed: list[ir.TensorProtocol]) -> bool:
        if self._budget.allows(node, size, freed):
            return True
        reason = f"its result of {show_bytes(size)} would grow the model too much for --max-growth"
        self._context.left(node, reason)
        return False

    def _store(
        self, value: ir.Value, array: NDArray[np.generic], freed: list[ir.TensorProtocol]
    ) -> bool:
        """Put a constant in a value's place. Returns whether that could be done."""
        node, edit = value.producer(), self._context.edit
        assert node is not None
        dtype = ir.DataType.from_numpy(array.dtype)
        as_node = edit.must_stay(value)  # which must keep its name and have a producer
        if not edit.can_store(node.graph, dtype, as_node=as_node):
            self._context.left(node, f"before opset 9, a Constant node cannot be {dtype}")
            return False
        assert node.graph is not None
        if array.size == 0 and (as_node or not edit.holds_initializers(node.graph)):
            self._context.left(node, "OpenVINO would read an empty Constant node as a scalar")
            return False
        if not self._is_affordable(node, array.nbytes, freed):
            return False
        if as_node and (len(node.outputs) > 1 or subgraphs(node)):
            return False
        metadata = self._budget.spend(node, array.nbytes, freed)
        if as_node:
            tensor = ir.Tensor(np.array(array, order="C"), name="pf_const", metadata_props=metadata)
            edit.become(node, "Constant", [], value=tensor)
        else:
            edit.replace(value, edit.constant(node.graph, array, metadata))
            if len(node.outputs) == 1:
                edit.remove(node)
        return True


def _moves_data(node: ir.Node) -> bool:
    return node.op_type in MOVES or node.op_type == "ConstantOfShape"


def _is_integer_constant(fact: Fact) -> bool:
    return fact.dtype in INTEGER_RANGES and fact.constant is not None


def _is_proven(node: ir.Node, value: ir.Value, facts: Analysis) -> bool:
    """Whether the analysis knows a node's output to the bit."""
    fact = facts[value]
    if fact.constant is None:
        return False
    if fact.dtype not in FLOAT_BITS:
        return True
    if not is_op(node, "CastLike"):  # other floats are computed, in case 3
        return False
    # The analysis does not follow the sign of a float's zero.
    return all(fact.constant) or _is_integer_constant(facts[node.inputs[0]])


def _size_in_bytes(fact: Fact) -> int | None:
    """None unless the shape is static and each element takes whole bytes."""
    dtype, count = fact.dtype, fact.count
    if dtype is None or count is None or dtype == ir.DataType.STRING or dtype.bitwidth < 8:
        return None
    return count * int(dtype.itemsize)


def _as_array(fact: Fact) -> NDArray[np.generic]:
    assert fact.dtype is not None
    return np.array(fact.constant, fact.dtype.numpy()).reshape(fact.dims or ())


def _fits(number: int, fact: Fact) -> bool:
    lowest, highest = INTEGER_RANGES.get(fact.dtype, (0, 0))
    return lowest <= number <= highest


def _wrap_warning(facts: Analysis, node: ir.Node, exact: int, wrapped: int) -> str:
    return f"{describe_overflow(facts, node, exact)}; the runtime wraps it to {wrapped}"


def _dispute_warning(facts: Analysis, node: ir.Node, exact: Sequence[Int]) -> str:
    """Why a node stays whose exact results are known, although what the runtime gives is not."""
    numbers = [number for number in exact if isinstance(number, int)]
    for number in numbers:
        if not _fits(number, facts[node.outputs[0]]):
            return f"{describe_overflow(facts, node, number)}; left to the runtime"
    return f"{node.op_type} gives {max(numbers, key=abs)}, which runtimes compute differently"
