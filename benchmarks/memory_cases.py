"""The models and sizes at which memory is measured, and the measurement itself."""

import json
import os
import subprocess
import sys
from pathlib import Path

import numpy as np

import onnx_preflight as pf
import real_models
from real_models import CACHE, MODELS

MIB = 1 << 20
# Models that are not in real-models.json come from the export scripts beside this file.
SIZES = {
    "piper": {"T": 200},
    "kokoro": {"T": 60},
    "minilm": {"B": 8, "T": 512},
    "nemo_mel": {"B": 1, "N": 4_800_000},
    "whisper_mel": {"B": 8, "N": 480_000},
    "resample_44k": {"B": 1, "N": 4_800_000},
    "silero_vad": {"B": 4096, "N": 576, "SR": 16000},
    "magika": {"B": 128},
    "ocr_det": {"B": 1, "H": 960, "W": 960},
    "ocr_rec": [16, 640],
    "front_end": [4_800_000],
    "unet": [1, 768, 768],
    "unet_fixed": [],
    "unet_dynamo": [1, 768, 768],
    "unet_dynamo_fixed": [],
    "vit": [1, 768, 768],
    "vit_fixed": [],
    "vit_dynamo": [1, 768, 768],
    "vit_dynamo_fixed": [],
    "resnet50": [8],
    "distilgpt2": [1, 512],
    "whisper_encoder": [1],
    "dinov2": [4],
    "wav2vec2": [1, 160_000],
    "t5_encoder": [2, 512],
    "separator": [],
}


def locate(name):
    if name == "ocr_rec":
        return real_models.download(name, real_models.OCR_REC)
    return real_models.fetch(name) if name in MODELS else CACHE / f"{name}.onnx"


def feed_for(name, sizes=None):
    """Valid inputs. For an export, the sizes are its dynamic dims in the order of the inputs."""
    sizes = sizes or SIZES[name]
    if name in MODELS:
        return real_models.feed(name, sizes)
    rng, sizes, named = np.random.default_rng(0), iter(sizes), {}
    feed = {}
    for value in pf.load(locate(name)).graph.inputs:
        for dim in value.shape:
            if not isinstance(dim, int) and dim.value not in named:
                named[dim.value] = next(sizes)
        shape = [dim if isinstance(dim, int) else named[dim.value] for dim in value.shape]
        data = np.ones(shape) if value.dtype.is_integer() else rng.uniform(-1, 1, shape)
        feed[value.name] = data.astype(value.dtype.numpy())
    return feed


def pins_for(path, feed):
    """The `dims` that fix a model at the sizes of a feed."""
    return {
        f"{value.name}:{axis}": feed[value.name].shape[axis]
        for value in pf.load(path).graph.inputs
        for axis, dim in enumerate(value.shape)
        if not isinstance(dim, int)
    }


def measure(model, feed_file, mode="default", runtime=None):
    """What session_peak.py prints. `runtime` is a folder with another release of ONNX Runtime."""
    script = Path(__file__).with_name("session_peak.py")
    env = os.environ | ({"PYTHONPATH": str(runtime)} if runtime else {})
    command = [sys.executable, script, model, feed_file, mode]
    return json.loads(subprocess.run(command, env=env, stdout=subprocess.PIPE, check=True).stdout)
