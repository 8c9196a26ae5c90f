"""The default order of the passes."""

from __future__ import annotations

from collections.abc import Iterable

import onnx_ir as ir

from onnx_preflight.dims import DimSpecs, parse_dims
from onnx_preflight.errors import InputError
from onnx_preflight.rewrites.fold_constants import GuardedFoldConstantsPass
from onnx_preflight.rewrites.lazy_weights import LazyWeightsPass
from onnx_preflight.rewrites.pin_dims import PinDimsPass
from onnx_preflight.rewrites.precast_weights import PrecastWeightsPass
from onnx_preflight.rewrites.repair_shapes import RepairShapesPass
from onnx_preflight.rewrites.simplify_shapes import SimplifyShapesPass
from onnx_preflight.rewrites.slice_sentinels import ReplaceSliceSentinelsPass
from onnx_preflight.rewrites.support.base import RewritePass

_ORDER: tuple[type[RewritePass], ...] = (
    PinDimsPass,
    GuardedFoldConstantsPass,
    ReplaceSliceSentinelsPass,
    SimplifyShapesPass,
    PrecastWeightsPass,
    LazyWeightsPass,
    RepairShapesPass,
)
_WEIGHTS: dict[str, type[RewritePass] | None] = {
    "precast": PrecastWeightsPass,
    "prepacked": PrecastWeightsPass,
    "lazy": LazyWeightsPass,
    "keep": None,
}
_MAX_STEPS = 8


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
    if weights not in _WEIGHTS:
        raise InputError(
            f"there is no weights strategy {weights}; choose from {', '.join(_WEIGHTS)}"
        )
    unused = set(_WEIGHTS.values()) - {_WEIGHTS[weights]}
    chosen = [kind for kind in _ORDER if kind not in unused] if passes is None else _named(passes)
    skipped, wanted = _named(skip), parse_dims(dims)
    steps: list[ir.passes.PassBase] = [k() for k in chosen if k not in (PinDimsPass, *skipped)]
    # A pass manager needs a pass, and without pins this one does nothing.
    if (any(r.pinned for _, r in wanted) and PinDimsPass not in skipped) or not steps:
        steps.insert(0, PinDimsPass(None if PinDimsPass in skipped else wanted))
    return ir.passes.PassManager(steps, steps=_MAX_STEPS)


def _named(names: Iterable[str]) -> list[type[RewritePass]]:
    def bare(name: str) -> str:
        return name.strip().lower().replace("-", "").replace("_", "").removesuffix("pass")

    known = {bare(name): kind for kind in _ORDER for name in (kind.name, kind.__name__)}
    names = names.split(",") if isinstance(names, str) else list(names)
    for name in names:
        if bare(name) not in known:
            choices = ", ".join(kind.name for kind in _ORDER)
            raise InputError(f"there is no pass {name}; choose from {choices}")
    return [known[bare(name)] for name in names]
