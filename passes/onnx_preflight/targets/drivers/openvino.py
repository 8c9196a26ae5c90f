"""Run a model in OpenVINO, on the CPU and in fp32."""

import sys
from collections.abc import Callable
from typing import Any

# Importing OpenVINO reports usage through this package, unless that cannot be imported.
sys.modules["openvino_telemetry"] = None  # type: ignore[assignment]

import openvino  # noqa: E402

_CONFIG = {"INFERENCE_PRECISION_HINT": "f32", "INFERENCE_NUM_THREADS": 1}


def load(path: str, inputs: list[str], outputs: list[str]) -> Callable[[dict[str, Any]], list[Any]]:
    compiled = openvino.Core().compile_model(path, "CPU", _CONFIG)
    used = {name for port in compiled.inputs for name in port.names}

    def run(feed: dict[str, Any]) -> list[Any]:
        results = compiled({name: array for name, array in feed.items() if name in used})
        return [results[port] for port in compiled.outputs]

    return run
