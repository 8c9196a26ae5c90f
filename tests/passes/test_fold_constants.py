import numpy as np
import onnx_ir as ir
import onnxruntime
import pytest

import onnx_preflight as pf
from onnx_preflight import GuardedFoldConstantsPass
from onnx_preflight.storage import prefer_external_data
from support import OLD_RUNTIME, needs_new_runtime, op_types, parse, renamed, rewritten, run


def with_weight(text, **arrays):
    model = parse(text)
    for name, array in arrays.items():
        value = next(v for v in model.graph.inputs if v.name == name)
        model.graph.inputs.remove(value)
        value.const_value = ir.tensor(array)
        model.graph.register_initializer(value)
    return model


def size(model):
    return ir.to_proto(model).ByteSize()


@pytest.mark.parametrize("dtype", ["int64", "int32", "uint8"])
@pytest.mark.parametrize(
    "op", ["Add", "Sub", "Mul", "Div", "Mod", "Mod<fmod=1>", "Min", "BitwiseXor"]
)
def test_integer_arithmetic_is_the_runtimes(op, dtype):
    if OLD_RUNTIME and (op, dtype) == ("Min", "uint8"):
        pytest.skip("an older ONNX Runtime has no such kernel")
    top = np.iinfo(dtype).max if "fmod" not in op else 100
    a, b = (
        ([top, 7, 0, 3], [2, 2, 5, top])
        if dtype == "uint8"
        else ([top, -7, 7, -top], [2, 2, -2, 3])
    )
    text = f"g (float[1] x) => ({dtype}[4] y) <{dtype}[4] a = {set_of(a)}, {dtype}[4] b = {set_of(b)}> {{ y = {op}(a, b) }}"
    assert op_types(rewritten(GuardedFoldConstantsPass(), text)) == []


def set_of(numbers):
    return "{" + ", ".join(map(str, numbers)) + "}"


def test_overflow_warns_with_node_operands_and_sentinel():
    rewrite = GuardedFoldConstantsPass()
    rewritten(
        rewrite,
        """g (float[4] x) => (int64[1] y) <int64 to_end = {MAX}, int64[1] z = {0}>
        { e = Unsqueeze(to_end, z)  n = Shape(x)  [grow] y = Add(n, e) }""",
    )
    (warning,) = [remark for remark in rewrite.remarks if remark.warning]
    assert warning.node == "grow"
    assert "n = 4" in warning.message and "sentinel INT64_MAX in to_end" in warning.message


@pytest.mark.parametrize(
    "body",
    ["y = Pow(a, b)", "p = Mul(a, big) y = ReduceSum(p)", "y = Cast<to=7>(huge)"],
)
def test_what_runtimes_compute_differently_stays(body):
    text = f"""g (float[1] x) => (int64[?] y)
        <int64[2] a = {{3, 3}}, int64[2] b = {{39, 41}}, int64 big = {{3002399751580331}}, float[1] huge = {{1e30}}>
        {{ {body} }}"""
    assert op_types(rewritten(GuardedFoldConstantsPass(), text)) == [
        body.rpartition("= ")[2].split("(")[0].split("<")[0]
    ]


def test_a_weight_with_one_user_is_moved():
    text = (
        "g (float[N,40] x, float[50,40] w) => (float[N,50] y) { t = Transpose(w) y = MatMul(x, t) }"
    )
    after = rewritten(
        GuardedFoldConstantsPass(), with_weight(text, w=np.random.rand(50, 40).astype("f"))
    )
    assert op_types(after) == ["MatMul"] and len(after.graph.initializers) == 1


def test_a_shared_weight_is_not_duplicated():
    text = "g (float[N,8] x, float[8,8] w) => (float[N,8] y) { t = Transpose(w) h = MatMul(x, t) y = MatMul(h, w) }"
    rewrite = GuardedFoldConstantsPass()
    after = rewritten(rewrite, with_weight(text, w=np.random.rand(8, 8).astype("f")))
    assert "Transpose" in op_types(after) and "duplicate" in rewrite.remarks[0].message


def test_large_integer_tables_fold_exactly():
    text = "g (float[1] x, int64[900] w) => (int64[900] y) <int64 k = {-7}> { y = Div(w, k) }"
    after = rewritten(GuardedFoldConstantsPass(), with_weight(text, w=np.arange(900) * 2**53 + 1))
    assert op_types(after) == []


