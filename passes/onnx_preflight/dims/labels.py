"""What a report calls a dim whose name an exporter made up: `audio:1` says more than `s16`."""

from __future__ import annotations

import re
from collections.abc import Collection, Mapping

import onnx_ir as ir

from onnx_preflight.dims.ranges import dynamic_axes

# From PyTorch's two exporters, from tf2onnx and ONNX's shape inference, and from Paddle2ONNX.
_MADE_UP = re.compile(r"[su]\d+|.+_dynamic_axes_\d+|unk_+\d+|(?:p2o\.)?DynamicDimension\.\d+")
_WORD = re.compile(r"[A-Za-z_][\w.]*")


def dim_labels(model: ir.Model, apart: Collection[str] = ()) -> dict[str, str]:
    """The `input:axis` of the first axis that has each made-up name.

    Args:
        apart: The labels of axes that have a size of their own, and so do not stand for a name.
    """
    axes = dynamic_axes(model)
    names = {axis.declared for axis in axes}
    labels: dict[str, str] = {}
    for axis in axes:
        name = axis.declared or ""
        # `4*s1` needs a label of its own only if `s1` is not a dim.
        has_stray_word = any(_MADE_UP.fullmatch(w) and w not in names for w in _WORD.findall(name))
        if (_MADE_UP.fullmatch(name) or has_stray_word) and axis.label not in apart:
            labels.setdefault(name, axis.label)
    return labels


def with_labels(text: str, labels: Mapping[str, str]) -> str:
    """`text` with each of these dims called by its label. A node such as `/s1/Conv` stays."""
    if not labels:
        return text
    names = "|".join(map(re.escape, sorted(labels, key=len, reverse=True)))
    whole_name = rf"(?<![\w.])(?<![^/]/)({names})(?!\w|[.:]\w|/[^/])"
    # An expression has braces around a name that could be read as arithmetic.
    return re.sub(rf"\{{({names})\}}|{whole_name}", lambda m: labels[m[1] or m[2]], text)
