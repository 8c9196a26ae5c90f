"""Inputs for one run, and how the user's samples become such."""

from __future__ import annotations

import os
from collections.abc import Callable, Container, Iterable, Mapping
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import onnx_ir as ir
from numpy.typing import NDArray

from onnx_preflight.dims import input_axes
from onnx_preflight.errors import InputError
from onnx_preflight.graph import callable_inputs
from onnx_preflight.runtime import Feed
from onnx_preflight.verification.inputs.fitting import (
    describe,
    describe_inputs,
    fitted,
    is_sequence,
)
from onnx_preflight.verification.inputs.sample_files import UNNAMED, read_arrays, sample_paths

_One = str | os.PathLike[str] | Mapping[str, Any] | NDArray[Any]
Inputs = _One | Iterable[_One] | None

_Reader = Callable[[], Mapping[str, Any]]


@dataclass(frozen=True, eq=False)
class Sample:
    """One input to both models. `feed` makes or reads it anew, so that none stays in memory."""

    dims: dict[str, int]
    feed: Callable[[], Feed]
    origin: str | None = None  # set for the user's own
    recipe: str | None = None  # set for generated ones; the same recipe gives the same feed
    resized: Callable[[dict[str, int]], Sample] | None = None  # set for generated ones
    cost: float = 0.0  # the seconds that the original takes on it, as estimated without a clock
    unused: tuple[str, ...] = ()  # the user's arrays that are no input
    is_extreme: bool = False  # whether its values were made very large, to provoke an overflow

    def agrees_with(self, sizes: Mapping[str, int]) -> bool:
        """Whether those of these dims that the sample has are of these sizes."""
        return all(self.dims.get(name, size) == size for name, size in sizes.items())


def read_samples(inputs: Inputs, model: ir.Model, optional: Container[str] = ()) -> list[Sample]:
    """The user's samples, each fitted to the model's inputs. They may lack `optional`."""
    required = [
        str(port.name)
        for port in callable_inputs(model)
        if not (port.is_initializer() or isinstance(port.type, ir.OptionalType))
        and port.name not in optional
    ]
    readers: list[tuple[str, _Reader]] = []
    for index, entry in enumerate(_entries(inputs)):
        if isinstance(entry, Mapping):
            readers.append((f"inputs[{index}]", partial(dict, entry)))
        elif isinstance(entry, str | os.PathLike):
            paths = sample_paths(Path(entry), required)
            readers += [(str(path), partial(read_arrays, path, model)) for path in paths]
        elif hasattr(entry, "__array__"):
            readers.append((f"inputs[{index}]", partial(dict, {UNNAMED: entry})))
        else:
            raise InputError("inputs must be paths, arrays, or dicts from input names to arrays")
    return [_sample(origin, read, model, required) for origin, read in readers]


def unused_note(samples: Iterable[Sample]) -> str | None:
    """What to tell the user of arrays that are no input, since a name may be misspelt."""
    names = dict.fromkeys(name for sample in samples for name in sample.unused)
    return f"ignored arrays that are no input: {', '.join(names)}" if names else None


def _entries(inputs: Any) -> Iterable[Any]:
    is_one = isinstance(inputs, str | os.PathLike | Mapping) or hasattr(inputs, "__array__")
    return [inputs] if is_one else inputs or ()


def _sample(origin: str, read: _Reader, model: ir.Model, required: list[str]) -> Sample:
    ports = {str(value.name): value for value in callable_inputs(model)}

    def named() -> Mapping[str, Any]:
        given = read()
        if len(given) == len(required) == 1 and given.keys().isdisjoint(ports):
            return dict(zip(required, given.values()))  # it can only be meant for this input
        return given

    given = named()
    unused = tuple(str(name) for name in given if name not in ports)
    for name in required:
        if given.get(name) is None:
            raise InputError(f"{origin} {_lack(name, unused)}; {describe_inputs(model)}")
    sizes = _sizes(_feed(origin, given, ports), model)
    return Sample(sizes, lambda: _feed(origin, named(), ports), origin, unused=unused)


def _lack(name: str, unused: tuple[str, ...]) -> str:
    if UNNAMED in unused:
        return "does not name its arrays, as np.savez(path, name=array, ...) or a dict does"
    return f"lacks the input {name}" + (f", and has {', '.join(unused)}" if unused else "")


def _feed(origin: str, given: Mapping[str, Any], ports: Mapping[str, ir.Value]) -> Feed:
    feed: Feed = {}
    for name, port in ports.items():
        value = given.get(name)
        if value is not None and is_sequence(port):
            if np.isscalar(value) or getattr(value, "ndim", None) == 0:
                raise InputError(f"{origin}: {name} is a scalar; expected {describe(port)}")
            feed[name] = [fitted(origin, element, port) for element in value]
        elif value is not None:
            feed[name] = fitted(origin, value, port)
        elif isinstance(port.type, ir.OptionalType):
            feed[name] = None
    return feed


def _sizes(feed: Feed, model: ir.Model) -> dict[str, int]:
    sizes: dict[str, int] = {}
    for port in model.graph.inputs:
        if isinstance(array := feed.get(str(port.name)), np.ndarray):
            for axis, size in zip(input_axes(port) or (), array.shape):
                if isinstance(axis, str):
                    sizes.setdefault(axis, size)
    return sizes
