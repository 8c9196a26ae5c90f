"""Run the regions, and hold what the kernels give against what the proof says."""

from __future__ import annotations

import contextlib
import itertools
import math
from collections.abc import Hashable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import onnx_ir as ir

from onnx_preflight.analysis import Fact, Requirement, evaluate, substitute, symbol, symbols_of
from onnx_preflight.graph import label, opset_versions
from onnx_preflight.proof import Numbered, Proof
from onnx_preflight.runtime import RunError, Runtime, Summary, Tiled
from onnx_preflight.sizes import RegionSizes, Sizes, are_input_dims, distinct_requirements, sizes_in
from onnx_preflight.verification.regions.cutout import Cutout, can_feed, feed_at, may_decide_shapes
from onnx_preflight.verification.regions.edits import edited_regions

_MOST_CONTRADICTIONS = 8

_Feed = dict[str, Tiled]


@dataclass(frozen=True)
class Contradiction:
    """A region that does not behave as the proof says.

    Attributes:
        sizes: Of all dims, for a run of the whole models.
        certain: Whether it shows a mistake by itself. If not, the data or the rest of the model
            may rule the case out, and only a run of the whole models can tell.
    """

    node: str
    what: str
    sizes: Sizes
    certain: bool

    def __str__(self) -> str:
        return (
            f"run alone, {self.node} {self.what}, so the proof cannot be trusted. If you have "
            "registered a shape rule, check it; otherwise please report this as a bug"
        )


def check_regions(proof: Proof, runtime: Runtime) -> list[Contradiction]:
    """Check what a proof rests on, whether or not it is complete. The certain ones come first."""
    if proof.a is None or proof.b is None:
        return []
    certain: list[Contradiction] = []
    possible: list[Contradiction] = []
    for found in _Checker(proof.a, proof.b, runtime).contradictions():
        (certain if found.certain else possible).append(found)
        if len(certain) >= _MOST_CONTRADICTIONS:
            break
    return certain + possible[:_MOST_CONTRADICTIONS]


class _Checker:
    def __init__(self, a: Numbered, b: Numbered, runtime: Runtime) -> None:
        self._a, self._b, self._runtime = a, b, runtime
        self._sizes = RegionSizes(a.analysis)
        self._overlay = a.analysis.overlay()
        self._models: dict[Hashable, bytes] = {}
        self._results: dict[Hashable, dict[Hashable, list[Summary] | None]] = {}
        self._seen: set[Hashable] = set()

    def contradictions(self) -> Iterator[Contradiction]:
        a, b = self._a, self._b
        has_one_path = len(list(a.analysis.graphs())) == 1
        if has_one_path and not any(symbols_of(sizes_in([term.fact])) for term in a.terms.values()):
            return  # every run of the whole models has the same sizes, and so covers them all
        nodes = {each: (node, m) for m in (b, a) for node, each in m.computations.items()}
        for node, source in nodes.values():
            yield from self._check_node(_alone(node, source))
        for each in distinct_requirements(a.analysis.requirements):
            # Only a run of the whole models can confirm it, and that chooses only input dims.
            if each.node in a.computations and are_input_dims(each.symbols):
                yield from self._check_refusal(_alone(each.node, a), each)
        for ours, theirs in edited_regions(a, b):
            yield from self._check_edit(ours, theirs)

    def _check_node(self, region: Cutout) -> Iterator[Contradiction]:
        (node,) = region.nodes
        claims = region.claims
        if not self._is_new([region], claims):
            return
        trials = self._feeds(region, self._across([region], claims), varied=False)
        for (sizes, feed), results in zip(trials, self._run(region, trials)):
            if results and (what := _mistake(claims, results, sizes)):
                # A fact may also come from a later node, which holds only for the data that pass
                # it. What the node's own rule says must hold for any.
                is_certain = bool(_mistake(self._by_rule(region), results, sizes))
                if whole := self._sizes.completed(sizes):
                    yield Contradiction(label(node), what, whole, is_certain and _is_full(feed))

    def _check_refusal(self, region: Cutout, requirement: Requirement) -> Iterator[Contradiction]:
        sides = requirement.left, requirement.right
        if not self._is_new([region], [Fact(elements=sides)], requirement.need):
            return
        trials = self._feeds(region, self._sizes.breaking(region.facts, requirement), varied=False)
        for sizes, feed in trials:
            # The facts take the requirement as met, so they may have one size for both sides.
            for operand, side in zip(requirement.operands, sides):
                if operand and operand.axis is not None and operand.value in region.nodes[0].inputs:
                    name = str(region.inputs.index(region.source.terms[operand.value]))
                    size = evaluate(side, sizes)
                    dims = (size if i == operand.axis else d for i, d in enumerate(feed[name].dims))
                    feed[name] = feed[name]._replace(dims=tuple(dims))
        for (sizes, feed), results in zip(trials, self._run(region, trials)):
            if results and _is_full(feed):
                if whole := self._sizes.completed(sizes, but_for=requirement):
                    what = "runs where it is said to fail"
                    yield Contradiction(label(requirement.node), what, whole, certain=False)
                    return

    def _check_edit(self, ours: Cutout, theirs: Cutout) -> Iterator[Contradiction]:
        claims = ours.claims
        if not self._is_new([ours, theirs], claims):
            return
        trials = self._feeds(ours, self._across([ours, theirs], claims), varied=True)
        results = zip(self._run(ours, trials, hashed=True), self._run(theirs, trials, hashed=True))
        for (sizes, feed), (expected, given) in zip(trials, results):
            if expected and given != expected and (whole := self._sizes.completed(sizes)):
                node = label([*theirs.nodes, *ours.nodes][-1])
                yield Contradiction(node, "gives another result in B", whole, _is_full(feed))

    def _across(self, regions: Sequence[Cutout], claims: list[Fact]) -> list[Sizes]:
        constants = {number for region in regions for number in region.constants()}
        return self._sizes.across(regions[0].facts, claims, constants, regions[0].guards)

    def _is_new(
        self, regions: Sequence[Cutout], claims: Sequence[Fact], tag: object = None
    ) -> bool:
        """Whether the regions can run, and differ from earlier ones in more than names of dims."""
        inputs = regions[0].inputs
        if not all(map(can_feed, inputs)):
            return False
        constants = (term if may_decide_shapes(term) else None for term in inputs)
        kind = tag, *(region.structure for region in regions), *constants
        facts = (*(term.fact for term in inputs), *claims)
        if (kind, facts) in self._seen:
            return False
        is_new = (kind, general := _renamed(facts)) not in self._seen
        self._seen |= {(kind, facts), (kind, general)}
        return is_new

    def _feeds(
        self, region: Cutout, trials: Iterable[Sizes], *, varied: bool
    ) -> list[tuple[Sizes, _Feed]]:
        feeds = []
        for sizes in trials:
            try:
                feeds.append((sizes, feed_at(region.inputs, sizes, varied=varied)))
            except ArithmeticError:  # an operand has no value at these sizes, so A fails earlier
                continue
        return feeds

    def _run(
        self, region: Cutout, trials: Sequence[tuple[Sizes, _Feed]], *, hashed: bool = False
    ) -> list[list[Summary] | None]:
        """The outputs for each trial, or None where the kernels refuse it."""
        key = region.structure, hashed, *opset_versions(region.source.model.graph).items()
        # Many sizes give a region the same tensors, and so do many layers of a model.
        results = self._results.setdefault(key, {})
        keys = [tuple((x.dims, x.pattern.tobytes()) for x in feed.values()) for _, feed in trials]
        if new := {each: feed for each, (_, feed) in zip(keys, trials) if each not in results}:
            if key not in self._models:
                self._models[key] = region.serialized()
            with contextlib.suppress(RunError):
                found = self._runtime.run_region(self._models[key], list(new.values()), hashed)
                results.update(zip(new, found))
        return [results.get(each) for each in keys]

    def _by_rule(self, region: Cutout) -> list[Fact]:
        (node,), source = region.nodes, region.source
        operands = [source.terms[value].fact if value else None for value in node.inputs]
        facts = self._overlay.infer(node, operands, opset_versions(source.model.graph)).stated
        return [fact for fact, value in zip(facts, node.outputs) if value.name]


