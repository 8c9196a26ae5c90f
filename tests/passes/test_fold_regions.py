"""Constant regions: judged as a whole, computed in bounded memory, and proven."""

import tracemalloc

import numpy as np
import onnx_ir as ir
import pytest

import onnx_preflight as pf
from onnx_preflight.analysis import evaluate_node
from onnx_preflight.analysis.evaluation import limits
from onnx_preflight.proof import prove
from support import op_types, parse, rewritten, run, same_bits

MIB = 2**20


def overlap_add(frames, length=2**18, window="Mul(ramp, ramp)"):
    """The sum of shifted windows that an inverse STFT divides by, as PyTorch exports it."""
    steps = " ".join(
        f"""a{i} = Constant<value_ints=[{256 * i}]>()  b{i} = Constant<value_ints=[{256 * i + 1024}]>()
        old{i} = Slice(sum{i}, a{i}, b{i})  new{i} = Add(old{i}, window)
        all{i} = Range(zero, n, one)  at{i} = Slice(all{i}, a{i}, b{i})  to{i} = Unsqueeze(at{i}, last)
        sum{i + 1} = ScatterND(sum{i}, to{i}, new{i})"""
        for i in range(frames)
    )
    return f"""g (float[{length}] x) => (float[{length}] y)
        <int64 zero = {{0}}, int64 one = {{1}}, int64 n = {{{length}}}, int64[1] s = {{{length}}},
         int64[1] last = {{1}}, double from = {{1}}, double to = {{1025}}, double least = {{0.1}}> {{
        ramp = Range(from, to, from)  window = {window}
        sum0 = ConstantOfShape<value = double[1] {{0}}>(s)  {steps}
        safe = Clip(sum{frames}, least)  norm = Cast<to=1>(safe)  y = Div(x, norm) }}"""


def with_arrays(body, **arrays):
    model = parse(f"g ({', '.join(arrays)}) => (y) {{ {body} }}")
    for value in list(model.graph.inputs):
        model.graph.inputs.remove(value)
        value.const_value = ir.tensor(arrays[value.name])
        value.dtype, value.shape = value.const_value.dtype, value.const_value.shape
        model.graph.register_initializer(value)
    return model


def peak_of(work):
    tracemalloc.start()
    try:
        return work(), tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()


@pytest.mark.parametrize("rewrite", [pf.GuardedFoldConstantsPass, pf.pipeline])
def test_a_chain_of_large_steps_becomes_its_result(rewrite):
    after = rewritten(rewrite(), overlap_add(8))
    assert op_types(after) == ["Div"]
    assert prove(parse(overlap_add(8)), after).obstacles == ()


def test_the_fold_and_its_proof_free_the_steps():
    before, after = (parse(overlap_add(100)) for _ in range(2))  # 400 MiB of steps
    _, peak = peak_of(lambda: pf.GuardedFoldConstantsPass()(after))
    assert op_types(after) == ["Div"] and peak < 24 * MIB
    proof, peak = peak_of(lambda: prove(before, after))
    assert proof.obstacles == () and peak < 100 * MIB

    (stored,) = after.graph.initializers.values()
    wrong = stored.const_value.numpy().copy()
    wrong[-1] = np.nextafter(wrong[-1], np.float32(1))
    stored.const_value = ir.tensor(wrong)
    assert not prove(before, after).proven


