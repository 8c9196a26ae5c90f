"""The requirements on sizes inside an If whose condition is data, as in a merged decoder."""

from __future__ import annotations

from collections.abc import Collection
from dataclasses import replace

from onnx_preflight.analysis import Analysis, Int, Origin, Requirement, clash, symbols_of
from onnx_preflight.graph import label, subgraphs
from onnx_preflight.sizes import distinct_requirements


class BranchLimits:
    """Kept apart from the others, since a size that one branch rejects may suit the other.

    Attributes:
        exist: Whether any such branch has a requirement.
        private_dims: The dims that only one such branch computes with, such as a cache's length.
    """

    def __init__(self, facts: Analysis) -> None:
        self._requirements = [
            replace(found, guards=tuple(g for g in found.guards if not _reads_data(g)))
            for found in distinct_requirements(facts.requirements)
            if any(map(_reads_data, found.guards))
        ]
        self.exist = bool(self._requirements)
        places: dict[str, set[Int | None]] = {}
        for visit in facts.visits if self.exist else ():
            if not subgraphs(visit.node):
                branch = next(filter(_reads_data, visit.frame.guards), None)
                used = filter(None, (*visit.inputs, *visit.outputs))
                for symbol in symbols_of(dim for fact in used for dim in fact.dims or ()):
                    places.setdefault(symbol.name, set()).add(branch)
        self.private_dims = {n for n, seen in places.items() if len(seen) == 1 and None not in seen}

    def on(self, dims: Collection[str]) -> list[Requirement]:
        """The requirements on any of these dims, as if their branch always ran."""
        return [
            found
            for found in self._requirements
            if any(symbol.name in dims for symbol in symbols_of((found.left, found.right)))
        ]


def failing_branches(concrete: Analysis) -> list[str]:
    """Why a branch that data may choose cannot run, in an analysis at fixed sizes."""
    reasons: dict[tuple[Int, ...], str] = {}
    for found in concrete.requirements:
        left, right = found.left, found.right
        if isinstance(left, int) and isinstance(right, int) and found.guards:
            reasons.setdefault(found.guards, f"at {label(found.node)}, {clash(found, left, right)}")
    return list(reasons.values())


def _reads_data(guard: Int) -> bool:
    return any(symbol.origin is Origin.VALUE for symbol in symbols_of([guard]))
