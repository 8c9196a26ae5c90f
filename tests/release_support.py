"""Graphs that a newer opset writes otherwise, or that an old release has no kernel for."""

import numpy as np

from support import parse

IMAGE, GRID = "float[1,2,4,4] x", "float[1,3,3,2] g"
# By name: the opset, the graph, and its ops after `--target ort-1.16`.
LOWERED = {
    "types only": (25, "(float[2,3] x) => (float[3,2] y) { t = Transpose(x)  y = Sin(t) }", "Transpose Sin"),
    "new default": (24, '(float[3] x) => (int32[3] y) { y = Cast<to=6, round_mode="up">(x) }', "Cast"),
    "gelu": (20, "(float[5,7] x) => (float[5,7] y) { y = Gelu(x) }", "Gelu"),
    "two equal gelus": (20, "(float[7] x) => (float[7] y) { a = Gelu(x)  b = Gelu(x)  y = Mul(a, b) }", "Gelu Mul"),
    "tanh gelu": (22, '(float[5,7] x) => (float[5,7] y) { y = Gelu<approximate="tanh">(x) }', "FastGelu"),
    "rms": (23, "(float[2,3,8] x, float[3,8] s) => (float[2,3,8] y) { y = RMSNormalization<axis=1>(x, s) }", "SimplifiedLayerNormalization"),
    "grid default": (20, f"({IMAGE}, {GRID}) => (float[1,2,3,3] y) {{ y = GridSample(x, g) }}", "GridSample"),
    "grid cubic": (22, f'({IMAGE}, {GRID}) => (float[1,2,3,3] y) {{ y = GridSample<mode="cubic">(x, g) }}', "GridSample"),
    "dft default": (20, "(float[1,4,8,1] x) => (float[1,4,8,2] y) { y = DFT(x) }", "DFT"),
    "dft axis": (20, '(float[1,4,8,1] x) => (float[1,4,8,2] y) <int64 a = {-3}> { y = DFT(x, "", a) }', "DFT"),
    "pool": (22, f"({IMAGE}) => (float[1,2,2,2] y) {{ y = MaxPool<kernel_shape=[3,3], strides=[2,2], ceil_mode=1>(x) }}", "MaxPool"),
    "trilu": (20, "(bool[3,3] x) => (bool[3,3] y) { y = Trilu<upper=0>(x) }", "Cast Trilu Cast"),
    "compare": (18, "(uint8[9] x) => (bool[9] y) <uint8 k = {1}> { y = Greater(x, k) }", "Cast Greater"),
    "pick": (18, "(bool[9] c, int8[9] a, int8[9] b) => (int8[9] y) { y = Where(c, a, b) }", "Cast Cast Where Cast"),
    "loop": (21, """(float[3] x) => (float[3] y) <int64 n = {2}, bool go = {1}> { y = Loop(n, go, x) <body = b
        (int64 i, bool c, float[3] s) => (bool d, float[3] t) { d = Identity(c)  t = Gelu(s) }> }""", "Loop Gelu"),
    "function": (20, """(float[3] x) => (float[3] y) { y = lab.F(x) }
        <domain: "lab", opset_import: ["": 20]> F (a) => (b) { b = Gelu(a) }""", "Gelu"),
}  # fmt: skip


def case(name):
    """The model and a feed for it."""
    opset, graph, _ = LOWERED[name]
    model, random = parse(f"g {graph}", opset=opset), np.random.default_rng(0)
    feed = {}
    for value in model.graph.inputs:
        draw = random.normal(size=value.shape.numpy())
        is_float = value.dtype.is_floating_point()
        feed[value.name] = (draw if is_float else np.abs(2 * draw).astype(int)).astype(
            value.dtype.numpy()
        )
    return model, feed
