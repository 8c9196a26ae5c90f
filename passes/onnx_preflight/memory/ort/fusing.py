"""The fusions that keep a large intermediate tensor from ever existing."""

from __future__ import annotations

import ast
from collections import Counter
from typing import Any

from onnx_preflight.memory.ort.folding import Derived, derive
from onnx_preflight.memory.program import Block, Step, Tensor

# Each fused op with the patterns that it replaces. `k` is a constant scalar, `v` a constant
# vector, `m` a matrix and `w` any constant; other names are tensors. A call without arguments
# matches any inputs, and is the node that takes in the rest.
_NORMALIZED = "Div(Sub(x, ReduceMean()), Sqrt(Add(ReduceMean(Pow(Sub(x, y), k)), k)))"
_ERF = "Add(Erf(Div(x, k)), k)"
_TANH = "Add(Tanh(Mul(Add(x, Mul(Pow(x, k), k)), k)), k)"
_ACTIVATIONS = ("Relu", "Sigmoid", "Tanh", "LeakyRelu", "HardSigmoid", "Clip")
_FUSIONS = {
    "LayerNormalization": [f"Add(Mul({_NORMALIZED}, v), v)"],
    "SimplifiedLayerNormalization": ["Mul(Div(x, Sqrt(Add(ReduceMean(Pow(x, k)), k))), v)"],
    "Gelu": [
        pattern
        for gate in (_ERF, _TANH)
        for pattern in (
            f"Mul(Mul(x, {gate}), k)",
            f"Mul(Mul(x, k), {gate})",
            f"Mul(x, Mul({gate}, k))",
        )
    ],
    "com.microsoft.BiasGelu": ["Gelu(Add(x, v))"],
    "com.microsoft.QuickGelu": ["Mul(x, Sigmoid(Mul(x, k)))", "Mul(x, Sigmoid(x))"],
    "Conv": ["Add(Conv(), v)", "Mul(Conv(), v)", "Mul(Conv(), k)", "BatchNormalization(Conv())"],
    "FusedConv": [f"{op}(Conv())" for op in _ACTIVATIONS],
    "Gemm": ["Add(MatMul(m, w), v)", *(f"{op}(Gemm())" for op in _ACTIVATIONS[:-1])],
    "FusedMatMul": [
        f"{scale}({op}(), k)" for scale in ("Mul", "Div") for op in ("MatMul", "FusedMatMul")
    ]
    + [
        pattern
        for op in ("MatMul", "FusedMatMul")
        for scale in ("Mul", "Div")
        for pattern in (f"{op}({scale}(x, k), y)", f"{op}(x, {scale}(y, k))")
    ],
    "MatMulIntegerToFloat": ["Mul(Cast(MatMulInteger()), s)", "Add(MatMulIntegerToFloat(), v)"],
}
_RULES: dict[str, list[tuple[str, Any]]] = {}
for _op, _patterns in _FUSIONS.items():
    for _tree in (ast.parse(pattern, mode="eval").body for pattern in _patterns):
        _RULES.setdefault(_tree.func.id, []).append((_op, _tree))  # type: ignore[attr-defined]

# Between DequantizeLinear and QuantizeLinear, these run on the quantized data.
_QUANTIZED = frozenset(
    {"Add", "AveragePool", "Concat", "Conv", "Gather", "Gemm", "GlobalAveragePool", "LeakyRelu"}
    | {"MatMul", "MaxPool", "Mul", "Reshape", "Resize", "Sigmoid", "Softmax", "Transpose"}
)
_Match = tuple[dict[str, Tensor], list[Step]]


def fuse(block: Block, log: list[Derived]) -> None:
    _Fuser(block, log).run()


