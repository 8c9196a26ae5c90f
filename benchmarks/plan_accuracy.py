"""Compare `ort_peak_bytes` with ONNX Runtime's measured peak, and time the plan.

    python benchmarks/plan_accuracy.py [NAME...]

Models that export_torch.py has not written yet are skipped, and so are their variants.
"""

import sys
import time
from pathlib import Path

import numpy as np
import onnx
import onnx_ir as ir

import onnx_preflight as pf
from common import print_row
from onnx_preflight.dims import dim_names
from real_models import CACHE, MODELS, OCR_REC, download, fetch

sys.path.insert(0, str(Path(__file__).parent.parent / "models"))
from build_transformer import build

LOWEST_RATIO, HIGHEST_RATIO = 0.85, 1.3
MOST_SECONDS = 1
# The size of each dynamic dim, in the order of the inputs.
CASES = {
    "nemo_mel": [1, 4_800_000],
    "minilm": [8, 512],
    "ocr_det": [1, 960, 960],
    "magika": [256],
    "transformer_fp16": [1, 128],
    "transformer_precast": [1, 128],
    "ocr_rec": [16, 640],
    "resnet50": [16],
    "distilgpt2": [2, 512],
    "whisper_encoder": [2],
    "dinov2": [8],
    "wav2vec2": [1, 320_000],
    "t5_encoder": [4, 512],
    "minilm_fp16": [8, 512],
    "resnet50_fp16": [16],
    "minilm_int8": [8, 512],
    "resnet50_qdq": [16],
}


def precast(source, target):
    pf.rewrite(source, target, verify=False)


def to_float16(source, target):
    from onnxruntime.transformers.float16 import convert_float_to_float16

    onnx.save(convert_float_to_float16(onnx.load(source), keep_io_types=True), target)


def quantize_weights(source, target):
    from onnxruntime.quantization import quantize_dynamic

    quantize_dynamic(source, target)


def quantize_image_model(source, target):
    """Calibrated on one random image: only the memory matters here."""
    from onnxruntime.quantization import CalibrationDataReader, QuantType, quantize_static

    image = np.random.default_rng(0).random((1, 3, 224, 224), np.float32)
    feeds = iter([{pf.load(source).graph.inputs[0].name: image}])

    class Reader(CalibrationDataReader):
        def get_next(self):
            return next(feeds, None)

    quantize_static(source, target, Reader(), activation_type=QuantType.QUInt8)


# The model that each is made from, and how.
VARIANTS = {
    "transformer_precast": ("transformer_fp16", precast),
    "minilm_fp16": ("minilm", to_float16),
    "resnet50_fp16": ("resnet50", to_float16),
    "minilm_int8": ("minilm", quantize_weights),
    "resnet50_qdq": ("resnet50", quantize_image_model),
}


def locate(name):
    """Where a model is cached, after downloading or building it if this script can."""
    if name in MODELS:
        return fetch(name)
    if name == "ocr_rec":
        return download(name, OCR_REC)
    path = CACHE / f"{name}.onnx"
    if name == "transformer_fp16" and not path.exists():
        build(path)
    if name in VARIANTS and not path.exists():
        original, convert = VARIANTS[name]
        if (source := locate(original)).exists():
            convert(source, path)
    return path


def compare(name, path):
    """Print one row, and return whether it meets the targets."""
    dims = dict(zip(dim_names(pf.load(path)), CASES[name], strict=True))
    start = time.process_time()
    estimate = pf.plan(path, dims=dims).ort_peak_bytes
    seconds = time.process_time() - start
    measured = pf.plan(path, dims=dims, measure=True).measured_bytes
    ratio = estimate / measured
    sizes = " x ".join(f"{size:,}" for size in CASES[name])
    mebibytes = (f"{size / 2**20:.0f}" for size in (estimate, measured))
    print_row(name, sizes, *mebibytes, f"{ratio:.2f}", f"{seconds:.2f}")
    return LOWEST_RATIO <= ratio <= HIGHEST_RATIO and seconds < MOST_SECONDS


def main(names):
    empty = '<ir_version: 10, opset_import: ["": 18]> g (float x) => (float x) {}'
    pf.plan(ir.from_onnx_text(empty))  # so that no row pays for the imports
    print_row("Model", "Sizes", "Estimate, MiB", "Measured, MiB", "Ratio", "Plan, s", header=True)
    chosen = [name for name in CASES if name in names or not names]
    passed = [compare(name, path) for name in chosen if (path := locate(name)).exists()]
    return 0 if all(passed) else 1


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
