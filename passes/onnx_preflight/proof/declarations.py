"""What B declares, held against A: its inputs must take A's, and its annotations must be true."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Hashable, Iterator, Mapping
from typing import NamedTuple

import onnx_ir as ir

from onnx_preflight.analysis import Expr, Fact, Origin
from onnx_preflight.dims import real_name
from onnx_preflight.graph import callable_inputs, is_op, subgraphs
from onnx_preflight.proof.table import Table
from onnx_preflight.proof.terms import Term

_Terms = Mapping[ir.Value, Term]


class _Claim(NamedTuple):
    """An annotation says `stated` of something that is `actual`."""

    stated: Hashable
    actual: Hashable


def input_obstacles(a: ir.Model, b: ir.Model, terms: _Terms, table: Table) -> Iterator[str]:
    """Why B may refuse a feed that A takes, or fill in another default. `terms` are A's."""
    ours, theirs = ({str(value.name): value for value in callable_inputs(m)} for m in (a, b))
    for name in sorted(ours.keys() ^ theirs.keys()):
        yield f"only one of the models has the input {name}"
    for name in (name for name in ours if name in theirs):
        original, other = ours[name], theirs[name]
        if original.type != other.type:
            yield f"input {name} has another type in B"
        elif not _takes(other, terms[original]):
            yield f"B declares input {name} as {other.shape}, and A takes more"
        elif original.is_initializer() and not _same_default(original, other, table):
            yield f"input {name} has another default in B"


def annotation_obstacles(
    ours: _Terms, theirs: _Terms, table: Table, pins: Mapping[str, int]
) -> Iterator[str]:
    """B's annotations that are neither true nor A's own.

    ONNX Runtime shares a buffer between values whose dims have equal numbers and names, so a false
    annotation can break a model whose nodes are all right.
    """
    inherited = {
        claim._replace(stated=pins.get(str(claim.stated), claim.stated))
        for value, term in ours.items()
        for claim in _claims(value, term, table)
    }
    # The runtime folds a Shape to the stated numbers. So a false annotation that is harmless in A
    # can break B, if B takes the Shape of other values.
    if not _measured(theirs) <= _measured(ours):
        inherited = {claim for claim in inherited if not _is_doubtful_number(claim)}
    new: list[tuple[ir.Value, _Claim]] = []
    meanings: dict[Hashable, set[Hashable]] = defaultdict(set)
    for value, term in theirs.items():
        for claim in _claims(value, term, table):
            meanings[claim.stated].add(claim.actual)
            if claim not in inherited and claim.stated != claim.actual:
                new.append((value, claim))
    for value, (stated, _) in new:
        if not isinstance(stated, str) or len(meanings[stated]) > 1:
            yield f"B annotates {value.name} as {value.dtype}{value.shape}, which is not proven"


def structure_obstacles(terms: _Terms) -> Iterator[str]:
    """What keeps B from loading, even in a part that never runs. `terms` are B's."""
    for value in terms:
        node = value.producer()
        if node is None and not value.is_graph_input() and not value.is_initializer():
            yield f"B reads {value.name}, which nothing defines"
        if node is None or not is_op(node, "If") or node.inputs[0] is None:
            continue
        if terms[node.inputs[0]].fact.dtype not in (None, ir.DataType.BOOL):
            yield f"the If that gives {value.name} in B has a condition that is not bool"
        for sides in zip(*(branch.outputs for branch in subgraphs(node))):
            if len({terms[side].fact.dtype for side in sides} - {None}) > 1:
                yield f"the If that gives {value.name} in B has branches of different types"


def _measured(terms: _Terms) -> set[tuple[str | None, Term]]:
    """The values that a Shape or a Size reads."""
    return {
        (value.name, term)
        for value, term in terms.items()
        if any(is_op(node, "Shape") or is_op(node, "Size") for node in value.consumers())
    }


def _is_doubtful_number(claim: _Claim) -> bool:
    """Whether a number is stated for a dim that is another number, or follows an input's dim."""
    if not isinstance(claim.stated, int) or claim.stated == claim.actual:
        return False
    if isinstance(claim.actual, Expr):
        return all(symbol.origin is Origin.INPUT for symbol in claim.actual.symbols)
    return isinstance(claim.actual, int)


def _claims(value: ir.Value, term: Term, table: Table) -> Iterator[_Claim]:
    """Where the truth is not known, a claim is about the term itself."""
    fact = term.fact
    if isinstance(value.type, (ir.SequenceType, ir.OptionalType)):  # the claim is of each member
        fact = fact.item or Fact()
    elif value.is_initializer() or not isinstance(value.type, ir.TensorType):
        return
    yield _Claim(("type", value.dtype), ("type", fact.dtype or term))
    if value.shape is None:
        return
    yield _Claim(
        ("rank", len(value.shape)), ("rank", term if fact.dims is None else len(fact.dims))
    )
    known = fact.dims is not None and len(fact.dims) == len(value.shape)
    for axis, dim in enumerate(value.shape):
        stated = dim if isinstance(dim, int) and dim >= 0 else real_name(dim)
        if stated is not None:
            yield _Claim(
                stated,
                table.sizes.canonical(fact.dims[axis]) if known and fact.dims else (term, axis),
            )


def _takes(declared: ir.Value, fed: Term) -> bool:
    if not declared.shape or not isinstance(declared.type, ir.TensorType):
        return True  # the runtime checks neither a rank of 0 nor the shape inside a container
    dims = fed.fact.dims
    if dims is None or len(dims) != len(declared.shape):
        return False
    fixed = [(said, dim) for said, dim in zip(declared.shape, dims) if isinstance(said, int)]
    return all(said < 0 or said == dim for said, dim in fixed)


def _same_default(a: ir.Value, b: ir.Value, table: Table) -> bool:
    if a.const_value is None or b.const_value is None or not b.is_initializer():
        return False
    return table.stored(a.const_value) is table.stored(b.const_value)
