"""Give the random ops of two models the same seeds."""

from __future__ import annotations

import contextlib

import onnx_ir as ir

from onnx_preflight.graph import all_nodes
from onnx_preflight.runtime import RunError
from onnx_preflight.verification.runs.model_under_test import ModelUnderTest
from onnx_preflight.verification.runs.random_ops import (
    Seeding,
    draws,
    is_random,
    random_nodes,
    seed_attribute,
)


def seed_original(a: ModelUnderTest, seed: int) -> None:
    """Seed A as `seed_alike` will, unless B turns out to be a .ort file."""
    if is_random(a.model):
        a.prepare(Seeding(tuple(range(len(random_nodes(a.inlined)))), seed))


def seed_alike(a: ModelUnderTest, b: ModelUnderTest, seed: int) -> list[Seeding]:
    """Seed both models. Returns other seeds for B, which pair its ops with A's in other ways."""
    a.stateful, b.stateful = is_random(a.model), is_random(b.model)
    if a.opaque or b.opaque or not (a.stateful or b.stateful):
        a.stateful = b.stateful = a.stateful or b.stateful
        if a.stateful:
            editable, opaque = (b, a) if a.opaque else (a, b)
            _seed_like_ort_file(editable, opaque)
        return []
    ours, theirs = random_nodes(a.inlined), random_nodes(b.inlined)
    a.prepare(Seeding(tuple(range(len(ours))), seed))
    in_order = {index: index for index in range(len(theirs))}
    file_order = dict(zip(_file_order(theirs), _file_order(ours)))
    pairings = [_complete(p, len(theirs)) for p in (_by_name(ours, theirs), in_order, file_order)]
    first, *others = (Seeding(numbers, seed) for numbers in dict.fromkeys(pairings))
    b.prepare(first)
    return others


def _seed_like_ort_file(tested: ModelUnderTest, opaque: ModelUnderTest) -> None:
    """A .ort file cannot be edited, so give the other model the seeds that it will draw with."""
    numbers: dict[str, int] = {}
    with contextlib.suppress(RunError):
        numbers = opaque.runtime.node_numbers(opaque.file())
    free = [n for n in all_nodes(tested.model) if draws(n, tested.model)]
    free = [node for node in free if "seed" not in node.attributes]
    opaque.unseeded = any(n.op_type == "Dropout" or n.outputs[0].name not in numbers for n in free)

    def edit(model: ir.Model) -> None:
        for node in model.graph:
            number = numbers.get(str(node.outputs[0].name)) if draws(node, model) else None
            if number is not None and "seed" not in node.attributes:
                node.attributes.add(seed_attribute(node, tested.runtime.seed + number))

    tested.prepare(edit)


def _file_order(nodes: list[ir.Node]) -> list[int]:
    graphs = dict.fromkeys(node.graph for node in nodes if node.graph is not None)
    place = {node: i for i, node in enumerate(node for graph in graphs for node in graph)}
    return sorted(range(len(nodes)), key=lambda index: place[nodes[index]])


def _by_name(ours: list[ir.Node], theirs: list[ir.Node]) -> dict[int, int]:
    numbers = {node.outputs[0].name: index for index, node in enumerate(ours)}
    names = [node.outputs[0].name for node in theirs]
    return {index: numbers.pop(name) for index, name in enumerate(names) if name in numbers}


def _complete(pairs: dict[int, int], count: int) -> tuple[int, ...]:
    """A number for each of B's ops: its partner's, or else the lowest that is free."""
    free = iter(sorted(set(range(count)) - set(pairs.values())))
    return tuple(pairs[index] if index in pairs else next(free) for index in range(count))
