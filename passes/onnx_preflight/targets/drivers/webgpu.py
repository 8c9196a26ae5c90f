"""Run a model in onnxruntime-web on WebGPU, in a headless Chromium."""

from onnx_preflight.targets.drivers.onnxruntime_web import Runner
from onnx_preflight.targets.hosts import CHROMIUM

_runner = Runner(CHROMIUM, provider="webgpu")
start, load = _runner.start, _runner.load
