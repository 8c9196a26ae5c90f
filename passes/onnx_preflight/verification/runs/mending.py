"""Edits that let ONNX Runtime load an original, and that cannot change what it computes."""

from __future__ import annotations

import onnx_ir as ir

from onnx_preflight.graph import all_nodes, opset_versions
from onnx_preflight.targets import installed_release, is_same_version
from onnx_preflight.well_formed import repeated_names, unused_opsets


def can_be_mended(model: ir.Model) -> bool:
    has_repeats = next(repeated_names(model), None) is not None
    is_too_new = _ir_version(model) < model.ir_version or bool(_older_opsets(model))
    return has_repeats or is_too_new or bool(unused_opsets(model))


def mend(model: ir.Model) -> None:
    for number, node in enumerate(list(repeated_names(model)), 1):
        node.name = f"{node.name} (repeat {number})"
    for domain in unused_opsets(model):
        del model.opset_imports[domain]
    model.ir_version = _ir_version(model)
    older = _older_opsets(model)
    for imports in (model.opset_imports, *(f.opset_imports for f in model.functions.values())):
        imports.update({domain: older[domain] for domain in imports.keys() & older.keys()})


def _ir_version(model: ir.Model) -> int:
    release = installed_release()
    return model.ir_version if release is None else min(model.ir_version, release.ir_version)


def _older_opsets(model: ir.Model) -> dict[str, int]:
    """For each opset that is too new, the newest that loads, if it has the very same ops."""
    release = installed_release()
    older = {}
    for domain, opset in opset_versions(model.graph).items():
        newest = opset if release is None else release.opsets.get(domain, opset)
        if newest < opset and all(
            is_same_version(node, opset, newest)
            for node in all_nodes(model)
            if node.domain == domain
        ):
            older[domain] = newest
    return older
