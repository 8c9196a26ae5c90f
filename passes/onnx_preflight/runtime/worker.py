"""The program that the worker process runs: ONNX Runtime, one session at a time.

It is run by path and imports nothing of this package, so that it starts fast. Requests and replies
are pickled over private pipes. A tensor of a type that NumPy lacks travels as `(ONNX type, array
of the tensor's shape whose buffer starts with the raw bytes)`.
"""

from __future__ import annotations

import collections
import contextlib
import ctypes
import functools
import importlib
import math
import os
import pickle
import queue
import runpy
import shutil
import sys
import threading
import time
import zlib
from collections.abc import Sequence
from typing import Any, BinaryIO, NamedTuple

import numpy as np
import onnxruntime as ort

_FOREIGN = ("bfloat16", "float8", "float6", "float4", "int4", "int2")  # types that NumPy lacks
_FILLS = {"filled positive": 0x47, "filled negative": 0xC6}  # finite in every float type
_M_PERTURB = -6  # of glibc's mallopt
_LISTED_ELEMENTS = 256
_BATCH_BYTES = 2 << 20

_Batch = tuple[dict[str, Any], bool]  # some results, and whether there are more

_read_driver = functools.cache(runpy.run_path)


class _RawPath:
    """A path as its bytes. ONNX Runtime takes no `str` for a name that is not UTF-8."""

    def __init__(self, path: str | os.PathLike[str]) -> None:
        self._path = path

    def __fspath__(self) -> bytes:
        return os.fsencode(self._path)


