"""Models large enough that spare workers load them while the main process is at work."""

import time

import numpy as np
import onnx
import onnx_ir as ir
import psutil
import pytest

from onnx_preflight import VerificationError, rewrite
from onnx_preflight.runtime.process import WorkerProcess
from onnx_preflight.verification import Verifier, VerifyOptions, verify
from support import parse

TABLE = """g (int64[N] i) => (float[N, 1024] y) <float[1] w = {0}> {
  rows = Gather(w, i)  same = Identity(rows)  y = %s }"""


ENDLESS = """Loop("", "", same) <body = b (int64 k, bool c, float[?,?] p) => (bool d, float[?,?] q) {
  d = Identity(c)  q = Sin(p) }>"""


def large(path, last="Neg(same)"):
    model = parse(TABLE % last)
    weight = model.graph.initializers["w"]
    weight.const_value = ir.tensor(np.arange(2**22 + 1024, dtype="f").reshape(-1, 1024), name="w")
    weight.shape = weight.const_value.shape
    ir.save(model, path)
    return path


@pytest.fixture
def loads(monkeypatch):
    """The worker and the mode of each load."""
    seen, send = [], WorkerProcess.send

    def recording(worker, method, arguments):
        if method == "load":
            seen.append((worker, arguments[1]))
        send(worker, method, arguments)

    monkeypatch.setattr(WorkerProcess, "send", recording)
    return seen


@pytest.fixture
def scratch(tmp_path, monkeypatch):
    (tmp_path / "tmp").mkdir()
    monkeypatch.setattr("tempfile.tempdir", str(tmp_path / "tmp"))
    return tmp_path / "tmp"


def workers():
    return [p for p in psutil.Process().children() if "worker.py" in " ".join(p.cmdline())]


@pytest.mark.parametrize("last", ["Neg(same)", "RandomNormalLike(same)"])
def test_a_rewrite_loads_three_sessions_and_the_first_before_the_passes(tmp_path, loads, last):
    loaded_before = {}
    report = rewrite(
        large(tmp_path / "a.onnx", last),
        tmp_path / "b.onnx",
        progress=lambda step, *_: loaded_before.setdefault(step, len(loads)),
    )
    assert report.verification.verdict == "identical" and report.verification.optimized_runs
    assert loaded_before["rewriting"] == 1
    assert [mode for _, mode in loads[:3]] == ["plain", "optimized", "plain"]
    assert len({worker for worker, _ in loads}) == 3
    assert len(loads) == 3 or "Random" in last  # its failing node has no name
    assert "seed" not in str(onnx.load(tmp_path / "b.onnx").graph.node)


def test_a_memory_limit_means_one_worker_and_the_same_report(tmp_path, loads):
    a, b = large(tmp_path / "a.onnx"), large(tmp_path / "b.onnx", "Abs(same)")
    alone = verify(a, b, memory_limit="4GiB")
    assert len({worker for worker, _ in loads}) == 1
    assert alone.verdict == "different" and verify(a, b).to_json() == alone.to_json()


def test_a_load_that_failed_ahead_is_reported(tmp_path):
    report = verify(large(tmp_path / "a.onnx"), large(tmp_path / "b.onnx", "NoSuchOp(same)"))
    assert report.verdict == "different" and "NoSuchOp" in report.first_difference.message


@pytest.mark.parametrize("step", ["rewriting", "verifying"])
def test_an_interrupt_leaves_no_worker_and_no_file(tmp_path, scratch, step):
    def interrupt(name, *_):
        if name == step:
            assert len(workers()) == 3
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        rewrite(large(tmp_path / "a.onnx"), tmp_path / "b.onnx", progress=interrupt)
    assert not workers() and not list(scratch.iterdir())
    assert {path.name for path in tmp_path.iterdir()} == {"a.onnx", "tmp"}


def test_a_crash_in_a_region_costs_only_a_session(tmp_path, monkeypatch):
    a, b = large(tmp_path / "a.onnx"), large(tmp_path / "b.onnx")
    expected = verify(a, b).to_json()
    asked, send = [], WorkerProcess.send

    def crashing(worker, method, arguments):
        if method == "run_region":
            asked.append(worker)
            if len(asked) == 1:
                worker._process.kill()
        send(worker, method, arguments)

    monkeypatch.setattr(WorkerProcess, "send", crashing)
    assert verify(a, b).to_json() == expected
    assert len(set(asked)) == 2 and not workers()


