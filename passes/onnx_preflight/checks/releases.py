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
    Shortfall,
    Target,
    installed_release,
    lowering_for,
    op_name,
    unmet_needs,
    unmet_versions,
)

_WAY_AROUND = "Ship a newer release, or export the model without the nodes in the way."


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
    versions = list(unmet_versions(model, release))
    left = [
        *lowering.in_the_way,
        *(
            each
            for each in lowering.lacking
            if each.node and op_name(each.node) not in target.own_ops
        ),
    ]
    if lowering.in_the_way:
        left, mended = left + versions, []
    else:
        # A node of an opset that is too new is judged in the lowered one.
        at_nodes = unmet_needs(model, facts, release)
        reported = {each.node for each in lowering.lacking}
        mended = versions + [
            each
            for each in at_nodes
            if each.node in lowering.carriers or not (versions or each.node in reported)
        ]
    run_rewrite = f"Run `onnx-preflight rewrite --target {target.name}`."
    for shortfalls, fix in ((left, _WAY_AROUND), (mended, run_rewrite)):
        for each in shortfalls:
            message = f"it needs {each.what}, which {target.title} lacks"
            if each.newest is not None:
                message += f": it takes up to {each.newest}"
            yield finding(each.node or MODEL, Kind.TARGET, message, fix)


def _stated(release: str | None, lacked: Shortfall | None) -> OldestRuntime:
    if lacked is None:
        return OldestRuntime(release, "no older release is on record")
    node = None if lacked.node is None else label(lacked.node)
    return OldestRuntime(release, f"it needs {lacked.what}", node)


def _inlined(model: ir.Model, facts: Analysis) -> tuple[ir.Model, Analysis]:
    flat = inlined(model)
    return flat, facts if flat is model else Analysis(flat)
