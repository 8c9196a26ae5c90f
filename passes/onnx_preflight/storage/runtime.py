"""The outputs that ONNX Runtime makes: packed weights, and the .ort format."""

from __future__ import annotations

import os
import platform
from pathlib import Path

from onnx_preflight.errors import InputError
from onnx_preflight.storage import formats, wire
from onnx_preflight.storage.locations import external_entries
from onnx_preflight.storage.serializing import Packed
from onnx_preflight.storage.sources import Source, Span
from onnx_preflight.storage.validation import root_cause, tensors_in


def pack_weights(model: Path, scratch: Path) -> Packed:
    """The packed forms that a default session makes of a model's weights, left in `scratch`.

    Only those are taken from the model that ONNX Runtime saves. Its fused graph rounds
    differently, and a default session fuses our graph into the same one again.
    """
    data = scratch.with_name(f"{scratch.name}.data")
    entries = {
        "session.optimized_model_external_initializers_file_name": data.name,
        "session.optimized_model_external_initializers_min_size_in_bytes": "1024",
        "session.save_external_prepacked_constant_initializers": "1",
        "session.save_model_format": "ONNX",
    }
    _save_through_runtime(model, scratch, entries, optimize=True)
    packed: dict[str | None, dict[str, list[Span]]] = {}
    source = Source(data) if data.exists() else None
    for tensor in tensors_in(formats.parse(scratch, wire.Tokens())):
        for entry, text in external_entries(tensor).items():
            if source and entry.startswith("prepacked"):
                key, *buffers = text.split("|")  # each buffer is offset;length;checksum
                spans = [Span(source, int(b.split(";")[0]), int(b.split(";")[1])) for b in buffers]
                packed.setdefault(tensor.name, {})[key] = spans
    return {name: dict(sorted(forms.items())) for name, forms in packed.items()}


def describe() -> str:
    """What weights that are packed here are tied to."""
    import onnxruntime as ort

    return f"ONNX Runtime {ort.__version__} on this kind of {platform.machine()} CPU"


def convert_to_ort(model: Path, target: Path) -> None:
    """Write the same graph, with no fusion, in the format of ONNX Runtime's minimal builds."""
    entries = {"session.save_model_format": "ORT", "session.disable_prepacking": "1"}
    _save_through_runtime(model, target, entries, optimize=False)


def _save_through_runtime(
    model: Path, target: Path, entries: dict[str, str], *, optimize: bool
) -> None:
    import onnxruntime as ort

    options = ort.SessionOptions()
    options.log_severity_level = 4
    options.intra_op_num_threads = 1
    options.optimized_model_filepath = os.fspath(target)
    if not optimize:
        options.graph_optimization_level = ort.GraphOptimizationLevel.ORT_DISABLE_ALL
    for key, value in {**entries, "session.load_model_format": "ONNX"}.items():
        options.add_session_config_entry(key, value)
    try:
        ort.InferenceSession(os.fspath(model), options, ["CPUExecutionProvider"], enable_fallback=0)
    except Exception as error:  # ONNX Runtime's errors share no base class
        raise InputError(
            f"ONNX Runtime could not load and save the model ({root_cause(error)}); "
            "a .onnx output without --weights prepacked does not need it to"
        ) from None
