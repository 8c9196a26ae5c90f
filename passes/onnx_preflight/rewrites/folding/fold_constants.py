"""Fold what is the same in every run, without changing a bit or bloating the model."""

from __future__ import annotations

import onnx_ir as ir

from onnx_preflight.errors import InputError
from onnx_preflight.graph import is_op, label, producer_of, stored_tensor
from onnx_preflight.rewrites.folding.branches import inline_branch
from onnx_preflight.rewrites.folding.fold_regions import RegionFolder
from onnx_preflight.rewrites.folding.growth import GrowthBudget, Price, too_much_growth
from onnx_preflight.rewrites.folding.results import (
    as_array,
    can_store,
    fits_type,
    is_proven,
    store,
    wrap_warning,
)
from onnx_preflight.rewrites.support import (
    PassContext,
    RewritePass,
    constant_target,
    mend_oversized_constants,
    oversized_constants,
)
from onnx_preflight.targets import shields_weight
from onnx_preflight.units import parse_bytes


class GuardedFoldConstantsPass(RewritePass):
    """Fold exact arithmetic, proven shapes, data movement and constant Ifs.

    1. An If with a constant condition becomes the branch that it takes.
    2. A value whose elements the analysis has proven becomes a constant.
    3. Data movement and integer arithmetic on larger constants are computed, and so are the float
       ops that IEEE 754 rounds one way, such as Add, Div, Sqrt and Floor. Nodes that feed one
       another are judged as one region, by the results that the rest of the model uses.
    4. A Reshape target is folded whole, not in part, where that is exact. In a half-folded one,
       ONNX Runtime's optimizer puts a -1, which fails on an empty tensor.

    A result outside its type is folded to what the runtime wraps it to, with a warning.

    Left alone: float16 math; results that runtimes do not agree on, such as Exp or a huge Pow;
    overridable initializers; weights above 1 MiB; moves that would copy a shared weight; empty
    results that only a Constant node could hold.

    Args:
        max_growth: The most bytes that all folds together may add to the model, such as `2MiB`.
            By default 64 KiB, and more for regions that would cost much memory at load.
        fold_floats: Fold the other float32 and float64 math too, with ONNX Runtime's kernels.
            Another runtime or processor might have rounded it otherwise.
    """

    name = "fold-constants"
    shares_facts = True

    def __init__(self, max_growth: int | str | None = None, *, fold_floats: bool = False) -> None:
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
        _Folder(context, self.max_growth, self.fold_floats).one_round()


class _Folder:
    """The state of one run of the pass."""

    def __init__(self, context: PassContext, max_growth: int | None, fold_floats: bool) -> None:
        self._context = context
        self._max_growth = max_growth
        self._fold_floats = fold_floats
        self._proven: list[ir.Value] = []

    def one_round(self) -> None:
        context, self._proven = self._context, []
        for node in context.nodes():
            self._visit(node)
        budget = GrowthBudget(context.model, self._max_growth)
        # Last first: a value needs no constant of its own once all its users are folded.
        for value in reversed(self._proven):
            self._fold_proven(value, budget)
        context.edit.sweep()  # so that a tensor whose shape alone was read is no result
        budget = GrowthBudget(context.model, self._max_growth)
        RegionFolder(context, budget, self._fold_floats).fold_all()  # case 3

    def _visit(self, node: ir.Node) -> None:
        if is_op(node, "Constant") or shields_weight(node):
            return
        if is_op(node, "If") and self._fold_if(node):  # case 1
            return
        proven = [value for value in node.outputs if is_proven(node, value, self._context.facts)]
        self._proven += proven  # case 2
        if is_op(node, "Reshape") and not proven:  # case 4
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
            if moved not in context.frozen_nodes():
                self._visit(moved)
        return True

    def _fold_proven(self, value: ir.Value, budget: GrowthBudget) -> None:
        context = self._context
        node, fact = value.producer(), context.facts[value]
        assert node is not None and fact.constant is not None
        if node.graph is None:  # it went with an earlier fold
            return
        warning = None
        for exact, wrapped in zip(context.facts.unwrapped(node) or (), fact.constant):
            if isinstance(exact, int) and not fits_type(exact, fact):
                warning = wrap_warning(context.facts, node, exact, wrapped)
                break
        if context.edit.must_stay(value) or value.uses():
            array = as_array(fact)
            if not can_store(context, value):
                return
            price = Price([node], [array.nbytes])
            if not budget.allows(price):
                context.left(node, too_much_growth(array.nbytes))
                return
            store(context, value, array, budget.spend(price))
        elif len(node.outputs) == 1:
            context.edit.remove(node)
        else:
            return
        context.applied(node, warning or "folded", warning=warning is not None)
