"""16-bit floats to fp32, with the bits that ONNX Runtime's Cast gives."""

from __future__ import annotations

from functools import cache
from typing import Any

import numpy as np
import onnx.parser
import onnx_ir as ir
from numpy.typing import NDArray

_WORTH_A_SESSION = 1 << 15  # elements


def widen(bits: NDArray[np.uint16], dtype: ir.DataType) -> NDArray[np.float32]:
    """The fp32 values of a flat array of fp16 or bf16 bit patterns."""
    if dtype == ir.DataType.BFLOAT16:
        return np.left_shift(bits, 16, dtype=np.uint32).view(np.float32)
    halves = bits.view(np.float16)
    # NumPy is ten times slower, and keeps a signalling NaN that the runtime may make quiet.
    if bits.size < _WORTH_A_SESSION and not np.any(bits & 0x7FFF > 0x7C00):
        return halves.astype(np.float32)
    floats: NDArray[np.float32] = _cast_session().run(None, {"x": halves})[0]
    return floats


@cache
def _cast_session() -> Any:
    import onnxruntime as ort

    model = onnx.parser.parse_model(
        '<ir_version: 7, opset_import: ["": 13]>'
        "widen (float16[N] x) => (float[N] y) { y = Cast<to=1>(x) }"
    )
    options = ort.SessionOptions()
    options.intra_op_num_threads = 1
    return ort.InferenceSession(model.SerializeToString(), options, ["CPUExecutionProvider"])
