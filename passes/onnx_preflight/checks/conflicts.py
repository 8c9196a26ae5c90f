"""Input sizes at which a node gets operands that disagree."""

from __future__ import annotations

import bisect
from collections.abc import Iterator, Mapping, Sequence

from onnx_preflight.analysis import (
    Analysis,
    Expr,
    Int,
    Need,
    Origin,
    Requirement,
    Symbol,
    clash,
    distinct_requirements,
    evaluate,
    find_sizes,
    source_of,
    substitute,
    symbols_in,
    symbols_of,
)
from onnx_preflight.checks import trial_sizes
from onnx_preflight.checks.findings import CheckReport, Finding, show_sizes
from onnx_preflight.dims import DimRange
from onnx_preflight.graph import is_op, label

_KIND = "size-conflict"
MAX_REQUIREMENTS = 256  # distinct ones that are searched
_MAX_TRIES = 32  # failing sizes to try for one at which no earlier node fails first
_JOINING = ("Concat", "Gemm", "MatMul", "MatMulInteger", "QLinearMatMul", "Reshape")
_PHRASES = {
    Need.EQUAL: "{} must equal {}",
    Need.BROADCAST: "{} must equal {}, unless one of them is 1",
    Need.AT_LEAST: "{} must be at least {}",
    Need.MULTIPLE: "{} must be a multiple of {}",
}


def check_conflicts(facts: Analysis, ranges: Mapping[str, DimRange], report: CheckReport) -> None:
    ordered = distinct_requirements(facts.requirements)
    for rest in ordered[MAX_REQUIREMENTS:][:1]:
        message = f"{len(ordered) - MAX_REQUIREMENTS:,} later size relations were not searched"
        report.unproven.append(Finding(_KIND, label(rest.node), message))
    ordered = ordered[:MAX_REQUIREMENTS]
    decidable = [r for r in ordered if all(s.origin is Origin.INPUT for s in symbols_in(r))]
    earlier: list[Requirement] = []
    reported = set()
    for found in ordered:
        stated = _PHRASES[found.need].format(found.left, found.right)
        symbols = symbols_of((found.left, found.right))
        by_inputs = bool(symbols) and all(s.origin is Origin.INPUT for s in symbols)
        if by_inputs and (not _can_be_fault(found) or _is_plain_agreement(found)):
            report.requirements += _statement(found, stated)
        elif found not in decidable:
            if _can_be_fault(found):
                what = stated if len(stated) < 120 else "its operands must agree in size"
                message = f"{what}, which depends on the values of the inputs"
                report.unproven.append(Finding(_KIND, label(found.node), message))
        elif (sizes := _witness(found, earlier, facts)) is not None:
            if (found.node, *symbols) not in reported:
                reported.add((found.node, *symbols))
                report.findings.append(_finding(found, sizes, decidable, facts, ranges))
        elif _are_independent(found):
            report.requirements += _statement(found, stated)
        if found in decidable:
            earlier.append(found)


def _statement(found: Requirement, stated: str) -> list[Finding]:
    """A requirement in words, unless it only fails at sizes that nobody has."""
    sides = (found.left, found.right)
    symbols = symbols_of(sides)
    tried = [{s.name: s.lo for s in symbols}, *trial_sizes.assignments(symbols, sides)]
    if all(found.met_by(*(evaluate(side, sizes) for side in sides)) for sizes in tried):
        return []
    conditional = any(s.origin is not Origin.INPUT for s in symbols_of(found.guards))
    where = ", if this node runs" if conditional else ""
    return [Finding("requirement", label(found.node), f"{_simply(found) or stated}{where}")]


def _can_be_fault(found: Requirement) -> bool:
    """A least length, as of a Conv's input, is something to know and not a conflict."""
    return found.need is Need.BROADCAST or (
        found.need is not Need.AT_LEAST and is_op(found.node, *_JOINING)
    )


def _are_independent(found: Requirement) -> bool:
    a, b = found.left, found.right
    return isinstance(a, Expr) and isinstance(b, Expr) and a.symbols.isdisjoint(b.symbols)


def _is_plain_agreement(found: Requirement) -> bool:
    """Whether it only says how the size of one input follows from others."""
    if found.need is Need.MULTIPLE:
        return False
    a, b = found.left, found.right
    if any(isinstance(x, Symbol) and x not in symbols_of([y]) for x, y in ((a, b), (b, a))):
        return True
    polynomials = all(isinstance(x, Expr) and x.nested <= x.symbols for x in (a, b))
    return _are_independent(found) and (polynomials or _simply(found) is not None)


def _simply(found: Requirement) -> str | None:
    """The requirement as a statement about input dims alone, where it is one."""
    left, right = symbols_of([found.left]), symbols_of([found.right])
    if found.need is Need.AT_LEAST and len(involved := symbols_of((*left, *right))) == 1:
        sizes = range(involved[0].lo, trial_sizes.span(involved[0])[-1] + 1)
        slack, name = found.left - found.right, involved[0].name
        least = bisect.bisect_left(sizes, True, key=lambda n: evaluate(slack, {name: n}) >= 0)
        if 0 < least < len(sizes):
            return f"{involved[0]} must be at least {sizes[least]:,}"
    elif found.need in (Need.EQUAL, Need.BROADCAST) and len(left) == len(right) == 1:
        if left != right and not isinstance(found.left, Symbol):
            if substitute(found.right, {right[0]: left[0]}) == found.left:
                return f"{left[0]} must equal {right[0]}"
    return None


