"""A few nodes as a model of their own, and inputs for it."""

from __future__ import annotations

import math
from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
import onnx_ir as ir
from numpy.typing import NDArray

from onnx_preflight import storage
from onnx_preflight.analysis import INTEGER_RANGES, MAX_DIM, MAX_ELEMENTS, Expr, Fact, evaluate
from onnx_preflight.graph import opset_versions
from onnx_preflight.proof import Numbered, Term
from onnx_preflight.runtime import Tiled
from onnx_preflight.sizes import Sizes, dims_at

_FED_TYPES = {*INTEGER_RANGES, ir.DataType.FLOAT16, ir.DataType.FLOAT, ir.DataType.DOUBLE}
_MOST_STORED_INTEGERS = 2**16
_FEW = 8  # numbers in an operand that may decide a shape, as the scales of Resize do
_PERIOD = 1009  # of made-up data. It is a prime, so that a shift by a round number shows.


@dataclass(frozen=True)
class Cutout:
    """Nodes of one model, in order, that compute `outputs` from the values that have `inputs`."""

    source: Numbered
    nodes: Sequence[ir.Node]
    inputs: Sequence[Term]
    outputs: Sequence[ir.Value]

    @property
    def facts(self) -> list[Fact]:
        return [term.fact for term in self.inputs]

    @property
    def claims(self) -> list[Fact]:
        """What the proof says about the outputs."""
        return [self.source.terms[value].fact for value in self.outputs]

    @property
    def guards(self) -> tuple[Any, ...]:
        """What is not zero wherever the nodes' branch is taken."""
        analysis, graph = self.source.analysis, self.nodes[-1].graph if self.nodes else None
        if graph is None or not analysis.covers(graph):
            return ()
        return analysis.call(self.nodes[-1]).frame.guards

    def constants(self) -> set[int]:
        """The numbers in the nodes' attributes and small operands, without their signs."""
        facts = self.facts
        has_sizes = any(fact.span or (fact.elements and not fact.constant) for fact in facts)
        # A size may also meet the dim of a table, as in `table[:N]`.
        tables = [fact for fact in facts if has_sizes and fact.count is not None]
        numbers: list[Any] = [dim for fact in tables for dim in fact.dims or ()]
        for term, fact in zip(self.inputs, facts):
            # A float that meets data is a scale or a threshold, and says nothing about a size.
            if (fact.count or 0) <= _FEW and (has_sizes or fact.dtype in INTEGER_RANGES):
                stored = term.contents.array().flat if term.contents and is_read(term) else ()
                numbers += fact.elements or [x.item() for x in stored]
        # A single number that an operand has as a dim describes that axis, as `group` does.
        dims = {dim for fact in facts for dim in fact.dims or ()}
        for attribute in (each for node in self.nodes for each in node.attributes.values()):
            if attribute.type is ir.AttributeType.INT and attribute.value not in dims:
                numbers.append(attribute.value)
            elif attribute.type is ir.AttributeType.INTS:
                numbers += attribute.value[:_FEW]
        return {int(abs(x)) for x in numbers if not isinstance(x, Expr) and 2 < abs(x) < MAX_DIM}

    @cached_property
    def structure(self) -> Hashable:
        """Equal for two regions that make the same model."""
        made = {value: index for index, value in enumerate(self._made())}

        def place(value: ir.Value | None) -> Hashable:
            if value is None or value in made:
                return value and ("made", made[value])
            return self.inputs.index(self.source.terms[value])

        wiring = [
            (self.source.computations[node].head, *map(place, node.inputs)) for node in self.nodes
        ]
        types = [term.fact.dtype for term in self.inputs]
        return *types, *wiring, *map(place, self.outputs)

    def serialized(self) -> bytes:
        """Inputs are named by their position. No shape is declared, so one model fits all sizes."""
        inputs = [ir.val(str(index), term.fact.dtype) for index, term in enumerate(self.inputs)]
        made = {value: ir.val(f"made {index}") for index, value in enumerate(self._made())}

        def copy(value: ir.Value) -> ir.Value:
            return made.get(value) or inputs[self.inputs.index(self.source.terms[value])]

        nodes = [
            ir.Node(
                node.domain,
                node.op_type,
                [value and copy(value) for value in node.inputs],
                node.attributes.values(),
                outputs=[made.get(value) or ir.Value(name="") for value in node.outputs],
            )
            for node in self.nodes
        ]
        model = self.source.model
        graph = ir.Graph(
            inputs,
            list(map(copy, self.outputs)),
            nodes=nodes,
            opset_imports=opset_versions(model.graph),
            name="region",
        )
        return storage.to_proto(ir.Model(graph, ir_version=model.ir_version)).SerializeToString()

    def _made(self) -> list[ir.Value]:
        return [value for node in self.nodes for value in node.outputs if value.name]


def can_feed(term: Term) -> bool:
    fact = term.fact
    return fact.container is None and fact.dims is not None and fact.dtype in _FED_TYPES


def is_read(term: Term) -> bool:
    """Whether this is a constant that is fed as it is stored. A weight is made up instead."""
    most = _MOST_STORED_INTEGERS if term.fact.dtype in INTEGER_RANGES else MAX_ELEMENTS
    return term.contents is not None and term.contents.size <= most


def may_decide_shapes(term: Term) -> bool:
    """Whether the numbers of a constant may. To a shape, the biases of two layers are alike."""
    if not is_read(term) or term.fact.dtype is None:
        return False
    is_weight = term.fact.dtype.is_floating_point() and (term.fact.count or 0) > _FEW
    return not is_weight and term.fact.dtype.itemsize > 1


def feed_at(inputs: Sequence[Term], sizes: Sizes, *, varied: bool) -> dict[str, Tiled]:
    """Tensors that agree with the facts. Unless `varied`, large ones hold only zeros."""
    feed = {}
    for index, term in enumerate(inputs):
        assert term.fact.dtype is not None
        dims = dims_at(term.fact, sizes)
        pattern = _pattern(term, math.prod(dims), sizes, index if varied else None)
        feed[str(index)] = Tiled(np.asarray(pattern, term.fact.dtype.numpy()), dims)
    return feed


def _pattern(
    term: Term, count: int, sizes: Mapping[str, int], seed: int | None
) -> Sequence[Any] | NDArray[Any]:
    fact, span = term.fact, term.fact.span
    if term.contents is not None and is_read(term):
        return term.contents.array()
    if fact.elements is not None:
        return [evaluate(element, sizes) for element in fact.elements]
    if span is not None and not span.wrapped:
        if span.step is not None:
            numbers: NDArray[Any] = evaluate(span.least, sizes) + span.step * np.arange(count)
            if count and numbers[-1] > evaluate(span.most, sizes):
                raise ArithmeticError("no tensor has this span and this length")
            return numbers
        columns = span.columns or (span,)
        ends = [column.least for column in columns] + [column.most for column in columns]
        return [evaluate(end, sizes) for end in ends]
    if seed is None:
        return [1] if count <= MAX_ELEMENTS else [0]
    most = 2 if fact.dtype in INTEGER_RANGES else 100  # an integer may be an index
    return np.random.default_rng(seed).integers(0, most, _PERIOD)
