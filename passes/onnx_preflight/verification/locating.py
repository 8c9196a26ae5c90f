"""Name the first node of A whose output really diverges.

Both models are traced, and we walk back from the outputs that differ for as long as B has nothing
equal to A's value. Values are paired by their contents and their place in the graph; a name is
only a hint. Where B also rounds differently it is traced again, and each value within rounding of
one of A's is replaced by A's. Whatever still differs then is a jump, and not amplified rounding.
"""

from __future__ import annotations

import bisect
import tempfile
from collections import defaultdict
from dataclasses import dataclass
from functools import cached_property
from typing import IO, Any

import numpy as np
import onnx_ir as ir
from numpy.typing import NDArray

from onnx_preflight.graph import is_op, label
from onnx_preflight.runtime import Feed
from onnx_preflight.verification.comparing import magnitudes, rounding_tolerance
from onnx_preflight.verification.report import Cause
from onnx_preflight.verification.subjects import Subject
from onnx_preflight.verification.tracing import Fingerprint, Trace, operands

_Pair = tuple[ir.Value, ir.Value | None]  # a value of A, and what stands for it in B
_SLACK = 10  # how far a sketch's estimate of an error may be off
_MOST_OPERANDS = 16


@dataclass(frozen=True)
class Location:
    value: ir.Value
    cause: Cause
    detail: str


class Locator:
    """Finds where two models part, for one input after another."""

    def __init__(self, a: Subject, b: Subject, time_limit: float | None) -> None:
        self._a, self._b, self._time_limit = a, b, time_limit
        self._ours, self._theirs = a.copy(), b.copy()

    def locate(self, feed: Feed) -> Location | None:
        """None if the models do not differ when run in pieces."""
        ours = Trace(self._a, self._ours, feed)
        theirs = Trace(self._b, self._theirs, feed, self._time_limit)
        origins = _Walk(ours, theirs).origins() if not ours.failures else []
        if not origins:
            return None
        if len(origins) == 1 and _is_jump(origins[0], ours, theirs):
            return _jump(origins[0], ours, theirs)

        with tempfile.TemporaryFile(dir=self._a.runtime.scratch) as file:
            snapper = _Snapper(file, {found.digest for found in theirs.prints.values()})
            Trace(self._a, self._ours, feed, observer=snapper.remember)
            snapped = Trace(self._b, self._theirs, feed, self._time_limit, snapper.snap)
        if remaining := _Walk(ours, snapped).origins():
            return _jump(remaining[0], ours, snapped)
        if not snapper.errors:
            return None
        value = next(value for value in ours.prints if value in snapper.errors)
        detail = f"rounding of {snapper.errors[value]:.1g} starts here"
        if amplifier := _amplifier(snapper.partners, ours, theirs):
            detail += f", and has grown past the tolerance by node {label(amplifier)}"
        return Location(value, "rounding", f"{detail}; no node jumps")


