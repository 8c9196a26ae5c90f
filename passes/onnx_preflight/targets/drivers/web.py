"""Run a model in onnxruntime-web on WebAssembly, under Node."""

from onnx_preflight.targets.drivers.onnxruntime_web import Runner
from onnx_preflight.targets.hosts import NODE

_runner = Runner(NODE, provider="wasm")
start, load = _runner.start, _runner.load
