"""The driver of this name, without a new page for each model."""

from onnx_preflight.targets.drivers.onnxruntime_web import JSEP_BUILD, Runner
from onnx_preflight.targets.hosts import CHROMIUM

_runner = Runner(CHROMIUM, provider="webgpu", build=JSEP_BUILD, shares_page=True)
start, load = _runner.start, _runner.load
