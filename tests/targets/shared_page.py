"""The driver of `webgpu`, without a new page for each model."""

from onnx_preflight.targets.drivers.onnxruntime_web import Runner
from onnx_preflight.targets.hosts import CHROMIUM

_runner = Runner(CHROMIUM, provider="webgpu", shares_page=True)
start, load = _runner.start, _runner.load
