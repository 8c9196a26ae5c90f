"""The working memory of the CPU kernels, on one thread. The figures are measured."""

from onnx_preflight.memory.ort.scratch import einsum, layers, tables  # noqa: F401 (their rules)
from onnx_preflight.memory.ort.scratch.rules import Scratch, scratch_of

__all__ = ["Scratch", "scratch_of"]
