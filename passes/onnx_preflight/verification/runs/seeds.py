"""Give the random ops of two models the same seeds."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from functools import partial

import onnx_ir as ir
from onnx_ir.passes.common import InlinePass

from onnx_preflight.graph import RANDOM_OPS, all_nodes, is_op, stored_tensor, subgraphs
from onnx_preflight.runtime import RunError
from onnx_preflight.verification.runs.model_under_test import ModelUnderTest


def is_random(model: ir.Model) -> bool:
    return any(_draws(node, model) for node in all_nodes(model))


def seed_alike(a: ModelUnderTest, b: ModelUnderTest, seed: int) -> Iterator[None]:
    """Seed both sides. Each further step pairs their ops in another plausible way."""
    a.stateful, b.stateful = is_random(a.model), is_random(b.model)
    if a.opaque or b.opaque or not (a.stateful or b.stateful):
        a.stateful = b.stateful = a.stateful or b.stateful
        if a.stateful:
            editable, opaque = (b, a) if a.opaque else (a, b)
            _follow(editable, opaque)
        yield
        return
    ours, theirs = _random_nodes(a.inlined), _random_nodes(b.inlined)
    a.prepare(partial(_set_seeds, numbers=list(range(len(ours))), seed=seed))
    in_order = {index: index for index in range(len(theirs))}
    file_order = dict(zip(_file_order(theirs), _file_order(ours)))
    pairings = [_complete(p, len(theirs)) for p in (_by_name(ours, theirs), in_order, file_order)]
    for numbers in dict.fromkeys(pairings):
        b.prepare(partial(_set_seeds, numbers=list(numbers), seed=seed))
        yield


def _follow(tested: ModelUnderTest, opaque: ModelUnderTest) -> None:
    """A .ort file cannot be edited, so give the other model the seeds that it will draw with."""
    numbers: dict[str, int] = {}
    with contextlib.suppress(RunError):
        numbers = opaque.runtime.node_numbers(opaque.file())
    free = [n for n in all_nodes(tested.model) if _draws(n, tested.model)]
    free = [node for node in free if "seed" not in node.attributes]
    opaque.unseeded = any(n.op_type == "Dropout" or n.outputs[0].name not in numbers for n in free)

    def edit(model: ir.Model) -> None:
        for node in model.graph:
            number = numbers.get(str(node.outputs[0].name)) if _draws(node, model) else None
            if number is not None:
                _set_seed(node, tested.runtime.seed + number)

    tested.prepare(edit)


def _draws(node: ir.Node, model: ir.Model) -> bool:
    if not is_op(node, "Dropout"):
        return is_op(node, *RANDOM_OPS)
    training = node.inputs[2] if len(node.inputs) > 2 else None
    if training is None:
        return False
    constant = stored_tensor(training, model)
    return constant is None or bool(constant.numpy().any())


def _random_nodes(model: ir.Model) -> list[ir.Node]:
    """Random ops as a walk back from the outputs meets them, which node order does not change."""
    seen: dict[ir.Node, None] = {}
    pending: list[ir.Value | None] = list(reversed(model.graph.outputs))
    while pending:
        value = pending.pop()
        node = value.producer() if value else None
        if node is not None and node not in seen:
            seen[node] = None
            inner = [v for g in sorted(subgraphs(node), key=len) for v in g.outputs]
            pending.extend(reversed([*node.inputs, *inner]))
    seen.update(dict.fromkeys(model.graph.all_nodes()))
    return [node for node in seen if _draws(node, model)]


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


def _set_seeds(model: ir.Model, numbers: list[int], seed: int) -> None:
    if model.functions:  # one seed in a body would give every call the same numbers
        InlinePass()(model)
    for node, number in zip(_random_nodes(model), numbers):
        _set_seed(node, (seed * 104_729 + number * 7_919) % (2**24 - 1) + 1)  # exact as a float


def _set_seed(node: ir.Node, seed: int) -> None:
    if "seed" not in node.attributes:
        attr = ir.AttrInt64 if node.op_type == "Dropout" else ir.AttrFloat32
        node.attributes["seed"] = attr("seed", seed)
