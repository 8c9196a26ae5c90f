"""Outputs that showed nothing in the runs: always empty or NaN, or always the same."""

from __future__ import annotations

from collections.abc import Sequence

import onnx_ir as ir

from onnx_preflight.graph import all_nodes, is_op, upstream
from onnx_preflight.verification.runs import Trial


def blank_outputs(model: ir.Model, trials: Sequence[Trial]) -> list[str]:
    filled = {name for trial in trials for name in trial.filled}
    return [str(value.name) for value in model.graph.outputs if value.name not in filled]


def data_outputs(model: ir.Model) -> list[str]:
    """Those that depend on more of the inputs than their sizes, and so ought to vary."""
    fed = {value for value in model.graph.inputs if not value.is_initializer()}
    measuring = {node for node in all_nodes(model) if is_op(node, "Shape", "Size")}
    return [
        str(value.name)
        for value in model.graph.outputs
        if any(not fed.isdisjoint(node.inputs) for node in upstream([value], skip=measuring))
    ]


def never_varied(output: str, trials: Sequence[Trial]) -> bool:
    digests = [trial.filled[output] for trial in trials if output in trial.filled]
    return len(digests) > 1 and len(set(digests)) == 1
