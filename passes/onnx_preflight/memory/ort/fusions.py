"""The two fusions that change a peak most, since they keep convolutions in blocked layout."""

from __future__ import annotations

from onnx_preflight.memory.program import Block, ProgramStep, Tensor

_GELU = ("Div", "Erf", "Add", "Mul", "Mul")  # as PyTorch writes it before opset 20


def fuse(block: Block) -> None:
    """Join a Conv with the scale and bias behind it, and the steps of a GELU with each other."""
    uses = block.count_uses()
    only_reader = {t: step for step in block.steps for t in step.reads if uses[t] == 1}
    absorbed: set[ProgramStep] = set()
    for step in block.steps:
        if step.op == "Conv":
            followers = _scales_and_biases(step, only_reader)
        elif followers := _rest_of_gelu(step, only_reader):
            step.op, step.inputs = "Gelu", step.inputs[:1]
        if followers:
            step.outputs = followers[-1].outputs
            absorbed.update(followers)
    block.steps = [step for step in block.steps if step not in absorbed]


def _scales_and_biases(
    conv: ProgramStep, only_reader: dict[Tensor, ProgramStep]
) -> list[ProgramStep]:
    found, last = [], conv
    has_constant_weights = all(tensor.constant for tensor in conv.reads[1:])
    while has_constant_weights and (reader := _next(last, only_reader)):
        channels = last.outputs[0].dims[1:2]
        is_by_channel = all(t.constant and (t.fact.count,) == channels for t in reader.reads[1:])
        if reader.op not in ("Add", "Mul", "BatchNormalization") or not is_by_channel:
            break
        found.append(reader)
        last = reader
    return found


def _rest_of_gelu(first: ProgramStep, only_reader: dict[Tensor, ProgramStep]) -> list[ProgramStep]:
    chain = [first]
    while chain[-1].op == _GELU[len(chain) - 1]:
        if len(chain) == len(_GELU):
            operands = {t for step in chain for t in step.reads if not t.constant}
            inner = {t for step in chain for t in step.outputs}
            return chain[1:] if operands - inner == {first.input(0)} else []
        if (reader := _next(chain[-1], only_reader)) is None:
            break
        chain.append(reader)
    return []


def _next(step: ProgramStep, only_reader: dict[Tensor, ProgramStep]) -> ProgramStep | None:
    return only_reader.get(step.outputs[0]) if len(step.outputs) == 1 else None
