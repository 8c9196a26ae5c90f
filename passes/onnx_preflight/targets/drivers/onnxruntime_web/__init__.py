"""Run models in the user's own onnxruntime-web, under Node or in Chromium.

Both run `runner.mjs`, which asks a server on the loopback address for its commands and files.
"""

from onnx_preflight.targets.drivers.onnxruntime_web.runner import JSEP_BUILD, NATIVE_BUILD, Runner

__all__ = ["JSEP_BUILD", "NATIVE_BUILD", "Runner"]
