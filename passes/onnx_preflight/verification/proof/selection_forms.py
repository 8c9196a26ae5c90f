"""Normal forms of the ops that select from a tensor. None leaves a node as the op that it is."""

from __future__ import annotations

from collections.abc import Hashable

import onnx_ir as ir

from onnx_preflight.analysis import MAX_DIM, Fact, Int, Origin, SliceBound, symbol
from onnx_preflight.verification.proof.signatures import Signature
from onnx_preflight.verification.proof.steps import Application, Form, Runs, Step, runs_if
from onnx_preflight.verification.proof.terms import Head, Term

SLICE, GATHER = "slice", "gather"
# Keys for what a node that ran has shown about its operands.
HAS_AXIS, IN_RANGE = "has axis", "in range"


def slice_(step: Step) -> Form | None:
    """A Slice is the first index, the length and the step on each axis that it changes."""
    bounds = _bounds(step)
    if bounds is None:
        return None
    windows: dict[int, Hashable] = {}
    runs = Runs.ALWAYS
    for bound in bounds:
        dim = _dim(step.data, bound.axis)
        if step.data.fact.dims is None and not step.scope.get((HAS_AXIS, step.data, bound.axis)):
            runs = Runs.UNPROVEN
            step.scope.put((HAS_AXIS, step.data, bound.axis), step.data)
        if bound.takes_all(dim):
            continue
        length = bound.length(dim)
        if length is not None:
            windows[bound.axis] = step.sizes.all_canonical((bound.first(dim), length, bound.step))
            continue
        # What it selects is not known, so only the same bounds select the same.
        windows[bound.axis] = "as written", step.sizes.all_canonical(bound[1:])
        runs = Runs.IF_A_COMPUTES_IT if runs is Runs.ALWAYS else runs
    if not windows:
        return Form(step.data, runs)
    return Form(Application(Head(SLICE, tuple(sorted(windows.items()))), (step.data,)), runs)


def gather(step: Step) -> Form | None:
    indices = step.operand(1)
    if indices is None:
        return None
    return _dim_of_unranked(step, indices) or _strided(step, indices) or _lookup(step, indices)


def _lookup(step: Step, indices: Term) -> Form | None:
    """Indices that fit one table fit any other of as many rows, such as its 16-bit original."""
    dims, axis = step.data.fact.dims, step.node.attributes.get_int("axis", 0)
    if not dims or not -len(dims) <= axis < len(dims):
        return None
    key = IN_RANGE, indices, step.sizes.canonical(dims[axis])
    runs = runs_if(bool(step.scope.get(key)))
    step.scope.put(key, indices)
    return Form(Application(Head(GATHER, axis % len(dims)), (step.data, indices)), runs)


def _dim_of_unranked(step: Step, indices: Term) -> Form | None:
    """One entry of the Shape of a tensor of unknown rank, as after a custom op."""
    measured, wanted = step.data.source_of("Shape"), indices.fact.constant
    if measured is None or measured.fact.dims is not None or wanted is None or len(wanted) != 1:
        return None
    if not _is_whole_shape(step.data):
        return None
    fact = Fact(ir.DataType.INT64, indices.fact.dims, (_dim(measured, wanted[0]),))
    runs = runs_if(bool(step.scope.get((HAS_AXIS, measured, wanted[0]))))
    return Form(Application(Head("dim", (wanted, fact.dims)), (measured,), fact), runs)


def _is_whole_shape(shape: Term) -> bool:
    attributes = shape.head.details.attributes if isinstance(shape.head.details, Signature) else ()
    return all(name == "start" and key == (ir.AttributeType.INT, 0) for name, key in attributes)


def _strided(step: Step, indices: Term) -> Form | None:
    """A Gather of a Range is the Slice that takes those indices, if A has that Slice."""
    dims, axis = step.data.fact.dims, step.node.attributes.get_int("axis", 0)
    if indices.head.kind != "Range" or not dims or not -len(dims) <= axis < len(dims):
        return None
    start, _, delta = (term and term.fact.elements for term in indices.operands)
    if not start or not delta or indices.fact.dims is None:
        return None
    window = step.sizes.all_canonical((start[0], indices.fact.dims[0], delta[0]))
    known = step.scope.find((Head(SLICE, ((axis % len(dims), window),)), (step.data,)))
    return None if known is None else Form(known)


def _bounds(step: Step) -> list[SliceBound] | None:
    starts, ends = step.vector(1, "starts"), step.vector(2, "ends")
    if starts is None or ends is None:
        return None
    has_axes = step.operand(3) is not None or "axes" in step.node.attributes
    axes = step.vector(3, "axes") if has_axes else range(len(starts))
    steps = (1,) * len(starts) if step.operand(4) is None else step.vector(4)
    if axes is None or steps is None:
        return None
    numbers = [axis for axis in axes if isinstance(axis, int)]
    if (dims := step.data.fact.dims) is not None:
        numbers = [axis % len(dims) for axis in numbers if -len(dims) <= axis < len(dims)]
    if not len(starts) == len(ends) == len(steps) == len(axes) == len(set(numbers)):
        return None
    return [SliceBound(*row) for row in zip(numbers, starts, ends, steps)]


def _dim(term: Term, axis: int) -> Int:
    """A tensor's dim. If its rank is unknown, a symbol that stands for that dim alone."""
    if term.fact.dims is not None:
        dim: Int = term.fact.dims[axis]
        return dim
    return symbol(f"axis {axis} of {id(term)}", 0, MAX_DIM, Origin.LENGTH)
