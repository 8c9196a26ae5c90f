"""`simplify`: `rewrite` for a caller who holds a ModelProto, or wants one."""

from __future__ import annotations

import inspect
import os
import re
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NoReturn

import onnx
import onnx_ir as ir
from onnx.external_data_helper import load_external_data_for_tensor, uses_external_data

from onnx_preflight import storage
from onnx_preflight.analysis import ModelSource
from onnx_preflight.errors import InputError, PreflightError
from onnx_preflight.presets import Weights
from onnx_preflight.remarks import emit
from onnx_preflight.workflow import rewrite

_FILE_KEYWORDS = ("output", "single_file", "external_data", "data_file", "shard_size")
_KEYWORDS = {
    name: parameter.default
    for name, parameter in inspect.signature(rewrite).parameters.items()
    if name not in ("source", *_FILE_KEYWORDS)
}
# What to do in place of each keyword of onnxslim and onnxsim.
_PEER_KEYWORDS = {
    "check_n model_check": "drop it, since the result is verified unless you give verify=False",
    "input_shapes overwrite_input_shapes": (
        'pin each dynamic axis, as in dims={"x:0": 1, "x:2": 64} or dims={"batch": 1}'
    ),
    "test_input_shapes": 'give ranges, as in dims={"x:2": (32, 640)}',
    "input_data model_check_inputs": 'give samples, as in inputs={"x": array} or inputs=["x.npy"]',
    "check_rtol check_atol": "drop it, since the bits must be the same",
    "unused_output": 'name the outputs to keep, as in outputs=["logits"]',
    "skip_constant_folding": 'give skip=["fold-constants"]',
    "no_shape_infer skip_shape_inference": 'give skip=["repair-shapes"]',
    "perform_optimization skip_optimizations skipped_optimizers": (
        'name the passes to leave out, as in skip=["simplify-graph"]'
    ),
    "skip_fuse_bn skip_fusion_patterns": "drop it, since nothing is fused",
    "size_threshold tensor_size_threshold": 'limit what folding adds, as in max_growth="1MiB"',
    "mutable_initializer": "drop it, since such inputs stay unless you give freeze_defaults=True",
    "dynamic_input_shape": "drop it, since dynamic dims stay dynamic",
    "include_subgraph": "drop it, since subgraphs are simplified too",
    "custom_lib": 'give custom_ops=["ops.so"]',
    "providers": 'name one, as in provider="CUDA"',
    "target_opset_version": 'name the runtime that needs a lower opset, as in target="ort-1.16"',
    "dtype": "convert with another tool, and measure the copy with pf.compare",
    "output_model output_path": "to write a file, use pf.rewrite(source, output)",
    "save_as_external_data": "use pf.rewrite(source, output, external_data=True)",
    "verbose": "to see each decision, call it inside `with pf.collect_remarks() as remarks`",
}


def simplify(model: ModelSource, *misplaced: NoReturn, **keywords: Any) -> onnx.ModelProto:
    """A new, verified model with all its weights in it. The argument is not changed.

    Args:
        model: A `ModelProto`, an `ir.Model`, or the path of a model.
        misplaced: Refused, with what to write in place of another tool's second argument.
        keywords: Those of `rewrite`, but for the ones that lay out files.

    Raises:
        InputError: The model or a keyword cannot be used.
        VerificationError: The results differ or could not be compared.
        BudgetError: The model cannot be made to fit.
    """
    if misplaced:
        raise InputError(
            "simplify takes one model and then only keywords. To write a file, use "
            "pf.rewrite(source, output); a count of checks is not needed"
        )
    _refuse_files(model, keywords)
    _refuse_foreign_keywords(keywords)
    with tempfile.TemporaryDirectory(prefix="onnx-preflight-") as folder:
        original, result = Path(folder, "model.onnx"), Path(folder, "simplified.onnx")
        with _in_the_callers_terms(original):
            source = model if isinstance(model, str | os.PathLike) else _write(model, original)
            # A budget must hold for the model as `onnx.save` writes it.
            single_file = keywords.get("budget") is not None
            report = rewrite(source, result, single_file=single_file, **keywords)
        for remark in report.remarks:
            if remark.pass_name != "save":  # those are about files that the caller never sees
                emit(remark)  # the caller gets no report, so a warning must reach the log
        return _read(result)


def _refuse_files(model: ModelSource, keywords: dict[str, Any]) -> None:
    needs_files = [f"{name}=" for name in _FILE_KEYWORDS if name in keywords]
    if keywords.get("weights") == Weights.PREPACKED.value:
        needs_files.append("prepacked weights")
    if isinstance(model, str | os.PathLike) and os.path.isdir(model):
        needs_files.append("a folder")
    if needs_files:
        raise InputError(
            f"simplify returns one model and writes no file; for {needs_files[0]}, use pf.rewrite"
        )


def _refuse_foreign_keywords(keywords: dict[str, Any]) -> None:
    advice = {name: text for names, text in _PEER_KEYWORDS.items() for name in names.split()}
    otherwise = f"drop it, or choose from {', '.join(_KEYWORDS)}"
    faults = [
        f"simplify takes no {name}=; {advice.get(name, otherwise)}"
        for name in keywords
        if name not in _KEYWORDS
    ]
    # onnxslim has an `inputs` too, which cuts the graph. With verify=False it would go unnoticed.
    samples = keywords.get("inputs")
    faults += [
        f"there is no file {name}, and inputs= gives samples to verify on; to start the graph at "
        "an inner value, use onnx.utils.extract_model"
        for name in (samples if isinstance(samples, list | tuple) else [samples])
        if isinstance(name, str) and not os.path.exists(name)
    ][:1]
    if faults:
        raise InputError(". ".join(faults))


def _write(model: object, path: Path) -> Path:
    if isinstance(model, onnx.ModelProto):
        storage.save_proto(model, path)
    elif isinstance(model, ir.Model):
        storage.save(model, path)
    else:
        raise InputError(
            f"simplify takes a ModelProto, an ir.Model or a path, not {type(model).__name__}; "
            "onnx.load reads an open file, and onnx.load_from_string reads bytes"
        )
    return path


def _read(path: Path) -> onnx.ModelProto:
    """`onnx.load` would leave the weights of a subgraph inside a function in their file."""
    proto = onnx.load(path, load_external_data=False)
    for tensor in filter(uses_external_data, storage.tensors_in(proto)):
        load_external_data_for_tensor(tensor, os.fspath(path.parent))
        tensor.ClearField("data_location")
        tensor.ClearField("external_data")
    return proto


@contextmanager
def _in_the_callers_terms(copy: Path) -> Iterator[None]:
    """Keep our copy of the model out of an error, and give the keyword for each flag in it."""
    try:
        yield
    except PreflightError as error:
        message = str(error).replace(os.fspath(copy), "the model")
        flags = dict.fromkeys(re.findall(r"(?<![\w-])--[a-z][a-z-]*", message))
        if known := [f"{flag} is {keyword}" for flag in flags if (keyword := _keyword_for(flag))]:
            message = f"{message.rstrip('.')}. In Python, {', '.join(known)}."
        error.args = (message,)
        raise


def _keyword_for(flag: str) -> str | None:
    if flag == "--no-verify":
        return "verify=False"
    name = "dims" if flag == "--dim" else flag.removeprefix("--").replace("-", "_")
    if name not in _KEYWORDS:
        return None
    return f"{name}=True" if _KEYWORDS[name] is False else f"{name}="
