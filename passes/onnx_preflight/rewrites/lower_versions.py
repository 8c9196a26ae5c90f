"""Give a model the IR version and the opsets that its target takes."""

from __future__ import annotations

import onnx_ir as ir

from onnx_preflight.analysis import Analysis
from onnx_preflight.copies import inline_functions, inlined
from onnx_preflight.graph import opset_versions
from onnx_preflight.rewrites.support import PassContext, RewritePass
from onnx_preflight.targets import (
    Carrier,
    Lowering,
    Release,
    Spelling,
    carried_operands,
    lowering_for,
    opset_name,
)

_MODEL = "the model"


class LowerVersionsPass(RewritePass):
    """Lower the versions to those that a release of ONNX Runtime takes.

    1. A node has no form with the same meaning in them: change nothing, and name the node.
    2. The model has functions, which have opsets of their own: inline them first.
    3. Else lower the versions, and respell what the older opset writes otherwise.
    4. The release has a node's kernel only for wider integers: cast to those and back.
    """

    name = "lower-versions"

    def __init__(self, release: Release) -> None:
        super().__init__()
        self.release = release

    def rewrite(self, context: PassContext) -> None:
        model = context.model
        flat = inlined(model)
        lowering = lowering_for(
            flat, context.facts if flat is model else Analysis(flat), self.release
        )
        for need in lowering.in_the_way:
            context.left(need.node or _MODEL, f"it needs {need.what}")
        if lowering.in_the_way or not lowering.changes(flat):
            return
        if model.functions:
            inline_functions(model)
            context.applied(_MODEL, "inlined its functions")
            context.reanalyze()
            lowering = lowering_for(model, context.facts, self.release)
        _lower(context, lowering)
        context.reanalyze()


def _lower(context: PassContext, lowering: Lowering) -> None:
    model = context.model
    for node, spelling in lowering.spellings.items():
        _respell(context, node, spelling)
    for node, carrier in lowering.carriers.items():
        _carry(context, node, carrier)
    if lowering.ir_version != model.ir_version:
        context.applied(_MODEL, f"lowered IR version {model.ir_version} to {lowering.ir_version}")
        model.ir_version = lowering.ir_version
    imported = opset_versions(model.graph)
    for domain, opset in imported.items():
        if opset != lowering.opsets[domain]:
            context.applied(
                _MODEL, f"lowered {opset_name(domain, opset)} to {lowering.opsets[domain]}"
            )
    model.opset_imports.clear()
    model.opset_imports.update(lowering.opsets)


def _respell(context: PassContext, node: ir.Node, spelling: Spelling) -> None:
    is_same_op = (node.domain, node.op_type) == (spelling.domain, spelling.op_type)
    context.applied(
        node,
        "wrote its operands as the older opset has them"
        if is_same_op
        else f"made it ONNX Runtime's own {spelling.op_type}, which has the same kernel",
    )
    for value in node.inputs[spelling.input_count :]:
        context.edit.release(value)
    node.resize_inputs(spelling.input_count)
    node.domain, node.op_type = spelling.domain, spelling.op_type
    node.attributes.clear()
    node.attributes.update(spelling.attributes)


def _carry(context: PassContext, node: ir.Node, carrier: Carrier) -> None:
    edit = context.edit
    context.applied(node, f"computed it in {carrier.wide.name.lower()}, which has a kernel")
    inputs = list(node.inputs)
    for index in carried_operands(node):
        inputs[index] = edit.insert(node, "Cast", [inputs[index]], to=carrier.wide)
    if carrier.result is None:
        edit.become(node, node.op_type, inputs)
    else:
        attributes = {name: attr.value for name, attr in node.attributes.items()}
        wide = edit.insert(node, node.op_type, inputs, **attributes)
        edit.become(node, "Cast", [wide], to=carrier.result)
