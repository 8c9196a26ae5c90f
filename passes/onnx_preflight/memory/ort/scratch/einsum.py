"""Einsum multiplies its operands from left to right, however large the products get."""

from __future__ import annotations

import math
from collections.abc import Iterable

from onnx_preflight.memory.ort.scratch.rules import Kernel, Scratch, rule
from onnx_preflight.memory.program import byte_count

Label = str | int  # a letter, or an axis of the ellipsis counted from its end
Operand = dict[Label, int]


@rule("Einsum")
def _einsum(kernel: Kernel) -> Scratch:
    """The buffers that are alive in the costliest product.

    1. Each operand is transposed so that its labels are in the order of their first use.
    2. The two operands of a product are transposed into the layout of a batched MatMul.
    3. The product is transposed back, or after the last one into the order of the result.
    """
    equation = kernel.step.text_attr("equation").replace(" ", "").replace("...", ".")
    left_side, arrow, right_side = equation.partition("->")
    terms = [_labels(term, len(kernel.shape(i))) for i, term in enumerate(left_side.split(","))]
    used = [label for term in terms for label in term]
    ellipsis = sorted({label for label in used if isinstance(label, int)})
    order: list[Label] = list(dict.fromkeys([*ellipsis, *used]))
    if not arrow:  # the letters that appear once
        right_side = "." + "".join(
            sorted(c for c in used if isinstance(c, str) and used.count(c) == 1)
        )
    result = _labels(right_side, len(kernel.result_shape))
    operands = [dict(zip(term, kernel.shape(i))) for i, term in enumerate(terms)]
    last_use = {label: i for i, term in enumerate(terms) for label in term if label not in result}

    def size(operand: Operand) -> int:
        return byte_count(math.prod(operand.values()), kernel.step.outputs[0].dtype) or 0

    ordered = [size(x) for x, term in zip(operands, terms) if term != _among(order, term)]
    left = {label: n for label, n in operands[0].items() if last_use.get(label) != 0}
    held = [size(left)] if left != operands[0] else []
    moments = [held + ([size(left)] if _among(order, result) != result else [])]
    for index, right in enumerate(operands[1:], start=1):
        summed = [label for label in order if last_use.get(label) == index]
        kept = [label for label in order if label not in summed]
        rows = [label for label in kept if left.get(label, 1) > 1 and right.get(label, 1) <= 1]
        batch = [label for label in kept if left.get(label, 1) > 1 and label not in rows]
        columns = [label for label in kept if left.get(label, 1) <= 1]
        product = {label: max(left.get(label, 1), right.get(label, 1)) for label in kept}
        layout = batch + rows + summed + columns
        buffers = list(held)
        if layout != order:
            buffers.append(size(left))
        if batch + summed + columns + rows != order:
            buffers.append(size(right))
        buffers.append(size(product))
        if index == len(operands) - 1:
            is_in_order = _among(layout, result) == result
        else:
            long_axes = [label for label in kept if product[label] > 1]
            is_in_order = _among(layout, long_axes) == long_axes
        moments.append(buffers if is_in_order else [*buffers, size(product)])
        left, held = product, [size(product)]
    return Scratch(arena_first=[*ordered, *max(moments[1:] or moments, key=sum)])


def _labels(term: str, rank: int) -> list[Label]:
    before, dot, after = term.partition(".")
    ellipsis = range(len(before) + len(after) - rank, 0) if dot else ()
    return [*before, *ellipsis, *after]


def _among(order: Iterable[Label], labels: list[Label]) -> list[Label]:
    return [label for label in order if label in labels]
