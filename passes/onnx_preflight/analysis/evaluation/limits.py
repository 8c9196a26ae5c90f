"""How much memory and time the computing of constants may take, in the folder and in the proof."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

import onnx_ir as ir

from onnx_preflight.analysis.facts import Fact
from onnx_preflight.graph import all_graphs, is_op, stored_tensor

MAX_READ_BYTES = 16 << 20  # of one stored operand
MAX_STEP_BYTES = 128 << 20  # of one result
MAX_LIVE_BYTES = 256 << 20  # of all results that a later step still needs

_FREE_WORK = 2**16  # a step of this size takes about as long as analyzing its node
_BASE_WORK = 2**30  # a few seconds
_WORK_PER_WEIGHT_BYTE = 32


def work_of(node: ir.Node, operands: Sequence[Fact], result: Fact) -> int:
    """The time that a step takes, as the elements of the largest tensor that it goes through."""
    if is_op(node, "Gather", "GatherElements", "GatherND", "Slice"):  # they read only a part
        operands = operands[1:]
    work = max(fact.count or 0 for fact in (*operands, result))
    return work if work > _FREE_WORK else 0


def work_limit(model: ir.Model) -> int:
    """The work that all steps of a model may take. Only a large file can ask for much."""
    return _BASE_WORK + _WORK_PER_WEIGHT_BYTE * sum(each.nbytes for each in stored_tensors(model))


def stored_tensors(model: ir.Model) -> Iterator[ir.TensorProtocol]:
    """The tensors of all fixed initializers and Constant nodes."""
    for graph in all_graphs(model):
        constants = [node.outputs[0] for node in graph if is_op(node, "Constant")]
        for value in (*graph.initializers.values(), *constants):
            tensor = stored_tensor(value, model)
            if tensor is not None:
                yield tensor
