"""If, Loop, Scan and SequenceMap."""

from __future__ import annotations

from collections.abc import Callable, Sequence

import onnx_ir as ir

from onnx_preflight.analysis.arithmetic import maximum, select
from onnx_preflight.analysis.bounds import at_least
from onnx_preflight.analysis.call import Call, normalized, register_rule
from onnx_preflight.analysis.expr import Int, Origin, Symbol
from onnx_preflight.analysis.facts import MAX_DIM, UNKNOWN, Fact, join
from onnx_preflight.analysis.rules.layout import replaced

_ATTEMPTS = 4  # at a fixed point of a loop's state, before all but its type is given up


@register_rule("If")
def _if(call: Call) -> list[Fact]:
    engine = call.engine
    (condition,) = call.fact().elements or (engine.unknown_flag(call.node),)
    branches = [call.attr("then_branch"), call.attr("else_branch")]
    outputs = []
    for branch, guard in zip(branches, (condition, select(condition, 0, 1))):
        with engine.inside(engine.frame) if guard == 1 else engine.conditional(guard):
            outputs.append(engine.run(branch, []))
    failing = [branch in engine.doomed for branch in branches]
    if isinstance(condition, int):
        failing[bool(condition)] = True  # the branch not taken gives nothing either
    if all(failing) and call.node.graph is not None:
        engine.doomed.add(call.node.graph)
    if any(failing):
        return outputs[failing[0]]
    return [join(a, b, lambda x, y: select(condition, x, y)) for a, b in zip(*outputs)]


class _Iteration:
    """A body analyzed for any iteration, with its state made general enough to hold in all."""

    def __init__(
        self,
        call: Call,
        initial: Sequence[Fact],
        inputs: Callable[[Sequence[Fact]], list[Fact]],
        *,
        first_state: tuple[int, int] = (0, 0),
        guard: Int,
    ) -> None:
        engine, body = call.engine, call.attr("body")
        self._knowledge = engine.knowledge
        self._mark, known = self._knowledge.mark(), len(engine.requirements)
        self.state = list(initial)
        for attempt in range(_ATTEMPTS + 1):
            if attempt == _ATTEMPTS or engine.fuel <= 0:
                self.state = [Fact(f.dtype, container=f.container) for f in self.state]
            self._knowledge.rewind(self._mark)
            del engine.requirements[known:]
            with engine.conditional(guard):
                self.outputs = engine.run(body, inputs(self.state))
            self.entering = [engine.fact(value) for value in body.inputs[first_state[0] :]]
            self.leaving = self.outputs[first_state[1] :]
            wider = [join(old, self.outer(new)) for old, new in zip(self.state, self.leaving)]
            if wider == self.state or attempt == _ATTEMPTS or (engine.fuel <= 0 and self._bare()):
                break
            self.state = wider

    def _bare(self) -> bool:
        return all(f == Fact(f.dtype, container=f.container) for f in self.state)

    def outer(self, fact: Fact) -> Fact:
        """`fact` without what differs from one iteration to the next."""
        return self._knowledge.escaped(fact, self._mark[0])

    def final(self, index: int, initial: Fact, trips: Int | None) -> Fact:
        """A state after the last iteration. A dim that grows steadily is multiplied out."""
        state, before, after = self.state[index], self.entering[index], self.leaving[index]
        if trips is not None and state.container == "sequence" and initial.length is not None:
            return state._replace(
                length=self._grown(initial.length, before.length, after.length, trips)
            )
        if trips is None or None in (state.dims, initial.dims, before.dims, after.dims):
            return state
        if at_least(trips, 1):
            state = self.outer(after)
        dims = list(state.dims or ())
        for axis, (first, a, b) in enumerate(
            zip(initial.dims or (), before.dims or (), after.dims or ())
        ):
            if dims[axis] is None:
                dims[axis] = self._grown(first, a, b, trips)
        return state._replace(dims=tuple(dims))

    def _grown(self, first: Int, before: Int | None, after: Int | None, trips: Int) -> Int | None:
        if before is None or after is None or not (isinstance(before, Symbol) or before == after):
            return None
        growth = self.outer(Fact(length=after - before)).length
        return None if growth is None else first + trips * growth


