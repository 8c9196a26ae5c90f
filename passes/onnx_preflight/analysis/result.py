"""`analyze`, and the questions that its result answers."""

from __future__ import annotations

import os
import weakref
from collections.abc import Iterator, Mapping, Sequence
from functools import cached_property

import numpy as np
import onnx
import onnx_ir as ir
from numpy.typing import ArrayLike

from onnx_preflight.analysis.cache import fingerprint
from onnx_preflight.analysis.call import Call, Detached
from onnx_preflight.analysis.facts import MAX_DIM, UNKNOWN, Fact, Requirement
from onnx_preflight.analysis.rules import tensor_fact
from onnx_preflight.analysis.solver import Inference, Visit, infer, new_walk, revisit, solve
from onnx_preflight.analysis.symbolic import Int, Origin, Symbol, lower, maximum, substitute, upper
from onnx_preflight.dims import DimRange, DimSpecs, input_axes, resolve_dims
from onnx_preflight.errors import InputError
from onnx_preflight.graph import nested_graphs
from onnx_preflight.storage import from_proto, load

ModelSource = ir.Model | onnx.ModelProto | str | os.PathLike[str]
_cache: weakref.WeakKeyDictionary[ir.Model, tuple[list[object], Analysis]] = (
    weakref.WeakKeyDictionary()
)


def as_model(source: ModelSource) -> ir.Model:
    if isinstance(source, onnx.ModelProto):
        return from_proto(source)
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
        self._walk = walk = new_walk(self._model, self._ranges)
        self.input_dims: dict[str, Int] = {}
        inputs = []
        for value in model.graph.inputs:
            declared = self._declared(value)  # also for a given input, as it names the dims
            inputs.append((given or {}).get(value.name or "", declared))
        solve(walk, self._with_relations(inputs))
        self.input_dims = {name: walk.current(dim) for name, dim in self.input_dims.items()}
        self.requirements: list[Requirement] = walk.requirements

    def __getitem__(self, value: ir.Value | str | None) -> Fact:
        if value is None:
            return UNKNOWN
        if isinstance(value, str):
            value = self._by_name[value]
        return self._walk.knowledge.read(self._walk.facts.get(value, UNKNOWN))

    @property
    def maybe_empty_loops(self) -> list[ir.Node]:
        """The Loops with scan outputs that may run no iteration."""
        return list(self._walk.maybe_empty_loops)

    @property
    def visits(self) -> Sequence[Visit]:
        """Each time that a node was analyzed, in order."""
        return self._walk.visits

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
        self, shapes: Mapping[str, Sequence[int]], values: Mapping[str, ArrayLike] | None = None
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
        inputs = [None if value is None else self[value] for value in node.inputs]
        return Call(node, inputs, self._walk.frames[node.graph], Detached())

    def overlay(self) -> Overlay:
        """A private copy of the facts, for a pass to keep up to date as it edits the model."""
        return Overlay(self)

    def unwrapped(self, node: ir.Node) -> tuple[Int, ...] | None:
        """A node's results in unbounded integers, if its type may not hold them."""
        return self._walk.unwrapped.get(node)

    def fails(self, graph: ir.Graph) -> bool:
        """Whether a graph is proven to fail whenever it runs."""
        return graph in self._walk.always_fails

    def may_run(self, graph: ir.Graph) -> bool:
        """False for a branch that is proven never to be taken."""
        return 0 not in self._walk.frames[graph].guards

    def covers(self, graph: ir.Graph) -> bool:
        """Whether the analysis has been inside a graph."""
        return graph in self._walk.frames

    def graphs(self) -> Iterator[ir.Graph]:
        """Every graph with facts, outer ones first."""
        if len(self._walk.frames) == 1:  # no need to search the nodes for subgraphs
            return iter(self._walk.frames)
        roots = (self._model.graph, *(f.graph for f in self._model.functions.values()))
        return (g for root in roots for g in nested_graphs(root) if self.covers(g))

    @cached_property
    def _by_name(self) -> dict[str, ir.Value]:
        """The values outside functions. Sibling subgraphs may share a name; one that runs wins."""
        found: dict[str, ir.Value] = {}
        frames = self._walk.frames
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
                self.input_dims[name] = self._walk.fresh(name, 0, MAX_DIM, Origin.INPUT)
        dims = tuple(self.input_dims[a] if isinstance(a, str) else a for a in axes or ())
        return Fact(value.dtype, None if axes is None else dims)

    def _with_relations(self, inputs: list[Fact]) -> list[Fact]:
        """The inputs' facts, with each dim that the user relates to others in terms of those."""
        sums = {}
        for name, bounds in self._ranges.items():
            if bounds.equals is not None and isinstance(self.input_dims.get(name), Symbol):
                size = maximum(bounds.equals.at(self.input_dims), 0)
                sums[self.input_dims[name]] = size
                self.input_dims[name] = size
        return [fact.mapped(lambda dim: substitute(dim, sums)) for fact in inputs]

    def _given(self, name: str, shape: Sequence[int] | None, data: ArrayLike | None) -> Fact:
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
    """An analysis that follows exact edits, which leave the facts about existing values true.

    A new node needs `update`, and a new initializer `record`. Nothing else has to be told, but
    `update` may find more about a node that was changed, moved out of a branch, or given a
    simpler input. The requirements stay those of the model before the edits.
    """

    def __init__(self, base: Analysis) -> None:
        self._model, self._ranges = base._model, base._ranges
        self._walk = base._walk.fork()
        self.input_dims = dict(base.input_dims)
        self.requirements = self._walk.requirements

    def record(self, value: ir.Value, fact: Fact) -> None:
        """Note what holds for a value that a pass has just made."""
        self._walk.facts[value] = fact
        self._forget_names()

    def update(self, node: ir.Node) -> bool:
        """Derive the facts about a node from those about its inputs, and say if they changed.

        If they did, the node's users may be worth an update too.
        """
        before = [self[value] for value in node.outputs]
        revisit(self._walk, node)
        self._forget_names()
        return before != [self[value] for value in node.outputs]

    def infer(
        self, node: ir.Node, inputs: Sequence[Fact | None], opsets: Mapping[str, int]
    ) -> Inference:
        """Apply the rule of any model's node to these facts, and learn nothing from it.

        Subgraphs and functions are not followed: such a node's outputs are unknown.
        """
        return infer(self._walk, node, inputs, opsets)

    def _forget_names(self) -> None:
        vars(self).pop("_by_name", None)


def _container(declared: ir.TypeProtocol | None) -> Fact:
    """Runtimes do not check the shapes declared inside a container, so only types count."""
    if isinstance(declared, ir.TensorType):
        return Fact(declared.dtype)
    if isinstance(declared, ir.SequenceType | ir.OptionalType):
        kind = "sequence" if isinstance(declared, ir.SequenceType) else "optional"
        return Fact(container=kind, item=_container(declared.elem_type))
    return UNKNOWN
