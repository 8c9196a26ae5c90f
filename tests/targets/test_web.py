"""The targets `web` and `webgpu`, in the real onnxruntime-web."""

import os
import re
import subprocess
import sys
import time

import numpy as np
import onnx_ir as ir
import psutil
import pytest

import onnx_preflight as pf
from onnx_preflight.targets import TARGETS
from onnx_preflight.targets.drivers.onnxruntime_web import NATIVE_BUILD, Runner
from onnx_preflight.targets.hosts import CHROMIUM
from onnx_preflight.targets.webgpu import NATIVE_HAZARDS
from support import command, make_feed, parse, run
from web_fallbacks import cpu_nodes, webgpu_runner

MATRIX = "g (float[A,B] x) => (float[?,?] y)"
IMAGE = "g (float[1,1,H,W] x) => (float[1,1,?,?] y)"
CHOSEN = "g (float[A,B] x) => (float[?,?] y) <float limit = {99}> { c = Greater(x, limit)  n = NonZero(c)  i = Transpose(n)"
CONV = "g (float[1,1,N] x) => (float[1,1,?] y) <float[1,1,3] w = {1,2,3}>"
VOLUME = "g (float[1,1,2,2,2] x) => (float[1,1,1,1,1] y)"
PARTS = ", ".join(f"o{index}" for index in range(8))
TWO_SUMS = "n = Neg(x)  a1 = {0}(x{1})  s = Add(x, x)  w = Concat<axis=1>(n, s)  a2 = {0}(w{1})  y = Add(a1, a2)"
FILTERS = ", ".join(str(index % 7 - 3) for index in range(48))


def sliced(*operands):
    names = [f"p{index}" for index in range(len(operands))]
    stored = [f"int64[{text.count(',') + 1}] {name} = {{{text}}}" for name, text in zip(names, operands)]  # fmt: skip
    return f"{MATRIX} <{', '.join(stored)}> {{ y = Slice(x, {', '.join(names)}) }}"


