"""A plan stays within the sizes that work, and within what was measured."""

import shlex

import pytest

import onnx_preflight as pf
from onnx_preflight.cli import main
from support import parse

CONSTANTS = f"<float[16] table = {{{', '.join(['1'] * 16)}}}, int64 one = {{1}}>"
STEP = """k = Concat<axis=0>(past, x) m = MatMul(k, mask)
    p = Size(past) t = Size(x) e = Add(p, t) r = Range(p, e, one) w = Gather(table, r) {} = Add(m, w)"""
MERGED = f"""y = If(cached) <then_branch = a () => (float[?] u) {{ {STEP.format("u")} }},
    else_branch = b () => (float[?] v) {{ v = Neg(x) }}>"""
TOP = "g (float[N] x) => (float[?] y) { n = Shape(x)  y, i = TopK(x, n) }"


def decoder(body):
    inputs = 'float[P] past, float[T] x, float["P + T"] mask, bool[1] cached'
    return parse(f"g ({inputs}) => (float[?] y) {CONSTANTS} {{ {body} }}")


@pytest.mark.parametrize("body", [STEP.format("y"), MERGED], ids=["plain", "merged"])
def test_a_position_table_limits_the_cache(body):
    assert pf.plan(decoder(body), dims=["T=2"], fit="P", budget="1GiB").fit == {"P": 14}
    result = pf.plan(decoder(body), dims=["T=2", "P=..1000"])
    assert result.sizes == {"T": 2, "P": 14, "P + T": 16}
    assert all(growth.bytes_per_unit >= 0 for growth in result.growth)


def test_a_branch_that_a_pin_rules_out_is_named():
    result = pf.plan(decoder(MERGED), dims=["T=2", "P=20"])
    assert "needs at least 22 and gets 16" in result.failing_branches[0]
    assert all(growth.bytes_per_unit >= 0 for growth in result.growth)


def test_a_limit_in_one_branch_does_not_shrink_the_plan_for_the_other():
    model = parse(f"""g (float[T] x, bool c) => (float[?] y) {CONSTANTS} {{
        y = If(c) <then_branch = a () => (float[?] u) {{ u = MatMul(x, table) }},
                   else_branch = b () => (float[?] v) {{ v = Neg(x) }}> }}""")
    assert pf.plan(model, dims=["T=..1000"]).sizes == {"T": 1000}


def test_the_measurement_decides_the_budget(monkeypatch):
    # Without the scratch memory of TopK, the estimate is too low.
    monkeypatch.setattr("onnx_preflight.memory.ort.runs.scratch_of", lambda *_: None)
    estimate = pf.plan(parse(TOP), dims={"N": 2_000_000})
    budget = estimate.ort_peak_bytes
    measured = pf.plan(parse(TOP), dims={"N": 2_000_000}, budget=budget, measure=True)
    assert measured.measured_bytes > budget and measured.within_budget is False
    fitted = pf.plan(parse(TOP), fit="N", budget=budget, measure=True)
    assert fitted.measured_bytes <= budget and fitted.fit["N"] < 2_000_000


def test_hints_can_be_pasted(tmp_path, capsys):
    model = parse(
        'g (float["a b"] x) => (int64[1,?] y) { s = ReduceSum<keepdims=0>(x) n = Cast<to=7>(s) y = Range(n, n, n) }'
    )
    model.graph[-1].outputs[0].name = "it's"
    pf.save(model, path := tmp_path / "m.onnx")
    with pytest.raises(pf.InputError) as refusal:
        pf.plan(path)
    args = shlex.split(str(refusal.value).partition("add ")[2].partition(" with")[0])
    args = ["plan", str(path), "--budget", "1GiB", *args]
    assert main(args) == 1
    printed = capsys.readouterr().out
    (hint,) = (line for line in printed.splitlines() if "--dim" in line)
    assert "Range" in printed and main([*args, *shlex.split(hint)]) == 0


def test_a_mask_that_grows_with_the_cache_passes_its_limit_on():
    model = parse(f"""g (float[P] past, float[S] mask) => (y, w) {CONSTANTS} {{
        s = Size(mask)  zero = Sub(s, s)  r = Range(zero, s, one)
        w = Gather(table, r)  y = Gather(past, r) }}""")
    result = pf.plan(model, dims=["S=..1000"], fit="P", budget="1GiB")
    assert result.sizes == {"P": 16, "S": 16}


def test_a_measurement_that_fails_does_not_read_as_a_pass(tmp_path, capsys):
    pf.save(parse("g (bfloat16[4,4] x) => (y) { y = MatMul(x, x) }"), path := tmp_path / "m.onnx")
    assert main(["plan", str(path), "--budget", "1GiB", "--measure"]) == 3
    assert "no run confirms it" in capsys.readouterr().out
