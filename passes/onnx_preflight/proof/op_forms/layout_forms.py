"""Normal forms of the ops that rearrange a tensor. None leaves a node as the op that it is."""

from __future__ import annotations

import math
from collections.abc import Sequence

from onnx_preflight.analysis import INTEGER_RANGES, Int, at_least, equal, target_dims
from onnx_preflight.ops import permutation, reshape_operands
from onnx_preflight.proof.contents import Contents
from onnx_preflight.proof.steps import Application, NormalForm, ProofStep, Safety, runs_if
from onnx_preflight.proof.terms import Head, Term

RESHAPE, TRANSPOSE, CONCAT = "reshape", "transpose", "concat"
_FITS = "fits"  # a key for what a Reshape that ran has shown
_MOST_RESHAPES = 16  # of one tensor, that a Reshape is held against


def reshape(step: ProofStep) -> NormalForm | None:
    """A Reshape is its source in the dims that it gives, whatever its target says.

    If the source is known to fit dims that agree with the target everywhere but at its -1, those
    are the result: `[0, -1, 4]` on `[B, T, 8]` is the `[B, 2*T, 4]` that A got from a Concat.
    """
    wanted = step.read(lambda call: target_dims(call, call.fact().dims or ()))
    root = _unreshaped(step.data)
    if wanted is not None and not _divides_safely(wanted):
        # It may fail, unless a Reshape of the same elements to the same target has run.
        given = tuple(None if dim is None else step.sizes.canonical(dim) for dim in wanted)
        _, copies_zeros = reshape_operands(step.inference.call)
        key = _FITS, root, given, copies_zeros
        has_run = bool(step.scope.get(key))
        step.scope.put(key, root)
        return _in_result_dims(step, runs_if(has_run))
    if wanted is not None:
        for known in (root, *step.scope.get((RESHAPE, root))[-_MOST_RESHAPES:]):
            if agrees(wanted, known.fact.dims):
                return NormalForm(known)
    return _in_result_dims(step, runs_if(wanted is not None and step.is_determined))


def regroup(step: ProofStep) -> NormalForm | None:
    """Flatten, Squeeze and Unsqueeze are Reshapes."""
    return _in_result_dims(step, runs_if(step.is_determined))


def expand(step: ProofStep) -> NormalForm | None:
    """An Expand is its source in the dims that it gives."""
    before, after, target = step.data.fact.dims, step.result.dims, step.vector(1)
    if before is None or after is None:
        return None
    # Each entry must keep its dim or name the result's: `[K]` against a dim of 5 may fail.
    harmless = target is not None and all(
        entry == 1 or equal(entry, dim) for entry, dim in zip(reversed(target), reversed(after))
    )
    if agrees((1,) * (len(after) - len(before)) + before, after):
        return _in_result_dims(step, runs_if(harmless))
    head = Head("expand", step.sizes.all_canonical(after))
    runs = runs_if(step.is_determined, Safety.IF_A_COMPUTES_IT) if harmless else Safety.UNPROVEN
    return NormalForm(Application(head, (step.data,)), runs)


def tile(step: ProofStep) -> NormalForm | None:
    before, after = step.data.fact.dims, step.result.dims
    if before is None or not agrees(before, after):
        return None
    return NormalForm(step.data, runs_if(step.vector(1) == (1,) * len(before)))


def arithmetic(step: ProofStep) -> NormalForm | None:
    """A first operand of one element is a scalar, unless it gives the result its rank.

    An integer plus a scalar zero is that integer.
    """
    first, second = step.data, step.operand(1)
    if step.node.op_type == "Add" and second is not None and second.fact.dims == ():
        if second.fact.dtype in INTEGER_RANGES and second.fact.constant == (0,):
            return NormalForm(first)
    if second is None or first.fact.count != 1 or not first.fact.dims:
        return None
    if not 2 <= len(first.fact.dims) <= len(second.fact.dims or ()):
        return None
    flat = reshaped(step, first, ())
    if isinstance(flat, Application):
        return None
    scalar = step.table.constant(flat) if isinstance(flat, Contents) else flat
    return NormalForm(Application(step.head, (scalar, second)), Safety.IF_A_COMPUTES_IT)