class Worker:
    """The requests that the parent can make."""

    def __init__(self) -> None:
        self._session: Any = None
        self._unsent: collections.deque[tuple[str, Any]] = collections.deque()
        self._bytes_before_load = 0
        self._held: dict[str, Any] = {}
        self._driven: Any = None
        self._driven_outputs: list[str] = []

    def providers(self) -> list[str]:
        return list(ort.get_available_providers())

    def load(
        self, source: str, mode: str, provider: str, libraries: list[str], seed: int
    ) -> dict[str, Any]:
        """Open a session in a mode of `settings.Mode`, and describe its ports."""
        _fill_new_memory(None)
        self._session = None
        self._unsent.clear()
        self._bytes_before_load = _memory().now
        ort.set_seed(seed)
        session = ort.InferenceSession(
            _RawPath(source), _options(mode, libraries), [provider], enable_fallback=False
        )
        if provider not in session.get_providers():
            raise RuntimeError(f"{provider} could not start")
        self._session = session
        _fill_new_memory(_FILLS.get(mode))
        ports = {
            "inputs": session.get_inputs(),
            "overridable": session.get_overridable_initializers(),
            "outputs": session.get_outputs(),
        }
        return {kind: [(p.name, p.type, p.shape) for p in found] for kind, found in ports.items()}

    def node_numbers(self, source: str) -> dict[str, int]:
        """The number of each node in the main graph of a .ort file, by its first output."""
        schema = "onnxruntime.tools.ort_format_model.ort_flatbuffers_py.fbs.InferenceSession"
        root = importlib.import_module(schema).InferenceSession
        with open(source, "rb") as file:
            graph = root.GetRootAs(file.read()).Model().Graph()
        nodes = map(graph.Nodes, range(graph.NodesLength()))
        return {node.Outputs(0).decode(): node.Index() for node in nodes if node.OutputsLength()}

    def spec_error(self, source: str) -> str | None:
        import onnx  # few requests need it, and it is slow to import

        here = os.getcwd()
        try:
            if source.isprintable():
                onnx.checker.check_model(source, full_check=True)
            else:  # it takes no path that is not UTF-8, and seeks the data of bytes in this folder
                with open(source, "rb") as file:
                    os.chdir(os.path.dirname(source) or here)
                    onnx.checker.check_model(file.read(), full_check=True)
        except (onnx.checker.ValidationError, onnx.shape_inference.InferenceError) as error:
            return str(error)
        finally:
            os.chdir(here)
        return None

    def run(self, feed: dict[str, Any]) -> _Batch:
        """The first results. The parent asks for the others, so that it need not hold them all."""
        # In ONNX Runtime 1.23, an output that is an input points into the feed and does not own it.
        self._held = feed
        self._unsent.clear()
        self._unsent.extend(self._results(feed).items())
        return self.more_results()

    def more_results(self) -> _Batch:
        batch, size = {}, 0
        while self._unsent and size < _BATCH_BYTES:
            name, value = self._unsent.popleft()
            batch[name] = value
            size += getattr(value, "nbytes", 0)
        return batch, bool(self._unsent)

    def _results(self, feed: dict[str, Any]) -> dict[str, Any]:
        feed = {name: _wrap(v) if isinstance(v, tuple) else v for name, v in feed.items()}
        outputs = self._session.get_outputs()
        foreign = [o.name for o in outputs if any(kind in o.type for kind in _FOREIGN)]
        native = [o.name for o in outputs if o.name not in foreign]
        results = dict(zip(native, self._session.run(native, feed))) if native else {}
        if foreign:
            wrapped = {name: _wrap(value) for name, value in feed.items() if value is not None}
            values = self._session.run_with_ort_values(foreign, wrapped)
            results.update(zip(foreign, map(_unwrap, values)))
        return results

    def run_region(
        self, model: bytes, libraries: tuple[str, ...], feeds: list[dict[str, Any]], hashed: bool
    ) -> list[list[tuple[Any, ...]] | None]:
        """Run a small model beside the open session. See `wire.Tiled` and `wire.Summary`."""
        session = _region_session(model, libraries)
        summaries: list[list[tuple[Any, ...]] | None] = []
        for feed in feeds:
            try:
                tensors = {name: _tile(*each) for name, each in feed.items()}  # see `run`
                results = session.run(None, tensors)
                summaries.append([_summary(result, hashed) for result in results])
            except Exception:  # ONNX Runtime's errors share no base class
                summaries.append(None)
        return summaries

    def start_driver(self, driver: str) -> None:
        """Get another runtime ready. A failure here says nothing about any model."""
        if start := _read_driver(driver).get("start"):
            start()

    def load_driven(self, driver: str, source: str, inputs: list[str], outputs: list[str]) -> None:
        """Open a model in another runtime, through the file of its driver."""
        self._driven = None
        self._driven = _read_driver(driver)["load"](source, inputs, outputs)
        self._driven_outputs = outputs

    def run_driven(self, feed: dict[str, Any]) -> dict[str, Any]:
        return dict(zip(self._driven_outputs, self._driven(feed), strict=True))

    def hold(self, feed: dict[str, Any]) -> None:
        self._held = feed

    def measure(self) -> tuple[int, float]:
        seconds = []
        for _ in range(3):  # the second allocates the memory pattern, on top of what the first left
            began = time.perf_counter()
            self._results(self._held)
            seconds.append(time.perf_counter() - began)
        return _memory().peak - self._bytes_before_load, min(seconds)


def _options(mode: str, libraries: Sequence[str]) -> Any:
    options = ort.SessionOptions()
    options.log_severity_level = 4
    if mode != "default":
        options.intra_op_num_threads = 1  # threads may order a sum or a scatter differently
    if mode in _FILLS:
        options.enable_cpu_mem_arena = False
        options.enable_mem_pattern = False
        options.enable_mem_reuse = False
    if mode == "plain" or mode in _FILLS:
        options.graph_optimization_level = ort.GraphOptimizationLevel.ORT_DISABLE_ALL
        options.add_session_config_entry("session.disable_prepacking", "1")
    for library in libraries:
        options.register_custom_ops_library(os.fsencode(library))
    return options


@functools.lru_cache(maxsize=256)
def _region_session(model: bytes, libraries: tuple[str, ...]) -> Any:
    options = _options("plain", libraries)
    options.enable_cpu_mem_arena = False
    return ort.InferenceSession(model, options, ["CPUExecutionProvider"], enable_fallback=False)


