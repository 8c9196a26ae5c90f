"""The sizes at which a model works, in a few lines."""

from __future__ import annotations

import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace

import onnx_ir as ir

from onnx_preflight.analysis import (
    MAX_DIM,
    Analysis,
    Int,
    Need,
    Symbol,
    at_least,
    opaque_depth,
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
    find_sizes,
    working_sizes,
)

_NOT_EMPTY = "at least 1"
_LONGEST_FORMULA = 60  # characters, with one for each name
_ROOMY = 128  # a size at which small-size exceptions are over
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
    by_dim = {name: [c for c in constraints if c.names == {name}] for name in facts.input_dims}
    stated = {name: sizes for name, own in by_dim.items() if own and (sizes := working_sizes(own))}
    shared = [c for c in constraints if len(c.names) > 1 and not _follows_from(stated, c)]
    joint = [c for c in shared if not c.is_relation]
    equations = [c for c in joint if c.simple.need is not Need.AT_LEAST]
    apart = _dim_by_dim(joint, constraints, stated)
    if apart is None and equations != joint:
        apart = _dim_by_dim(equations, constraints, stated)
    if apart:
        stated = apart
        shared = [c for c in shared if not _follows_from(stated, c)]
    lines = []
    for name, own in by_dim.items():
        if sizes := stated.get(name):
            is_one_size = sizes.low == sizes.high
            lines.append(f"only {name} = {sizes.low}" if is_one_size else f"{name}: {sizes}")
        elif own:
            lines.append(f"{name}: no size was found to work")
        elif name in case.nonempty:
            lines.append(f"{name}: {_NOT_EMPTY}")
    shared = [_at_multiples(constraint, stated) for constraint in shared]
    lines += _relations(shared, constraints, stated, facts)
    return list(dict.fromkeys(lines))


def _dim_by_dim(
    shared: Sequence[Constraint],
    constraints: Sequence[Constraint],
    stated: Mapping[str, WorkingSizes],
) -> dict[str, WorkingSizes] | None:
    """Rules for single dims that make constraints on several hold, if there are such rules.

    Windows of 4 by 4 need `16*ceil(H/4)*ceil(W/4) = H*W`, which says that both are multiples of 4.
    """
    names = sorted({name for constraint in shared for name in constraint.names})
    related = [c for c in constraints if c.names.issubset(names)]
    related = [c for c in related if len(c.names) == 1 or c in shared]
    example = _example(names, related, stated, _ROOMY) if names else None
    if example is None:
        return None
    found = dict(stated)
    for name in names:
        others = {other: size for other, size in example.items() if other != name}
        own = [c.at(others) for c in related if name in c.names]
        own = [c for c in own if c.names and c.can_fail]
        sizes = working_sizes(own) if own else None
        highest = stated[name].high if name in stated else None
        is_lowered = (
            sizes and sizes.high is not None and sizes.high + sizes.step <= (highest or MAX_DIM)
        )
        if sizes and (sizes.examples or is_lowered):
            return None  # that holds only beside the example
        found |= {name: sizes} if sizes else {}
    return found if all(_follows_from(found, constraint) for constraint in shared) else None


def _at_multiples(constraint: Constraint, stated: Mapping[str, WorkingSizes]) -> Constraint:
    """A sum over strides of 8, 16 and 32 is one term, once the dims are multiples of 32."""
    rules = {s: stated[s.name] for s in constraint.symbols if s.name in stated}
    whole = {s: r.step * (s // r.step) for s, r in rules.items() if not r.offset and not r.slack}
    return Constraint(constraint.exact, constraint.simple.substituted(whole))


def _example(
    names: Sequence[str],
    constraints: Sequence[Constraint],
    stated: Mapping[str, WorkingSizes],
    near: int,
) -> dict[str, int] | None:
    """Sizes of these dims that meet the constraints, and the rules that are stated for them."""
    free = {name: stated.get(name, WorkingSizes(2, None)).sizes() for name in names}
    needs = [constraint.without_broadcast for constraint in constraints]
    return find_sizes(needs, dict.fromkeys(names, near), free)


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


def _by_example(
    constraint: Constraint, constraints: Sequence[Constraint], stated: Mapping[str, WorkingSizes]
) -> str | None:
    """One set of sizes that works, to show in place of a formula that is too long to read."""
    names = sorted(constraint.names)
    related = [other for other in constraints if other.names <= constraint.names]
    square = (
        sizes
        for sizes in constraint.trials()
        if all(
            n > 1 and (name not in stated or n in stated[name].sizes()) for name, n in sizes.items()
        )
        and all(other.holds_without_broadcast(sizes) for other in related)
    )
    sizes = next(square, None) or _example(names, related, stated, 2)
    if sizes is None:
        return None
    example = ", ".join(f"{name} = {sizes[name]}" for name in names)
    return f"{', '.join(names)}: some sizes only, such as {example}"


def _relations(
    constraints: Sequence[Constraint],
    everything: Sequence[Constraint],
    stated: Mapping[str, WorkingSizes],
    facts: Analysis,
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
            is_opaque = any(map(opaque_depth, constraint.expressions))
            is_long = is_opaque or len(_NAME.sub("x", formula)) > _LONGEST_FORMULA
            yield (is_long and _by_example(constraint, everything, stated)) or formula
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
