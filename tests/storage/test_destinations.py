"""No path that a user gives for something to be written costs them another file."""

import os
import stat

import numpy as np
import onnx_ir as ir
import pytest

import onnx_preflight as pf
from onnx_preflight.cli import main
from onnx_preflight.storage.writing import stage
from weight_support import files, linear, result, write

OLD, NEW = result(linear(seed=1)), result(linear(seed=2))
FEED = {"x": np.ones((1, 64), "f")}
posix_only = pytest.mark.skipif(os.name != "posix", reason="needs pipes or /dev")


@pytest.fixture(autouse=True)
def project(tmp_path, monkeypatch):
    """Two models that differ, one with its data in a subfolder, and two samples."""
    monkeypatch.chdir(tmp_path)
    for folder in ("data", "samples"):
        (tmp_path / folder).mkdir()
    write(linear(seed=1), tmp_path / "a.onnx", "data/w.bin")
    write(linear(seed=2), tmp_path / "b.onnx")
    for name in ("one", "two"):
        np.savez(f"samples/{name}.npz", **FEED)


def alias(kind, target, name):
    """Another path to a file."""
    if kind in (os.link, os.symlink):
        kind(target, name)
        return name
    return kind.format(target)


ALIASES = ["{}", "./samples/../{}", os.link, os.symlink]


def refused(capsys, tmp_path, line):
    """The one message of a command that changes no file."""
    before = files(tmp_path)
    assert main(line.split()) == 2 and files(tmp_path) == before
    (message,) = capsys.readouterr().err.splitlines()
    return message


@pytest.mark.parametrize("kind", ALIASES)
@pytest.mark.parametrize("target", ["data/w.bin", "samples/one.npz"])
def test_output_that_the_run_reads(capsys, tmp_path, kind, target):
    line = f"rewrite a.onnx --inputs samples -o {alias(kind, target, 'out.ort')}"
    assert "pick a new name" in refused(capsys, tmp_path, line)


@pytest.mark.parametrize("flags", ["-o train.data", "-o train.onnx --data-file train.data"])
def test_a_file_that_is_no_model_is_not_replaced(capsys, tmp_path, flags):
    (tmp_path / "train.data").write_text("1, 2, 3")
    assert "it exists" in refused(capsys, tmp_path, f"rewrite b.onnx {flags} --no-verify")


def test_a_model_under_any_name_is_replaced(tmp_path):
    (tmp_path / "empty.bin").touch()
    for source in ("a.onnx", "b.onnx"):
        pf.save(pf.load(source), "empty.bin")
    assert result(tmp_path / "empty.bin") == NEW


@pytest.mark.parametrize("reader", [pf.load, ir.load])
def test_saving_over_the_data_file(reader, tmp_path):
    with pytest.raises(pf.InputError, match="input's data file"):
        pf.save(reader("a.onnx"), "data/w.bin")
    assert result(tmp_path / "a.onnx") == OLD


@pytest.mark.parametrize("reader", [pf.load, ir.load])
@pytest.mark.parametrize("data", ["out.onnx.data", "out.onnx.0123abcd.data"])
def test_input_in_another_folder_shares_the_old_data_file(tmp_path, reader, data):
    output = write(linear(seed=1), tmp_path / "sub" / "out.onnx", data)
    (tmp_path / "sub" / data).unlink()
    source = write(linear(seed=1), tmp_path / "in.onnx", f"sub/{data}")
    pf.save(reader(source), output)
    assert result(source) == result(output) == OLD


def test_input_of_links_to_the_old_output(tmp_path):
    output, data = pf.save(pf.load("a.onnx"), "out/m.onnx")
    os.mkdir("view")
    os.link(output, "out/blob")
    os.symlink("../out/blob", "view/m.onnx")
    os.symlink(f"../out/{data.name}", f"view/{data.name}")
    pf.rewrite("view/m.onnx", output, verify=False)
    assert pf.load("view/m.onnx").graph.initializers["w"].const_value.tobytes() == (
        linear(seed=1).graph.initializer[0].raw_data
    )


