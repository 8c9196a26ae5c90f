"""What will fail or be wrong in a target runtime."""

from __future__ import annotations

from collections.abc import Iterator

import onnx_ir as ir

from onnx_preflight.analysis import Analysis, analyze
from onnx_preflight.checks.findings import (
    Entry,
    Finding,
    Kind,
    Section,
    finding,
    grouped,
    in_section,
    warning,
)
from onnx_preflight.checks.overflows import integer_overflows
from onnx_preflight.checks.releases import release_refusals
from onnx_preflight.dims import effective_dims
from onnx_preflight.graph import RANDOM_OPS, all_graphs, stored_tensor, subgraphs, upstream
from onnx_preflight.storage import FileTensor
from onnx_preflight.targets import Target

_FOLD_IT = (
    "It reads only constants, so try `rewrite --fold-floats`, with room for its result in "
    "--max-growth. Or else:"
)


def target_hazards(model: ir.Model, facts: Analysis, target: Target) -> Iterator[Entry]:
    """A finding for each hazard that is certain, and a warning for each that is only likely."""
    run_rewrite = f"Run `onnx-preflight rewrite --target {target.name}`."
    yield from release_refusals(model, facts, target)
    for graph in facts.graphs():
        needed = upstream(graph.outputs)  # a runtime may remove the other nodes
        for node in graph:
            for hazard in target.hazards_at(node, facts):
                message = hazard.message.replace("{op}", node.op_type)
                fix = f"{run_rewrite} {hazard.fix}".strip() if hazard.rewrite else hazard.fix
                if not hazard.rewrite and _reads_only_constants(node, model):
                    fix = f"{_FOLD_IT} {fix}"
                report = finding if hazard.certain and node in needed else warning
                yield report(node, Kind.TARGET, message, fix)
    if target.single_file and (name := _external_weight(model)):
        message = f"{target.title} may fail on weights that are in a data file"
        yield warning(name, Kind.TARGET, message, run_rewrite)


def target_findings(model: ir.Model, target: Target) -> list[Finding]:
    """What is sure to fail or be wrong in a target, at the sizes that are stored in the model."""
    ranges = effective_dims(model, None)
    facts = Analysis(model, ranges) if ranges else analyze(model)
    found = in_section(target_hazards(model, facts, target), Section.FINDINGS)
    if target.int32:
        bounded = {name for name, bounds in ranges.items() if bounds.high is not None}
        # For a dim with no range, the size that overflows is only a guess at what callers send.
        for overflow in in_section(integer_overflows(facts, ranges, int32=True), Section.FINDINGS):
            is_in_ranges = overflow.dims and bounded.issuperset(overflow.dims)
            if overflow.kind == Kind.INT32_OVERFLOW.key and is_in_ranges:
                found.append(overflow)
    return grouped(found)


def _reads_only_constants(node: ir.Node, model: ir.Model) -> bool:
    if node.domain != "" or node.op_type in RANDOM_OPS or not node.inputs or subgraphs(node):
        return False
    return all(value is None or stored_tensor(value, model) is not None for value in node.inputs)


def _external_weight(model: ir.Model) -> str | None:
    for graph in all_graphs(model):
        for name, value in graph.initializers.items():
            tensor = value.const_value
            if isinstance(tensor, ir.ExternalTensor) or (
                isinstance(tensor, FileTensor) and tensor.span.external
            ):
                return name
    return None
