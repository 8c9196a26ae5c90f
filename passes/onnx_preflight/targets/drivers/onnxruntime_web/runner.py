"""Python's side of `runner.mjs`: start it, give it a model and feeds, and stop it."""

from __future__ import annotations

import contextlib
import os
import queue
import subprocess
import tempfile
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import numpy as np
import psutil
from numpy.typing import NDArray

from onnx_preflight import storage
from onnx_preflight.targets.drivers.onnxruntime_web.server import Message, Server
from onnx_preflight.targets.hosts import RUNNER, Host, find_package

JSEP_BUILD = "ort.all.min.mjs"  # its WebGPU backend is that of `import "onnxruntime-web"`
NATIVE_BUILD = "ort.webgpu.min.mjs"  # `onnxruntime-web/webgpu`, which Transformers.js imports

_Array = NDArray[Any]
_PAGE = b'<!doctype html><script type="module" src="runner.mjs"></script>'
_REDIRECT = '<!doctype html><script>location.replace("{}page.html" + location.search)</script>'
_START_SECONDS = 180.0
_POLL_SECONDS = 0.2


class Runner:
    """onnxruntime-web in one host, with one model at a time. The host starts on first use.

    Args:
        shares_page: Keep a page until a model fails in it. That saves a second for each model,
            but a fault may then be due to an earlier model's shaders.
        build: The file that a page imports.
    """

    def __init__(
        self,
        host: Host,
        provider: str,
        *,
        shares_page: bool = False,
        build: str = JSEP_BUILD,
    ) -> None:
        self._build = build
        self._host, self._provider, self._shares_page = host, provider, shares_page
        self._process: subprocess.Popen[bytes] | None = None
        self._resources = contextlib.ExitStack()
        self._needs_new_page = False

    def start(self) -> None:
        """Start the host unless it runs, and wait until onnxruntime-web is ready."""
        if self._process is not None and not self._ending():
            return
        self.stop()
        package, program = find_package(), self._host.find()
        if package is None or program is None:
            raise RuntimeError(f"it is not installed; {self._host.missing()}")
        folder = Path(self._resources.enter_context(tempfile.TemporaryDirectory()))
        self._server = server = Server()
        self._resources.callback(server.close)
        server.files |= {"page.html": _PAGE, RUNNER.name: RUNNER}
        server.files |= {f"dist/{file.name}": file for file in (package / "dist").iterdir()}
        self._log = folder / "host.log"
        # Whatever its profile, Chromium keeps crash reports and caches in the user's own folders.
        homes = dict.fromkeys(("HOME", "XDG_CONFIG_HOME", "XDG_CACHE_HOME"), str(folder))
        homes["TMPDIR"] = "."  # it makes a socket there, whose path must fit in about 100 bytes
        # Any user can read a command line, so the secret address waits in our private folder.
        (folder / "address").write_text(server.address)
        (folder / "page.html").write_text(_REDIRECT.format(server.address))
        with self._log.open("wb") as log:
            self._process = subprocess.Popen(
                [program, *self._host.arguments(f"{folder.as_uri()}/", package, folder)],
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
                cwd=folder if self._host.has_page else None,
                env=os.environ | (homes if self._host.has_page else {}),
            )
        self._resources.callback(_kill, self._process)
        try:
            self._ask("start", _START_SECONDS, provider=self._provider, build=self._build)
        except RuntimeError:
            self.stop()
            raise

    def stop(self) -> None:
        self._resources.close()
        self._process, self._needs_new_page = None, False

    def load(
        self, path: str, inputs: list[str], outputs: list[str]
    ) -> Callable[[Mapping[str, _Array]], list[_Array]]:
        """Load a model, and return the function that runs it."""
        self._open(Path(path), verbose=False)
        return lambda feed: self._run(feed, outputs)

    def load_log(self, path: Path) -> list[str]:
        """All that onnxruntime-web says as it loads a model, such as where it puts each node."""
        return list(self._open(path, verbose=True)["log"])

    def _open(self, path: Path, *, verbose: bool) -> Message:
        self.start()
        if self._needs_new_page and self._host.has_page:
            self._reload()
        self._needs_new_page = not self._shares_page
        self._server.files["model"] = path
        data = []
        for number, location in enumerate(storage.data_locations(path)):
            self._server.files[f"data/{number}"] = path.parent / location
            data.append({"path": location, "file": f"data/{number}"})
        return self._ask("load", data=data, verbose=verbose)

    def _reload(self) -> None:
        """A model's shaders, and the state that its failure leaves, would break the next one."""
        self._server.commands.put({"name": "reload"})
        self._server.page_closed.wait(_START_SECONDS)
        self._server.page_closed.clear()
        self._ask("start", _START_SECONDS, provider=self._provider, build=self._build)

    def _run(self, feed: Mapping[str, _Array], outputs: list[str]) -> list[_Array]:
        tensors = {
            name: self._sent(array, f"input/{number}")
            for number, (name, array) in enumerate(feed.items())
        }
        return list(map(self._received, self._ask("run", feed=tensors, outputs=outputs)["results"]))

    def _sent(self, array: _Array, file: str) -> Message:
        if not isinstance(array, np.ndarray):
            raise RuntimeError("onnxruntime-web takes only tensors of NumPy's types as inputs")
        if array.dtype.kind in "OU":
            return {"type": "string", "dims": array.shape, "strings": array.ravel().tolist()}
        self._server.files[file] = array.tobytes()
        return {"type": array.dtype.name, "dims": array.shape, "file": file}

    def _received(self, tensor: Message) -> _Array:
        if tensor["type"] == "string":
            return np.array(tensor["strings"], object).reshape(tensor["dims"])
        content = self._server.files.pop(tensor["file"])
        assert isinstance(content, bytes)
        return np.frombuffer(content, tensor["type"]).reshape(tensor["dims"])

    def _ask(self, name: str, patience: float = float("inf"), **arguments: object) -> Message:
        self._server.commands.put({"name": name, **arguments})
        while patience > 0:
            patience -= _POLL_SECONDS
            with contextlib.suppress(queue.Empty):
                reply = self._server.replies.get(timeout=_POLL_SECONDS)
                if "error" in reply:
                    self._needs_new_page = True
                    raise RuntimeError(reply["error"])
                return reply
            if ending := self._ending():
                raise RuntimeError(ending)
        raise RuntimeError(f"{self._host.title} gave no answer")

    def _ending(self) -> str | None:
        """How the runner has ended, or None while it runs."""
        assert self._process is not None
        if (status := self._process.poll()) is not None:
            last_words = self._log.read_text(errors="replace").strip().splitlines()[-1:]
            return ": ".join([f"{self._host.title} ended with status {status}", *last_words])
        return "its page crashed" if self._server.page_closed.is_set() else None


def _kill(process: subprocess.Popen[bytes]) -> None:
    children = []
    with contextlib.suppress(psutil.Error):
        children = psutil.Process(process.pid).children(recursive=True)
    process.kill()
    for child in children:
        with contextlib.suppress(psutil.Error):
            child.kill()
    process.wait()
