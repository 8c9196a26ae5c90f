"""The forward walk: apply each node's rule, and keep the facts in a side table."""

from __future__ import annotations

import copy
import dataclasses
from collections.abc import Callable, Mapping, Sequence
from functools import cached_property
from typing import NamedTuple, cast

import onnx_ir as ir

from onnx_preflight.analysis.call import RULES, Call, Frame, Rule, output_name
from onnx_preflight.analysis.facts import (
    INTEGER_RANGES,
    UNKNOWN,
    Certainty,
    Fact,
    Requirement,
    Span,
)
from onnx_preflight.analysis.rules import (
    contents,
    reach,
    result_span,
    state_further_needs,
    tensor_fact,
)
from onnx_preflight.analysis.solver.fallback import infer_with_onnx
from onnx_preflight.analysis.solver.knowledge import Knowledge, too_large
from onnx_preflight.analysis.symbolic import Expr, Int, Origin, Unknown, symbols_of
from onnx_preflight.graph import is_fixed_initializer, live_nodes, opset_versions, subgraphs

MAX_RANK = 64
_NAMED_ELEMENTS = 16  # an unknown integer vector up to this long gets a symbol for each element

# Like a rule, for a node whose results come from walking another graph.
Handler = Callable[["Walk", Call], Sequence[Fact]]


class Visit(NamedTuple):
    """One time that the walk came to a node: once for each call, and each try at a loop's state.

    Attributes:
        inputs: What was known about the node's inputs at that time.
        outputs: What its rule made of them.
        sizes_clash: Whether constant sizes fail a requirement, even if the node never runs.
    """

    node: ir.Node
    inputs: Sequence[Fact | None]
    outputs: Sequence[Fact]
    frame: Frame
    sizes_clash: bool

    @property
    def callers(self) -> tuple[ir.Node, ...]:
        return self.frame.callers

    def call(self) -> Call:
        """The node as its rule saw it."""
        return Call(self.node, self.inputs, self.frame)


class Walk:
    """The state of one analysis.

    Attributes:
        frames: For each graph, the frame of the last walk through it.
        unwrapped: The exact results of nodes whose type may not hold them.
        always_fails: The graphs that fail whenever they run.
        visits_left: The budget of node visits for work that can repeat: loops and calls.
    """

    def __init__(
        self,
        model: ir.Model,
        knowledge: Knowledge,
        control_flow: Mapping[tuple[str, str], Handler],
        follow_call: Handler,
    ) -> None:
        self.model = model
        self.root = Frame(opset_versions(model.graph))
        self.knowledge = knowledge
        self.facts: dict[ir.Value, Fact] = {}
        self.frames: dict[ir.Graph, Frame] = {}
        self.visits: list[Visit] = []
        self.requirements: list[Requirement] = []
        self.unwrapped: dict[ir.Node, tuple[Int, ...] | None] = {}
        self.always_fails: set[ir.Graph] = set()
        self.maybe_empty_loops: dict[ir.Node, None] = {}
        self._control_flow = control_flow
        self._follow_call = follow_call
        self._finished: set[tuple[Int, ...]] = set()  # shapes that need no new symbol
        self.reset_budget()

    def reset_budget(self) -> None:
        self.visits_left = 20_000 + 8 * len(self.model.graph)

    def fork(self) -> Walk:
        """A copy that can go on without changing this one."""
        twin = copy.copy(self)
        for name, held in vars(self).items():
            if isinstance(held, dict | list | set):
                setattr(twin, name, held.copy())
        twin.knowledge = self.knowledge.fork()
        return twin

    def fact(self, value: ir.Value) -> Fact:
        return self.knowledge.refresh(self.facts.get(value, UNKNOWN))

    # Graphs and nodes

    def run(self, graph: ir.Graph, inputs: Sequence[Fact | None], frame: Frame) -> list[Fact]:
        """Walk a graph with these inputs, and return the facts about its outputs."""
        self.always_fails.discard(graph)
        self.frames[graph] = frame
        for index, value in enumerate(graph.inputs):
            given = inputs[index] if index < len(inputs) else None
            self.facts[value] = self.finish(given or UNKNOWN, value)
        for value in graph.initializers.values():
            if is_fixed_initializer(value, self.model):
                self.facts[value] = self.finish(tensor_fact(value), value)
        if frame.depth:
            self.visits_left -= len(graph) + 1
        for node in graph:
            self.visit(node, frame)
        return [self.fact(value) for value in graph.outputs]

    def run_guarded(
        self, graph: ir.Graph, inputs: Sequence[Fact | None], outer: Frame, guard: Int
    ) -> list[Fact]:
        """Walk a subgraph that runs only where `guard` is not zero."""
        with self.knowledge.scope():
            return self.run(graph, inputs, nested(outer, guard))

    def unknown_flag(self, node: ir.Node) -> Int:
        """A condition that depends on data."""
        return self.knowledge.fresh(f"{output_name(node)}?", 0, 1, Origin.VALUE)

    def visit(self, node: ir.Node, frame: Frame) -> None:
        inputs = [None if value is None else self.fact(value) for value in node.inputs]
        call = Call(node, inputs, frame, self.knowledge, self._note_requirement)
        outputs = self._infer(call)
        if self.knowledge.for_report:
            state_further_needs(call)
        certain = (each for each in call.requirements if each.certainty is Certainty.ALWAYS)
        clashes = any(each.constant_verdict is False for each in certain)
        self.visits.append(Visit(node, inputs, outputs, frame, clashes))
        for index, value in enumerate(node.outputs):
            fact = outputs[index] if index < len(outputs) else UNKNOWN
            self.facts[value] = self.finish(fact, value)

    def _infer(self, call: Call) -> Sequence[Fact]:
        node = call.node
        op = node.domain, node.op_type
        rule = RULES.get(op)
        try:
            if rule is not None:
                outputs, self.unwrapped[node] = apply_rule(rule, call)
                return outputs
            if op in self._control_flow:
                return self._control_flow[op](self, call)
            if node.op_identifier() in self.model.functions:
                return self._follow_call(self, call)
        except Unknown:
            pass
        for body in subgraphs(node):
            self.run_guarded(body, [], call.frame, self.unknown_flag(node))
        # Where a rule gave up, ONNX's sizes may be wrong too, so only its ranks are taken.
        return infer_with_onnx(call, rank_only=rule is not None)

    def _note_requirement(
        self, call: Call, requirement: Requirement, only_if: tuple[Int, ...]
    ) -> None:
        node = call.node
        # A runtime may skip a node that no output depends on, so its requirements may not hold.
        if not self.live.issuperset((node, *call.frame.callers)):
            return
        if 0 not in requirement.guards:
            self.requirements.append(requirement)
        if requirement.certainty is not Certainty.ALWAYS:
            return
        if requirement.constant_verdict is None:
            self.knowledge.learn(requirement, only_if)
        elif not only_if and node.graph is not None:
            self.always_fails.add(node.graph)

    @cached_property
    def live(self) -> frozenset[ir.Node]:
        return frozenset(live_nodes(self.model))

    # Symbols for what is unknown

    def finish(self, fact: Fact, value: ir.Value) -> Fact:
        """Give a symbol to whatever is unknown or too large in a fact about `value`."""
        dims = fact.dims
        if dims is None:
            if fact.container == "sequence" and fact.length is None:
                return fact._replace(length=self.knowledge.length(None, f"len({value.name})"))
            return fact
        if dims not in self._finished:
            if len(dims) > MAX_RANK:
                return Fact(fact.dtype)
            fact = fact._replace(dims=self._lengths(dims, value.name or "unnamed"))
            if fact.dims == dims:
                self._finished.add(dims)
        if len(dims) > 1:
            self.knowledge.saw_shape(fact.dims or ())
        if fact.elements is not None:
            if not any(isinstance(x, Expr) and too_large(x) for x in fact.elements):
                return fact
            shrunk = tuple(map(self.knowledge.shrunk, fact.elements))
            if None not in shrunk:
                return fact._replace(elements=shrunk)
            fact = fact._replace(elements=None)
        count = fact.count if len(dims) <= 1 and fact.dtype in INTEGER_RANGES else None
        if count is None or count > _NAMED_ELEMENTS:
            return fact
        lo, hi = INTEGER_RANGES[fact.dtype]
        names = (f"{value.name}[{i if dims else ''}]" for i in range(count))
        return Fact(
            fact.dtype,
            fact.dims,
            tuple(self.knowledge.fresh(n, lo, hi, Origin.VALUE) for n in names),
            span=fact.span if self.knowledge.for_report else None,
        )

    def _lengths(self, dims: tuple[Int | None, ...], name: str) -> tuple[Int, ...]:
        def from_data(dim: Int | None) -> bool:
            return dim is None or (
                isinstance(dim, Expr) and any(s.origin is Origin.VALUE for s in dim.symbols)
            )

        # A value's only data-dependent length goes by the value's own name.
        alone = sum(map(from_data, dims)) == 1
        return tuple(
            self.knowledge.length(dim, name if alone and from_data(dim) else f"{name}:{axis}")
            for axis, dim in enumerate(dims)
        )