# For each hazard, graphs that have it, and the shape of their input.
BROKEN = [
    ("port-type", "g (float[A,B] x) => (seq(float[?,?]) y) { y = SplitToSequence(x) }", [2, 3]),
    ("reversal", sliced("-1", "MIN", "1", "-1").replace("A,B", "A,4"), [2, 4]),
    ("reversal", sliced("3", "1", "1", "-1"), [2, 7]),
    ("reversal", sliced("1, -2", "MAX, MIN", "0, 1", "1, -2"), [3, 7]),
    ("slice-axes", sliced("1, 0", "3, 2", "1, 0"), [4, 5]),
    ("no-axes", sliced("2", "MAX"), [5, 4]),
    ("reshaped-target", "g (float[6] x) => (float[2,3] y) <int64[1,2] i = {1,2}, int64[1] a = {2}> { f = Gather(x, i)  p = Cast<to=7>(f)  t = Reshape(p, a)  y = Reshape(x, t) }", [6]),
    ("crossed-slice", sliced("4", "2", "1"), [2, 7]),
    ("slice-attributes", f'<ir_version: 4, opset_import: ["": 9]> {MATRIX} {{ y = Slice<starts=[1], ends=[MAX], axes=[1]>(x) }}', [2, 5]),
    ("conv-defaults", f"{CONV} {{ y = Conv<strides=[2]>(x, w) }}", [1, 1, 9]),
    ("conv-defaults", f'{CONV} {{ y = Conv<strides=[2], dilations=[1], auto_pad="SAME_UPPER">(x, w) }}', [1, 1, 8]),
    ("ceil-mode", f"{IMAGE} {{ y = MaxPool<kernel_shape=[2,2], strides=[2,2], ceil_mode=1>(x) }}", [1, 1, 3, 5]),
    ("pool-dilations", f"{IMAGE} {{ y = MaxPool<kernel_shape=[2,2], dilations=[2,2]>(x) }}", [1, 1, 5, 5]),
    ("no-indices", f"{CHOSEN}  u = GatherND(x, i)  y = ScatterND(x, i, u) }}", [2, 3]),
    ("shared-shader", f"{MATRIX} <int64[1,2] i = {{0,1}}, int64[2,1] j = {{1,0}}> {{ a = GatherND(x, i)  b = GatherND(x, j)  y = Add(a, b) }}", [2, 3]),
    ("permuted-axes", "g (float[1,4,N] x) => (float[1,3,?] y) <int64[2] s = {0,1}, int64[2] e = {3,MAX}, int64[2] a = {1,2}> { t = Transpose<perm=[0,2,1]>(x)  u = Slice(t, s, e, a)  y = Transpose<perm=[0,2,1]>(u) }", [1, 4, 9]),
    ("wide-split", f"g (float[8,B] x) => (float[1,B] y) {{ {PARTS} = Split<num_outputs=8>(x)  y = Sum({PARTS}) }}", [8, 2]),
    ("split-by-count", f"{MATRIX} {{ a, b = Split<axis=1, num_outputs=2>(x)  y = Concat<axis=1>(b, a) }}", [2, 5]),
    ("split-by-count", "g (float[A,4] x) => (float[A,2] y) { a, b = Split<axis=-1, num_outputs=2>(x)  y = Mul(a, b) }", [2, 4]),
    ("reduction-flag", f"{MATRIX} <int64[1] a = {{1}}> {{ {TWO_SUMS.format('ReduceSum<noop_with_empty_axes=1>', ', a')} }}", [2, 3]),
    ("many-rows", f'<ir_version: 8, opset_import: ["": 13]> g (float[1025,2] x) => (float[?,?] y) {{ {TWO_SUMS.format("ReduceMean<axes=[1]>", "")} }}', [1025, 2]),
    ("arg-length", f"g (float[A,B] x) => (int64[?,?] y) {{ {TWO_SUMS.format('ArgMax<axis=1>', '')} }}", [2, 3]),
    ("pad-axes", f'{MATRIX} <int64[2] p = {{2,1}}, int64[1] a = {{-1}}> {{ y = Pad(x, p, "", a) }}', [2, 3]),
    ("reversed-sum", f"{MATRIX} <int64 a = {{1}}> {{ y = CumSum<reverse=1>(x, a) }}", [2, 3]),
    ("vector-product", "g (float[A,2] x) => (float[A] y) <float[2] w = {1,2}> { y = MatMul(x, w) }", [3, 2]),
    ("volume", f"{VOLUME} {{ y = GlobalAveragePool(x) }}", [1, 1, 2, 2, 2]),
    ("old-softmax", '<ir_version: 6, opset_import: ["": 11]> g (float[B,4,3] x) => (float[B,4,3] y) { y = Softmax(x) }', [2, 4, 3]),
    ("pool-indices", f"{IMAGE} {{ p, i = MaxPool<kernel_shape=[2,2]>(x)  y = Cast<to=1>(i) }}", [1, 1, 3, 3]),
    ("antialias", f'{IMAGE} <float[4] s = {{1,1,0.5,0.5}}> {{ y = Resize<mode="linear", antialias=1>(x, "", s) }}', [1, 1, 4, 4]),
    ("channels-in-threes", f"g (float[1,6,N] x) => (float[1,4,?] y) <float[4,6,2] w = {{{FILTERS}}}> {{ y = Conv<kernel_shape=[2]>(x, w) }}", [1, 6, 5]),
    ("missing-type", f"{MATRIX} {{ d = Cast<to=11>(x)  s = Sqrt(d)  y = Cast<to=1>(s) }}", [2, 3]),
    ("classical-op", f'<ir_version: 8, opset_import: ["": 13, "ai.onnx.ml": 1]> {MATRIX} {{ y = ai.onnx.ml.Binarizer(x) }}', [2, 3]),
    ("float16", f"{MATRIX} {{ h = Cast<to=10>(x)  n = Neg(h)  y = Cast<to=1>(n) }}", [2, 3]),
]  # fmt: skip
# Their neighbours, which have no hazard.
SOUND = [
    (sliced("-1", "1", "1", "-1").replace("A,B", "A,7"), [2, 7]),
    (sliced("1, 0", "3, MAX", "0, -1", "1, 2"), [4, 5]),
    (f"{CONV} {{ y = Conv<kernel_shape=[3]>(x, w) }}", [1, 1, 9]),
    (f"{MATRIX} <float16[2] w = {{15360, 16384}}> {{ f = Cast<to=1>(w)  y = Mul(x, f) }}", [3, 2]),
]
POSITIONS = """g (float[N] x) => (float[N] y) <int64 zero = {0}, int64 one = {1}, int64 k = {-7}>
    { s = Shape(x)  n = Squeeze(s)  r = Range(zero, n, one)  m = Mul(r, k)  c = Cast<to=1>(m)  y = Add(x, c) }"""


