"""Normal forms of the ops that select from a tensor. None leaves a node as the op that it is."""

from __future__ import annotations

from collections.abc import Hashable, Iterable, Mapping
from itertools import pairwise
from typing import NamedTuple

import onnx_ir as ir

from onnx_preflight.analysis import MAX_DIM, Expr, Fact, Int, Origin, SliceBound, at_least, symbol
from onnx_preflight.ops import pad_amounts, pad_mode, slice_axes
from onnx_preflight.proof.contents import Contents
from onnx_preflight.proof.op_forms import padding_forms
from onnx_preflight.proof.op_forms.layout_forms import transposed
from onnx_preflight.proof.signatures import Signature
from onnx_preflight.proof.steps import Application, NormalForm, ProofStep, Safety, runs_if
from onnx_preflight.proof.terms import Head, Term

SLICE, GATHER = "slice", "gather"
SPARE_CHANNEL = "spare channel"  # its first operand, followed on axis 1 by one channel more
# Keys for what a node that ran has shown about its operands.
HAS_AXIS, IN_RANGE = "has axis", "in range"
_MOST_SYMBOLS_AND_OPS = 32  # in a first index, which may grow with each Slice of a chain


class _AxisWindow(NamedTuple):
    """The indices that are taken on one axis."""

    first: Int
    length: Int
    stride: Int


def slice_(step: ProofStep) -> NormalForm | None:
    """A Slice is the first index, the length and the step on each axis that it changes."""
    axes = step.read(slice_axes)
    return None if axes is None else sliced_by(step, step.data, map(SliceBound._make, axes))


def sliced_by(step: ProofStep, data: Term, bounds: Iterable[SliceBound]) -> NormalForm:
    windows: dict[int, Hashable] = {}
    unbroken: dict[int, tuple[Int, Int]] = {}  # the first index and the length, where the step is 1
    runs = Safety.ALWAYS
    for bound in bounds:
        dim = _dim(data, bound.axis)
        if data.fact.dims is None and not step.scope.get((HAS_AXIS, data, bound.axis)):
            runs = Safety.UNPROVEN
            step.scope.put((HAS_AXIS, data, bound.axis), data)
        if bound.takes_all(dim):
            continue
        length = bound.length(dim)
        if length is not None:
            windows[bound.axis] = window = _window(step, bound.first(dim), length, bound.step)
            step.scope.put((IN_RANGE, window, step.sizes.canonical(dim)), data)
            if bound.step == 1:
                unbroken[bound.axis] = bound.first(dim), length
            continue
        # What it selects is not known, so only the same bounds select the same.
        windows[bound.axis] = "as written", step.sizes.all_canonical(bound[1:])
        runs = Safety.IF_A_COMPUTES_IT if runs is Safety.ALWAYS else runs
    if not windows:
        return NormalForm(data, runs)
    if (wanted := data.source_of(SPARE_CHANNEL)) and wanted.fact.dims is not None:
        if windows == {1: _window(step, 0, wanted.fact.dims[1], 1)}:
            return NormalForm(wanted, runs)
    if len(unbroken) == len(windows) and (form := padding_forms.narrowed(step, data, unbroken)):
        return form
    return NormalForm(_sliced(step, data, windows), runs)


def pad(step: ProofStep) -> NormalForm | None:
    """A Pad that adds nothing is its data, or a Slice of it."""
    given, value, dims = step.read(pad_amounts), step.operand(2), step.data.fact.dims
    if given is None or step.read(pad_mode) is None:
        return None
    if all(pair == (0, 0) for pair in given.values()):
        is_valid = value is None or value.fact.count == 1
        return NormalForm(step.data, runs_if(is_valid and step.is_determined))
    if dims is None:
        return None
    pads = [given.get(axis, (0, 0)) for axis in range(len(dims))]
    if not all(at_least(0, amount) for pair in pads for amount in pair):
        return padding_forms.padded(step, pads)
    windows = {
        axis: _window(step, -before, _dim(step.data, axis) + before + after, 1)
        for axis, (before, after) in enumerate(pads)
        if (before, after) != (0, 0)
    }
    return NormalForm(_sliced(step, step.data, windows), Safety.UNPROVEN)


def gather(step: ProofStep) -> NormalForm | None:
    indices = step.operand(1)
    if indices is None:
        return None
    has_one_row = (step.data.fact.dims or (0,))[0] == 1 and not step.node.attributes.get_int("axis")
    if has_one_row and indices.fact.dims == (1,) and indices.fact.constant == (0,):
        return NormalForm(step.data)
    return _dim_of_unranked(step, indices) or _strided(step, indices) or _lookup(step, indices)


def _lookup(step: ProofStep, indices: Term) -> NormalForm | None:
    """Indices that fit one table fit any other of as many rows, such as its 16-bit original."""
    dims, axis = step.data.fact.dims, step.node.attributes.get_int("axis", 0)
    if not dims or not -len(dims) <= axis < len(dims):
        return None
    key = IN_RANGE, indices, step.sizes.canonical(dims[axis])
    runs = runs_if(bool(step.scope.get(key)))
    step.scope.put(key, indices)
    as_written = Application(Head(GATHER, axis % len(dims)), (step.data, indices))
    by_columns = len(dims) == 2 and axis % 2 == 1
    return NormalForm((by_columns and _as_rows(step, indices)) or as_written, runs)


