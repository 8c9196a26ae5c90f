"""Run one model in the worker, for reports that want the runtime's own answer."""

from __future__ import annotations

from collections.abc import Mapping
from typing import NamedTuple

from onnx_preflight.analysis import ModelSource
from onnx_preflight.dims import DimRange
from onnx_preflight.runtime import RunError, Runtime, Settings
from onnx_preflight.value_ranges import ValueRange
from onnx_preflight.verification.inputs import InputGenerator, InputSearch, Recipe, Sample
from onnx_preflight.verification.runs import ModelUnderTest


class Measurement(NamedTuple):
    """A session with default options, through its load and three runs.

    Attributes:
        peak_bytes: The peak RSS above the bare worker with its inputs.
        input_bytes: Those inputs.
        seconds: The time of the fastest run.
    """

    peak_bytes: int
    input_bytes: int
    seconds: float


class Probe:
    """One model in a worker process, on generated inputs. Use it in a `with` block.

    Sizes are keyed as in `dims.input_axes`. A dim that is left out gets any size that runs.
    The model is a path, an `ir.Model` or a `ModelProto`.
    """

    def __init__(
        self,
        model: ModelSource,
        settings: Settings | None = None,
        value_ranges: Mapping[str, ValueRange] | None = None,
    ) -> None:
        self._source, self._value_ranges = model, value_ranges
        self._runtime = Runtime(settings or Settings())

    def __enter__(self) -> Probe:
        self._runtime.__enter__()
        try:
            self._runtime.start_worker()
            self._tested = ModelUnderTest(self._source, self._runtime)
            self._constraints = self._tested.constraints
            seed = self._runtime.settings.seed
            self._generator = InputGenerator(self._constraints, seed, self._value_ranges)
        except BaseException:
            self.__exit__()
            raise
        return self

    def __exit__(self, *_: object) -> None:
        self._runtime.__exit__()

    def error_at(self, sizes: Mapping[str, int]) -> str | None:
        """Why the model rejects these sizes whatever values we try, or None if it runs.

        Raises:
            RunError: There is no answer: the model does not load, or a limit was reached.
        """
        self._tested.load()
        try:
            self._find(sizes)
        except RunError as error:
            if error.kind.is_limit:
                raise
            return str(error)
        return None

    def measure(self, sizes: Mapping[str, int]) -> Measurement:
        """Run the model as an app would, in a new worker.

        Raises:
            RunError: The model does not run at these sizes.
        """
        self._tested.load()
        feed = self._generator.feed(self._find(sizes))
        peak_bytes, seconds = self._runtime.measure(self._tested.file(), feed)
        input_bytes = sum(getattr(value, "nbytes", 0) for value in feed.values())
        return Measurement(peak_bytes, input_bytes, seconds)

    def _find(self, sizes: Mapping[str, int]) -> Recipe:
        def attempt(sample: Sample, time_limit: float | None) -> float:
            self._tested.run(sample.feed(), time_limit=time_limit)
            return 1

        pins = {name: DimRange(size, size, pinned=True) for name, size in sizes.items()}
        search = InputSearch(self._generator, self._constraints, pins, self._runtime, attempt)
        if recipe := search.first():
            return recipe
        assert search.error is not None
        raise search.error
