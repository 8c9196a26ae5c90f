"""If, Loop, Scan and SequenceMap."""

from __future__ import annotations

from collections.abc import Callable, Sequence

import onnx_ir as ir

from onnx_preflight.analysis.call import Call
from onnx_preflight.analysis.facts import MAX_DIM, UNKNOWN, Fact, join
from onnx_preflight.analysis.rules import replaced
from onnx_preflight.analysis.solver import iterations
from onnx_preflight.analysis.solver.walk import Handler, Walk, nested
from onnx_preflight.analysis.symbolic import (
    Int,
    Origin,
    Symbol,
    at_least,
    maximum,
    minimum,
    select,
    symbols_of,
)
from onnx_preflight.ops import expect, normalized

_ATTEMPTS = 4  # at a fixed point of a loop's state, before all but its type is given up


def _if(walk: Walk, call: Call) -> list[Fact]:
    then_branch, else_branch = call.graph_attr("then_branch"), call.graph_attr("else_branch")
    condition = call.size(0) if call.fact().elements else walk.unknown_flag(call.node)

    def run(branch: ir.Graph, guard: Int) -> list[Fact]:
        if guard == 1:  # it always runs, so what it implies holds outside too
            return walk.run(branch, [], nested(call.frame))
        return walk.run_guarded(branch, [], call.frame, guard)

    then_facts = run(then_branch, condition)
    else_facts = run(else_branch, select(condition, 0, 1))
    # A run that succeeds gets its results from a branch that can be taken and can succeed.
    never_else = isinstance(condition, int) and condition != 0
    then_can_succeed = condition != 0 and then_branch not in walk.always_fails
    else_can_succeed = not never_else and else_branch not in walk.always_fails
    if not then_can_succeed and not else_can_succeed and call.node.graph is not None:
        walk.always_fails.add(call.node.graph)
    if not then_can_succeed:
        return else_facts
    if not else_can_succeed:
        return then_facts
    return [
        join(a, b, lambda x, y: select(condition, x, y)) for a, b in zip(then_facts, else_facts)
    ]