def stft(step: ProofStep) -> NormalForm | None:
    """A real signal is the same with or without a last axis of 1."""
    dims = step.data.fact.dims
    if dims is None or len(dims) != 3 or dims[2] != 1:
        return None
    flat = reshaped(step, step.data, dims[:2])
    signal = step.scope.find(flat[:2]) if isinstance(flat, Application) else flat
    known = signal and step.scope.find((step.head, (signal, *step.operands[1:])))
    return NormalForm(known) if isinstance(known, Term) else None


def transpose(step: ProofStep) -> NormalForm | None:
    dims, perm = step.data.fact.dims, step.read(permutation)
    if perm is None:
        return None
    runs = runs_if(dims is not None, Safety.IF_A_COMPUTES_IT)
    return transposed(step, step.data, perm)._replace(runs=runs)


def transposed(step: ProofStep, source: Term, perm: tuple[int, ...]) -> NormalForm:
    """Two Transposes are one, and one that moves only dims of 1 is a Reshape."""
    inner, inner_perm = source.source_of(TRANSPOSE), source.head.details
    if inner is not None and isinstance(inner_perm, tuple) and len(inner_perm) == len(perm):
        source, perm = inner, tuple(inner_perm[axis] for axis in perm)
    if list(perm) == sorted(perm):
        return NormalForm(source)
    if dims := source.fact.dims:
        moved = [axis for axis in perm if dims[axis] != 1]
        if moved == sorted(moved):
            return NormalForm(reshaped(step, source, tuple(dims[axis] for axis in perm)))
    if source.contents is not None and source.contents.is_array:
        return NormalForm(source.contents.transposed(perm))
    return NormalForm(Application(Head(TRANSPOSE, perm), (source,)))


def concat(step: ProofStep) -> NormalForm | None:
    """A Concat is the list of its parts, with nested ones spliced in and empty ones left out."""
    if len(step.operands) == 1:
        return NormalForm(step.data, runs_if(step.is_determined))
    dims, axis = step.result.dims, step.node.attributes.get_int("axis")
    if not dims or axis is None or not -len(dims) <= axis < len(dims):
        return None
    axis %= len(dims)
    head = Head(CONCAT, axis)
    off_axis = [None if other == axis else dim for other, dim in enumerate(dims)]
    parts: list[Term | None] = []
    for part in step.operands:
        # With empty operands of other dims, ONNX Runtime's result depends on the grouping.
        if part is None or part.fact.dims is None or not agrees(off_axis, part.fact.dims):
            return None
        if part.fact.dims[axis] != 0:
            parts += part.operands if part.head == head else [part]
    if len(parts) == 1 and parts[0] is not None:
        return NormalForm(parts[0])
    return NormalForm(Application(head, tuple(parts))) if parts else None


def _divides_safely(wanted: Sequence[Int | None]) -> bool:
    """A -1 is the count over the other dims, so none of them may be 0."""
    given = [dim for dim in wanted if dim is not None]
    return len(given) == len(wanted) or all(at_least(dim, 1) for dim in given)


def _in_result_dims(step: ProofStep, runs: Safety) -> NormalForm | None:
    dims = step.result.dims
    return None if dims is None else NormalForm(reshaped(step, step.data, dims), runs)


def reshaped(step: ProofStep, source: Term, dims: tuple[Int, ...]) -> Term | Contents | Application:
    root = _unreshaped(source)
    if agrees(dims, root.fact.dims):
        return root
    static = [dim for dim in dims if isinstance(dim, int)]
    if root.contents is not None and len(static) == len(dims):
        if math.prod(static) == root.contents.size:
            return root.contents.reshaped(static)
    return Application(Head(RESHAPE, step.sizes.all_canonical(dims)), (root,))


def _unreshaped(term: Term) -> Term:
    return term.source_of(RESHAPE) or term


def agrees(wanted: Sequence[Int | None], dims: Sequence[Int] | None) -> bool:
    """Whether the dims are the wanted ones, where None is any."""
    if dims is None or len(wanted) != len(dims):
        return False
    return all(want is None or equal(want, dim) for want, dim in zip(wanted, dims))
