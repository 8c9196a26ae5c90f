"""Which of the dims, inputs and outputs that a caller names go to which model."""

from __future__ import annotations

from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import onnx_ir as ir

from onnx_preflight import storage
from onnx_preflight.conditions import Condition, choose_output, output_candidates, settable_inputs
from onnx_preflight.dims import DimRange, dim_names, find_dim, parse_dims
from onnx_preflight.errors import InputError
from onnx_preflight.folders.listing import FolderListing
from onnx_preflight.value_ranges import ValueRange, parse_value_ranges

Keywords = dict[str, Any]  # of `rewrite`, `check` or `verify`


@dataclass
class _Named:
    """The keywords that name parts of a model."""

    dims: list[tuple[str, DimRange]]
    values: Mapping[str, object]
    outputs: tuple[str, ...]
    ranges: Mapping[str, ValueRange]

    def within(self, model: ir.Model) -> _Named:
        inputs = settable_inputs(model)
        outputs = output_candidates(model)
        return _Named(
            [(name, size) for name, size in self.dims if _has_dims(model, name, size)],
            {name: value for name, value in self.values.items() if name in inputs},
            tuple(spec for spec in self.outputs if choose_output(spec, outputs).name in outputs),
            {name: ends for name, ends in self.ranges.items() if name in inputs},
        )

    def descriptions(self) -> list[str]:
        return [
            *(f"dim {' and '.join(_dims_in(name, size))}" for name, size in self.dims),
            *(f"input {name}" for name in (*self.values, *self.ranges)),
            *(f"output {name}" for name in self.outputs),
        ]

    def keywords(self) -> Keywords:
        given = {
            "dims": self.dims,
            "set": self.values,
            "outputs": self.outputs,
            "range": self.ranges,
        }
        return {key: value for key, value in given.items() if value}


def keywords_by_model(listing: FolderListing, keywords: Keywords) -> dict[str, Keywords]:
    """Each model's keywords, without the names that it lacks. Raises if no model has one."""
    common = dict(keywords)
    condition = Condition.parse(common.pop("set", None), outputs=common.pop("outputs", None))
    sizes, ranges = (
        parse_dims(common.pop("dims", None)),
        parse_value_ranges(common.pop("range", None)),
    )
    named = _Named(sizes, condition.values, condition.outputs or (), ranges)

    found: dict[str, _Named] = {}
    known_dims: list[str] = []
    for name in listing.models if named.keywords() else ():
        with suppress(InputError):  # reported when the model is run
            model = storage.load(listing.folder / name)
            found[name] = named.within(model)
            known_dims += dim_names(model)

    present = {text for own in found.values() for text in own.descriptions()}
    for text in named.descriptions() if found else ():
        if text not in present:
            dims = ", ".join(dict.fromkeys(known_dims)) or "all fixed"
            hint = f"their dims are {dims}" if text.startswith("dim") else "check its spelling"
            raise InputError(f"no model in {listing.folder} has the {text}; {hint}")
    return {name: common | found.get(name, named).keywords() for name in listing.models}


def _dims_in(name: str, size: DimRange) -> list[str]:
    terms = () if size.equals is None else size.equals.terms
    return [name, *(other for other, _ in terms)]


def _has_dims(model: ir.Model, name: str, size: DimRange) -> bool:
    try:
        found, *_ = [find_dim(model, dim) for dim in _dims_in(name, size)]
    except InputError:
        return False
    # `input_ids:1` is open in a first-step decoder, and fixed at 1 in the one beside it.
    return isinstance(found, str) or (size.equals is None and found in size)
