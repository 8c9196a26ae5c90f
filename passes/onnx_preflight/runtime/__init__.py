"""ONNX Runtime: its sessions, and the worker process that models run in."""

from onnx_preflight.runtime.in_process import (
    SaveError,
    cast_to_float,
    describe_build,
    save_as_ort,
    save_prepacked,
)
from onnx_preflight.runtime.process import Feed, Libraries, Mode, RunError, Runtime, Settings

__all__ = [
    "Feed",
    "Libraries",
    "Mode",
    "RunError",
    "Runtime",
    "SaveError",
    "Settings",
    "cast_to_float",
    "describe_build",
    "save_as_ort",
    "save_prepacked",
]