@pytest.mark.parametrize(
    "keywords", [{}, {"dims": "N=2..300"}, {"dims": "N=5"}, {"range": "i=3..9"}, {"seed": 4}]
)
def test_a_head_start_changes_no_report_and_repeats_no_run(tmp_path, monkeypatch, keywords):
    runs, send = [], WorkerProcess.send

    def recording(worker, method, arguments):
        if method == "run":
            runs.append(arguments[0]["i"].tolist())
        send(worker, method, arguments)

    def wait_for_a_run(step, *_):
        deadline = time.monotonic() + 60
        while step == "rewriting" and not runs:
            assert time.monotonic() < deadline
            time.sleep(0.01)

    monkeypatch.setattr(WorkerProcess, "send", recording)
    a, b = large(tmp_path / "a.onnx"), tmp_path / "b.onnx"
    ahead = rewrite(a, b, progress=wait_for_a_run, **keywords).verification
    runs_ahead = sorted(runs)
    runs.clear()
    alone = rewrite(a, b, memory_limit="4GiB", **keywords).verification
    assert ahead.to_json() == alone.to_json() and runs_ahead == sorted(runs)


@pytest.mark.parametrize(
    ("body", "resumes"),
    [
        ("[crop] c = Gather(x, two) r = RandomNormalLike(c) y = Add(c, r)", True),
        ("r = RandomNormalLike(x) [crop] y = Gather(r, two)", False),
        (
            """[crop] c = Neg(x) r = RandomNormalLike(c) yes = Cast<to=9>(two)
            y = If(yes) <then_branch = t () => (float[1] u) { [crop] u = Gather(r, two) },
                         else_branch = e () => (float[1] v) { v = Gather(r, two) }>""",
            False,
        ),
    ],
)
def test_a_rejected_input_costs_a_load_only_if_it_may_have_drawn(loads, body, resumes):
    model = parse(f"g (float[N] x) => (float[1] y) <int64[1] two = {{2}}> {{ {body} }}")
    report = verify(model, model, inputs=[np.ones(size, "f") for size in (3, 1, 4)])
    assert (report.verdict, report.runs, report.rejected) == ("identical", 2, 1)
    tracing = "If" in body  # to see which branches ran
    assert [mode for _, mode in loads].count("plain") == (2 if resumes else 4) + 2 * tracing


@pytest.mark.parametrize("last", ["Neg(same)", "RandomNormalLike(same)"])
def test_a_proven_pair_gets_the_report_of_one_worker(tmp_path, last):
    a, b = large(tmp_path / "a.onnx", last), large(tmp_path / "b.onnx", last)
    alone = verify(a, b, memory_limit="4GiB")
    assert alone.proven and alone.optimized_runs and verify(a, b).to_json() == alone.to_json()


def test_an_interrupt_ends_the_runs_of_spare_workers_too(tmp_path, scratch, monkeypatch):
    def interrupt(*_):
        raise KeyboardInterrupt

    monkeypatch.setattr("onnx_preflight.verification.observer.check_regions", interrupt)
    with pytest.raises(KeyboardInterrupt):
        verify(large(tmp_path / "a.onnx"), large(tmp_path / "b.onnx"))
    assert not workers() and not list(scratch.iterdir())


@pytest.mark.parametrize(
    ("port", "cause"), [("map(int64, float) m", "is a map"), ("complex64[2] m", "cannot load A")]
)
def test_an_input_that_cannot_be_fed_is_reported(tmp_path, port, cause):
    text = TABLE.replace("int64[N] i", f"int64[N] i, {port}") % "Neg(same)"
    proto = onnx.load(large(tmp_path / "a.onnx"))
    proto.graph.input.append(onnx.parser.parse_graph(text).input[1])
    onnx.save(proto, tmp_path / "a.onnx")
    with pytest.raises(VerificationError, match=cause):
        rewrite(tmp_path / "a.onnx", tmp_path / "b.onnx")


def test_a_verdict_that_needs_no_run_does_not_wait_for_one(tmp_path):
    started = time.monotonic()
    with Verifier(large(tmp_path / "a.onnx", ENDLESS), VerifyOptions(time_limit=60)) as verifier:
        verifier.run_a_ahead()
        report = verifier.verify(parse("g (int64[N] i) => (int64[N] z) { z = Neg(i) }"))
    assert report.verdict == "different" and time.monotonic() - started < 60 and not workers()


def test_a_run_that_passed_the_time_limit_ahead_is_not_made_again(tmp_path, monkeypatch):
    runs, send = [], WorkerProcess.send

    def recording(worker, method, arguments):
        if method == "run":
            runs.append(arguments[0]["i"].tobytes())
        send(worker, method, arguments)

    monkeypatch.setattr(WorkerProcess, "send", recording)
    with pytest.raises(VerificationError, match=r"did not run .* time limit"):
        rewrite(large(tmp_path / "a.onnx", ENDLESS), tmp_path / "b.onnx", time_limit=1)
    assert len(runs) == len(set(runs)) == 2
