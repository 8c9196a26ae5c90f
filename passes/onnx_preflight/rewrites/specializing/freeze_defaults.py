"""Make overridable initializers constant."""

from __future__ import annotations

from onnx_preflight.conditions import Condition, settable_inputs
from onnx_preflight.rewrites.specializing.constant_inputs import make_constant
from onnx_preflight.rewrites.support import PassContext, RewritePass


class FreezeDefaultsPass(RewritePass):
    """Take the inputs that have a default off the model's inputs.

    Some exporters list every weight as an input. A caller may then override it, so neither a pass
    nor a runtime can fold or cast it ahead of a run.

    Left alone: initializers that have no data yet.
    """

    name = "freeze-defaults"

    def rewrite(self, context: PassContext) -> None:
        defaults = {}
        for name, value in settable_inputs(context.model).items():
            if value.is_initializer() and value.const_value is not None:
                defaults[value] = value.const_value
            elif value.is_initializer():
                context.left(name, "it has no data yet")
        if not defaults:
            return
        names = [str(value.name) for value in defaults]
        make_constant(context, defaults, "its defaults")
        Condition(freeze_defaults=True).record(context.model)
        for name in names:
            context.applied(name, "its default is now constant, and it is no longer an input")
