"""The forward walk: apply each node's rule, and keep the facts in a side table."""

from __future__ import annotations

import copy
import dataclasses
import logging
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import cached_property

import onnx_ir as ir

from onnx_preflight.analysis import kernels
from onnx_preflight.analysis.bounds import differ
from onnx_preflight.analysis.call import MALFORMED, RULES, Call, Operand, Unknown
from onnx_preflight.analysis.expr import Expr, Int, Origin
from onnx_preflight.analysis.facts import INTEGER_RANGES, UNKNOWN, Fact, Need, Requirement
from onnx_preflight.analysis.knowledge import Knowledge, too_large
from onnx_preflight.analysis.rules import infer_with_onnx, tensor_fact
from onnx_preflight.dims import DimRange
from onnx_preflight.graph import is_fixed_initializer, live_nodes, opset_versions, subgraphs

MAX_RANK = 64
_NAMED_ELEMENTS = 16  # an unknown integer vector up to this long gets a symbol for each element
_logger = logging.getLogger(__name__)


@dataclasses.dataclass(frozen=True)
class Frame:
    """Where the walk is: the opsets and function attributes in force, and under what condition."""

    opsets: Mapping[str, int]
    attributes: Mapping[str, ir.Attr | Unknown] = dataclasses.field(default_factory=dict)
    guards: tuple[Int, ...] = ()
    callers: tuple[ir.Node, ...] = ()
    depth: int = 0

    def attribute(self, name: str) -> ir.Attr | None:
        bound = self.attributes.get(name)
        if isinstance(bound, Unknown):
            raise Unknown
        return bound


