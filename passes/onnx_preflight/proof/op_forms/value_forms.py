"""Normal forms of the ops that pass a value on, perhaps in another type."""

from __future__ import annotations

import numpy as np
import onnx_ir as ir

from onnx_preflight.analysis import (
    FLOAT_BITS,
    INTEGER_RANGES,
    NARROW_FLOATS,
    holds_exactly,
)
from onnx_preflight.proof.contents import Contents
from onnx_preflight.proof.op_forms.layout_forms import RESHAPE, TRANSPOSE
from onnx_preflight.proof.op_forms.selection_forms import GATHER
from onnx_preflight.proof.steps import Application, NormalForm, ProofStep, Safety, runs_if
from onnx_preflight.proof.terms import Head, Term

CAST = "cast"
_FLOAT = ir.DataType.FLOAT


def identity(step: ProofStep) -> NormalForm:
    return NormalForm(step.data)


def dropout(step: ProofStep) -> NormalForm | None:
    training = step.operand(2)
    if training is not None and training.fact.constant != (0,):
        return None
    return NormalForm(step.data, runs_if(len(step.node.outputs) == 1 and len(step.operands) == 1))


def cast(step: ProofStep) -> NormalForm | None:
    """Cast and CastLike. Those from and to strings and float8 stay as they are."""
    data, source, target = step.data, step.data.fact.dtype, step.result.dtype
    if source is None or target is None or not (_is_plain(source) and _is_plain(target)):
        return None
    if source == target:
        return NormalForm(data)
    original = data.source_of(CAST)
    if original is not None and original.fact.dtype == target and holds_exactly(source, target):
        return NormalForm(original)
    if source in NARROW_FLOATS and target == _FLOAT and (widened := _widened(step, data)):
        return widened
    return NormalForm(Application(Head(CAST, target), (data,)))


def _widened(step: ProofStep, narrow: Term) -> NormalForm | None:
    """A cast weight is the fp32 weight, and cast rows of a table are rows of the fp32 table."""
    if narrow.contents is not None:
        return NormalForm(narrow.contents.widened())
    moved = narrow.source_of(TRANSPOSE) or narrow.source_of(RESHAPE)
    form = moved and _widened(step, moved)
    if moved and form and isinstance(form.value, Application):
        wide_rows = step.part(*form.value[:2], moved.fact._replace(dtype=_FLOAT))
        return NormalForm(Application(narrow.head, (wide_rows,)))
    table = narrow.source_of(GATHER)
    if table is None or table.contents is None:
        return None
    wide = step.table.constant(table.contents.widened())
    return NormalForm(Application(narrow.head, (wide, *narrow.operands[1:])), Safety.ALWAYS)


def _is_plain(dtype: ir.DataType) -> bool:
    return dtype in INTEGER_RANGES or dtype in FLOAT_BITS or dtype in NARROW_FLOATS


def less(step: ProofStep) -> NormalForm | None:
    """No number is less than itself, and neither is NaN."""
    if step.operands != (step.data, step.data) or step.data.fact.dims != ():
        return None
    return NormalForm(Contents.of(ir.Tensor(np.array(False))))
