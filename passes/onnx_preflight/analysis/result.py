"""`analyze`, and the questions that its result answers."""

from __future__ import annotations

import os
import weakref
from collections.abc import Iterator, Mapping, Sequence
from functools import cached_property
from typing import Any

import numpy as np
import onnx
import onnx_ir as ir

from onnx_preflight.analysis.bounds import lower, upper
from onnx_preflight.analysis.cache import fingerprint
from onnx_preflight.analysis.call import Call
from onnx_preflight.analysis.engine import Engine
from onnx_preflight.analysis.expr import Int, Origin
from onnx_preflight.analysis.facts import MAX_DIM, UNKNOWN, Fact, Requirement
from onnx_preflight.analysis.rules import tensor_fact
from onnx_preflight.analysis.rules.functions import analyze_bodies
from onnx_preflight.dims import DimRange, DimSpecs, input_axes, resolve_dims
from onnx_preflight.errors import InputError
from onnx_preflight.graph import nested_graphs, subgraphs
from onnx_preflight.storage import load

ModelSource = ir.Model | onnx.ModelProto | str | os.PathLike[str]
_cache: weakref.WeakKeyDictionary[ir.Model, tuple[list[Any], Analysis]] = (
    weakref.WeakKeyDictionary()
)


def as_model(source: ModelSource) -> ir.Model:
    if isinstance(source, onnx.ModelProto):
        return ir.serde.deserialize_model(source)
    return source if isinstance(source, ir.Model) else load(source)


def analyze(model: ModelSource, dims: DimSpecs = None) -> Analysis:
    """Prove what follows from a model's inputs and constants, within `dims` if given.

    The result is reused for as long as the model stays unchanged.
    """
    model = as_model(model)
    if dims:
        return Analysis(model, resolve_dims(model, dims))
    state = fingerprint(model)
    if model not in _cache or _cache[model][0] != state:
        _cache.pop(model, None)
        _cache[model] = state, Analysis(model)
    return _cache[model][1]


