"""ONNX Runtime: its sessions, and the worker process that models run in."""

from onnx_preflight.runtime.process import Feed, Libraries, Mode, RunError, Runtime, Settings

__all__ = ["Feed", "Libraries", "Mode", "RunError", "Runtime", "Settings"]