@register_rule("Loop")
def _loop(call: Call) -> list[Fact]:
    engine, body = call.engine, call.attr("body")
    initial = [call.fact(index) for index in range(2, len(call.inputs))]
    limit = call.fact(0).elements and maximum(call.elements(0)[0], 0)

    def inputs(state: Sequence[Fact]) -> list[Fact]:
        counter = engine.knowledge.fresh(str(body.inputs[0].name), 0, MAX_DIM, Origin.VALUE)
        # The rank of these two is whatever the body declares, and a later condition's may differ.
        declared = [value.shape is not None and len(value.shape) for value in body.inputs[:2]]
        counted, going = (
            Fact(dtype) if rank is False else Fact(dtype, (1,) * rank, (x,))
            for dtype, rank, x in zip((ir.DataType.INT64, ir.DataType.BOOL), declared, (counter, 1))
        )
        return [counted, going, *state]

    starts = call.fact(1).elements if call.has(1) else (1,)
    guard = select(starts[0], limit or 0, 0) if starts and limit is not None else None
    guard = engine.unknown_flag(call.node) if guard is None else guard
    loop = _Iteration(call, initial, inputs, first_state=(2, 1), guard=guard)
    trips = guard if limit is not None and starts and loop.outputs[0].elements == (1,) else None
    runs = bool(starts) and starts[0] == 1 and (not call.has(0) or at_least(limit or 0, 1))  # type: ignore[index]
    if not runs and len(body.outputs) > 1 + len(initial):
        engine.maybe_empty_loops[call.node] = None
    results = [loop.final(index, fact, trips) for index, fact in enumerate(initial)]
    count = call.unknown_length(limit or MAX_DIM) if trips is None else trips
    for value, fact in list(zip(body.outputs, loop.outputs))[1 + len(initial) :]:
        each = loop.outer(fact).dims if runs else _when_never_run(loop.outer(fact), value, count)
        results.append(Fact(fact.dtype, None if each is None else (count, *each)))
    return results


def _when_never_run(fact: Fact, output: ir.Value, trips: Int) -> tuple[Int | None, ...] | None:
    """With no iteration, ONNX Runtime takes a scan output's dims from annotations, or else 0."""
    if fact.dims is None or output.shape is None or len(output.shape) != len(fact.dims):
        return None
    return tuple(
        None
        if dim is None or (isinstance(dim, int) and not isinstance(stored, int))
        else select(trips, dim, stored if isinstance(stored, int) else 0)
        for dim, stored in zip(fact.dims, output.shape)
    )


@register_rule("Scan")
def _scan(call: Call) -> list[Fact]:
    if call.opset < 9:  # batched, with lengths of its own
        return _unknown_body(call)
    states = len(call.inputs) - call.attr("num_scan_inputs")
    initial, rows = [call.fact(index) for index in range(states)], []
    trips: Int | None = None
    axes = call.attr("scan_input_axes") or [0] * len(call.inputs)
    for index, axis in zip(range(states, len(call.inputs)), axes):
        dims = call.fact(index).dims
        if dims is not None:
            axis = normalized(axis, len(dims))
            trips = (
                dims[axis] if trips is None else call.same(trips, dims[axis], None, (index, axis))
            )
        rows.append(Fact(call.dtype(index), dims and replaced(dims, axis)))
    count = call.unknown_length(MAX_DIM) if trips is None else trips
    loop = _Iteration(call, initial, lambda state: [*state, *rows], guard=count)
    results = list(loop.state)
    for fact, axis in zip(
        loop.outputs[states:], call.attr("scan_output_axes") or [0] * len(loop.outputs)
    ):
        dims = loop.outer(fact).dims
        if dims is not None:
            axis = normalized(axis, len(dims) + 1)
            dims = (*dims[:axis], count, *dims[axis:])
        results.append(Fact(fact.dtype, dims))
    return results


def _unknown_body(call: Call) -> list[Fact]:
    with call.engine.conditional(call.engine.unknown_flag(call.node)):
        return [Fact(fact.dtype) for fact in call.engine.run(call.attr("body"), [])]


@register_rule("SequenceMap")
def _sequence_map(call: Call) -> list[Fact]:
    facts = [call.fact(index) for index in range(len(call.inputs))]
    members = [f.item or UNKNOWN if f.container == "sequence" else f for f in facts]
    loop = _Iteration(call, [], lambda _: members, guard=call.engine.unknown_flag(call.node))
    return [
        Fact(container="sequence", item=loop.outer(fact), length=facts[0].length)
        for fact in loop.outputs
    ]
