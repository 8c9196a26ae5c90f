"""The versions to give a model so that a release loads it, and the nodes that are in the way."""

from __future__ import annotations

from dataclasses import dataclass, field

import onnx_ir as ir

from onnx_preflight.analysis import Analysis
from onnx_preflight.graph import all_nodes, opset_versions
from onnx_preflight.targets.releases.carriers import Carrier
from onnx_preflight.targets.releases.operand_types import NodeTypes
from onnx_preflight.targets.releases.refusals import Shortfall, carrier_for, opset_name, unmet_at
from onnx_preflight.targets.releases.spellings import REVIEWED_OPSETS, Spelling, spelled_for
from onnx_preflight.targets.releases.table import Release


@dataclass
class Lowering:
    """One choice of versions for a model.

    Attributes:
        spellings: The nodes that must be written otherwise.
        carriers: The nodes that have a kernel only in a wider type, and that type.
        in_the_way: The nodes that these versions cannot express.
        lacking: The nodes that the release refuses in these versions too.
    """

    ir_version: int
    opsets: dict[str, int]
    spellings: dict[ir.Node, Spelling] = field(default_factory=dict)
    carriers: dict[ir.Node, Carrier] = field(default_factory=dict)
    in_the_way: list[Shortfall] = field(default_factory=list)
    lacking: list[Shortfall] = field(default_factory=list)

    def changes(self, model: ir.Model) -> bool:
        versions = model.ir_version, opset_versions(model.graph)
        return bool(self.carriers) or (self.ir_version, self.opsets) != versions


def lowering_for(model: ir.Model, facts: Analysis, release: Release) -> Lowering:
    """The newest versions that serve best, for a model whose functions are inlined.

    Releases often take an opset before they have kernels for all of it, so an older one may serve.
    """
    imported = opset_versions(model.graph)
    opsets = {name: min(v, release.opsets.get(name, v)) for name, v in imported.items()}
    best = _lowered(model, facts, release, opsets)
    for standard in range(opsets.get("", 0) - 1, REVIEWED_OPSETS.start - 2, -1):
        if best.in_the_way or not best.lacking:
            break
        older = _lowered(model, facts, release, {**opsets, "": standard})
        if not older.in_the_way and len(older.lacking) < len(best.lacking):
            best = older
    return best


def _lowered(
    model: ir.Model, facts: Analysis, release: Release, opsets: dict[str, int]
) -> Lowering:
    imported = opset_versions(model.graph)
    lowering = Lowering(min(model.ir_version, release.ir_version), dict(opsets))
    for node in all_nodes(model):
        opset, older = imported.get(node.domain, 1), opsets.get(node.domain, 1)
        spelling = spelled_for(node, facts, opset, older)
        types = NodeTypes.of(node, facts)
        if dtype := types.newer_than(release.ir_version):
            lowering.in_the_way.append(Shortfall(f"the type {dtype.name.lower()}", node))
        elif spelling is None:
            version = opset_name(node.domain, _oldest_opset(node, facts, opset, older))
            lowering.in_the_way.append(
                Shortfall(f"{version} for this {node.op_type}({types})", node)
            )
        else:
            if spelling != Spelling.of(node):
                lowering.spellings[node] = spelling
                lowering.opsets.setdefault(spelling.domain, 1)
            what = unmet_at(node, spelling, facts, opsets, release)
            if what and (carrier := carrier_for(node, facts, older, release)):
                lowering.carriers[node] = carrier
            elif what:
                lowering.lacking.append(Shortfall(what, node))
    if model.functions and lowering.changes(model):
        lowering.in_the_way.append(
            Shortfall("the versions of its functions, which cannot be inlined")
        )
    return lowering


def _oldest_opset(node: ir.Node, facts: Analysis, opset: int, above: int) -> int:
    return next(v for v in range(above + 1, opset + 1) if spelled_for(node, facts, opset, v))
