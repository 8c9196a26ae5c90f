import onnx
import onnx_ir as ir
import pytest

import onnx_preflight as pf
from onnx_preflight.dims import TORCH_RANGES_KEY, stored_dims
from support import parse, rewritten

TRACE = "File /home/someone/model.py, line 7"
TEXT = """g (float[N] x, bool c) => (float[N] y) <float[1] w = {2}, float[N] t> {
      k = Constant<value = float[1] {3}>()  t = lab.F(x, w)  y = If(c) <
        then_branch = a () => (float[N] p) { p = Add(t, k) },
        else_branch = b () => (float[N] q) { q = Neg(t) }> }
    <domain: "lab", opset_import: ["": 18]> F (u, v) => (r) { r = Mul(u, v) }"""


def trace_everything(message):
    """Put the trace in every doc string, and in the metadata of all but the model itself."""
    for _, held in message.ListFields():
        for part in held if hasattr(held, "add") else [held]:
            if hasattr(part, "ListFields"):
                trace_everything(part)
    if hasattr(message, "doc_string"):
        message.doc_string = TRACE
    if hasattr(message, "metadata_props") and not isinstance(message, onnx.ModelProto):
        message.metadata_props.add(key="pkg.torch.onnx.stack_trace", value=TRACE)


@pytest.fixture
def traced():
    proto = ir.to_proto(parse(TEXT))
    trace_everything(proto)
    proto.metadata_props.add(key="sample_rate", value="16000")
    proto.graph.metadata_props.add(key=TORCH_RANGES_KEY, value="{s7: VR[4, 96]}")
    proto.graph.input[0].metadata_props.add(key="unit", value="volt")
    proto.graph.node[1].metadata_props.add(key="namespace", value=TRACE)
    return proto


def test_pass_drops_every_trace(traced):
    after = rewritten(pf.StripPass(), ir.from_proto(traced), feeds=[{"x": [2], "c": {"v": True}}])
    assert TRACE.encode() not in ir.to_proto(after).SerializeToString()


def test_file_keeps_the_metadata_of_the_model(traced, tmp_path):
    onnx.save(traced, tmp_path / "a.onnx")
    report = pf.rewrite(tmp_path / "a.onnx", tmp_path / "b.onnx", strip=True, prove_only=True)
    assert report.verification.proven
    assert TRACE.encode() not in (tmp_path / "b.onnx").read_bytes()
    after = pf.load(tmp_path / "b.onnx")
    assert after.metadata_props == {"sample_rate": "16000"}
    assert after.graph.inputs[0].metadata_props == {"unit": "volt"}
    assert stored_dims(after)["N"].high == 96
