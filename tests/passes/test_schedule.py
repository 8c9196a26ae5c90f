"""The pipeline does what its passes do one by one, on fewer analyses."""

import onnx_ir as ir
import pytest

import growth
import onnx_preflight as pf
from onnx_preflight.remarks import collect_remarks
from onnx_preflight.rewrites.support import NodePass, PassContext, RewritePass, run_passes
from support import CASES, load_case, op_types, parse, rewritten

THREE_ABS = "g (float[N] x) => (float[N] y) { a = Abs(x) b = Abs(a) c = Abs(b) y = Neg(c) }"


def run_together(model, passes, rounds):
    return run_passes(PassContext(model), passes, rounds).modified


class DropOneAbs(NodePass):
    """It takes a round for each."""

    name = "drop-one-abs"
    shares_facts = True

    def rewrite_node(self, context, node):
        if node.op_type == "Abs" and context.changes:
            context.left(node, "later")
        elif node.op_type == "Abs" and context.edit.bypass(node, node.inputs[0]):
            context.applied(node, "removed")


class Watch(RewritePass):
    name = "watch"

    def __init__(self):
        super().__init__()
        self.seen = []

    def rewrite(self, context):
        self.seen.append((op_types(context.model), context.edit.analysis))


class WatchFacts(Watch):
    shares_facts = True


@pytest.mark.parametrize("path", CASES[::3], ids=lambda path: path.stem)
def test_it_leaves_no_more_nodes_than_the_passes_one_by_one(path):
    apart, together = load_case(path)[0], load_case(path)[0]
    ir.passes.PassManager(pf.pipeline().passes, steps=8)(apart)
    pf.pipeline()(together)
    assert len(op_types(together)) <= len(op_types(apart))
    assert not any(step(together).modified for step in pf.pipeline().passes)


def test_a_pass_that_shares_no_facts_waits_for_those_ahead():
    watch = Watch()
    assert run_together(parse(THREE_ABS), [DropOneAbs(), watch], 8)
    assert [ops for ops, _ in watch.seen] == [["Neg"]]


def test_it_runs_in_the_last_round_all_the_same():
    watch = Watch()
    run_together(parse(THREE_ABS), [DropOneAbs(), watch], 2)
    assert [ops for ops, _ in watch.seen] == [["Abs", "Neg"]]


def test_what_a_later_round_rewrites_is_not_reported_as_left():
    with collect_remarks() as remarks:
        run_together(parse(THREE_ABS), [DropOneAbs()], 8)
    assert [remark.message for remark in remarks] == ["removed"] * 3


def test_a_long_chain_takes_two_analyses():
    watch = WatchFacts()
    run_together(ir.from_proto(growth.chain(400)), [watch, *pf.pipeline().passes], 8)
    assert len({analysis for _, analysis in watch.seen}) == 2


def test_a_length_that_comes_back_stays_one_symbol():
    model = ir.from_proto(growth.chain(80))
    shapes = pf.analyze(model).shapes
    assert shapes["x10"] == shapes["x0"]


def test_weights_that_become_one_let_their_users_be_shared():
    ones = ", ".join(["1"] * 100)
    after = rewritten(
        pf.pipeline(),
        f"""g (float[N,100] x) => (float[N,100] y)
        <float[100] v = {{{ones}}}, float[100] w = {{{ones}}}>
        {{ a = Add(x, v) b = Add(x, w) y = Mul(a, b) }}""",
    )
    assert op_types(after) == ["Add", "Mul"]


def test_a_node_that_a_repaired_annotation_frees_goes_in_the_same_call():
    model = parse(
        """g (float[2] x, bool flag) => (float[2] y, float[2] z) { y, z = If(flag) <
        then_branch = a () => (float[unk] p, float[2] q) { n = Neg(x)  q = Abs(n)  p = Identity(n) },
        else_branch = b () => (float[2] r, float[2] s) { r = Sin(x)  s = Cos(x) }> }"""
    )
    assert pf.pipeline()(model).modified and not pf.pipeline()(model).modified
