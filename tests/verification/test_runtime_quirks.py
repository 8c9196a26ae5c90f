"""What the runtime or the machine does of its own accord is no difference, and hides none."""

import errno
import json
import pickle
import sys
import threading
import time

import numpy as np
import psutil
import pytest

import onnx_preflight as pf
from onnx_preflight.verification import verify
from support import ROOT, needs_new_runtime, parse

GRAPHS = ROOT / "tests" / "graphs" / "exact"
needs_glibc = pytest.mark.skipif(sys.platform != "linux", reason="only glibc fills new memory")


def test_true_fp16_is_published_simplified(tmp_path):
    report = pf.rewrite(GRAPHS / "fp16_layernorm_shape.onnxtxt", tmp_path / "out.onnx")
    assert report.verification.verdict == "identical" and report.nodes_after < report.nodes_before
    assert 0 <= report.verification.fp16_error < 0.5


def test_the_error_of_fp16_as_it_is_run_is_reported():
    text = "g (float16[N] x) => (float[N] y) { m = Mul(x, x) %s y = Neg(r) }"
    a = parse(text % "i = Identity(m) j = Identity(i) r = Cast<to=1>(j)")
    report = verify(a, parse(text % "r = Cast<to=1>(m)"), exact=True)
    assert report.verdict == "identical" and report.fp16_error > 0


def test_a_dropped_rounding_that_the_runtime_would_skip_anyway_is_caught():
    text = "g (float16[N] x) => (float[N] y) { %s y = Neg(r) }"
    rounds = parse(text % "m = Mul(x, x) r = Cast<to=1>(m)")
    wide = parse(text % "f = Cast<to=1>(x) r = Mul(f, f)")
    assert verify(rounds, wide, exact=True).verdict == "different"
    assert verify(wide, rounds, exact=True).verdict == "different"


def test_weights_that_are_only_stored_as_fp16_run_as_they_are():
    model = parse("""g (float[N] x) => (float[N] y) <float16 w = {11878}>
    { k = Cast<to=1>(w) y = Mul(x, k) }""")
    assert verify(model, model).fp16_error is None


@pytest.mark.parametrize("output", ["float", "float16"])
def test_a_stale_type_is_repaired_and_verified(output):
    text = "g (float[N] x, int64[N] m) => (%s[N] y) <%s[N] f> { f = Cast<to=1>(m) y = Mul(x, f) }"
    stale, repaired = parse(text % (output, "float16")), text % ("float", "float")
    report = verify(stale, parse(repaired))
    assert report.verdict == "identical" and "stored shapes and types" in report.notes[0]
    assert verify(stale, parse(repaired.replace("Mul", "Add"))).verdict == "different"


@needs_glibc
@needs_new_runtime("has no window cache")
def test_a_window_cache_with_unused_rows_passes_against_itself():
    path = GRAPHS / "gqa_window_cache_static.onnxtxt"
    assert verify(path, path).verdict == "identical"


@needs_glibc
def test_unwritten_rows_are_left_out_and_the_others_compared():
    text = "g (float[2,N] a, float[2,M] b) => (float[4,?] y) { %s }"
    a = parse(text % "y = Concat<axis=0>(a, b)")
    inputs = {"a": np.arange(10, dtype="f").reshape(2, 5), "b": np.zeros((2, 0), "f")}
    report = verify(a, parse(text % "y = Concat<axis=0>(a, a)"), inputs=inputs, exact=True)
    assert report.verdict == "identical" and "output y unwritten" in report.notes[0]
    wrong = parse(text % "n = Neg(a) y = Concat<axis=0>(n, a)")
    assert verify(a, wrong, inputs=inputs).verdict == "different"
    assert verify(wrong, a, inputs=inputs).verdict == "different"


def test_a_disk_that_fills_up_is_never_a_pass(monkeypatch):
    text = "g (float[N] x) => (float[?] y) <int64[1] s = {0}, int64[1] e = {%s}> { %s }"
    a, b = (parse(text % (end, "y = Slice(x, s, e)")) for end in ("MAX", 100))
    dump = pickle.dump

    def dump_until_full(content, file, **options):
        if str(file.name).endswith(".results") and len(pickle.dumps(content)) > 600:
            raise OSError(errno.ENOSPC, "No space left on device")
        dump(content, file, **options)

    monkeypatch.setattr(pickle, "dump", dump_until_full)
    report = verify(a, b)
    assert report.verdict == "unverified" and "TMPDIR" in report.reason


def test_a_worker_that_is_held_up_past_the_time_limit_makes_no_difference():
    model = parse("g (float[N] x) => (float[N] y) { y = Neg(x) }")

    def hold_up():
        while not (workers := psutil.Process().children()):
            time.sleep(0.01)
        workers[0].suspend()
        time.sleep(3)
        workers[0].resume()

    thread = threading.Thread(target=hold_up)
    thread.start()
    report = verify(model, model, time_limit=2)
    thread.join()
    assert report.verdict == "identical"


def test_a_range_that_only_b_stores_narrows_nothing():
    text = "g (float[N] x) => (float[?] y) <int64[1] s = {0}, int64[1] e = {%s}> { %s }"
    a, b = (parse(text % (end, "y = Slice(x, s, e)")) for end in ("MAX", 9))
    ranges = {"version": 1, "dims": {"N": {"low": 1, "high": 9}}}
    b.metadata_props["onnx_preflight.dims"] = json.dumps(ranges)
    report = verify(a, b)
    assert report.verdict == "different" and "stored range of N" in report.notes[0]
