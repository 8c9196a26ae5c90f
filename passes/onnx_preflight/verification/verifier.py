"""The entry point: observe two models, and report the verdict."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from contextlib import ExitStack, suppress
from dataclasses import replace

import onnx_ir as ir

from onnx_preflight.analysis import ModelSource
from onnx_preflight.conditions import Condition, InputValues
from onnx_preflight.dims import DimSpecs, dim_labels
from onnx_preflight.errors import InputError, PreflightError
from onnx_preflight.folders import verifies_folders
from onnx_preflight.runtime import Libraries, MachineError, Runtime
from onnx_preflight.targets import target_named
from onnx_preflight.value_ranges import RangeSpecs
from onnx_preflight.verification.head_start import head_start
from onnx_preflight.verification.in_target import with_target_verdict
from onnx_preflight.verification.inputs import Inputs
from onnx_preflight.verification.observer import Observer
from onnx_preflight.verification.options import VerifyOptions
from onnx_preflight.verification.report import Verification
from onnx_preflight.verification.runs import (
    Comparison,
    EarlyTrials,
    ModelUnderTest,
    is_ort_file,
    restrict_alike,
    seed_original,
)
from onnx_preflight.verification.verdict import Observations, report_on


@verifies_folders
def verify(
    a: ModelSource,
    b: ModelSource,
    *,
    dims: DimSpecs = None,
    inputs: Inputs = None,
    range: RangeSpecs = None,
    rtol: float | None = None,
    atol: float | None = None,
    seed: int = 0,
    exact: bool = False,
    provider: str | None = None,
    custom_ops: Libraries = None,
    time_limit: float | None = None,
    memory_limit: int | str | None = None,
    prove_only: bool = False,
    target: str | None = None,
    set: InputValues = None,
    freeze_defaults: bool = False,
    outputs: Iterable[str] | None = None,
) -> Verification:
    """Compare model B with the original A under ONNX Runtime, wherever A runs.

    Args:
        a: A path, an `ir.Model` or a `ModelProto`. Two folders give a `FolderReport`.
        b: Likewise. If it fixes dims that A leaves open, pin them in `dims`.
        dims: Pins and ranges for generated inputs, as `["N=1..512"]` or `{"N": (1, 512)}`.
        inputs: Samples to run in place of generated ones: .npz or .npy files, folders of them,
            `test_data_set_*` folders, arrays, or dicts of arrays.
        range: Bounds for generated values, as `["pixels=0..255"]` or `{"pixels": (0, 255)}`.
        rtol: With `atol`, `close` means `|a - b| <= atol + rtol * |a|`. Both default by dtype.
        atol: See `rtol`.
        seed: Decides the generated values and the seeds of random ops.
        exact: Call any change of bits `different`.
        provider: An execution provider, such as `CUDA`. The default is the CPU.
        custom_ops: Paths of custom-op libraries.
        time_limit: Seconds for one run.
        memory_limit: Bytes for the worker process, or text such as `4GiB`.
        prove_only: Run nothing, and pass only a full proof.
        target: A runtime, such as `openvino`, in which B also runs, against A under ONNX Runtime.
        set: Compare only where these inputs have these values, such as `{"sr": 16000}`. B need
            not have them.
        freeze_defaults: Compare only where no initializer is overridden.
        outputs: Compare only these outputs or inner values, or parts such as `logits[:, -1:]`.

    Raises:
        InputError: A model, sample or argument cannot be used. A verdict is never an exception.
    """
    options = VerifyOptions(
        dims=dims,
        condition=Condition.parse(set, freeze_defaults, outputs),
        inputs=inputs,
        range=range,
        rtol=rtol,
        atol=atol,
        seed=seed,
        exact=exact,
        provider=provider,
        custom_ops=custom_ops,
        time_limit=time_limit,
        memory_limit=memory_limit,
        prove_only=prove_only,
    )
    runtime = None if target is None else target_named(target)
    report = verify_with(a, b, options)
    return report if runtime is None else with_target_verdict(report, a, b, runtime, options)


def verify_with(a: ModelSource, b: ModelSource, options: VerifyOptions) -> Verification:
    """`verify`, with its keywords in one object."""
    with Verifier(a, options) as verifier:
        return verifier.verify(b)


class Verifier:
    """A verification in two steps, so that the runtime can load A while B is being made.

    Entering the `with` block reads A. Call `verify` once, inside it.

    Args:
        loaded: A's graph and size, which spares reading its file again. Nobody else may edit it.
    """

    def __init__(
        self, a: ModelSource, options: VerifyOptions, loaded: tuple[ir.Model, int] | None = None
    ) -> None:
        self._source, self._options, self._loaded = a, options, loaded
        self._runtime, self._tolerance = Runtime(options.settings), options.tolerance
        if options.prove_only and options.inputs is not None:
            raise InputError("--prove-only runs nothing, so it takes no --inputs; drop one of them")
        self._cleanup = ExitStack()
        self._wait_for_a: Callable[[], None] | None = None
        self._early_trials: EarlyTrials = {}
        self._a: ModelUnderTest | Observations  # the latter says why A cannot be used

    def __enter__(self) -> Verifier:
        with ExitStack() as cleanup:
            try:
                cleanup.enter_context(self._runtime)
                self._a = self._no_graph_to_prove(self._source) or self._start()
            except MachineError as error:
                self._a = Observations(obstacle=str(error))
            self._cleanup = cleanup.pop_all()
        return self

    def __exit__(self, *_: object) -> None:
        self._cleanup.close()

    def run_a_ahead(self) -> None:
        """Start A's runs, for a caller who is about to spend a while making B."""
        if isinstance(self._a, ModelUnderTest):
            # The search meets the same error again, and reports it.
            with suppress(PreflightError):
                runs = head_start(self._a, self._options, self._early_trials)
                self._wait_for_a = self._cleanup.enter_context(runs)

    def verify(self, b: ModelSource) -> Verification:
        try:
            seen = self._no_graph_to_prove(b) or self._observe(b)
        except MachineError as error:
            seen = Observations(obstacle=str(error))
        return report_on(seen, exact=self._options.exact, seed=self._options.seed)

    def _start(self) -> ModelUnderTest:
        a = ModelUnderTest(self._source, self._runtime, self._loaded)
        if self._options.prove_only:
            return a
        if a.path and self._runtime.ahead.start_for(a.size):
            seed_original(a, self._options.seed)
            a.load_ahead()
        else:
            self._runtime.start_worker()
        return a

    def _no_graph_to_prove(self, source: ModelSource) -> Observations | None:
        if self._options.prove_only and is_ort_file(source):
            return Observations(obstacle="a .ort file has no graph to prove; drop --prove-only")
        return None

    def _observe(self, source: ModelSource) -> Observations:
        if isinstance(self._a, Observations):
            return self._a
        a, b = self._a, ModelUnderTest(source, self._runtime)
        condition = restrict_alike(a, b, self._options.condition)
        comparison = Comparison(a, b, self._tolerance, self._options.exact)
        if not condition:
            comparison.early = self._early_trials
        seen = Observer(comparison, self._options, self._wait_for_a).observe()
        return replace(seen, condition=str(condition) or None, labels=dim_labels(a.model))
