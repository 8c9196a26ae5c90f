"""Putting a constant in a value's place, and the warnings that go with it."""

from __future__ import annotations

from collections.abc import Mapping, Sequence

import numpy as np
import onnx_ir as ir
from numpy.typing import NDArray

from onnx_preflight.analysis import (
    FLOAT_BITS,
    INTEGER_RANGES,
    Analysis,
    Fact,
    Int,
    describe_overflow,
)
from onnx_preflight.graph import is_op, subgraphs
from onnx_preflight.rewrites.support import PassContext
from onnx_preflight.targets import why_no_constant_node

WEIGHT_BYTES = 2**20  # a larger tensor counts as a weight


def is_integer_constant(fact: Fact) -> bool:
    return fact.dtype in INTEGER_RANGES and fact.constant is not None


def is_proven(node: ir.Node, value: ir.Value, facts: Analysis) -> bool:
    """Whether the analysis knows a node's output to the bit."""
    fact = facts[value]
    if fact.constant is None:
        return False
    if fact.dtype not in FLOAT_BITS:
        return True
    if not is_op(node, "CastLike"):  # other floats are computed
        return False
    # The analysis does not follow the sign of a float's zero.
    return all(fact.constant) or is_integer_constant(facts[node.inputs[0]])


def as_array(fact: Fact) -> NDArray[np.generic]:
    assert fact.dtype is not None
    return np.array(fact.constant, fact.dtype.numpy()).reshape(fact.dims or ())


def can_store(context: PassContext, value: ir.Value) -> bool:
    """Whether a constant may take a value's place. If not, a remark says why."""
    node, edit, fact = value.producer(), context.edit, context.facts[value]
    assert node is not None and node.graph is not None and fact.dtype is not None
    as_node = edit.is_used_by_name(value)  # which must keep its name and have a producer
    if not edit.can_store(node.graph, fact.dtype, as_node=as_node):
        context.left(node, f"before opset 9, a Constant node cannot be {fact.dtype}")
        return False
    if (as_node or not edit.holds_initializers(node.graph)) and (why := why_no_constant_node(fact)):
        context.left(node, why)
        return False
    return not (as_node and (len(node.outputs) > 1 or subgraphs(node)))


def store(
    context: PassContext, value: ir.Value, array: NDArray[np.generic], metadata: Mapping[str, str]
) -> None:
    """Put a constant in a value's place, where `can_store` allows it."""
    node, edit = value.producer(), context.edit
    assert node is not None and node.graph is not None
    tensor = ir.Tensor(np.array(array, order="C"), name="pf_const", metadata_props={**metadata})
    if edit.is_used_by_name(value):
        edit.become(node, "Constant", [], value=tensor)
        return
    if array.nbytes > WEIGHT_BYTES:  # `constant` would keep a second copy, to find equal ones
        tensor.name = edit.names.fresh("pf_const")
        edit.replace(value, edit.store(node.graph, tensor))
    else:
        edit.replace(value, edit.constant(node.graph, array, metadata))
    if len(node.outputs) == 1:
        edit.remove(node)


def fits_type(number: int, fact: Fact) -> bool:
    lowest, highest = INTEGER_RANGES.get(fact.dtype, (0, 0))
    return lowest <= number <= highest


def wrap_warning(facts: Analysis, node: ir.Node, exact: int, wrapped: int) -> str:
    return f"{describe_overflow(facts, node, exact)}; the runtime wraps it to {wrapped}"


def disagreement_warning(facts: Analysis, node: ir.Node, exact: Sequence[Int]) -> str:
    """Why a node stays whose exact results are known, although what the runtime gives is not."""
    numbers = [number for number in exact if isinstance(number, int)]
    for number in numbers:
        if not fits_type(number, facts[node.outputs[0]]):
            return f"{describe_overflow(facts, node, number)}; left to the runtime"
    return f"{node.op_type} gives {max(numbers, key=abs)}, which runtimes compute differently"
