"""Which releases of ONNX Runtime load a model."""

from __future__ import annotations

from collections.abc import Iterator

import onnx_ir as ir

from onnx_preflight.analysis import Analysis
from onnx_preflight.checks.findings import MODEL, Entry, Kind, OldestRuntime, finding
from onnx_preflight.copies import inlined
from onnx_preflight.graph import label
from onnx_preflight.targets import (
    RELEASES,
    Release,
    Shortfall,
    Target,
    installed_release,
    lowering_for,
    op_name,
    unmet_needs,
    unmet_versions,
)

_WAY_AROUND = "Ship a newer release, or export the model with another op or type in this place."


def oldest_runtime(model: ir.Model, facts: Analysis, *, is_refused: bool) -> OldestRuntime:
    """The first release that lacks nothing, and what the one before it lacks.

    Args:
        is_refused: Whether the installed release does not load the model.
    """
    model, facts = _inlined(model, facts)
    installed = installed_release() if is_refused else None
    if is_refused and not (installed and any(unmet_needs(model, facts, installed))):
        return OldestRuntime(None, "it does not load as it is")
    lacked: Shortfall | None = None
    for name, release in RELEASES.items():
        need = next(unmet_needs(model, facts, release), None)
        if need is None:
            return _stated(name, lacked)
        lacked = need
    return _stated(None, lacked)


def release_refusals(model: ir.Model, facts: Analysis, target: Target) -> Iterator[Entry]:
    """What a target refuses for being that release, and whether `rewrite` mends it."""
    release = target.release
    if release is None:
        return
    model, facts = _inlined(model, facts)
    lowering = lowering_for(model, facts, release)
    left = [*lowering.in_the_way, *lowering.lacking]
    for need in left:
        if need.node is None or op_name(need.node) not in target.own_ops:
            message = f"it needs {need.what}, which {target.title} lacks"
            yield finding(need.node or MODEL, Kind.TARGET, message, _WAY_AROUND)
    if lowering.in_the_way:
        return
    versions = list(unmet_versions(model, release))
    if versions:  # its nodes are judged in the lowered opset, where only these need more
        mended = [
            need for need in unmet_needs(model, facts, release) if need.node in lowering.carriers
        ]
    else:
        reported = {need.node for need in left}
        mended = [need for need in unmet_needs(model, facts, release) if need.node not in reported]
    for need in (*versions, *mended):
        message = f"it needs {need.what}, which {target.title} lacks{_limit(need, release)}"
        fix = f"Run `onnx-preflight rewrite --target {target.name}`."
        yield finding(need.node or MODEL, Kind.TARGET, message, fix)


def _limit(need: Shortfall, release: Release) -> str:
    if need.node is not None:
        return ""
    return f": it takes up to IR version {release.ir_version} and opset {release.opsets['']}"


def _stated(release: str | None, lacked: Shortfall | None) -> OldestRuntime:
    if lacked is None:
        return OldestRuntime(release, "no older release is on record")
    node = None if lacked.node is None else label(lacked.node)
    return OldestRuntime(release, f"it needs {lacked.what}", node)


def _inlined(model: ir.Model, facts: Analysis) -> tuple[ir.Model, Analysis]:
    flat = inlined(model)
    return flat, facts if flat is model else Analysis(flat)