def hazards_in(model):
    facts = pf.analyze(model)
    return {h.name for node in model.graph for h in TARGETS["webgpu"].hazards_at(node, facts)}


def feeds(model, shape):
    return [make_feed(model, {"x": shape})]


def test_each_hazard_is_tried():
    tried = {name for name, *_ in BROKEN} | {"int64", "no-kernel", "default-input"}
    tried.add("wide-concat")  # it needs an onnxruntime-web before 1.31
    assert tried == {hazard.name for hazard in TARGETS["webgpu"].hazards}


@pytest.mark.parametrize(("name", "text", "shape"), BROKEN, ids=[name for name, *_ in BROKEN])
def test_a_hazard_is_real_and_its_rewrite_mends_it(fault_in, name, text, shape):
    model = parse(text)
    assert name in hazards_in(model)
    backend = "webgpu-native" if name in {h.name for h in NATIVE_HAZARDS} else "webgpu-jsep"
    assert fault_in(backend, model, feeds(model, shape)), "onnxruntime-web has mended this"
    if next(hazard for hazard in TARGETS["webgpu"].hazards if hazard.name == name).rewrite:
        pf.pipeline(target="webgpu")(model)
        assert name not in hazards_in(model)
        assert fault_in("webgpu", model, feeds(model, shape), likely_right=True) is None


@pytest.mark.parametrize(("text", "shape"), SOUND)
def test_what_has_no_hazard_is_right(fault_in, text, shape):
    model = parse(text)
    assert hazards_in(model) == set()
    assert fault_in("webgpu", model, feeds(model, shape), likely_right=True) is None


def test_fallbacks_are_foretold_and_narrowing_ends_them(fault_in, tmp_path):
    model = parse(POSITIONS.replace("y = Add(x, c)", "a = Add(x, c)  y = Round(a)"))
    assert hazards_in(model) == {"int64", "no-kernel"}
    with webgpu_runner() as runner:
        before = cpu_nodes(runner, pf.save(model, tmp_path / "a.onnx")[0])
        pf.pipeline(target="webgpu", dims=["N=1..512"])(model)
        after = cpu_nodes(runner, pf.save(model, tmp_path / "b.onnx")[0])
    assert {"Range", "Mul", "Round"} <= set(before)
    assert set(after) & {"Range", "Mul", "Round"} == {"Round"}
    assert fault_in("webgpu", model, feeds(model, [5])) is None


@pytest.fixture(scope="module")
def native():
    """The build that Transformers.js imports."""
    runner = Runner(CHROMIUM, provider="webgpu", build=NATIVE_BUILD)
    yield runner
    runner.stop()


def loaded_in(runner, model, folder):
    outputs = [value.name for value in model.graph.outputs]
    return runner.load(pf.save(model, folder / "m.onnx")[0], ["x"], outputs)


def test_a_narrowed_model_fails_beyond_its_range_in_both_backends(native, tmp_path):
    model = pf.pipeline(target="webgpu", dims=["N=1..512"])(parse(POSITIONS)).model
    (inside,), (outside,) = feeds(model, [512]), feeds(model, [513])
    with webgpu_runner() as jsep:
        for runner in (jsep, native):
            run_there = loaded_in(runner, model, tmp_path)
            np.testing.assert_array_equal(run_there(inside), run(parse(POSITIONS), inside))
            with pytest.raises(RuntimeError, match=r"(?i)reshape"):
                run_there(outside)


