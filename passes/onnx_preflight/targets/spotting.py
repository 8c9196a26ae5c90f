"""Ways to spot a hazard that several targets share."""

from __future__ import annotations

from onnx_preflight.analysis import Call


def has_rank_2_signal(call: Call) -> bool:
    return len(call.shape()) == 2
