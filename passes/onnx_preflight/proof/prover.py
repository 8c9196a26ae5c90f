"""`prove`, and what it finds."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field

import onnx_ir as ir

from onnx_preflight.analysis import Analysis, analyze
from onnx_preflight.dims import DimRange
from onnx_preflight.graph import label, opset_versions
from onnx_preflight.proof.computed import Computed
from onnx_preflight.proof.declarations import (
    annotation_obstacles,
    input_obstacles,
    structure_obstacles,
)
from onnx_preflight.proof.mismatches import Mismatch, find_mismatches
from onnx_preflight.proof.numbering import OriginalNumbering, RewriteNumbering
from onnx_preflight.proof.steps import Application
from onnx_preflight.proof.table import Table
from onnx_preflight.proof.terms import Term


@dataclass(frozen=True)
class Numbered:
    """What a proof says about one model, for runs to check.

    Attributes:
        analysis: That of A, in whose symbols the terms of both models have their facts.
        computations: The op and operands of each node that an output needs, but for Constants
            and nodes with subgraphs.
    """

    model: ir.Model
    analysis: Analysis
    terms: Mapping[ir.Value, Term]
    computations: Mapping[ir.Node, Application]


@dataclass(frozen=True)
class Proof:
    """How far B is shown to equal A.

    Attributes:
        mismatches: The places where values are not proven equal.
        unproven_nodes: The nodes of B that are not shown to run wherever A does.
        obstacles: All that stands in the way of a full proof, in words, the most telling first.
        a, b: None if the models could not be compared at all.
    """

    mismatches: tuple[Mismatch, ...] = ()
    unproven_nodes: tuple[ir.Node, ...] = ()
    obstacles: tuple[str, ...] = ()
    a: Numbered | None = field(default=None, repr=False)
    b: Numbered | None = field(default=None, repr=False)

    @property
    def proven(self) -> bool:
        """Whether B runs wherever A does, with the same results."""
        return not self.obstacles


def prove(a: ir.Model, b: ir.Model, ranges: Mapping[str, DimRange] | None = None) -> Proof:
    """Compare two models, whose functions are inlined, for all sizes or those within `ranges`."""
    if a.functions or b.functions:
        return Proof(obstacles=("the functions of a model could not be inlined",))
    facts = Analysis(a, ranges) if ranges else analyze(a)
    if facts.fails(a.graph):
        return Proof(obstacles=("A fails on every input, so there is nothing to prove",))

    table = Table(Computed(a, b))
    ours = OriginalNumbering(a, table, facts, opset_versions(b.graph))
    theirs = RewriteNumbering(b, table, facts)
    ours.run()
    theirs.run()

    obstacles = list(input_obstacles(a, b, ours.terms, table))
    if [(v.name, v.type) for v in a.graph.outputs] != [(v.name, v.type) for v in b.graph.outputs]:
        obstacles.append("the models have other outputs")
    outputs = list(zip(a.graph.outputs, b.graph.outputs))
    unequal = [(x, y) for x, y in outputs if ours.terms[x] is not theirs.terms[y]]
    pairs = [(ours.terms[x], theirs.terms[y]) for x, y in unequal]
    mismatches = find_mismatches(ours.terms, theirs.terms, pairs) if pairs else []
    obstacles += [f"{_named(m.a.value)} is not proven equal in B" for m in mismatches]
    obstacles += [f"output {x.name} is not proven equal in B" for x, _ in unequal]
    obstacles += [f"B's node {label(node)} may fail where A runs" for node in theirs.unproven]
    obstacles += structure_obstacles(theirs.terms)
    pins = {name: bounds.low for name, bounds in (ranges or {}).items() if bounds.pinned}
    obstacles += annotation_obstacles(ours.terms, theirs.terms, table, pins)
    return Proof(
        tuple(mismatches),
        tuple(theirs.unproven),
        tuple(dict.fromkeys(obstacles)),
        Numbered(a, facts, ours.terms, ours.computations),
        Numbered(b, facts, theirs.terms, theirs.computations),
    )


def _named(value: ir.Value) -> str:
    node = value.producer()
    return str(value.name) if node is None else f"the result of {label(node)}"
