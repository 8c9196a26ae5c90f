"""What programs may rely on. Add to these lists; never take from them."""

import inspect
import json
import os
import re
import subprocess
import sys
from importlib import resources

import pytest

import onnx_preflight as pf
from onnx_preflight import onnxscript_hook
from onnx_preflight.checks.findings import KINDS
from onnx_preflight.cli import main
from support import ROOT, parse

MODELS = ROOT / "models"
RUN = "seed provider custom_ops time_limit memory_limit"
CLASSES = """Analysis BudgetError BudgetReport Call CheckReport CompareReport Fact Finding
    FolderReport InputError Plan PreflightError Remark RewriteReport Verification VerificationError"""
# Positional parameters in their order, then `*` and the keywords.
SIGNATURES = {
    "FreezeDefaultsPass": "",
    "GuardedFoldConstantsPass": "max_growth",
    "HideSizesPass": "* keep_static",
    "KeepOutputsPass": "outputs",
    "LazyWeightsPass": "",
    "LiftConstantsPass": "",
    "MergeWeightsPass": "",
    "RemoveUnusedPass": "",
    "SimplifyGraphPass": "",
    "SplitSequencesPass": "",
    "PinDimsPass": "dims",
    "PrecastWeightsPass": "",
    "RepairNodesPass": "",
    "RepairShapesPass": "",
    "ReplaceSliceSentinelsPass": "",
    "SetInputsPass": "values",
    "SimplifyShapesPass": "",
    "StripPass": "",
    "Verified": "",
    "analyze": "model dims",
    "check": "model * dims int32 ignore",
    "collect_remarks": "",
    "compare": "a b * inputs range min_cosine min_top1 html dims",
    "load": "path",
    "pipeline": "* passes skip weights dims",
    "plan": "model * dims budget fit measure plot",
    "register_rule": "* domain",
    "rewrite": "source output * passes skip weights single_file dims inputs verify progress budget range",
    "save": "model path * single_file prepacked",
    "simplify": "model",
    "verify": f"a b * dims inputs range rtol atol exact {RUN}",
}
RUN_FLAGS = "--inputs --seed --provider --custom-ops --time-limit --memory-limit --save-input"
FLAGS = {
    "rewrite": f"-o --output --passes --skip --weights --single-file --no-verify -v --verbose --budget --range {RUN_FLAGS}",
    "verify": f"--rtol --atol --exact --range {RUN_FLAGS}",
    "check": "--int32 --ignore -v --verbose",
    "plan": "--budget --fit --measure --plot",
}
VERIFICATION = """verdict runs first_difference sizes rejected max_error noise branches_not_run reason
    notes optimized_runs exact seed"""


def printed(capsys, *args):
    main([*map(str, args), "--json"])
    return json.loads(capsys.readouterr().out)


def has(record, fields):
    return set(fields.split()) <= set(record)


def test_names():
    assert set(pf.__all__) == {*CLASSES.split(), *SIGNATURES}
    assert all(getattr(pf, name).__doc__ for name in pf.__all__)
    assert onnxscript_hook.__all__ == ["optimize"]
    assert resources.files("onnx_preflight").joinpath("py.typed").is_file()


@pytest.mark.parametrize("name", SIGNATURES)
def test_parameters(name):
    positional, _, keywords = (part.split() for part in SIGNATURES[name].partition("*"))
    found = list(inspect.signature(getattr(pf, name)).parameters)
    assert found[: len(positional)] == positional and set(keywords) <= set(found)


@pytest.mark.parametrize("name", FLAGS)
def test_flags(name, capsys):
    with pytest.raises(SystemExit):
        main([name, "--help"])
    listed = re.findall(r"(?<![\w-])--?[a-z][\w-]*", capsys.readouterr().out)
    assert has(listed, f"{FLAGS[name]} --dim --json")


def test_pass_names_and_kinds_of_finding():
    names = "pin-dims fold-constants slice-sentinels simplify-shapes precast-weights lazy-weights repair-shapes"
    assert [
        p.name for p in pf.pipeline(passes=names.split(), dims={"N": 1}).passes
    ] == names.split()
    kinds = "slice-sentinel ambiguous-slice poisoned-shape int64-overflow int32-overflow cast-weights size-conflict"
    assert has(KINDS, kinds)


