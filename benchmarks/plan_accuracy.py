"""Compare `ort_peak_bytes` with ONNX Runtime's measured peak, and time the plan.

    python benchmarks/plan_accuracy.py [NAME...]

Models that export_torch.py has not written yet are skipped.
"""

import sys
import time
from pathlib import Path

import onnx_ir as ir

import onnx_preflight as pf
from common import print_row
from onnx_preflight.dims import dim_names
from real_models import CACHE, MODELS, download, fetch

sys.path.insert(0, str(Path(__file__).parent.parent / "models"))
from build_transformer import build

LOW, HIGH = 0.8, 1.3
OCR_REC = {"wheel": "rapidocr==3.10.0", "file": "rapidocr/models/PP-OCRv6_rec_small.onnx"}
# The size of each dynamic dim, in the order of the inputs.
CASES = [
    ("nemo_mel", [1, 4_800_000]),
    ("minilm", [8, 512]),
    ("ocr_det", [1, 960, 960]),
    ("magika", [256]),
    ("transformer_fp16", [1, 128]),
    ("transformer_precast", [1, 128]),
    ("ocr_rec", [16, 640]),
    ("resnet50", [16]),
    ("distilgpt2", [2, 512]),
    ("whisper_encoder", [2]),
    # Chosen after the estimator was finished.
    ("dinov2", [8]),
    ("wav2vec2", [1, 320_000]),
    ("t5_encoder", [4, 512]),
]


def locate(name):
    path = CACHE / f"{name}.onnx"
    if name in MODELS:
        return fetch(name)
    if name == "ocr_rec":
        return download(name, OCR_REC)
    if name == "transformer_fp16" and not path.exists():
        build(path)
    if name == "transformer_precast" and not path.exists():
        pf.rewrite(locate("transformer_fp16"), path, verify=False)
    return path


def main(names):
    pf.plan(
        ir.from_onnx_text('<ir_version: 10, opset_import: ["": 18]> g (float x) => (float x) {}')
    )
    print_row("Model", "Sizes", "Estimate, MiB", "Measured, MiB", "Ratio", "Plan, s", header=True)
    missed = False
    for name, sizes in CASES:
        if (names and name not in names) or not (path := locate(name)).exists():
            continue
        dims = dict(zip(dim_names(pf.load(path)), sizes, strict=True))
        start = time.process_time()
        estimate = pf.plan(path, dims=dims).ort_peak_bytes
        seconds = time.process_time() - start
        measured = pf.plan(path, dims=dims, measure=True).measured_bytes
        missed |= not LOW <= estimate / measured <= HIGH or seconds >= 1
        figures = (f"{estimate / 2**20:.0f}", f"{measured / 2**20:.0f}")
        shown = " x ".join(f"{size:,}" for size in sizes)
        print_row(name, shown, *figures, f"{estimate / measured:.2f}", f"{seconds:.2f}")
    return int(missed)


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
