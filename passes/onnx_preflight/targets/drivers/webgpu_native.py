"""Run a model in the native WebGPU backend, of `onnxruntime-web/webgpu`, in a headless Chromium."""

from onnx_preflight.targets.drivers.onnxruntime_web import NATIVE_BUILD, Runner
from onnx_preflight.targets.hosts import CHROMIUM

_runner = Runner(CHROMIUM, provider="webgpu", build=NATIVE_BUILD)
start, load = _runner.start, _runner.load
