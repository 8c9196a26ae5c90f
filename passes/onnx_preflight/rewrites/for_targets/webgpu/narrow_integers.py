"""Do int64 work in int32, for a device that has no int64."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

import numpy as np
import onnx_ir as ir

from onnx_preflight.analysis import (
    COMPARISONS,
    Analysis,
    fits_int32,
    index_operands,
    is_same_in_int32,
    number_operands,
    span_of,
    symbols_of,
)
from onnx_preflight.dims import DimRange, InputAxis, axis_ranges, resolve_dims
from onnx_preflight.graph import is_op, nested_graphs
from onnx_preflight.rewrites.for_targets.base import TargetPass
from onnx_preflight.rewrites.for_targets.webgpu.size_guard import guarded_zero, mark_as_guard
from onnx_preflight.rewrites.support import PassContext
from onnx_preflight.targets import MAX_OPERANDS

_INT32, _INT64 = ir.DataType.INT32, ir.DataType.INT64

_Limits = dict[InputAxis, int]


class NarrowIntegersPass(TargetPass):
    """Narrow each connected group of int64 nodes whose numbers are proven to fit int32.

    A Cast from or to int64 runs on the CPU as well, so a group is narrowed only if it has more
    nodes than it needs Casts. The proof may rest on the user's largest sizes. The group then
    depends on a guard that fails beyond them. The model's inputs and outputs keep their types.
    """

    name = "narrow-integers"

    def rewrite(self, context: PassContext) -> None:
        wide = [node for node in context.nodes() if self.has_hazard(context, node)]
        if not wide:
            return
        limits = self._limits(context)
        facts = _within(context, limits)
        guardable = set(nested_graphs(context.model.graph))  # a function cannot read the guard
        always = {node for node in wide if _can_narrow(context, context.facts, node)}
        fitting = [
            node
            for node in wide
            if node in always or (node.graph in guardable and _can_narrow(context, facts, node))
        ]
        groups = [group for group in _groups(fitting) if _pays(context, group)]
        chosen = {node for group in groups for node in group}
        guarded: dict[ir.Node, ir.Value] = {}
        if limited := [node for node in wide if node in chosen and node not in always]:
            limits = _needed(context, facts, limits, limited)
            zero = guarded_zero(context.edit, context.model.graph, limits)
            firsts = (next((node for node in limited if node in group), None) for group in groups)
            guarded = dict.fromkeys(filter(None, firsts), zero)

        fits = set(fitting)
        for node in wide:
            if node in chosen:
                self.mend(context, node, guarded.get(node))
            elif node in fits:
                context.left(node, "int32 would add as many Casts on the CPU as it saves nodes")
            else:
                context.left(node, "its numbers are not proven to fit int32; --dim may bound them")
        if guarded:
            sizes = (f"{axis.declared or axis.label} > {most:,}" for axis, most in limits.items())
            message = f"the model now fails if {' or '.join(dict.fromkeys(sizes))}"
            context.applied("int64 work in int32", message, warning=True)
        if chosen:
            context.reanalyze()

    def mend(self, context: PassContext, node: ir.Node, zero: ir.Value | None = None) -> None:
        """Narrow one node of a chosen group."""
        context.applied(node, "now works in int32")
        _narrow(context, node, zero)

    def _limits(self, context: PassContext) -> _Limits:
        """The largest size that the user gives each axis. Pinned dims are numbers by now."""
        bounded = [
            (name, bounds)
            for name, bounds in self.dims
            if bounds.high is not None and not bounds.pinned and bounds.equals is None
        ]
        axes = context.facts.input_axes
        ranges = axis_ranges(axes, resolve_dims(context.model, bounded))
        highs = {axis: ranges[axis.label].high for axis in axes if axis.label in ranges}
        return {axis: high for axis, high in highs.items() if high is not None}


def _within(context: PassContext, limits: _Limits) -> Analysis:
    """The facts under just what the guard enforces."""
    if not limits:
        return context.facts
    return Analysis(context.model, {axis.label: DimRange(0, most) for axis, most in limits.items()})


def _needed(
    context: PassContext, facts: Analysis, limits: _Limits, nodes: Sequence[ir.Node]
) -> _Limits:
    """The limits of the dims that the nodes' numbers depend on, if those are enough."""
    spans = (span_of(facts[value]) for node in nodes for value in (*_numbers(node), *node.outputs))
    ends = [end for span in spans if span is not None for end in (span.least, span.most)]
    names = {symbol.name for symbol in symbols_of(ends)}
    fewer = {axis: most for axis, most in limits.items() if axis.dim in names}
    if fewer == limits:
        return limits
    facts = _within(context, fewer)
    return fewer if all(_can_narrow(context, facts, node) for node in nodes) else limits