def _witness(
    found: Requirement, earlier: Sequence[Requirement], facts: Analysis
) -> dict[str, int] | None:
    """Sizes at which this is the first requirement to fail."""
    failing = (sizes for sizes in _trials(found) if not found.holds(sizes))
    for sizes, _ in zip(failing, range(_MAX_TRIES)):
        whole = _completed(sizes, earlier, facts.input_dims)
        if whole is not None:
            return whole
    return None


def _completed(
    fixed: Mapping[str, int], requirements: Sequence[Requirement], dims: Mapping[str, Int]
) -> dict[str, int] | None:
    """Small sizes for the other input dims, at which the requirements are met."""
    free: dict[str, range] = {}
    for requirement in requirements:
        for symbol in symbols_in(requirement):
            if symbol.name not in fixed:  # later mentions are narrowed by the nodes in between
                free.setdefault(symbol.name, range(symbol.lo, symbol.hi + 1))
    sizes = find_sizes(requirements, dict.fromkeys(free, 1) | dict(fixed), free)
    if sizes is None:
        return None
    for name, dim in dims.items():  # one that no requirement has mentioned yet
        sizes = trial_sizes.alike(symbols_of([dim]), 1) | sizes
        sizes.setdefault(name, evaluate(dim, sizes))
    return {name: sizes[name] for name in dims}


def _can_equal(found: Requirement, side: Int, size: int) -> bool:
    """Whether any sizes of its dims give one side of a requirement this size."""
    free = {symbol.name: range(symbol.lo, symbol.hi + 1) for symbol in symbols_of([side])}
    equality = Requirement(found.node, Need.EQUAL, side, size)
    return find_sizes([equality], dict.fromkeys(free, 0), free) is not None


def _trials(found: Requirement) -> Iterator[dict[str, int]]:
    symbols, sides = symbols_in(found), (found.left, found.right)
    for sizes in trial_sizes.assignments(symbols, sides):
        if not _are_independent(found) or found.need is Need.MULTIPLE:
            yield sizes
            continue
        # Two inputs can always be given sizes that differ. The fault is a size with no match.
        for side, other in (sides, sides[::-1]):
            size = evaluate(side, sizes)
            if size > 0 and evaluate(other, sizes) > 0 and not _can_equal(found, other, size):
                yield sizes


def _finding(
    found: Requirement,
    sizes: dict[str, int],
    every: Sequence[Requirement],
    facts: Analysis,
    ranges: Mapping[str, DimRange],
) -> Finding:
    sides: tuple[Int, Int] = (found.left, found.right)
    symbols = symbols_of(sides)
    shown = {s.name: sizes[s.name] for s in symbols} or {
        n: r.low for n, r in ranges.items() if r.pinned
    }
    message = clash(found, *(evaluate(side, sizes) for side in sides))
    message = f"at {show_sizes(shown, ranges)}, {message}" if shown else message
    for side, operand in zip(sides, found.operands):
        if operand is not None and operand[1] is not None:
            if trail := source_of(facts, operand[0], side, sizes):
                message += f"; {evaluate(side, sizes):,} comes from {trail}"
    rules = [rule for s in symbols if (rule := _rule(s, found, every, sizes))]
    if rules and len(rules) == len(symbols):
        message += f"; {' and '.join(rules)}"
        fix = "Give the model such sizes only, or pad its input to them."
    else:
        fix = "Pad or trim the operands to one size just before they meet."
    return Finding(_KIND, label(found.node), message, fix, sizes)


def _rule(
    symbol: Symbol, found: Requirement, every: Sequence[Requirement], sizes: Mapping[str, int]
) -> str | None:
    """A simple description of sizes of one dim at which nothing fails, from samples."""
    own = [r for r in every if [s.name for s in symbols_of((r.left, r.right))] == [symbol.name]]
    if found not in own:
        return None
    faults = [r for r in own if _can_be_fault(r)]

    def works(size: int) -> bool:
        return all(r.holds({**sizes, symbol.name: size}) for r in faults)

    span = trial_sizes.span(symbol)
    tried = trial_sizes.candidates(symbol, [x for r in own for x in (r.left, r.right)])
    good = [size for size in tried if works(size)]
    if good and good == tried[: len(good)] and len(good) < len(tried):
        most = span[bisect.bisect_left(span, True, key=lambda size: not works(size)) - 1]
        return f"{symbol} works up to {most:,}"
    steps = {
        *range(2, 65),
        *(2**n for n in range(7, 13)),
        *trial_sizes.numbers_in((found.left, found.right)),
    }
    for step in sorted(step for step in steps if 1 < step <= span[-1]):
        first = -(-span[0] // step)
        multiples = [
            step * k for k in (*range(first, first + 64), first + 1001) if step * k in span
        ]
        if multiples and all(map(works, multiples)):
            return f"for {symbol}, multiples of {step:,} work"
    return None
