"""The outputs that ONNX Runtime makes: packed weights, and the .ort format."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

from onnx_preflight import runtime
from onnx_preflight.errors import InputError
from onnx_preflight.storage.access import PRIVATE_FILE
from onnx_preflight.storage.protos import Tokens, external_entries, root_cause, tensors_in
from onnx_preflight.storage.reading import parse
from onnx_preflight.storage.tensors import SourceFile
from onnx_preflight.storage.writing.data_file import PackedForm, PackedWeights


def pack_weights(model: Path, scratch: Path, libraries: Sequence[str]) -> PackedWeights:
    """The packed forms that a default session makes of a model's weights, left beside `scratch`.

    Only those are taken from the model that ONNX Runtime saves. Its fused graph rounds
    differently, and a default session fuses our graph into the same one again.
    """
    data = scratch.with_name(f"{scratch.name}.data")
    for file in (scratch, data):
        file.touch(PRIVATE_FILE)
    with _runtime_errors():
        runtime.save_prepacked(model, scratch, data.name, libraries)
    if not data.exists() or not data.stat().st_size:
        return {}
    source = SourceFile(data)
    found: dict[str | None, dict[str, PackedForm]] = {}
    for tensor in tensors_in(parse(scratch, Tokens())):
        for entry, text in external_entries(tensor).items():
            if entry.startswith("prepacked"):
                form = PackedForm.parse(text, source)
                found.setdefault(tensor.name, {})[form.key] = form
    # Sorted, so that the same input gives the same bytes.
    return {name: [forms[key] for key in sorted(forms)] for name, forms in found.items()}


def convert_to_ort(model: Path, target: Path, libraries: Sequence[str]) -> None:
    target.touch(PRIVATE_FILE)
    with _runtime_errors():
        runtime.save_as_ort(model, target, libraries)


@contextmanager
def _runtime_errors() -> Iterator[None]:
    try:
        yield
    except runtime.SaveError as error:
        raise InputError(
            f"ONNX Runtime could not load and save the model ({root_cause(error)}); "
            "give --custom-ops LIBRARY if it needs one, "
            "or write a .onnx file without --weights prepacked"
        ) from None
