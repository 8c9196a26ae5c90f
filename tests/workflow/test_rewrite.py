"""`rewrite`, as a function and as a command."""

import json
import os
import pickle
import subprocess
import sys

import numpy as np
import onnx_ir as ir
import pytest

from onnx_preflight import workflow
from onnx_preflight.cli import main
from onnx_preflight.dims import stored_dims
from onnx_preflight.errors import InputError
from onnx_preflight.presets import pipeline
from onnx_preflight.rewrites import RewritePass
from onnx_preflight.storage import load, save
from onnx_preflight.verification import VerificationError
from support import run
from weight_support import external, files, linear, proto, result, write

WIDTH = 600


@pytest.fixture
def source(tmp_path):
    return write(linear(WIDTH), tmp_path / "in" / "m.onnx")


@pytest.fixture
def cli(capsys, monkeypatch):
    monkeypatch.setenv("COLUMNS", "80")

    def call(*args):
        status = main(["rewrite", *map(str, args)])
        return status, *capsys.readouterr()

    return call


class Negate(RewritePass):
    name = "negate"

    def rewrite(self, context):
        model = context.model
        node = model.graph[-1]
        negated = ir.node("Neg", [node.inputs[0]])
        node.prepend(negated)
        node.replace_input_with(0, negated.outputs[0])
        context.applied(node, "negated", new_work=False)  # a second round would undo it


@pytest.fixture
def wrong_pass(monkeypatch):
    def with_negate(**options):
        return ir.passes.PassManager([*pipeline(**options).passes, Negate()])

    monkeypatch.setattr(workflow.rewriting, "pipeline", with_negate)


@pytest.mark.parametrize(
    ("weights", "name", "advice"),
    [
        ("precast", "out.onnx", "disable_prepacking"),
        ("prepacked", "out.onnx", "Tied to ONNX Runtime"),
        ("lazy", "out.onnx", "no option is needed"),
        ("keep", "out.onnx", "identical"),
        ("precast", "out.ort", "use_memory_mapped_ort_model"),
    ],
)
def test_strategies(cli, source, tmp_path, weights, name, advice):
    status, out, err = cli(source, "-o", tmp_path / "new" / name, "--weights", weights)
    assert (status, err) == (0, "") and "identical" in out and advice in " ".join(out.split())
    assert all(len(line) <= 80 for line in out.splitlines() if str(tmp_path) not in line)
    assert result(tmp_path / "new" / name, WIDTH) == result(source, WIDTH)
    assert len(files(tmp_path / "new")) == 1 + (weights != "keep" and name == "out.onnx")


def test_the_library_writes_what_the_command_does(source, tmp_path):
    report = workflow.rewrite(source, tmp_path / "a" / "out.onnx", verify=False)
    save(pipeline()(load(source)).model, tmp_path / "b" / "out.onnx")
    assert files(tmp_path / "a") == files(tmp_path / "b")
    assert report.bytes_after == sum(map(len, files(tmp_path / "a").values()))


def test_output_over_input_with_external_data(cli, tmp_path):
    path = write(linear(WIDTH), tmp_path / "my models" / "模型.ONNX", "模型.ONNX.data")
    status, out, _ = cli(path, "-o", path, "--json")
    assert (status, json.loads(out)["verification"]["verdict"]) == (0, "identical")
    assert set(files(path.parent)) == {path.name, external(path)["wf"]["location"]}
    assert result(path, WIDTH) == result(linear(WIDTH), WIDTH)


def test_ranges_are_stored_and_pins_change_the_graph(source, tmp_path):
    report = workflow.rewrite(source, tmp_path / "a.onnx", dims=["x:0=2..9"])
    assert all(2 <= sizes["N"] <= 9 for sizes in report.verification.sizes)
    assert stored_dims(load(tmp_path / "a.onnx"))["N"].high == 9
    assert workflow.rewrite(source, tmp_path / "b.onnx", dims={"N": 3}).verification.runs
    assert load(tmp_path / "b.onnx").graph.inputs[0].shape == [3, WIDTH]


@pytest.mark.usefixtures("wrong_pass")
def test_a_mismatch_names_the_pass_and_changes_nothing(cli, source, tmp_path):
    before = files(source.parent)
    status, out, err = cli(source, "-o", source, "--json", "--save-input", tmp_path / "bad.npz")
    record = json.loads(out)
    assert (status, record["verification"]["verdict"], record["files"]) == (1, "different", [])
    assert "--skip negate" in err and files(source.parent) == before
    assert run(source, dict(np.load(tmp_path / "bad.npz")))[0].any()
    with pytest.raises(VerificationError, match="negate"):
        workflow.rewrite(source, tmp_path / "new" / "out.onnx")
    assert not (tmp_path / "new").exists()


