"""What will fail or be wrong in a target runtime."""

from __future__ import annotations

import onnx_ir as ir

from onnx_preflight.analysis import Analysis, analyze
from onnx_preflight.checks.findings import CheckReport, Finding, Kind, finding_at, grouped
from onnx_preflight.checks.overflows import check_overflows
from onnx_preflight.dims import effective_dims
from onnx_preflight.graph import RANDOM_OPS, all_graphs, stored_tensor, subgraphs, upstream
from onnx_preflight.storage import FileTensor
from onnx_preflight.targets import Target

_FOLD_IT = (
    "It reads only constants, so try `rewrite --fold-floats`, with room for its result in "
    "--max-growth. Or else:"
)


def check_target(model: ir.Model, facts: Analysis, target: Target, report: CheckReport) -> None:
    """Add what is certain to the findings, and what is likely to the warnings."""
    run_rewrite = f"Run `onnx-preflight rewrite --target {target.name}`."
    for graph in facts.graphs():
        needed = upstream(graph.outputs)  # a runtime may drop the rest, hazards and all
        for node in graph:
            for hazard in target.hazards_at(node, facts):
                message = hazard.message.replace("{op}", node.op_type)
                fix = f"{run_rewrite} {hazard.fix}".strip() if hazard.rewrite else hazard.fix
                if not hazard.rewrite and _reads_only_constants(node, model):
                    fix = f"{_FOLD_IT} {fix}"
                entries = report.findings if hazard.certain and node in needed else report.warnings
                entries.append(finding_at(node, Kind.TARGET, message, fix))
    if target.single_file and (name := _external_weight(model)):
        message = f"{target.title} may fail on weights that are in a data file"
        report.warnings.append(Finding(Kind.TARGET.value, name, message, run_rewrite))


def target_findings(model: ir.Model, target: Target) -> list[Finding]:
    """What is sure to fail or be wrong in a target, at the sizes that are stored in the model."""
    ranges, report = effective_dims(model, None), CheckReport()
    facts = Analysis(model, ranges) if ranges else analyze(model)
    check_target(model, facts, target, report)
    if target.int32:
        found = CheckReport()
        check_overflows(facts, ranges, found, int32=True)
        bounded = {name for name, bounds in ranges.items() if bounds.high is not None}
        # For a dim with no range, the size that overflows is only a guess at what callers send.
        report.findings += [
            finding
            for finding in found.findings
            if finding.kind == Kind.INT32_OVERFLOW.value
            and finding.dims
            and bounded.issuperset(finding.dims)
        ]
    return grouped(report.findings)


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