class Analysis:
    """Facts about every value of a model, by `analysis[value]` or `analysis["name"]`.

    Attributes:
        requirements: The relations between sizes that nodes need, in the order of the nodes.
        contested: The nodes that ONNX's inference would reject or misjudge at the proven sizes.
        maybe_empty_loops: The Loops with scan outputs that may run no iteration.
        input_dims: Each dynamic input dim, narrowed to what a successful run implies.
    """

    def __init__(
        self,
        model: ir.Model,
        ranges: Mapping[str, DimRange] | None = None,
        given: Mapping[str, Fact] | None = None,
    ) -> None:
        # A model of our own over the same graphs lets the cache drop this with the caller's.
        functions = list(model.functions.values())
        self._model = ir.Model(model.graph, ir_version=model.ir_version, functions=functions)
        self._ranges = dict(ranges or {})
        self._engine = engine = Engine(self._model, self._ranges)
        self.input_dims: dict[str, Int] = {}
        declared = [self._declared(value) for value in model.graph.inputs]
        names = [value.name or "" for value in model.graph.inputs]
        engine.run(model.graph, [(given or {}).get(*pair) for pair in zip(names, declared)])
        if functions:
            analyze_bodies(engine)
        self.input_dims = {n: engine.knowledge.current(d) for n, d in self.input_dims.items()}
        self.requirements: list[Requirement] = engine.requirements
        self.contested = list(engine.contested)
        self.maybe_empty_loops = list(engine.maybe_empty_loops)

    def __getitem__(self, value: ir.Value | str | None) -> Fact:
        if value is None:
            return UNKNOWN
        return self._engine.fact(self._by_name[value] if isinstance(value, str) else value)

    @property
    def shapes(self) -> dict[str, tuple[Int, ...] | None]:
        """Each value's dims, as numbers and expressions. None where the rank is unknown."""
        return {name: self[value].dims for name, value in self._by_name.items()}

    def range(self, dim: Int) -> tuple[int, int | None]:
        """The least and the most that a dim can be. None stands for no limit."""
        most = upper(dim)
        unlimited = not isinstance(dim, int) and any(s.hi >= MAX_DIM for s in dim.symbols)
        return max(lower(dim), 0), None if unlimited and most > 2**32 else most

    def at(self, sizes: Mapping[str, int]) -> Analysis:
        """The analysis with some input dims, or lengths that depend on data, given by name."""
        pins = {name: DimRange(size, size, pinned=True) for name, size in sizes.items()}
        return Analysis(self._model, self._ranges | pins)

    def shapes_at(
        self, shapes: Mapping[str, Sequence[int]], values: Mapping[str, Any] | None = None
    ) -> dict[str, tuple[int | None, ...] | None]:
        """Each value's shape when inputs have these shapes, and small integer ones these `values`.

        A dim that depends on data is None, and so is a shape of unknown rank.
        """
        given, pins = {}, {}
        for name in {**shapes, **(values or {})}:
            given[name] = fact = self._given(name, shapes.get(name), (values or {}).get(name))
            for axis, size in zip(input_axes(self._by_name[name]) or (), fact.dims or ()):
                if isinstance(axis, str):
                    pins[axis] = DimRange(size, size, pinned=True)
        return {
            name: None if dims is None else tuple(d if isinstance(d, int) else None for d in dims)
            for name, dims in Analysis(self._model, pins, given).shapes.items()
        }

    def call(self, node: ir.Node) -> Call:
        """A node as the rules saw it, with its function's attributes filled in."""
        assert node.graph is not None
        self._engine.frame = self._engine.frames[node.graph]
        return Call(self._engine, node, [None if v is None else self[v] for v in node.inputs])

    def record(self, value: ir.Value, fact: Fact) -> None:
        """Note what holds for a value that a pass has just made."""
        self._engine.facts[value] = fact

    def overlay(self) -> Overlay:
        """A private copy of the facts, for a pass to keep up to date as it edits the model."""
        overlay = Overlay.__new__(Overlay)
        vars(overlay).update(vars(self), _engine=self._engine.fork())
        vars(overlay).pop("_by_name", None)
        return overlay

    def unwrapped(self, node: ir.Node) -> tuple[Int, ...] | None:
        """A node's results in unbounded integers, if its type may not hold them."""
        return self._engine.unwrapped.get(node)

    def fails(self, graph: ir.Graph) -> bool:
        """Whether a graph is proven to fail whenever it runs."""
        return graph in self._engine.doomed

    def may_run(self, graph: ir.Graph) -> bool:
        """False for a branch that is proven never to be taken."""
        return 0 not in self._engine.frames[graph].guards

    def covers(self, graph: ir.Graph) -> bool:
        """Whether the analysis has been inside a graph."""
        return graph in self._engine.frames

    def graphs(self) -> Iterator[ir.Graph]:
        """Every graph with facts, outer ones first."""
        if len(self._engine.frames) == 1:  # no need to search the nodes for subgraphs
            return iter(self._engine.frames)
        roots = (self._model.graph, *(f.graph for f in self._model.functions.values()))
        return (g for root in roots for g in nested_graphs(root) if self.covers(g))

    @cached_property
    def _by_name(self) -> dict[str, ir.Value]:
        """The values outside functions. Sibling subgraphs may share a name; one that runs wins."""
        found: dict[str, ir.Value] = {}
        frames = self._engine.frames
        graphs = [g for g in nested_graphs(self._model.graph) if g in frames]
        for graph in sorted(graphs, key=lambda g: not self.may_run(g) or self.fails(g)):
            made = (value for node in graph for value in node.outputs)
            for value in (*graph.inputs, *graph.initializers.values(), *made):
                if value.name:
                    found.setdefault(value.name, value)
        return found

    def _declared(self, value: ir.Value) -> Fact:
        if not isinstance(value.type, ir.TensorType | None):
            return _container(value.type)
        axes = input_axes(value)
        for name in axes or ():
            if isinstance(name, str) and name not in self.input_dims:
                self.input_dims[name] = self._engine.knowledge.fresh(name, 0, MAX_DIM, Origin.INPUT)
        dims = tuple(self.input_dims[a] if isinstance(a, str) else a for a in axes or ())
        return Fact(value.dtype, None if axes is None else dims)

    def _given(self, name: str, shape: Sequence[int] | None, data: Any) -> Fact:
        inputs = {value.name: value for value in self._model.graph.inputs}
        if name not in inputs:
            raise InputError(
                f"the model has no input {name}; its inputs are {', '.join(map(str, inputs))}"
            )
        value = inputs[name]
        if not isinstance(value.type, ir.TensorType | None):
            return self._declared(value)
        if data is not None and value.dtype is not None:
            fact = tensor_fact(ir.tensor(np.asarray(data, value.dtype.numpy())))
        else:
            fact = Fact(value.dtype, tuple(map(int, shape or ())))
        axes, dims = input_axes(value), fact.dims or ()
        if axes is not None and (
            len(axes) != len(dims) or any(isinstance(a, int) and a != d for a, d in zip(axes, dims))
        ):
            raise InputError(
                f"input {name} has the shape {list(axes)}, so it cannot be {list(dims)}"
            )
        return fact


class Overlay(Analysis):
    """An analysis that follows exact edits, which leave the facts about existing values true."""

    def update(self, node: ir.Node) -> None:
        """Derive the facts about a new, changed or moved node from those about its inputs."""
        assert node.graph is not None
        engine = self._engine
        engine.frame = engine.frames[node.graph]
        with engine.knowledge.scope():
            engine.visit(node)
        if node.op_identifier() in self._model.functions or subgraphs(node):
            engine.frame = engine.frames[self._model.graph]
            analyze_bodies(engine)


def _container(declared: Any) -> Fact:
    """Runtimes do not check the shapes declared inside a container, so only types count."""
    if isinstance(declared, ir.TensorType):
        return Fact(declared.dtype)
    if isinstance(declared, ir.SequenceType | ir.OptionalType):
        kind = "sequence" if isinstance(declared, ir.SequenceType) else "optional"
        return Fact(container=kind, item=_container(declared.elem_type))
    return UNKNOWN