def test_json_of_rewrite(capsys, tmp_path):
    found = printed(capsys, "rewrite", MODELS / "sentinel_overflow.onnxtxt", "-o", tmp_path / "m")
    assert has(found, "remarks verification files passes weights packed_for")
    assert has(found, "nodes_before nodes_after bytes_before bytes_after")
    assert has(found["remarks"][0], "pass node applied warning message")
    assert has(found["verification"], VERIFICATION)


def test_json_of_verify(capsys, tmp_path):
    for op in ("Neg", "Abs"):
        pf.save(parse(f"g (float[N] x) => (float[N] y) {{ y = {op}(x) }}"), tmp_path / op)
    options = ("--save-input", tmp_path / "failing.npz")
    found = printed(capsys, "verify", tmp_path / "Neg", tmp_path / "Abs", *options)
    assert has(found, VERIFICATION)
    fields = "node value dims message cause op_type detail pass input_file"
    assert has(found["first_difference"], fields)


def test_json_of_check(capsys):
    found = printed(capsys, "check", MODELS / "mixed_rate_batch.onnxtxt")
    assert has(found, "findings unproven requirements")
    assert has(found["findings"][0], "kind node message fix dims")


def test_json_of_plan(capsys):
    found = printed(capsys, "plan", MODELS / "mel_frontend.onnxtxt", "--dim", "N=..16000")
    assert has(
        found, "live_peak_bytes arena_bytes ort_peak_bytes unbounded opaque fit sizes bounds"
    )
    assert has(found, "peak_node budget_bytes within_budget measured_bytes measure_error")
    assert has(
        found["ort"], "runtime_bytes weights_bytes load_copies_bytes retained_bytes run_bytes"
    )
    assert has(found["ort"], "load_peak_bytes run_peak_bytes copied_bytes")
    assert has(found["peak_tensors"][0], "name bytes dtype shape expression")
    assert has(found["growth"][0], "dim other_size exponent bytes_per_unit ort_peak_bytes")


def imported_by(*args):
    argv = [sys.executable, "-X", "importtime", "-m", "onnx_preflight", *map(str, args)]
    done = subprocess.run(argv, capture_output=True, text=True, check=False)
    assert done.returncode in (0, 1), done.stderr
    return {line.rpartition("|")[2].strip() for line in done.stderr.splitlines()}


@pytest.mark.parametrize("args", [["--help"], ["--version"], ["plan", "--help"]])
def test_help_imports_nothing_heavy(args):
    found = imported_by(*args)
    assert "argparse" in found and not found & {"onnx", "onnx_ir", "numpy", "rich"}


@pytest.mark.parametrize("name", ["rewrite", "check", "plan"])
def test_a_command_imports_only_what_it_uses(name, tmp_path):
    options = ["-o", tmp_path / "out.onnx", "--no-verify"] * (name == "rewrite")
    found = imported_by(name, MODELS / "mel_frontend.onnxtxt", "--dim", "N=..16000", *options)
    assert "onnx_ir" in found and not found & {"onnxscript", "onnxruntime", "matplotlib"}


@pytest.mark.parametrize("name", FLAGS)
def test_names_from_a_model_print_as_plain_text(name, tmp_path, capsys, monkeypatch):
    monkeypatch.setitem(os.environ, "COLUMNS", "80")
    odd = "[bold]\x1b[2J\r\u202e"
    for file, op in (("a", "Neg"), ("b", "Abs")):
        model = parse(
            f"g (float[N] x) => (float[?] y) <int64[1] s = {{1}}, int64[1] e = {{MAX}}> {{ t = Slice(x, s, e)  y = {op}(t) }}"
        )
        for index, node in enumerate(model.graph):
            node.name = node.outputs[0].name = f"{odd}{index}"
        pf.save(model, tmp_path / file)
    rest = {
        "rewrite": ["-o", tmp_path / "out", "-v", "--no-verify"],
        "verify": [tmp_path / "b", "--save-input", "f.npz"],
        "check": [],
        "plan": ["--dim", "N=9"],
    }
    monkeypatch.chdir(tmp_path)
    main([name, "a", *map(str, rest[name])])
    lines = capsys.readouterr().out.split("\n")
    assert any(r"[bold]\x1b[2J\r\u202e" in line for line in lines)
    assert all(line.isprintable() for line in lines)
    assert all(len(line) <= 80 for line in lines if str(tmp_path) not in line)
