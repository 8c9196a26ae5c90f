"""Quantization annotations and device configurations follow the values that are rewritten."""

import numpy as np
import onnx
import onnx_ir as ir
import pytest

import onnx_preflight as pf
from weight_support import halves, proto, write

pytestmark = pytest.mark.skipif(
    not hasattr(ir, "NodeDeviceConfiguration"), reason="this onnx-ir has no device configurations"
)

BOUNDS = {"zero": np.array([0]), "one": np.array([1]), "end": np.array([2**63 - 1])}
WEIGHTS = {"half": halves(64, 64), "full": halves(4, 4).astype("f")}
# In each, a pass replaces `v` or its node, and the node `user` reads it.
GRAPHS = {
    "cast": "v = Cast<to=1>(half) [user] y = MatMul(x, v)",
    "moved cast": "t = Transpose(half) v = Cast<to=1>(t) [user] y = MatMul(x, v)",
    "folded": "v = Transpose(full) s = ReduceSum(x) [user] y = Mul(v, s)",
    "no-op": "v = Slice(x, zero, end) [user] y = Add(v, v)",
    "sentinel": "v = Slice(x, one, end) [user] y = Relu(v)",
    "branch": """c = Constant<value = bool {1}>() v = If(c) <
        then_branch = a () => (float[N,64] p) { p = Neg(x) },
        else_branch = b () => (float[N,64] q) { q = Abs(x) }> [user] y = Relu(v)""",
}


def annotated(body, value):
    text = f"g (float[N,64] x) => (float[?,?] y) {{ {body} }}"
    model = proto(text, ir_version=11, scale=np.float32(0.5), **BOUNDS, **WEIGHTS)
    note = model.graph.quantization_annotation.add(tensor_name=value)
    note.quant_parameter_tensor_names.add(key="SCALE_TENSOR", value="scale")
    model.configuration.add(name="pair", num_devices=2)
    configuration = user_of(model).device_configurations.add(
        configuration_id="pair", pipeline_stage=1
    )
    spec = configuration.sharding_spec.add(tensor_name=value, device=[0, 1])
    spec.sharded_dim.add(axis=1).simple_sharding.add(num_shards=2)
    return model


def user_of(model):
    return next(node for node in model.graph.node if node.name == "user")


def rewrite(model, tmp_path, **options):
    pf.rewrite(write(model, tmp_path / "in.onnx"), tmp_path / "out.onnx", verify=False, **options)
    return onnx.load(tmp_path / "out.onnx")


@pytest.mark.parametrize("weights", ["precast", "lazy"])
@pytest.mark.parametrize("name", GRAPHS)
def test_annotations_follow_the_value(tmp_path, name, weights):
    before = annotated(GRAPHS[name], "v")
    after = rewrite(before, tmp_path, weights=weights)
    assert after.graph.node != before.graph.node and after.configuration == before.configuration

    (note,) = after.graph.quantization_annotation
    assert note.tensor_name in user_of(after).input
    assert [entry.value for entry in note.quant_parameter_tensor_names] == ["scale"]
    (expected,) = user_of(before).device_configurations
    expected.sharding_spec[0].tensor_name = note.tensor_name
    assert list(user_of(after).device_configurations) == [expected]


@pytest.mark.parametrize(
    "body",
    ["[user] y = Slice(x, zero, end)", "[user] y = Transpose(full)"],
    ids=["no-op", "folded"],
)
def test_an_output_keeps_its_annotations(tmp_path, body):
    before = annotated(body, "y")
    after = rewrite(before, tmp_path)
    assert user_of(after).op_type in ("Identity", "Constant")
    assert after.graph.quantization_annotation == before.graph.quantization_annotation
    assert user_of(after).device_configurations == user_of(before).device_configurations


def test_a_scale_outlives_its_last_reader(tmp_path):
    after = rewrite(annotated("s = Reshape(scale, one) [user] y = Mul(x, s)", "x"), tmp_path)
    assert [node.op_type for node in after.graph.node] == ["Mul"]
    assert "scale" in [tensor.name for tensor in after.graph.initializer]
