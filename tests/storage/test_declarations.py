"""A model that declares a thing twice is read as ONNX Runtime reads it, or is refused."""

import numpy as np
import onnx
import pytest
from onnx import helper, numpy_helper

import onnx_preflight as pf
from common import same_bits
from onnx_preflight.onnxscript_hook import optimize
from support import run, session
from weight_support import proto

FLOAT, INT64 = onnx.TensorProto.FLOAT, onnx.TensorProto.INT64
OTHER_DECLARATIONS = {
    "narrower": helper.make_tensor_value_info("x", FLOAT, [1, 4]),
    "wider": helper.make_tensor_value_info("x", FLOAT, [None, None]),
    "another type": helper.make_tensor_value_info("x", INT64, ["N", 4]),
    "no type": onnx.ValueInfoProto(name="x"),
}


@pytest.mark.parametrize("output", OTHER_DECLARATIONS.values(), ids=OTHER_DECLARATIONS)
def test_the_output_does_not_change_the_input(output):
    model = proto("g (float[N,4] x) => (int64[2] shape) { shape = Shape(x) }")
    model.graph.input[0].doc_string = "rows of features"
    model.graph.output.append(output)

    result = pf.simplify(model)

    assert result.graph.input == model.graph.input
    shape, same = run(result, {"x": np.ones((3, 4), np.float32)})
    assert shape.tolist() == [3, 4] and same.shape == (3, 4)
    assert pf.check(model).findings == []


def test_a_model_that_fixes_such_an_input_is_different():
    original = proto("g (float[N] x) => (float[?] y, float[1] x) { y = Relu(x) }")
    fixed = proto("g (float[1] x) => (float[?] y, float[1] x) { y = Relu(x) }")
    assert pf.verify(original, fixed).verdict == "different"


def test_a_loop_may_pass_on_its_input(tmp_path):
    model = proto("""g (float[N] x) => (float[?] y, int64[?,1] sizes) <int64 n = {2}> {
        y, sizes = Loop(n, "", x) <body = b (int64 i, bool c, float[?] v)
            => (bool c, float[1] v, int64[1] size) { size = Shape(v) }> }""")
    onnx.save(model, tmp_path / "m.onnx")
    (body,) = pf.load(tmp_path / "m.onnx").graph.subgraphs()
    assert not body.inputs[2].shape.is_static()
    assert run(pf.simplify(model), {"x": np.ones(3, np.float32)})[1].tolist() == [[3], [3]]


X = {"x": np.float32([[[-1, 2], [3, -4]]])}
FUNCTION = """g (float[1,2,2] x) => (float[1,2,2] y) { y = lab.F(x) }
    <domain: "lab", opset_import: ["": 18]>
    F <%s> (a) => (b) { b = LeakyRelu<alpha: float = @slope>(a) }"""


def with_two_initializers(first, second):
    model = proto("g (float[1,2,2] x) => (float[1,2,2] y) { s = ReduceSum(w)  y = Mul(x, s) }")
    model.graph.initializer.extend(numpy_helper.from_array(each, "w") for each in (first, second))
    return model


def shadowing(outer):
    return proto(f"""g (float[1,2,2] x) => (float[1,2,2] y) <bool c = {{1}}, float k = {{{outer}}}> {{
        y = If(c) <then_branch = t () => (float[1,2,2] a) <float k = {{5}}> {{ a = Mul(x, k) }},
                   else_branch = e () => (float[1,2,2] b) {{ b = Add(x, k) }}> }}""")


def three_opsets():
    model = proto("g (float[1,2,2] x) => (float[1,2,2] y) { y = Softmax(x) }", opset=11)
    model.opset_import.extend([helper.make_opsetid("ai.onnx", 13), helper.make_opsetid("", 11)])
    return model


def type_in_value_info():
    model = proto("g (float[1,2,2] x) => (float[1,2,2] y) { y = Neg(x) }")
    model.graph.value_info.extend(model.graph.input)
    model.graph.input[0].ClearField("type")
    return model


def default_and_none():
    model = proto(FUNCTION % "slope: float = 0.5")
    model.functions[0].attribute.append("slope")
    return model


def wide_bools():
    model = proto("g (float[1,2,2] x) => (float[1,2,2] y) { f = Cast<to=1>(w)  y = Mul(x, f) }")
    model.graph.initializer.add(name="w", data_type=9, dims=[2, 2], int32_data=[256, 2, -1, 0])
    return model


def version_zero():
    model = proto("g (float[1,2,2] x) => (float[1,2,2] y) { y = Neg(x) }")
    model.model_version = 0
    return model


ONE_MEANING = {
    "equal weights": with_two_initializers(*np.ones((2, 5000), np.float32)),
    "small initializers": with_two_initializers(*np.arange(62, dtype=np.float32).reshape(2, 31)),
    "a copy of an outer constant": shadowing(5),
    "three opsets": three_opsets(),
    "a type in value_info": type_in_value_info(),
    "a default and none": default_and_none(),
    "wide bools": wide_bools(),
    "version zero": version_zero(),
}
SEVERAL_MEANINGS = {
    "initializer w is given twice": with_two_initializers(*np.eye(2, 5000, 2000, np.float32)),
    "attribute slope is given twice": proto(FUNCTION % "slope: float = 1.0, slope: float = 2.0"),
    "attribute value_float is given twice": proto("""g (float x) => (float y) {
        c = Constant<value_float = 1.0, value_float = 2.0>()  y = Min(x, c) }"""),
    "k is an initializer of one branch": shadowing(2),
}


@pytest.mark.parametrize("model", ONE_MEANING.values(), ids=ONE_MEANING)
def test_the_runtimes_reading_is_kept(model):
    for result in pf.simplify(model, verify=False), optimize(model):
        assert same_bits(run(model, X), run(result, X))
        assert session(result).get_modelmeta().version == session(model).get_modelmeta().version
    assert pf.check(model).findings == []


@pytest.mark.parametrize("cause", SEVERAL_MEANINGS)
def test_a_model_with_several_meanings_is_refused(cause):
    for command in pf.simplify, pf.check:
        with pytest.raises(pf.InputError, match=cause):
            command(SEVERAL_MEANINGS[cause])


def test_the_runtime_feeds_an_outer_value_to_a_branch_that_has_its_own():
    assert same_bits(run(shadowing(2), X), [2 * X["x"]])


@pytest.mark.parametrize("outputs", ["y, y, z", "y, z"])
def test_an_output_that_is_listed_twice_must_keep_its_places(outputs):
    a, b = (
        proto(f"g (float[2] x) => ({names}) {{ y = Neg(x)  z = Abs(x) }}")
        for names in ("y, z, y", outputs)
    )
    assert pf.verify(a, b).verdict == "different"
