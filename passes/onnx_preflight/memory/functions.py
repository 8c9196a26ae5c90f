"""A runtime inlines a model's functions before it plans memory, and so do we."""

from __future__ import annotations

import graphlib

import onnx_ir as ir
from onnx_ir.passes.common import InlinePass

from onnx_preflight.errors import InputError

_MOST_ADDED_NODES = 100_000


def without_functions(model: ir.Model) -> ir.Model:
    """The model itself if it has no functions, and else an inlined copy."""
    if not model.functions:
        return model
    if _count_added_nodes(model) > _MOST_ADDED_NODES:
        raise InputError(
            f"the model's functions expand to over {_MOST_ADDED_NODES:,} more nodes, which is "
            "too many to plan; plan a part of the model"
        )
    try:
        return InlinePass()(model.clone()).model
    except (ir.passes.PassError, ValueError, RuntimeError) as error:
        raise InputError(
            f"cannot inline the model's functions ({error}); export it without functions"
        ) from None


def _count_added_nodes(model: ir.Model) -> int:
    """Without inlining: 40 functions that each call the next twice make 2**40 nodes."""
    main = [node.op_identifier() for node in model.graph.all_nodes()]
    bodies = {
        name: [node.op_identifier() for node in function.all_nodes()]
        for name, function in model.functions.items()
    }
    callees = {name: [op for op in ops if op in bodies] for name, ops in bodies.items()}
    inlined: dict[ir.OperatorIdentifier, int] = {}
    try:
        for name in graphlib.TopologicalSorter(callees).static_order():
            inlined[name] = len(bodies[name]) + sum(inlined[op] for op in callees[name])
    except graphlib.CycleError:
        raise InputError("a function of the model calls itself; export the model again") from None
    return sum(inlined.get(op, 0) for op in main) - sum(map(len, bodies.values()))
