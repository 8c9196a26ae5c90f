"""onnxruntime-web on WebGPU. A model must be right in both of its backends, JSEP and the native."""

from onnx_preflight.targets.hosts import CHROMIUM
from onnx_preflight.targets.target import DRIVERS, Target
from onnx_preflight.targets.web import WEB, WEB_HAZARDS, external_data_line
from onnx_preflight.targets.webgpu.jsep import JSEP_HAZARDS, behind_transposes
from onnx_preflight.targets.webgpu.kernels import KERNEL_HAZARDS, MAX_OPERANDS
from onnx_preflight.targets.webgpu.native import NATIVE_HAZARDS

WEBGPU = Target(
    name="webgpu",
    title="onnxruntime-web on WebGPU",
    hazards=WEB_HAZARDS + JSEP_HAZARDS + NATIVE_HAZARDS + KERNEL_HAZARDS,
    backends={"JSEP": DRIVERS / "webgpu_jsep.py", "native": DRIVERS / "webgpu_native.py"},
    missing=CHROMIUM.missing,
    release=WEB.release,
    own_ops=("com.microsoft.BiasAdd", "com.microsoft.BiasSplitGelu"),
    data_files_line=external_data_line,
)

__all__ = ["MAX_OPERANDS", "NATIVE_HAZARDS", "WEBGPU", "behind_transposes"]
