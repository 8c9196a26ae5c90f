"""Reading inner values: parts cut out of a model, and a run that yields every value."""

import tracemalloc

import numpy as np
import onnx_ir as ir
import pytest

from onnx_preflight.runtime import Runtime, Settings
from onnx_preflight.verification.runs import ModelUnderTest
from onnx_preflight.verification.tracing import StepwiseRun, Tracer, steps
from support import parse

X = np.array([1, -2, 3, -4], "f")
CHAIN = """g (float[N] x) => (float[N] y) <float two = {2}>
{ n = Neg(x) r = Relu(n) y = Mul(r, two) }"""


@pytest.fixture(scope="module")
def tracer_of():
    with Runtime(Settings()) as runtime:

        def make(text):
            tested = ModelUnderTest(parse(text), runtime)
            return Tracer(tested, tested.inlined_copy())

        yield make


def lists(results):
    return {name: data.tolist() for name, data in results.items()}


def test_a_cut_gives_inputs_weights_and_inner_values(tracer_of):
    part = tracer_of(CHAIN).cut(["x", "two", "n", "n"])
    assert lists(part.run({"x": X})) == {"x": X.tolist(), "two": 2, "n": [-1, 2, -3, 4]}


def test_one_layer_runs_on_given_inputs(tracer_of):
    part = tracer_of(CHAIN).cut(["r"], inputs=[ir.val("n", ir.DataType.FLOAT)])
    assert part.inputs == {"n"}
    assert lists(part.run({"x": 0 * X, "n": X})) == {"r": [1, 0, 3, 0]}


def test_one_output_of_a_node_is_fed_and_the_other_computed(tracer_of):
    tracer = tracer_of(
        "g (float[4] x) => (float[2] y) <int64[2] s = {2, 2}> { p, q = Split(x, s) y = Sub(p, q) }"
    )
    part = tracer.cut(inputs=[*tracer.model.graph.inputs, ir.val("q", ir.DataType.FLOAT)])
    assert lists(part.run({"x": X, "q": np.ones(2, "f")})) == {"y": [0, -3]}


def test_a_cut_keeps_defaults_and_what_a_branch_reads(tracer_of):
    part = tracer_of("""g (float[N] x, bool c) => (float[N] y) <bool c = {1}>
    { n = Neg(x) y = If(c) <then_branch = t () => (float[N] p) { p = Relu(n) },
                            else_branch = e () => (float[N] q) { q = Abs(n) }> }""").cut()
    assert lists(part.run({"x": X})) == {"y": [0, 2, 0, 4]}
    assert lists(part.run({"x": X, "c": np.array(False)})) == {"y": [1, 2, 3, 4]}


def test_two_runs_advance_side_by_side(tracer_of):
    a = StepwiseRun(tracer_of(CHAIN), {"x": X})
    b = StepwiseRun(tracer_of(CHAIN.replace("Relu", "Abs")), {"x": X})
    equal = {ours.name: np.array_equal(p, q) for (ours, p), (_, q) in zip(a, b, strict=True)}
    assert equal == {"n": True, "r": False, "y": False}


def test_later_nodes_read_a_replaced_value(tracer_of):
    run, seen = StepwiseRun(tracer_of(CHAIN), {"x": X}), []
    for value, data in run:
        seen.append((value.name, data.tolist()))
        if value.name == "n":
            run.replace(value, X)
    assert seen == [("n", [-1, 2, -3, 4]), ("r", [1, 0, 3, 0]), ("y", [2, 0, 6, 0])]


def test_a_run_does_not_hold_every_value(tracer_of, monkeypatch):
    x, depth = np.ones(2**16, "f"), 100
    monkeypatch.setattr(steps, "_SEGMENT_BYTES", 4 * x.nbytes)
    nodes = " ".join(f"v{i + 1} = Neg(v{i})" for i in range(depth))
    tracer = tracer_of(f"g (float[N] v0) => (float[N] v{depth}) {{ {nodes} }}")
    tracemalloc.start()
    try:
        firsts = [float(data[0]) for _, data in StepwiseRun(tracer, {"v0": x})]
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert firsts == [-1, 1] * (depth // 2)
    assert peak < depth * x.nbytes / 4
