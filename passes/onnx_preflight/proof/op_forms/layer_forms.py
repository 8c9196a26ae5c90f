"""Normal forms of Conv, LSTM, Softmax and the reductions."""

from __future__ import annotations

import math
from collections.abc import Hashable, Iterator

import onnx_ir as ir

from onnx_preflight.analysis import Fact, conv_defaults
from onnx_preflight.proof.contents import Contents
from onnx_preflight.proof.op_forms.layout_forms import CONCAT, reshaped
from onnx_preflight.proof.op_forms.selection_forms import SPARE_CHANNEL
from onnx_preflight.proof.signatures import Signature
from onnx_preflight.proof.steps import Application, NormalForm, ProofStep, Safety
from onnx_preflight.proof.terms import Head, Term
from onnx_preflight.storage import Chunk


def conv(step: ProofStep) -> NormalForm | None:
    """A Conv is the same whether or not it states its defaults, and the shape of its weights.

    With one filter more than a Conv that A has, it is that Conv's result and one channel more.
    """
    weights = step.operand(1)
    if weights is None or weights.fact.dims is None:
        return None
    defaults = conv_defaults(weights.fact.dims, step.node.attributes.get_string("auto_pad"))
    head = _without(step, {(name, (ir.AttributeType.INTS, x)) for name, x in defaults.items()})
    if not step.scope.get((head, step.operands)) and (known := _with_a_filter_less(step, head)):
        return NormalForm(Application(Head(SPARE_CHANNEL), (known, *step.operands[1:])))
    step.scope.put((head, step.data), step.data)
    return NormalForm(Application(head, step.operands), Safety.IF_A_COMPUTES_IT)


def _with_a_filter_less(step: ProofStep, head: Head) -> Term | None:
    # Reading the weights is costly, so first ask whether A has such a Conv of this input at all.
    if step.node.attributes.get_int("group", 1) != 1 or not step.scope.get((head, step.data)):
        return None
    shorter = [_without_last_row(step, term) for term in step.operands[1:]]
    return None if None in shorter else step.scope.find((head, (step.data, *shorter)))


def _without_last_row(step: ProofStep, term: Term | None) -> Term | None:
    if term is not None and term.head == Head(CONCAT, 0) and len(term.operands) == 2:
        first, last = term.operands
        return first if last is not None and (last.fact.dims or (0,))[0] == 1 else None
    whole = None if term is None else term.contents
    if whole is None or not whole.is_array or not whole.dims or whole.dims[0] < 2:
        return None
    dims = (whole.dims[0] - 1, *whole.dims[1:])

    def chunks() -> Iterator[Chunk]:
        left = math.prod(dims) * int(whole.dtype.itemsize)
        for chunk in whole.chunks():
            if left > 0:
                yield chunk[:left]
            left -= len(chunk)

    return step.table.constant(Contents(whole.dtype, dims, chunks))


def lstm(step: ProofStep) -> NormalForm:
    return NormalForm(Application(lstm_head(step), step.operands), Safety.IF_A_COMPUTES_IT)


def lstm_head(step: ProofStep) -> Head:
    """Which outputs an LSTM is asked for changes none of them."""
    return Head(step.head.kind, _signature(step)._replace(outputs=()))


def reduction(step: ProofStep) -> NormalForm | None:
    """`noop_with_empty_axes` means nothing where there are axes."""
    if not step.vector(1):
        return None
    head = _without(step, {("noop_with_empty_axes", (ir.AttributeType.INT, x)) for x in (0, 1)})
    return NormalForm(Application(head, step.operands), Safety.IF_A_COMPUTES_IT)


def softmax(step: ProofStep) -> NormalForm | None:
    """Before opset 13, it is that of the rows of the matrix into which the axis cuts the data."""
    dims, axis = step.data.fact.dims, step.read(lambda call: call.axis(len(call.shape()), 1))
    if _signature(step).version >= 13 or dims is None or axis is None:
        return None
    flat = (math.prod(dims[:axis]), math.prod(dims[axis:]))
    fact = Fact(step.data.fact.dtype, flat)
    rows = Application(Head("softmax of rows"), (step.term(reshaped(step, step.data, flat), fact),))
    if flat == dims:
        return NormalForm(rows, Safety.IF_A_COMPUTES_IT)
    return NormalForm(reshaped(step, step.term(rows, fact), dims), Safety.IF_A_COMPUTES_IT)


def _signature(step: ProofStep) -> Signature:
    assert isinstance(step.head.details, Signature)
    return step.head.details


def _without(step: ProofStep, idle: set[tuple[str, Hashable]]) -> Head:
    """The node's head without the attributes that change nothing."""
    stated = tuple(entry for entry in _signature(step).attributes if entry not in idle)
    return Head(step.head.kind, _signature(step)._replace(attributes=stated))
