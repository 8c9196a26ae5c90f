"""Nothing that we write is open to more users than the input."""

import os
import stat

import onnx_ir as ir
import pytest

import onnx_preflight as pf
from onnx_preflight.cli import main
from weight_support import linear, write

pytestmark = pytest.mark.skipif(os.name != "posix", reason="needs file modes")


@pytest.fixture(autouse=True)
def umask():
    before = os.umask(0o022)
    yield
    os.umask(before)


def mode(path):
    return stat.S_IMODE(path.stat().st_mode)


@pytest.mark.parametrize(
    ("model", "data", "old", "expected"),
    [
        (0o600, 0o600, None, 0o600),
        (0o644, 0o600, None, 0o600),
        (0o640, 0o644, None, 0o640),
        (0o600, 0o600, 0o666, 0o600),
        (0o644, 0o644, 0o600, 0o600),
        (0o444, 0o444, None, 0o644),
        (0o777, 0o777, None, 0o644),
    ],
)
def test_the_mode_of_an_output(tmp_path, model, data, old, expected):
    source = write(linear(), tmp_path / "in.onnx", "w.bin")
    source.chmod(model)
    (tmp_path / "w.bin").chmod(data)
    if old is not None:
        write(linear(), tmp_path / "out.onnx", "out.onnx.data").chmod(old)
    report = pf.rewrite(source, tmp_path / "out.onnx", verify=False)
    assert [mode(file) for file in report.files] == [expected] * 2


@pytest.mark.parametrize(
    ("name", "weights"),
    [("o.onnx", "precast"), ("o.onnx", "prepacked"), ("o.ort", "keep"), ("o.onnxtxt", "keep")],
)
def test_every_staged_file_is_private(tmp_path, name, weights):
    source = write(linear(), tmp_path / "in.onnx", "w.bin")
    source.chmod(0o600)
    seen = set()

    def look(*_):
        for stage in tmp_path.glob(".*.staging"):
            seen.update(mode(path) for path in (stage, *stage.iterdir()))

    report = pf.rewrite(source, tmp_path / name, weights=weights, verify=False, progress=look)
    assert seen == {0o700, 0o600} and {mode(file) for file in report.files} == {0o600}


def test_private_data_that_onnx_ir_has_loaded(tmp_path):
    source = write(linear(), tmp_path / "in.onnx", "w.bin")
    (tmp_path / "w.bin").chmod(0o600)
    assert {mode(file) for file in pf.save(ir.load(source), tmp_path / "out.onnx")} == {0o600}


def test_the_rights_of_a_group_stay_with_that_group(tmp_path):
    source = write(linear(), tmp_path / "in.onnx")
    group = next((g for g in os.getgroups() if g != os.getegid()), os.getegid() + 1)
    try:
        os.chown(source, -1, group)
    except OSError:
        pytest.skip("needs a second group")
    source.chmod(0o640)
    (path,) = pf.save(pf.load(source), tmp_path / "out.onnx")
    assert (mode(path), path.stat().st_gid) == (0o640, group)


def test_a_private_folder_and_its_files(tmp_path):
    source, out = tmp_path / "in", tmp_path / "out"
    write(linear(), source / "sub" / "m.onnx")
    for name, bits in {"notes.txt": 0o600, "run.sh": 0o755}.items():
        (source / name).write_text(name)
        (source / name).chmod(bits)
    (source / "sub").chmod(0o700)
    pf.rewrite(source, out, verify=False)
    assert [mode(out / n) for n in ("", "sub", "notes.txt", "run.sh")] == [
        0o755,
        0o700,
        0o600,
        0o755,
    ]
    (source / "run.sh").chmod(0o700)
    pf.rewrite(source, out, verify=False)
    assert mode(out / "run.sh") == 0o700


def test_a_saved_input_is_private(tmp_path):
    a, b = (str(write(linear(seed=seed), tmp_path / f"{seed}.onnx")) for seed in (1, 2))
    assert main(["verify", a, b, "--save-input", str(tmp_path / "bad.npz")]) == 1
    assert mode(tmp_path / "bad.npz") == 0o600
