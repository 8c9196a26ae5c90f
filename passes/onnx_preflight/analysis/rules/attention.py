"""Attention, standard and from `com.microsoft`, with its key and value caches."""

from __future__ import annotations

from typing import NamedTuple

from onnx_preflight.analysis.call import MICROSOFT, Call, register_rule
from onnx_preflight.analysis.facts import Fact
from onnx_preflight.analysis.symbolic import Int, maximum


class _Heads(NamedTuple):
    """The dims of a query, a key or a value."""

    batch: Int
    heads: Int
    length: Int
    width: Int


def _by_head(call: Call, index: int, heads_attribute: str) -> _Heads:
    """An input that is split by head already, or is [batch, length, heads * width]."""
    if len(call.shape(index)) == 4:
        return _Heads(*call.shape(index))
    batch, length, hidden = call.shape(index, rank=3)
    heads = call.int_attr(heads_attribute, least=1)
    return _Heads(batch, heads, length, hidden // heads)


def _attend(
    call: Call, q_heads: str, kv_heads: str, *, past: int, shared_buffer: bool = False
) -> list[Fact]:
    """The result, the caches of keys and of values, and the scores."""
    query = _by_head(call, 0, q_heads)
    key, value = _by_head(call, 1, kv_heads), _by_head(call, 2, kv_heads)
    batch = query.batch
    cached = call.shape(past, rank=4)[2] if call.has(past) else 0
    seen = cached if shared_buffer else cached + key.length
    if len(call.shape()) == 3:
        result = call.result((batch, query.length, query.heads * value.width))
    else:
        result = call.result((batch, query.heads, query.length, value.width))
    return [
        result,
        call.result((batch, key.heads, seen, key.width)),
        Fact(call.dtype(2), (batch, value.heads, seen, value.width)),
        call.result((batch, query.heads, query.length, seen)),
    ]


@register_rule("Attention")
def _attention(call: Call) -> list[Fact]:
    return _attend(call, "q_num_heads", "kv_num_heads", past=4)


@register_rule("MultiHeadAttention", domain=MICROSOFT)
def _multi_head(call: Call) -> list[Fact]:
    query = call.shape()
    if len(query) == 5:  # query, key and value packed together
        return [call.result((query[0], query[1], query[2] * query[4]))]
    if not call.has(2):
        return [call.result(query)]
    found = _attend(call, "num_heads", "num_heads", past=6, shared_buffer=call.has(8))
    return found[:3] if call.has(8) else found


@register_rule("GroupQueryAttention", domain=MICROSOFT)
def _grouped(call: Call) -> list[Fact]:
    batch, length, width = call.shape(rank=3)
    heads, kv_heads = call.int_attr("num_heads", least=1), call.int_attr("kv_num_heads", least=1)
    packed = not call.has(1)  # the first input holds the keys and the values too
    head = width // (heads + 2 * kv_heads if packed else heads)
    past = None if call.fact(3).dims is None else call.shape(3, rank=4)
    total = call.known_sizes(6)
    seen = None
    if total and (past or not call.has(3)):
        # The cache may be a buffer that is longer than what has been seen.
        seen = maximum(past[2] if past else 0, total[0])
    cache = (batch, kv_heads, seen, past[3] if past else head)
    present = call.result(cache, call.dtype(3))
    return [call.result((batch, length, heads * head)), present, present]


@register_rule("Attention", "QAttention", domain=MICROSOFT)
def _projected(call: Call) -> list[Fact]:
    quantized = call.node.op_type == "QAttention"
    dtype = call.dtype(2 if quantized else 0)
    past = 8 if quantized else 4
    batch, length, _ = call.shape(rank=3)
    heads = call.int_attr("num_heads", least=1)
    widths = call.ints_attr("qkv_hidden_sizes")
    width = widths[-1] if widths else call.shape(1, rank=2)[1] // 3
    cached = call.shape(past, rank=5)[3] if call.has(past) else 0
    seen = cached if call.flag("past_present_share_buffer") else cached + length
    return [
        Fact(dtype, (batch, length, width)),
        Fact(dtype, (2, batch, heads, seen, width // heads)),
    ]