def test_custom_op_needs_no_verify(cli, tmp_path):
    path = write(proto("g (float[N] x) => (float[N] y) { y = lab.Op(x) }"), tmp_path / "m.onnx")
    status, _, err = cli(path, "-o", tmp_path / "out.onnx")
    assert status == 3 and "--no-verify" in err and list(files(tmp_path)) == ["m.onnx"]
    status, out, _ = cli(path, "-o", tmp_path / "out.onnx", "--no-verify")
    assert status == 0 and "not verified" in out
    assert load(tmp_path / "out.onnx").graph[0].domain == "lab"


@pytest.mark.parametrize(
    ("args", "cause"),
    [
        (["--passes", "nonsense"], "nonsense"),
        (["--dim", "M=3"], "no dim M"),
        (["--weights", "prepacked", "--single-file"], "data file"),
        (["--inputs", "missing.npz"], "missing.npz"),
    ],
)
def test_bad_usage_is_one_line(cli, source, tmp_path, args, cause):
    status, out, err = cli(source, "-o", tmp_path / "new" / "out.onnx", *args)
    assert (status, out, err.count("\n")) == (2, "", 1) and cause in err
    assert not (tmp_path / "new").exists()


def test_unknown_strategy(source, tmp_path):
    with pytest.raises(InputError, match="lazy"):
        workflow.rewrite(source, tmp_path / "out.onnx", weights="fast")


def test_a_misspelt_keyword_is_an_error(source, tmp_path):
    with pytest.raises(TypeError, match="wieghts"):
        workflow.rewrite(source, tmp_path / "out.onnx", verify=False, wieghts="lazy")


@pytest.mark.parametrize(
    ("option", "cause"),
    [
        ({"rtol": -1.0}, "rtol"),
        ({"atol": -1.0}, "atol"),
        ({"seed": -1}, "--seed"),
        ({"provider": "Abacus"}, "Abacus"),
        ({"custom_ops": "nowhere.so"}, "nowhere.so"),
        ({"time_limit": 0}, "--time-limit"),
        ({"memory_limit": "plenty"}, "--memory-limit"),
    ],
)
def test_keywords_reach_verification(source, tmp_path, option, cause):
    with pytest.raises(InputError, match=cause):
        workflow.rewrite(source, tmp_path / "out.onnx", **option)


@pytest.mark.usefixtures("wrong_pass")
def test_a_tolerance_counts_only_without_exact(source, tmp_path):
    with pytest.raises(VerificationError) as raised:
        workflow.rewrite(source, tmp_path / "out.onnx", rtol=2.5)
    assert raised.value.rewrite_report.files == []
    assert pickle.loads(pickle.dumps(raised.value)).rewrite_report.files == []
    report = workflow.rewrite(source, tmp_path / "out.onnx", rtol=2.5, exact=False)
    assert report.verification.verdict == "close"
    assert report.files[0] == tmp_path / "out.onnx"


def test_the_summary_is_short_unless_verbose(cli, tmp_path):
    nodes = " ".join(f"v{i + 1} = Slice(v{i}, back, end, zero, back)" for i in range(200))
    ints = {"back": np.int64([-1]), "end": np.int64([2**63 - 1]), "zero": np.int64([0])}
    model = proto(f"g (float[N] v0) => (float[?] v200) {{ {nodes} }}", **ints)
    args = [write(model, tmp_path / "m.onnx"), "-o", tmp_path / "out.onnx", "--no-verify"]
    short, long = cli(*args)[1], cli(*args, "--verbose")[1]
    assert len(short.splitlines()) < 40 and "195 more warnings" in short
    assert long.count("warning:") == 200


@pytest.mark.skipif(os.name != "posix", reason="needs a pseudo-terminal")
def test_progress_bar_on_a_terminal(source, tmp_path):
    screen, terminal = os.openpty()
    argv = [sys.executable, "-m", "onnx_preflight", "rewrite", source, "-o", tmp_path / "out.onnx"]
    options = {"stdout": subprocess.PIPE, "stderr": terminal, "env": os.environ | {"TERM": "xterm"}}
    done = subprocess.run([*argv, "--no-verify", "--json"], check=True, timeout=60, **options)
    assert json.loads(done.stdout)["verification"] is None
    assert b"writing" in os.read(screen, 1 << 16)
    os.close(screen)
    os.close(terminal)
