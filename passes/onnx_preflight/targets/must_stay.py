"""The nodes that no default pass may take out, and why, as a table."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping
from typing import NamedTuple

import onnx_ir as ir

from onnx_preflight.analysis import Analysis, is_lazy_weight_gate
from onnx_preflight.graph import all_nodes, is_op, is_size_guard
from onnx_preflight.targets.ort.buffer_reuse import hiding_nodes
from onnx_preflight.targets.ort.load_time import inference_sensitive_nodes
from onnx_preflight.targets.ort.memory_pattern import patternless_branch
from onnx_preflight.targets.ort.recognized import attention_scales, position_id_nodes


class Reason(NamedTuple):
    """Why a node must stay. Many nodes may have one reason, which is reported at `node`."""

    node: ir.Node
    message: str


# For each node of a pattern, the node at which it is reported.
_Finder = Callable[[ir.Model], Mapping[ir.Node, ir.Node]]


def _reported_once(is_wanted: Callable[[ir.Node], bool]) -> _Finder:
    def find(model: ir.Model) -> Mapping[ir.Node, ir.Node]:
        nodes = list(filter(is_wanted, all_nodes(model)))
        return dict.fromkeys(nodes, nodes[0]) if nodes else {}

    return find


def _branch_nodes(model: ir.Model) -> Mapping[ir.Node, ir.Node]:
    if not (nodes := patternless_branch(model)):
        return {}
    reading_the_sequence = nodes[0].attributes["else_branch"].as_graph()
    return dict.fromkeys([*nodes, *reading_the_sequence], nodes[0])


# These stay exactly as they are.
_FROZEN: tuple[tuple[_Finder, str], ...] = (
    (
        _reported_once(is_size_guard),
        "it makes the model fail beyond the sizes that it was rewritten for",
    ),
    (
        lambda model: {node: node for node in attention_scales(model)},
        "ONNX Runtime's transformer optimizer needs it to fuse this attention",
    ),
    (
        hiding_nodes,
        "it hides sizes from ONNX Runtime, which would otherwise keep dead buffers for reuse",
    ),
    (
        _branch_nodes,
        "in its branch ONNX Runtime makes no memory pattern, which would raise the peak",
    ),
)
# These may be folded if they are constant, annotated, and mended for a target.
_RECOGNIZED: tuple[tuple[_Finder, str], ...] = (
    (
        _reported_once(is_lazy_weight_gate),
        "Reshapes like this one delay the Casts of 16-bit weights until those are needed",
    ),
    (
        position_id_nodes,
        "the nodes that count its positions stay, so that ONNX Runtime can fuse this embedding",
    ),
)
_MAY_NOT_ITERATE = (
    "what feeds this Loop stays: with no iteration, ONNX Runtime shapes its scan outputs by what "
    "it can infer; annotate them in the body to allow rewrites"
)
_MAY_BE_REFUSED = (
    "what feeds this node stays: ONNX Runtime could otherwise infer sizes that make it refuse "
    "the model"
)


def frozen_nodes(
    model: ir.Model, facts: Analysis, *, with_slices: bool = False
) -> dict[ir.Node, Reason]:
    """The nodes that must not be changed at all. `inference_sensitive_nodes` takes the options."""
    found = _find(_FROZEN, model)
    for node, cause in inference_sensitive_nodes(model, facts, with_slices=with_slices).items():
        found[node] = Reason(cause, _MAY_NOT_ITERATE if is_op(cause, "Loop") else _MAY_BE_REFUSED)
    return found


def recognized_nodes(model: ir.Model) -> dict[ir.Node, Reason]:
    """The nodes that look needless, but whose form makes ONNX Runtime faster or leaner."""
    return _find(_RECOGNIZED, model)


def _find(patterns: Iterable[tuple[_Finder, str]], model: ir.Model) -> dict[ir.Node, Reason]:
    return {
        node: Reason(place, message)
        for find, message in patterns
        for node, place in find(model).items()
    }
