"""Which names the dims inside a model may have.

ONNX Runtime shares a buffer between values whose dims have equal names, and passes names on from
value to value. So a name has to stand for one size. Those on the model's inputs and outputs cannot
be changed, and may stand for several. Such a name is added nowhere, and a size that would
inherit it wrongly gets a name of its own inside the graph, which overrules it.
"""

from __future__ import annotations

import itertools
import re
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence

import onnx_ir as ir

from onnx_preflight.analysis import Analysis, Atom, Expr, Int, Symbol
from onnx_preflight.graph import subgraphs
from onnx_preflight.sizes import Stated, annotated_values, equal_in_every_run, meanings_of
from onnx_preflight.targets import broadcast_numbers, fused_by_name

_MAX_NAME_LENGTH = 80
# ONNX's own inference calls an unknown dim so, and other runtimes read nothing into it.
_OPAQUE = "unk__{}"


class DimNaming:
    """Names for the dims of the `writable` values. With `expressions`, every dim gets one."""

    def __init__(
        self, model: ir.Model, facts: Analysis, writable: Sequence[ir.Value], *, expressions: bool
    ) -> None:
        self._facts, self._expressions = facts, expressions
        self._outputs = set(model.graph.outputs)
        self._sizes: dict[str, list[Int | None]] = defaultdict(list)  # the real one first
        self._misnamed: set[Int | None] = set()
        self._invented: dict[Int, str] = {}
        self._broadcast = broadcast_numbers(facts)
        self._serials = itertools.count()
        for axis in sorted(facts.input_axes, key=lambda axis: axis.dim != axis.declared):
            if axis.declared is not None:
                self._note(axis.declared, facts.input_dims[axis.dim], is_passed_on=True)
        self._input_names = list(self._sizes)
        shared = {axis.declared for axis in facts.input_axes if axis.dim != axis.declared}
        self._inner = inner = set(writable) - self._outputs - fused_by_name(facts)
        fixed = [value for value in annotated_values(facts) if value not in inner]
        for value, name, size in self._stated(fixed):
            self._note(name, size, is_passed_on=bool(value.uses()))
        self._taken = set(self._sizes)
        self._kept: set[tuple[ir.Value, str, Int | None]] = set()
        # A dim that loses an input's name gets another, so the runtime still sees what is equal.
        self._renamed: set[tuple[ir.Value, Int | None]] = set()
        for value, name, size in self._stated(v for v in writable if v in inner):
            self._taken.add(name)
            if self._is_proven(name, size):
                self._kept.add((value, name, size))
                self._note(name, size, is_passed_on=False)
            elif name in shared:
                self._renamed.add((value, size))

    def keeps(self, value: ir.Value, name: str, size: Int | None) -> bool:
        """Whether the name that a value has for this size may stay."""
        return value not in self._inner or (value, name, size) in self._kept

    def adds_number(self, value: ir.Value, size: int) -> bool:
        """Whether a proven number may be written where none is stated."""
        return size not in self._broadcast.get(value, ())

    def new_name(self, value: ir.Value, size: Expr, *, only_if_needed: bool) -> str | None:
        """A name for a dim that has none, or None if it is best left unstated."""
        is_needed = (value, size) in self._renamed or self._inherits_wrong_name(value, size)
        is_needed = is_needed and value not in self._outputs
        if only_if_needed and not is_needed:
            return None
        for name in self._input_names:
            if self._sizes[name] == [size]:
                return name
        if not is_needed and not self._expressions:
            return None
        if size not in self._invented:
            names = self._candidates(size)
            self._invented[size] = next(name for name in names if self._is_free_for(name, size))
            self._taken.add(self._invented[size])
        return self._invented[size]

    def _inherits_wrong_name(self, value: ir.Value, size: Expr) -> bool:
        """Whether the runtime could name the dim after an operand that we cannot rename.

        To the runtime, `[batch] + [batch]` is `[batch]`, even if the first has a single row.
        Further on it passes along the name that we give here, so those values need none.
        """
        node = value.producer()
        if node is None or subgraphs(node):
            return size in self._misnamed
        fixed = [operand for operand in node.inputs if operand and operand not in self._inner]
        wrong = self._misnamed.intersection(d for v in fixed for d in self._facts[v].dims or ())
        return size in wrong or (isinstance(size, Atom) and not wrong.isdisjoint(size.nested))

    def _stated(self, values: Iterable[ir.Value]) -> Iterator[tuple[ir.Value, str, Int | None]]:
        for value in values:
            if value.shape is not None:
                stated = Stated(value, self._facts)
                for axis, size in enumerate(stated.proven):
                    if isinstance(name := stated.kept(axis), str):
                        yield value, name, size

    def _note(self, name: str, size: Int | None, *, is_passed_on: bool) -> None:
        sizes = self._sizes[name]
        if size not in sizes:
            sizes.append(size)
        if is_passed_on and not self._equal(size, sizes[0]):
            self._misnamed.add(size)

    def _is_proven(self, name: str, size: Int | None) -> bool:
        """A name that means nothing by itself stands for the first size that has it."""
        meanings = meanings_of(name, self._facts) or self._sizes[name][:1]
        return not meanings or any(self._equal(size, meaning) for meaning in meanings)

    def _equal(self, a: Int | None, b: Int | None) -> bool:
        return a is not None and b is not None and equal_in_every_run(a, b, self._facts)

    def _candidates(self, size: Expr) -> Iterator[str]:
        # A huge number in a name would look like an overflow, and other tools parse names.
        is_unwieldy = len(str(size)) > _MAX_NAME_LENGTH or re.search(r"\d{9}", str(size))
        if self._expressions and (isinstance(size, Symbol) or not is_unwieldy):
            if all(meaning == size for meaning in meanings_of(str(size), self._facts)):
                yield str(size)
        yield from map(_OPAQUE.format, self._serials)

    def _is_free_for(self, name: str, size: Expr) -> bool:
        return name not in self._taken or self._sizes[name] == [size]
