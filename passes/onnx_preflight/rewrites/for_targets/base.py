"""The base class of the passes that mend a target's hazards."""

from __future__ import annotations

import abc

import onnx_ir as ir

from onnx_preflight.dims import DimSpecs, parse_dims
from onnx_preflight.rewrites.support import NodePass, PassContext
from onnx_preflight.targets import Target


class TargetPass(NodePass):
    """A pass that rewrites just those nodes that have a hazard which names it."""

    def __init__(self, target: Target, dims: DimSpecs = None) -> None:
        super().__init__()
        self.dims = parse_dims(dims)
        self.target = target
        self._hazards = [hazard for hazard in target.hazards if hazard.rewrite == self.name]

    def __repr__(self) -> str:
        return f"{type(self).__name__}({self.target.name!r})"

    def rewrite_node(self, context: PassContext, node: ir.Node) -> None:
        if self.has_hazard(context, node):
            self.mend(context, node)

    def has_hazard(self, context: PassContext, node: ir.Node) -> bool:
        return any(hazard.is_at(node, context.facts) for hazard in self._hazards)

    def may_change_form(self, context: PassContext, node: ir.Node) -> bool:
        """Whether other nodes in this one's place would round as it does. If not, remark on it."""
        if rounds := context.facts[node.outputs[0]].dtype == ir.DataType.FLOAT16:
            context.left(node, "ONNX Runtime may round float16 math otherwise in another form")
        return not rounds

    @abc.abstractmethod
    def mend(self, context: PassContext, node: ir.Node) -> None:
        """Give the node an exact form that has no hazard, or remark why there is none."""