class _Walk:
    """The walk back from the outputs."""

    def __init__(self, ours: Trace, theirs: Trace) -> None:
        self._ours, self._theirs = ours, theirs
        self._in_a, self._in_b = ({p.digest for p in t.prints.values()} for t in (ours, theirs))
        self._named = {
            value.name: value
            for node in theirs.model.graph.all_nodes()
            if node.graph is theirs.model.graph or node.graph in self._entered
            for value in node.outputs
        }
        pairs = zip(ours.model.graph.outputs, theirs.model.graph.outputs)
        self._outputs = [(a, b) for a, b in pairs if not self._same(a, b)]

    @cached_property
    def _entered(self) -> set[ir.Graph]:
        return set(self._theirs.taken.values())

    def origins(self) -> list[_Pair]:
        """The diverged values whose inputs have not diverged, the likeliest first."""
        partners: dict[ir.Value, ir.Value | None] = {}
        found: dict[ir.Value, None] = {}
        pending: list[_Pair] = list(self._outputs)
        while pending:
            a, b = pending.pop()
            if a in partners and (partners[a] is not None or b is None):
                continue
            partners[a] = b
            causes = self._causes(a, b)
            pending += causes
            if causes:
                found.pop(a, None)
            else:
                found[a] = None
        place = {value: index for index, value in enumerate(self._ours.prints)}
        ranked = sorted(found, key=lambda a: (self._heals(a), not partners[a], place.get(a, 0)))
        return [(a, partners[a]) for a in ranked]

    def _causes(self, a: ir.Value, b: ir.Value | None) -> list[_Pair]:
        """The inputs of a's node that have diverged too."""
        node = a.producer()
        if node is None:
            return []
        if is_op(node, "Identity") and node.inputs[0] is not None:
            alike = b is not None and is_op(b.producer(), "Identity")
            if alike or not self._kept(node.inputs[0]):
                pair = node.inputs[0], b and self._source(b, through_if=False)
                return (
                    [pair] if node.inputs[0] in self._ours.prints and not self._same(*pair) else []
                )
        if node in self._ours.taken:
            return self._branch_causes(a, node, b)
        twin = b and self._source(b, through_if=True).producer()
        mine, theirs = operands(node), operands(twin) if twin else []
        aligned = twin and twin.op_identifier() == node.op_identifier() and len(mine) == len(theirs)
        if aligned:  # set aside the inputs that agree; the rest may have changed places
            unlike = [pair for pair in zip(mine, theirs) if not self._same(*pair)]
            mine, theirs = [value for value, _ in unlike], [other for _, other in unlike]
        causes = []
        for index, value in enumerate(mine):
            if value.producer() is None or value not in self._ours.prints:
                continue
            if not any(self._same(value, other) for other in theirs[:_MOST_OPERANDS]):
                partner = theirs[index] if aligned else self._namesake(value)
                if self._diverged(value, partner):
                    causes.append((value, partner))
        # Two different sizes may mean the same, as 0 and -1 do in a Reshape: prefer the data.
        return [pair for pair in causes if not self._ours.prints[pair[0]].is_size] or causes

    def _branch_causes(self, a: ir.Value, node: ir.Node, b: ir.Value | None) -> list[_Pair]:
        twin = b and self._source(b, through_if=False).producer()
        if twin and is_op(twin, "If") and node.inputs[0]:
            condition = node.inputs[0], twin.inputs[0]
            if not self._same(*condition):
                return [condition] if condition[0].producer() else []
        inner = self._ours.taken[node].outputs[a.index() or 0]
        if b is not None and twin in self._theirs.taken:
            b = self._theirs.taken[twin].outputs[self._source(b, through_if=False).index() or 0]
        return [(inner, b)] if inner.producer() else []

    def _source(self, b: ir.Value, *, through_if: bool) -> ir.Value:
        """The value of B that this one merely passes on."""
        while (node := b.producer()) is not None:
            if is_op(node, "Identity") and node.inputs[0] is not None:
                b = node.inputs[0]
            elif through_if and node in self._theirs.taken:
                b = self._theirs.taken[node].outputs[b.index() or 0]
            else:
                break
        return b

    def _diverged(self, a: ir.Value, b: ir.Value | None) -> bool:
        if b is None:
            return not self._kept(a)
        if self._same(a, b):
            return False
        if not self._kept(a) or a.name == b.name:
            return True
        # B has this value somewhere. Was the node's input rewired, or is that a coincidence?
        if self._same(a, self._named.get(a.name)):
            return False
        other = self._theirs.print_of(b)
        return other is None or other.is_size or other.digest not in self._in_a

    def _namesake(self, a: ir.Value) -> ir.Value | None:
        """B's value of the same name, unless the evidence says that it is another tensor."""
        b = self._named.get(a.name)
        if b is None or b not in self._tainted:
            return None
        node, twin = a.producer(), b.producer()
        assert node is not None and twin is not None
        if node.op_type == twin.op_type and (self._ours.prints[a].is_size or not self._kept(a)):
            return b
        shared = any(self._same(x, y) for x in operands(node) for y in operands(twin))
        return b if shared and not self._kept(a) else None

    @cached_property
    def _tainted(self) -> set[ir.Value]:
        """The values of B that lead to a wrong output through nothing that A has too."""
        seen: set[ir.Value] = set()
        pending = [b for _, b in self._outputs]
        while pending:
            value = pending.pop()
            if value in seen or (node := value.producer()) is None:
                continue
            seen.add(value)
            found = self._theirs.prints.get(value)
            if found is None or found.is_size or found.digest not in self._in_a:
                branch = self._theirs.taken.get(node)
                pending += [*operands(node), *(() if branch is None else branch.outputs)]
        return seen

    def _heals(self, a: ir.Value) -> bool:
        """Whether some user of the value gets the right result in B, so B's form of it is fine."""
        outputs = (value for node in a.consumers() for value in node.outputs)
        return any(self._kept(value) and not self._ours.prints[value].is_size for value in outputs)

    def _kept(self, a: ir.Value) -> bool:
        return a in self._ours.prints and self._ours.prints[a].digest in self._in_b

    def _same(self, a: ir.Value, b: ir.Value | None) -> bool:
        ours = b and self._ours.print_of(a)
        if not ours or not b or (b.const_value and b.const_value.shape != ours.shape):
            return False
        theirs = self._theirs.print_of(b)
        return theirs is not None and ours.digest == theirs.digest


