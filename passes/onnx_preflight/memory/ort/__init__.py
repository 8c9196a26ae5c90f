"""A model of ONNX Runtime on an x86-64 CPU through its load and three runs.

1. Weights are mapped or copied as their layout demands. Casts of weights are folded, and MatMul,
   Conv and recurrent weights are prepacked.
2. The graph is changed as the optimizer would: constants folded, quantized ops (QDQ), GELU and
   biases fused, convolutions put in blocked layout, and fp16 ops widened. Other
   fusions are left out.
3. Nodes run in the runtime's depth-first order, with its rules for reusing a buffer and for
   working in place, and with the kernels' scratch memory.
4. The allocations are played three times against models of its arena and of glibc's allocator,
   which decide how many pages are resident.
"""

from onnx_preflight.memory.ort.known_shapes import note_known_shapes
from onnx_preflight.memory.ort.session import Options, OrtMemory, Session

__all__ = ["Options", "OrtMemory", "Session", "note_known_shapes"]
