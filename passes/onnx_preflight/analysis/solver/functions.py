"""Model-local functions.

Each call is followed into the body for its results. The facts that stay in the table for a body
come from one more walk, with what all its calls have in common, so a pass may rewrite it.
"""

from __future__ import annotations

import dataclasses
import functools
import graphlib

import onnx_ir as ir

from onnx_preflight.analysis.call import Binding, Call, Frame
from onnx_preflight.analysis.facts import UNKNOWN, Fact, join
from onnx_preflight.analysis.solver.walk import Walk, nested
from onnx_preflight.analysis.symbolic import Unknown
from onnx_preflight.graph import nested_graphs, opset_versions

MAX_CALL_DEPTH = 32
_Key = ir.OperatorIdentifier


def follow_call(walk: Walk, call: Call) -> list[Fact]:
    node, outer = call.node, call.frame
    function = walk.model.functions[node.op_identifier()]
    recursive = any(caller.op_identifier() == node.op_identifier() for caller in outer.callers)
    if recursive or walk.visits_left <= 0 or outer.depth >= MAX_CALL_DEPTH:
        return []
    frame = dataclasses.replace(
        nested(outer),
        opsets=opset_versions(function),
        attributes=_bindings(function, node, outer),
        callers=(*outer.callers, node),
    )
    return walk.run(function.graph, call.inputs, frame)


def _bindings(function: ir.Function, node: ir.Node, caller: Frame) -> dict[str, Binding]:
    """The function's attributes in one call: the node's own, and else the defaults."""
    bound: dict[str, Binding] = {
        name: default for name, default in function.attributes.items() if default.value is not None
    }
    for name, attr in node.attributes.items():
        given = attr if attr.ref_attr_name is None else caller.attributes.get(attr.ref_attr_name)
        if isinstance(given, ir.Attr) and given.type == ir.AttributeType.GRAPH:
            bound[name] = Unknown()  # the body could walk it twice, under different facts
        elif given is not None:
            bound[name] = given
    return bound


def analyze_bodies(walk: Walk) -> None:
    """Walk each function once, callers first, with facts that hold for all its calls."""
    functions = walk.model.functions
    sites: dict[_Key, list[ir.Node]] = {key: [] for key in functions}
    callers: dict[_Key, list[_Key]] = {key: [] for key in functions}
    roots: dict[_Key, ir.Graph] = {key: f.graph for key, f in functions.items()}
    for owner, root in [(None, walk.model.graph), *roots.items()]:
        for node in (node for graph in nested_graphs(root) for node in graph):
            called = node.op_identifier()
            if called in functions:
                sites[called].append(node)
                if owner is not None:
                    callers[called].append(owner)
    try:
        order = list(graphlib.TopologicalSorter(callers).static_order())
    except graphlib.CycleError:  # with recursion, assume nothing about any call and follow none
        order = list(functions)
        sites = {key: [] for key in functions}
        walk.visits_left = 0
    known = len(walk.requirements)
    for key in order:
        _analyze_body(walk, functions[key], sites[key])
    del walk.requirements[known:]  # each call has stated its own


def _analyze_body(walk: Walk, function: ir.Function, sites: list[ir.Node]) -> None:
    def argument(site: ir.Node, index: int) -> Fact:
        value = site.inputs[index] if index < len(site.inputs) else None
        return UNKNOWN if value is None else walk.fact(value)

    inputs = [
        functools.reduce(join, [argument(site, index) for site in sites] or [UNKNOWN])
        for index in range(len(function.inputs))
    ]
    frame = Frame(opset_versions(function), _shared_bindings(walk, function, sites), depth=1)
    with walk.knowledge.scope():
        walk.run(function.graph, inputs, frame)


def _shared_bindings(walk: Walk, function: ir.Function, sites: list[ir.Node]) -> dict[str, Binding]:
    """The attributes on which all calls agree, and `Unknown` for the others."""
    calls = [
        _bindings(function, site, walk.frames[site.graph])
        for site in sites
        if site.graph is not None and site.graph in walk.frames
    ]
    shared: dict[str, Binding] = {}
    for name in {*function.attributes, *(name for bound in calls for name in bound)}:
        first, *others = [bound.get(name) for bound in calls] or [Unknown()]
        if len(calls) < len(sites) or not all(_same(first, other) for other in others):
            shared[name] = Unknown()
        elif first is not None:
            shared[name] = first
    return shared


def _same(a: Binding | None, b: Binding | None) -> bool:
    return a is b or (isinstance(a, ir.Attr) and isinstance(b, ir.Attr) and a.value == b.value)
