"""Run a model in tract, with its dims left symbolic."""

import os
from collections.abc import Callable
from typing import Any

import tract

os.environ["RUST_BACKTRACE"] = "0"  # or each message ends in one


def load(path: str, inputs: list[str], outputs: list[str]) -> Callable[[dict[str, Any]], list[Any]]:
    model = tract.onnx().load(path).into_model()
    order = [model.input_name(index) for index in range(model.input_count())]
    runnable = model.into_runnable()

    def run(feed: dict[str, Any]) -> list[Any]:
        return [tensor.to_numpy() for tensor in runnable.run([feed[name] for name in order])]

    return run
