"""Constant regions: nodes that depend on no input and feed one another."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import cached_property

import onnx_ir as ir

from onnx_preflight.analysis import Fact, work_of
from onnx_preflight.rewrites.support import PassContext


class ConstantRegion:
    """Steps of one graph, in order. Each has one output, and reads constants and earlier steps."""

    def __init__(self, context: PassContext, steps: Sequence[ir.Node]) -> None:
        self.steps = steps
        self._context = context
        self._members = set(steps)

    @cached_property
    def results(self) -> list[ir.Value]:
        """The outputs that anything but a step uses."""
        return [step.outputs[0] for step in self.steps if self.is_used_outside(step.outputs[0])]

    @cached_property
    def operands(self) -> list[ir.Value]:
        """The constants that the steps read."""
        inputs = (value for step in self.steps for value in step.inputs if value is not None)
        return [value for value in dict.fromkeys(inputs) if value.producer() not in self._members]

    def is_used_outside(self, value: ir.Value) -> bool:
        if self._context.edit.is_used_by_name(value):
            return True
        return any(user not in self._members for user, _ in value.uses())

    def size_of(self, value: ir.Value) -> int:
        return size_in_bytes(self._context.facts[value]) or 0

    @cached_property
    def held(self) -> int:
        """The bytes of all steps. ONNX Runtime keeps each one while it folds them at load."""
        return sum(self.size_of(step.outputs[0]) for step in self.steps)

    @cached_property
    def work(self) -> int:
        facts = self._context.facts
        return sum(
            work_of(step, [facts[value] for value in step.inputs if value], facts[step.outputs[0]])
            for step in self.steps
        )

    def schedule(self) -> Iterator[tuple[ir.Node, list[ir.Value]]]:
        """Each step, with the values that nothing needs once it has run."""
        last_reader = {value: step for step in self.steps for value in step.inputs}
        results = set(self.results)
        for step in self.steps:
            values = filter(None, dict.fromkeys((*step.inputs, *step.outputs)))
            yield step, [v for v in values if last_reader.get(v, step) is step and v not in results]

    @property
    def peak(self) -> int:
        """The most bytes that are live at once, when the steps run by `schedule`."""
        live = peak = 0
        unread = set(self.operands)
        for step, dead in self.schedule():
            first_read = unread.intersection(step.inputs)
            unread -= first_read
            live += sum(map(self.size_of, (*filter(None, first_read), *step.outputs)))
            peak = max(peak, live)
            live -= sum(map(self.size_of, dead))
        return peak

    def parts(self, keep: Callable[[ir.Node], bool]) -> list[ConstantRegion]:
        """The regions that remain of the steps to keep, without those that read any other."""
        dropped: set[ir.Node] = set()
        for step in self.steps:
            if not keep(step) or not dropped.isdisjoint(step.predecessors()):
                dropped.add(step)
        return connected(self._context, [step for step in self.steps if step not in dropped])


def connected(context: PassContext, steps: Sequence[ir.Node]) -> list[ConstantRegion]:
    """Steps in groups that pass no value to one another, each in the given order."""
    groups: dict[ir.Node, list[ir.Node]] = {}
    unreached, found = set(steps), []
    for step in steps:
        if step in unreached:
            found.append(group := list[ir.Node]())
            unreached.remove(step)
            pending = [step]
            while pending:
                node = pending.pop()
                groups[node] = group
                neighbours = unreached.intersection(_neighbours(node))
                unreached -= neighbours
                pending += neighbours
        groups[step].append(step)
    return [ConstantRegion(context, group) for group in found]


def _neighbours(node: ir.Node) -> Iterable[ir.Node]:
    return (*node.predecessors(), *node.successors())


def size_in_bytes(fact: Fact) -> int | None:
    """None unless the shape is static and each element takes whole bytes."""
    dtype, count = fact.dtype, fact.count
    if dtype in (None, ir.DataType.STRING, ir.DataType.UNDEFINED) or count is None:
        return None
    assert dtype is not None
    return count * int(dtype.itemsize) if dtype.bitwidth >= 8 else None
