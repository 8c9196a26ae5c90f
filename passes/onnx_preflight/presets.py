"""The default order of the passes."""

from __future__ import annotations

import enum
from collections.abc import Iterable, Iterator
from contextlib import nullcontext

import onnx_ir as ir

from onnx_preflight.analysis import Analysis
from onnx_preflight.conditions import Condition, InputValues
from onnx_preflight.copies import inlined
from onnx_preflight.dims import DimSpecs, parse_dims
from onnx_preflight.errors import InputError
from onnx_preflight.memory import known_shapes
from onnx_preflight.pass_errors import surfacing_errors
from onnx_preflight.rewrites import (
    MAX_ROUNDS,
    TARGET_PASSES,
    FreezeDefaultsPass,
    GuardedFoldConstantsPass,
    HideSizesPass,
    HoistSlicesPass,
    KeepOutputsPass,
    LazyWeightsPass,
    LiftConstantsPass,
    LowerVersionsPass,
    MergeWeightsPass,
    PassContext,
    PinDimsPass,
    PrecastWeightsPass,
    RemoveUnusedPass,
    RepairNodesPass,
    RepairShapesPass,
    ReplaceSliceSentinelsPass,
    RewritePass,
    SetInputsPass,
    SimplifyGraphPass,
    SimplifyShapesPass,
    SplitSequencesPass,
    StripPass,
    TargetPass,
    grouped_operands,
    run_passes,
)
from onnx_preflight.targets import Target, target_named

_ORDER: tuple[type[RewritePass], ...] = (
    PinDimsPass,
    RepairNodesPass,
    RemoveUnusedPass,
    LiftConstantsPass,
    GuardedFoldConstantsPass,
    SplitSequencesPass,
    ReplaceSliceSentinelsPass,
    SimplifyShapesPass,
    SimplifyGraphPass,
    PrecastWeightsPass,
    MergeWeightsPass,
    LazyWeightsPass,
    RepairShapesPass,
    HideSizesPass,
)
_ON_REQUEST: tuple[type[RewritePass], ...] = (
    SetInputsPass,
    FreezeDefaultsPass,
    KeepOutputsPass,
    HoistSlicesPass,
    StripPass,
)
_NEED_ARGUMENTS = (PinDimsPass, SetInputsPass, KeepOutputsPass)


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
        # A target may limit a Concat's operands, which ungrouping would undo.
        has_target = any(isinstance(step, TargetPass) for step in self.passes)
        with surfacing_errors(), nullcontext() if has_target else grouped_operands(model):
            context = PassContext(model)
            if any(isinstance(step, HideSizesPass) for step in self.passes):
                flat = inlined(model)  # the runtime plans its memory after inlining
                facts = context.facts if flat is model else Analysis(flat)
                context.original_shapes = known_shapes(flat, facts)
                context.frozen_nodes()  # found now, while the model is as it was analyzed
            return run_passes(context, self.passes, self.steps)


