"""Ask for a proof that B equals A, at the sizes that the verification is for."""

from __future__ import annotations

from collections.abc import Mapping

import onnx_ir as ir

from onnx_preflight.dims import DimRange, stored_dims
from onnx_preflight.pieces import piece_loops, without_cuts, without_pieces
from onnx_preflight.proof import Proof, prove
from onnx_preflight.verification.runs import ModelUnderTest

_KERNEL_DOMAINS = ("", "ai.onnx.ml", "com.microsoft")


def prove_within(
    a: ModelUnderTest, b: ModelUnderTest, ranges: Mapping[str, DimRange]
) -> tuple[Proof, dict[str, DimRange]]:
    """The proof, and the ranges other than pins that it needs."""
    if a.opaque or b.opaque:
        return Proof(obstacles=("a .ort file has no graph",)), {}
    for domain, name, _ in (*a.model.functions, *b.model.functions):
        if domain in _KERNEL_DOMAINS:
            return Proof(obstacles=(f"a kernel may run in the place of the function {name}",)), {}
    # First try for every size of the dims that are not pinned.
    pins = {name: bounds for name, bounds in ranges.items() if bounds.pinned}
    proof = _prove(a.inlined, b.inlined, pins or None)
    if proof.proven:
        return proof, {}
    # Only a rewrite for a target may depend on ranges, and it stores them in its result.
    stored = stored_dims(b.model)
    bounded = {
        name: bounds
        for name, bounds in ranges.items()
        if name in stored and bounds.high is not None and not bounds.equals and name not in pins
    }
    if bounded and (within := _prove(a.inlined, b.inlined, pins | bounded)).proven:
        return within, bounded
    return proof, {}


def _prove(a: ir.Model, b: ir.Model, ranges: Mapping[str, DimRange] | None) -> Proof:
    """Where B computes regions in pieces or in part, the proof is about the whole regions."""
    if (whole := without_pieces(b)) is not None:
        a, b = without_pieces(a) or a, whole
    elif not piece_loops(b):
        a = without_pieces(a) or a
    if (uncut := without_cuts(b)) is not None:
        if (proof := prove(without_cuts(a) or a, uncut, ranges)).proven:
            return proof
    return prove(a, b, ranges)
