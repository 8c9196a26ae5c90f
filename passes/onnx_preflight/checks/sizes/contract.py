"""The sizes at which a model works, in a few lines."""

from __future__ import annotations

import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace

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
from onnx_preflight.graph import is_op
from onnx_preflight.sizes import (
    Case,
    Constraint,
    WorkingSizes,
    cases_of,
    working_sizes,
)

_NOT_EMPTY = "at least 1"
_LONGEST_FORMULA = 60  # characters, with one for each name
_NAME = re.compile(r"[A-Za-z_][\w.:]*")


def contract_of(model: ir.Model, facts: Analysis) -> list[str]:
    """What holds in every case comes first, and then what holds for one setting of a switch."""
    cases = [(case.when, _lines(case, facts)) for case in cases_of(model, facts)]
    common = [line for line in cases[0][1] if all(line in lines for _, lines in cases)]
    contract = [*_merge_nonempty(common), *_named_sums(facts)]
    for when, lines in cases:
        own = _merge_nonempty([line for line in lines if line not in common])
        contract += [f"{line} (if {when})" for line in own]
    return list(dict.fromkeys(contract))


def _lines(case: Case, facts: Analysis) -> list[str]:
    constraints = [_for_nonempty_operands(constraint, facts) for constraint in case.on_inputs]
    lines = []
    stated: dict[str, WorkingSizes] = {}
    for name in facts.input_dims:
        own = [constraint for constraint in constraints if constraint.names == {name}]
        if own and (sizes := working_sizes(own)):
            stated[name] = sizes
            is_one_size = sizes.low == sizes.high
            lines.append(f"only {name} = {sizes.low}" if is_one_size else f"{name}: {sizes}")
        elif own:
            lines.append(f"{name}: no size was found to work")
        elif name in case.nonempty:
            lines.append(f"{name}: {_NOT_EMPTY}")
    shared = [c for c in constraints if len(c.names) > 1 and not _follows_from(stated, c)]
    lines += _relations(shared, constraints, facts)
    return list(dict.fromkeys(lines))


def _for_nonempty_operands(constraint: Constraint, facts: Analysis) -> Constraint:
    """Concat does not check an empty operand's dims. The contract leaves that exception out."""
    simple = constraint.simple
    node = simple.node
    if not is_op(node, "Concat") or node.graph is None or not facts.covers(node.graph):
        return constraint
    if facts.call(node).frame.guards:  # it is in a branch, so its guards matter
        return constraint
    sides = set(symbols_of((simple.left, simple.right)))
    guards = tuple(guard for guard in simple.guards if sides.issuperset(symbols_of([guard])))
    return Constraint(constraint.exact, replace(simple, guards=guards)) if sides else constraint


def _follows_from(stated: Mapping[str, WorkingSizes], constraint: Constraint) -> bool:
    """Whether it holds at all trial sizes that the lines for single dims allow."""
    return all(
        constraint.holds({n: stated[n].nearest(x) if n in stated else x for n, x in sizes.items()})
        for sizes in constraint.trials()
    )


def _by_example(constraint: Constraint, constraints: Sequence[Constraint]) -> str | None:
    """One set of sizes that works, to show in place of a formula that is too long to read."""
    related = [other for other in constraints if other.names <= constraint.names]
    for sizes in constraint.trials():
        if min(sizes.values()) > 1 and all(
            other.holds_without_broadcast(sizes) for other in related
        ):
            example = ", ".join(f"{name} = {sizes[name]}" for name in sorted(sizes))
            return f"{', '.join(sorted(sizes))}: some sizes only, such as {example}"
    return None


def _relations(
    constraints: Sequence[Constraint], everything: Sequence[Constraint], facts: Analysis
) -> Iterator[str]:
    """Equal dims are chained, as `a = b = c`. Of several limits on one sum, the lowest is given."""
    chains: list[list[str]] = []
    limits: dict[Int, wording.Relation] = {}
    for constraint in constraints:
        relation, clause = (
            _with_axis_labels(wording.relation_of(constraint), facts),
            wording.guard_clause(constraint),
        )
        are_dims = isinstance(relation.left, Symbol) and isinstance(relation.right, Symbol)
        if not clause and are_dims and relation.need in (Need.EQUAL, Need.BROADCAST):
            pair = [str(relation.left), str(relation.right)]
            touching = [chain for chain in chains if not set(chain).isdisjoint(pair)]
            chains = [chain for chain in chains if chain not in touching]
            chains.append(list(dict.fromkeys(name for part in (*touching, pair) for name in part)))
        elif not clause and relation.is_upper_limit:
            if relation.right not in limits or at_least(limits[relation.right].left, relation.left):
                limits[relation.right] = relation
        else:
            formula = relation.formula() + clause
            is_long = len(_NAME.sub("x", formula)) > _LONGEST_FORMULA
            yield (is_long and _by_example(constraint, everything)) or formula
    yield from (relation.formula() for relation in limits.values())
    yield from (" = ".join(chain) for chain in chains)


def _named_sums(facts: Analysis) -> Iterator[str]:
    """The axes whose name is a formula that gives their size, such as a mask's `P + T`."""
    seen = set()
    for axis in facts.input_axes:
        size = facts.input_dims[axis.dim]
        is_derived = all(s.name != axis.dim for s in symbols_of([size]))
        if axis.dim in facts.expression_names and is_derived and axis.dim not in seen:
            seen.add(axis.dim)
            yield f"{axis.label} = {axis.dim}"


def _with_axis_labels(relation: wording.Relation, facts: Analysis) -> wording.Relation:
    """Call an independent dim with a name like `P + 1` by its axis, such as `mask:1`."""
    labels = {axis.dim: axis.label for axis in reversed(facts.input_axes) if "+" in axis.dim}
    renamed = {
        s: symbol(labels[s.name], s.lo, s.hi, s.origin)
        for s in symbols_of((relation.left, relation.right))
        if s.name in labels
    }
    return relation._replace(
        left=substitute(relation.left, renamed), right=substitute(relation.right, renamed)
    )


def _merge_nonempty(lines: Sequence[str]) -> list[str]:
    """One line for all dims that only must not be empty."""
    suffix = f": {_NOT_EMPTY}"
    names = [line.removesuffix(suffix) for line in lines if line.endswith(suffix)]
    others = [line for line in lines if not line.endswith(suffix)]
    return [", ".join(names) + suffix, *others] if names else others
