"""A model loaded in the target, and how its results compare with ONNX Runtime's."""

from __future__ import annotations

from pathlib import Path

import numpy as np
import onnx_ir as ir

from onnx_preflight import storage
from onnx_preflight.runtime import DrivenRuntime, Feed
from onnx_preflight.targets import Target
from onnx_preflight.verification.compare import Gap, Grade, Tolerance, compare_runs, is_float


class TargetSession:
    """Runs one model at a time in a target.

    Attributes:
        title: The target and its backend, as in a sentence.
        unread: The outputs that the driver could not read, and so were not compared.
    """

    def __init__(
        self, target: Target, backend: str, runtime: DrivenRuntime, tolerance: Tolerance
    ) -> None:
        self.target, self.title, self.runtime = target, target.title_of(backend), runtime
        self._tolerance = tolerance
        self.unread: set[str] = set()

    def load(self, model: ir.Model, file: Path | None = None) -> None:
        """Load a model from its file, or else from a copy."""
        if file is None or not str(file).isprintable():  # some runtimes need a UTF-8 path
            file = self.runtime.scratch / "model.onnx"
            storage.save(model, file, single_file=self.target.single_file)
        inputs = [str(value.name) for value in model.graph.inputs if not value.is_initializer()]
        self.runtime.drive(file, inputs, [str(value.name) for value in model.graph.outputs])

    def gap(self, feed: Feed, expected: Feed) -> Gap | None:
        """How the results differ from the expected ones, or None if only by rounding."""
        results = self.runtime.run(feed)
        for name, like in expected.items():
            if results[name] is None and like is not None:
                self.unread.add(name)
                continue
            result = self._widened(results[name], like)
            gap = compare_runs({name: like}, {name: result}, self._tolerance)
            # Every kernel of another runtime rounds differently, so the grade NEAR passes.
            if gap.grade is Grade.APART and not self._is_approximation(gap, like):
                return gap
        return None

    def _is_approximation(self, gap: Gap, like: object) -> bool:
        rounds = isinstance(like, np.ndarray) and is_float(like) and not self._tolerance.given
        return rounds and gap.share <= self.target.precision

    def _widened(self, result: object, like: object) -> object:
        """A runtime that has fewer types than ONNX gives its results in those that it has."""
        if not isinstance(result, np.ndarray) or not isinstance(like, np.ndarray):
            return result
        if self.target.int32 and (is_float(result) == is_float(like) or not result.size):
            return result.astype(like.dtype)
        return result
