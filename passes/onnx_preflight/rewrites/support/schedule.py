"""Running several passes until none has anything left to do, with few analyses."""

from __future__ import annotations

from collections.abc import Sequence

import onnx_ir as ir

from onnx_preflight.remarks import Remark, emit
from onnx_preflight.rewrites.support.base import RewritePass
from onnx_preflight.rewrites.support.context import PassContext


def run_together(model: ir.Model, passes: Sequence[RewritePass], max_rounds: int) -> bool:
    """Run the passes in rounds, each on one analysis. Returns whether the model changed.

    Exact edits leave the facts true, so the passes with `shares_facts` go on with the same ones. A
    new analysis may prove more, so a round that changed the model is followed by another. Any
    other pass waits until those ahead of it have nothing left to do.
    """
    schedule = _Schedule(model, passes)
    for rounds_left in reversed(range(max_rounds)):
        schedule.one_round(is_last=rounds_left == 0)
        if schedule.is_done:
            break
    schedule.emit_left()
    return schedule.modified


class _Schedule:
    def __init__(self, model: ir.Model, passes: Sequence[RewritePass]) -> None:
        self.modified = False
        self._passes = passes
        self._context = PassContext(model)
        self._is_outdated = False  # whether the model has changed since it was analyzed
        self._idle: set[RewritePass] = set()  # those with nothing to do on the model as it is
        self._left: dict[RewritePass, list[Remark]] = {}

    @property
    def is_done(self) -> bool:
        return self._idle.issuperset(self._passes)

    def one_round(self, *, is_last: bool) -> None:
        self._update_facts()
        for index, step in enumerate(self._passes):
            ahead = (other for other in self._passes[:index] if other.shares_facts)
            if not step.shares_facts and not self._idle.issuperset(ahead):
                if is_last:
                    self._update_facts()
                elif step.goes_first(self._context.model):
                    return
                else:
                    continue
            if step not in self._idle:
                self._run(step)

    def emit_left(self) -> None:
        for remarks in self._left.values():
            for remark in remarks:
                emit(remark)

    def _update_facts(self) -> None:
        if self._is_outdated:
            self._context.reanalyze()
            self._is_outdated = False
            self._idle.clear()

    def _run(self, step: RewritePass) -> None:
        context, editor = self._context, self._context.edit
        try:
            self.modified |= step.run(context, once=step.shares_facts)
        except Exception as error:
            raise ir.passes.PassError(f"the pass {step.name} failed") from error
        self._report(step)
        if context.is_inert:
            self._idle.add(step)
        elif step.only_annotates and context.edit is editor and not context.heeds_annotations:
            self._idle = {step, *(other for other in self._idle if other.shares_facts)}
        else:
            self._idle.clear()
            if not step.shares_facts:  # the next pass may only get facts that exact edits left
                context.reanalyze()
            self._is_outdated = context.edit.has_analysis

    def _report(self, step: RewritePass) -> None:
        """What a pass leaves alone is held back, since its next round may rewrite that."""
        self._left[step] = []
        for remark in step.remarks:
            if step.shares_facts and not remark.applied:
                self._left[step].append(remark)
            else:
                emit(remark)
