"""A model's random ops, and the edit that seeds them."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

import onnx
import onnx_ir as ir

from onnx_preflight import storage
from onnx_preflight.copies import inline_functions
from onnx_preflight.graph import (
    RANDOM_OPS,
    all_nodes,
    is_op,
    nested_graphs,
    producer_of,
    stored_tensor,
    subgraphs,
)

_SEEDED_OPS = frozenset({*RANDOM_OPS, "Dropout"})


@dataclass(frozen=True)
class Seeding:
    """Gives each random op that has no seed one that follows from the op's number.

    Attributes:
        numbers: One for each of `random_nodes`. Ops with one number draw the same values.
    """

    numbers: tuple[int, ...]
    seed: int

    def __call__(self, model: ir.Model) -> None:
        inline_functions(model)  # one seed in a body would give every call the same numbers
        for node, attribute in self._new_attributes(model):
            node.attributes.add(attribute)

    def copy_file(self, model: ir.Model, source: Path, copy: Path) -> bool:
        """Write the model's file with the seeds and no other change, or return False.

        That is much faster than to edit a copy of the graph and save it.
        """
        names = [node.outputs[0].name for node in all_nodes(model) if is_op(node, *_SEEDED_OPS)]
        has_data_files = any(origin.data_files for origin in storage.origins(model))
        if model.functions or has_data_files or len(set(names)) < len(names):
            return False
        seeds = {node.outputs[0].name: seed for node, seed in self._new_attributes(model)}

        def add_seeds(proto: onnx.ModelProto) -> None:
            for body in storage.bodies_in(proto):
                for node in body.node:
                    is_standard = node.domain in ("", "ai.onnx")
                    if is_standard and node.op_type in _SEEDED_OPS and node.output[0] in seeds:
                        node.attribute.append(ir.serde.serialize_attribute(seeds[node.output[0]]))

        storage.copy_edited(source, copy, add_seeds)
        return True

    def _new_attributes(self, model: ir.Model) -> Iterator[tuple[ir.Node, ir.Attr]]:
        for node, number in zip(random_nodes(model), self.numbers):
            if "seed" not in node.attributes:
                seed = (self.seed * 104_729 + number * 7_919) % (2**24 - 1) + 1  # exact as a float
                yield node, seed_attribute(node, seed)


def seed_attribute(node: ir.Node, seed: int) -> ir.Attr:
    return (ir.AttrInt64 if node.op_type == "Dropout" else ir.AttrFloat32)("seed", seed)


def is_random(model: ir.Model) -> bool:
    return any(draws(node, model) for node in all_nodes(model))


def draws(node: ir.Node, model: ir.Model) -> bool:
    """Whether the node draws random numbers. A Dropout does so only in training mode."""
    if not is_op(node, "Dropout"):
        return is_op(node, *RANDOM_OPS)
    training = node.inputs[2] if len(node.inputs) > 2 else None
    if training is None:
        return False
    constant = stored_tensor(training, model)
    return constant is None or bool(constant.numpy().any())


def precedes_all_draws(name: str | None, model: ir.Model) -> bool:
    """Whether each random op needs the result of the node with this name."""
    # A message may name a node in a subgraph or a function, whose names can repeat the graph's.
    named = [node for node in all_nodes(model) if name and node.name == name]
    if len(named) != 1:
        return False
    later: set[ir.Node] = set()
    for node in model.graph:
        if any(source in later or source is named[0] for source in map(producer_of, node.inputs)):
            later.add(node)
    return all(node in later for node in all_nodes(model) if draws(node, model))


def random_nodes(model: ir.Model) -> list[ir.Node]:
    """Random ops in the order of a walk back from the outputs, which ignores the file's order."""
    drawing = [node for graph in nested_graphs(model.graph) for node in graph if draws(node, model)]
    unmet = set(drawing)
    met: list[ir.Node] = []
    seen: set[ir.Node] = set()
    pending: list[ir.Value | None] = list(reversed(model.graph.outputs))
    while pending and len(unmet) > 1:  # the last op needs no search
        value = pending.pop()
        node = value.producer() if value else None
        if node is not None and node not in seen:
            seen.add(node)
            if node in unmet:
                unmet.remove(node)
                met.append(node)
            inner = [v for g in sorted(subgraphs(node), key=len) for v in g.outputs]
            pending.extend(reversed([*node.inputs, *inner]))
    return met + [node for node in drawing if node in unmet]
