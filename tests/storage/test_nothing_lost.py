"""Whatever happens, the output path holds the whole old model or the whole new one."""

import errno
import itertools
import os
import shutil
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import onnx
import onnx_ir as ir
import pytest

from onnx_preflight.errors import InputError
from onnx_preflight.rewrites.weights.precast_weights import PrecastWeightsPass
from onnx_preflight.storage import load, save
from weight_support import files, linear, result, write

OLD, NEW = result(linear(seed=1)), result(linear(seed=2))
posix_only = pytest.mark.skipif(os.name != "posix", reason="needs fork or resource limits")

# Saves into one folder after another, and is killed one file operation later each time.
KILLER = """
import itertools, os, shutil, sys
from onnx_preflight.storage import load, save
new = load("new/m.onnx")
for case in ("other", "same", "again", "fresh"):
    for step in itertools.count():
        path = f"{case}{step}/out.onnx"
        shutil.copytree("old", f"{case}{step}", ignore=lambda _, names: names if case == "fresh" else [])
        model = load(path) if case == "same" else new
        if not (child := os.fork()):
            events = itertools.count()
            def hook(event, args):
                changes = event.startswith(("os.", "shutil.")) and event != "os.listdir"
                writes = event == "open" and args[2] & (os.O_WRONLY | os.O_RDWR)
                if (changes or writes) and next(events) == step:
                    os._exit(9)
            sys.addaudithook(hook)
            if case == "same":
                model.graph.initializers["w"].const_value = new.graph.initializers["w"].const_value
            save(model, path, data_file="w.bin" if case == "again" else None)
            os._exit(0)
        status = os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
        assert status in (0, 9)
        if not status:
            break
    if case == "other":
        shutil.move("old", "first")
        save(load("first/out.onnx"), "old/out.onnx", data_file="w.bin")
"""


@pytest.fixture
def new(tmp_path):
    return load(write(linear(seed=2), tmp_path / "new" / "m.onnx", "w.bin"))


@pytest.fixture
def old(tmp_path):
    return write(linear(seed=1), tmp_path / "old" / "out.onnx", "out.onnx.data")


@posix_only
def test_killed_at_every_step(tmp_path, old, new):
    subprocess.run([sys.executable, "-c", KILLER], cwd=tmp_path, check=True, timeout=120)
    data_names = {
        "other": "out.onnx.data",
        "same": "w.bin",
        "again": "w.bin",
        "fresh": "out.onnx.data",
    }
    for case, data in data_names.items():
        seen = set()
        for folder in tmp_path.glob(f"{case}*"):
            path = folder / "out.onnx"
            seen.add(result(onnx.load(path)) if path.exists() else None)
            model = load(path) if case == "same" else new
            save(model, path, data_file="w.bin" if case == "again" else None)
            assert set(files(folder)) == {"out.onnx", data}, folder.name
        assert seen == {None if case == "fresh" else OLD, NEW}


@posix_only
def test_out_of_disk(old, new):
    import resource

    before, limits = files(old.parent), resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (5000, limits[1]))
    try:
        with pytest.raises(InputError, match="nothing was changed"):
            save(new, old)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert files(old.parent) == before


@pytest.mark.parametrize("failing", [0, 1, 2])
def test_rename_that_fails(old, new, monkeypatch, failing):
    before, calls, replace = files(old.parent), itertools.count(), os.replace

    def flaky(source, target):
        if next(calls) == failing:
            raise OSError(errno.ENOSPC, "No space left on device")
        replace(source, target)

    monkeypatch.setattr(os, "replace", flaky)
    with pytest.raises(InputError, match="No space"):
        save(new, old)
    if failing == 0:
        assert files(old.parent) == before
    else:
        assert result(old) == NEW and len(files(old.parent)) == 2


@pytest.mark.parametrize("reader", [load, ir.load])
@pytest.mark.parametrize("cast", [False, True])
@pytest.mark.parametrize("data", [None, "m.onnx.data"])
def test_output_over_input(tmp_path, reader, cast, data):
    path = write(linear(seed=1), tmp_path / "m.onnx", data)
    model, bystander = reader(path), load(path)
    if cast:
        PrecastWeightsPass()(model)
    for _ in range(2):
        written = save(model, path)
        assert sorted(tmp_path.iterdir()) == written
        assert result(path) == result(model) == result(bystander) == OLD


@pytest.mark.parametrize("name", ["backup.onnx", "BACKUP"])
@pytest.mark.parametrize("ours", [False, True])
def test_data_file_of_another_model_stays(old, new, name, ours):
    if ours:
        save(load(old), old)
    backup = shutil.copy(old, old.with_name(name))
    save(new, old)
    assert (result(old), result(backup)) == (NEW, OLD)


def test_data_file_with_our_name_but_other_content_stays(tmp_path, new):
    path, data = save(new, tmp_path / "out.onnx")
    data.unlink()
    other = write(linear(seed=1), tmp_path / "other.onnx", data.name)
    save(new, path)
    assert (result(path), result(other)) == (NEW, OLD)


def test_files_that_are_not_named_after_the_output_stay(tmp_path, new):
    path = write(linear(seed=1), tmp_path / "out.onnx", "weights.bin")
    (tmp_path / "out.onnx_data").write_text("no model uses this")
    save(new, path)
    assert {"weights.bin", "out.onnx_data"} < set(files(tmp_path))


def test_outputs_that_are_refused(old, new):
    before = files(old.parent)
    for path, cause in (
        (old.with_name("out.onnx.data"), "data file"),
        (old.parent, "folder"),
        (f"{old.parent}/sub/", "folder"),
        (old / "below.onnx", "cannot write"),
    ):
        with pytest.raises(InputError, match=cause):
            save(new, path)
    assert files(old.parent) == before


def test_output_that_is_a_link_leaves_its_target(tmp_path, new):
    blob = write(linear(seed=1), tmp_path / "blobs" / "11")
    os.symlink(blob, tmp_path / "out.onnx")
    save(new, tmp_path / "out.onnx")
    assert (result(blob), result(tmp_path / "out.onnx")) == (OLD, NEW)


@posix_only
def test_a_private_model_stays_private(old, new):
    old.chmod(0o600)
    assert [path.stat().st_mode & 0o777 for path in save(new, old)] == [0o600, 0o600]


def test_runs_at_the_same_time_take_turns(tmp_path, old, new):
    path = tmp_path / "shared" / "out.onnx"
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(lambda m: save(m, path), [m.clone() for m in [new, load(old)] * 6]))
    assert result(path) in (OLD, NEW) and len(files(path.parent)) == 2
