"""What ONNX Runtime's reuse of buffers costs a model, for a pass to ask.

The runtime keeps a dead buffer for a later node whose result it knows to have the same shape. So
the more shapes it knows, the more it can hold: a U-Net keeps each temporary of its encoder for its
decoder. Nothing here believes a dim name or a range. Open dims are tried at sizes of our own.
"""

from __future__ import annotations

import math
from collections.abc import Hashable, Iterable, Iterator, Mapping
from dataclasses import dataclass

import onnx_ir as ir

from onnx_preflight.analysis import Analysis, Int, Origin, Symbol, evaluate, symbols_of
from onnx_preflight.memory.ort import Options, Session, note_known_shapes
from onnx_preflight.memory.ort.known_shapes import is_known
from onnx_preflight.memory.program import Block, KnownShape, Tensor, build_program, byte_count
from onnx_preflight.memory.tensor_sizes import TensorSizes

# A loss is large if it is both this share of the peak and this many bytes.
_LARGE_SHARE = 0.07
_LARGE_BYTES = 8 << 20
_SMALL_TENSOR = 1 / 256  # of the largest one
_TRIAL_LENGTHS = [8**power for power in range(2, 9)]
_HUGE_BYTES = 256 << 20

# What the runtime knows of each value's shape, by the value's name.
KnownShapes = Mapping[str, KnownShape | None]


def known_shapes(model: ir.Model, facts: Analysis) -> KnownShapes:
    """What the runtime knows even with optimization off."""
    return shapes_in(program_as_known(model, facts))


def program_as_known(model: ir.Model, facts: Analysis) -> Block:
    program = build_program(model, facts)
    note_known_shapes(program, facts, folds=False)
    return program


def shapes_in(program: Block) -> KnownShapes:
    return {tensor.name: tensor.known for tensor in _tensors(program)}


@dataclass(frozen=True)
class Loss:
    """The peak with more shapes known and with fewer, at the trial where they differ most."""

    peak_bytes: int
    lower_peak_bytes: int

    @property
    def bytes(self) -> int:
        return self.peak_bytes - self.lower_peak_bytes

    @property
    def share(self) -> float:
        return self.bytes / self.lower_peak_bytes


class BufferReuse:
    """One model's peak under different knowledge of its shapes.

    Attributes:
        program: The model, with the shapes that the runtime knows now.
        known: Those shapes.
        large: The results that are large enough to matter.
    """

    def __init__(self, model: ir.Model, facts: Analysis) -> None:
        self._model, self._facts = model, facts
        self.program = program_as_known(model, facts)
        self.known = shapes_in(self.program)
        results = [t for block in self.program.walk() for s in block.steps for t in s.outputs]
        self._trials = _trials(facts, results)
        self.large: set[Tensor] = set()
        for sizes in self._trials:
            least = max(map(sizes.bytes, results)) * _SMALL_TENSOR
            self.large.update(tensor for tensor in results if sizes.bytes(tensor) >= least)

    def large_loss(self, fewer: KnownShapes) -> Loss | None:
        """What it costs to know the present shapes and not only `fewer`, if that is much.

        A value that is not in `fewer` keeps its present shape.
        """
        fewer = {**self.known, **fewer}
        reusable = (tensor for tensor in self.large if is_known(self.known[tensor.name]))
        if all(fewer[tensor.name] == self.known[tensor.name] for tensor in reusable):
            return None
        losses = []
        for options in Options:
            now, then = self._session(self.known, options), self._session(fewer, options)
            for sizes in self._trials:
                if now.pattern_bytes(sizes) > then.pattern_bytes(sizes):
                    losses.append(Loss(now.memory(sizes).peak_bytes, then.memory(sizes).peak_bytes))
        large = [x for x in losses if x.share >= _LARGE_SHARE and x.bytes >= _LARGE_BYTES]
        return max(large, key=lambda loss: loss.share, default=None)

    def _session(self, known: KnownShapes, options: Options) -> Session:
        program = build_program(self._model, self._facts)
        for tensor in _tensors(program):
            tensor.known = known[tensor.name]
        return Session(program, options)


class _TrialSizes(TensorSizes):
    """Every open dim at one length, as far as its bounds allow. Every branch counts as taken."""

    def __init__(self, facts: Analysis, length: int) -> None:
        self._length = length
        super().__init__(facts, self._lengths(symbols_of(facts.input_dims.values())))
        self._trial_shapes: dict[tuple[Int, ...] | None, tuple[int, ...] | None] = {None: None}
        self._trial_bytes: dict[Hashable, int] = {}

    def runs(self, body: Block) -> bool:
        return True

    def shape(self, tensor: Tensor) -> tuple[int, ...] | None:
        dims = tensor.fact.dims
        if dims not in self._trial_shapes:
            # A size that was too long to write down has a symbol, which only these sizes resolve.
            is_capped = any(symbol.origin is Origin.CAPPED for symbol in symbols_of(tensor.dims))
            resolved = self.concrete[tensor.value].dims if is_capped else None
            self._trial_shapes[dims] = tuple(map(self._length_of, resolved or tensor.dims))
        return self._trial_shapes[dims]

    def bytes(self, tensor: Tensor) -> int:
        kind = tensor.fact.dims, tensor.dtype
        if (size := self._trial_bytes.get(kind)) is None:
            shape = self.shape(tensor)
            size = 0 if shape is None else byte_count(math.prod(shape), tensor.dtype) or 0
            self._trial_bytes[kind] = size
        return size

    def _length_of(self, dim: Int) -> int:
        try:
            return max(evaluate(dim, self._lengths(symbols_of([dim]))), 0)
        except ArithmeticError:
            return 0

    def _lengths(self, symbols: Iterable[Symbol]) -> dict[str, int]:
        return {symbol.name: min(max(self._length, symbol.lo), symbol.hi) for symbol in symbols}


def _trials(facts: Analysis, results: list[Tensor]) -> list[_TrialSizes]:
    """The first length that makes a result huge, and the one before. A static model has one trial.

    The largest tensors differ between the two, since attention's scores grow faster than the rest.
    """
    samples = {(tensor.dims, tensor.dtype): tensor for tensor in results}.values()
    is_open = any(tensor.fact.count is None for tensor in samples)
    trials = []
    for length in _TRIAL_LENGTHS if is_open else _TRIAL_LENGTHS[:1]:
        trials.append(_TrialSizes(facts, length))
        if max(map(trials[-1].bytes, samples), default=0) >= _HUGE_BYTES:
            break
    return [sizes for sizes in trials[-2:] if sum(map(sizes.bytes, results)) >= _LARGE_BYTES]


def _tensors(program: Block) -> Iterator[Tensor]:
    for block in program.walk():
        yield from block.inputs
        yield from block.weights
        for step in block.steps:
            yield from step.outputs
