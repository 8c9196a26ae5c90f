"""Folding the nodes that work on constants: a region at once, or else node by node."""

from __future__ import annotations

from collections.abc import Sequence
from functools import cached_property

import numpy as np
import onnx_ir as ir
from numpy.typing import NDArray

from onnx_preflight.analysis import (
    ARITHMETIC,
    INTEGER_RANGES,
    MAX_LIVE_BYTES,
    MAX_READ_BYTES,
    MAX_STEP_BYTES,
    Evaluation,
    can_evaluate,
    evaluate_node,
    only_moves_data,
    work_limit,
)
from onnx_preflight.graph import is_op, stored_tensor
from onnx_preflight.rewrites.folding.growth import GrowthBudget, Price, too_much_growth
from onnx_preflight.rewrites.folding.regions import ConstantRegion, connected, size_in_bytes
from onnx_preflight.rewrites.folding.results import (
    WEIGHT_BYTES,
    as_array,
    can_store,
    disagreement_warning,
    is_integer_constant,
    is_proven,
    store,
    wrap_warning,
)
from onnx_preflight.rewrites.folding.runtime_kernels import is_float_math, run_in_runtime
from onnx_preflight.rewrites.support import PassContext
from onnx_preflight.storage import prefer_external_data
from onnx_preflight.targets import shields_weight
from onnx_preflight.units import show_bytes

_Array = NDArray[np.generic]

_MAX_MOVED_BYTES = 32 << 20  # of stored tensors whose results then stay in memory until the save
_TRIVIAL_BYTES = 16  # a copy of this much is no duplicate
_WORTH_A_WARNING = 256 << 20  # bytes at load
_KERNEL_DEPENDENT = "its bits depend on the kernel; --fold-floats folds it with ONNX Runtime's"
_READS_WEIGHT = "it reads a weight, which stays on disk"


