"""Tell rounding from a real difference, by measuring how much rounding moves A's own results.

A tolerance cannot do that alone: a normalization of silence turns the last bit of a mean into
the whole output. So A runs again with each value moved a little at random, and each element of
its results gets an allowance in proportion to how far it moves.

The jitter is `EXAGGERATION` times what rounding may do, and the allowance is divided by as much.
That changes nothing where A is smooth. At a step, such as a tie of Round, it keeps the allowance
far below the step's height, so B cannot hide on the other side.
"""

from __future__ import annotations

import contextlib
import math
from dataclasses import replace

import onnx_ir as ir

from onnx_preflight.analysis import MOVES, analyze
from onnx_preflight.graph import is_op
from onnx_preflight.runtime import Feed, RunError
from onnx_preflight.verification.compare import EXAGGERATION, Grade, compare_runs
from onnx_preflight.verification.runs import Comparison, Outcome, affordable
from onnx_preflight.verification.tracing import ModelPart, Tracer

_DRAWS = 6
_SECONDS = 2.0  # of A's runs, as estimated
_MOST_TRIALS = 400
# The relative error of one kernel: 32 units in the last place, for long sums. fp16 sums in fp32.
_ROUNDING = {ir.DataType.DOUBLE: 2**-47, ir.DataType.FLOAT: 2**-18, ir.DataType.FLOAT16: 2**-10}
# These kernels add and subtract terms near 1, so their error does not shrink with their result.
_APPROXIMATED = frozenset({
    "Sigmoid", "Tanh", "Erf", "Softplus", "Mish", "Elu", "Selu", "Celu", "Swish", "HardSigmoid",
    "HardSwish", "Gelu", "FastGelu", "BiasGelu", "QuickGelu", "LSTM", "GRU", "RNN", "LogSoftmax",
    "TreeEnsembleClassifier", "LinearClassifier", "SVMClassifier",
})  # fmt: skip


def excuse_rounding(comparison: Comparison) -> None:
    """Grade the failing trials again with A's allowance, until one still fails clearly."""
    a, failing = comparison.a, {outcome.trial: outcome for outcome in comparison.failing()}
    if not failing or comparison.exact or comparison.tolerance.given or a.opaque or a.stateful:
        return
    if any(outcome.gap.error == math.inf for outcome in failing.values()):
        return  # a failure, a shape or a NaN: rounding explains none of them
    regraded = {}
    with contextlib.suppress(RunError):  # the other trials then keep their grades
        jittered = Tracer(a, a.inlined_copy(_add_jitter)).cut()
        for trial in affordable(failing, _SECONDS, _MOST_TRIALS):
            regraded[trial] = _with_allowance(comparison, jittered, failing[trial])
            if regraded[trial].gap.grade is Grade.APART:
                break
    comparison.outcomes = [regraded.get(each.trial, each) for each in comparison.outcomes]


def _with_allowance(comparison: Comparison, jittered: ModelPart, outcome: Outcome) -> Outcome:
    trial, gap = outcome.trial, outcome.gap
    feed, limit = trial.sample.feed(), comparison.time_limit(trial)
    expected, results = trial.expected(), comparison.b.run(feed, time_limit=limit)
    draws: list[Feed] = []
    while len(draws) < _DRAWS and gap.grade > Grade.CLOSE:
        draws.append(jittered.run(feed, time_limit=limit))
        gap = compare_runs(expected, results, comparison.tolerance, draws)
    return replace(outcome, gap=gap)


def _add_jitter(model: ir.Model) -> None:
    facts, graph = analyze(model), model.graph
    values = [value for value in graph.inputs if not value.is_initializer()]
    for node in graph.all_nodes():
        if not is_op(node, *MOVES, "Constant", "Transpose"):
            values += node.outputs
    typed = [(v, facts[v].dtype) for v in values if v.name and not facts[v].container]
    for seed, (value, dtype) in enumerate(typed):
        if dtype in _ROUNDING and (value.uses() or value.is_graph_output()):
            _jitter(value, dtype, seed)


def _jitter(value: ir.Value, dtype: ir.DataType, seed: int) -> None:
    producer, uses, tape = value.producer(), list(value.uses()), ir.tape.Tape()
    size = EXAGGERATION * _ROUNDING[dtype]
    is_absolute = producer is not None and producer.op_type in _APPROXIMATED
    # An absolute error is kept positive, so that a Log of a Sigmoid stays a number.
    span = {"low": 0.0 if is_absolute else -size, "high": size, "seed": float(seed)}
    noise = tape.op("RandomUniformLike", [value], span | {"dtype": int(ir.DataType.FLOAT)})
    noise = tape.op("Cast", [noise], {"to": int(dtype)})
    if is_absolute:
        moved = tape.op("Add", [value, noise])
    else:  # whole numbers stay: they are masks and sizes, and were not rounded
        moved = tape.op("Add", [value, tape.op("Mul", [value, noise])])
        has_fraction = tape.op("Greater", [value, tape.op("Floor", [value])])
        moved = tape.op("Where", [has_fraction, moved, value])
    for number, node in enumerate(tape.nodes):
        node.name = node.outputs[0].name = f"jitter {seed}.{number}"
    for user, index in uses:
        user.replace_input_with(index, moved)
    graph = value.graph
    assert isinstance(graph, ir.Graph)
    if producer is None:
        graph.insert_before(graph[0], tape.nodes)
        return
    graph.insert_after(producer, tape.nodes)
    if value.is_graph_output():
        moved.type, moved.shape = value.type, value.shape
        moved.name, value.name = value.name, moved.name
        graph.outputs[:] = [moved if output is value else output for output in graph.outputs]