class _Fuser:
    def __init__(self, block: Block, log: list[Derived]) -> None:
        self._block, self._log = block, log
        self._uses = Counter([*block.outputs, *(t for step in block.steps for t in step.reads)])
        self._producer: dict[Tensor | None, Step] = {}
        self._steps: dict[Step, None] = {}

    def run(self) -> None:
        for step in self._block.steps:
            while fused := self._fused(step) or self._quantized(step):
                step = fused
            self._steps[step] = None
            self._producer.update(dict.fromkeys(step.outputs, step))
        self._block.steps = list(self._steps)

    def _fused(self, root: Step) -> Step | None:
        for op, pattern in _RULES.get(root.op, ()):
            match = self._match_step(pattern, root, ({}, []))
            if match is None:
                continue
            steps = list(dict.fromkeys(match[1]))
            inner = Counter(t for step in steps for t in step.reads)
            made = {t for step in steps[1:] for t in step.outputs}
            if any(self._uses[tensor] != inner[tensor] for tensor in made):
                continue  # an intermediate result is needed elsewhere
            if fused := self._build(op, steps, made):
                return self._replace(steps, fused)
        return None

    def _build(self, op: str, steps: list[Step], made: set[Tensor]) -> Step | None:
        root = steps[0]
        core = next(
            (s for s in steps if "Conv" in s.op or "MatMul" in s.op or s.op == "Gemm"), root
        )
        inputs: list[Tensor | None] = []
        for tensor in core.inputs:
            inside = self._producer[tensor].reads if tensor in made else [tensor]
            inputs.append(next((t for t in inside if t and not t.constant), inside[0]))
        outer = [t for step in steps for t in step.reads if t not in made]
        if core is root and "MatMul" not in op:
            inputs = []
        inputs += [t for t in dict.fromkeys(outer) if t not in inputs and not t.constant]
        fused = Step(op, core.node, inputs, root.outputs)
        if op == "Conv":  # the factor or bias goes into the weights
            weight = core.input(1)
            if weight is None or not weight.constant:
                return None
            fused.index = core.index
            if root.op != "Add":
                inputs[1] = derive(weight, self._log)
        return fused

    def _quantized(self, root: Step) -> Step | None:
        core = self._producer.get(root.input(0)) if root.op == "QuantizeLinear" else None
        if core is None or core.op not in _QUANTIZED or self._uses[core.outputs[0]] != 1:
            return None
        floats = [t for t in core.reads if t.dtype and t.dtype.is_floating_point()]
        sources = {t: self._producer.get(t) for t in floats}
        raw = {t: s.input(0) for t, s in sources.items() if s and s.op == "DequantizeLinear"}
        if not raw or any(t not in raw and not t.constant for t in floats):
            return None
        inputs = [t and raw.get(t, t) for t in core.inputs]
        fused = self._replace([root, core], Step(f"Q{core.op}", core.node, inputs, root.outputs))
        for tensor in raw:
            if not self._uses[tensor]:
                self._steps.pop(self._producer[tensor], None)
        return fused

    def _replace(self, steps: list[Step], fused: Step) -> Step:
        for step in steps:
            self._steps.pop(step, None)
            self._uses.subtract(step.reads)
        self._uses.update(fused.reads)
        return fused

    def _match_step(self, pattern: Any, step: Step | None, match: _Match) -> _Match | None:
        if step is None or step.op != pattern.func.id or len(step.outputs) != 1:
            return None
        either_way = step.op in ("Add", "Mul")
        for inputs in (step.inputs, step.inputs[::-1])[: 1 + either_way]:
            found: _Match | None = (match[0], [*match[1], step])
            for argument, tensor in zip(pattern.args, [*inputs, None, None]):
                found = found and self._match(argument, tensor, found)
            if found:
                return found
        return None

    def _match(self, pattern: Any, tensor: Tensor | None, match: _Match) -> _Match | None:
        if isinstance(pattern, ast.Call):
            return self._match_step(pattern, self._producer.get(tensor), match)
        if tensor is None:
            return None
        dims = tensor.fact.dims
        if pattern.id == "m":
            return match if dims is not None and len(dims) == 2 else None
        if pattern.id in "kvw":
            long = sum(dim != 1 for dim in dims or ())
            suits = pattern.id == "w" or long == (pattern.id == "v")
            return match if tensor.constant and suits else None
        if match[0].get(pattern.id, tensor) is not tensor:
            return None
        return match[0] | {pattern.id: tensor}, match[1]
