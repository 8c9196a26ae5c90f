"""Each node's normal form, and whether B may run a node that A does not have."""

from __future__ import annotations

from collections.abc import Callable

import numpy as np
import onnx_ir as ir
from numpy.typing import NDArray

from onnx_preflight.analysis import (
    FLOAT_BITS,
    INTEGER_RANGES,
    at_least,
)
from onnx_preflight.graph import is_op
from onnx_preflight.ops import REDUCTIONS, is_given
from onnx_preflight.proof.op_forms import (
    elementwise_forms,
    layer_forms,
    layout_forms,
    selection_forms,
    sequence_forms,
    value_forms,
)
from onnx_preflight.proof.steps import Application, NormalForm, ProofStep, Safety, runs_if
from onnx_preflight.proof.terms import Head, Term
from onnx_preflight.targets import ignores_order

# To let the proof see through another exact rewrite, give its op a form here.
_FORMS: dict[str, Callable[[ProofStep], NormalForm | None]] = {
    **dict.fromkeys(("Add", "Div", "Mul", "Sub"), layout_forms.arithmetic),
    **dict.fromkeys(REDUCTIONS, layer_forms.reduction),
    "Cast": value_forms.cast,
    "CastLike": value_forms.cast,
    "Concat": layout_forms.concat,
    "ConcatFromSequence": sequence_forms.concat,
    "Conv": layer_forms.conv,
    "Dropout": value_forms.dropout,
    "Expand": layout_forms.expand,
    "Flatten": layout_forms.regroup,
    "Gather": selection_forms.gather,
    "Identity": value_forms.identity,
    "LSTM": layer_forms.lstm,
    "Less": value_forms.less,
    "Pad": selection_forms.pad,
    "Reshape": layout_forms.reshape,
    "STFT": layout_forms.stft,
    "SequenceAt": sequence_forms.item,
    "SequenceConstruct": sequence_forms.construct,
    "SequenceErase": sequence_forms.erase,
    "SequenceInsert": sequence_forms.insert,
    "Slice": selection_forms.slice_,
    "Softmax": layer_forms.softmax,
    "Split": sequence_forms.split,
    "SplitToSequence": sequence_forms.split_to_sequence,
    "Squeeze": layout_forms.regroup,
    "Tile": layout_forms.tile,
    "Transpose": layout_forms.transpose,
    "Unsqueeze": layout_forms.regroup,
}
# These fail on no values, so they run wherever their operands broadcast.
_ELEMENTWISE = frozenset({"Add", "Sub", "Mul", "Min", "Max", "Equal", "Less", "Greater", "Where"})


def form_of(step: ProofStep) -> NormalForm:
    """The normal form of a node's first output."""
    node = step.node
    as_written = Application(step.head, step.operands)
    if node.domain != "" or step.operand(0) is None:
        return NormalForm(as_written, Safety.UNPROVEN)
    rule = _FORMS.get(node.op_type)
    form = (rule and rule(step)) or NormalForm(as_written, Safety.UNPROVEN)
    if isinstance(form.value, Application) and (array := _evaluated(step)) is not None:
        contents = step.table.computed.as_constant(array)
        return NormalForm(contents or form.value, runs_if(not step.inference.requirements))
    if isinstance(form.value, Application) and ignores_order(node, step.result):
        form = elementwise_forms.unchanged(step) or elementwise_forms.before_transpose(
            step, form.value
        )
    if form.runs is not Safety.ALWAYS and _cannot_fail(step):
        return form._replace(runs=Safety.ALWAYS)
    return form


def later_output(step: ProofStep, index: int) -> Term | Application:
    """The normal form of any output but the first."""
    is_split = is_op(step.node, "Split") and step.operand(0) is not None
    part = sequence_forms.split_part(step, index) if is_split else None
    head = layer_forms.lstm_head(step) if is_op(step.node, "LSTM") else step.head
    return part or Application(Head(head.kind, (head.details, index)), step.operands)


def _evaluated(step: ProofStep) -> NDArray[np.generic] | None:
    """The result of a node that works on constants."""
    if not step.table.computed.has_all(step.read_operands):
        return None
    result = step.result
    if result.dtype in INTEGER_RANGES and result.elements is not None:
        return None  # its elements name it already
    # The analysis follows a few floats too, but not the sign of a zero.
    if result.dtype in FLOAT_BITS and result.constant and all(result.constant):
        assert result.dtype is not None
        return np.array(result.constant, result.dtype.numpy()).reshape(result.dims or ())
    return step.array


def _cannot_fail(step: ProofStep) -> bool:
    op = step.node.op_type
    if op in ("Shape", "Size"):
        return step.data.fact.container is None
    if op == "Cast":
        return step.data.fact.dtype not in (None, ir.DataType.STRING)
    if op == "ReduceSum" and not is_given(step.node, "axes"):
        return True
    if op in ("Div", "Mod"):
        divisor = step.operand(1)
        divisors = divisor and divisor.fact.elements
        if not divisors or divisor is None or divisor.fact.dtype not in INTEGER_RANGES:
            return False
        if not all(at_least(each, 1) for each in divisors):
            return False
    if op in _ELEMENTWISE:
        return step.result.dims is not None and not step.inference.requirements
    if op == "Range":
        return step.is_determined
    # The analysis has carried the node out, on expressions that stand for every size.
    return step.result.elements is not None and step.is_determined