@pytest.mark.parametrize("kind", ALIASES)
@pytest.mark.parametrize("target", ["a.onnx", "data/w.bin", "samples/two.npz"])
@pytest.mark.parametrize("command", ["verify a.onnx b.onnx", "rewrite a.onnx -o c.onnx"])
def test_save_input_over_another_file(capsys, tmp_path, command, kind, target):
    line = f"{command} --inputs samples --save-input {alias(kind, target, 'bad.npz')}"
    assert "pick a new name" in refused(capsys, tmp_path, line)


def test_save_input_replaces_only_arrays(tmp_path):
    difference = pf.verify("a.onnx", "b.onnx", inputs=FEED).first_difference
    with pytest.raises(pf.InputError, match=r"not a \.npz file"):
        difference.save_input("b.onnx")
    assert result(tmp_path / "b.onnx") == NEW
    np.savez("bad.npz", earlier=[1])
    difference.save_input("bad.npz")
    assert list(np.load("bad.npz")) == ["x"]


def test_replaying_a_saved_input_leaves_it(tmp_path):
    before, sample = files(tmp_path), "samples/one.npz"
    assert main(["verify", "a.onnx", "b.onnx", "--inputs", sample, "--save-input", sample]) == 1
    assert files(tmp_path) == before


@pytest.mark.parametrize("link", [os.link, os.symlink])
def test_plot_over_a_model(capsys, tmp_path, link):
    link("b.onnx", "b.png")
    assert "not a picture" in refused(capsys, tmp_path, "plan b.onnx --dim N=1 --plot b.png")


@posix_only
@pytest.mark.parametrize("flag", ["rewrite a.onnx -o", "verify a.onnx b.onnx --save-input"])
@pytest.mark.parametrize("target", ["/dev/stdout", "/dev/fd/999", os.devnull, "pipe"])
def test_link_to_a_stream_or_device(capsys, tmp_path, flag, target):
    os.mkfifo("pipe")
    os.symlink(target, "link")
    assert main([*flag.split(), "link"]) == 2
    assert "give a file name" in capsys.readouterr().err
    assert os.readlink("link") == target and stat.S_ISFIFO(os.stat("pipe").st_mode)


@pytest.mark.parametrize(
    "name", ["m" * 250 + ".onnx", "é" * 125 + ".onnx", "m" * 251 + ".ort"], ids=len
)
def test_the_longest_names_work(tmp_path, name):
    output = tmp_path / "out" / name
    pf.rewrite("a.onnx", output, weights="keep", verify=False)
    written = pf.rewrite("a.onnx", output, inputs=FEED).files
    assert sorted(output.parent.iterdir()) == sorted(written) and result(output) == OLD


@pytest.mark.parametrize(
    "line",
    [
        "check {}",
        "plan {}",
        "plan b.onnx --dim N=1 --plot {}.png",
        "rewrite {} -o c.onnx",
        "rewrite a.onnx -o {}",
        "rewrite a.onnx -o new/{}",
        "rewrite a.onnx -o new/{}/c.onnx",
        "verify {} b.onnx",
        "verify a.onnx b.onnx --inputs {}",
        "verify a.onnx b.onnx --save-input {}",
        "verify a.onnx b.onnx --custom-ops {}",
    ],
)
def test_a_name_that_is_too_long(capsys, tmp_path, line):
    assert "n" * 300 in refused(capsys, tmp_path, line.format("n" * 300))


@pytest.mark.parametrize("as_on_windows", [False, True])
def test_a_read_only_output_is_replaced_and_stays_so(tmp_path, monkeypatch, as_on_windows):
    monkeypatch.setattr(stage, "_READ_ONLY_BLOCKS", as_on_windows)
    for path in pf.save(pf.load("a.onnx"), "out/m.onnx"):
        path.chmod(0o444)
    (output,) = pf.save(pf.load("b.onnx"), "out/m.onnx")
    assert os.listdir("out") == ["m.onnx"] and result(output) == NEW
    assert stat.S_IMODE(output.stat().st_mode) == 0o444
