"""Write out the attributes that a Conv leaves at their defaults."""

from __future__ import annotations

import onnx_ir as ir

from onnx_preflight.analysis import conv_defaults
from onnx_preflight.rewrites.for_targets.base import TargetPass
from onnx_preflight.rewrites.support import PassContext


class ConvDefaultsPass(TargetPass):
    """State `kernel_shape`, `strides`, `dilations` and, unless `auto_pad` decides them, `pads`."""

    name = "conv-defaults"

    def mend(self, context: PassContext, node: ir.Node) -> None:
        call = context.facts.call(node)
        weights = call.fact(1).dims
        defaults = {} if weights is None else conv_defaults(weights, call.attr("auto_pad"))
        missing = {
            name: [size for size in sizes if isinstance(size, int)]
            for name, sizes in defaults.items()
            if name not in node.attributes and sizes and all(isinstance(x, int) for x in sizes)
        }
        if not missing:
            context.left(node, "the shape of its weights is not known")
            return
        for name, sizes in missing.items():
            context.edit.set_attribute(node, name, sizes)
        context.applied(node, f"wrote out {', '.join(missing)}")
