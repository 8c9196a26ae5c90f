"""Nodes that load-time inference would refuse or misjudge, if it knew all that we have proven.

ONNX Runtime's kernels run such a node, or never reach it, as long as its sizes stay hidden until
then. To find one, ONNX's own inference is given the proven inputs of a node, and its answer is held
against the proven outputs.
"""

from __future__ import annotations

import enum
import weakref
from collections.abc import Hashable, Iterator, Sequence

import onnx_ir as ir

from onnx_preflight.analysis import Analysis, Call, Fact, Visit, infer_with_onnx
from onnx_preflight.graph import is_op, subgraphs

_PLAIN_ATTRIBUTES = (int, float, str, bytes, tuple, list)


class Misinference(enum.Enum):
    CERTAIN = enum.auto()  # inference would refuse the sizes, or state what is false
    POSSIBLE = enum.auto()  # it would refuse a rank, or state a size that we have not proven


_found: weakref.WeakKeyDictionary[Analysis, list[tuple[Visit, Misinference]]] = (
    weakref.WeakKeyDictionary()
)


def misinferences(facts: Analysis) -> list[tuple[Visit, Misinference]]:
    """The visits that inference would get wrong. A node in a function has one for each call."""
    if facts not in _found:
        _found[facts] = list(_find(facts))
    return _found[facts]


def _find(facts: Analysis) -> Iterator[tuple[Visit, Misinference]]:
    agreed: set[Hashable] = set()
    for visit in facts.visits:
        # A clash counts for the runtime's own ops too, whose inference ONNX does not have.
        if visit.sizes_clash or _is_misread_by_old_opset(visit, facts):
            yield visit, Misinference.CERTAIN
        elif _needs_asking(visit):
            operation = _operation(visit)
            key = operation, bool(visit.callers), *visit.inputs, *visit.outputs
            if key in agreed:
                continue
            if kind := _misinference(visit, facts):
                yield visit, kind
            elif operation is not None:
                agreed.add(key)


def _is_misread_by_old_opset(visit: Visit, facts: Analysis) -> bool:
    """Two faults of inference before opset 11, which concern dim names as well as numbers."""
    op_type = visit.node.op_type
    if op_type == "Slice":  # the axis keeps its name, and in a function no annotation overrules it
        return bool(visit.callers) and visit.call().opset == 10
    if op_type == "If" and visit.call().opset < 11:  # both branches are taken to give one shape
        branches = subgraphs(visit.node)
        return len({tuple(facts[v].dims for v in branch.outputs) for branch in branches}) > 1
    return False


def _needs_asking(visit: Visit) -> bool:
    """Whether ONNX could disagree. Not on shape arithmetic or elementwise ops, so seldom."""
    node, inputs, outputs = visit.node, visit.inputs, visit.outputs
    if not inputs or not outputs or outputs[0].elements or node.domain != "":
        return False
    dims = inputs[0] and inputs[0].dims
    if dims == outputs[0].dims and not node.attributes:
        return False
    # The runtime infers STFT in its own way, and takes a rank that ONNX refuses.
    return not (is_op(node, "STFT") and len(dims or ()) == 2)


def _operation(visit: Visit) -> Hashable | None:
    """What equal nodes have in common. None if an attribute is a tensor, a graph or a reference."""
    node = visit.node
    attributes: dict[str, ir.Attr] = node.attributes.data
    values = [attr.value for attr in attributes.values()]
    if not all(isinstance(value, _PLAIN_ATTRIBUTES) for value in values):
        return None
    return node.op_type, visit.frame.opsets.get(""), len(node.outputs), *attributes, repr(values)


def _misinference(visit: Visit, facts: Analysis) -> Misinference | None:
    inputs, outputs = visit.inputs, visit.outputs
    if not visit.callers:  # later nodes may have narrowed the sizes since the visit
        inputs = [None if value is None else facts[value] for value in visit.node.inputs]
        outputs = [facts[value] for value in visit.node.outputs]
    if answer := _ask(visit, [fact and _numbers(fact) for fact in inputs]):
        return _compare(answer, outputs)
    if _ask(visit, [fact and _rank(fact) for fact in inputs]):
        return Misinference.CERTAIN
    if _ask(visit, [fact and Fact(fact.dtype) for fact in inputs]):
        return Misinference.POSSIBLE
    return None  # ONNX cannot be asked about this node at all


def _numbers(fact: Fact) -> Fact:
    """The numbers in a fact, which a rewrite could write into the model."""
    dims = fact.dims and tuple(dim if type(dim) is int else None for dim in fact.dims)
    return Fact(fact.dtype, dims, fact.constant)


def _rank(fact: Fact) -> Fact:
    return Fact(fact.dtype, fact.dims and (None,) * len(fact.dims))


def _ask(visit: Visit, inputs: Sequence[Fact | None]) -> Sequence[Fact]:
    """What ONNX infers for a node with these inputs. Nothing if it refuses."""
    call = Call(visit.node, inputs, visit.frame, visit.call().context)
    return infer_with_onnx(call, rank_only=False)


def _compare(inferred: Sequence[Fact], proven: Sequence[Fact]) -> Misinference | None:
    found = None
    for theirs, ours in zip(inferred, proven):
        if theirs.dims is None:
            continue
        dims = (None,) * len(theirs.dims) if ours.dims is None else ours.dims
        if len(theirs.dims) != len(dims):
            return Misinference.CERTAIN
        for stated, dim in zip(theirs.dims, dims):
            if isinstance(stated, int) and stated != dim:
                if isinstance(dim, int):
                    return Misinference.CERTAIN
                found = Misinference.POSSIBLE
    return found
