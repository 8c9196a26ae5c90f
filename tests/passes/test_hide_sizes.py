"""ONNX Runtime keeps a dead buffer for a later result of the same known shape."""

import numpy as np
import onnx_ir as ir
import onnxruntime as ort
import pytest

import onnx_preflight as pf
from memory_cases import measure
from support import op_types, parse, rewritten, run

SIDE = 1024


def u_shape(side):
    """Three temporaries of x's shape, a larger tensor in the middle, and three more of x's shape.

    The runtime cannot read the Reshape targets as they stand, so it knows none of these shapes.
    """
    return f"""g (float[{side},{SIDE}] x) => (float y)
        <int64[2] twice = {{2, 2}}, int64[1] zero = {{0}}> {{
        dims = Shape(x)  s = Abs(dims)  r = Reshape(x, s)
        a = Sin(r)  b = Cos(r)  c = Neg(r)  d = Sum(a, b, c)
        wide = Tile(d, twice)  wider = Sin(wide)  ends = Abs(s)
        starts = Mul(ends, zero)  cut = Slice(wider, starts, ends)
        e = Sin(cut)  f = Cos(cut)  g = Neg(cut)  h = Sum(e, f, g)
        y = ReduceMax<keepdims=0>(h) }}"""


def ordinary_feed():
    return {"x": np.random.default_rng(0).random((SIDE, SIDE), np.float32)}


def hidden_dims(model):
    dims = (dim for node in model.graph for dim in node.outputs[0].shape or ())
    return [dim for dim in dims if "hidden" in str(dim)]


def peak(model, tmp_path, mode):
    ir.save(model, tmp_path / "model.onnx")
    np.savez(tmp_path / "feed.npz", **ordinary_feed())
    return measure(tmp_path / "model.onnx", tmp_path / "feed.npz", mode)["peak"]


@pytest.mark.parametrize(("side", "mode"), [(SIDE, "plain"), (SIDE, "default"), ("N", "default")])
def test_the_result_needs_less_memory_than_with_its_sizes_in_sight(side, mode, tmp_path):
    text = u_shape(side)
    hidden = rewritten(pf.pipeline(), text, feeds=[ordinary_feed()])
    in_sight = pf.pipeline(skip=["hide-sizes"])(parse(text)).model
    assert peak(hidden, tmp_path, mode) < 0.9 * peak(in_sight, tmp_path, mode)


def test_open_dims_are_hidden_without_a_node():
    after = rewritten(pf.pipeline(), u_shape("N"), sizes=[0, 1, 3])
    in_sight = pf.pipeline(skip=["hide-sizes"])(parse(u_shape("N"))).model
    assert hidden_dims(after)
    assert op_types(after) == op_types(in_sight)


def test_a_range_does_not_change_what_is_hidden():
    results = [pf.pipeline(dims=dims)(parse(u_shape("N"))).model for dims in (None, ["N=1..4"])]
    assert ir.to_proto(results[0].graph) == ir.to_proto(results[1].graph)


def test_small_tensors_keep_their_sizes():
    after = rewritten(pf.pipeline(), u_shape(8))
    assert not hidden_dims(after) and "Size" not in op_types(after)


def test_sizes_that_the_original_showed_stay_in_sight():
    static = pf.pipeline(skip=["hide-sizes"])(parse(u_shape(SIDE))).model
    assert not pf.pipeline()(static).modified
    alone = rewritten(pf.HideSizesPass(), static, feeds=[ordinary_feed()])
    assert hidden_dims(alone)


@pytest.mark.parametrize(
    ("side", "options"), [("N", {"dims": {"N": SIDE}}), (SIDE, {"target": "openvino"})]
)
def test_shapes_stay_static_on_request_and_the_cost_is_told(side, options):
    with pf.collect_remarks() as remarks:
        after = pf.pipeline(**options)(parse(u_shape(side))).model
    assert all(node.outputs[0].shape.is_static() for node in after.graph)
    (warning,) = [remark for remark in remarks if remark.pass_name == "hide-sizes"]
    assert warning.warning and "shapes stay static" in warning.message