class _Snapper:
    """Keeps on disk the float values of A that B lacks, and hands them to B for near ones."""

    def __init__(self, file: IO[bytes], in_b: set[bytes]) -> None:
        self.errors: dict[ir.Value, float] = {}  # by A's value
        self.partners: dict[ir.Value, ir.Value] = {}
        self._file, self._in_b = file, in_b
        self._in_a: set[bytes] = set()
        self._shelves: dict[Any, list[tuple[float, int, Fingerprint, ir.Value]]] = defaultdict(list)

    def remember(self, value: ir.Value, data: Any, found: Fingerprint) -> None:
        if (
            found.sketch is not None
            and found.digest not in self._in_b
            and found.digest not in self._in_a
        ):
            entry = float(np.linalg.norm(found.sketch)), self._file.seek(0, 2), found, value
            self._file.write(data.tobytes())
            bisect.insort(self._shelves[found.dtype, found.shape], entry, key=lambda e: e[0])
        self._in_a.add(found.digest)

    def snap(self, value: ir.Value, data: Any, found: Fingerprint) -> NDArray[Any] | None:
        if found.sketch is None or found.digest in self._in_a:
            return None
        tolerance, norm = rounding_tolerance(data.dtype), float(np.linalg.norm(found.sketch))
        reach, shelf = _SLACK * tolerance, self._shelves[found.dtype, found.shape]
        low, high = (
            bisect.bisect(shelf, norm * f, key=lambda e: e[0])
            for f in (0.999 - reach, 1.001 + reach)
        )
        near = [entry for entry in shelf[low:high] if found.distance(entry[2]) <= reach]
        near.sort(key=lambda entry: (entry[3].name != value.name, found.distance(entry[2])))
        for _, offset, other, partner in near[:3]:
            self._file.seek(offset)
            original = np.frombuffer(self._file.read(data.nbytes), data.dtype).reshape(data.shape)
            if _within_rounding(original, data, tolerance):
                self.errors.setdefault(partner, found.distance(other))
                self.partners.setdefault(partner, value)
                return original
        return None


def _within_rounding(a: NDArray[Any], b: NDArray[Any], tolerance: float) -> bool:
    wide = np.float64 if a.itemsize > 4 else np.float32
    typical, _, largest = magnitudes(a)
    with np.errstate(all="ignore"):
        x, y = a.astype(wide, copy=False), b.astype(wide, copy=False)
        floor = tolerance * (typical + largest / 100)
        return bool(np.isclose(y, x, tolerance, floor, equal_nan=True).all())


def _is_jump(pair: _Pair, ours: Trace, theirs: Trace) -> bool:
    """Whether the pair is certainly further apart than rounding."""
    if pair[1] is None:
        return False
    a, b = ours.print_of(pair[0]), theirs.print_of(pair[1])
    if a is None or b is None or a.dtype is None:
        return b is None
    return a.distance(b) > _SLACK * rounding_tolerance(a.dtype)


def _jump(pair: _Pair, ours: Trace, theirs: Trace) -> Location:
    a, b = ours.print_of(pair[0]), theirs.print_of(pair[1]) if pair[1] else None
    if pair[1] is not None and pair[1].producer() in theirs.failures:
        return Location(pair[0], "failure", "B fails here, on the same inputs")
    if a is None or b is None:
        detail = "B has its inputs, but nothing like its result"
    elif a.dtype != b.dtype:
        detail = f"{a.dtype} in A and {b.dtype} in B"
    elif a.shape != b.shape:
        detail = f"shape {list(a.shape or ())} in A and {list(b.shape or ())} in B"
    elif a.is_size:
        detail = f"{a.elements} in A and {b.elements} in B"
    elif 0 < a.distance(b) < np.inf:
        detail = f"a relative error of {a.distance(b):.1g} from the same inputs"
    else:
        detail = "other values from the same inputs"
    return Location(pair[0], "jump", detail)


def _amplifier(partners: dict[ir.Value, ir.Value], ours: Trace, theirs: Trace) -> ir.Node | None:
    """The first node where B, left alone, is past the tolerance."""
    named = {value.name: value for value in theirs.prints}
    for value, found in ours.prints.items():
        other, node = partners.get(value) or named.get(value.name), value.producer()
        twin = other and other.producer()
        if other in theirs.prints and node and twin and found.dtype is not None:
            paired = value in partners or value.is_graph_output() or node.op_type == twin.op_type
            error = found.distance(theirs.prints[other])
            if paired and rounding_tolerance(found.dtype) < error < np.inf:
                return node
    return None