@pytest.mark.parametrize("budget", [0, 20_000, 65_536])
def test_growth_is_limited_in_all_and_across_runs(budget, tmp_path):
    fills = " ".join(
        f"c{i} = ConstantOfShape<value=float[1] {{{i}}}>(s) y{i} = Add(x, c{i})" for i in range(40)
    )
    outputs = ", ".join(f"float[1000] y{i}" for i in range(40))
    model = parse(f"g (float[1] x) => ({outputs}) <int64[1] s = {{1000}}> {{ {fills} }}")
    before = size(model)
    after = rewritten(GuardedFoldConstantsPass(budget), model)
    assert budget // 2 <= size(after) - before <= budget
    assert not GuardedFoldConstantsPass(budget)(ir.from_proto(ir.to_proto(after))).modified
    pf.save(renamed(after), tmp_path / "renamed.onnx")
    assert not GuardedFoldConstantsPass(budget)(pf.load(tmp_path / "renamed.onnx")).modified


def test_growth_is_remembered_in_external_data(tmp_path):
    text = """g (float[1] x) => (float[20000] y, float[20000] z) <int64[1] s = {20000}> {
        a = ConstantOfShape<value=float[1] {1}>(s)  y = Add(x, a)
        b = ConstantOfShape<value=float[1] {2}>(s)  z = Add(x, b) }"""
    rewrite = GuardedFoldConstantsPass(100_000)
    after = rewritten(rewrite, text)
    assert op_types(after).count("ConstantOfShape") == 1
    prefer_external_data(after)
    pf.save(after, tmp_path / "m.onnx")
    assert len(list(tmp_path.iterdir())) == 2
    assert not rewrite(pf.load(tmp_path / "m.onnx")).modified


def test_nested_constant_ifs_are_inlined_without_name_clashes():
    after = rewritten(
        GuardedFoldConstantsPass(),
        """g (float[N] x) => (float[N] y) <bool yes = {1}> {
            h = If(yes) <then_branch = a () => (float[N] t) <float w = {2}> { t = Mul(x, w) },
                         else_branch = b () => (float[N] t) { t = Neg(x) }>
            y = If(yes) <else_branch = d () => (float[N] t) { t = Neg(h) },
                         then_branch = c () => (float[N] u) <float w = {3}> {
                u = If(yes) <then_branch = e () => (float[N] t) { t = Add(h, w) },
                             else_branch = f () => (float[N] t) { t = Abs(h) }> }> }""",
    )
    assert op_types(after) == ["Mul", "Add"]


def poisoned(text, name, numbers):
    model = parse(text)
    node = next(node for node in model.graph if node.outputs[0].name == name)
    node.attributes.add(ir.AttrInt64s("value_ints", numbers))
    return model


@pytest.mark.parametrize("make", [GuardedFoldConstantsPass, pf.RepairShapesPass, pf.pipeline])
def test_a_constant_outside_int64_is_read_from_its_tensor_again(make):
    text = """g (float[T] x, float[6] cache) => (int64[1] n) <int64[1] s = {2}, int64[1] e = {MAX}>
        { t = Slice(x, s, e)  kv = Concat<axis=0>(cache, t)  n = Constant<value_ints=[0]>() }"""
    model = poisoned(text, "n", [2**63 + 3])
    model.graph[1].outputs[0].shape = ir.Shape([2**63 + 3])
    after = pf.RepairShapesPass()(make()(model)).model
    assert run(after, {"x": np.zeros(5, "f"), "cache": np.zeros(6, "f")})[0].tolist() == [9]


def test_a_slice_end_outside_int64_means_the_end():
    text = "g (float[T] x) => (float[?] y) <int64[1] s = {1}> { e = Constant<value_ints=[0]>() y = Slice(x, s, e) }"
    after = pf.pipeline()(poisoned(text, "e", [2**63 + 3])).model
    assert run(after, {"x": np.arange(3, dtype="f")})[0].tolist() == [1, 2]


def test_any_other_constant_outside_int64_is_an_error_that_names_it():
    text = "g (int64[1] x) => (int64[1] y) { [lost] k = Constant<value_ints=[0]>() y = Add(x, k) }"
    with pytest.raises(pf.InputError, match=r"Constant lost holds \[9223372036854775811\]"):
        GuardedFoldConstantsPass()(poisoned(text, "k", [2**63 + 3]))


def test_a_loop_that_never_runs_keeps_its_empty_result():
    # ONNX Runtime cannot infer the 2, and so gives [0, 0]; folding the target would give [0, 2].
    rewrite = pf.pipeline()
    text = """g (float[2] x, int64 n) => (float[?,?] y) <bool go = {1}> {
        s = Shape(x)  t = Abs(s)
        y = Loop(n, go) <body = b (int64 i, bool c) => (bool d, float[?] row) { d = Identity(c) row = Reshape(x, t) }> }"""
    rewritten(rewrite, text, feeds=[{"x": [2], "n": {"v": n}} for n in (0, 2)])