class Engine:
    """The state of one analysis."""

    def __init__(self, model: ir.Model, ranges: Mapping[str, DimRange]) -> None:
        self.model = model
        self.knowledge = Knowledge(ranges)
        self.frame = Frame(opset_versions(model.graph))
        self.facts: dict[ir.Value, Fact] = {}
        self.requirements: list[Requirement] = []
        self.unwrapped: dict[ir.Node, tuple[Int, ...]] = {}  # exact results that may not fit
        self.doomed: set[ir.Graph] = set()  # graphs that fail whenever they run
        self.maybe_empty_loops: dict[ir.Node, None] = {}
        self.contested: dict[ir.Node, None] = {}
        self.frames: dict[ir.Graph, Frame] = {}
        # Nodes left for work that can repeat: Loop fixed points and function calls.
        self.fuel = 20_000 + 8 * len(model.graph)
        self._finished: set[tuple[Int, ...]] = set()

    def fork(self) -> Engine:
        """A copy that can go on without changing this one."""
        twin = copy.copy(self)
        twin.knowledge = self.knowledge.fork()
        twin.facts, twin.frames = self.facts.copy(), self.frames.copy()
        twin.unwrapped, twin.doomed = self.unwrapped.copy(), self.doomed.copy()
        twin.requirements, twin.contested = [], {}
        twin.maybe_empty_loops, twin._finished = {}, set()
        return twin

    def run(self, graph: ir.Graph, inputs: Sequence[Fact | None]) -> list[Fact]:
        """Walk a graph with these inputs, and return the facts about its outputs."""
        self.doomed.discard(graph)
        self.frames[graph] = self.frame
        for value, fact in zip(graph.inputs, [*inputs, *[None] * len(graph.inputs)]):
            self.facts[value] = self.finish(fact or UNKNOWN, value)
        for value in graph.initializers.values():
            if is_fixed_initializer(value, self.model):
                self.facts[value] = self.finish(tensor_fact(value), value)
        if self.frame.depth:
            self.fuel -= len(graph) + 1
        for node in graph:
            self.visit(node)
        return [self.fact(value) for value in graph.outputs]

    def fact(self, value: ir.Value) -> Fact:
        return self.knowledge.refresh(self.facts.get(value, UNKNOWN))

    @contextmanager
    def inside(self, frame: Frame) -> Iterator[None]:
        outer, self.frame = self.frame, dataclasses.replace(frame, depth=self.frame.depth + 1)
        try:
            yield
        finally:
            self.frame = outer

    @contextmanager
    def conditional(self, guard: Int) -> Iterator[None]:
        """Enter a subgraph that runs only where `guard` is not zero."""
        frame = dataclasses.replace(self.frame, guards=(*self.frame.guards, guard))
        with self.inside(frame), self.knowledge.scope():
            yield

    def require(
        self,
        node: ir.Node,
        need: Need,
        a: Int,
        b: Int,
        operands: Sequence[Operand],
        only_if: Sequence[Int],
    ) -> None:
        own = tuple(guard for guard in only_if if not differ(guard, 0))
        ends = [end and (node.inputs[end[0]], end[1]) for end in (*operands, None, None)[:2]]
        guards = tuple(guard for guard in self.frame.guards if not differ(guard, 0)) + own
        found = Requirement(node, need, a, b, tuple(ends), guards)  # type: ignore[arg-type]
        fails = isinstance(a, int) and isinstance(b, int)
        if isinstance(a, int) and isinstance(b, int):
            if found.met_by(a, b):
                return
            self.contest(node)
        # A runtime may skip a node that no output depends on, so its needs prove nothing.
        if not self._live.issuperset((node, *self.frame.callers)):
            return
        if 0 not in guards:
            self.requirements.append(found)
        if not own and fails and node.graph is not None:
            self.doomed.add(node.graph)
        elif not own:
            self.knowledge.learn(found)

    def contest(self, node: ir.Node) -> None:
        """Note a node that load-time inference would reject or misjudge, if it knew what we do."""
        self.contested.update(dict.fromkeys((*self.frame.callers, node)))

    @cached_property
    def _live(self) -> set[ir.Node]:
        return live_nodes(self.model)

    def visit(self, node: ir.Node) -> None:
        call = Call(self, node, [None if v is None else self.fact(v) for v in node.inputs])
        outputs = self._infer(call)
        for index, value in enumerate(node.outputs):
            fact = outputs[index] if index < len(outputs) else UNKNOWN
            self.facts[value] = self.finish(fact, value)

    def _infer(self, call: Call) -> Sequence[Fact]:
        node = call.node
        rule = RULES.get((node.domain, node.op_type))
        if rule is None and node.op_identifier() in self.model.functions:
            rule = RULES["", "<function>"]
        if rule is not None:
            try:
                found = rule(call)
                if not isinstance(found, Fact):
                    return found
                return (found if found.elements is not None else self._with_elements(call, found),)
            except MALFORMED as error:
                if not isinstance(error, Unknown):
                    _logger.debug("no rule applies to %s", node, exc_info=True)
        for body in subgraphs(node):
            with self.conditional(self.unknown_flag(node)):
                self.run(body, [])
        return infer_with_onnx(call)

    def _with_elements(self, call: Call, fact: Fact) -> Fact:
        self.unwrapped.pop(call.node, None)
        try:
            return kernels.with_elements(call, fact)
        except MALFORMED:
            return fact

    def unknown_flag(self, node: ir.Node) -> Int:
        """A condition that depends on data."""
        return self.knowledge.fresh(f"{node.outputs[0].name}?", 0, 1, Origin.VALUE)

    def finish(self, fact: Fact, value: ir.Value) -> Fact:
        """Give a symbol to whatever is unknown or too large in a fact about `value`."""
        dims = fact.dims
        if dims is None:
            unmeasured = fact.container == "sequence" and fact.length is None
            name = f"len({value.name})"
            return fact._replace(length=self.knowledge.length(None, name)) if unmeasured else fact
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
            fact = fact._replace(elements=None)
        count = fact.count if len(dims) <= 1 and fact.dtype in INTEGER_RANGES else None
        if count is None or count > _NAMED_ELEMENTS:
            return fact
        lo, hi = INTEGER_RANGES[fact.dtype]
        names = (f"{value.name}[{i if dims else ''}]" for i in range(count))
        elements = tuple(self.knowledge.fresh(name, lo, hi, Origin.VALUE) for name in names)
        return fact._replace(elements=elements)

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
