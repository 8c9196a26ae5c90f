"""`split-sequences`: exact under ONNX Runtime, and proven."""

import pytest

import onnx_preflight as pf
from onnx_preflight.proof import prove
from support import op_types, parse, rewritten

NUMBERS = """<int64 i0 = {0}, int64 i1 = {1}, int64 i2 = {2}, int64 i3 = {3}, int32 narrow = {3}, int64 last = {-1},
    int64[2] lengths = {2, 7}, int64[1] one = {1}>"""
SWAP = "a = SequenceAt(s, i0)  b = SequenceAt(s, i1)  y = Concat<axis=1>(b, a)"
HALF = "n = Shape(x)  w = Gather(n, i1)  u = Add(w, i1)  h = Div(u, i2)"


def graph(body, x="N,9", dtype="float"):
    return f"g ({dtype}[{x}] x) => ({dtype}[] y) {NUMBERS} {{ {body} }}"


def parsed(text, opset=18):
    model = parse(text, opset=opset)
    model.graph.outputs[0].shape = None
    return model


UNPACKED = {
    "chunks": (graph(f"s = SplitToSequence<axis=-1>(x, i3)  {SWAP}"), ["Split", "Concat"]),
    "an int32 chunk": (graph(f"s = SplitToSequence<axis=1>(x, narrow)  {SWAP}"), ["Split", "Concat"]),
    "a short last chunk": (graph("s = SplitToSequence<axis=1>(x, i2)  a = SequenceAt(s, last)  y = Neg(a)"), ["Split", "Neg"]),
    "lengths": (graph(f"s = SplitToSequence<axis=1>(x, lengths)  {SWAP}"), ["Split", "Concat"]),
    "too many for WebGPU": (graph(f"s = SplitToSequence<axis=1>(x)  {SWAP}"), ["Slice", "Slice", "Concat"]),
    "a varying count": (graph(f"s = SplitToSequence<axis=1>(x, i2)  {SWAP}", "2,N"), ["Slice", "Slice", "Concat"]),
    "rows": (graph("s = SplitToSequence<axis=1, keepdims=0>(x)  a = SequenceAt(s, last)  y = Neg(a)"), ["Gather", "Neg"]),
    "rows of a dynamic axis": (graph("s = SplitToSequence<keepdims=0>(x)  a = SequenceAt(s, i1)  y = Neg(a)"), ["Gather", "Neg"]),
    "an output": (graph("s = SplitToSequence<axis=1>(x, i3)  y = SequenceAt(s, i2)"), ["Split", "Identity"]),
    "a list": (
        graph("""a = Neg(x)  b = Abs(a)  e = SequenceEmpty()  p = SequenceInsert(e, x)  q = SequenceInsert(p, a, i0)
            r = SequenceInsert(q, b, last)  s = SequenceErase(r)  y = ConcatFromSequence<axis=-1>(s)"""),
        ["Neg", "Abs", "Concat"],
    ),
    "a stack": (
        graph("a = Neg(x)  s = SequenceConstruct(x, a)  y = ConcatFromSequence<axis=-1, new_axis=1>(s)"),
        ["Neg", "Unsqueeze", "Unsqueeze", "Concat"],
    ),
    "a wide Concat": (
        graph(f"a = Neg(x)  s = SequenceConstruct({'x, a, ' * 4} x)  y = ConcatFromSequence<axis=0>(s)"),
        ["Neg", "Concat", "Concat", "Concat"],
    ),
}  # fmt: skip


@pytest.mark.parametrize("opset", [11, 18])
@pytest.mark.parametrize(("text", "ops"), UNPACKED.values(), ids=UNPACKED)
def test_a_sequence_becomes_its_tensors(text, ops, opset):
    after = rewritten(pf.SplitSequencesPass(), parsed(text, opset))
    assert op_types(after) == ops
    assert prove(parsed(text, opset), after).proven
    assert prove(parsed(text, opset), pf.pipeline()(parsed(text, opset)).model).proven


@pytest.mark.parametrize(
    "body",
    [
        f"{HALF}  s = SplitToSequence<axis=1>(x, h)  {SWAP}",
        f"{HALF}  r = Sub(w, h)  p = Mul(h, one)  q = Mul(r, one)  l = Concat<axis=0>(p, q)  s = SplitToSequence<axis=1>(x, l)  {SWAP}",
        """s = SplitToSequence<axis=1>(x, i2)  m = ReduceMax<keepdims=0>(x)  k = Cast<to=7>(m)  c = Greater(k, i3)  y = If(c) <
            then_branch = p () => (float[2,?] u) { u = SequenceAt(s, i1) },
            else_branch = q () => (float[2,?] v) { v = SequenceAt(s, i0) }>""",
    ],
    ids=["a computed chunk", "computed lengths", "read in branches"],
)
def test_sizes_and_readers_that_vary(body):
    after = rewritten(pf.pipeline(), parsed(graph(body, "2,N")), sizes=(0, 1, 2, 3, 4, 5))
    assert not [op for op in op_types(after) if "Sequence" in op]
    assert prove(parsed(graph(body, "2,N")), after).proven


LEFT = {
    "a place that varies": graph("s = SplitToSequence<axis=1>(x)  n = Shape(x)  w = Gather(n, i0)  a = SequenceAt(s, i0)  b = SequenceAt(s, w)  y = Add(a, b)"),
    "the last of a varying count": graph("s = SplitToSequence(x, i2)  y = SequenceAt(s, last)"),
    "float16": graph(f"s = SplitToSequence<axis=1>(x, i3)  {SWAP}", dtype="float16"),
}  # fmt: skip


@pytest.mark.parametrize("text", LEFT.values(), ids=LEFT)
def test_any_other_sequence_stays_with_a_remark(text):
    step = pf.SplitSequencesPass()
    assert "SplitToSequence" in op_types(rewritten(step, parsed(text)))
    assert [remark.applied for remark in step.remarks] == [False]


@pytest.mark.parametrize(
    "wrong",
    [
        "b, a, c = Split<axis=1, num_outputs=3>(x)  y = Concat<axis=1>(b, a)",
        "a, b = Split<axis=1>(x, lengths)  y = Concat<axis=1>(b, a)",
    ],
)
def test_other_parts_are_not_proven(wrong):
    assert not prove(parsed(UNPACKED["chunks"][0]), parsed(graph(wrong))).proven