SLICED = """five = Constant<value=int64[1] {5}>() two = Constant<value=int64[1] {2}>()
    one = Constant<value=int64[1] {1}>() end = Sub(five, two) part = Slice(x, one, end)"""


@pytest.mark.parametrize("rewrite", [GuardedFoldConstantsPass, pf.pipeline])
@pytest.mark.parametrize("sliced", [SLICED, "part = lab.cut(x)"], ids=["graph", "function"])
def test_a_slice_of_opset_10_does_not_take_its_inputs_buffer(rewrite, sliced):
    # With constant bounds, that opset's inference says that `part` has the length N.
    text = f"""g (float[N] x) => (float[?] a, float[?] b)
        {{ twice = Add(x, x) {sliced} a = Neg(twice) b = Neg(part) }}
        <domain: "lab", opset_import: ["": 10]> cut (x) => (part) {{ {SLICED} }}"""
    rewritten(rewrite(), text, opset=10)


@pytest.mark.parametrize("rewrite", [GuardedFoldConstantsPass, pf.pipeline])
def test_a_slice_of_opset_10_with_bounds_from_its_caller(rewrite):
    called = SLICED.replace("Slice(", "lab.cut(")
    text = f"""g (float[N] x) => (float[?] a, float[?] b)
        {{ twice = Add(x, x) {called} a = Neg(twice) b = Neg(part) }}
        <domain: "lab", opset_import: ["": 10]>
        cut (x, one, end) => (part) {{ part = Slice(x, one, end) }}"""
    rewritten(rewrite(), text, opset=10)


@pytest.mark.parametrize("rewrite", [GuardedFoldConstantsPass, pf.pipeline])
def test_a_slice_of_opset_10_in_a_loop(rewrite):
    text = f"""g (float[N] x) => (float[?] p, float[?] q) <int64 n = {{2}}, bool go = {{1}}> {{
        p, q = Loop(n, go, x, x) <body = t (int64 i, bool c, float[?] u, float[?] v)
            => (bool d, float[?] a, float[?] b)
            {{ d = Identity(c) twice = Add(x, x) {SLICED} a = Neg(twice) b = Neg(part) }}> }}"""
    rewritten(rewrite(), text, opset=10)


@needs_new_runtime("rejects the original")
def test_an_inlined_branch_keeps_what_would_stop_the_load():
    # The kernel accepts -1 beside a literal 0. Load-time inference does not, once it sees both.
    text = """g (float[N,0] x) => (float[?,?] y) <bool yes = {1}, int64[1] any = {-1}> {
        y = If(yes) <then_branch = t () => (float[?,?] a) {
            none = Shape<start=1>(x) target = Concat<axis=0>(any, none) a = Reshape<allowzero=1>(x, target)
        }, else_branch = e () => (float[?,?] b) { b = Neg(x) }> }"""
    assert "If" not in op_types(rewritten(GuardedFoldConstantsPass(), text))


def test_an_operand_that_a_later_node_shows_to_be_constant():
    text = """g (float[N] x, float[2,3] w) => (int32[1] n, float[3] y) <int64[1] base = {-1}> {
        s = Shape(x)  p = Pow(base, s)  n = Cast<to=6>(p)  y = MatMul(x, w) }"""
    rewritten(pf.pipeline(), text)


def test_a_target_is_not_left_half_folded_for_the_optimizer():
    model = parse(
        """g (float[B,4,T] x) => (float[?,?,?] y)
        <int64 first = {0}, int64[1] zero = {0}, int64[1] one = {1}, int64[1] two = {2}>
        { s = Shape(x)  b = Gather(s, first)  rows = Unsqueeze(b, zero)  width = Gather(s, one)
          length = Gather(s, two)  t = Concat<axis=0>(rows, width, length)  y = Reshape(x, t) }"""
    )
    GuardedFoldConstantsPass()(model)
    optimized = onnxruntime.InferenceSession(ir.to_proto(model).SerializeToString())
    assert optimized.run(None, {"x": np.zeros((0, 4, 3), np.float32)})[0].shape == (0, 4, 3)


def test_a_filled_tensor_is_folded_although_its_shape_has_other_readers():
    text = """g (float[N] x) => (float[2,3,4] y) <int64[3] dims = {2, 3, 4}>
        { r = Reshape(x, dims)  ones = ConstantOfShape<value=float[1]{1}>(dims)  y = Add(r, ones) }"""
    assert op_types(rewritten(pf.GuardedFoldConstantsPass(), text, sizes=[24])) == [
        "Reshape",
        "Add",
    ]
