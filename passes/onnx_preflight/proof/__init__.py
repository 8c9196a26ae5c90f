"""A proof, from the two graphs alone, that B gives A's results for every input.

The values of both models are numbered so that equal numbers mean equal contents. The proof trusts
the analysis of A, and shares no code with the passes.
"""

from onnx_preflight.proof.mismatches import Mismatch, Side
from onnx_preflight.proof.prover import Numbered, Proof, prove
from onnx_preflight.proof.terms import Term

__all__ = ["Mismatch", "Numbered", "Proof", "Side", "Term", "prove"]
