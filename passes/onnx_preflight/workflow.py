"""File to file: load, run the passes, stage the result, verify it, publish it."""

from __future__ import annotations

import os
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

import onnx_ir as ir

from onnx_preflight import storage
from onnx_preflight.dims import DimSpecs, resolve_dims, store_dims
from onnx_preflight.errors import unwrapped
from onnx_preflight.graph import all_graphs
from onnx_preflight.presets import pipeline
from onnx_preflight.remarks import Remark, collect_remarks

if TYPE_CHECKING:
    from onnx_preflight.verification import Verification
    from onnx_preflight.verification.samples import Inputs

# The step, and for "writing" the bytes done and their total.
Progress = Callable[[str, int, int], None]


@dataclass
class RewriteReport:
    """What `rewrite` did.

    Attributes:
        passes: The names of the passes that ran, in order.
        verification: None if it was turned off.
        files: The model file and then its data file, or nothing if the result was not published.
        packed_for: The runtime and processor that the packed weights suit, if there are any.
    """

    weights: str
    passes: list[str]
    nodes_before: int
    bytes_before: int
    nodes_after: int = 0
    bytes_after: int = 0
    remarks: list[Remark] = field(default_factory=list)
    verification: Verification | None = None
    files: list[Path] = field(default_factory=list)
    packed_for: str | None = None

    def to_json(self) -> dict[str, Any]:
        return vars(self) | {
            "remarks": [remark.to_json() for remark in self.remarks],
            "verification": None if self.verification is None else self.verification.to_json(),
            "files": [os.fspath(path) for path in self.files],
        }


def rewrite(
    source: str | os.PathLike[str],
    output: str | os.PathLike[str],
    *,
    passes: Iterable[str] | None = None,
    skip: Iterable[str] = (),
    weights: str = "precast",
    single_file: bool = False,
    dims: DimSpecs = None,
    inputs: Inputs = None,
    verify: bool = True,
    progress: Progress | None = None,
    **run_options: Any,
) -> RewriteReport:
    """Rewrite a model file, and write the result only if it gives the same bits.

    Args:
        source: A binary or text model.
        output: Where the result goes. It may be `source`, or end in `.ort`.
        passes: The passes to run, by name, in place of the default ones.
        skip: Passes to leave out.
        weights: `precast`, `prepacked`, `lazy` or `keep`.
        single_file: Keep all weights in the model file.
        dims: Pins, which fix a dim, and ranges, which are stored and guide verification.
        inputs: Samples to verify on, in place of generated ones.
        verify: Whether to compare the two under ONNX Runtime before publishing.
        progress: Called with the name of the step, the bytes written and their total.
        **run_options: Those of `verify`, such as `seed` and `custom_ops`.

    Raises:
        InputError: A file or an argument cannot be used.
        VerificationError: The results differ or could not be compared, and nothing was written.
            Its `rewrite_report` has the remarks.
    """
    notify = progress or (lambda step, done, total: None)
    layout = {"single_file": single_file, "prepacked": weights == "prepacked"}
    storage.output_path(output, **layout)

    notify("loading", 0, 0)
    model, size = storage.load_with_size(source)
    ranges = resolve_dims(model, dims)
    manager = pipeline(passes=passes, skip=skip, weights=weights, dims=ranges)
    names = [getattr(step, "name", type(step).__name__) for step in manager.passes]
    report = RewriteReport(weights, list(dict.fromkeys(names)), _count_nodes(model), size)

    with collect_remarks() as report.remarks, unwrapped():
        notify("rewriting", 0, 0)
        store_dims(model, ranges)
        model = manager(model).model
        report.nodes_after = _count_nodes(model)
        with storage.staged(model, output, **layout, progress=partial(notify, "writing")) as staged:
            report.bytes_after, report.packed_for = staged.size, staged.packed_for
            if verify:
                notify("verifying", 0, 0)
                options = {"dims": ranges, "inputs": inputs, "exact": True, **run_options}
                _verify(source, staged.path, manager, report, options)
            notify("publishing", 0, 0)
            report.files = staged.publish()
    return report


def _verify(
    source: str | os.PathLike[str],
    staged: Path,
    manager: ir.passes.PassManager,
    report: RewriteReport,
    options: dict[str, Any],
) -> None:
    from onnx_preflight.verification import VerificationError, VerifyOptions, blame, verify

    report.verification = found = verify(source, staged, **options)
    if found.ok:
        return
    if found.verdict == "unverified":
        way_out = "To write it unverified, give --no-verify"
    elif culprit := blame(storage.load(source), manager, found, VerifyOptions(**options)):
        way_out = f"Rerun with --skip {culprit}, and please report this as a bug"
    else:
        way_out = "Try fewer passes with --passes, or --weights keep, and please report this"
    error = VerificationError(found, f"{str(found).rstrip('.')}. Nothing was written. {way_out}.")
    vars(error)["rewrite_report"] = report
    raise error


def _count_nodes(model: ir.Model) -> int:
    return sum(map(len, all_graphs(model)))
