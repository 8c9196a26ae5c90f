"""The default order of the passes."""

from __future__ import annotations

import enum
from collections.abc import Iterable

import onnx_ir as ir

from onnx_preflight.dims import DimSpecs, parse_dims
from onnx_preflight.errors import InputError
from onnx_preflight.pass_errors import surfacing_errors
from onnx_preflight.rewrites import (
    GuardedFoldConstantsPass,
    LazyWeightsPass,
    PinDimsPass,
    PrecastWeightsPass,
    RepairShapesPass,
    ReplaceSliceSentinelsPass,
    RewritePass,
    SimplifyShapesPass,
)

_ORDER: tuple[type[RewritePass], ...] = (
    PinDimsPass,
    GuardedFoldConstantsPass,
    ReplaceSliceSentinelsPass,
    SimplifyShapesPass,
    PrecastWeightsPass,
    LazyWeightsPass,
    RepairShapesPass,
)
_MAX_STEPS = 8


class Weights(enum.Enum):
    """What to do with 16-bit weights behind Casts."""

    PRECAST = "precast"
    PREPACKED = "prepacked"
    LAZY = "lazy"
    KEEP = "keep"

    @classmethod
    def named(cls, name: str) -> Weights:
        try:
            return cls(name)
        except ValueError:
            choices = ", ".join(strategy.value for strategy in cls)
            raise InputError(
                f"there is no weights strategy {name}; choose from {choices}"
            ) from None


_WEIGHTS_PASS: dict[Weights, type[RewritePass]] = {
    Weights.PRECAST: PrecastWeightsPass,
    Weights.PREPACKED: PrecastWeightsPass,
    Weights.LAZY: LazyWeightsPass,
}


class _Pipeline(ir.passes.PassManager):
    def call(self, model: ir.Model) -> ir.passes.PassResult:
        with surfacing_errors():
            return super().call(model)


def pipeline(
    *,
    passes: Iterable[str] | None = None,
    skip: Iterable[str] = (),
    weights: str = "precast",
    dims: DimSpecs = None,
) -> ir.passes.PassManager:
    """Our passes, repeated until none changes the model.

    Args:
        passes: Run only these, in this order. Names are as in `--passes`, or class names.
        skip: Leave these out.
        weights: `precast`, `lazy` or `keep`. `prepacked` is `precast` until the model is saved.
        dims: Pins, such as `{"batch": 1}`. They apply whichever passes are chosen.
    """
    strategy = Weights.named(weights)
    chosen = _default_passes(strategy) if passes is None else _passes_named(passes)
    skipped = _passes_named(skip)
    ranges = parse_dims(dims)

    steps: list[ir.passes.PassBase] = []
    if PinDimsPass not in skipped and any(bounds.pinned for _, bounds in ranges):
        steps.append(PinDimsPass(ranges))
    steps += [kind() for kind in chosen if kind is not PinDimsPass and kind not in skipped]
    # A pass manager needs a pass, and without pins this one does nothing.
    return _Pipeline(steps or [PinDimsPass(None)], steps=_MAX_STEPS)


def _default_passes(strategy: Weights) -> list[type[RewritePass]]:
    other_strategies = set(_WEIGHTS_PASS.values()) - {_WEIGHTS_PASS.get(strategy)}
    return [kind for kind in _ORDER if kind not in other_strategies]


def _passes_named(names: Iterable[str]) -> list[type[RewritePass]]:
    known = {_bare(name): kind for kind in _ORDER for name in (kind.name, kind.__name__)}
    found = []
    for name in names.split(",") if isinstance(names, str) else names:
        if _bare(name) not in known:
            choices = ", ".join(kind.name for kind in _ORDER)
            raise InputError(f"there is no pass {name}; choose from {choices}")
        found.append(known[_bare(name)])
    return found


def _bare(name: str) -> str:
    """What `pin-dims`, `pin_dims` and `PinDimsPass` have in common."""
    return name.strip().lower().replace("-", "").replace("_", "").removesuffix("pass")
