"""Matrix products and recurrent layers."""

from __future__ import annotations

from collections.abc import Sequence

import onnx_ir as ir

from onnx_preflight.analysis.call import MICROSOFT, Call, register_rule
from onnx_preflight.analysis.facts import Fact
from onnx_preflight.analysis.symbolic import Int
from onnx_preflight.ops import expect


@register_rule("MatMul", "MatMulInteger", "QLinearMatMul")
@register_rule("DynamicQuantizeMatMul", "GemmFastGelu", domain=MICROSOFT)
@register_rule("MatMulInteger16", "MatMulIntegerToFloat", domain=MICROSOFT)
def _matmul(call: Call) -> Fact:
    op = call.node.op_type
    # Which input is the second matrix, and which has the type of the result.
    second, typed = {"QLinearMatMul": (3, 7), "MatMulIntegerToFloat": (1, 2)}.get(op, (1, 0))
    dtype = ir.DataType.INT32 if op in ("MatMulInteger", "MatMulInteger16") else call.dtype(typed)
    if op == "MatMulInteger16" and call.dtype(0) == call.dtype(1) == ir.DataType.UINT16:
        dtype = ir.DataType.UINT32
    return Fact(dtype, _product(call, call.shape(), call.shape(second), second))


def _product(call: Call, a: Sequence[Int], b: Sequence[Int], second: int = 1) -> tuple[Int, ...]:
    expect(len(a) > 0 and len(b) > 0)
    inner = max(len(b) - 2, 0)  # a vector counts as one column, which the result then lacks
    call.same(a[-1], b[inner], (0, len(a) - 1), (second, inner))
    batch = call.broadcast(a[:-2], b[:-2], traced=second == 1)
    return (*batch, *a[-2:-1], *b[inner + 1 :])


@register_rule("FusedMatMul", "TransposeMatMul", domain=MICROSOFT)
def _fused_matmul(call: Call) -> Fact:
    shapes = []
    for index, side in enumerate("AB"):
        dims = list(call.shape(index, min_rank=1))
        if call.flag(f"transBatch{side}"):
            dims = [*dims[1:-1], dims[0], dims[-1]]
        if call.flag(f"trans{side}"):
            dims[-2:] = dims[-2:][::-1]
        shapes.append(dims)
    return call.result(_product(call, shapes[0], shapes[1]))


@register_rule("MatMulBnb4", "MatMulNBits", domain=MICROSOFT)
def _packed_matmul(call: Call) -> Fact:
    expect(call.flag("transB", True))
    return call.result((*call.shape()[:-1], call.int_attr("N")))


@register_rule("Gemm")
@register_rule("FusedGemm", "QGemm", domain=MICROSOFT)
def _gemm(call: Call) -> Fact:
    second, dtype = 1, call.dtype()
    if call.node.op_type == "QGemm":  # its result is quantized only if it has a zero point
        second, dtype = 3, call.dtype(8) if call.has(8) else ir.DataType.FLOAT
    flip_a, flip_b = int(call.flag("transA")), int(call.flag("transB"))
    b = call.shape(second, rank=2)
    if call.fact().dims is None:  # the result has rank 2 even if the rank of A is unknown
        return Fact(dtype, (None, b[1 - flip_b]))
    a = call.shape(0, rank=2)
    call.same(a[1 - flip_a], b[flip_b], (0, 1 - flip_a), (second, flip_b))
    return Fact(dtype, (a[flip_a], b[1 - flip_b]))


@register_rule("Einsum")
def _einsum(call: Call) -> Fact:
    # "." stands for the ellipsis, and is the one letter that can take several dims.
    equation = call.str_attr("equation").replace(" ", "").replace("...", ".")
    terms, arrow, result = equation.partition("->")
    sizes: dict[str, tuple[Int, ...]] = {".": ()}
    for index, term in enumerate(terms.split(",")):
        dims = call.shape(index)
        for letter in term:
            taken = len(call.shape(index)) - len(term) + 1 if letter == "." else 1
            sizes[letter] = call.broadcast(sizes.get(letter, ()), dims[:taken], traced=False)
            dims = dims[taken:]
    if not arrow:  # the letters that appear once, in alphabetical order
        result = "." + "".join(sorted(c for c in sizes if c != "." and terms.count(c) == 1))
    expect(all(letter in sizes for letter in result))
    return call.result([dim for letter in result for dim in sizes[letter]])


@register_rule("GRU", "LSTM", "RNN")
@register_rule("DynamicQuantizeLSTM", domain=MICROSOFT)
def _recurrent(call: Call) -> list[Fact]:
    hidden = call.int_attr("hidden_size", 0) or call.shape(2, rank=3)[2]
    ways = 2 if call.str_attr("direction", "forward") == "bidirectional" else 1
    first, second, width = call.shape(rank=3)
    if not call.node.domain and call.rank(1) == 3:
        call.same(width, call.shape(1)[2], (0, 2), (1, 2))
    if not call.flag("layout") and call.rank(5) == 3:
        call.same(second, call.shape(5)[1], (0, 1), (5, 1))
    steps: tuple[Int, ...]
    state: tuple[Int, ...]
    if call.flag("layout"):
        steps, state = (first, second, ways, hidden), (first, ways, hidden)
    else:
        steps, state = (first, ways, second, hidden), (ways, second, hidden)
    return [call.result(steps), call.result(state), call.result(state)]
