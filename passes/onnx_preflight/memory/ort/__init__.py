"""A model of ONNX Runtime on an x86-64 CPU with default options, from load to the first result.

The graph is rewritten as its optimizer would, ordered and given buffers as its planner would,
and then played against models of its arena and of the C allocator.
"""

from onnx_preflight.memory.ort.kernels import unmodelled_ops
from onnx_preflight.memory.ort.session import OrtMemory, Session

__all__ = ["OrtMemory", "Session", "unmodelled_ops"]
