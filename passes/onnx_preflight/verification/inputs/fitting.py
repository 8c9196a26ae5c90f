"""Give a user's array the type and rank of an input, where that loses no meaning."""

from __future__ import annotations

import itertools
import re
from collections.abc import Sequence
from typing import Any

import numpy as np
import onnx_ir as ir
from numpy.typing import NDArray

from onnx_preflight.dims import input_axes
from onnx_preflight.errors import InputError
from onnx_preflight.graph import callable_inputs

_Axes = Sequence[int | str]

_BATCH_NAME = re.compile(r"batch|^b$", re.IGNORECASE)
_MAX_RANK = 8  # up to which axes of size 1 are added or dropped


class _Misfit(Exception):
    """Says why an array cannot be converted, or nothing if its type and shape tell that."""


def is_sequence(value: ir.Value) -> bool:
    kind = value.type.elem_type if isinstance(value.type, ir.OptionalType) else value.type
    return isinstance(kind, ir.SequenceType)


def fitted(origin: str, given: Any, port: ir.Value) -> NDArray[Any]:
    """The array as the input takes it. Raises an InputError that names `origin` and the cause."""
    expected = f"expected {describe(port)}"
    try:
        array = np.asarray(given, order="C")
    except ValueError:
        raise InputError(f"{origin}: {port.name} is ragged; {expected}") from None
    except (TypeError, RuntimeError) as error:  # such as a tensor on a GPU
        raise InputError(f"{origin}: {port.name} is no array ({error}); {expected}") from None
    try:
        shape = _fitting_shape(array.shape, input_axes(port))
        return _converted(array, port.dtype).reshape(shape)
    except _Misfit as misfit:
        found = f"{array.dtype}{list(array.shape)}"
        cause = f". {misfit}" if str(misfit) else ""
        raise InputError(f"{origin}: {port.name} is {found}; {expected}{cause}") from None


def _converted(array: NDArray[Any], dtype: ir.DataType | None) -> NDArray[Any]:
    if not array.dtype.isnative:
        array = array.astype(array.dtype.newbyteorder("="))
    if dtype is None or array.dtype == dtype.numpy():
        return array
    wanted, kind = dtype.numpy(), array.dtype.kind
    if dtype == ir.DataType.STRING and kind in "US":
        return (np.char.decode(array, errors="replace") if kind == "S" else array).astype(object)
    if wanted.isbuiltin == 2 and array.dtype == f"V{wanted.itemsize}":
        return array.view(wanted)  # what np.savez makes of bf16
    is_number = kind in "biuf" or array.dtype.isbuiltin == 2 or kind == wanted.kind == "c"
    if not is_number or dtype == ir.DataType.STRING:
        raise _Misfit
    with np.errstate(all="ignore"):
        result = array.astype(wanted)
        if dtype.is_floating_point() or wanted.kind == "c":
            _check_is_scaled(array)
            lost = np.isfinite(array) & ~np.isfinite(result)
        else:  # unsigned and signed numbers can wrap there and back
            lost = (result.astype(array.dtype) != array) | ((result < 0) != (array < 0))
    if lost.any():
        raise _Misfit(f"It has the value {array[lost][0]}, which {wanted} cannot hold")
    return result


def _check_is_scaled(array: NDArray[Any]) -> None:
    """Pixels and PCM audio become floats by a rule that only the model's author knows."""
    is_short_integer = array.dtype.kind in "iu" and array.itemsize <= 2
    if is_short_integer and not np.isin(array, (0, 1)).all():
        raise _Misfit(
            "Raw pixels or audio samples may need scaling: prepare them as the app does, "
            "and save them as floats"
        )


def _fitting_shape(shape: tuple[int, ...], axes: _Axes | None) -> tuple[int, ...]:
    """The shape, with axes of size 1 added or dropped: batch axes if they fit, else the first."""
    if not axes:  # the runtime takes any shape where a scalar is declared
        return shape
    candidates = []
    if len(shape) <= len(axes) <= _MAX_RANK:
        places = sorted(range(len(axes)), key=lambda at: not _BATCH_NAME.search(str(axes[at])))
        for added in itertools.combinations(places, len(axes) - len(shape)):
            sizes = iter(shape)
            candidates.append(tuple(1 if at in added else next(sizes) for at in range(len(axes))))
    elif len(axes) < len(shape) <= _MAX_RANK:
        ones = [at for at, size in enumerate(shape) if size == 1]
        for dropped in itertools.combinations(ones, len(shape) - len(axes)):
            candidates.append(tuple(size for at, size in enumerate(shape) if at not in dropped))
    for candidate in (shape, *candidates):
        if _fits(candidate, axes):
            return candidate
    raise _Misfit(_advice(shape, axes))


def _fits(shape: Sequence[int], axes: _Axes) -> bool:
    pairs = zip(axes, shape)
    return len(shape) == len(axes) and all(isinstance(a, str) or a == size for a, size in pairs)


def _advice(shape: tuple[int, ...], axes: _Axes) -> str:
    """The likely cause of a shape that does not fit."""
    batched = shape if len(shape) >= len(axes) else (1, *shape)
    if len(batched) == len(axes) > 2:
        first, *rest = batched
        if _fits((first, rest[-1], *rest[:-1]), axes):
            return "If its channels are last, move them first"
        if _fits((first, *rest[1:], rest[0]), axes):
            return "If its channels are first, move them last"
    if shape and shape[0] > 1 and (_fits(shape[1:], axes) or _fits((1, *shape[1:]), axes)):
        return f"If it is a stack of {shape[0]} samples, give each by itself"
    return "" if len(shape) == len(axes) else f"Its rank is {len(shape)}, not {len(axes)}"


def describe(port: ir.Value) -> str:
    axes = input_axes(port)
    dtype = "string" if port.dtype == ir.DataType.STRING else port.dtype and port.dtype.numpy()
    text = f"{dtype}" + ("" if axes is None else f"[{', '.join(map(str, axes))}]")
    return f"a sequence of {text}" if is_sequence(port) else text


def describe_inputs(model: ir.Model) -> str:
    ports = [value for value in callable_inputs(model) if not value.is_initializer()]
    return "expected " + (", ".join(f"{v.name}: {describe(v)}" for v in ports) or "no inputs")
