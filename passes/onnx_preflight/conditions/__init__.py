"""What a model is specialized to: values for inputs, frozen defaults, and a choice of outputs."""

from onnx_preflight.conditions.condition import (
    Condition,
    InputValues,
    as_tensor,
    find_input,
    fix_inputs,
    input_value,
    same_value,
    settable_inputs,
    show_value,
    with_values,
)
from onnx_preflight.conditions.outputs import (
    AxisPart,
    OutputChoice,
    choose_output,
    find_outputs,
    output_candidates,
    parts_taken,
    record_part,
    split_outputs,
)

__all__ = [
    "AxisPart",
    "Condition",
    "InputValues",
    "OutputChoice",
    "as_tensor",
    "choose_output",
    "find_input",
    "find_outputs",
    "fix_inputs",
    "input_value",
    "output_candidates",
    "parts_taken",
    "record_part",
    "same_value",
    "settable_inputs",
    "show_value",
    "split_outputs",
    "with_values",
]
