"""Matrix products and recurrent layers."""

from __future__ import annotations

from collections.abc import Sequence

import onnx_ir as ir

from onnx_preflight.analysis.call import Call, Unknown, register_rule
from onnx_preflight.analysis.expr import Int
from onnx_preflight.analysis.facts import Fact
from onnx_preflight.analysis.rules.elementwise import MICROSOFT


@register_rule("MatMul", "MatMulInteger", "QLinearMatMul")
@register_rule("DynamicQuantizeMatMul", "GemmFastGelu", "MatMulIntegerToFloat", domain=MICROSOFT)
def _matmul(call: Call) -> Fact:
    op = call.node.op_type
    second, typed = {"QLinearMatMul": (3, 7), "MatMulIntegerToFloat": (1, 2)}.get(op, (1, 0))
    dtype = ir.DataType.INT32 if op == "MatMulInteger" else call.dtype(typed)
    return Fact(dtype, _product(call, call.shape(), call.shape(second), second))


def _product(call: Call, a: Sequence[Int], b: Sequence[Int], second: int = 1) -> tuple[Int, ...]:
    inner = max(len(b) - 2, 0)
    call.same(a[-1], b[inner], (0, len(a) - 1), (second, inner))
    batch = call.broadcast(a[:-2], b[:-2], traced=second == 1)
    return (*batch, *a[-2:-1], *b[inner + 1 :])


@register_rule("FusedMatMul", "TransposeMatMul", domain=MICROSOFT)
def _fused_matmul(call: Call) -> Fact:
    shapes = []
    for index, side in enumerate("AB"):
        dims = list(call.shape(index))
        if call.attr(f"transBatch{side}", 0):
            dims = [*dims[1:-1], dims[0], dims[-1]]
        if call.attr(f"trans{side}", 0):
            dims[-2:] = dims[-2:][::-1]
        shapes.append(dims)
    return call.result(_product(call, shapes[0], shapes[1]))


@register_rule("MatMulBnb4", "MatMulNBits", domain=MICROSOFT)
def _packed_matmul(call: Call) -> Fact:
    if not call.attr("transB", 1):
        raise Unknown
    return call.result((*call.shape()[:-1], call.attr("N")))


@register_rule("Gemm")
@register_rule("FusedGemm", domain=MICROSOFT)
def _gemm(call: Call) -> Fact:
    flip_a, flip_b = int(bool(call.attr("transA", 0))), int(bool(call.attr("transB", 0)))
    if len(call.shape()) != 2:
        raise Unknown
    a, b = call.shape(), call.shape(1)
    call.same(a[1 - flip_a], b[flip_b], (0, 1 - flip_a), (1, flip_b))
    return call.result((a[flip_a], b[1 - flip_b]))


@register_rule("Einsum")
def _einsum(call: Call) -> Fact:
    terms, arrow, result = (
        call.attr("equation").replace(" ", "").replace("...", ".").partition("->")
    )
    sizes: dict[str, tuple[Int, ...]] = {".": ()}
    for index, term in enumerate(terms.split(",")):
        dims = call.shape(index)
        for letter in term:
            taken = len(call.shape(index)) - len(term) + 1 if letter == "." else 1
            sizes[letter] = call.broadcast(sizes.get(letter, ()), dims[:taken], traced=False)
            dims = dims[taken:]
    if not arrow:
        result = "." + "".join(sorted(c for c in sizes if c != "." and terms.count(c) == 1))
    return call.result([dim for letter in result for dim in sizes[letter]])


@register_rule("GRU", "LSTM", "RNN")
@register_rule("DynamicQuantizeLSTM", domain=MICROSOFT)
def _recurrent(call: Call) -> list[Fact]:
    hidden = call.attr("hidden_size") or call.shape(2)[2]
    ways = 2 if call.attr("direction") == "bidirectional" else 1
    first, second, _ = call.shape()
    steps: tuple[Int, ...]
    state: tuple[Int, ...]
    if call.attr("layout", 0):
        steps, state = (first, second, ways, hidden), (first, ways, hidden)
    else:
        steps, state = (first, ways, second, hidden), (ways, second, hidden)
    return [call.result(steps), call.result(state), call.result(state)]
