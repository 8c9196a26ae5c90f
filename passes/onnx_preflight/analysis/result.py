"""`analyze`, and the questions that its result answers."""

from __future__ import annotations

import os
import weakref
from collections.abc import Collection, Iterator, Mapping, Sequence
from functools import cached_property

import onnx
import onnx_ir as ir
from numpy.typing import ArrayLike

from onnx_preflight.analysis.cache import fingerprint
from onnx_preflight.analysis.call import Call
from onnx_preflight.analysis.declared_names import DeclaredNames, linked_dims
from onnx_preflight.analysis.facts import MAX_DIM, UNKNOWN, Certainty, Fact, Requirement
from onnx_preflight.analysis.solver import (
    Inference,
    InputSymbols,
    Visit,
    declared_fact,
    given_fact,
    infer,
    must_be_scalar,
    new_walk,
    revisit,
    solve,
)
from onnx_preflight.analysis.symbolic import Int, lower, upper
from onnx_preflight.dims import (
    DimRange,
    DimSpecs,
    InputAxis,
    dynamic_axes,
    input_axes,
    resolve_dims,
)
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
        input_axes: Each dynamic input axis, with the dim that it is and the name that it has.
            No runtime checks a name, so each axis is a dim of its own, except `as_declared`.
        pinned_axes: The axes whose size the given dims decide.
    """

    def __init__(
        self,
        model: ir.Model,
        ranges: Mapping[str, DimRange] | None = None,
        given: Mapping[str, Fact] | None = None,
        *,
        axes: Sequence[InputAxis] | None = None,
        sums: Collection[str] = (),
        scalars: bool = False,
        for_report: bool = False,
    ) -> None:
        """The keywords are assumptions.

        See `InputSymbols` for `axes` and `sums`. With `scalars`, an input has rank 0 if it says so.
        """
        # A reference to the caller's model would keep it alive in the weak cache.
        functions = list(model.functions.values())
        self._model = ir.Model(model.graph, ir_version=model.ir_version, functions=functions)
        self._ranges = dict(ranges or {})
        axes = dynamic_axes(model) if axes is None else axes
        self._sums: Collection[str] = sums
        self._scalars = scalars
        self._walk = walk = new_walk(self._model, self._ranges, for_report=for_report)
        symbols = InputSymbols(walk.knowledge, axes, self._ranges, sums)
        self.input_axes: list[InputAxis] = symbols.axes
        starts = {axis: symbols.sizes[axis.label] for axis in self.input_axes}
        sizes = {(axis.input, axis.axis): size for axis, size in starts.items()}

        def start(value: ir.Value) -> Fact:
            is_scalar = scalars or must_be_scalar(value, walk)
            found = (given or {}).get(value.name or "")
            return found or declared_fact(value, sizes, is_scalar=is_scalar)

        solve(walk, [start(value) for value in model.graph.inputs])
        self.input_dims = {axis.dim: walk.knowledge.current(size) for axis, size in starts.items()}
        self.pinned_axes = {axis: size for axis, size in starts.items() if isinstance(size, int)}
        self.requirements = [r for r in walk.requirements if r.certainty is Certainty.ALWAYS]

    @property
    def possible_requirements(self) -> Sequence[Requirement]:
        """`requirements`, and in their places those that only some runs have."""
        return self._walk.requirements

    def __getitem__(self, value: ir.Value | str | None) -> Fact:
        walk = self._walk
        if value in walk.facts:
            return walk.knowledge.read(walk.facts[value])
        if isinstance(value, str):
            return self[self._by_name[value]]
        return UNKNOWN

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

    def current(self, size: Int) -> Int:
        """A size from a requirement, in the terms that the facts have."""
        return self._walk.knowledge.current(size)

    def range(self, dim: Int) -> tuple[int, int | None]:
        """The least and the most that a dim can be. None stands for no limit."""
        most = upper(dim)
        unlimited = not isinstance(dim, int) and any(s.hi >= MAX_DIM for s in dim.symbols)
        return max(lower(dim), 0), None if unlimited and most > 2**32 else most

    def at(self, sizes: Mapping[str, int]) -> Analysis:
        """The analysis with some input dims, or lengths that depend on data, given by name.

        A name sets all axes that have it, except those whose own dim is given too.
        """
        pins = {name: DimRange(size, size, pinned=True) for name, size in sizes.items()}
        overruled = {axis.label for axis in self.input_axes if {axis.dim, axis.declared} & {*pins}}
        ranges = {name: r for name, r in self._ranges.items() if name not in overruled} | pins
        sums = {*self._sums, *(axis.dim for axis in self._names.pinned_sums(ranges))}
        return Analysis(self._model, ranges, axes=self.input_axes, sums=sums, scalars=self._scalars)

    def as_declared(self, apart: Collection[str] = ()) -> Analysis:
        """The analysis for a caller whose inputs have the declared ranks and dim names.

        That is an assumption: good for an estimate, and never for a rewrite.

        Args:
            apart: Names and labels with a size of their own. Such a label's dim stays separate,
                with the linked axes of its name. Such a name is not taken for an expression.
        """
        axes, sums = self._as_named(apart)
        if axes == self.input_axes and not sums:
            return self.with_declared_ranks()
        return Analysis(self._model, self._ranges, axes=axes, sums=sums, scalars=True)

    def for_report(self, apart: Collection[str] = (), *, equal_names: bool = True) -> Analysis:
        """Like `as_declared`, with more assumptions that tell more about which sizes work.

        1. No size overflows its type. Another check looks for that. Resize by a whole number
           does not round either.
        2. A size whose formula is too large stays a function of the dims, taken as not 0.
        3. Values are followed through masks, sums, float ranges and Loop counters.
        """
        axes, sums = self._as_named(apart) if equal_names else (self.input_axes, self._sums)
        return Analysis(
            self._model, self._ranges, axes=axes, sums=sums, scalars=True, for_report=True
        )

    def _as_named(self, apart: Collection[str]) -> tuple[list[InputAxis], Collection[str]]:
        has_labels = any(a.label in apart and a.declared for a in self.input_axes)
        # A given size replaces its symbol, so the requirements no longer show its links.
        unbounded = analyze(self._model) if has_labels and self._ranges else self
        linked = unbounded.linked_dims() if has_labels else {}
        groups = {axis.label: linked.get(axis.dim) for axis in unbounded.input_axes}
        return self._names.taken_as_true(apart, groups)

    def with_declared_ranks(self) -> Analysis:
        """The analysis for a caller who feeds a scalar where one is declared. An assumption too."""
        inputs = self._model.graph.inputs
        if self._scalars or not any(v.shape == () and self[v].dims is None for v in inputs):
            return self
        return Analysis(
            self._model, self._ranges, axes=self.input_axes, sums=self._sums, scalars=True
        )

    def linked_dims(self) -> dict[str, str]:
        """Group the input dims that requirements relate. One member names each group."""
        return linked_dims(self.input_dims, self.requirements)

    def axes_of(self, value: ir.Value) -> tuple[int | str, ...] | None:
        """A model input's shape, as sizes and as names of `input_dims`."""
        dims = {axis.axis: axis.dim for axis in self.input_axes if axis.input == value.name}
        shape = input_axes(value)
        return shape and tuple(dims.get(index, dim) for index, dim in enumerate(shape))

    @property
    def expression_names(self) -> dict[str, Int]:
        """The input dim names that spell an expression over others, where the graph agrees."""
        return self._names.expression_names

    def sizes_as_declared(self, unit: int) -> dict[str, int]:
        """Sizes of `input_dims` as their names say, and else different multiples of `unit`."""
        return self._names.sizes_as_declared(unit)

    def implied_sizes(self, ranges: Mapping[str, DimRange]) -> dict[str, int]:
        """The further axes that a user who gives these pins means to pin, by their labels.

        1. An axis that has the name of a pinned one, and is in its group of `linked_dims`.
        2. An axis whose name spells an expression over pinned dims, such as `P + T`.
        """
        by_name = self._names.pinned_by_name(ranges, self.linked_dims())
        pins = {label: DimRange(size, size, pinned=True) for label, size in by_name.items()}
        sums = self._names.pinned_sums({**ranges, **pins})
        return by_name | {axis.label: size for axis, size in sums.items()}

    @cached_property
    def _names(self) -> DeclaredNames:
        return DeclaredNames(self.input_axes, self.requirements)

    def shapes_at(
        self, shapes: Mapping[str, Sequence[int]], values: Mapping[str, ArrayLike] | None = None
    ) -> dict[str, tuple[int | None, ...] | None]:
        """Each value's shape when inputs have these shapes, and small integer ones these `values`.

        A dim that depends on data is None, and so is a shape of unknown rank.
        """
        given = {
            name: self._given(name, shapes.get(name), (values or {}).get(name))
            for name in {**shapes, **(values or {})}
        }
        pins = {}
        for axis in self.input_axes:
            if dims := given.get(axis.input, UNKNOWN).dims:
                pins[axis.label] = DimRange(dims[axis.axis], dims[axis.axis], pinned=True)
        pinned = Analysis(self._model, pins, given, axes=self.input_axes, scalars=True)
        return {
            name: None if dims is None else tuple(d if isinstance(d, int) else None for d in dims)
            for name, dims in pinned.shapes.items()
        }

    def call(self, node: ir.Node) -> Call:
        """A node as the rules saw it, with its function's attributes filled in."""
        assert node.graph is not None
        inputs = [None if value is None else self[value] for value in node.inputs]
        return Call(node, inputs, self._walk.frames[node.graph])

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

    def running_nodes(self) -> list[ir.Node]:
        """The nodes that have outputs, except those in a branch that is never taken."""
        return [n for graph in filter(self.may_run, self.graphs()) for n in graph if n.outputs]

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

    def _given(self, name: str, shape: Sequence[int] | None, data: ArrayLike | None) -> Fact:
        inputs = {value.name: value for value in self._model.graph.inputs}
        if name not in inputs:
            raise InputError(
                f"the model has no input {name}; its inputs are {', '.join(map(str, inputs))}"
            )
        value = inputs[name]
        return given_fact(value, self.axes_of(value), shape, data)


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
        self.input_axes, self.pinned_axes = base.input_axes, base.pinned_axes
        self._sums, self._scalars = base._sums, base._scalars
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
