"""The two models, loaded to run side by side although their names and types may differ."""

from __future__ import annotations

from collections.abc import Sequence
from functools import cached_property

import numpy as np
import onnx_ir as ir

from onnx_preflight.analysis import Analysis, ModelSource, analyze
from onnx_preflight.errors import InputError
from onnx_preflight.graph import callable_inputs
from onnx_preflight.runtime import Feed, RunError, Runtime
from onnx_preflight.verification import ModelUnderTest, Tracer, rounded_values, seed_alike


class ModelPair:
    """A and B in one worker. A model that computes in fp16 rounds after every op, as a device does.

    Attributes:
        inputs: B's input for each of A's that it takes, by the name in A.
        outputs: The name in B of each output that both have, by its name in A.
    """

    def __init__(self, a: ModelSource, b: ModelSource, runtime: Runtime) -> None:
        self.runtime = runtime
        runtime.start_worker()
        self.a, self.b = ModelUnderTest(a, runtime), ModelUnderTest(b, runtime)
        ours, theirs = self.a.model, self.b.model
        self.inputs = _paired(callable_inputs(ours), callable_inputs(theirs))
        for port in callable_inputs(theirs):
            if port not in self.inputs.values() and not port.is_initializer():
                raise InputError(
                    f"B needs an input {port.name} that A does not have; compare B with the "
                    "model that it was made from"
                )
        outputs = _paired(ours.graph.outputs, theirs.graph.outputs)
        self.outputs = {name: str(port.name) for name, port in outputs.items()}
        if not self.outputs:
            raise InputError(
                "the models have no output in common; compare B with the model that it was "
                "made from"
            )
        seed_alike(self.a, self.b, runtime.settings.seed)
        for tested in (self.a, self.b):
            tested.rounds_every_op = not tested.opaque and bool(rounded_values(tested.inlined))

    def load(self, tested: ModelUnderTest) -> None:
        try:
            tested.load()
        except RunError as error:
            side = "A" if tested is self.a else "B"
            raise RunError(f"ONNX Runtime cannot load {side}: {error}", error.kind) from None

    def feed_for_b(self, feed: Feed) -> Feed:
        """A's feed under B's names and in B's types."""
        return {
            str(port.name): _as_type(feed[name], port.dtype)
            for name, port in self.inputs.items()
            if name in feed
        }

    @cached_property
    def tracer_a(self) -> Tracer:
        return Tracer(self.a, self.a.inlined_copy())

    @cached_property
    def tracer_b(self) -> Tracer:
        return Tracer(self.b, self.b.inlined_copy())


class Axes:
    """Which axes of a model's values have a fixed length, and so may hold channels or classes."""

    def __init__(self, model: ir.Model) -> None:
        self._facts: Analysis = analyze(model).as_declared()

    def is_fixed(self, value: ir.Value, axis: int) -> bool:
        """True also if nothing is known of the value's shape."""
        shapes = [s for s in (self._facts[value].dims, value.shape) if s is not None]
        return not shapes or any(axis < len(s) and isinstance(s[axis], int) for s in shapes)

    def of_channels(self, value: ir.Value, shape: Sequence[int]) -> list[int]:
        """The second axis and the last, as far as they qualify."""
        axes = sorted({min(1, len(shape) - 1), len(shape) - 1}) if shape else []
        return [axis for axis in axes if shape[axis] > 1 and self.is_fixed(value, axis)]


def _paired(ours: Sequence[ir.Value], theirs: Sequence[ir.Value]) -> dict[str, ir.Value]:
    """By name. The rest go by position, if both models have as many left."""
    named = {port.name: port for port in theirs}
    pairs = {str(port.name): named[port.name] for port in ours if port.name in named}
    left_a = [str(p.name) for p in ours if p.name not in pairs and not p.is_initializer()]
    left_b = [p for p in theirs if p.name not in pairs and not p.is_initializer()]
    if len(left_a) == len(left_b):
        pairs |= zip(left_a, left_b)
    return {str(port.name): pairs[str(port.name)] for port in ours if port.name in pairs}


def _as_type(data: object, dtype: ir.DataType | None) -> object:
    if isinstance(data, list):
        return [_as_type(element, dtype) for element in data]
    if not isinstance(data, np.ndarray) or dtype is None or data.dtype == dtype.numpy():
        return data
    if data.dtype.kind == "f" and not dtype.is_floating_point():
        raise InputError(
            f"B takes {dtype.numpy()} where A takes {data.dtype}, and the scale between them is "
            "not known; convert the model again with float inputs"
        )
    with np.errstate(over="ignore"):  # a device would get the infinity too
        return data.astype(dtype.numpy())