def pipeline(
    *,
    passes: Iterable[str] | None = None,
    skip: Iterable[str] = (),
    weights: str = "precast",
    dims: DimSpecs = None,
    target: str | None = None,
    set: InputValues = None,
    freeze_defaults: bool = False,
    outputs: Iterable[str] | None = None,
    strip: bool = False,
    fold_floats: bool = False,
    max_growth: int | str | None = None,
    merge_tied: bool = False,
) -> ir.passes.PassManager:
    """Our passes, repeated until none changes the model.

    Args:
        passes: Run only these, in this order. Names are as in `--passes`, or class names.
        skip: Leave these out.
        weights: `precast`, `lazy` or `keep`. `prepacked` is `precast` until the model is saved.
        dims: Pins, such as `{"batch": 1}`. They apply whichever passes are chosen.
        target: A runtime, such as `tract`. The passes that mend its hazards run after the others.
        set: Values that take the place of inputs, such as `{"sr": 16000}`. Like the next three,
            this applies first, whichever passes are chosen.
        freeze_defaults: Make overridable initializers constant.
        outputs: Keep only these outputs or inner values, or parts such as `logits[:, -1:]`.
        strip: Drop doc strings and exporter traces.
        fold_floats: Also fold float math whose bits depend on the kernel, with ONNX Runtime's.
        max_growth: The most that folding may add to the model, such as `2MiB`. By default
            64 KiB, and more where that saves much memory at load.
        merge_tied: Store a tied embedding once. Not for a model that will be quantized.
    """
    strategy = Weights.named(weights)
    chosen = _default_passes(strategy) if passes is None else _passes_named(passes)
    skipped = _passes_named(skip)
    ranges = parse_dims(dims)

    has_folding_options = fold_floats or max_growth is not None
    if has_folding_options and GuardedFoldConstantsPass not in {*chosen} - {*skipped}:
        raise InputError(
            "--fold-floats and --max-growth are options of fold-constants; let that pass run too"
        )

    if merge_tied and MergeWeightsPass not in {*chosen} - {*skipped}:
        raise InputError("--merge-tied is an option of merge-weights; let that pass run too")

    condition = Condition.parse(set, freeze_defaults, outputs)
    requested = _requested(condition, strip)
    if passes is None and any(spec.endswith("]") for spec in condition.outputs or ()):
        # After Ifs are folded, and before a Slice's end is read from the whole tensor.
        chosen.insert(chosen.index(ReplaceSliceSentinelsPass), HoistSlicesPass)
    steps: list[ir.passes.PassBase] = [step for step in requested if type(step) not in skipped]
    if PinDimsPass not in skipped and any(bounds.pinned for _, bounds in ranges):
        steps.append(PinDimsPass(ranges))
    runtime = None if target is None else target_named(target)
    if runtime is not None:
        wanted = {hazard.rewrite for hazard in runtime.hazards}
        chosen += [kind for kind in TARGET_PASSES if kind.name in wanted and kind not in chosen]
        if runtime.release is not None and LowerVersionsPass not in chosen:
            chosen.append(LowerVersionsPass)
        if not runtime.takes_shapes:
            skipped.append(HideSizesPass)
    steps += [
        MergeWeightsPass(tied=merge_tied)
        if kind is MergeWeightsPass
        else _instance(kind, runtime, ranges, fold_floats, max_growth)
        for kind in chosen
        if kind not in _NEED_ARGUMENTS and kind not in skipped
    ]
    # A pass manager needs a pass, and without pins this one does nothing.
    return _Pipeline(steps or [PinDimsPass(None)], steps=MAX_ROUNDS)


def _requested(condition: Condition, strip: bool) -> Iterator[RewritePass]:
    if condition.outputs:  # first, so that no value is refused for the sake of a dropped output
        yield KeepOutputsPass(condition.outputs)
    if condition.values:
        yield SetInputsPass(condition.values)
    if condition.freeze_defaults:
        yield FreezeDefaultsPass()
    if strip:
        yield StripPass()


def _instance(
    kind: type[RewritePass],
    target: Target | None,
    dims: DimSpecs,
    fold_floats: bool,
    max_growth: int | str | None,
) -> RewritePass:
    if kind is GuardedFoldConstantsPass:
        return GuardedFoldConstantsPass(max_growth, fold_floats=fold_floats)
    if kind is RepairShapesPass and target is not None:
        return RepairShapesPass(complete=target.takes_shapes)
    if kind is HideSizesPass:
        is_pinned = any(bounds.pinned for _, bounds in parse_dims(dims))
        return HideSizesPass(keep_static=is_pinned or (target is not None and target.static_shapes))
    if kind is LowerVersionsPass:
        if target is None or target.release is None:
            raise InputError(f"the pass {kind.name} needs a --target such as ort-1.20 or web")
        return LowerVersionsPass(target.release)
    if not issubclass(kind, TargetPass):
        return kind()
    if target is None:
        raise InputError(f"the pass {kind.name} mends a target's hazards; give --target too")
    return kind(target, dims)


def _default_passes(strategy: Weights) -> list[type[RewritePass]]:
    other_strategies = set(_WEIGHTS_PASS.values()) - {_WEIGHTS_PASS.get(strategy)}
    return [kind for kind in _ORDER if kind not in other_strategies]


def _passes_named(names: Iterable[str]) -> list[type[RewritePass]]:
    kinds: list[type[RewritePass]] = [*_ORDER, *_ON_REQUEST, *TARGET_PASSES, LowerVersionsPass]
    known = {_bare(name): kind for kind in kinds for name in (kind.name, kind.__name__)}
    found = []
    for name in names.split(",") if isinstance(names, str) else names:
        if _bare(name) not in known:
            choices = ", ".join(kind.name for kind in kinds)
            raise InputError(f"there is no pass {name}; choose from {choices}")
        found.append(known[_bare(name)])
    return found


def _bare(name: str) -> str:
    """What `pin-dims`, `pin_dims` and `PinDimsPass` have in common."""
    return name.strip().lower().replace("-", "").replace("_", "").removesuffix("pass")