def _alone(node: ir.Node, source: Numbered) -> Cutout:
    inputs = dict.fromkeys(source.terms[value] for value in node.inputs if value)
    return Cutout(source, [node], list(inputs), [value for value in node.outputs if value.name])


def _renamed(facts: Sequence[Fact]) -> tuple[Fact, ...]:
    """The facts with their symbols named by position, under which a model's layers look alike."""
    dims = dict.fromkeys(dim for x in sizes_in(facts) for dim in symbols_of([x]))
    names = {dim: symbol(f"#{n}", dim.lo, dim.hi, dim.origin) for n, dim in enumerate(dims)}
    return tuple(fact.mapped(lambda x: substitute(x, names)) for fact in facts)


def _is_full(feed: _Feed) -> bool:
    """Kernels skip their checks on empty tensors, so those show little about a rule."""
    return all(math.prod(tensor.dims) or not tensor.pattern.size for tensor in feed.values())


def _mistake(claims: Sequence[Fact], results: Sequence[Summary], sizes: Sizes) -> str | None:
    """How the kernel's results go against the facts, as far as these sizes decide those."""

    def at(x: Any, otherwise: Any) -> Any:
        try:
            return otherwise if x is None else evaluate(x, sizes)
        except (KeyError, ArithmeticError):
            return otherwise

    for fact, result in zip(claims, results):
        if result.dims is None:
            continue
        if fact.dims is not None:
            pairs = itertools.zip_longest(fact.dims, result.dims, fillvalue=0)
            said = [max(at(dim, real), 0) for dim, real in pairs]
            if len(fact.dims) != len(result.dims) or said != list(result.dims):
                return f"gives the shape {list(result.dims)}, and not {said[: len(fact.dims)]}"
        if fact.elements is not None and result.elements is not None:
            said = list(map(at, fact.elements, result.elements))
            if any(x != real and not math.isnan(real) for x, real in zip(said, result.elements)):
                return f"gives {result.elements}, and not {said}"
        if fact.span is not None and not fact.span.wrapped and result.ends is not None:
            least, most = map(at, fact.span[:2], result.ends)
            if least > result.ends[0] or most < result.ends[1]:
                return f"gives numbers outside {least}..{most}"
    return None
