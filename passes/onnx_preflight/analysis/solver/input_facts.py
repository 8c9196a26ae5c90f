"""The facts that a walk starts from."""

from __future__ import annotations

from collections.abc import Mapping, Sequence

import numpy as np
import onnx_ir as ir
from numpy.typing import ArrayLike

from onnx_preflight.analysis.facts import UNKNOWN, Fact
from onnx_preflight.analysis.rules import tensor_fact
from onnx_preflight.analysis.symbolic import Int
from onnx_preflight.errors import InputError


def declared_fact(
    value: ir.Value, sizes: Mapping[tuple[str, int], Int], *, is_scalar: bool
) -> Fact:
    """What the runtime checks of an input.

    It does not check a default against the declared shape, and takes any shape where rank 0 is
    declared. With `is_scalar`, rank 0 is believed anyway.
    """
    if not isinstance(value.type, ir.TensorType | None):
        return _container(value.type)
    default = value.const_value if value.is_initializer() else None
    if value.shape is None or (default is not None and len(default.shape) != len(value.shape)):
        return Fact(value.dtype)
    if len(value.shape) == 0 and not is_scalar:
        return Fact(value.dtype)
    declared = (dim if isinstance(dim, int) else 0 for dim in value.shape)
    name = str(value.name)
    return Fact(value.dtype, tuple(sizes.get((name, i), dim) for i, dim in enumerate(declared)))


def given_fact(
    value: ir.Value,
    axes: Sequence[int | str] | None,
    shape: Sequence[int] | None,
    data: ArrayLike | None,
) -> Fact:
    """An input with a caller's shape or data, which must suit its declared `axes`."""
    if not isinstance(value.type, ir.TensorType | None):
        return _container(value.type)
    if data is not None and value.dtype is not None:
        fact = tensor_fact(ir.tensor(np.asarray(data, value.dtype.numpy())))
    else:
        fact = Fact(value.dtype, tuple(map(int, shape or ())))
    dims = fact.dims or ()
    if axes and (
        len(axes) != len(dims) or any(isinstance(a, int) and a != d for a, d in zip(axes, dims))
    ):
        raise InputError(
            f"input {value.name} has the shape {list(axes)}, so it cannot be {list(dims)}"
        )
    return fact


def _container(declared: ir.TypeProtocol | None) -> Fact:
    """Runtimes do not check the shapes declared inside a container, so only types count."""
    if isinstance(declared, ir.TensorType):
        return Fact(declared.dtype)
    if isinstance(declared, ir.SequenceType | ir.OptionalType):
        kind = "sequence" if isinstance(declared, ir.SequenceType) else "optional"
        return Fact(container=kind, item=_container(declared.elem_type))
    return UNKNOWN
