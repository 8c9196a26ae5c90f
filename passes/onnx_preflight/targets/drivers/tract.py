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
        return [_array(tensor) for tensor in runnable.run([feed[name] for name in order])]

    return run


def _array(tensor: Any) -> Any:
    """None for a size: tract keeps it symbolic, and its binding cannot read it."""
    try:
        return tensor.to_numpy()
    except tract.TractError as error:
        if "TDim" in str(error):
            return None
        raise
