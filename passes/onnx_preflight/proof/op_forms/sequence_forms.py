"""Normal forms of Split and of sequences: a part is a Slice, and a sequence is a list of terms."""

from __future__ import annotations

from collections.abc import Hashable, Sequence
from dataclasses import replace
from itertools import accumulate

import numpy as np
import onnx_ir as ir

from onnx_preflight.analysis import Fact, Int, SliceBound
from onnx_preflight.proof.op_forms import layout_forms, selection_forms
from onnx_preflight.proof.steps import Application, NormalForm, ProofStep, Safety, runs_if
from onnx_preflight.proof.terms import Head, Term

_LIST, _CHUNKS, _ROWS = "list", "chunks", "rows"


def split(step: ProofStep) -> NormalForm | None:
    """The first part. A Split runs if A has cut the same tensor into parts of these lengths."""
    cut = _axis_and_lengths(step, step.inference.outputs)
    if cut is None:
        return None
    given = step.read(lambda call: call.vector("split"))
    is_stated = given is not None and len(given) == len(step.node.outputs)
    key = _cut_key(step, *cut)
    runs = runs_if(is_stated and bool(step.scope.get(key)))
    step.scope.put(key, step.data)
    return NormalForm(_part(step, *cut, 0), runs)


def split_part(step: ProofStep, index: int) -> Term | Application | None:
    cut = _axis_and_lengths(step, step.inference.outputs)
    return None if cut is None else _part(step, *cut, index)


def split_to_sequence(step: ProofStep) -> NormalForm | None:
    """The list of its parts. If their number varies, a term from which `item` can make each."""
    items, dims = step.result.items, step.data.fact.dims
    axis = step.read(lambda call: call.axis(len(call.shape())))
    keeps_axis = step.read(lambda call: call.flag("keepdims", True))
    if dims is None or axis is None or keeps_axis is None:
        return None
    if not keeps_axis:
        if len(step.operands) > 1:
            return None
        if items is None:
            return _unproven(Head(_ROWS, axis), [step.data])
        rows = [step.term(_row(step, step.data, axis, i), fact) for i, fact in enumerate(items)]
        return _unproven(Head(_LIST), rows)
    if items is None:
        chunk = step.read(lambda call: call.size(1) if call.has(1) else 1)
        given = step.operand(1)
        if chunk is None or (given is not None and given.fact.dims != ()):
            return None
        return _unproven(Head(_CHUNKS, (axis, step.sizes.canonical(chunk))), [step.data])
    if (cut := _axis_and_lengths(step, items)) is None:
        return None
    step.scope.put(_cut_key(step, *cut), step.data)
    parts = [step.term(_part(step, *cut, i), fact) for i, fact in enumerate(items)]
    return _unproven(Head(_LIST), parts)


def construct(step: ProofStep) -> NormalForm | None:
    return _unproven(Head(_LIST), step.operands)


def insert(step: ProofStep) -> NormalForm | None:
    items = _items(step.data)
    if items is None or (place := _place(step, 2, len(items))) is None:
        return None
    return _unproven(Head(_LIST), [*items[:place], step.operand(1), *items[place:]])


def erase(step: ProofStep) -> NormalForm | None:
    items, place = _items(step.data), _place(step, 1, -1)
    if items is None or place is None or not -len(items) <= place < len(items):
        return None
    del items[place]
    return _unproven(Head(_LIST), items)


def item(step: ProofStep) -> NormalForm | None:
    """SequenceAt."""
    sequence, place = step.data, _place(step, 1, 0)
    if place is None:
        return None
    if items := _items(sequence):
        found = items[place] if -len(items) <= place < len(items) else None
        return None if found is None else NormalForm(found, Safety.UNPROVEN)
    data, details = sequence.source_of(_ROWS) or sequence.source_of(_CHUNKS), sequence.head.details
    if data is None or place < 0:
        return None
    if isinstance(details, int):
        return NormalForm(_row(step, data, details, place), Safety.UNPROVEN)
    assert isinstance(details, tuple)
    axis, chunk = details
    bound = SliceBound(axis, place * chunk, (place + 1) * chunk, 1)
    part, dims = selection_forms.sliced_by(step, data, [bound]).value, list(data.fact.dims or ())
    if isinstance(part, Application) and (length := bound.length(dims[axis])) is not None:
        dims[axis] = length  # which the analysis does not know
        part = part._replace(fact=Fact(data.fact.dtype, tuple(dims)))
    return NormalForm(part, Safety.UNPROVEN)


def concat(step: ProofStep) -> NormalForm | None:
    """ConcatFromSequence is a Concat, and with `new_axis` one of items that have that axis."""
    items, dims = _items(step.data), step.result.dims
    is_stack = step.read(lambda call: call.flag("new_axis"))
    if not items or not dims or is_stack is None:
        return None
    if is_stack:
        axis = step.read(lambda call: call.axis(len(dims)))
        if axis is None or not all(each and each.fact.dims is not None for each in items):
            return None
        items = [each and _with_axis(step, each, axis) for each in items]
    form = layout_forms.concat(replace(step, operands=tuple(items)))
    return form and form._replace(runs=Safety.UNPROVEN)


def _unproven(head: Head, operands: Sequence[Term | None]) -> NormalForm | None:
    """No rewrite adds a sequence op, so only one that A has too is known to run."""
    return NormalForm(Application(head, tuple(operands)), Safety.UNPROVEN) if operands else None


def _items(sequence: Term) -> list[Term | None] | None:
    return list(sequence.operands) if sequence.head.kind in (_LIST, "SequenceEmpty") else None


def _place(step: ProofStep, index: int, default: int) -> int | None:
    place = step.read(lambda call: call.size(index) if call.has(index) else default)
    return place if isinstance(place, int) else None


def _axis_and_lengths(step: ProofStep, parts: Sequence[Fact]) -> tuple[int, list[Int]] | None:
    axis = step.read(lambda call: call.axis(len(call.shape())))
    if axis is None or step.data.fact.dims is None or any(part.dims is None for part in parts):
        return None
    return axis, [(part.dims or ())[axis] for part in parts]


def _cut_key(step: ProofStep, axis: int, lengths: Sequence[Int]) -> Hashable:
    return "is cut", step.data, axis, step.sizes.all_canonical(lengths)


def _part(step: ProofStep, axis: int, lengths: Sequence[Int], index: int) -> Term | Application:
    edges = [0, *accumulate(lengths[:-1]), (step.data.fact.dims or ())[axis]]
    bound = SliceBound(axis, edges[index], edges[index + 1], 1)
    value = selection_forms.sliced_by(step, step.data, [bound]).value
    assert isinstance(value, Term | Application)
    return value


def _row(step: ProofStep, data: Term, axis: int, index: int) -> Application:
    """A Gather at an index that A has shown to be in range."""
    indices = step.table.stored(ir.Tensor(np.array(index, np.int64)))
    dim = step.sizes.canonical((data.fact.dims or ())[axis])
    step.scope.put((selection_forms.IN_RANGE, indices, dim), indices)
    return Application(Head(selection_forms.GATHER, axis), (data, indices))


def _with_axis(step: ProofStep, term: Term, axis: int) -> Term:
    dims = term.fact.dims or ()
    wider = (*dims[:axis], 1, *dims[axis:])
    return step.term(layout_forms.reshaped(step, term, wider), term.fact._replace(dims=wider))
