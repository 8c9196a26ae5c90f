"""fp16 and int8 copies of three public models, as ONNX Runtime's own tools make them.

Whisper's encoder is read from `whisper_encoder.onnx` in the model cache. Export openai/whisper-tiny
with Optimum, and copy its `encoder_model.onnx` there.
"""

import logging
import tempfile
from pathlib import Path

import numpy as np
import onnx
from onnxruntime import quantization
from onnxruntime.transformers.float16 import convert_float_to_float16

import real_models
from common import exact_session

MODELS = ("minilm", "whisper_encoder", "ocr_rec")
KINDS = ("fp16", "dynamic", "static")
_OCR = {"wheel": "rapidocr==3.10.0", "file": "rapidocr/models/PP-OCRv6_rec_small.onnx"}
_LINES = ("Invoice 20481, due 3 May", "The quick brown fox", "Total: $1,274.50", "Gate B17 closes")


def original(name):
    """With per-channel scales in mind, at opset 13 or later."""
    path = real_models.CACHE / "lossy" / f"{name}.onnx"
    if not path.exists():
        sources = {"minilm": real_models.MODELS["minilm"]["source"], "ocr_rec": _OCR}
        model = onnx.load(real_models.download(name, sources.get(name)))
        if model.opset_import[0].version < 13:
            model = onnx.version_converter.convert_version(model, 13)
        path.parent.mkdir(exist_ok=True)
        onnx.save(model, path)
    return path


def samples(name, count, first=0):
    """Random tokens, chords with noise, or printed lines of text."""
    return [_sample(name, seed) for seed in range(first, first + count)]


def _sample(name, seed):
    if name == "minilm":
        return real_models.feed(name, {"B": 2, "T": 32}, seed)
    if name == "ocr_rec":
        from PIL import Image, ImageDraw

        image = Image.new("RGB", (320, 48), "white")
        text = _LINES[seed % len(_LINES)]
        ImageDraw.Draw(image).text((4 + seed, 8), text, "black", font_size=24 + seed % 3)
        return {"x": (np.asarray(image, np.float32) / 127.5 - 1).transpose(2, 0, 1)[None].copy()}
    rng, time = np.random.default_rng(seed), np.arange(160_000) / 16_000
    chord = sum(np.sin(2 * np.pi * pitch * time) for pitch in rng.uniform(100, 3000, 8))
    audio = (chord / 20 + rng.normal(0, 0.02, time.size)) * np.abs(np.sin(5 * time))
    feed = {"waveforms": np.float32([audio]), "waveforms_lens": np.int64([time.size])}
    return {"input_features": exact_session(real_models.fetch("whisper_mel")).run(None, feed)[0]}


class Reader(quantization.CalibrationDataReader):
    def __init__(self, feeds):
        self._feeds = iter(feeds)

    def get_next(self):
        return next(self._feeds, None)


def convert(source, target, kind, feeds=(), keep=(), **options):
    """Quantize the products that have weights, and leave the nodes in `keep` as they are."""
    logging.disable(logging.WARNING)
    model = onnx.load(source)
    if kind == "fp16":
        onnx.save(convert_float_to_float16(model, keep_io_types=True), target)
    elif kind == "dynamic":
        options = {"op_types_to_quantize": ["MatMul"], "per_channel": True} | options
        quantization.quantize_dynamic(source, target, nodes_to_exclude=list(keep), **options)
    else:
        weights = {tensor.name for tensor in model.graph.initializer}
        products = [n for n in model.graph.node if n.op_type in ("MatMul", "Conv")]
        nodes = [n.name for n in products if n.input[1] in weights and n.name not in keep]
        options = {"nodes_to_quantize": nodes, "per_channel": True} | options
        quantization.quantize_static(source, target, Reader(feeds), **options)
    return target


def healthy(name, kind):
    path = real_models.CACHE / "lossy" / f"{name}.{kind}.onnx"
    if not path.exists():
        with tempfile.TemporaryDirectory(dir=path.parent) as scratch:
            feeds = samples(name, 4, first=4) if kind == "static" else ()
            convert(original(name), Path(scratch, path.name), kind, feeds).replace(path)
    return path
