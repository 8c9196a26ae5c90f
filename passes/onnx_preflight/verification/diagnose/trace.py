"""The fingerprints of all values in one run of a model."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import onnx_ir as ir
from numpy.typing import NDArray

from onnx_preflight.runtime import Feed
from onnx_preflight.verification.diagnose.fingerprint import Fingerprint, fingerprint
from onnx_preflight.verification.tracing import StepwiseRun, Tracer, as_array

# Sees each computed value, and may return an array to go on with in its place.
ValueHook = Callable[[ir.Value, Any, Fingerprint], NDArray[Any] | None]


class Trace:
    """Runs a model at once. `taken` and `failures` are those of the `StepwiseRun`.

    Attributes:
        prints: The fingerprint of each value that was fed or computed, in that order.
    """

    def __init__(
        self,
        tracer: Tracer,
        feed: Feed,
        time_limit: float | None = None,
        hook: ValueHook | None = None,
    ) -> None:
        self._run = run = StepwiseRun(tracer, feed, time_limit)
        self._constants: dict[ir.Value, Fingerprint] = {}
        self.model, self.taken, self.failures = tracer.model, run.taken, run.failures
        self.prints = {value: fingerprint(data) for value, data in run.fed.items()}
        for value, data in run:
            self.prints[value] = fingerprint(data)
            if hook and (other := hook(value, data, self.prints[value])) is not None:
                run.replace(value, other)
                self.prints[value] = fingerprint(other)

    def digests(self) -> set[bytes]:
        return {found.digest for found in self.prints.values()}

    def print_of(self, value: ir.Value) -> Fingerprint | None:
        """Also for constants, which are read on demand. None if the value was never computed."""
        if value not in self.prints and value not in self._constants:
            if (tensor := self._run.constant(value)) is None:
                return None
            self._constants[value] = fingerprint(as_array(tensor))
        return self.prints.get(value) or self._constants[value]
