"""Nodes that ONNX Runtime's load-time inference would reject or misjudge, if it knew what we do.

Its kernels run each of these as long as the sizes stay hidden until then.
"""

from __future__ import annotations

from collections.abc import Callable

import onnx_ir as ir

from onnx_preflight.analysis import (
    Analysis,
    Call,
    PooledAxis,
    Unknown,
    Visit,
    at_least,
    pooled_axes,
    slice_bounds,
)


def disputed_nodes(facts: Analysis) -> list[ir.Node]:
    """The nodes in dispute at any visit, each after the function calls that lead to it."""
    found: dict[ir.Node, None] = {}
    for visit in facts.visits:
        # Inference refuses sizes that clash even in a branch that is never taken.
        if visit.sizes_clash or (visit.node.op_type in _MISJUDGED and _is_misjudged(visit)):
            found.update(dict.fromkeys((*visit.callers, visit.node)))
    return list(found)


def _is_misjudged(visit: Visit) -> bool:
    try:
        return visit.node.domain == "" and _MISJUDGED[visit.node.op_type](visit.call())
    except Unknown:  # what we do not know, no rewrite can make evident
        return False


def _slice(call: Call) -> bool:
    # Opset 10 infers a wrong dim name, and inside a function no annotation can overrule it.
    misnamed = call.opset == 10 and bool(call.frame.callers)
    forward = all(at_least(step, 1) for step in call.known_sizes(4) or ())
    if forward and not misnamed:
        return False
    dims, bounds = call.shape(), slice_bounds(call)
    return misnamed or any(b.ambiguous and isinstance(dims[b.axis], int) for b in bounds)


def _reshape(call: Call) -> bool:
    """With `allowzero`, the kernel takes a -1 beside a 0, and inference does not."""
    if not call.flag("allowzero") or call.fact().dims is None:
        return False
    target = call.sizes(1)
    return 0 in target and target.count(-1) == 1


def _pool(call: Call) -> bool:
    return any(
        isinstance(axis.size, int) and _pools_otherwise(axis, call.opset)
        for axis in pooled_axes(call)
    )


def _pools_otherwise(axis: PooledAxis, opset: int) -> bool:
    if axis.window.same:  # the kernel pads as if there were no dilation
        return axis.window.reach != axis.window.width
    # Inference rounds a negative room otherwise, and drops no window before opset 22.
    return not at_least(axis.room, 0) or (axis.dropped != 0 and opset < 22)


_MISJUDGED: dict[str, Callable[[Call], bool]] = {
    "AveragePool": _pool,
    "LpPool": _pool,
    "MaxPool": _pool,
    "Reshape": _reshape,
    "Slice": _slice,
}
