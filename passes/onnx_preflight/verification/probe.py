"""Run one model in the worker, for reports that want the runtime's own answer."""

from __future__ import annotations

from collections.abc import Mapping

from onnx_preflight.analysis import ModelSource
from onnx_preflight.dims import DimRange
from onnx_preflight.runtime import Libraries, Mode, RunError, Runtime, Settings
from onnx_preflight.sizes import InputConstraints
from onnx_preflight.verification.inputs import InputGenerator, InputSearch, Recipe, Sample
from onnx_preflight.verification.runs import ModelUnderTest


class Probe:
    """One model in a worker process, on generated inputs. Use it in a `with` block.

    Sizes are keyed as in `dims.input_axes`. A dim that is left out gets any size that runs.
    The model is a path, an `ir.Model` or a `ModelProto`, and the keywords are as in `verify`.
    """

    def __init__(
        self,
        model: ModelSource,
        *,
        provider: str | None = None,
        custom_ops: Libraries = None,
        time_limit: float | None = None,
        memory_limit: int | str | None = None,
        seed: int = 0,
    ) -> None:
        self._source = model
        self._runtime = Runtime(Settings(provider, custom_ops, time_limit, memory_limit, seed))

    def __enter__(self) -> Probe:
        self._runtime.__enter__()
        try:
            self._runtime.start_worker()
            self._tested = ModelUnderTest(self._source, self._runtime)
            self._constraints = InputConstraints(self._tested.inlined)
            self._generator = InputGenerator(self._constraints, self._runtime.settings.seed)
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

    def peak_bytes(self, sizes: Mapping[str, int]) -> int:
        """Peak RSS above the bare worker, with default options, through the load and three runs.

        Raises:
            RunError: The model does not run at these sizes.
        """
        self._tested.load()
        feed = self._generator.feed(self._find(sizes))
        self._runtime.stop_worker()
        self._runtime.load(self._tested.file(), Mode.DEFAULT)
        return self._runtime.measure(feed)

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
