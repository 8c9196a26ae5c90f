"""Keeping tensors in another form, and converting them only where the two forms meet."""

from __future__ import annotations

from collections.abc import Callable

import onnx_ir as ir

from onnx_preflight.memory.program import Block, ProgramStep, Tensor


class Conversions:
    """Collects a block's new steps, in which a tensor may have a twin in the other form.

    Args:
        op: What the steps that convert, either way, are called.
        make_twin: A new tensor for the other form of the one given.
    """

    def __init__(self, op: str, make_twin: Callable[[Tensor], Tensor]) -> None:
        self._op, self._make_twin = op, make_twin
        self._steps: list[ProgramStep] = []
        self._computed: dict[Tensor | None, Tensor] = {}
        self._converted: dict[Tensor, Tensor] = {}

    def is_computed_as_twin(self, tensor: Tensor | None) -> bool:
        return tensor in self._computed

    def append(self, step: ProgramStep) -> None:
        self._steps.append(step)

    def read(self, tensor: Tensor, node: ir.Node) -> Tensor:
        """The twin for a step to read. All readers share one conversion, if it takes any."""
        if tensor in self._computed:
            return self._computed[tensor]
        if tensor not in self._converted:
            self._converted[tensor] = self._make_twin(tensor)
            self.append(ProgramStep(self._op, node, [tensor], [self._converted[tensor]]))
        return self._converted[tensor]

    def write(self, tensor: Tensor) -> Tensor:
        """The twin for a step to compute, in place of the tensor."""
        self._computed[tensor] = self._make_twin(tensor)
        return self._computed[tensor]

    def finish(self, block: Block) -> None:
        """Give the block its steps, converting back each tensor that is still read as it was."""
        block.steps = self._steps
        uses = block.count_uses()
        nodes = {tensor: step.node for step in self._steps for tensor in step.outputs}
        back = {
            twin: ProgramStep(self._op, nodes[twin], [twin], [tensor])
            for tensor, twin in self._computed.items()
            if tensor is not None and uses[tensor] and twin in nodes
        }
        block.steps = []
        for step in self._steps:
            block.steps.append(step)
            block.steps += [back[tensor] for tensor in step.outputs if tensor in back]
