"""Rough estimates of a run's time and memory. They come from shapes, never from a clock."""

from __future__ import annotations

import math
from typing import Any, NamedTuple

import numpy as np
import onnx_ir as ir

from onnx_preflight.analysis import Origin, symbols_of
from onnx_preflight.sizes.input_constraints import InputConstraints, Sizes, size_at

# Seconds on one core, with ONNX Runtime's optimizations off.
_RUN = 2e-3
_NODE = 4e-6
_ELEMENT = 7e-10
_MULTIPLY = 2e-11
_TRANSFER = 2e-9  # of one byte of an input or output: drawn, sent, kept and compared
_PRODUCTS = ("MatMul", "Gemm", "Attention", "LSTM", "GRU", "RNN", "Conv", "DFT", "STFT")

_Shape = tuple[Any, ...]


class Cost(NamedTuple):
    seconds: float
    live_bytes: float
    input_bytes: float


class CostModel:
    """Counts every node once, in both branches, and frees each value after its last use."""

    def __init__(self, constraints: InputConstraints) -> None:
        self._constraints = constraints
        self._costs: dict[tuple[tuple[str, int], ...], Cost] = {}
        graph = constraints.model.graph
        nodes = list(graph.all_nodes())
        ports = {constraints.ports[name]: axes for name, axes in constraints.axes.items()}
        born = dict.fromkeys(ports, 0)
        born |= {value: step for step, node in enumerate(nodes) for value in node.outputs}
        last = {value: step for step, node in enumerate(nodes) for value in node.inputs}
        interface = {*ports, *graph.outputs}
        last |= dict.fromkeys(interface, len(nodes))

        self._fixed_seconds = _RUN + _NODE * len(nodes)
        self._work: dict[_Shape, float] = {}  # seconds for each element of a shape
        self._shapes: dict[_Shape, int] = {}
        rows = []
        for value, step in born.items():
            fact = constraints.fact(value)
            # A value of unknown rank counts as one length that depends on data.
            shape = ports.get(value, (None,) if fact.dims is None else fact.dims)
            width = (
                8 if fact.dtype in (None, ir.DataType.STRING) else math.ceil(fact.dtype.itemsize)
            )
            self._add(shape, _ELEMENT + (_TRANSFER * width if value in interface else 0))
            index = self._shapes.setdefault(shape, len(self._shapes))
            rows.append((index, width, step, max(last.get(value, 0), step) + 1))
        self._values = np.array(rows, np.int64).reshape(-1, 4).T
        self._steps, self._inputs = len(nodes) + 2, len(ports)
        for node in nodes:
            if any(word in node.op_type for word in _PRODUCTS):
                self._add_product(node)

    def at(self, sizes: Sizes) -> Cost:
        key = tuple(sizes.items())
        if key not in self._costs:
            self._costs[key] = self._estimate(self._constraints.with_twins(sizes))
        return self._costs[key]

    def _estimate(self, sizes: Sizes) -> Cost:
        dims = {dim for shape in self._work for dim in shape}
        known = {d: sizes[d] if isinstance(d, str) else size_at([d], sizes) for d in dims}
        counts = {}
        for shape in self._work:
            unknown = [dim for dim in shape if known[dim] is None]
            counts[shape] = math.prod(float(known[d] or 0) for d in shape if d not in unknown)
            counts[shape] *= max((_guessed(dim, sizes) for dim in unknown), default=1)
        seconds = sum(counts[shape] * each for shape, each in self._work.items())
        shape_of, width, born, freed = self._values
        size = np.array([counts[shape] for shape in self._shapes])[shape_of] * width
        change = np.bincount(born, size, self._steps) - np.bincount(freed, size, self._steps)
        peak, inputs = change.cumsum().max(), size[: self._inputs].sum()
        return Cost(self._fixed_seconds + seconds, peak, inputs)

    def _add(self, shape: _Shape, seconds: float) -> None:
        self._work[shape] = self._work.get(shape, 0) + seconds

    def _add_product(self, node: ir.Node) -> None:
        """The multiplications of a node that sums over an axis, and the reading of its weights."""
        data, weights, *_ = (*map(self._constraints.dims, node.inputs), None, None)
        result = self._constraints.dims(node.outputs[0])
        if not data or not result:
            return
        if "FT" in node.op_type:
            self._add(result, 150 * _ELEMENT)
        elif weights and node.op_type == "ConvTranspose":
            self._add((*data, *weights[1:]), _MULTIPLY)
        elif weights and "Conv" in node.op_type:
            self._add((*result, *weights[1:]), _MULTIPLY)
        elif weights and "Attention" in node.op_type:
            self._add((*result, data[-2] if len(data) > 1 else 1), 2 * _MULTIPLY)
        else:
            self._add((*result, data[-1]), _MULTIPLY)
        self._add(weights or (), _ELEMENT * 0.6)


def _guessed(dim: Any, sizes: Sizes) -> float:
    """A length that depends on data may well exceed the inputs' dims, as frames do tokens."""
    longest = max(sizes.values(), default=0)
    guess = 16 + 4 * longest
    unknown = {
        symbol.name: min(longest if symbol.origin is Origin.CAPPED else guess, symbol.hi)
        for symbol in symbols_of([dim])
    }
    size = size_at([dim], unknown | sizes)
    return float(guess if size is None else max(size, 0))
