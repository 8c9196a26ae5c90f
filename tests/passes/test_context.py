"""What a pass can rely on: its base class, its context and its editor."""

import pytest

import onnx_preflight as pf
from onnx_preflight.rewrites.support import NodePass, PassContext, run_passes
from support import CASES, load_case, op_types, parse, rewritten

ABS_OF_SHAPE = "g (float[N,3] x) => (int64[2] y) { s = Shape(x)  a = Abs(s)  y = Neg(a) }"


class DropAbs(NodePass):
    name = "drop-abs"

    def rewrite_node(self, context, node):
        if node.op_type == "Abs" and context.edit.bypass(node, node.inputs[0]):
            context.applied(node, "removed")


def test_a_node_pass_needs_one_method():
    rewrite = DropAbs()
    assert op_types(rewritten(rewrite, ABS_OF_SHAPE)) == ["Shape", "Neg"]
    assert [str(remark) for remark in rewrite.remarks] == ["drop-abs: Abs(a): removed"]


def test_new_values_get_facts_that_the_shared_analysis_does_not_see():
    model = parse(ABS_OF_SHAPE)
    shared, context = pf.analyze(model), PassContext(model)
    shape, last = model.graph[0].outputs[0], model.graph[-1]
    batch = context.facts[shape].elements[0]
    twos = context.edit.integers(model.graph, [2, 2])
    doubled = context.edit.insert(last, "Mul", [shape, twos])
    assert context.facts[doubled].elements == (batch * 2, 6)
    assert shared[doubled].dtype is None and shared[twos].dtype is None


@pytest.mark.parametrize("path", CASES[::4], ids=lambda path: path.stem)
def test_passes_can_share_one_context(path):
    apart, together = load_case(path)[0], load_case(path)[0]
    context = PassContext(together)
    for make in (
        pf.GuardedFoldConstantsPass,
        pf.ReplaceSliceSentinelsPass,
        pf.SimplifyShapesPass,
        pf.PrecastWeightsPass,
        pf.RepairShapesPass,
    ):
        rewrite = make()
        modified = make()(apart).modified or context.modified
        options = set(vars(rewrite))
        assert run_passes(context, [rewrite]).modified == modified
        assert set(vars(rewrite)) == options
    assert op_types(together) == op_types(apart)
