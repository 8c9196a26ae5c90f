"""Fold what is the same in every run, without changing a bit or bloating the model."""

from __future__ import annotations

import onnx_ir as ir

from onnx_preflight.errors import InputError
from onnx_preflight.graph import is_op, label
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
    make_target_constant,
    mend_oversized_constants,
    oversized_constants,
)
from onnx_preflight.targets import may_gain_minus_one, shields_weight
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
        proven = [value for node in context.nodes() for value in _visit(context, node)]
        budget = GrowthBudget(context.model, self.max_growth)
        # Last first: a value needs no constant of its own once all its users are folded.
        for value in reversed(proven):  # case 2
            _fold_proven(context, value, budget)
        context.edit.sweep()  # so that a tensor whose shape alone was read is no result
        budget = GrowthBudget(context.model, self.max_growth)
        RegionFolder(context, budget, self.fold_floats).fold_all()  # case 3


def _visit(context: PassContext, node: ir.Node) -> list[ir.Value]:
    """Apply cases 1 and 4 to a node, and return the values for case 2."""
    if is_op(node, "Constant") or shields_weight(node):
        return []
    if (branch := _taken_branch(context, node)) is not None:  # case 1
        context.applied(node, f"its condition is constant; kept the {branch.name}")
        moved = inline_branch(context.edit, node, branch.as_graph())
        editable = (each for each in moved if each not in context.frozen_nodes())
        return [value for each in editable for value in _visit(context, each)]
    proven = [value for value in node.outputs if is_proven(node, value, context.facts)]
    if not proven and may_gain_minus_one(node, context.facts, context.model):  # case 4
        make_target_constant(context, node)
    return proven


def _taken_branch(context: PassContext, node: ir.Node) -> ir.Attr | None:
    """The branch that an If always takes, if that may be put in its place."""
    condition = (
        context.facts[node.inputs[0]].constant if is_op(node, "If") and node.inputs else None
    )
    if not condition:
        return None
    branch = node.attributes.get("then_branch" if condition[0] else "else_branch")
    if branch is None or branch.type is not ir.AttributeType.GRAPH or branch.is_ref():
        return None
    return branch if context.may_edit(branch.as_graph()) else None


def _fold_proven(context: PassContext, value: ir.Value, budget: GrowthBudget) -> None:
    node, fact = value.producer(), context.facts[value]
    assert node is not None and fact.constant is not None
    if node.graph is None:  # it went with an earlier fold
        return
    warning = None
    for exact, wrapped in zip(context.facts.unwrapped(node) or (), fact.constant):
        if isinstance(exact, int) and not fits_type(exact, fact):
            warning = wrap_warning(context.facts, node, exact, wrapped)
            break
    if context.edit.is_used_by_name(value) or value.uses():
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
