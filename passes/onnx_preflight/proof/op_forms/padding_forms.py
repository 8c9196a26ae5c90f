"""The normal form of a Pad: a window on a tensor that goes on for ever in its mode's way."""

from __future__ import annotations

import struct
from collections.abc import Mapping
from typing import NamedTuple

from onnx_preflight.analysis import Int, at_least
from onnx_preflight.proof.steps import Application, NormalForm, ProofStep, Safety, runs_if
from onnx_preflight.proof.terms import Head, Term

PAD = "pad"


class _Filling(NamedTuple):
    """A Pad's mode, and the bits of the attribute that holds its value before opset 11."""

    mode: str
    value: bytes


class _Window(NamedTuple):
    """On each axis, the index that comes first, which may be negative, and how many follow."""

    filling: _Filling
    firsts: tuple[Int, ...]
    lengths: tuple[Int, ...]


def padded(step: ProofStep, pads: list[tuple[Int, Int]]) -> NormalForm | None:
    dims, value = step.data.fact.dims or (), step.operand(2)
    mode = step.node.attributes.get_string("mode", "constant")
    if not all(_is_window(mode, dim, *pair) for dim, pair in zip(dims, pads)):
        return None
    firsts = [-before for before, _ in pads]
    lengths = [dim + before + after for dim, (before, after) in zip(dims, pads)]
    only_adds = all(at_least(amount, 0) for pair in pads for amount in pair)
    has_enough = mode == "constant" or all(
        pair == (0, 0) or at_least(dim, _needed(mode, *pair)) for dim, pair in zip(dims, pads)
    )
    runs = runs_if(only_adds and has_enough and (value is None or value.fact.count == 1))
    filling = _Filling(mode, struct.pack("d", step.node.attributes.get_float("value", 0.0)))
    return NormalForm(_windowed(step, filling, firsts, lengths, (step.data, value)), runs)


def narrowed(
    step: ProofStep, source: Term, parts: Mapping[int, tuple[Int, Int]]
) -> NormalForm | None:
    """A part of a Pad's result, given as first index and length by axis, is another Pad's."""
    window = source.head.details
    if not isinstance(window, _Window):
        return None
    firsts, lengths = list(window.firsts), list(window.lengths)
    for axis, (first, length) in parts.items():
        firsts[axis] += first
        lengths[axis] = length
    return NormalForm(
        _windowed(step, window.filling, firsts, lengths, source.operands), Safety.ALWAYS
    )


def _windowed(
    step: ProofStep,
    filling: _Filling,
    firsts: list[Int],
    lengths: list[Int],
    operands: tuple[Term | None, ...],
) -> Application:
    window = _Window(filling, step.sizes.all_canonical(firsts), step.sizes.all_canonical(lengths))
    return Application(Head(PAD, window), operands)


def _is_window(mode: str, dim: Int, before: Int, after: Int) -> bool:
    """Pad crops first: [1, 2] by (2, -1) reflects only the 1, and the endless tensor has a 2."""
    if mode == "constant":
        return True
    if mode not in ("edge", "reflect") or not isinstance(before, int) or not isinstance(after, int):
        return False
    crop = max(-before, 0) + max(-after, 0)
    return not crop or max(before, after) <= 0 or at_least(dim, crop + _needed(mode, before, after))


def _needed(mode: str, before: Int, after: Int) -> int:
    """How many elements an axis must have for a mode to repeat."""
    assert isinstance(before, int) and isinstance(after, int)
    return 1 if mode == "edge" else max(before, after) + 1
