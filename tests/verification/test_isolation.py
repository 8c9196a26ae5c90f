import os
import signal
import subprocess
import sys
import threading
import time

import onnx_ir as ir
import psutil
import pytest

from onnx_preflight.verification import verify
from support import parse

LOOP = """g (float[2] x) => (float[?] y) <int64 n = {%s}> {
  [spin] y = Loop(n, "", x) <body = b (int64 i, bool c, float[?] s) => (bool d, float[?] t)
    { d = Identity(c) t = %s }> }"""
SHORT, ENDLESS = LOOP % (2, "Neg(s)"), LOOP % ("MAX", "Neg(s)")


def wait_for(condition):
    deadline = time.monotonic() + 60
    while not (found := condition()):
        assert time.monotonic() < deadline
        time.sleep(0.02)
    return found


def busy_worker(parent):
    workers = [p for p in parent.children() if "worker.py" in " ".join(p.cmdline())]
    return next((p for p in workers if sum(p.cpu_times()[:2]) > 1), None)


def test_a_runaway_loop_is_a_verdict():
    report = verify(parse(SHORT), parse(ENDLESS), time_limit=0.5)
    assert report.verdict == "different" and "time limit" in report.first_difference.message
    assert report.first_difference.node == "spin"
    report = verify(parse(ENDLESS), parse(SHORT), time_limit=0.5)
    assert report.verdict == "unverified" and "--time-limit" in report.reason


def test_runaway_memory_is_a_verdict():
    growing = parse(LOOP % (29, "Concat<axis=0>(s, s)"))
    report = verify(parse(SHORT), growing, memory_limit=2**28)
    assert report.verdict == "different" and "memory limit" in report.first_difference.message
    assert "--memory-limit" in verify(growing, growing, memory_limit=2**28).reason


def test_a_crash_is_a_verdict():
    def end_the_worker():
        wait_for(lambda: busy_worker(psutil.Process())).kill()

    thread = threading.Thread(target=end_the_worker)
    thread.start()
    report = verify(parse(ENDLESS), parse(SHORT), inputs={"x": [1.0, 2.0]})
    thread.join()
    assert report.verdict == "unverified" and "crashed" in report.reason


def test_a_script_with_no_main_guard_beside_modules_of_our_names(tmp_path):
    ir.save(parse(SHORT), tmp_path / "a.onnx")
    (tmp_path / "worker.py").write_text("raise SystemExit('the wrong worker')")
    (tmp_path / "script.py").write_text(
        "import sys\nfrom onnx_preflight.verification import verify\n"
        "print(verify('a.onnx', 'a.onnx').verdict, 'onnxruntime' in sys.modules)"
    )
    done = subprocess.run([sys.executable, "script.py"], cwd=tmp_path, capture_output=True)
    assert (done.stdout.split(), done.stderr) == ([b"identical", b"False"], b"")


@pytest.mark.skipif(sys.platform == "win32", reason="POSIX signals")
@pytest.mark.parametrize("name", ["SIGINT", "SIGKILL"])
def test_an_interrupt_leaves_no_process_and_no_file(tmp_path, name):
    model, scratch = tmp_path / "a.onnx", tmp_path / "tmp"
    scratch.mkdir()
    ir.save(parse(ENDLESS), model)
    code = (
        "import signal, sys; signal.signal(signal.SIGINT, signal.default_int_handler); "
        "from onnx_preflight.verification import verify; verify(sys.argv[1], sys.argv[1])"
    )
    environment = {**os.environ, "TMPDIR": str(scratch)}
    with subprocess.Popen([sys.executable, "-c", code, model], env=environment) as parent:
        try:
            worker = wait_for(lambda: busy_worker(psutil.Process(parent.pid)))
            assert any(scratch.iterdir())
        finally:
            parent.send_signal(getattr(signal, name))

    def gone():
        try:
            return worker.status() == psutil.STATUS_ZOMBIE
        except psutil.NoSuchProcess:
            return True

    wait_for(gone)
    assert not list(scratch.iterdir())


def test_values_that_stall_the_model_are_tried_once():
    text = """g (float[N] x) => (float[?] y) <float power = {16}>
    { q = Neg(x)  m = ReduceMax<keepdims=0>(x)  p = Pow(m, power)  n = Cast<to=7>(p)  a = %s
      y = Loop(n, "", a) <body = b (int64 i, bool c, float[?] s) => (bool d, float[?] t)
          { d = Identity(c)  t = Sin(s) }> }"""
    report = verify(parse(text % "Sub(x, q)"), parse(text % "Add(x, x)"))
    assert report.verdict == "identical" and not report.proven and report.rejected == 1
    assert max(sizes["N"] for sizes in report.sizes) > 2000
