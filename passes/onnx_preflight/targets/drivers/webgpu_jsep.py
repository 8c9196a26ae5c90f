"""Run a model in JSEP, the WebGPU backend of `onnxruntime-web`, in a headless Chromium."""

from onnx_preflight.targets.drivers.onnxruntime_web import JSEP_BUILD, Runner
from onnx_preflight.targets.hosts import CHROMIUM

_runner = Runner(CHROMIUM, provider="webgpu", build=JSEP_BUILD)
start, load = _runner.start, _runner.load
