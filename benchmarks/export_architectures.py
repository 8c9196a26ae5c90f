"""Export tiny models of many architectures, with random weights, for architectures.py.

Needs torch and transformers. Usage: python benchmarks/export_architectures.py [NAME...]

Each goes through both of PyTorch's exporters, into `architectures/` in the model cache:
NAME.script.onnx, NAME.dynamo.onnx, and its example inputs as NAME.npz. An exporter that cannot take
the model leaves its reason in a `.failed` file. What exists is not made again.
"""

import sys
import warnings
from typing import NamedTuple

import numpy as np
import torch
import transformers as hf
from torch import nn
from torch.nn import functional

from export_vision import UNet
from real_models import CACHE

FOLDER = CACHE / "architectures"
ENCODER = {
    "hidden_size": 16,
    "num_hidden_layers": 1,
    "num_attention_heads": 2,
    "intermediate_size": 32,
}
TEXT = {**ENCODER, "vocab_size": 50, "max_position_embeddings": 66}
DECODER = {**TEXT, "num_key_value_heads": 1, "use_cache": False}
STAGES = {"hidden_sizes": [8, 8, 16, 16], "depths": [1, 1, 1, 1]}


class Inputs(NamedTuple):
    examples: dict
    axes: dict


def images(height, width, batch=2):
    axes = {0: "B", 2: "H", 3: "W"} if batch > 1 else {2: "H", 3: "W"}
    return Inputs({"pixel_values": torch.randn(batch, 3, height, width)}, {"pixel_values": axes})


def tokens(length=11, mask=True):
    examples = {"input_ids": torch.randint(3, 50, (2, length))}
    if mask:
        examples["attention_mask"] = torch.ones(2, length, dtype=torch.int64)
    return Inputs(examples, {name: {0: "B", 1: "T"} for name in examples})


def signal(name, *shape, axis):
    return Inputs({name: torch.randn(2, *shape)}, {name: {0: "B", axis: "N"}})


class Outputs(nn.Module):
    """A model of transformers, called for its first outputs."""

    def __init__(self, model, count=1, **options):
        super().__init__()
        self.model, self.count, self.options = model, count, options

    def forward(self, x, attention_mask=None):
        masks = {} if attention_mask is None else {"attention_mask": attention_mask}
        return tuple(self.model(x, **masks, **self.options)[: self.count])


def conv(channels_in, channels_out, stride=1):
    return nn.Sequential(nn.Conv2d(channels_in, channels_out, 3, stride, 1), nn.SiLU())


class Yolo(nn.Module):
    """A one-stage detector: a feature pyramid, a grid of anchors, and the best 100 boxes."""

    def __init__(self):
        super().__init__()
        self.stem = nn.Sequential(conv(3, 8, 2), conv(8, 8, 2), conv(8, 8, 2))
        self.down = nn.ModuleList([conv(8, 8, 2), conv(8, 8, 2)])
        self.up = nn.ModuleList([conv(16, 8), conv(16, 8)])
        self.head = nn.Conv2d(8, 5, 1)

    def forward(self, image):
        fine = self.stem(image)
        middle = self.down[0](fine)
        coarse = functional.max_pool2d(self.down[1](middle), 5, 1, 2)
        middle = self.up[0](torch.cat([functional.interpolate(coarse, scale_factor=2), middle], 1))
        fine = self.up[1](torch.cat([functional.interpolate(middle, scale_factor=2), fine], 1))
        boxes = torch.cat([self.decode(level) for level in (fine, middle, coarse)], 1)
        best = boxes[..., 4].topk(100, dim=1).indices
        return boxes.gather(1, best[..., None].expand(-1, -1, 5))

    def decode(self, level):
        steps = [torch.arange(size, dtype=torch.float32) + 0.5 for size in level.shape[2:]]
        grid = torch.stack(torch.meshgrid(*steps, indexing="ij"), -1).view(-1, 2)
        found = self.head(level).flatten(2).transpose(1, 2)
        return torch.cat([found[..., :2] + grid, found[..., 2:]], -1)


class Keypoints(nn.Module):
    """A detector of points: the best 20 of those whose score passes a threshold."""

    def __init__(self):
        super().__init__()
        self.cells = nn.Sequential(conv(3, 8, 2), conv(8, 16, 2))

    def forward(self, image):
        scores = functional.pixel_shuffle(self.cells(image), 4).flatten()
        return scores[scores > 0].topk(20).values


class Crnn(nn.Module):
    """A recognizer of text lines: convolutions, then an LSTM along the width."""

    def __init__(self):
        super().__init__()
        self.features = nn.Sequential(conv(3, 4), nn.MaxPool2d(2), conv(4, 4), nn.MaxPool2d(2))
        self.lstm = nn.LSTM(16, 8, bidirectional=True, batch_first=True)

    def forward(self, image):
        return self.lstm(self.features(image).flatten(1, 2).transpose(1, 2))[0]


