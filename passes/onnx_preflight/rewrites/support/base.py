"""The base classes of passes, and the loop that repeats one until it has nothing left to do."""

from __future__ import annotations

import abc
from collections.abc import Callable, Mapping
from typing import ClassVar

import onnx_ir as ir

from onnx_preflight.remarks import Remark, emit
from onnx_preflight.rewrites.support.context import PassContext
from onnx_preflight.targets import (
    misinfers_slices,
    scan_outputs,
    slice_annotations,
    unstated_rows,
    why_fragile,
)

_MAX_ROUNDS = 16


class RewritePass(ir.passes.InPlacePass):
    """An in-place pass that has modified the model exactly when it remarked that it did.

    A subclass gives a `name` and `rewrite`. It keeps its options on `self`, and nothing else.

    Attributes:
        remarks: The decisions of the latest call.
        shares_facts: Whether all its edits are exact and it reads no annotation. In a pipeline
            it then works on the facts that the passes ahead of it have used.
        only_annotates: Whether it changes nothing else, and a second run would change nothing.
    """

    name: ClassVar[str]  # as in `--passes`
    shares_facts: ClassVar[bool] = False
    only_annotates: ClassVar[bool] = False

    def __init__(self) -> None:
        self.remarks: list[Remark] = []

    def __repr__(self) -> str:
        return f"{type(self).__name__}()"

    def call(self, model: ir.Model) -> ir.passes.PassResult:
        modified = self.run(PassContext(model))
        for remark in self.remarks:
            emit(remark)
        return ir.passes.PassResult(model, modified)

    def run(self, context: PassContext, *, once: bool = False) -> bool:
        """Run in a context that other passes may have used. Returns whether the model changed.

        With `once`, the caller sees to repeating the pass until it has nothing left to do.
        """
        self.remarks = context.begin_pass(self.name, once=once)
        rows = unstated_rows(context.model) if context.had_op("Loop") else {}
        rows = {at: shape for at, shape in rows.items() if at[0] not in context.fragile}
        self.rewrite(context)
        context.edit.sweep()
        if rows and context.changes:
            _state_rows(context, rows)
        return context.changes > 0

    def note_original(self, model: ir.Model | None) -> None:
        """A pipeline calls this before any pass changes the model, and with None when it ends."""

    def goes_first(self, model: ir.Model) -> bool:
        """Whether the passes behind this one must wait for it. If not, they spare a round."""
        return True

    @abc.abstractmethod
    def rewrite(self, context: PassContext) -> None:
        """Change the model through `context.edit`, and remark on each decision."""


class NodePass(RewritePass):
    """A pass that decides node by node. It sees each node that may be rewritten, in order."""

    def rewrite(self, context: PassContext) -> None:
        def one_round() -> None:
            for node in context.nodes():
                self.rewrite_node(context, node)

        repeat_until_stable(context, one_round)

    @abc.abstractmethod
    def rewrite_node(self, context: PassContext, node: ir.Node) -> None:
        """Rewrite one node if that is exact. A later round must find nothing more to do."""


def _state_rows(context: PassContext, rows: Mapping[tuple[ir.Node, int], ir.Shape]) -> None:
    """Write down what the runtime inferred of scan outputs, in case the edits have hidden it."""
    for (loop, index), shape in rows.items():
        if loop.graph is None:
            continue
        row = scan_outputs(loop)[index]
        if row.shape is not None and len(row.shape) == len(shape):  # keep what the pass wrote
            shape = ir.Shape([a if isinstance(a, int) else b for a, b in zip(shape, row.shape)])
        context.edit.annotate(row, None, shape)
    context.reanalyze()  # these annotations bear on the results of their Loops


def repeat_until_stable(context: PassContext, one_round: Callable[[], None]) -> None:
    """Run rounds of edits, each on a new analysis, until one changes nothing."""
    for _ in range(_MAX_ROUNDS):
        context.retract_left()  # what an earlier round left alone is decided anew
        changes_before = context.changes
        reasons = dict.fromkeys(context.fragile.values())
        one_round()
        context.edit.sweep()
        for node in reasons:
            context.left(node, why_fragile(node))
        if context.changes == changes_before or context.once:
            break
        context.reanalyze()
    if context.changes and misinfers_slices(context.model):
        if context.once:
            context.reanalyze()
        for value, dtype, shape in slice_annotations(context.model, context.facts, context.fragile):
            context.edit.annotate(value, dtype, shape)
