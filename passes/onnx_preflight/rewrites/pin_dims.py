"""Fix input dims at given sizes."""

from __future__ import annotations

from collections.abc import Sequence

import onnx_ir as ir

from onnx_preflight.analysis import Analysis, analyze, annotated_values, first_failure
from onnx_preflight.dims import PINS_KEY, DimSpecs, input_axes, parse_dims, real_name, resolve_dims
from onnx_preflight.errors import InputError
from onnx_preflight.graph import nested_graphs
from onnx_preflight.rewrites.support.base import RewritePass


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

    def _rewrite(self, model: ir.Model) -> None:
        done = model.meta.get(PINS_KEY, {})  # a pinned name is no longer in the model
        wanted = [(name, r) for name, r in self._dims if not (name in done and done[name] in r)]
        pins = {name: r for name, r in resolve_dims(model, wanted).items() if r.pinned}
        if not pins:
            return
        sizes = {name: pin.low for name, pin in pins.items()}
        if failure := first_failure(Analysis(model, pins)):
            shown = ", ".join(f"{name}={size}" for name, size in sizes.items())
            raise InputError(f"the model cannot run at {shown}: {failure}; pin other sizes")
        for value in model.graph.inputs:
            _set_dims(
                value,
                [sizes.get(a) if isinstance(a, str) else None for a in input_axes(value) or ()],
            )
        facts, outside = analyze(model), set(nested_graphs(model.graph))
        for value in annotated_values(facts):
            if value.shape is not None and value.graph in outside:
                dims = facts[value].dims
                stated = [sizes.get(real_name(dim) or "") for dim in value.shape]
                _set_dims(value, dims if dims is not None and len(dims) == len(stated) else stated)
        model.meta[PINS_KEY] = done | sizes
        for name, size in sizes.items():
            self._applied(name, f"pinned at {pins[name].show(size)}")


def _set_dims(value: ir.Value, sizes: Sequence[object]) -> None:
    if value.shape is not None:
        value.shape = shape = value.shape.copy()
        for axis, size in enumerate(sizes):
            if isinstance(size, int):
                shape[axis] = size
