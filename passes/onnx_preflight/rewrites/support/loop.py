"""The base classes of passes, and the one loop that runs them."""

from __future__ import annotations

import abc
from collections.abc import Mapping, Sequence
from typing import ClassVar

import onnx_ir as ir

from onnx_preflight.remarks import Remark, emit
from onnx_preflight.rewrites.support.context import PassContext
from onnx_preflight.targets import misinfers_slices, scan_outputs, slice_annotations, unstated_rows

MAX_ROUNDS = 64  # twice as deep as a file can nest subgraphs

_Passes = Sequence[ir.passes.PassBase]
_Rows = Mapping[tuple[ir.Node, int], ir.Shape]


class RewritePass(ir.passes.InPlacePass):
    """An in-place pass that has modified the model exactly when it remarked that it did.

    A subclass gives a `name` and `rewrite`. It keeps its options on `self`, and nothing else.

    Attributes:
        remarks: The decisions of the latest call.
        shares_facts: Set it if all the pass's edits are exact and it reads no annotation. It then
            works on the same analysis as the passes around it. See `run_passes`.
    """

    name: ClassVar[str]  # as in `--passes`
    shares_facts: ClassVar[bool] = False

    def __init__(self) -> None:
        self.remarks: list[Remark] = []

    def __repr__(self) -> str:
        return f"{type(self).__name__}()"

    def call(self, model: ir.Model) -> ir.passes.PassResult:
        return run_passes(PassContext(model), [self])

    @abc.abstractmethod
    def rewrite(self, context: PassContext) -> None:
        """Change the model through `context.edit`, and remark on each decision.

        It is called again after a change, and must in the end find nothing to do.
        """


class NodePass(RewritePass):
    """A pass that decides node by node. It sees each node that may be rewritten, in order."""

    def rewrite(self, context: PassContext) -> None:
        for node in context.nodes():
            self.rewrite_node(context, node)

    @abc.abstractmethod
    def rewrite_node(self, context: PassContext, node: ir.Node) -> None:
        """Rewrite one node if that is exact. A later round must find nothing more to do."""


def run_passes(
    context: PassContext, passes: _Passes, max_rounds: int = MAX_ROUNDS
) -> ir.passes.PassResult:
    """Run the passes in rounds, until a round gives none of them new work.

    A round analyzes the model once and runs the passes in order, since exact edits leave the facts
    true. A pass without `shares_facts` needs a round of its own: the round ends before it if the
    model has changed, and after it if it changes the model.
    """
    try:
        for rounds_left in reversed(range(max_rounds)):
            context.begin_round()
            _run_round(context, passes, is_last=rounds_left == 0)
            if not context.has_new_work:
                break
    finally:
        remarks = context.final_remarks()
        for remark in remarks:
            emit(remark)
    for step in passes:
        if isinstance(step, RewritePass):
            step.remarks = [remark for remark in remarks if remark.pass_name == step.name]
    return ir.passes.PassResult(context.model, context.modified)


def _run_round(context: PassContext, passes: _Passes, *, is_last: bool) -> None:
    rows = _rows_to_keep(context)
    previous_shares = True
    for step in passes:
        shares = not isinstance(step, RewritePass) or step.shares_facts
        if context.has_new_work and not (shares and previous_shares):
            if not is_last:
                break
            _prepare_next_round(context, rows)  # no round follows, and no pass may be left out
        previous_shares = shares
        _run_pass(context, step)
    if context.has_new_work:
        _prepare_next_round(context, rows)


def _run_pass(context: PassContext, step: ir.passes.PassBase) -> None:
    if isinstance(step, RewritePass):
        context.begin_pass(step.name)
        step.rewrite(context)
        context.edit.sweep()
    else:
        context.take_result(step(context.model))


def _rows_to_keep(context: PassContext) -> _Rows:
    """What ONNX Runtime infers of Loops' scan outputs now. Edits may hide that from it."""
    rows = unstated_rows(context.model) if context.had_op("Loop") else {}
    return {at: shape for at, shape in rows.items() if at[0] not in context.frozen_nodes()}


def _prepare_next_round(context: PassContext, rows: _Rows) -> None:
    """Drop the facts, and write the annotations that ONNX Runtime needs after any edit."""
    for (loop, index), shape in rows.items():
        if loop.graph is None:
            continue
        row = scan_outputs(loop)[index]
        if row.shape is not None and len(row.shape) == len(shape):  # keep what a pass wrote
            shape = ir.Shape([a if isinstance(a, int) else b for a, b in zip(shape, row.shape)])
        context.edit.annotate(row, None, shape)
    context.reanalyze()
    if misinfers_slices(context.model):
        for annotation in slice_annotations(context.model, context.facts, context.frozen_nodes()):
            context.edit.annotate(*annotation)
