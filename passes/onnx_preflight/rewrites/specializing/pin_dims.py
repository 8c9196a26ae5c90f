"""Fix input dims at given sizes."""

from __future__ import annotations

from collections.abc import Mapping, Sequence

import onnx_ir as ir

from onnx_preflight.analysis import Analysis, Int, first_failure
from onnx_preflight.dims import PINS_KEY, DimSpecs, parse_dims, real_name, resolve_dims
from onnx_preflight.errors import InputError
from onnx_preflight.graph import nested_graphs
from onnx_preflight.rewrites.specializing.hidden_inputs import hide_inputs
from onnx_preflight.rewrites.support import Editor, PassContext, RewritePass
from onnx_preflight.sizes import annotated_values


class PinDimsPass(RewritePass):
    """Make input dims static, along with every annotated dim that follows from them.

    The passes after it in `pipeline(dims=...)` then fold the shape arithmetic away. Sizes at
    which the model is proven to fail are refused, and the model stays as it was.

    Args:
        dims: Such as `{"batch": 1}` or `["N=2s@16kHz"]`. Ranges among them change nothing.
    """

    name = "pin-dims"

    def __init__(self, dims: DimSpecs) -> None:
        super().__init__()
        self._dims = parse_dims(dims)

    def rewrite(self, context: PassContext) -> None:
        model = context.model
        # A name that an earlier run pinned is no longer in the model, and asking again is no error.
        earlier: dict[str, int] = model.meta.get(PINS_KEY, {})
        wanted = [
            (name, allowed)
            for name, allowed in self._dims
            if name not in earlier or earlier[name] not in allowed
        ]
        pins = {name: pin for name, pin in resolve_dims(model, wanted).items() if pin.pinned}
        if not pins:
            return
        sizes = {name: pin.low for name, pin in pins.items()}
        implied = resolve_dims(model, context.facts.implied_sizes(pins))
        pinned = Analysis(model, pins | implied)
        if failure := first_failure(pinned):
            shown = ", ".join(f"{name}={size}" for name, size in sizes.items())
            raise InputError(f"the model cannot run at {shown}: {failure}; pin other sizes")
        _pin_inputs(context, pinned)
        context.reanalyze()
        _pin_annotations(context, _sizes_by_name(pinned))
        context.reanalyze()  # the annotation of a scan output bears on its Loop's result
        model.meta[PINS_KEY] = earlier | sizes
        for name, size in sizes.items():
            context.applied(name, f"pinned at {pins[name].show(size)}")


def _pin_inputs(context: PassContext, pinned: Analysis) -> None:
    sizes = pinned.pinned_axes
    for axis, size in sizes.items():
        if axis.default not in (None, size):
            raise InputError(
                f"the default of input {axis.input} has size {axis.default} on axis {axis.axis}, "
                f"so {axis.dim} cannot be pinned at {size}; pin it at {axis.default}, or not at all"
            )
    by_position = {(axis.input, axis.axis): size for axis, size in sizes.items()}
    names = {axis.input for axis in sizes}
    inputs = [value for value in context.model.graph.inputs if value.name in names]
    hide_inputs(context, inputs, pinned)
    for value in inputs:
        positions = ((str(value.name), axis) for axis in range(len(value.shape or ())))
        _set_static_dims(context.edit, value, [by_position.get(at) for at in positions])


def _sizes_by_name(pinned: Analysis) -> dict[str, int]:
    """The declared names that now stand for one size."""
    sizes: dict[str, set[int | None]] = {}
    for axis in pinned.input_axes:
        if axis.declared is not None:
            sizes.setdefault(axis.declared, set()).add(pinned.pinned_axes.get(axis))
    return {name: size for name, (size, *rest) in sizes.items() if size is not None and not rest}


def _pin_annotations(context: PassContext, sizes: Mapping[str, int]) -> None:
    """Write the proven sizes. An output whose rank is not proven goes by the names of its dims."""
    outside_functions = set(nested_graphs(context.model.graph))
    for value in annotated_values(context.facts):
        if value.shape is None or value.graph not in outside_functions:
            continue
        if not context.may_annotate(value):
            continue
        dims = context.facts[value].dims
        if dims is None or len(dims) != len(value.shape):
            if value not in context.model.graph.outputs:
                continue
            dims = tuple(sizes.get(real_name(dim) or "") for dim in value.shape)
        _set_static_dims(context.edit, value, dims)


def _set_static_dims(edit: Editor, value: ir.Value, dims: Sequence[Int | None]) -> None:
    if value.shape is None:
        return
    shape = value.shape.copy()
    for axis, dim in enumerate(dims):
        if isinstance(dim, int):
            shape[axis] = dim
    edit.annotate(value, None, shape)
