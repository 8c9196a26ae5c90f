"""A model with fixed inputs and chosen outputs, made without the passes, so as to check them."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial

import numpy as np
import onnx_ir as ir
from numpy.typing import NDArray

from onnx_preflight.conditions import (
    Condition,
    choose_output,
    fix_inputs,
    output_candidates,
    parts_taken,
    same_value,
    settable_inputs,
)
from onnx_preflight.copies import snapshot
from onnx_preflight.errors import InputError
from onnx_preflight.pieces import select_outputs
from onnx_preflight.runtime import Feed, Results
from onnx_preflight.verification.inputs import Inputs, Sample, read_samples


@dataclass(frozen=True)
class Restriction:
    """What a condition makes of one model.

    Attributes:
        whole: The model as it was given.
        model: A copy with constants for the fixed inputs, and only the chosen outputs.
        feed: The values of the inputs that are set.
        frozen: The defaults that are no longer inputs.
    """

    whole: ir.Model
    model: ir.Model
    feed: Mapping[str, NDArray[np.generic]]
    frozen: Mapping[str, ir.TensorProtocol]

    @property
    def has_new_outputs(self) -> bool:
        """Whether a part or an inner value is chosen, which the whole model does not give."""
        given = {value.name for value in self.whole.graph.outputs}
        return any(
            name not in given or parts_taken(self.model, name) != parts_taken(self.whole, name)
            for name in (str(value.name) for value in self.model.graph.outputs)
        )

    def chosen(self, results: Results) -> Results:
        """Of the whole model's results, those that count."""
        if self.model is self.whole:
            return results
        names = {value.name for value in self.model.graph.outputs}
        return ((name, value) for name, value in results if name in names)

    def samples(self, inputs: Inputs) -> tuple[list[Sample], int]:
        """The user's samples without the fixed inputs, and how many had other values for them."""
        given = read_samples(inputs, self.whole, optional=self.feed)
        if not self.feed and not self.frozen:
            return given, 0
        clashes = [self._clash(sample.feed()) for sample in given]
        if given and all(clashes):
            raise InputError(
                f"{given[0].origin} has another value for {clashes[0]} than it is fixed at, and "
                "no sample fits; give one that does, or drop --inputs"
            )
        fitting = [sample for sample, clash in zip(given, clashes) if not clash]
        rest = [replace(sample, feed=partial(self._open_part, sample.feed)) for sample in fitting]
        return rest, len(given) - len(rest)

    def _clash(self, feed: Feed) -> str | None:
        """An input that the feed gives another value than it is fixed at."""
        for name, value in feed.items():
            if name in self.feed or name in self.frozen:
                fixed = self.feed[name] if name in self.feed else self.frozen[name].numpy()
                if not isinstance(value, np.ndarray) or not same_value(value, fixed):
                    return name
        return None

    def _open_part(self, read: Callable[[], Feed]) -> Feed:
        fixed = {*self.feed, *self.frozen}
        return {name: value for name, value in read().items() if name not in fixed}


def restrict(whole: ir.Model, condition: Condition) -> Restriction:
    """Raises InputError if the model lacks an input or output that the condition names."""
    if not condition:
        return Restriction(whole, whole, {}, {})
    model = snapshot(whole)
    graph = model.graph
    feed, frozen = fix_inputs(model, condition.values), {}
    for name, port in settable_inputs(model).items():
        if condition.freeze_defaults and port.is_initializer() and port.const_value is not None:
            frozen[name] = port.const_value
            graph.inputs.remove(port)
    if condition.outputs:
        select_outputs(model, condition.outputs)
    return Restriction(whole, model, feed, frozen)


def still_open(condition: Condition, model: ir.Model, done: ir.Model) -> Condition:
    """The part of a condition that is still to be applied to this model, to match `done`."""
    inputs = settable_inputs(model)
    has_defaults = any(value.is_initializer() for value in inputs.values())
    return replace(
        condition,
        values={name: value for name, value in condition.values.items() if name in inputs},
        freeze_defaults=condition.freeze_defaults and has_defaults,
        outputs=_open_outputs(condition.outputs or (), model, done),
    )


def _open_outputs(specs: Sequence[str], model: ir.Model, done: ir.Model) -> tuple[str, ...] | None:
    """None if the model has just these outputs, or lacks one."""
    wanted, names = [], {str(value.name) for value in done.graph.outputs}
    candidates = output_candidates(model)
    for spec in specs:
        name = choose_output(spec, names).name
        if name not in candidates:
            return None
        ours, theirs = parts_taken(model, name), parts_taken(done, name)
        wanted.append(spec if theirs != ours and theirs.startswith(ours) else name)
    is_done = wanted == [value.name for value in model.graph.outputs]
    return None if is_done or not wanted else tuple(wanted)
