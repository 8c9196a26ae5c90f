"""Tiny files that ask for huge work, and graphs deeper than Python's stack."""

import cProfile
import pstats
import subprocess
import sys

import onnx_ir as ir
import pytest

import growth
import onnx_preflight as pf
from support import ROOT, parse

HEADER = '<ir_version: 10, opset_import: ["": 18, "lab": 1]>'
FUNCTION = '<domain: "lab", opset_import: ["": 18, "lab": 1]>'
# Each command in one process that cannot take more than 2 GiB of data, where that can be set.
SCRIPT = """import sys
if sys.platform == "linux":
    import resource
    resource.setrlimit(resource.RLIMIT_DATA, (2**31, 2**31))
from onnx_preflight.cli import main
path = sys.argv[1]
print(*(main([*args, path]) for args in (
    ["rewrite", "--no-verify", "-o", path + ".out"], ["check"], ["plan", "--dim", "N=1..9"])))"""


def repeated(count, line):
    return " ".join(line.format(i=i, j=i + 1) for i in range(count))


def sizes(count, line):
    """A model whose shape arithmetic repeats `line`, from s0 on."""
    return f"""g (float[N] x) => (float[?] y) <int64[1] k = {{3}}>
        {{ s0 = Shape(x) {repeated(count, line)} y = Expand(x, s{count}) }}"""


def calls(depth, body):
    functions = " ".join(
        f"{FUNCTION} F{i} (a) => (b) {{ {body.format(next=f'lab.F{i + 1}')} }}"
        for i in range(depth)
    )
    return f"""{HEADER} g (float[N] x) => (float[N] y) {{ y = lab.F0(x) }}
        {functions} {FUNCTION} F{depth} (a) => (b) {{ b = Neg(a) }}"""


def loops(depth):
    body = f"r{depth} = Concat<axis=0>(v{depth}, v{depth})"
    for i in reversed(range(depth)):
        body = f"""r{i} = Loop(n, , v{i}) <body = b{i} (int64 i{i}, bool c{i}, float[?] v{i + 1})
            => (bool d{i}, float[?] r{i + 1}) {{ d{i} = Identity(c{i}) {body} }}>"""
    return f"g (float[N] v0, int64 n) => (float[?] r0) {{ {body} }}"


def constant(shape, body):
    return f"""g (float[N] x) => (float[N] y, int64 z) <int64[{len(shape)}] s = {{{str(shape)[1:-1]}}},
        int64 zero = {{0}}, int64 one = {{1}}, int64 far = {{{10**15}}}, int64[1] k = {{7}}>
        {{ y = Neg(x) {body} z = ReduceSum<keepdims=0>(t) }}"""


HANDLED = {
    "huge fill": constant([10**6, 10**6], "t = ConstantOfShape<value = int64[1] {1}>(s)"),
    "huge expand": constant([10**6, 10**6], "t = Expand(k, s)"),
    "huge tile": constant([10**12], "t = Tile(k, s)"),
    "huge pad": constant([0, 10**12], "t = Pad(k, s)"),
    "huge range": constant([1], "t = Range(zero, far, one)"),
    "huge power": constant([2**62], "t = Pow(k, s)"),
    "huge empty": constant([0, 10**12], "t = ConstantOfShape<value = int64[1] {1}>(s)"),
    **{
        f"huge empty {op}": constant(
            [0, 4 * 10**8],
            f"""c = ConstantOfShape<value = int64[1] {{1}}>(s)
            r = Constant<value_ints=[7, 2]>() t = {node}""",
        )
        for op, node in {
            "tile": "Tile(c, r)",
            "concat": "Concat<axis=1>(c, c)",
            "gather": "Gather<axis=1>(c, r)",
            "product": "Mul(c, k)",
        }.items()
    },
    "doubling constant": constant(
        [1], f"c0 = Identity(k) {repeated(60, 'c{j} = Concat<axis=0>(c{i}, c{i})')} t = Neg(c60)"
    ),
    "long chain of large steps": constant(
        [4 * 10**6], f"c0 = Expand(k, s) {repeated(2000, 'c{j} = Add(c{i}, k)')} t = Neg(c2000)"
    ),
    "large steps that are all needed at once": constant(
        [10**7],
        f"""c0 = Expand(k, s) {repeated(40, "c{j} = Neg(c{i})")} d0 = Neg(c40)
        {repeated(40, "d{j} = Max(d{i}, c{i})")} t = Gather(d40, k)""",
    ),
    "many long regions": constant(
        [10**7],
        f"""d0 = Cast<to=7>(x) {repeated(500, "a{i} = Constant<value_ints=[{i}]>()")}
        {repeated(500, "b{i} = Tile(a{i}, s) c{i} = Gather(b{i}, k) d{j} = Add(d{i}, c{i})")}
        t = Neg(d500)""",
    ),
    "squaring": sizes(200, "p{i} = Add(s{i}, k) s{j} = Mul(p{i}, s{i})"),
    "branching": sizes(
        100, "p{i} = Div(s{i}, k) q{i} = Mod(s{i}, k) r{i} = Max(p{i}, q{i}) s{j} = Sub(s{i}, r{i})"
    ),
    "doubling rank": f"""g (int64[N,1] v0) => (int64 y)
        {{ {repeated(60, "v{j} = Gather(v{i}, v{i})")} y = Size(v60) }}""",
    "deep calls": calls(98, "b = {next}(a)"),
    "doubling calls": calls(60, "t = {next}(a) b = {next}(t)"),
    "deep loops": loops(29),
}
HANDLED |= {p.stem: p.read_text() for p in sorted((ROOT / "tests/graphs/limits").glob("*.onnxtxt"))}