def _tile(pattern: Any, dims: tuple[int, ...]) -> Any:
    if not any(pattern.tobytes()):
        return np.zeros(dims, pattern.dtype)
    count = math.prod(dims)
    return np.tile(pattern.ravel(), -(-count // pattern.size))[:count].reshape(dims)


def _summary(result: Any, hashed: bool) -> tuple[Any, ...]:
    if not isinstance(result, np.ndarray) or result.dtype.kind not in "biuf":
        return None, None, None, None
    if hashed:
        return result.shape, None, None, zlib.crc32(np.ascontiguousarray(result).data)
    elements = result.ravel().tolist() if result.size <= _LISTED_ELEMENTS else None
    has_ends = result.size and result.dtype.kind != "f"
    ends = (int(result.min()), int(result.max())) if has_ends else None
    return result.shape, elements, ends, None


def _fill_new_memory(byte: int | None) -> None:
    """Have malloc fill what it hands out. Only glibc can; elsewhere the bytes are left to luck."""
    if sys.platform == "linux" and hasattr(libc := ctypes.CDLL(None), "mallopt"):
        libc.mallopt(_M_PERTURB, 0 if byte is None else byte ^ 0xFF)


def _wrap(value: Any) -> Any:
    if isinstance(value, tuple):
        return ort.OrtValue.ortvalue_from_numpy_with_onnx_type(value[1], value[0])
    return value if isinstance(value, ort.OrtValue) else ort.OrtValue.ortvalue_from_numpy(value)


def _unwrap(value: Any) -> tuple[int, Any]:
    array = np.zeros(value.shape(), np.uint16 if "bfloat16" in value.data_type() else np.uint8)
    if array.size:
        ctypes.memmove(array.ctypes.data, value.data_ptr(), value.tensor_size_in_bytes())
    return value.element_type(), array


class _Resident(NamedTuple):
    """Bytes in memory."""

    now: int
    peak: int


def _memory() -> _Resident:
    if sys.platform == "linux":  # where ru_maxrss starts from the parent's peak
        with open("/proc/self/status") as status:
            fields = dict(line.split(":", 1) for line in status)
        now_kib, peak_kib = (int(fields[name].split()[0]) for name in ("VmRSS", "VmHWM"))
        return _Resident(now_kib * 1024, peak_kib * 1024)
    import psutil

    info = psutil.Process().memory_info()
    if sys.platform == "win32":
        return _Resident(info.rss, info.peak_wset)
    import resource

    unit = 1 if sys.platform == "darwin" else 1024
    return _Resident(info.rss, resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * unit)


def _kill_children() -> None:
    """End what a driver has started."""
    import psutil

    for child in psutil.Process().children(recursive=True):
        with contextlib.suppress(psutil.Error):
            child.kill()


class _Unpickler(pickle.Unpickler):
    """An old release of ONNX Runtime comes with NumPy 1, whose modules NumPy 2 has renamed."""

    def find_class(self, module: str, name: str) -> Any:
        if np.__version__.startswith("1."):
            module = module.replace("numpy._core", "numpy.core")
        return super().find_class(module, name)


def _listen(stream: BinaryIO, requests: queue.SimpleQueue[Any], scratch: str) -> None:
    """Queue the requests. When the pipe closes the parent has died: clean up for it."""
    try:
        while True:
            requests.put(_Unpickler(stream).load())
    except (EOFError, pickle.UnpicklingError):
        _kill_children()
        shutil.rmtree(scratch, ignore_errors=True)
    finally:
        os._exit(1)


def _serve(scratch: str) -> None:
    replies = os.fdopen(os.dup(1), "wb")
    os.dup2(2, 1)  # what native code prints must not reach the replies
    ort.set_default_logger_severity(4)
    requests: queue.SimpleQueue[Any] = queue.SimpleQueue()
    threading.Thread(target=_listen, args=(sys.stdin.buffer, requests, scratch)).start()
    worker = Worker()
    while True:
        method, arguments = requests.get()
        started = time.process_time()
        try:
            error, result = None, getattr(worker, method)(*arguments)
        except Exception as raised:
            error, result = str(raised) or type(raised).__name__, None
        pickle.dump((error, result, time.process_time() - started), replies, protocol=5)
        replies.flush()
        del arguments, result


if __name__ == "__main__":
    _serve(sys.argv[1])
