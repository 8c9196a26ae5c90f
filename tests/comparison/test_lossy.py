"""Each model in `lossy/` against its twin. `t5ok` and `t5big` are a tiny T5 encoder with random
weights, and ONNX Runtime's fp16 conversion of it. One layer of `t5big` gives values past 65504."""

from pathlib import Path

import onnx
import onnx_ir as ir
from onnxruntime.transformers.onnx_model import OnnxModel

import onnx_preflight as pf
from support import feeds_at, load_case, parse, run

LOSSY = Path(__file__).parent / "lossy"


def t5_samples():
    (feed,) = feeds_at(ir.load(LOSSY / "t5ok.onnx"), [5])
    feed["attention_mask"][:] = [1, 1, 1, 1, 0]
    return [feed]


def test_a_healthy_fp16_copy_passes():
    report = pf.compare(LOSSY / "t5ok.onnx", LOSSY / "t5ok.f16.onnx", inputs=t5_samples())
    assert report.ok and report.keep_fp32 == []
    assert 0 < report.layers[0].error < 0.002  # the mask of -3e38 became -65504, which is no error


def test_the_nodes_to_keep_mend_a_real_conversion():
    a, samples = LOSSY / "t5big.onnx", t5_samples()
    report = pf.compare(a, LOSSY / "t5big.f16.onnx", inputs=samples)
    first = report.layers[0]
    assert not report.ok
    assert (first.node, first.cause) == (
        "/encoder/block.2/layer.1/DenseReluDense/wo/MatMul",
        "overflow",
    )
    assert first.node in report.keep_fp32 and len(report.keep_fp32) < 30

    converter = OnnxModel(onnx.load(a))
    converter.convert_float_to_float16(
        use_symbolic_shape_infer=False, keep_io_types=True, node_block_list=report.keep_fp32
    )
    converter.remove_cascaded_cast_nodes()
    assert pf.compare(a, converter.model, inputs=samples).ok


def test_an_overflow_fails_and_its_first_node_is_named():
    a, feeds = load_case(LOSSY / "fp16_overflow.onnxtxt")
    report = pf.compare(a, LOSSY / "fp16_overflow_B.onnxtxt", inputs=feeds, min_cosine=-1)
    assert not report.ok and report.outputs[0].nonfinite == 2
    assert (report.layers[0].node, report.layers[0].cause) == ("MatMul(wide)", "overflow")
    assert report.keep_fp32 == ["MatMul(wide)", "Mul(y)"]


def test_an_overflow_that_the_cpu_hides_is_found():
    path = LOSSY / "fp16_norm_square.onnxtxt"
    b, (feed,) = load_case(path)
    text = path.read_text().replace("float16", "float").replace("{16384}", "{2}")
    a = parse(text.replace("{168}", "{1e-5}").replace("15360, 16384, 15360, 14336", "1, 2, 1, 0.5"))
    assert run(b, feed)[0].all()
    report = pf.compare(a, b, inputs={"x": feed["x"].astype("float32")})
    assert report.outputs[0].failure == "B's values are all 0"
    assert (report.layers[0].node, report.layers[0].cause) == ("square", "overflow")
    assert report.keep_fp32[0] == "square" and report.mended[0].cosine > 0.9999


def test_lost_scores_are_not_hidden_by_boxes():
    path = LOSSY / "scores_share_box_scale.onnxtxt"
    b, feeds = load_case(path)
    text = path.read_text().split("[coarse]")[0].replace("all =", "[join] y =")
    report = pf.compare(parse(text + "}"), b, inputs=feeds)
    (output,) = report.outputs
    assert output.cosine > 0.9999 and output.channel_cosine == 0
    assert output.failure == "in channels 4, 5 of axis 1, B's values are all 0"
    assert (report.layers[0].node, report.layers[0].cause) == ("join", "step")
    assert "a step of 2.51 is too coarse for channels 4, 5" in report.layers[0].why