class _Iteration:
    """A body analyzed for any iteration, with its state made general enough to hold in all.

    The body is walked with the initial state. Each fact that it changes becomes unknown, and it is
    walked again, until the facts about the incoming state hold for the outgoing state too.

    Attributes:
        state: What holds for each state variable in every iteration.
        entering, leaving: The state variables at the start and the end of one iteration.
        outputs: All outputs of the body.
    """

    def __init__(
        self,
        walk: Walk,
        call: Call,
        initial: Sequence[Fact],
        inputs: Callable[[Sequence[Fact]], list[Fact]],
        *,
        guard: Int,
        first_input: int = 0,
    ) -> None:
        body = call.graph_attr("body")
        expect(len(body.inputs) >= first_input + len(initial))
        expect(len(body.outputs) >= len(initial))
        self._knowledge = walk.knowledge
        self._mark = walk.knowledge.mark()
        known = len(walk.requirements)
        self.state = list(initial)
        for attempt in range(_ATTEMPTS + 1):
            if attempt == _ATTEMPTS or walk.visits_left <= 0:
                self.state = [_type_only(fact) for fact in self.state]
            walk.knowledge.rewind(self._mark)
            del walk.requirements[known:]
            with walk.knowledge.scope():  # symbols made for the inputs belong to the body
                self.outputs = walk.run(body, inputs(self.state), nested(call.frame, guard))
            self.entering = [walk.fact(value) for value in body.inputs[first_input:]]
            self.leaving = self.outputs
            wider = [join(old, self.invariant(new)) for old, new in zip(self.state, self.leaving)]
            exhausted = walk.visits_left <= 0 and all(
                fact == _type_only(fact) for fact in self.state
            )
            if wider == self.state or attempt == _ATTEMPTS or exhausted:
                break
            self.state = wider

    def invariant(self, fact: Fact) -> Fact:
        """`fact` without what differs from one iteration to the next."""
        return self._knowledge.without_symbols_since(fact, self._mark.symbols)

    def counters(self, iteration: Fact, initial: Sequence[Fact]) -> iterations.Counters:
        """A Loop's own counter, and those among its state."""
        own = dict.fromkeys((s.name for s in symbols_of(iteration.elements or ())), (0, 1))
        return own | iterations.counters(initial, self.entering, self.leaving, self._is_invariant)

    def trips(self, counters: iterations.Counters, limit: Int) -> Int | None:
        """How often a Loop runs if it starts, where its counters decide that."""
        (condition, *_) = self.outputs[0].elements or (None,)
        if condition is None or condition == 1:
            return None if condition is None else limit
        count = iterations.trips_while(condition, counters, self._is_invariant)
        return None if count is None else minimum(count, limit)

    def _is_invariant(self, x: Int) -> bool:
        return self.invariant(Fact(length=x)).length is not None

    def final(self, index: int, initial: Fact, trips: Int | None) -> Fact:
        """A state after the last iteration. A dim that grows steadily is multiplied out."""
        state, before, after = self.state[index], self.entering[index], self.leaving[index]
        if trips is None:
            return state
        if state.container == "sequence" and initial.length is not None:
            length = self._grown(initial.length, before.length, after.length, trips)
            return state._replace(length=length)
        if state.dims is None or initial.dims is None or before.dims is None or after.dims is None:
            return state
        if at_least(trips, 1):  # the result comes from the body, never from the initial state
            state = self.invariant(after)
        dims = list(state.dims or ())
        for axis, (first, entering, leaving) in enumerate(
            zip(initial.dims, before.dims, after.dims)
        ):
            if dims[axis] is None:
                dims[axis] = self._grown(first, entering, leaving, trips)
        return state._replace(dims=tuple(dims))

    def _grown(self, first: Int, before: Int | None, after: Int | None, trips: Int) -> Int | None:
        """A length that enters as `n` and leaves as `n + 2` ends as `first + 2 * trips`."""
        if before is None or after is None or not (isinstance(before, Symbol) or before == after):
            return None
        growth = self.invariant(Fact(length=after - before)).length
        return None if growth is None else first + trips * growth


def _type_only(fact: Fact) -> Fact:
    return Fact(fact.dtype, container=fact.container)


def _loop(walk: Walk, call: Call) -> list[Fact]:
    body = call.graph_attr("body")
    initial = [call.fact(index) for index in range(2, len(call.inputs))]
    limit = None if call.fact(0).elements is None else maximum(call.size(0), 0)
    starts: Int | None = 1  # the condition before the first iteration
    if call.has(1):
        starts = call.size(1) if call.fact(1).elements else None

    expect(len(body.inputs) >= 2)
    counter = _as_declared(body.inputs[0], ir.DataType.INT64)
    # After the first iteration the condition is what the body returned, so it is state too.
    carried = [_as_declared(body.inputs[1], ir.DataType.BOOL), *initial]

    known = len(walk.requirements)

    def inputs(state: Sequence[Fact]) -> list[Fact]:
        iteration = walk.knowledge.fresh(str(body.inputs[0].name), 0, MAX_DIM, Origin.VALUE)
        return [_with_element(counter, iteration), _with_element(state[0], 1), *state[1:]]

    most = None if starts is None or limit is None else select(starts, limit, 0)
    guard = walk.unknown_flag(call.node) if most is None else most
    loop = _Iteration(walk, call, carried, inputs, guard=guard, first_input=1)
    never_breaks = loop.outputs[0].elements == (1,)
    trips = most if never_breaks else None
    bound = limit if call.has(0) else MAX_DIM
    if walk.knowledge.for_report and starts is not None and bound is not None:
        steady = loop.counters(walk.fact(body.inputs[0]), carried)
        if (count := loop.trips(steady, bound)) is not None:
            runs = {guard: starts} if isinstance(guard, Symbol) and most is None else {}
            needs = [found.substituted(runs) for found in walk.requirements[known:]]
            walk.requirements[known:] = iterations.at_both_ends(needs, steady, count)
    has_room = not call.has(0) or (limit is not None and at_least(limit, 1))
    always_runs = starts == 1 and has_room
    scan_outputs = list(zip(body.outputs, loop.outputs))[1 + len(initial) :]
    if scan_outputs and not always_runs:
        walk.maybe_empty_loops[call.node] = None
    results = [loop.final(index, fact, trips) for index, fact in enumerate(initial, 1)]
    count = call.unknown_length(limit or MAX_DIM) if trips is None else trips
    for value, fact in scan_outputs:
        row = loop.invariant(fact)
        dims = row.dims if always_runs else _row_even_if_never_run(row, value, count)
        results.append(Fact(fact.dtype, None if dims is None else (count, *dims)))
    return results


