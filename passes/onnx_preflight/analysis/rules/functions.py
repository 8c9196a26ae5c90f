"""Model-local functions.

Each call is followed into the body for its results. The facts that stay in the table for a body
come from one more walk, with what all its calls have in common, so a pass may rewrite it.
"""

from __future__ import annotations

import dataclasses
import functools
import graphlib
from typing import TYPE_CHECKING

import onnx_ir as ir

from onnx_preflight.analysis.call import Call, Unknown, register_rule
from onnx_preflight.analysis.facts import UNKNOWN, Fact, join
from onnx_preflight.graph import nested_graphs, opset_versions

if TYPE_CHECKING:
    from onnx_preflight.analysis.engine import Engine, Frame

MAX_CALL_DEPTH = 32
_Bindings = dict[str, ir.Attr | Unknown]


@register_rule("<function>")
def _call(call: Call) -> list[Fact]:
    engine, node = call.engine, call.node
    function = engine.model.functions[node.op_identifier()]
    active = (caller.op_identifier() for caller in engine.frame.callers)
    if engine.fuel <= 0 or engine.frame.depth >= MAX_CALL_DEPTH or node.op_identifier() in active:
        return []
    frame = dataclasses.replace(
        engine.frame,
        opsets=opset_versions(function),
        attributes=_bindings(function, node, engine.frame),
        callers=(*engine.frame.callers, node),
    )
    with engine.inside(frame):
        return engine.run(function.graph, call.inputs)


def _bindings(function: ir.Function, node: ir.Node, caller: Frame) -> _Bindings:
    bound: _Bindings = {name: a for name, a in function.attributes.items() if a.value is not None}
    for name, attr in node.attributes.items():
        given = attr if attr.ref_attr_name is None else caller.attributes.get(attr.ref_attr_name)
        if given is not None:  # a graph could be walked twice under different facts
            bound[name] = (
                Unknown() if getattr(given, "type", None) == ir.AttributeType.GRAPH else given
            )
    return bound


def analyze_bodies(engine: Engine) -> None:
    """Walk each function once, callers first, with facts that hold for all its calls."""
    functions = engine.model.functions
    sites: dict[ir.OperatorIdentifier, list[ir.Node]] = {key: [] for key in functions}
    callers: dict[ir.OperatorIdentifier, list[ir.OperatorIdentifier]] = {
        key: [] for key in functions
    }
    for owner, root in [
        (None, engine.model.graph),
        *((key, f.graph) for key, f in functions.items()),
    ]:
        for node in (node for graph in nested_graphs(root) for node in graph):
            if node.op_identifier() in sites:
                sites[node.op_identifier()].append(node)
                callers[node.op_identifier()] += [owner] if owner else []
    try:
        order = list(graphlib.TopologicalSorter(callers).static_order())
    except graphlib.CycleError:
        order, sites, engine.fuel = list(functions), {key: [] for key in functions}, 0
    known = len(engine.requirements)
    for key in order:
        _analyze_body(engine, functions[key], sites[key])
    del engine.requirements[known:]  # each call has stated its own


def _analyze_body(engine: Engine, function: ir.Function, sites: list[ir.Node]) -> None:
    def argument(site: ir.Node, index: int) -> Fact:
        value = site.inputs[index] if index < len(site.inputs) else None
        return UNKNOWN if value is None else engine.fact(value)

    inputs = [
        functools.reduce(join, [argument(site, index) for site in sites] or [UNKNOWN])
        for index in range(len(function.inputs))
    ]
    frames = [engine.frames.get(site.graph) for site in sites]  # type: ignore[arg-type]
    given = [_bindings(function, site, frame) for site, frame in zip(sites, frames) if frame]
    shared: _Bindings = {}
    for name in {*function.attributes, *(name for bound in given for name in bound)}:
        first, *others = [bound.get(name) for bound in given] or [Unknown()]
        if len(given) < len(sites) or not all(_same(first, other) for other in others):
            shared[name] = Unknown()
        elif first is not None:
            shared[name] = first
    frame = dataclasses.replace(engine.frame, opsets=opset_versions(function), attributes=shared)
    with engine.inside(frame), engine.knowledge.scope():
        engine.run(function.graph, inputs)


def _same(a: ir.Attr | Unknown | None, b: ir.Attr | Unknown | None) -> bool:
    return a is b or (isinstance(a, ir.Attr) and isinstance(b, ir.Attr) and a.value == b.value)
