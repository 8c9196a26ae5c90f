"""Attention, standard and from `com.microsoft`, with its key and value caches."""

from __future__ import annotations

from onnx_preflight.analysis.arithmetic import maximum
from onnx_preflight.analysis.call import Call, register_rule
from onnx_preflight.analysis.expr import Int
from onnx_preflight.analysis.facts import Fact
from onnx_preflight.analysis.rules.elementwise import MICROSOFT


def _by_head(dims: tuple[Int, ...], heads: int) -> tuple[Int, ...]:
    """[batch, heads, length, width], from that or from [batch, length, heads * width]."""
    return dims if len(dims) == 4 else (dims[0], heads, dims[1], dims[2] // heads)


def _attend(call: Call, heads: int, kv_heads: int, past: int, shared: bool = False) -> list[Fact]:
    batch, heads_of_q, length, _ = _by_head(call.shape(), heads)
    key, value = (_by_head(call.shape(index), kv_heads) for index in (1, 2))
    cached = call.shape(past)[2] if call.has(past) else 0
    seen = cached if shared else cached + key[2]
    flat = len(call.shape()) == 3
    out = (batch, length, heads_of_q * value[3]) if flat else (batch, heads_of_q, length, value[3])
    return [
        call.result(out),
        call.result((batch, key[1], seen, key[3])),
        Fact(call.dtype(2), (batch, value[1], seen, value[3])),
        call.result((batch, heads_of_q, length, seen)),
    ]


@register_rule("Attention")
def _attention(call: Call) -> list[Fact]:
    return _attend(call, call.attr("q_num_heads"), call.attr("kv_num_heads"), past=4)


@register_rule("MultiHeadAttention", domain=MICROSOFT)
def _multi_head(call: Call) -> list[Fact]:
    heads, query = call.attr("num_heads"), call.shape()
    if len(query) == 5:  # query, key and value packed together
        return [call.result((query[0], query[1], query[2] * query[4]))]
    if not call.has(2):
        return [call.result(query)]
    found = _attend(call, heads, heads, past=6, shared=call.has(8))
    return found[:3] if call.has(8) else found


@register_rule("GroupQueryAttention", domain=MICROSOFT)
def _grouped(call: Call) -> list[Fact]:
    batch, length, width = call.shape()
    heads, kv_heads = call.attr("num_heads"), call.attr("kv_num_heads")
    head = width // (heads if call.has(1) else heads + 2 * kv_heads)
    past, total = call.fact(3).dims, call.fact(6).elements
    # The cache may be a buffer that is longer than what has been seen.
    seen = (
        maximum(past[2] if past else 0, total[0]) if total and (past or not call.has(3)) else None
    )
    cache = (batch, kv_heads, seen, past[3] if past else head)
    present = call.result(cache, call.dtype(3))
    return [call.result((batch, length, heads * head)), present, present]


@register_rule("Attention", "QAttention", domain=MICROSOFT)
def _projected(call: Call) -> list[Fact]:
    quantized = call.node.op_type == "QAttention"
    dtype, past = call.dtype(2 if quantized else 0), 8 if quantized else 4
    (batch, length, _), heads = call.shape(), call.attr("num_heads")
    width = (call.attr("qkv_hidden_sizes") or [call.shape(1)[1] // 3])[-1]
    cached = call.shape(past)[3] if call.has(past) else 0
    seen = cached if call.attr("past_present_share_buffer", 0) else cached + length
    return [
        Fact(dtype, (batch, length, width)),
        Fact(dtype, (2, batch, heads, seen, width // heads)),
    ]
