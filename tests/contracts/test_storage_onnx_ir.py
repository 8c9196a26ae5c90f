"""What onnx-ir and protobuf lose or refuse, which `storage` makes up for."""

import numpy as np
import onnx
import onnx_ir as ir
import pytest
from google.protobuf.message import DecodeError

from weight_support import linear, proto


def test_a_tensors_metadata_is_written_twice():
    model = linear()
    model.graph.initializer[0].metadata_props.add(key="key", value="value")
    assert len(ir.to_proto(ir.from_proto(model)).graph.initializer[0].metadata_props) == 2


def test_sparse_initializers_are_dropped():
    model = linear()
    model.graph.sparse_initializer.add().values.name = "s"
    assert not ir.to_proto(ir.from_proto(model)).graph.sparse_initializer


def test_annotations_of_function_inputs_are_dropped():
    model = proto("""g (float x) => (float y) { y = lab.F(x) }
        <domain: "lab"> F (a) => (b) <float[2] a> { b = Neg(a) }""")
    assert ir.from_proto(model).functions["lab", "F", ""].inputs[0].type is None


def test_packed_floats_are_the_raw_bytes():
    values = np.float32([1.5, -2])
    assert onnx.TensorProto(float_data=values).SerializeToString()[2:] == values.tobytes()


def test_protobuf_refuses_forty_nested_graphs():
    model = onnx.ModelProto()
    graph = model.graph
    for _ in range(40):
        graph = graph.node.add().attribute.add().g
    with pytest.raises(DecodeError):
        onnx.ModelProto.FromString(model.SerializeToString())


def test_subgraphs_raises_on_a_graph_attribute_of_a_function():
    branch = ir.RefAttr("then_branch", "branch", ir.AttributeType.GRAPH)
    body = ir.Graph([], [], nodes=[ir.Node("", "If", [], [branch])])
    with pytest.raises(TypeError, match="Expected a Graph"):
        list(body.subgraphs())


def test_an_input_that_is_also_an_output_gets_the_outputs_shape():
    model = proto("g (float[N] x) => (float[1] x) { }")
    assert ir.from_proto(model).graph.inputs[0].shape == [1]