def apply_rule(rule: Rule, call: Call) -> tuple[Sequence[Fact], tuple[Int, ...] | None]:
    """A rule's facts, and the exact results if the node's integer type may not hold them.

    A single output also gets its elements, or else their range, where those follow.
    """
    found = rule(call)
    if isinstance(found, Fact):
        if found.elements is not None:
            return (found,), None
        elements, unwrapped = contents(call, found)
        if elements is not None:
            found = Fact(found.dtype, found.dims, elements)
            # For a report, a few elements that depend on data have both symbols and a span.
            if not call.context.for_report or not _has_values(elements):
                return (found,), unwrapped
        span = (reach if call.context.for_report else result_span)(call, found)
        if call.context.for_report and elements is None and (listed := _listed(span, found.count)):
            return (found._replace(elements=listed),), unwrapped
        span = span and span.mapped(lambda x: None if isinstance(x, Expr) and too_large(x) else x)
        return (found if span is None else found._replace(span=span),), unwrapped
    if isinstance(found, Sequence) and all(isinstance(fact, Fact) for fact in found):
        return cast("Sequence[Fact]", found), None
    raise TypeError(
        f"the rule for {call.node.op_type} returned {found!r}; "
        "return `call.result(dims)`, or a list with one for each output"
    )


def _listed(span: Span | None, count: int | None) -> tuple[Int, ...] | None:
    """The elements of a short run that rises evenly, such as `arange(N)[-2:]`."""
    if span is None or span.step is None or span.wrapped or not span.attained:
        return None
    is_short = count is not None and count <= _NAMED_ELEMENTS
    return tuple(span.least + i * span.step for i in range(count or 0)) if is_short else None


def _has_values(elements: Sequence[object]) -> bool:
    return any(symbol.origin is Origin.VALUE for symbol in symbols_of(elements))


def nested(outer: Frame, *guards: Int) -> Frame:
    """The frame of a graph inside another."""
    return dataclasses.replace(outer, guards=(*outer.guards, *guards), depth=outer.depth + 1)