def _can_narrow(context: PassContext, facts: Analysis, node: ir.Node) -> bool:
    assert node.graph is not None
    # Of the ops that are narrowed, Range is the last to have come for int32.
    if not facts.covers(node.graph) or not context.edit.takes(
        node.graph, "Range", ir.DataType.INT32
    ):
        return False
    if is_op(node, "Slice") and not _is_plain_slice(facts, node):
        return False
    if is_op(node, "Concat") and len(node.inputs) > MAX_OPERANDS:
        return False
    if _is_widening(node, facts):
        return fits_int32(facts[node.inputs[0]])
    operands = [facts[node.inputs[index]] for index in number_operands(node)]
    return is_same_in_int32(node, operands, facts[node.outputs[0]])


def _is_plain_slice(facts: Analysis, node: ir.Node) -> bool:
    """Other Slices are right on the CPU, and a hazard on the device."""
    steps = facts[node.inputs[4]].constant if len(node.inputs) > 4 and node.inputs[4] else (1,)
    return steps == (1,) and facts[node.inputs[1]].count == 1


def _is_widening(node: ir.Node, facts: Analysis) -> bool:
    return is_op(node, "Cast") and facts[node.inputs[0]].dtype != _INT64


def _gives_int64(node: ir.Node) -> bool:
    if is_op(node, "Cast"):
        return node.attributes.get_int("to") == _INT64
    return node.op_type not in COMPARISONS


def _numbers(node: ir.Node) -> list[ir.Value]:
    return [value for index in number_operands(node) if (value := node.inputs[index]) is not None]


def _groups(nodes: Sequence[ir.Node]) -> Iterator[set[ir.Node]]:
    """The nodes of one graph that hand int64 numbers to each other."""
    neighbours: dict[ir.Node, list[ir.Node]] = {node: [] for node in nodes}
    for node in nodes:
        for source in (value.producer() for value in _numbers(node)):
            if source in neighbours and source.graph is node.graph and _gives_int64(source):
                neighbours[node].append(source)
                neighbours[source].append(node)
    while neighbours:
        group, pending = set(), [next(iter(neighbours))]
        while pending:
            group.add(node := pending.pop())
            pending += neighbours.pop(node, ())
        yield group


def _pays(context: PassContext, group: set[ir.Node]) -> bool:
    """Whether the group is larger than the cost of its Casts.

    A size is on the CPU anyway, and costs nothing to narrow. A result that the CPU goes on with
    costs double, since the CPU then has to wait for the device.
    """
    facts = context.facts
    sources = {v for node in group if not _is_widening(node, facts) for v in _numbers(node)}
    cost = sum(value.producer() not in group and facts[value].elements is None for value in sources)
    for result in (node.outputs[0] for node in group if _gives_int64(node)):
        stays_wide = any(
            index not in (*index_operands(user), *(number_operands(user) if user in group else ()))
            for user, index in result.uses()
        )
        cost += 2 if stays_wide else context.edit.is_used_by_name(result)
    return len(group) > cost


def _narrow(context: PassContext, node: ir.Node, zero: ir.Value | None) -> None:
    """Compute in int32. A Cast gives the result back as int64, and stays only if it is read.

    The guard's `zero` is added to an operand, so that no tool drops the guard as unused.
    """
    edit, inputs = context.edit, list(node.inputs)
    for index, value in zip(number_operands(node), _numbers(node)):
        inputs[index] = _in_int32(context, node, value)
    if zero is not None:
        first = number_operands(node)[0]
        inputs[first] = tied = edit.insert(node, "Add", [inputs[first], zero])
        mark_as_guard(edit, tied)
    if not _gives_int64(node):
        for index, operand in enumerate(inputs):
            edit.set_input(node, index, operand)
        return
    narrow = inputs[0]
    if not is_op(node, "Cast"):
        attributes = {name: attr.value for name, attr in node.attributes.items()}
        narrow = edit.insert(node, node.op_type, inputs, **attributes)
    assert narrow is not None
    (result,) = node.outputs
    edit.become(node, "Cast", [narrow], to=_INT64.value)
    edit.release(result)
    for user, index in result.uses():
        if index in index_operands(user):
            edit.set_input(user, index, narrow)


def _in_int32(context: PassContext, user: ir.Node, value: ir.Value) -> ir.Value:
    fact, producer = context.facts[value], value.producer()
    if fact.dtype == _INT32:
        return value
    if fact.constant is not None and fact.dims is not None:
        array = np.array(fact.constant, np.int32).reshape(fact.dims)
        return context.edit.constant(user.graph, array)
    if producer is not None and is_op(producer, "Cast") and fact.dtype == _INT64:
        source = producer.inputs[0]
        if source is not None and context.facts[source].dtype == _INT32:
            return source
    return context.edit.insert_once(user, "Cast", [value], to=_INT32.value)