class Denoiser(nn.Module):
    """A waveform U-Net around a GRU."""

    def __init__(self):
        super().__init__()
        self.down = nn.ModuleList([nn.Conv1d(1, 4, 8, 4), nn.Conv1d(4, 8, 8, 4)])
        self.gru = nn.GRU(8, 8, batch_first=True)
        self.up = nn.ModuleList([nn.ConvTranspose1d(8, 4, 8, 4), nn.ConvTranspose1d(4, 1, 8, 4)])

    def forward(self, audio):
        skip = self.down[0](audio).relu()
        states = self.gru(self.down[1](skip).transpose(1, 2))[0].transpose(1, 2)
        return self.up[1](self.up[0](states) + skip)


class Experts(nn.Module):
    """A mixture of experts: each token goes to its best two of four."""

    def __init__(self):
        super().__init__()
        self.tokens, self.positions = nn.Embedding(50, 8), nn.Embedding(48, 8)
        self.router = nn.Linear(8, 4)
        self.experts = nn.ModuleList(nn.Linear(8, 8) for _ in range(4))

    def forward(self, ids):
        x = (self.tokens(ids) + self.positions(torch.arange(ids.shape[1]))).flatten(0, 1)
        weights, chosen = self.router(x).softmax(-1).topk(2)
        mixed = torch.zeros_like(x)
        for index, expert in enumerate(self.experts):
            rows, rank = torch.where(chosen == index)
            update = expert(x[rows]) * weights[rows, rank, None]
            mixed = mixed.scatter_add(0, rows[:, None].expand(-1, 8), update)
        return mixed.view(*ids.shape, 8)


def resnet(**options):
    return hf.ResNetConfig(embedding_size=8, layer_type="basic", **STAGES, **options)


def detr():
    config = hf.DetrConfig(
        use_timm_backbone=False,
        use_pretrained_backbone=False,
        backbone=None,
        backbone_config=resnet(out_features=["stage4"]),
        d_model=16,
        num_queries=5,
        **{f"{side}_layers": 1 for side in ("encoder", "decoder")},
        **{f"{side}_ffn_dim": 16 for side in ("encoder", "decoder")},
    )
    return Outputs(hf.DetrForObjectDetection(config), 2)


def rt_detr():
    config = hf.RTDetrConfig(
        backbone_config=hf.RTDetrResNetConfig(
            embedding_size=8, layer_type="basic", out_indices=[2, 3, 4], **STAGES
        ),
        encoder_in_channels=[8, 16, 16],
        decoder_in_channels=[16, 16, 16],
        encoder_hidden_dim=16,
        d_model=16,
        encoder_ffn_dim=16,
        decoder_ffn_dim=16,
        decoder_layers=1,
        num_queries=30,
    )
    return Outputs(hf.RTDetrForObjectDetection(config), 2)


def segformer():
    config = hf.SegformerConfig(**STAGES, num_attention_heads=[1, 1, 2, 2], decoder_hidden_size=8)
    return Outputs(hf.SegformerForSemanticSegmentation(config))


def deeplab():
    config = hf.MobileNetV2Config(depth_multiplier=0.1, output_stride=8, tf_padding=False)
    return Outputs(hf.MobileNetV2ForSemanticSegmentation(config))


def swin():
    config = hf.SwinConfig(
        image_size=64, embed_dim=8, depths=[2, 1], num_heads=[1, 2], window_size=4
    )
    return Outputs(hf.SwinModel(config))


def swin2sr():
    config = hf.Swin2SRConfig(image_size=16, embed_dim=8, depths=[2], num_heads=[2], window_size=4)
    return Outputs(hf.Swin2SRForImageSuperResolution(config))


def mobilevit():
    config = hf.MobileViTConfig(hidden_sizes=[8, 8, 8], neck_hidden_sizes=[8] * 7, expand_ratio=1)
    return Outputs(hf.MobileViTModel(config))


def speech(kind, config, **options):
    layers = {"conv_dim": [8] * 3, "conv_kernel": [10, 3, 3], "conv_stride": [5, 2, 2]}
    positions = {"num_conv_pos_embeddings": 8, "num_conv_pos_embedding_groups": 2}
    return Outputs(kind(config(**ENCODER, **layers, **positions, **options)))


def speech_to_text():
    config = hf.Speech2TextConfig(
        d_model=16, encoder_layers=1, encoder_ffn_dim=16, conv_channels=8, max_source_positions=40
    )
    return Outputs(hf.models.speech_to_text.modeling_speech_to_text.Speech2TextEncoder(config))


class Codec(nn.Module):
    def __init__(self, model):
        super().__init__()
        self.encoder, self.decoder = model.encoder, model.decoder

    def forward(self, audio):
        return self.decoder(self.encoder(audio))


def encodec():
    config = hf.EncodecConfig(
        hidden_size=8, num_filters=2, upsampling_ratios=[4, 2], num_lstm_layers=1
    )
    return Codec(hf.EncodecModel(config))


def dac():
    config = hf.DacConfig(encoder_hidden_size=4, decoder_hidden_size=16, downsampling_ratios=[2, 4])
    return Codec(hf.DacModel(config))


def text(kind, config, **options):
    return Outputs(kind(config(**options)))


