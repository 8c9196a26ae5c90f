"""Old releases of ONNX Runtime, for real. `make old-runtimes` installs those that have a wheel."""

import json

import numpy as np
import pytest

import onnx_preflight as pf
from onnx_preflight.runtime import ReleaseRuntime, RunError, Settings
from onnx_preflight.targets import TARGETS, find_release
from release_support import LOWERED, case
from support import ROOT, command, parse, run, static_check

GELU = ROOT / "models" / "gelu_block.onnxtxt"


@pytest.fixture(scope="module", params=["1.16", "1.20"])
def release(request):
    if find_release(request.param) is None:
        pytest.skip(f"ONNX Runtime {request.param} is not installed; run `make old-runtimes`")
    return request.param


@pytest.fixture(scope="module")
def runtime(release):
    with ReleaseRuntime(Settings(), find_release(release)) as worker:
        yield worker


def loads(runtime, model):
    try:
        runtime.drive(pf.save(model, runtime.scratch / "model.onnx")[0], [], [])
    except RunError:
        return False
    return True


@pytest.mark.parametrize("name", LOWERED)
def test_it_loads_as_foretold_and_is_right_once_lowered(name, release, runtime):
    model, feed = case(name)
    expected, target = run(model, feed), f"ort-{release}"
    for ir_version in (10, 9):
        model.ir_version = ir_version
        report = static_check(model, target=target)
        assert loads(runtime, model) == report.ok == (report.oldest_runtime.release <= release)
    assert loads(runtime, pf.pipeline(target=target)(model).model)
    np.testing.assert_allclose(runtime.run(feed)["y"], expected[0], rtol=1e-4, atol=1e-5)


def test_rewrite_verifies_there(release, tmp_path):
    done = command(
        "rewrite", GELU, "-o", tmp_path / "b.onnx", "--target", f"ort-{release}", "--json"
    )
    verification = json.loads(done.stdout)["verification"]
    assert done.returncode == 0 and verification["proven"]
    assert verification["target"] == {"name": f"ort-{release}", "verdict": "close"}


def test_rewrite_says_why_a_node_is_in_the_way(release, tmp_path):
    model = parse("g (float[N] x) => (float[N] y) { y = Swish(x) }", opset=24)
    source = pf.save(model, tmp_path / "a.onnx")[0]
    with pytest.raises(pf.PreflightError, match=r"Swish\(y\): it needs opset 24.*gives the fix"):
        pf.rewrite(source, tmp_path / "b.onnx", target=f"ort-{release}")
    assert not (tmp_path / "b.onnx").exists()


def test_verify_fails_on_what_the_release_refuses(release):
    model = parse("g (float[N] x) => (float[N] y) { y = Relu(x) }", opset=22)
    report = pf.verify(model, model, target=f"ort-{release}")
    assert report.exit_status == 1 and f"B fails in ONNX Runtime {release}" in str(report)


def test_an_original_that_does_not_load_as_it_is_is_verified_there(release, tmp_path):
    source = ROOT / "tests" / "graphs" / "check" / "same_node_name.onnxtxt"
    report = pf.rewrite(source, tmp_path / "b.onnx", target=f"ort-{release}")
    assert report.verification.target.verdict == "close"


def test_a_release_that_is_not_installed_is_noted(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.delenv("ONNX_PREFLIGHT_ORT_PATH", raising=False)
    report = pf.rewrite(GELU, tmp_path / "b.onnx", target="ort-1.17").verification
    assert report.target.verdict == "unverified" and "'onnxruntime==1.17.*'" in report.notes[-1]


@pytest.mark.parametrize(("opset", "ir_version"), [(13, 14), (27, 13), (26, 13)])
def test_the_web_refuses_what_its_release_does(opset, ir_version, fault_in):
    feeds = [{"x": np.ones(3, np.float32)}]
    model = parse("g (float[N] x) => (float[N] y) { y = Neg(x) }", opset, ir_version)
    is_refused = bool(fault_in("web", model, feeds))
    for target in ("web", "webgpu"):
        assert static_check(model, target=target).ok != is_refused
    assert fault_in("web", pf.pipeline(target="web")(model).model, feeds) is None


def test_webgpu_runs_its_own_ops():
    model = parse("""g (float[1,2,2560] x, float[2560] b, float[1280] c) => (float[1,2,1280] y)
        { h = com.microsoft.BiasSplitGelu(x, b)  y = com.microsoft.BiasAdd(h, c, h) }""")
    assert pf.check(model, target="webgpu").ok
    feed = {v.name: np.ones(v.shape.numpy(), np.float32) for v in model.graph.inputs}
    gelu_of_2 = 1.9545
    for _, backend in TARGETS["webgpu"].runtimes(Settings()):
        with backend:
            backend.drive(pf.save(model, backend.scratch / "m.onnx")[0], list(feed), ["y"])
            np.testing.assert_allclose(backend.run(feed)["y"], 4 * gelu_of_2 + 1, rtol=1e-3)