def test_a_target_shows_hidden_sizes_again():
    hidden = pf.pipeline()(parse(u_shape(SIDE))).model
    after = rewritten(pf.pipeline(target="openvino"), hidden, feeds=[ordinary_feed()])
    assert "Size" not in op_types(after)
    assert all(node.outputs[0].shape.is_static() for node in after.graph)


def test_each_pass_leaves_hidden_sizes():
    hidden = pf.pipeline()(parse(u_shape(SIDE))).model
    assert [step.name for step in pf.pipeline().passes if step(hidden).modified] == []


def test_sizes_in_a_branch_are_hidden():
    inner = u_shape(SIDE).split("> {", 1)[1]
    text = f"""g (float[{SIDE},{SIDE}] x, bool flag) => (float z)
        <int64[2] twice = {{2, 2}}, int64[1] zero = {{0}}> {{
        z = If(flag) <then_branch = yes () => (float y) {{ {inner},
            else_branch = no () => (float n) {{ n = ReduceMin<keepdims=0>(x) }}> }}"""
    feeds = [ordinary_feed() | {"flag": np.array(flag)} for flag in (True, False)]
    assert "Size" in op_types(rewritten(pf.pipeline(), text, feeds=feeds))


def test_the_result_is_proven_and_can_be_prepared_for_a_quantizer(tmp_path):
    from onnxruntime.quantization import quant_pre_process

    source, result = tmp_path / "source.onnx", tmp_path / "result.onnx"
    ir.save(parse(u_shape(SIDE)), source)
    assert pf.rewrite(source, result).verification.verdict == "identical"
    assert pf.verify(source, result, prove_only=True).ok
    quant_pre_process(result, tmp_path / "prepared.onnx")
    assert run(tmp_path / "prepared.onnx", ordinary_feed()) == run(source, ordinary_feed())


@pytest.mark.parametrize("dtype", ["bfloat16", "float8e4m3fn"])
def test_the_zero_comes_from_an_input_that_size_has_a_kernel_for(dtype):
    text = u_shape(SIDE).replace("g (", f"g ({dtype}[2] k, ").replace("(float y)", "(y, z)")
    text = '<ir_version: 10, opset_import: ["": 19]>' + text[:-1] + "z = Cast<to=1>(k) }"
    after = pf.pipeline()(parse(text)).model
    assert "Size" in op_types(after)
    ort.InferenceSession(ir.to_proto(after).SerializeToString())


def test_static_sizes_behind_an_open_input_are_hidden():
    text = u_shape(SIDE).replace(f"float[{SIDE},{SIDE}] x", "float[N,M] v")
    text = text.replace("<int64", f"<int64[2] side = {{{SIDE}, {SIDE}}}, int64")
    text = text.replace("dims = Shape(x)", "m = ReduceMax(v)  x = Expand(m, side)  dims = Shape(x)")
    after = rewritten(pf.pipeline(), text, sizes=[1, 3])
    assert "Size" in op_types(after) and hidden_dims(after)


def in_a_function(side):
    inner = u_shape(side).split("> {", 1)[1]
    return f"""<ir_version: 10, opset_import: ["": 18, "lab": 1]>
        g (float[{side},{SIDE}] x) => (float y) <int64[2] twice = {{2, 2}}, int64[1] zero = {{0}}>
        {{ y = lab.U(x, twice, zero) }}
        <domain: "lab", opset_import: ["": 18]> U (x, twice, zero) => (y) {{ {inner}"""


def test_functions_are_inlined_only_where_sizes_in_them_must_be_hidden():
    after = rewritten(pf.pipeline(), in_a_function(SIDE), feeds=[ordinary_feed()])
    assert hidden_dims(after) and not after.functions
    assert pf.pipeline()(parse(in_a_function(8))).model.functions


def test_under_a_pin_functions_stay_and_the_cost_is_told():
    with pf.collect_remarks() as remarks:
        after = pf.pipeline(dims={"N": SIDE})(parse(in_a_function("N"))).model
    assert after.functions
    assert any(remark.warning and "shapes stay static" in remark.message for remark in remarks)
