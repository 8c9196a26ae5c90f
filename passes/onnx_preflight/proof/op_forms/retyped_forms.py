"""See through work that B does in another integer type than A."""

from __future__ import annotations

from collections.abc import Iterator

import onnx_ir as ir

from onnx_preflight.analysis import (
    INTEGER_RANGES,
    Fact,
    fits_int32,
    holds_exactly,
    index_operands,
    is_same_in_int32,
    number_operands,
)
from onnx_preflight.proof.op_forms.value_forms import CAST
from onnx_preflight.proof.steps import Application, NormalForm, ProofStep
from onnx_preflight.proof.terms import Head, Term
from onnx_preflight.targets import carried_operands

_INT32, _INT64 = ir.DataType.INT32, ir.DataType.INT64


def other_operands(step: ProofStep) -> Iterator[tuple[Term | None, ...]]:
    """The same numbers as the step's operands have, in the types that A may have them in."""
    numbers, indices = list(number_operands(step.node)), list(index_operands(step.node))
    for positions in dict.fromkeys(map(tuple, (numbers, indices, numbers + indices))):
        wide = {index: _in_int64(step, step.operand(index)) for index in positions}
        if wide and all(wide.values()):
            yield tuple(wide.get(index, term) for index, term in enumerate(step.operands))


def from_twin(step: ProofStep, twin: ProofStep, result: Term) -> NormalForm | None:
    """The form of a step whose twin on `other_operands` is known to run, and to give `result`."""
    changed = [i for i in number_operands(step.node) if step.operand(i) is not twin.operand(i)]
    if not changed or step.node.op_type == "Cast":  # a number is the same from either type
        return NormalForm(result)
    operands = [term.fact for index in changed if (term := twin.operand(index))]
    if not is_same_in_int32(step.node, operands, result.fact):
        return None
    if result.fact.dtype != _INT64:
        return NormalForm(result)
    return NormalForm(
        Application(Head(CAST, _INT32), (result,), result.fact._replace(dtype=_INT32))
    )


def widened(step: ProofStep) -> NormalForm | None:
    """The form of a step that compares or picks integers, which A has in a narrower type."""
    carried = {index: step.operand(index) for index in carried_operands(step.node)}
    sources = (term.source_of(CAST) for term in carried.values() if term is not None)
    narrow = next((source.fact.dtype for source in sources if source is not None), None)
    if narrow is None or narrow not in INTEGER_RANGES:
        return None
    narrowed = {index: term and _narrowed(step, term, narrow) for index, term in carried.items()}
    operands = tuple(narrowed.get(index, term) for index, term in enumerate(step.operands))
    result = step.scope.find(("node", step.head, operands)) if all(narrowed.values()) else None
    if result is None:
        return None
    wide = step.result.dtype
    if result.fact.dtype == wide:
        return NormalForm(result)
    return NormalForm(Application(Head(CAST, wide), (result,), result.fact._replace(dtype=wide)))


def _narrowed(step: ProofStep, term: Term, narrow: ir.DataType) -> Term | None:
    """The term that has the same numbers in a narrower type."""
    if term.fact.dtype not in INTEGER_RANGES or not holds_exactly(term.fact.dtype, narrow):
        return None
    source = term.source_of(CAST)
    if source is not None and source.fact.dtype == narrow:
        return source
    low, high = INTEGER_RANGES[narrow]
    numbers = term.fact.constant
    if numbers is None or term.fact.dims is None or not all(low <= x <= high for x in numbers):
        return None
    return step.table.made(Head(CAST, narrow), (term,), Fact(narrow, term.fact.dims, numbers))


def _in_int64(step: ProofStep, term: Term | None) -> Term | None:
    if term is None or term.fact.dtype != _INT32:
        return None
    if term.fact.elements is not None and term.fact.dims is not None:
        fact = Fact(_INT64, term.fact.dims, term.fact.elements)
        return step.table.made(Head(CAST, _INT64), (term,), fact)
    source = term.source_of(CAST)
    if source is None or not fits_int32(source.fact):
        source = term
    if source.fact.dtype == _INT64:
        return source
    return step.scope.find((Head(CAST, _INT64), (source,)))
