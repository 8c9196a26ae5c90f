"""Fix the values of inputs."""

from __future__ import annotations

import numpy as np
import onnx_ir as ir

from onnx_preflight.conditions import (
    Condition,
    InputValues,
    as_tensor,
    find_input,
    input_value,
    same_value,
    show_value,
)
from onnx_preflight.dims import record_set_sizes
from onnx_preflight.rewrites.specializing.constant_inputs import make_constant
from onnx_preflight.rewrites.support import PassContext, RewritePass


class SetInputsPass(RewritePass):
    """Replace inputs by constants. The model no longer takes them.

    The passes after it in `pipeline(set=...)` then fold the Ifs that they decide, and drop the
    weights of the other branches. A value with which the model is proven to fail is refused, and
    the model stays as it was.

    Args:
        values: Such as `{"sr": 16000}` or `["use_cache_branch=true"]`.
    """

    name = "set-inputs"

    def __init__(self, values: InputValues) -> None:
        super().__init__()
        self._values = Condition.parse(values).values

    def rewrite(self, context: PassContext) -> None:
        model = context.model
        earlier = Condition.of(model).values
        ports = {
            name: find_input(model, name)
            for name, given in self._values.items()
            if not _is_set_to(name, earlier.get(name), given)
        }
        if not ports:
            return
        arrays = {name: input_value(port, self._values[name]) for name, port in ports.items()}
        condition = Condition(arrays)
        tensors = {ports[name]: as_tensor(array, name) for name, array in arrays.items()}
        for name, array in arrays.items():
            record_set_sizes(model, ports[name], array.shape)
        make_constant(context, tensors, str(condition))
        condition.record(model)
        for name, array in arrays.items():
            context.applied(name, f"set to {show_value(array)}, and no longer an input")


def _is_set_to(name: str, earlier: object, given: object) -> bool:
    """An input that an earlier run has set is gone, and asking again is no error."""
    if not isinstance(earlier, np.ndarray):
        return False
    port = ir.val(name, as_tensor(earlier, name).dtype, earlier.shape)
    return same_value(input_value(port, given), earlier)
