"""Name the first node of A that jumps: B gets another result from the same inputs.

Both models are traced, and we walk back from the outputs that differ for as long as B has nothing
equal to A's value. Values are paired by their contents and their place in the graph; a name is only
a hint. Where B also rounds differently it is traced again, and each value within rounding of one of
A's is replaced by A's. What still differs is a jump, not amplified rounding.
"""

from __future__ import annotations

import tempfile
from dataclasses import dataclass

import numpy as np
import onnx_ir as ir

from onnx_preflight.graph import label
from onnx_preflight.runtime import Feed, using_scratch
from onnx_preflight.verification.compare import rounding_tolerance
from onnx_preflight.verification.diagnose.fingerprint import Fingerprint
from onnx_preflight.verification.diagnose.origins import Pair, find_origins
from onnx_preflight.verification.diagnose.rounding import SKETCH_SLACK, RoundingFilter
from onnx_preflight.verification.diagnose.trace import Trace
from onnx_preflight.verification.report import Cause
from onnx_preflight.verification.runs import ModelUnderTest
from onnx_preflight.verification.tracing import Tracer


@dataclass(frozen=True)
class Location:
    value: ir.Value
    cause: Cause
    detail: str


class Locator:
    """Finds where two models start to differ, for one input after another."""

    def __init__(self, a: ModelUnderTest, b: ModelUnderTest, time_limit: float | None) -> None:
        self._a, self._b = Tracer(a, a.copy()), Tracer(b, b.copy())
        self._scratch, self._time_limit = a.runtime.scratch, time_limit

    def locate(self, feed: Feed) -> Location | None:
        """None if the models do not differ when run in pieces."""
        ours = Trace(self._a, feed)
        theirs = Trace(self._b, feed, self._time_limit)
        origins = find_origins(ours, theirs) if not ours.failures else []
        if not origins:
            return None
        if len(origins) == 1 and _is_jump(origins[0], ours, theirs):
            return _jump(origins[0], ours, theirs)

        with using_scratch(), tempfile.TemporaryFile(dir=self._scratch) as file:
            rounding = RoundingFilter(file, theirs.digests())
            Trace(self._a, feed, hook=rounding.remember)
            filtered = Trace(self._b, feed, self._time_limit, rounding.replace)
        if remaining := find_origins(ours, filtered):
            return _jump(remaining[0], ours, filtered)
        if not rounding.errors:
            return None
        value = next(value for value in ours.prints if value in rounding.errors)
        detail = f"rounding of {rounding.errors[value]:.1g} starts here"
        if amplifier := _amplifier(rounding.partners, ours, theirs):
            detail += f", and has grown past the tolerance by node {label(amplifier)}"
        return Location(value, Cause.ROUNDING, f"{detail}; no node jumps")


def _is_jump(pair: Pair, ours: Trace, theirs: Trace) -> bool:
    """Whether the pair is certainly further apart than rounding."""
    if pair.b is None:
        return False
    a, b = ours.print_of(pair.a), theirs.print_of(pair.b)
    if a is None or b is None:
        return b is None
    return a.dtype is not None and a.distance(b) > SKETCH_SLACK * rounding_tolerance(a.dtype)


def _jump(pair: Pair, ours: Trace, theirs: Trace) -> Location:
    a = ours.print_of(pair.a)
    b = None if pair.b is None else theirs.print_of(pair.b)
    if pair.b is not None and pair.b.producer() in theirs.failures:
        return Location(pair.a, Cause.FAILURE, "B fails here, on the same inputs")
    if a is None or b is None:
        return Location(pair.a, Cause.JUMP, "B has its inputs, but nothing like its result")
    return Location(pair.a, Cause.JUMP, _detail(a, b))


def _detail(a: Fingerprint, b: Fingerprint) -> str:
    if a.dtype != b.dtype:
        return f"{a.dtype} in A and {b.dtype} in B"
    if a.shape != b.shape:
        return f"shape {list(a.shape or ())} in A and {list(b.shape or ())} in B"
    if a.is_size:
        return f"{a.elements} in A and {b.elements} in B"
    if 0 < a.distance(b) < np.inf:
        return f"a relative error of {a.distance(b):.1g} from the same inputs"
    return "other values from the same inputs"


def _amplifier(partners: dict[ir.Value, ir.Value], ours: Trace, theirs: Trace) -> ir.Node | None:
    """The first node where B, with none of its values replaced, is past the tolerance."""
    named = {value.name: value for value in theirs.prints}
    for value, found in ours.prints.items():
        other = partners.get(value) or named.get(value.name)
        if other is None or other not in theirs.prints or found.dtype is None:
            continue
        node, b_node = value.producer(), other.producer()
        if node is None or b_node is None:
            continue
        paired = value in partners or value.is_graph_output() or node.op_type == b_node.op_type
        error = found.distance(theirs.prints[other])
        if paired and rounding_tolerance(found.dtype) < error < np.inf:
            return node
    return None
