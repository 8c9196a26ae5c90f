"""The terms of both models. Asking twice for one value gives one term."""

from __future__ import annotations

from collections.abc import Hashable

import numpy as np
import onnx_ir as ir

from onnx_preflight.analysis import INTEGER_RANGES, MAX_ELEMENTS, Fact, tensor_fact
from onnx_preflight.proof.computed import Computed
from onnx_preflight.proof.contents import Contents
from onnx_preflight.proof.sizes import CanonicalSizes
from onnx_preflight.proof.terms import Head, Scope, Term
from onnx_preflight.storage import same_bytes

CONSTANT = "constant"


class Table:
    """Makes terms. Constants and proven integers mean the same under every condition."""

    def __init__(self, computed: Computed) -> None:
        self.computed = computed
        self.root = Scope()
        self.sizes = CanonicalSizes()
        self.kernels: set[Hashable] = set()  # the ops, with operand types, that are known to load
        self._by_value: dict[Hashable, Term] = {}

    def stored(self, tensor: ir.TensorProtocol) -> Term:
        fact = tensor_fact(tensor)
        return self._of_integers(fact) or self._of_bytes(Contents.of(tensor), fact)

    def constant(self, contents: Contents) -> Term:
        if contents.is_array and contents.size <= MAX_ELEMENTS:
            return self.stored(ir.Tensor(contents.array(), contents.dtype))
        return self._of_bytes(contents, Fact(contents.dtype, contents.dims))

    def made(self, head: Head, operands: tuple[Term | None, ...], fact: Fact) -> Term:
        """A new term, unless the fact tells its contents and those have one."""
        return self._of_integers(fact, head, operands) or Term(head, operands, fact)

    def _of_integers(
        self, fact: Fact, head: Head | None = None, operands: tuple[Term | None, ...] = ()
    ) -> Term | None:
        if fact.elements is None or fact.dims is None or fact.dtype not in INTEGER_RANGES:
            return None
        assert fact.dtype is not None
        elements = self.sizes.all_canonical(fact.elements)
        key = fact.dtype, fact.dims, elements
        if key not in self._by_value:
            fact = Fact(fact.dtype, fact.dims, elements)
            if head is None or fact.constant is not None:
                self._by_value[key] = Term(Head(CONSTANT, key), (), fact, _literal(fact))
            else:
                self._by_value[key] = Term(head, operands, fact)
        return self._by_value[key]

    def _of_bytes(self, contents: Contents, fact: Fact) -> Term:
        """A weight is compared with the first that starts like it, and hashed if they differ."""
        key: Hashable = contents.dtype, contents.dims, contents.head()
        if key in self._by_value:
            first = self._by_value[key].contents
            assert first is not None
            if not same_bytes(first.chunks(), contents.chunks()):
                key = key, contents.digest()
        if key not in self._by_value:
            self._by_value[key] = Term(Head(CONSTANT, key), (), fact, contents)
        return self._by_value[key]


def _literal(fact: Fact) -> Contents:
    dtype, dims = fact.dtype, fact.dims
    assert dtype is not None and dims is not None
    return Contents(dtype, dims, lambda: [np.array(fact.elements, dtype.numpy()).tobytes()])