def _as_rows(step: ProofStep, indices: Term) -> Term | Contents | Application | None:
    """Columns of a stored matrix are rows of its transpose, with the last axis moved first."""
    matrix, picked = step.data.contents, indices.fact.dims
    if matrix is None or not matrix.is_array or picked is None or indices.contents is not None:
        return None
    table = step.table.constant(matrix.transposed((1, 0)))
    fact = Fact(matrix.dtype, (*picked, matrix.dims[0]))
    rows = step.part(Head(GATHER, 0), (table, indices), fact)
    return transposed(step, rows, (len(picked), *range(len(picked)))).value


def _dim_of_unranked(step: ProofStep, indices: Term) -> NormalForm | None:
    """One entry of the Shape of a tensor of unknown rank, as after a custom op."""
    measured, wanted = step.data.source_of("Shape"), indices.fact.constant
    if measured is None or measured.fact.dims is not None or wanted is None or len(wanted) != 1:
        return None
    if not _is_whole_shape(step.data):
        return None
    fact = Fact(ir.DataType.INT64, indices.fact.dims, (_dim(measured, wanted[0]),))
    runs = runs_if(bool(step.scope.get((HAS_AXIS, measured, wanted[0]))))
    return NormalForm(Application(Head("dim", (wanted, fact.dims)), (measured,), fact), runs)


def _is_whole_shape(shape: Term) -> bool:
    attributes = shape.head.details.attributes if isinstance(shape.head.details, Signature) else ()
    return all(name == "start" and key == (ir.AttributeType.INT, 0) for name, key in attributes)


def _strided(step: ProofStep, indices: Term) -> NormalForm | None:
    """A Gather of evenly spaced indices is a Slice, if a Slice has taken them from such a dim."""
    dims, axis = step.data.fact.dims, step.node.attributes.get_int("axis", 0)
    if not dims or not -len(dims) <= axis < len(dims) or len(indices.fact.dims or ()) != 1:
        return None
    spacing = _spacing(indices)
    if spacing is None or indices.fact.dims is None:
        return None
    window = _window(step, spacing[0], indices.fact.dims[0], spacing[1])
    if not step.scope.get((IN_RANGE, window, step.sizes.canonical(dims[axis]))):
        return None
    return NormalForm(_sliced(step, step.data, {axis % len(dims): window}))


def _spacing(vector: Term) -> tuple[Int, Int] | None:
    """The first element of an int64 vector and the step to each next, if that never changes."""
    if vector.fact.dtype != ir.DataType.INT64:
        return None
    if vector.contents is not None and vector.contents.is_array:
        numbers = vector.contents.array().tolist() or [0]
        steps = {b - a for a, b in pairwise(numbers)} or {1}
        return (numbers[0], steps.pop()) if len(steps) == 1 else None
    scalars = [_scalar(operand) for operand in vector.operands]
    if vector.head.kind == "Range" and scalars[0] is not None and scalars[2] is not None:
        return scalars[0], scalars[2]
    if vector.head.kind not in ("Add", "Mul") or vector.operands[0] is None or scalars[1] is None:
        return None
    if (inner := _spacing(vector.operands[0])) is None:
        return None
    if vector.head.kind == "Add":
        return inner[0] + scalars[1], inner[1]
    return inner[0] * scalars[1], inner[1] * scalars[1]


def _scalar(term: Term | None) -> Int | None:
    if term is None or term.fact.dims != () or term.fact.elements is None:
        return None
    number: Int = term.fact.elements[0]
    return number


def _window(step: ProofStep, first: Int, length: Int, stride: Int) -> _AxisWindow:
    """A window that can serve as a key."""
    numbers = first if length != 0 else 0, length, 1 if length in (0, 1) else stride
    return _AxisWindow(*step.sizes.all_canonical(numbers))


def _sliced(step: ProofStep, data: Term, windows: Mapping[int, Hashable]) -> Application:
    """A Slice of a Slice is one Slice."""
    source, earlier = data.source_of(SLICE), data.head.details
    if source is not None and source.fact.dims is not None and isinstance(earlier, tuple):
        if joined := _joined(step, dict(earlier), windows):
            data, windows = source, joined
    return Application(Head(SLICE, tuple(sorted(windows.items()))), (data,))


def _joined(
    step: ProofStep, earlier: Mapping[int, Hashable], later: Mapping[int, Hashable]
) -> dict[int, Hashable] | None:
    """None if both cut an axis, and what is left of it is not known or too long to state."""
    joined = {**earlier, **later}
    for axis in sorted(earlier.keys() & later.keys()):
        whole, part = earlier[axis], later[axis]
        if not isinstance(whole, _AxisWindow) or not isinstance(part, _AxisWindow):
            return None
        first = whole.first + part.first * whole.stride
        if isinstance(first, Expr) and first.size > _MOST_SYMBOLS_AND_OPS:
            return None
        joined[axis] = _window(step, first, part.length, part.stride * whole.stride)
    return joined


def _dim(term: Term, axis: int) -> Int:
    """A tensor's dim. If its rank is unknown, a symbol that stands for that dim alone."""
    if term.fact.dims is not None:
        dim: Int = term.fact.dims[axis]
        return dim
    return symbol(f"axis {axis} of {id(term)}", 0, MAX_DIM, Origin.LENGTH)