def test_a_large_result_goes_to_the_data_file(tmp_path):
    pf.save(parse(overlap_add(8, length=2**19)), tmp_path / "in.onnx")
    report = pf.rewrite(tmp_path / "in.onnx", tmp_path / "out.onnx")
    assert report.verification.proven
    assert [file.stat().st_size // MIB for file in report.files] == [0, 2]


def test_a_given_limit_on_growth_holds_for_regions_too():
    after = rewritten(pf.pipeline(max_growth="64KiB"), overlap_add(8))
    assert "ScatterND" in op_types(after)
    assert prove(parse(overlap_add(8)), after).obstacles == ()


def test_a_small_result_is_folded_whatever_its_steps_take():
    text = """g (float[3] x) => (float[3] y)
        <int64 a = {0}, int64 b = {500000}, int64 c = {1}, int64[3] at = {1, 7, -1}>
        { r = Range(a, b, c)  m = Mul(r, r)  p = Gather(m, at)  f = Cast<to=1>(p)  y = Add(x, f) }"""
    assert op_types(rewritten(pf.GuardedFoldConstantsPass(), text)) == ["Add"]


def test_a_result_that_is_too_large_is_made_from_the_folded_rest():
    text = overlap_add(8).replace("y = Div(x, norm)", "many = Expand(norm, rows) y = Div(x, many)")
    text = text.replace("float[262144] y", "float[100,262144] y")
    model = parse(text.replace("<int64 zero", "<int64[2] rows = {100, 1}, int64 zero"))
    pf.GuardedFoldConstantsPass()(model)
    assert op_types(model) == ["Expand", "Div"]


@pytest.mark.parametrize(("weights", "is_folded"), [(0, False), (20 * MIB, True)])
def test_a_modest_gain_may_grow_a_model_by_a_share_of_its_weights(weights, is_folded):
    model = with_arrays(
        "e = Expand(k, s)  m = Mul(e, k)  r = RandomUniformLike(w)  y = Sum(m, r)",
        k=np.float32(3),
        s=np.array([1, MIB]),
        w=np.zeros((weights // 4, 1), np.float32),
    )
    pf.GuardedFoldConstantsPass()(model)
    assert ("Expand" not in op_types(model)) == is_folded


def test_a_quantized_weight_stays_small():
    model = with_arrays(
        """f = Cast<to=1>(w)  c = Sub(f, k)  m = Mul(c, k)  t = Transpose(m)
        r = RandomUniformLike(rest)  y = Sum(t, r)""",
        w=np.ones((1024, 1024), np.int8),
        k=np.float32(3),
        rest=np.zeros((8 * MIB, 1, 1), np.float32),
    )
    assert not pf.GuardedFoldConstantsPass()(model).modified


def test_a_step_that_depends_on_the_kernel_is_named_with_what_it_costs():
    text = overlap_add(140, window="Sin(ramp)")
    default, model = pf.GuardedFoldConstantsPass(), parse(text)
    default(model)
    (warning,) = [remark for remark in default.remarks if remark.warning]
    assert warning.node == "Sin(window)" and "MiB at load" in warning.message
    assert "--fold-floats" in warning.message
    assert prove(parse(text), model).obstacles == ()

    asked = pf.GuardedFoldConstantsPass(fold_floats=True)
    assert op_types(rewritten(asked, overlap_add(8, window="Sin(ramp)"))) == ["Div"]


def test_what_precedes_a_step_without_one_answer_is_folded():
    text = overlap_add(8).replace(
        "norm = Cast<to=1>(safe)", "f = Cast<to=1>(safe) m = Neg(f) norm = Sqrt(m)"
    )
    after = rewritten(pf.pipeline(), text)
    assert op_types(after) == ["Sqrt", "Div"]
    assert prove(parse(text), after).obstacles == ()


def test_too_much_work_leaves_every_long_region_in_every_run(monkeypatch):
    monkeypatch.setattr(limits, "_BASE_WORK", 250_000)

    def regions(count):
        body = " ".join(
            f"r{i} = Range(a, b, c) p{i} = Gather(r{i}, c) y{i + 1} = Add(y{i}, p{i})"
            for i in range(count)
        )
        return f"""g (int64 y0) => (int64 y{count})
            <int64 a = {{0}}, int64 b = {{100000}}, int64 c = {{1}}> {{ {body} }}"""

    assert op_types(rewritten(pf.GuardedFoldConstantsPass(), regions(2))) == ["Add"] * 2
    assert op_types(rewritten(pf.GuardedFoldConstantsPass(), regions(3))).count("Range") == 3


RNG = np.random.default_rng(0)
ARRAYS = {
    "a": RNG.integers(-1000, 1000, (150, 120)),
    "b": RNG.integers(1, 50, 120),
    "p": RNG.random((150, 120)) < 0.5,
    "q": RNG.random(120) < 0.5,
    "f": RNG.standard_normal((150, 120), np.float32),
    "g": RNG.standard_normal((3, 120), np.float32),
    "h": RNG.standard_normal(3, np.float32),
    "k": np.float32(0.5),
    "one": np.int64(1),
    "back": np.int64(-3),
    "far": np.int64(-90_000),
    "rows": np.array([[4], [-1], [0]]),
    "twice": np.array([[4], [149], [-1]]),
    "cells": np.array([[4, -2], [-1, 0], [0, 7]]),
    "each": np.argsort(RNG.random((150, 120)), 0)[:3] - 150,
    "pads": np.array([1, 0, 2, 3]),
    "start": np.array([100, 5]),
    "end": np.array([-200, 999]),
    "axes": np.array([0, -1]),
    "step": np.array([-7, 2]),
}


@pytest.mark.parametrize(
    "node",
    [
        *(f"{op}(a, b)" for op in ("Add", "Sub", "Mul", "Div", "Mod", "Mod<fmod=1>", "Min", "Max")),
        *(f"{op}(a, b)" for op in ("Equal", "Less", "GreaterOrEqual", "BitwiseAnd", "BitwiseXor")),
        *(f"{op}(a)" for op in ("Abs", "Neg", "BitwiseNot", "Cast<to=6>", "Cast<to=9>")),
        *(f"{op}(p, q)" for op in ("And", "Or", "Xor")),
        *(f'ScatterND<reduction="{how}">(f, rows, g)' for how in ("none", "add", "mul")),
        *("Not(p)", "Where(p, a, b)", "CumSum(a, one)", "Range(one, far, back)"),
        *("ScatterND(f, cells, h)", "ScatterElements(f, each, g)", "GatherElements(f, each)"),
        *("GatherND(f, rows)", "GatherND(a, cells)", "Gather<axis=1>(f, cells)"),
        *("Pad(f, pads)", "Pad(f, pads, k)", "Trilu(f)", "Trilu<upper=0>(a, back)"),
        *("Slice(f, start, end, axes, step)", "Clip(f, k)", "Clip(f, , k)"),
    ],
)
def test_kernels_on_large_arrays_give_the_runtimes_bits(node):
    model = with_arrays(f"y = {node}", **ARRAYS)
    assert same_bits(run(model, {}), [evaluated(model).array])


@pytest.mark.parametrize(
    "node",
    ["ScatterND(f, twice, g)", "GatherElements(f, a)", "Cast<to=3>(a)", "Div(b, a)", "Pow(a, b)"],
)
def test_kernels_give_up_on_repeated_indices_bad_indices_and_overflow(node):
    assert evaluated(with_arrays(f"y = {node}", **ARRAYS)) is None


def evaluated(model):
    arrays = [value and value.const_value.numpy() for value in model.graph[0].inputs]
    return evaluate_node(pf.analyze(model), model.graph[0], arrays)


def test_a_region_that_stays_and_costs_much_at_load_gets_a_warning():
    with pf.collect_remarks() as remarks:
        pf.pipeline(max_growth="64KiB")(parse(overlap_add(150)))
    (warning,) = [remark.message for remark in remarks if remark.warning]
    assert "--max-growth" in warning and "MiB at load" in warning
