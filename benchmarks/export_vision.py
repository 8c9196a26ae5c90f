"""Export a U-Net and a vision transformer with random weights into the model cache.

Each comes from both of PyTorch's exporters, with open sizes and with fixed ones. Needs torch.
"""

import torch
from torch import nn
from torch.nn import functional

from real_models import CACHE

SIDE = 768


def conv_block(channels_in, channels_out):
    return nn.Sequential(
        nn.Conv2d(channels_in, channels_out, 3, padding=1),
        nn.GroupNorm(8, channels_out),
        nn.GELU(),
        nn.Conv2d(channels_out, channels_out, 3, padding=1),
        nn.GroupNorm(8, channels_out),
        nn.GELU(),
    )


class UNet(nn.Module):
    def __init__(self, widths=(16, 32, 64, 128)):
        super().__init__()
        self.down = nn.ModuleList(map(conv_block, (3, *widths), widths))
        wide_to_narrow = zip(widths[::-1], widths[-2::-1])
        self.up = nn.ModuleList(conv_block(a + b, b) for a, b in wide_to_narrow)
        self.head = nn.Conv2d(widths[0], 2, 1)

    def forward(self, image):
        x, skips = self.down[0](image), []
        for block in self.down[1:]:
            skips.append(x)
            x = block(functional.max_pool2d(x, 2))
        for block in self.up:
            x = block(torch.cat([functional.interpolate(x, scale_factor=2.0), skips.pop()], 1))
        return self.head(x)


class Layer(nn.Module):
    def __init__(self, width, heads):
        super().__init__()
        self.heads = heads
        self.norm = nn.LayerNorm(width)
        self.qkv, self.out = nn.Linear(width, 3 * width), nn.Linear(width, width)
        self.mlp = nn.Sequential(
            nn.LayerNorm(width), nn.Linear(width, 4 * width), nn.GELU(), nn.Linear(4 * width, width)
        )

    def forward(self, x):
        batch, tokens, width = x.shape
        qkv = self.qkv(self.norm(x)).reshape(batch, tokens, 3, self.heads, width // self.heads)
        mixed = functional.scaled_dot_product_attention(*qkv.permute(2, 0, 3, 1, 4).unbind(0))
        x = x + self.out(mixed.transpose(1, 2).reshape(batch, tokens, width))
        return x + self.mlp(x)


class VisionTransformer(nn.Module):
    def __init__(self, width=192, heads=3, depth=4):
        super().__init__()
        self.patches = nn.Conv2d(3, width, 16, stride=16)
        self.layers = nn.Sequential(*(Layer(width, heads) for _ in range(depth)))
        self.head = nn.Linear(width, 10)

    def forward(self, image):
        return self.head(self.layers(self.patches(image).flatten(2).transpose(1, 2)).mean(1))


def export(name, network):
    network, free = network.eval(), torch.export.Dim.DYNAMIC
    small, large = (torch.zeros(2, 3, 64, 96),), (torch.zeros(1, 3, SIDE, SIDE),)
    traced = {"dynamo": False, "opset_version": 17, "input_names": ["image"]}
    dynamo = {"dynamo": True, "external_data": False, "verbose": False}
    axes = {"image": {0: "B", 2: "H", 3: "W"}}
    torch.onnx.export(network, small, CACHE / f"{name}.onnx", dynamic_axes=axes, **traced)
    torch.onnx.export(network, large, CACHE / f"{name}_fixed.onnx", **traced)
    shapes = ({0: free, 2: free, 3: free},)
    torch.onnx.export(
        network, small, CACHE / f"{name}_dynamo.onnx", dynamic_shapes=shapes, **dynamo
    )
    torch.onnx.export(network, large, CACHE / f"{name}_dynamo_fixed.onnx", **dynamo)


if __name__ == "__main__":
    CACHE.mkdir(parents=True, exist_ok=True)
    torch.manual_seed(0)
    export("unet", UNet())
    export("vit", VisionTransformer())