# Functions, so that only the models asked for are built.
ARCHITECTURES = {
    "yolo": lambda: (Yolo(), images(96, 128)),
    "keypoints": lambda: (Keypoints(), images(32, 48, batch=1)),
    "unet": lambda: (UNet((8, 8, 8, 8)), images(32, 48)),
    "roberta": lambda: (text(hf.RobertaModel, hf.RobertaConfig, **TEXT), tokens()),
    "longformer": lambda: (
        text(hf.LongformerModel, hf.LongformerConfig, **TEXT, attention_window=8),
        tokens(21),
    ),
    "detr": lambda: (detr(), images(96, 128)),
    "segformer": lambda: (segformer(), images(96, 128)),
    "swin": lambda: (swin(), images(64, 96)),
    "convnext": lambda: (text(hf.ConvNextModel, hf.ConvNextConfig, **STAGES), images(96, 128)),
    "resnet": lambda: (Outputs(hf.ResNetForImageClassification(resnet())), images(96, 128)),
    "dinov2": lambda: (
        text(hf.Dinov2Model, hf.Dinov2Config, **ENCODER, image_size=56),
        images(42, 70),
    ),
    "wav2vec2": lambda: (
        speech(hf.Wav2Vec2Model, hf.Wav2Vec2Config),
        signal("input_values", 400, axis=1),
    ),
    "conformer": lambda: (
        speech(hf.Wav2Vec2ConformerModel, hf.Wav2Vec2ConformerConfig, max_source_positions=40),
        signal("input_values", 400, axis=1),
    ),
    "speech_to_text": lambda: (speech_to_text(), signal("input_features", 50, 80, axis=1)),
    "encodec": lambda: (encodec(), signal("audio", 1, 203, axis=2)),
    "dac": lambda: (dac(), signal("audio", 1, 200, axis=2)),
    "crnn": lambda: (Crnn(), images(16, 48)),
    "denoiser": lambda: (Denoiser(), signal("audio", 1, 196, axis=2)),
    "mamba": lambda: (
        text(hf.MambaModel, hf.MambaConfig, **TEXT, state_size=4, use_cache=False),
        tokens(6, mask=False),
    ),
    "rwkv": lambda: (
        text(hf.RwkvModel, hf.RwkvConfig, **{**TEXT, "num_hidden_layers": 2}, use_cache=False),
        tokens(5, mask=False),
    ),
    "mixtral": lambda: (
        text(hf.MixtralModel, hf.MixtralConfig, **DECODER, num_local_experts=3),
        tokens(mask=False),
    ),
    "experts": lambda: (Experts(), tokens(mask=False)),
    "switch": lambda: (
        text(
            hf.SwitchTransformersEncoderModel,
            hf.SwitchTransformersConfig,
            **{"vocab_size": 50, "d_model": 16, "d_kv": 8, "d_ff": 16, "num_heads": 2},
            **{"num_layers": 2, "num_sparse_encoder_layers": 1, "num_experts": 2},
        ),
        tokens(),
    ),
    "deberta": lambda: (
        text(hf.DebertaV2Model, hf.DebertaV2Config, **TEXT, relative_attention=True),
        tokens(),
    ),
    "mpnet": lambda: (text(hf.MPNetModel, hf.MPNetConfig, **TEXT), tokens()),
    "opt": lambda: (text(hf.OPTModel, hf.OPTConfig, **DECODER, ffn_dim=16), tokens()),
    "swin2sr": lambda: (swin2sr(), images(16, 24)),
    "mobilevit": lambda: (mobilevit(), images(128, 192)),
    "deeplab": lambda: (deeplab(), images(64, 96)),
    "rt_detr": lambda: (rt_detr(), images(96, 128)),
}


def export(module, inputs, path, dynamo):
    if dynamo:
        options = {"dynamic_shapes": tuple(inputs.axes.values()), "external_data": False}
    else:
        options = {"dynamic_axes": inputs.axes, "opset_version": 17}
    examples, names = tuple(inputs.examples.values()), list(inputs.examples)
    torch.onnx.export(
        module, examples, path, input_names=names, dynamo=dynamo, verbose=False, **options
    )


def main(names):
    FOLDER.mkdir(parents=True, exist_ok=True)
    torch.set_num_threads(1)
    warnings.simplefilter("ignore")
    for exporter in ("script", "dynamo"):
        for name in names:
            path = FOLDER / f"{name}.{exporter}.onnx"
            if path.exists() or path.with_suffix(".failed").exists():
                continue
            torch.manual_seed(0)
            module, inputs = ARCHITECTURES[name]()
            np.savez(FOLDER / name, **{key: x.numpy() for key, x in inputs.examples.items()})
            try:
                export(module.eval(), inputs, path, dynamo=exporter == "dynamo")
            except Exception as error:  # the exporters' errors share no base class
                path.with_suffix(".failed").write_text(str(error))
            print(path.name, "done" if path.exists() else "failed", flush=True)


if __name__ == "__main__":
    main(sys.argv[1:] or list(ARCHITECTURES))
