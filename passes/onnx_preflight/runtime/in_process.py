"""The few jobs that ONNX Runtime does in our own process. None of them runs a user's model."""

from __future__ import annotations

import os
import platform
from collections.abc import Mapping, Sequence
from functools import cache, lru_cache
from pathlib import Path
from types import ModuleType
from typing import Any

import numpy as np
import onnx.parser
from numpy.typing import NDArray

from onnx_preflight.errors import InputError

_PROVIDERS = ["CPUExecutionProvider"]
_FATAL_ONLY = 4  # a log level
_CAST_MODEL = """
    <ir_version: 7, opset_import: ["": 13]>
    widen (float16[N] x) => (float[N] y) { y = Cast<to=1>(x) }
"""


class SaveError(Exception):
    """ONNX Runtime could not load a model and save it again. The cause is its own error."""


class _RawPath:
    """A path as its bytes. ONNX Runtime takes no `str` for a name that is not UTF-8."""

    def __init__(self, path: str | os.PathLike[str]) -> None:
        self._path = path

    def __fspath__(self) -> bytes:
        return os.fsencode(self._path)


def cast_to_float(halves: NDArray[np.float16]) -> NDArray[np.float32]:
    """A flat fp16 array as fp32, by the runtime's own Cast kernel."""
    floats: NDArray[np.float32] = _cast_session().run(None, {"x": halves})[0]
    return floats


def run_constant_node(
    model: bytes, operands: Mapping[str, NDArray[np.generic]]
) -> NDArray[np.generic] | None:
    """The result of a model of one standard node, as verification runs it. None if it fails."""
    try:
        return np.asarray(_session(model, _options()).run(None, dict(operands))[0])
    except Exception:  # ONNX Runtime's errors share no base class
        return None


@lru_cache(maxsize=1024)
def has_kernel(model: bytes) -> bool:
    """Whether a model of one standard node loads: the node is valid, and the CPU can run it."""
    try:
        _session(model, _options())
    except Exception:  # ONNX Runtime's errors share no base class
        return False
    return True


def describe_build() -> str:
    """What weights that are packed here are tied to."""
    return f"ONNX Runtime {_onnxruntime().__version__} on this kind of {platform.machine()} CPU"


def save_as_ort(model: Path, target: Path, libraries: Sequence[str]) -> None:
    """Write the same graph, with no fusion, in the format of ONNX Runtime's minimal builds."""
    config = {"session.save_model_format": "ORT", "session.disable_prepacking": "1"}
    _load_and_save(model, target, libraries, config, optimize=False)


def save_prepacked(model: Path, target: Path, data_name: str, libraries: Sequence[str]) -> None:
    """Write the graph of a default session, with its weights and their packed forms beside it."""
    config = {
        "session.optimized_model_external_initializers_file_name": data_name,
        "session.optimized_model_external_initializers_min_size_in_bytes": "1024",
        "session.save_external_prepacked_constant_initializers": "1",
        "session.save_model_format": "ONNX",
    }
    _load_and_save(model, target, libraries, config, optimize=True)


def _load_and_save(
    model: Path,
    target: Path,
    libraries: Sequence[str],
    config: Mapping[str, str],
    *,
    optimize: bool,
) -> None:
    options = _options(optimize=optimize)
    options.optimized_model_filepath = os.fsencode(target)
    options.add_session_config_entry("session.load_model_format", "ONNX")  # whatever its name
    for key, value in config.items():
        options.add_session_config_entry(key, value)

    # ONNX Runtime's errors share no base class.
    for library in libraries:
        try:
            options.register_custom_ops_library(os.fsencode(library))
        except Exception as error:
            reason = " ".join(str(error).split())
            raise InputError(
                f"ONNX Runtime cannot use the custom-op library {library} ({reason}); "
                "give one that is built for this runtime and machine"
            ) from None
    try:
        _session(_RawPath(model), options)
    except Exception as error:
        raise SaveError from error


@cache
def _cast_session() -> Any:  # onnxruntime has no type annotations
    return _session(onnx.parser.parse_model(_CAST_MODEL).SerializeToString(), _options())


def _session(model: bytes | _RawPath, options: Any) -> Any:
    return _onnxruntime().InferenceSession(model, options, _PROVIDERS, enable_fallback=False)


def _options(*, optimize: bool = False) -> Any:
    ort = _onnxruntime()
    options = ort.SessionOptions()
    options.log_severity_level = _FATAL_ONLY
    options.intra_op_num_threads = 1
    if not optimize:
        options.graph_optimization_level = ort.GraphOptimizationLevel.ORT_DISABLE_ALL
    return options


@cache
def _onnxruntime() -> ModuleType:
    """The module, with telemetry off. It is slow to import, and most commands never need it."""
    # The variable is read at the import. The call covers a program that has imported it already.
    os.environ["ORT_DISABLE_TELEMETRY"] = "1"
    import onnxruntime

    onnxruntime.disable_telemetry_events()
    module: ModuleType = onnxruntime
    return module