def statuses(text, tmp_path):
    path = tmp_path / "model.onnxtxt"
    path.write_text(text if "ir_version" in text else f"{HEADER} {text}")
    argv = [sys.executable, "-c", SCRIPT, path]
    done = subprocess.run(argv, capture_output=True, text=True, check=False, timeout=120)
    assert "Traceback" not in done.stderr
    return [int(status) for status in done.stdout.splitlines()[-1].split()], done.stderr


@pytest.mark.parametrize("name", HANDLED)
def test_a_tiny_file_that_asks_for_much(name, tmp_path):
    (rewrite, check, plan), _ = statuses(HANDLED[name], tmp_path)
    assert rewrite == 0 and check in (0, 1) and plan in (0, 2)
    assert (tmp_path / "model.onnxtxt.out").stat().st_size < 200_000


def test_many_regions_that_each_save_memory_share_one_limit_on_disk(tmp_path):
    steps = " ".join(f"r{{i}}_{n + 1} = Add(r{{i}}_{n}, k)" for n in range(9))
    region = f"""a{{i}} = Constant<value_ints=[{{i}}]>() r{{i}}_0 = Expand(a{{i}}, s) {steps}
        d{{j}} = Add(d{{i}}, r{{i}}_9)"""
    text = constant([10**6], f"d0 = Cast<to=7>(x) {repeated(30, region)} t = Neg(d30)")
    (rewrite, _, _), _ = statuses(text, tmp_path)
    assert rewrite == 0
    assert 2**25 < sum(file.stat().st_size for file in tmp_path.iterdir()) < 2**26


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        (calls(300, "b = {next}(a)"), "100"),
        (calls(2, "b = lab.F0(a)"), "itself"),
        (loops(32), "30"),
    ],
    ids=["calls", "recursion", "subgraphs"],
)
def test_nesting_past_a_limit_is_refused(text, cause, tmp_path):
    found, errors = statuses(text, tmp_path)
    assert found == [2, 2, 2] and cause in errors


@pytest.mark.parametrize("family", growth.FAMILIES)
def test_a_graph_longer_than_the_stack(family):
    model = ir.from_proto(growth.FAMILIES[family](2 * sys.getrecursionlimit() + 500))
    assert pf.check(model).findings
    assert pf.plan(model, dims=dict.fromkeys(pf.analyze(model).input_dims, 9)).live_peak_bytes
    pf.pipeline()(model)
    assert not pf.check(model).findings


def test_a_model_in_memory_may_call_itself():
    model = parse(calls(2, "b = lab.F0(a)"))
    assert pf.analyze(model)["x"].dims and pf.pipeline()(model).model is model


def calls_made(work):
    """A measure of work that a busy machine does not change."""
    with cProfile.Profile() as profile:
        work()
    return pstats.Stats(profile).total_calls


def summed_inputs(count):
    inputs = ", ".join(f"float[?,4] x{i}" for i in range(count))
    body = repeated(count, "s{j} = Add(s{i}, x{i})")
    return parse(f"g ({inputs}, float[?,4] s0) => (float[?,4] s{count}) {{ {body} }}")


def column_reads(count):
    step = "i{i} = Constant<value_int={i}>() c{i} = Gather<axis=1>(x, i{i}) h{j} = Add(h{i}, c{i})"
    return parse(
        f"g (float[B,T] x, float[B] h0) => (float[B] h{count}) {{ {repeated(count, step)} }}"
    )


def test_check_does_quadratic_work_at_most_on_many_unrelated_dims():
    small, large = (calls_made(lambda n=n: pf.check(summed_inputs(n))) for n in (10, 40))
    assert large < 16 * small


def test_a_dim_that_each_step_narrows_costs_linear_work():
    small, large = (calls_made(lambda n=n: pf.analyze(column_reads(n))) for n in (100, 800))
    assert large < 10 * small
