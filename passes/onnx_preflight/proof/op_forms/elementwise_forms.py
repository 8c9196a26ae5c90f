"""Normal forms of elementwise float math. None leaves a node in the form that it has."""

from __future__ import annotations

from onnx_preflight.proof.op_forms.layout_forms import TRANSPOSE, agrees, reshaped, transposed
from onnx_preflight.proof.steps import Application, NormalForm, ProofStep, Safety, runs_if
from onnx_preflight.proof.terms import Term
from onnx_preflight.targets import MAX_OPERAND_ELEMENTS, is_neutral, may_be_neutral


def unchanged(step: ProofStep) -> NormalForm | None:
    """`x * 1` and its like are `x`, unless the constant makes the result larger."""
    for index, (constant, other) in enumerate(zip(step.operands, step.operands[::-1])):
        if constant is None or other is None or constant.contents is None:
            continue
        if not may_be_neutral(step.node, index, constant.fact):
            continue
        keeps_dims = step.result.dims is not None and agrees(step.result.dims, other.fact.dims)
        if keeps_dims and is_neutral(step.node, index, constant.contents.array()):
            return NormalForm(other, runs_if(not step.inference.requirements))
    return None


def before_transpose(step: ProofStep, applied: Application) -> NormalForm:
    """An op that ignores the order of its elements is done first, and a Transpose after it.

    The layout is that of the first computed operand that is not broadcast: `Add(T(x), y)` is
    `T(Add(x, U(y)))`, where `U` undoes `T`.
    """
    as_it_is = NormalForm(applied, Safety.IF_A_COMPUTES_IT)
    dims, operands = step.result.dims or (), [term for term in applied.operands if term]
    leading = next((t for t in operands if not t.contents and agrees(dims, t.fact.dims)), None)
    if leading is None or leading.head.kind != TRANSPOSE or not all(map(_can_move, operands)):
        return as_it_is
    perm = leading.head.details
    assert isinstance(perm, tuple)
    undo = tuple(map(perm.index, range(len(perm))))
    moved = tuple(term and _moved(step, term, undo) for term in applied.operands)
    fact = step.result._replace(dims=tuple(dims[axis] for axis in undo), elements=None)
    inner = step.part(applied.head, moved, fact)
    return NormalForm(Application(leading.head, (inner,)), Safety.IF_A_COMPUTES_IT)


def _can_move(term: Term) -> bool:
    is_large = term.contents is not None and term.contents.size > MAX_OPERAND_ELEMENTS
    return term.fact.dims is not None and not is_large


def _moved(step: ProofStep, term: Term, perm: tuple[int, ...]) -> Term:
    """An operand at the full rank, transposed. One element is the same in every layout."""
    if term.fact.count == 1:
        return term
    own = term.fact.dims or ()
    dims = (1,) * (len(perm) - len(own)) + own
    fact = term.fact._replace(dims=dims, elements=None)
    padded = term if own == dims else step.term(reshaped(step, term, dims), fact)
    fact = fact._replace(dims=tuple(dims[axis] for axis in perm))
    return step.term(transposed(step, padded, perm).value, fact)