def test_node_cannot_give_a_sequence_either(fault_in):
    model = parse(BROKEN[0][1])
    assert fault_in("web", model, feeds(model, [2, 3])).startswith("fails")


@pytest.mark.parametrize("target", ["web", "webgpu"])
def test_a_default_cannot_be_overridden(fault_in, target):
    model = parse(
        "g (float[2] x, float[2] w) => (float[2] y) <float[2] w = {5, 7}> { y = Mul(x, w) }"
    )
    assert hazards_in(model) == {"default-input"}
    assert fault_in(target, model, [make_feed(model, {"x": [2]})]) is None
    assert fault_in(target, model, [make_feed(model, {"x": [2], "w": [2]})])


def with_data_file(folder):
    model = parse("g (float[N,64] x, float[64,64] w) => (float[N,64] y) { y = MatMul(x, w) }")
    weights = model.graph.inputs.pop()
    weights.const_value = ir.tensor(np.arange(4096, dtype="f").reshape(64, 64), name="w")
    model.graph.register_initializer(weights)
    (folder / "sub folder").mkdir()
    ir.save(model, folder / "model.onnx", external_data="sub folder/w#1.data")
    return folder / "model.onnx"


def programs_using(folder):
    found = psutil.process_iter(["environ", "cmdline"])
    return [p for p in found if str(folder) in f"{p.info['cmdline']}{(p.info['environ'] or {}).get('TMPDIR')}"]  # fmt: skip


def soon(condition):
    deadline = time.monotonic() + 120
    while not condition() and time.monotonic() < deadline:
        time.sleep(0.2)
    return condition()


@pytest.mark.parametrize("target", ["web", "webgpu"])
def test_a_data_file_is_read_and_nothing_is_left_behind(tmp_path, tmp_path_factory, target):
    path, scratch = with_data_file(tmp_path), tmp_path_factory.mktemp("long" * 30)
    places = {"TMPDIR": str(scratch), "HOME": str(scratch)}
    done = command("verify", path, path, "--target", target, env=os.environ | places)
    assert done.returncode == 0 and f"{target}: close" in done.stdout, done.stdout + done.stderr
    assert soon(lambda: not programs_using(scratch))
    assert list(scratch.iterdir()) == []


def test_the_browser_ends_when_the_command_is_killed(tmp_path, tmp_path_factory):
    path, scratch = with_data_file(tmp_path), tmp_path_factory.mktemp("t")
    argv = [sys.executable, "-m", "onnx_preflight", "verify", path, path, "--target", "webgpu"]
    with subprocess.Popen(argv, env=os.environ | {"TMPDIR": str(scratch)}) as process:
        assert soon(lambda: any(scratch.glob("*/*/profile")))
        process.kill()
    assert soon(lambda: not programs_using(scratch))


def test_a_difference_names_its_node():
    text = sliced("3", "1", "1", "-1").replace("y = Slice", "[flip] t = Slice").removesuffix("}")
    model = parse(text.replace("A,B", "2,7") + " y = Neg(t) }")
    report = pf.verify(model, model, target="webgpu")
    assert (report.target.verdict, report.first_difference.node) == ("different", "flip")


def test_the_native_backend_counts_too(tmp_path):
    path = pf.save(parse(next(text for name, text, _ in BROKEN if name == "channels-in-threes")), tmp_path / "a.onnx")[0]  # fmt: skip
    assert "(native backend)" in pf.verify(path, path, target="webgpu").first_difference.message
    mended = pf.rewrite(path, tmp_path / "b.onnx", target="webgpu").verification
    assert mended.proven and mended.target.verdict == "close"


def test_one_line_says_what_to_install(tmp_path):
    path = with_data_file(tmp_path)
    done = command("verify", path, path, "--target", "webgpu", cwd=tmp_path.anchor, env=os.environ | {"PATH": ""})  # fmt: skip
    assert done.returncode == 3
    assert re.search(r"npm install onnxruntime-web.*install Chromium", " ".join((done.stdout + done.stderr).split()))  # fmt: skip