class RegionFolder:
    """One round of folding regions.

    ONNX Runtime folds a region at load, and keeps every step until it is done. So a region is
    priced by its results alone, and may grow the model if that spares the runtime much more.
    """

    def __init__(self, context: PassContext, budget: GrowthBudget, fold_floats: bool) -> None:
        self._context = context
        self._budget = budget
        self._fold_floats = fold_floats
        self._moved_bytes = self._bytes_to_map = 0
        self._is_too_much_work = False
        self._failed: set[ir.Node] = set()
        self._shared: set[ir.Value] = set()

    def fold_all(self) -> None:
        regions = self._find_regions()
        # Fold all slow regions or none, so that a second run finds nothing more to fold.
        work = sum(region.work for region in regions)
        self._is_too_much_work = work > 0 and work > self._work_limit
        for region in regions:
            self._fold_best_part(region)

    @cached_property
    def _work_limit(self) -> int:
        return work_limit(self._context.model)

    # Finding the regions

    def _find_regions(self) -> list[ConstantRegion]:
        context = self._context
        steps: dict[ir.Node, None] = {}
        rest: dict[ir.Node, None] = {}  # nodes on constants that are left to the runtime
        for node in context.nodes():
            if len(node.outputs) != 1 or not node.inputs or shields_weight(node):
                continue
            sources = [v.producer() for v in node.inputs if v and not self._is_constant(v)]
            if any(source is None or source.graph is not node.graph for source in sources):
                continue
            if all(source in steps for source in sources) and self._is_step(node):
                steps[node] = None
            elif all(source in steps or source in rest for source in sources):
                rest[node] = None
        self._warn_of_costly_rest(list(rest))
        return connected(context, list(steps))

    def _is_constant(self, value: ir.Value) -> bool:
        context = self._context
        is_stored = stored_tensor(value, context.model) is not None
        return is_stored or is_integer_constant(context.facts[value])

    def _is_step(self, node: ir.Node) -> bool:
        """Whether to compute a node on constants. If not, a remark may say why."""
        context, facts = self._context, self._context.facts
        size = size_in_bytes(facts[node.outputs[0]])
        if size is None or is_proven(node, node.outputs[0], facts):
            return False
        if not (is_float_math(node, facts) or self._is_exact(node)):
            return False
        if exact := facts.unwrapped(node):
            # They are not numbers if only a later node showed the operands to be constant.
            if any(isinstance(number, int) for number in exact):
                context.left(node, disagreement_warning(facts, node, exact), warning=True)
            return False
        stored = (stored_tensor(value, context.model) for value in node.inputs)
        if not (can_evaluate(node) or self._fold_floats):
            context.left(node, _KERNEL_DEPENDENT)
        elif any(tensor is not None and tensor.nbytes > MAX_READ_BYTES for tensor in stored):
            context.left(node, _READS_WEIGHT)
        elif size > MAX_STEP_BYTES:
            context.left(node, f"its result of {show_bytes(size)} is too large to compute")
        else:
            return True
        return False

    def _is_exact(self, node: ir.Node) -> bool:
        """Whether a node only moves data, or does arithmetic in integers."""
        if not can_evaluate(node):
            return False
        if only_moves_data(node):
            return True
        values = filter(None, (*node.inputs, *node.outputs))
        is_integer = all(self._context.facts[value].dtype in INTEGER_RANGES for value in values)
        return is_integer and node.op_type in ARITHMETIC

    def _warn_of_costly_rest(self, nodes: Sequence[ir.Node]) -> None:
        """Say what it costs that a step such as Cos keeps the nodes behind it from being folded."""
        if self._fold_floats:
            return
        for rest in connected(self._context, nodes):
            if rest.held - sum(map(rest.size_of, rest.results)) < _WORTH_A_WARNING:
                continue
            first = rest.steps[0]
            if is_float_math(first, self._context.facts) and not can_evaluate(first):
                cost = f"ONNX Runtime will hold {show_bytes(rest.held)} at load for what follows"
                self._context.left(first, f"{cost}: {_KERNEL_DEPENDENT}", warning=True)

    # Choosing what to fold

    def _fold_best_part(self, region: ConstantRegion) -> None:
        """The whole, or else what comes before its largest result, and then any single step."""
        if len(region.steps) > 1 and not self._fold(region):
            largest = max(map(region.size_of, region.results), default=0)
            if self._failed.isdisjoint(region.steps):
                parts = region.parts(lambda step: region.size_of(step.outputs[0]) < largest)
            else:
                parts = region.parts(lambda step: step not in self._failed)
            for part in parts:
                if len(part.steps) > 1:
                    self._fold(part)
        for step in region.steps:
            is_left = step.graph is not None and step.inputs and step not in self._failed
            if is_left and all(map(self._is_constant, filter(None, step.inputs))):
                self._fold(ConstantRegion(self._context, [step]))

    def _fold(self, region: ConstantRegion) -> bool:
        """Fold all of a region or nothing of it, and say which."""
        context = self._context
        price, obstacle = self._price(region)
        obstacle = obstacle or self._limit_passed(region, price)
        if obstacle:
            if price.saves_at_load and price.held - price.size >= _WORTH_A_WARNING:
                cost = f"ONNX Runtime will hold {show_bytes(price.held)} at load to fold it"
                context.left(region.steps[-1], f"{obstacle}; {cost}", warning=True)
            elif len(region.steps) == 1 or price.saves_at_load:
                context.left(region.steps[-1], obstacle)
            return False
        if not all(can_store(context, value) for value in region.results):
            return False
        computed = self._compute(region)
        if computed is None:
            return False
        arrays, warnings = computed
        if price.saves_at_load or price.size > WEIGHT_BYTES:
            self._bytes_to_map += price.size
            if self._bytes_to_map > WEIGHT_BYTES:
                prefer_external_data(context.model)  # which the runtime maps, and does not copy
        if price.saves_at_load:
            sizes = f"{show_bytes(price.size)} are stored for {show_bytes(price.held)} at load"
            summary = {region.steps[-1]: f"folded a region of {len(region.steps)} nodes: {sizes}"}
        else:
            summary = {}
            self._moved_bytes += min(price.size, price.read)
        metadata = self._budget.spend(price)
        for step in reversed(region.steps):
            message = warnings.get(step) or summary.get(step, "folded")
            context.applied(step, message, warning=step in warnings)
            if step.outputs[0] in arrays:
                store(context, step.outputs[0], arrays[step.outputs[0]], metadata)
            else:
                context.edit.remove(step)
        return True

    def _price(self, region: ConstantRegion) -> tuple[Price, str | None]:
        """What a fold adds and frees, and why its operands must not be read or copied, if so."""
        model = self._context.model
        stored = {v: t for v in region.operands if (t := stored_tensor(v, model)) is not None}
        sizes = list(map(region.size_of, region.results))
        size, freed, duplicated = sum(sizes), {}, None
        for step in region.steps:
            # A formula such as sin(t) / t reads a table twice. The budget alone limits that.
            may_copy = self._fold_floats and not only_moves_data(step)
            for value in _data_operands(step):
                if value not in stored or stored[value].nbytes <= _TRIVIAL_BYTES or value in freed:
                    continue
                if not self._is_shared(value, region):
                    freed[value] = stored[value]
                elif size > _TRIVIAL_BYTES and not may_copy:
                    duplicated = value
        read = [tensor.nbytes for tensor in stored.values()]
        price = Price(region.steps, sizes, list(freed.values()), region.held, sum(read))
        if price.saves_at_load:
            return price, None
        if max(read, default=0) > WEIGHT_BYTES or self._moved_bytes > _MAX_MOVED_BYTES:
            return price, _READS_WEIGHT
        if duplicated is not None:
            return price, f"folding would duplicate {duplicated.name}, which has other users"
        return price, None

    def _is_shared(self, value: ir.Value, region: ConstantRegion) -> bool:
        if len(region.steps) > 1:
            return region.is_used_outside(value)
        # Remembered for the round, since `uses()` is slow on a value with many.
        if value not in self._shared and region.is_used_outside(value):
            self._shared.add(value)
        return value in self._shared

    def _limit_passed(self, region: ConstantRegion, price: Price) -> str | None:
        if not self._budget.allows(price):
            return too_much_growth(price.size)
        if region.work:
            # The sum over all rounds counts too: a step that fails is tried again in each.
            is_spent = self._context.folding_work + region.work > 2 * self._work_limit
            if self._is_too_much_work or is_spent:
                return "the model's constants would take too long to compute"
        if region.peak > MAX_LIVE_BYTES:
            return f"computing it would take {show_bytes(region.peak)} at once"
        return None

    # Computing

    def _compute(
        self, region: ConstantRegion
    ) -> tuple[dict[ir.Value, _Array], dict[ir.Node, str]] | None:
        """The results, and a warning for each step that overflows. None if a step fails."""
        context = self._context
        context.folding_work += region.work
        live: dict[ir.Value, _Array] = {}
        warnings = {}
        for step, dead in region.schedule():
            # It goes on after a failure, to find all steps that fail at once.
            result = self._run(step, live)
            if result is None:
                self._failed.add(step)
            else:
                live[step.outputs[0]] = result.array
                if result.overflow is not None:
                    warnings[step] = wrap_warning(context.facts, step, *result.overflow)
            for value in dead:
                live.pop(value, None)
        return (live, warnings) if self._failed.isdisjoint(region.steps) else None

    def _run(self, step: ir.Node, live: dict[ir.Value, _Array]) -> Evaluation | None:
        context, facts = self._context, self._context.facts
        for value in filter(None, step.inputs):
            if value.producer() in self._failed and not self._is_constant(value):
                return None
            if value not in live:
                tensor = stored_tensor(value, context.model)
                try:
                    live[value] = as_array(facts[value]) if tensor is None else tensor.numpy()
                except (OSError, ValueError):  # a data file is missing, or too short
                    return None
        arrays = [None if value is None else live[value] for value in step.inputs]
        result = evaluate_node(facts, step, arrays)
        if result is not None or not is_float_math(step, facts):
            return result
        if not self._fold_floats:
            context.left(step, _KERNEL_DEPENDENT)
            return None
        array = run_in_runtime(step, context.edit.opset(step.graph), arrays)
        if array is None or array.shape != facts[step.outputs[0]].dims:
            return None
        return Evaluation(array)


def _data_operands(node: ir.Node) -> Sequence[ir.Value | None]:
    """The other operands of a move are indices and shapes, which the result does not repeat."""
    if is_op(node, "ConstantOfShape"):
        return ()
    if is_op(node, "ScatterElements", "ScatterND"):
        return node.inputs[::2]
    return node.inputs[:1] if only_moves_data(node) and not is_op(node, "Concat") else node.inputs