def _as_declared(value: ir.Value, dtype: ir.DataType) -> Fact:
    """A Loop's counter or first condition: a scalar or a vector, whichever the body declares."""
    if value.shape is None or len(value.shape) > 1:
        return Fact(dtype)
    return Fact(dtype, (1,) * len(value.shape))


def _with_element(fact: Fact, element: Int) -> Fact:
    return fact._replace(elements=(element,)) if fact.count == 1 else fact


def _row_even_if_never_run(row: Fact, output: ir.Value, trips: Int) -> list[Int | None] | None:
    """With no iteration, ONNX Runtime takes a scan output's dims from annotations, or else 0."""
    if row.dims is None or output.shape is None or len(output.shape) != len(row.dims):
        return None
    dims: list[Int | None] = []
    for dim, annotated in zip(row.dims, output.shape):
        if dim is None:
            dims.append(None)
        elif isinstance(annotated, int):
            dims.append(select(trips, dim, annotated))
        elif isinstance(dim, int):  # the runtime may or may not infer it
            dims.append(None)
        else:
            dims.append(select(trips, dim, 0))
    return dims


def _scan(walk: Walk, call: Call) -> list[Fact]:
    if call.opset < 9:  # Scan then has a batch axis and a `sequence_lens` input
        body = call.graph_attr("body")
        outputs = walk.run_guarded(body, [], call.frame, walk.unknown_flag(call.node))
        return [Fact(fact.dtype) for fact in outputs]
    states = len(call.inputs) - call.int_attr("num_scan_inputs", least=0)
    expect(states >= 0)
    initial = [call.fact(index) for index in range(states)]
    rows = []
    trips: Int | None = None
    input_axes = call.ints_attr("scan_input_axes") or (0,) * len(call.inputs)
    for index, axis in zip(range(states, len(call.inputs)), input_axes):
        dims = call.fact(index).dims
        if dims is not None:
            axis = normalized(axis, len(dims))
            length = dims[axis]
            trips = length if trips is None else call.same(trips, length, None, (index, axis))
            dims = replaced(dims, axis)
        rows.append(Fact(call.dtype(index), dims))
    count = call.unknown_length(MAX_DIM) if trips is None else trips
    loop = _Iteration(walk, call, initial, lambda state: [*state, *rows], guard=count)
    results = list(loop.state)
    output_axes = call.ints_attr("scan_output_axes") or (0,) * len(loop.outputs)
    for fact, axis in zip(loop.outputs[states:], output_axes):
        dims = loop.invariant(fact).dims
        if dims is not None:
            axis = normalized(axis, len(dims) + 1)
            dims = (*dims[:axis], count, *dims[axis:])
        results.append(Fact(fact.dtype, dims))
    return results


def _sequence_map(walk: Walk, call: Call) -> list[Fact]:
    facts = [call.fact(index) for index in range(len(call.inputs))]
    members = [(fact.item or UNKNOWN) if fact.container == "sequence" else fact for fact in facts]
    loop = _Iteration(walk, call, [], lambda _: members, guard=walk.unknown_flag(call.node))
    return [
        Fact(container="sequence", item=loop.invariant(fact), length=call.fact().length)
        for fact in loop.outputs
    ]


CONTROL_FLOW: dict[tuple[str, str], Handler] = {
    ("", "If"): _if,
    ("", "Loop"): _loop,
    ("", "Scan"): _scan,
    ("", "SequenceMap"): _sequence_map,
}
