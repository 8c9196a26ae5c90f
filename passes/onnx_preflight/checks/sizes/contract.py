"""The sizes at which a model works, in a few lines."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

import onnx_ir as ir

from onnx_preflight.analysis import (
    Analysis,
    Int,
    Need,
    Symbol,
    at_least,
    substitute,
    symbol,
    symbols_of,
)
from onnx_preflight.checks.sizes import wording
from onnx_preflight.checks.sizes.conditions import Case, Condition, cases_of
from onnx_preflight.checks.sizes.conflicts import MAX_CONDITIONS
from onnx_preflight.checks.sizes.working_sizes import working_sizes

_NOT_EMPTY = "at least 1"


def contract_of(model: ir.Model, facts: Analysis) -> list[str]:
    """What holds in every case comes first, and then what holds for one setting of a switch."""
    cases = [(case.when, _lines(case, facts)) for case in cases_of(model, facts)]
    common = [line for line in cases[0][1] if all(line in lines for _, lines in cases)]
    contract = [*_joined(common), *_sums(facts)]
    for when, lines in cases:
        own = _joined([line for line in lines if line not in common])
        contract += [f"{line} (if {when})" for line in own]
    return list(dict.fromkeys(contract))


def _lines(case: Case, facts: Analysis) -> list[str]:
    searched = case.conditions[:MAX_CONDITIONS]
    conditions = [c for c in searched if c.is_about_inputs and c.can_fail]
    lines = []
    for name in facts.input_dims:
        own = [condition for condition in conditions if condition.names == {name}]
        if own:
            lines.append(_sizes_of(name, own))
        elif name in case.nonempty:
            lines.append(f"{name}: {_NOT_EMPTY}")
    lines += _relations([c for c in conditions if len(c.names) > 1], facts)
    return list(dict.fromkeys(lines))


def _sizes_of(name: str, conditions: Sequence[Condition]) -> str:
    sizes = working_sizes(conditions)
    if sizes is None:
        return f"{name}: no size was found to work"
    return f"only {name} = {sizes.low}" if sizes.low == sizes.high else f"{name}: {sizes}"


def _relations(conditions: Sequence[Condition], facts: Analysis) -> Iterator[str]:
    """Equal dims are chained, as `a = b = c`, and of limits on one sum the lowest stays."""
    chains: list[list[str]] = []
    limits: dict[Int, wording.Rule] = {}
    for condition in conditions:
        rule, clause = _labelled(wording.rule_of(condition), facts), wording.where(condition)
        are_dims = isinstance(rule.left, Symbol) and isinstance(rule.right, Symbol)
        if not clause and are_dims and rule.need in (Need.EQUAL, Need.BROADCAST):
            pair = [str(rule.left), str(rule.right)]
            touching = [chain for chain in chains if not set(chain).isdisjoint(pair)]
            chains = [chain for chain in chains if chain not in touching]
            chains.append(list(dict.fromkeys(name for part in (*touching, pair) for name in part)))
        elif not clause and rule.is_upper_limit:
            if rule.right not in limits or at_least(limits[rule.right].left, rule.left):
                limits[rule.right] = rule
        else:
            yield rule.formula() + clause
    yield from (rule.formula() for rule in limits.values())
    yield from (" = ".join(chain) for chain in chains)


def _sums(facts: Analysis) -> Iterator[str]:
    """The axes that are taken for what their names spell, such as a mask's `P + T`."""
    seen = set()
    for axis in facts.input_axes:
        size = facts.input_dims[axis.dim]
        is_derived = all(s.name != axis.dim for s in symbols_of([size]))
        if axis.dim in facts.expression_names and is_derived and axis.dim not in seen:
            seen.add(axis.dim)
            yield f"{axis.label} = {axis.dim}"


def _labelled(rule: wording.Rule, facts: Analysis) -> wording.Rule:
    """A dim that is named `P + 1` but is a size of its own goes by its axis, `mask:1`."""
    labels = {axis.dim: axis.label for axis in reversed(facts.input_axes) if "+" in axis.dim}
    renamed = {
        s: symbol(labels[s.name], s.lo, s.hi, s.origin)
        for s in symbols_of((rule.left, rule.right))
        if s.name in labels
    }
    return rule._replace(left=substitute(rule.left, renamed), right=substitute(rule.right, renamed))


def _joined(lines: Sequence[str]) -> list[str]:
    """One line for all dims that only must not be empty."""
    suffix = f": {_NOT_EMPTY}"
    names = [line.removesuffix(suffix) for line in lines if line.endswith(suffix)]
    others = [line for line in lines if not line.endswith(suffix)]
    return [", ".join(names) + suffix, *others] if names else others
