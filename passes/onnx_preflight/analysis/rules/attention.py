"""Attention, standard and from `com.microsoft`, with its key and value caches.

The requirements are those that ONNX Runtime's CPU kernels check.
"""

from __future__ import annotations

import functools
from typing import NamedTuple

import onnx_ir as ir

from onnx_preflight.analysis.call import MICROSOFT, Call, register_rule
from onnx_preflight.analysis.facts import Fact, Need
from onnx_preflight.analysis.symbolic import Int, at_least, broadcast, equal, maximum

_LAST_OPSET_WITH_KERNEL = 24


class _Heads(NamedTuple):
    """The dims of a query, a key or a value, or of a cache of them."""

    batch: Int
    heads: Int
    length: Int
    width: Int


class _Scores(NamedTuple):
    """The dims of the attention weights. `keys` counts the cached ones too."""

    batch: Int
    heads: Int
    queries: Int
    keys: Int | None


def _by_head(call: Call, index: int, heads_attribute: str) -> _Heads:
    """An input that is split by head already, or is [batch, length, heads * width]."""
    if len(call.shape(index)) == 4:
        return _Heads(*call.shape(index))
    batch, length, hidden = call.shape(index, rank=3)
    heads = call.int_attr(heads_attribute, least=1)
    return _Heads(batch, heads, length, hidden // heads)


def _require_dims(call: Call, index: int, *wanted: Int | None) -> None:
    """An input of this rank must have these dims. None stands for any size."""
    if call.rank(index) == len(wanted):
        for axis, (dim, size) in enumerate(zip(call.shape(index), wanted)):
            if size is not None:
                call.same(dim, size, (index, axis))


def _require_caches(call: Call, past: int, key: _Heads, value: _Heads) -> None:
    """The cache of keys is input `past`, and that of values comes next."""
    cached = call.shape(past)[2] if call.rank(past) == 4 else None
    _require_dims(call, past, *key[:2], None, key.width)
    _require_dims(call, past + 1, *value[:2], cached, value.width)


def _require_bias(call: Call, index: int, scores: _Scores) -> None:
    """A mask or a bias that is added to the scores. Only its batch and its heads may be 1."""
    dims = call.fact(index).dims or ()
    needs = (Need.EQUAL, Need.EQUAL, Need.BROADCAST, Need.BROADCAST)
    for axis, size, need in zip(reversed(range(len(dims))), reversed(scores), needs):
        if size is None or dims[axis] == 1 or equal(dims[axis], size):
            continue  # on the last two axes the spec allows a 1, though the kernels do not
        call.require(need, dims[axis], size, (index, axis))


def _require_padding_mask(call: Call, index: int, scores: _Scores) -> None:
    _require_dims(call, index, scores.batch, scores.keys)
    _require_dims(call, index, scores.batch, scores.queries, scores.keys)


def _require_agreement(call: Call, query: _Heads, key: _Heads, value: _Heads) -> None:
    call.same(query.batch, key.batch, (0, 0), (1, 0))
    call.same(query.batch, value.batch, (0, 0), (2, 0))
    lengths = [(index, len(call.shape(index)) - 2) for index in (1, 2)]
    call.same(key.length, value.length, *lengths)


def _outputs(call: Call, scores: _Scores, key: _Heads, value: _Heads) -> list[Fact]:
    """The result, the caches of keys and of values, and the scores."""
    batch, heads, length, seen = scores
    if len(call.shape()) == 3:
        result = call.result((batch, length, heads * value.width))
    else:
        result = call.result((batch, heads, length, value.width))
    return [
        result,
        call.result((batch, key.heads, seen, key.width)),
        Fact(call.dtype(2), (batch, value.heads, seen, value.width)),
        call.result(scores),
    ]


@register_rule("Attention")
def _attention(call: Call) -> list[Fact]:
    query = _by_head(call, 0, "q_num_heads")
    key, value = _by_head(call, 1, "kv_num_heads"), _by_head(call, 2, "kv_num_heads")
    cached = call.shape(4, rank=4)[2] if call.has(4) else 0
    scores = _Scores(*query[:3], cached + key.length)
    if not _has_kernel(call):
        return _without_kernel(call, scores, key, value)
    _require_agreement(call, query, key, value)
    _require_caches(call, 4, key, value)
    if not call.has(6):  # with lengths for the keys, the mask may be shorter
        _require_bias(call, 3, scores)
    return _outputs(call, scores, key, value)


def _without_kernel(call: Call, scores: _Scores, key: _Heads, value: _Heads) -> list[Fact]:
    """Without a kernel, the runtime runs the op's definition.

    There any operand may widen the result by broadcasting, the mask may be shorter than the keys,
    and an empty cache may have any dims.
    """
    facts = _outputs(call, scores, key, value)
    unknown = [Fact(fact.dtype, (None,) * len(fact.dims or ())) for fact in facts]
    mask = call.fact(3).dims if call.has(3) else ()
    is_usual = all(at_least(dim, 1) for dim in (key.heads, key.width, value.heads, value.width))
    if call.rank(2) == 3:  # the values are split by head as if they had the keys' sizes
        is_usual = is_usual and (key.batch, key.length) == (value.batch, value.length)
    if mask is None or len(mask) > 4 or not is_usual or (call.has(6) and call.rank(6) != 1):
        return unknown
    rows, heads, queries, _ = (1,) * (4 - len(mask)) + mask
    batches = [rows, key.batch, value.batch, *(call.shape(6) if call.has(6) else ())]
    if call.has(4):
        caches = [_Heads(*call.shape(index, rank=4)) for index in (4, 5)]
        for cache, new in zip(caches, (key, value)):
            if cache._replace(length=0) != new._replace(length=0):
                return unknown
    lengths = [
        new.length + (call.shape(i)[2] if call.has(i) else 0) for i, new in ((4, key), (5, value))
    ]
    widened = _Scores(
        functools.reduce(broadcast, batches, scores.batch),
        broadcast(scores.heads, heads),
        broadcast(scores.queries, queries),
        None,
    )
    return [
        _outputs(call, widened, key, value)[0],
        call.result(key._replace(length=lengths[0])),
        Fact(call.dtype(2), tuple(value._replace(length=lengths[1]))),
        unknown[3],
    ]


def _has_kernel(call: Call) -> bool:
    """Whether ONNX Runtime has a kernel for the opset and the types of a standard Attention."""
    if call.opset > _LAST_OPSET_WITH_KERNEL:
        return False
    dtype = call.dtype()
    if dtype not in (ir.DataType.FLOAT, ir.DataType.FLOAT16) or call.dtype(2) != dtype:
        return False
    return not call.has(3) or call.dtype(3) in (ir.DataType.BOOL, dtype)


@register_rule("MultiHeadAttention", domain=MICROSOFT)
def _multi_head(call: Call) -> list[Fact]:
    dims = call.shape()
    if len(dims) == 5:  # query, key and value packed together
        return [call.result((dims[0], dims[1], dims[2] * dims[4]))]
    if not call.has(2):
        return [call.result(dims)]
    query, key, value = (_by_head(call, index, "num_heads") for index in range(3))
    _require_agreement(call, query, key, value)
    _require_caches(call, 6, key, value._replace(width=key.width))  # as the kernel checks it
    cached = call.shape(6, rank=4)[2] if call.has(6) else 0
    if call.has(6) and call.has(8):  # the cache is a buffer, and input 8 says how full
        return _outputs(call, _Scores(*query[:3], cached), key, value)[:3]
    scores = _Scores(*query[:3], cached + key.length)
    _require_padding_mask(call, 4, scores)
    _require_bias(call, 5, scores)
    return _outputs(call, scores, key, value)


@register_rule("GroupQueryAttention", domain=MICROSOFT)
def _grouped(call: Call) -> list[Fact]:
    batch, length, width = call.shape(rank=3)
    heads, kv_heads = call.int_attr("num_heads", least=1), call.int_attr("kv_num_heads", least=1)
    packed = not call.has(1)  # the first input holds the keys and the values too
    head = width // (heads + 2 * kv_heads if packed else heads)
    past = None if call.fact(3).dims is None else _Heads(*call.shape(3, rank=4))
    cached = past.length if past else None if call.has(3) else 0
    total = call.size(6) if call.fact(6).elements else None

    new = length if packed else call.shape(1)[1] if call.rank(1) == 3 else None
    if new is not None and not equal(new, length):  # a layer that shares a cache adds no keys
        call.require(Need.EQUAL, new, length, (1, 1), (0, 1), only_if=[new])
    for index in (1, 2):
        _require_dims(call, index, batch, new, None)
    for index in (3, 4):  # a quantized cache has a width of its own
        _require_dims(call, index, batch, kv_heads, cached, None)
    _require_dims(call, 5, batch)
    if total is not None:
        _require_total(call, total, cached, new)
        _require_bias(call, 10, _Scores(batch, heads, length, total))

    if call.flag("sliding_window_cache"):
        seen = past.length if past else None
    else:  # the cache may be a buffer that is longer than what has been seen
        seen = None if total is None or cached is None else maximum(cached, total)
    present = call.result((batch, kv_heads, seen, past.width if past else head), call.dtype(3))
    return [call.result((batch, length, heads * head)), present, present]


def _require_total(call: Call, total: Int, cached: Int | None, new: Int | None) -> None:
    """GroupQueryAttention's count of cached and new tokens."""
    call.at_least(total, 1, (6, None))
    if call.flag("do_rotary") and call.rank(7) == 2 and not call.has(9):
        call.at_least(call.shape(7)[0], total, (7, 0), (6, None))
    if call.flag("sliding_window_cache") or new is None or call.has(16):
        return
    call.at_least(total, new, (6, None))
    if cached is not None and call.has(3) and not at_least(cached + new, total):
        call.require(Need.AT_LEAST, cached + new, total, None, (6, None), only_if=[cached])


@register_rule("Attention", "QAttention", domain=MICROSOFT)
def _projected(call: Call) -> list[Fact]:
    quantized = call.node.op_type == "QAttention"
    dtype = call.dtype(2 if quantized else 0)
    mask, past = (5, 8) if quantized else (3, 4)
    batch, length, _ = call.shape(rank=3)
    heads = call.int_attr("num_heads", least=1)
    widths = call.ints_attr("qkv_hidden_sizes")
    width = widths[-1] if widths else call.shape(1, rank=2)[1] // 3
    cached = call.shape(past, rank=5)[3] if call.has(past) else 0
    _require_dims(call, past, 2, batch, heads, None, None)
    seen = None  # only the GPU kernels treat the cache as a buffer
    if not (call.has(past) and call.flag("past_present_share_buffer")):
        seen = cached + length
        if call.rank(mask) == 2:  # it may also be [batch, 1] or [1, 1], and is then ignored
            rows, columns = call.shape(mask)
            if not equal(rows, batch):
                call.require(Need.EQUAL, rows, batch, (mask, 0), only_if=[rows * columns - 1])
            if not equal(columns, seen):
                call.require(Need.EQUAL, columns, seen, (mask, 1), only_if=[columns - 1])
        _require_dims(call, mask, batch, length, seen)
    return [
        Fact(dtype, (batch, length, width)),
        Fact(dtype, (2, batch, heads, seen, width // heads)),
    ]
