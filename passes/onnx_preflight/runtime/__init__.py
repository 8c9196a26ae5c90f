"""ONNX Runtime: its sessions, and the worker process that models run in."""

from onnx_preflight.runtime.client import Runtime
from onnx_preflight.runtime.driven import DrivenRuntime, ReleaseRuntime
from onnx_preflight.runtime.failures import (
    FailureKind,
    MachineError,
    RunError,
    node_and_cause,
    using_scratch,
)
from onnx_preflight.runtime.in_process import (
    SaveError,
    cast_to_float,
    describe_build,
    has_kernel,
    run_constant_node,
    save_as_ort,
    save_prepacked,
)
from onnx_preflight.runtime.settings import Libraries, Mode, Settings
from onnx_preflight.runtime.wire import Feed, Port, Ports, Results, Summary, Tiled

__all__ = [
    "DrivenRuntime",
    "FailureKind",
    "Feed",
    "Libraries",
    "MachineError",
    "Mode",
    "Port",
    "Ports",
    "ReleaseRuntime",
    "Results",
    "RunError",
    "Runtime",
    "SaveError",
    "Settings",
    "Summary",
    "Tiled",
    "cast_to_float",
    "describe_build",
    "has_kernel",
    "node_and_cause",
    "run_constant_node",
    "save_as_ort",
    "save_prepacked",
    "using_scratch",
]
