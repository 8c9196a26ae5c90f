"""Export the stem separator and the mel front end into the model cache.

    pip install torch==2.13.0 onnx onnxscript tqdm
    pip install --no-deps demucs==4.1.0 demucs-onnx==0.3.4 einops julius executorch==1.1.0

The separator is HT-Demucs with random weights, each stored as fp16 behind a Cast, as it is
published for phones. The front end is ExecuTorch's, with the bound that its release 1.1.0 stores.
"""

import importlib.metadata
import runpy
import sys
from fractions import Fraction
from unittest import mock

import numpy as np
import onnx_ir as ir
import torch
from demucs.htdemucs import HTDemucs

from real_models import CACHE

SECONDS, RATE = Fraction("7.8"), 44_100
LARGE_CONSTANT = 10**6  # elements; the publisher halves its Fourier bases too


def do_without(*modules):
    """Stand in for what these packages import to read audio, download or compile."""
    sys.modules.update({name: mock.MagicMock() for name in modules})


def separator():
    torch.manual_seed(0)
    stems = ["drums", "bass", "other", "vocals"]
    network = HTDemucs(stems, bottom_channels=512, dconv_mode=3, segment=SECONDS).eval()
    # Fresh layer scales are near 0 and fresh biases are all equal, unlike trained ones.
    for name, parameter in network.named_parameters():
        if name.endswith(".scale"):
            torch.nn.init.uniform_(parameter, 0.1, 0.5)
        elif parameter.ndim == 1:
            parameter.data += 0.02 * torch.randn(len(parameter))
    do_without("soundfile", "soxr", "huggingface_hub")
    from demucs_onnx.export.patch import patch_htdemucs_for_onnx

    return patch_htdemucs_for_onnx(network)


def store_behind_cast(graph, value, tensor):
    half = ir.val(f"{value.name}_fp16", const_value=ir.tensor(tensor.numpy().astype(np.float16)))
    half.dtype, half.shape = ir.DataType.FLOAT16, tensor.shape
    graph.register_initializer(half)
    cast = ir.node("Cast", [half], {"to": ir.DataType.FLOAT})
    graph.insert_before(graph[0], cast)
    value.replace_all_uses_with(cast.outputs[0])


def export_separator(path):
    mix = torch.zeros(1, 2, int(SECONDS * RATE))
    names = {"input_names": ["mix"], "output_names": ["stems"]}
    with torch.no_grad():
        torch.onnx.export(separator(), (mix,), path, opset_version=17, dynamo=False, **names)
    model = ir.load(path)
    graph = model.graph
    for value in list(graph.initializers.values()):
        if value.const_value.dtype is ir.DataType.FLOAT:
            store_behind_cast(graph, value, value.const_value)
            del graph.initializers[value.name]
    for node in [node for node in graph if node.op_type == "Constant"]:
        tensor = node.attributes["value"].value
        if tensor.dtype is ir.DataType.FLOAT and tensor.size > LARGE_CONSTANT:
            store_behind_cast(graph, node.outputs[0], tensor)
            graph.remove(node)
    ir.save(model, path)


def export_front_end(path):
    files = importlib.metadata.distribution("executorch")
    script = files.locate_file("executorch/extension/audio/mel_spectrogram.py")
    do_without("executorch.exir", "executorch.backends.xnnpack.partition.xnnpack_partitioner")
    processor = runpy.run_path(str(script))["WhisperAudioProcessor"]
    network = processor(feature_size=128, max_audio_len=300, stack_output=True).eval()
    length = torch.export.Dim.DYNAMIC(max=network.max_audio_len * network.n_samples)
    options = {"dynamo": True, "dynamic_shapes": ({0: length},), "external_data": False}
    with torch.no_grad(), torch.fx.experimental._config.patch(backed_size_oblivious=True):
        torch.onnx.export(network, (torch.zeros(10**6),), path, **options)


if __name__ == "__main__":
    CACHE.mkdir(parents=True, exist_ok=True)
    export_separator(CACHE / "separator.onnx")
    export_front_end(CACHE / "front_end.onnx")
