"""onnxscript's optimizer, limited to what it gets right, with our passes for the rest.

Its folder and its rules see only the nodes that are allowed here, and it runs only the rules that
are named here. So nothing that a later release adds runs unseen.
"""

from __future__ import annotations

import inspect
import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, TypeVar

import numpy as np
import onnx
import onnx_ir as ir
from onnx_ir.passes.common import NameFixPass, OutputFixPass

from onnx_preflight import storage
from onnx_preflight.analysis import Analysis, Unknown, analyze, at_least
from onnx_preflight.copies import inline_functions
from onnx_preflight.graph import (
    all_nodes,
    is_op,
    nested_graphs,
    opset_version,
    producer_of,
    stored_tensor,
)
from onnx_preflight.ops import pad_amounts
from onnx_preflight.pass_errors import surfacing_errors
from onnx_preflight.presets import pipeline
from onnx_preflight.rewrites import PassContext
from onnx_preflight.targets import MAX_OPERANDS

__all__ = ["optimize"]

_Model = TypeVar("_Model", onnx.ModelProto, ir.Model)
_HIDDEN = "onnx_preflight.hidden"
_Type = ir.DataType
_WIDE_FLOATS = (_Type.FLOAT, _Type.DOUBLE)
_FLOATS = (*_WIDE_FLOATS, _Type.FLOAT16, _Type.BFLOAT16)

_OUR_PASSES = (
    "remove-unused", "lift-constants", "fold-constants", "slice-sentinels", "simplify-shapes",
    "simplify-graph", "repair-shapes",
)  # fmt: skip
_RULES = (
    "mul_by_1", "div_by_1", "sub_0", "add_0", "cast_constant_of_shape",
    "cast_constant_of_shape_without_value", "min_min", "max_max", "min_max", "max_min",
    "successive_relu", "successive_clip", "successive_clip_relu", "successive_relu_clip",
    "no_op_static_scatter_nd", "fuse_pad_into_conv", "fuse_batchnorm_into_conv",
    "fuse_batchnorm_into_conv_transpose", "fuse_batchnorm_into_gemm",
    "remove_optional_bias_from_conv", "remove_optional_bias_from_conv_transpose",
    "remove_optional_bias_from_gemm", "remove_optional_bias_from_qlinear_conv",
)  # fmt: skip

# What onnxscript may fold with NumPy, which gives the runtime's bits for these alone. Other float
# math goes to our folder: a later Floor or Sin can turn one wrong bit into a wrong number.
_MOVES = ("Concat", "Reshape", "Squeeze", "Transpose", "Unsqueeze")
_EXACT_MATH = ("Abs", "Add", "Div", "Mul", "Neg", "Sqrt", "Sub")
_CLAMPS = ("Clip", "Max", "Min", "Relu")


def optimize(
    model: _Model, num_iterations: int = 2, *, verify: bool = False, **options: Any
) -> _Model:
    """A drop-in for `onnxscript.optimizer.optimize` that keeps the results, up to rounding.

    An `ir.Model` is changed in place, and its weights need not be attached yet. For a proto, a
    new one is returned.

    Args:
        model: The model to optimize.
        num_iterations: As in onnxscript.
        verify: Also compare the result with the original under ONNX Runtime, and leave the model
            as it was if they differ.
        **options: onnxscript's other keywords, such as `inline` and `input_size_limit`.

    Raises:
        VerificationError: With `verify`, the results changed or could not be compared.
    """
    step: ir.passes.PassBase = _GuardedOptimizer({"num_iterations": num_iterations, **options})
    if verify:
        from onnx_preflight.verification import Verified

        step = Verified(step)
    with surfacing_errors():
        if isinstance(model, ir.Model):
            return step(model).model
        return storage.to_proto(step(storage.from_proto(model)).model)


class _GuardedOptimizer(ir.passes.InPlacePass):
    """Our exact passes, in turns with onnxscript's folder and rules."""

    name = "onnxscript"

    def __init__(self, options: dict[str, Any]) -> None:
        self._options = options

    def call(self, model: ir.Model) -> ir.passes.PassResult:
        from onnxscript import optimizer, rewriter
        from onnxscript.rewriter.rules import common

        bound = inspect.signature(optimizer.optimize_ir).bind(model, **self._options)
        bound.apply_defaults()
        options = bound.arguments
        folding = ("onnx_shape_inference", "input_size_limit", "output_size_limit", "should_fold")
        rules = [getattr(common, f"{name}_rule") for name in _RULES]
        rules += [common.mul_by_1_rule.commute()[1], common.add_0_rule.commute()[1]]
        # Our folder cannot ask `should_fold`, so it leaves float math to a caller who gives one.
        our_passes = pipeline(passes=_OUR_PASSES, fold_floats="should_fold" not in self._options)

        if options["inline"]:
            inline_functions(model)
        our_passes(model)
        # onnxscript writes initializers that are no inputs, and ops in their newer forms.
        is_supported = model.ir_version >= 4 and (opset_version(model.graph) or 0) >= 9
        for _ in range(options["num_iterations"] if is_supported else 0):
            with _showing_only(model, _Allowed(model).to_fold):
                folded = optimizer.fold_constants(model, **{key: options[key] for key in folding})
            if folded.modified:
                our_passes(model)
            with _showing_only(model, _Allowed(model).to_match):
                matched = rewriter.RewritePass(rules)(model)
            if matched.modified:
                our_passes(model)
            elif not folded.modified:
                break
        pipeline(passes=["merge-weights", "simplify-graph"])(model)
        OutputFixPass()(model)
        NameFixPass()(model)
        return ir.passes.PassResult(model, True)


@contextmanager
def _showing_only(model: ir.Model, is_allowed: Callable[[ir.Node], bool]) -> Iterator[None]:
    """Make all other nodes look like custom ops, and those in functions too.

    `should_fold` is not enough: it stops neither the symbolic evaluators nor the rules.
    """
    nodes = (node for graph in nested_graphs(model.graph) for node in graph)
    must_stay = PassContext(model).frozen_nodes()
    shown = {n for n in nodes if _is_plain(n) and n not in must_stay and is_allowed(n)}
    domains = {node: node.domain for node in all_nodes(model) if node not in shown}
    counts = {node: len(node.inputs) for node in domains}
    declared = {value: value.shape for value in model.graph.inputs}
    for node in domains:
        node.domain = _HIDDEN
    try:
        with storage.maps_untyped(model):
            yield
    except Exception as error:  # as `optimize` of onnxscript reports it
        raise ir.passes.PassError(f"onnxscript failed: {error}") from error
    finally:
        for node, domain in domains.items():
            node.domain = domain
            if node.graph is not None:  # it drops an omitted last input, which a Loop needs
                node.resize_inputs(counts[node])
        for value, shape in declared.items():  # the folder infers backwards through an Identity
            value.shape = shape


def _is_plain(node: ir.Node) -> bool:
    """Whether a node is a standard one that reads no default, which a caller may override."""
    reads_default = any(v and v.is_initializer() and v.is_graph_input() for v in node.inputs)
    has_one_result = len(node.outputs) == 1
    return node.domain == "" and has_one_result and not reads_default


class _Allowed:
    """Which nodes onnxscript handles correctly. Ask about the nodes in their order."""

    def __init__(self, model: ir.Model) -> None:
        self._model, self._opset = model, opset_version(model.graph) or 0
        self._facts: Analysis = analyze(model)
        self._constants: set[ir.Value] = set()
        self._names = {name for graph in nested_graphs(model.graph) for name in graph.initializers}

    # The folder

    def to_fold(self, node: ir.Node) -> bool:
        if "Sequence" in node.op_type:
            return self._may_unroll(node)
        if is_op(node, "CastLike"):  # it becomes a Cast, without `saturate`
            dtypes = [self._facts[value].dtype for value in node.inputs]
            is_stated = dtypes == [value and value.dtype for value in node.inputs]
            is_folded_too = self._is_constant(node.inputs[0])
            return is_stated and not node.attributes and (not is_folded_too or self._casts(node))
        if all(map(self._is_constant, node.inputs)) and self._may_compute(node):
            self._constants.add(node.outputs[0])
            return True
        return False

    def _is_constant(self, value: ir.Value | None) -> bool:
        return value in self._constants or stored_tensor(value, self._model) is not None

    def _may_compute(self, node: ir.Node) -> bool:
        facts = [self._facts[value] for value in (*node.inputs, *node.outputs)]
        if not all(fact.count for fact in facts):  # empty operands are dropped or misread
            return False
        if is_op(node, *_MOVES):
            return self._opset >= 13 or is_op(node, "Concat", "Reshape", "Transpose")
        if is_op(node, "Cast"):
            return self._casts(node)
        if facts[0].dtype not in _WIDE_FLOATS or any(f.dtype != facts[0].dtype for f in facts):
            return False
        return is_op(node, *_EXACT_MATH)

    def _casts(self, node: ir.Node) -> bool:
        """Whether it is between floats, and NumPy rounds as often as the runtime."""
        dtypes = {self._facts[value].dtype for value in (node.inputs[0], node.outputs[0])}
        return _Type.FLOAT in dtypes and dtypes <= {*_FLOATS}

    def _may_unroll(self, node: ir.Node) -> bool:
        """A sequence becomes Split, Concat and Unsqueeze, in the forms of opset 13 and 18."""
        if is_op(node, "SequenceAt", "SequenceConstruct"):
            return True
        if is_op(node, "ConcatFromSequence"):
            parts = producer_of(node.inputs[0])
            if parts is None or not is_op(parts, "SequenceConstruct"):
                return False
            is_stack = node.attributes.get_int("new_axis", 0) != 0  # its axes would be a scalar
            are_filled = all(0 not in (self._stated_dims(v) or (0,)) for v in parts.inputs)
            return are_filled and not is_stack and len(parts.inputs) <= MAX_OPERANDS
        if not is_op(node, "SplitToSequence") or len(node.inputs) != 2:
            return False
        dims, sizes = self._stated_dims(node.inputs[0]), self._array(node.inputs[1])
        if not dims or sizes is None or sizes.dtype != np.int64:
            return False
        if not node.attributes.get_int("keepdims", 1):  # the runtime ignores it beside `split`
            return False
        if sizes.ndim == 1:
            return self._opset >= 13 and 0 < sizes.size <= MAX_OPERANDS
        length = dims[node.attributes.get_int("axis", 0)]
        return self._opset >= 18 and length is not None and 0 < length <= sizes * MAX_OPERANDS

    # The rules

    def to_match(self, node: ir.Node) -> bool:
        dtype = self._facts[node.outputs[0]].dtype
        if is_op(node, "Add", "Div", "Mul", "Sub"):
            return dtype != _Type.FLOAT16 and self._is_no_op(node)
        if is_op(node, *_CLAMPS):
            return dtype == _Type.FLOAT and self._opset >= 12 and self._may_join_clamps(node)
        if is_op(node, "Cast"):
            return self._casts_a_flag(node)
        if is_op(node, "ScatterND"):  # the rule replaces it by the updates
            dims = self._stated_dims(node.inputs[0])
            return not node.attributes and bool(dims) and dims[0] is not None
        if is_op(node, "Pad"):  # a Conv refuses an empty input that the Pad would have filled
            dims = self._stated_dims(node.inputs[0])
            return self._only_adds(node) and bool(dims) and all(dims[2:])
        if is_op(node, "BatchNormalization"):
            return dtype in _WIDE_FLOATS and self._may_fuse_norm(node)
        if is_op(node, "Conv", "ConvTranspose", "Gemm", "QLinearConv"):
            return None not in node.inputs and (self._opset >= 11 or not is_op(node, "Gemm"))
        return is_op(node, "ConstantOfShape")

    def _only_adds(self, pad: ir.Node) -> bool:
        """Whether a Pad crops nothing. The rule reads only amounts that are a stored input."""
        if len(pad.inputs) < 2 or self._array(pad.inputs[1]) is None:
            return False
        try:
            amounts = pad_amounts(self._facts.call(pad)).values()
        except Unknown:
            return False
        return all(at_least(amount, 0) for pair in amounts for amount in pair)

    def _is_no_op(self, node: ir.Node) -> bool:
        """Whether the constant is exactly 0 or 1. The rules also accept numbers close to those."""
        neutral = 1 if is_op(node, "Div", "Mul") else 0
        numbers = [array for array in map(self._array, node.inputs) if array is not None]
        if len(numbers) != 1 or numbers[0].ndim or numbers[0] != neutral:
            return False
        if neutral or numbers[0].dtype.kind in "iu":
            return True
        # -0.0 + 0.0 is 0.0, which a division can tell from it.
        return (math.copysign(1, float(numbers[0])) < 0) == is_op(node, "Add")

    def _may_join_clamps(self, last: ir.Node) -> bool:
        """Two clamps are one only if their ranges overlap, and a whole chain may be joined."""
        low, high, node = -math.inf, math.inf, last
        while True:
            data = node.inputs[0]
            if (bounds := self._bounds(node)) is None or data is None:
                return False
            low, high = max(low, bounds[0]), min(high, bounds[1])
            # The rules name their constants after the data, and overwrite any of that name.
            is_taken = {f"{data.name}_min", f"{data.name}_max"} & self._names
            if is_taken or sum(is_op(user, *_CLAMPS) for user in data.consumers()) > 1:
                return False
            earlier = data.producer()
            if earlier is None or not is_op(earlier, *_CLAMPS):
                return low < high and data.dtype == _Type.FLOAT
            node = earlier

    def _bounds(self, clamp: ir.Node) -> tuple[float, float] | None:
        """Its lowest and highest result, or None if the rules would misread its operands."""
        numbers: list[float | None] = []
        for value in clamp.inputs[1:]:
            array = self._array(value)
            if value is not None and (array is None or array.ndim or not np.isfinite(array)):
                return None
            numbers.append(None if array is None else float(array))
        if is_op(clamp, "Max", "Min") and len(numbers) != 1:
            return None
        # Max, Min and Clip choose differently between 0.0 and -0.0, which a division tells apart.
        zeros = [number for number in numbers if number == 0]
        if zeros and (not is_op(clamp, "Clip") or np.signbit(zeros).any()):
            return None
        if is_op(clamp, "Relu"):
            numbers = [0.0]
        elif is_op(clamp, "Min"):
            numbers = [None, *numbers]
        low, high, *_ = (*numbers, None, None)
        return -math.inf if low is None else low, math.inf if high is None else high

    def _casts_a_flag(self, cast: ir.Node) -> bool:
        """Whether it casts a tensor of zeros or ones, which every plain type holds."""
        source = producer_of(cast.inputs[0])
        if source is None or not is_op(source, "ConstantOfShape"):
            return False
        value = source.attributes.get_tensor("value")
        plain = (*_WIDE_FLOATS, _Type.BOOL, _Type.INT32, _Type.INT64)
        is_flag = value is None or value.numpy().item() in (0, 1)
        return is_flag and self._facts[cast.outputs[0]].dtype in plain

    def _may_fuse_norm(self, norm: ir.Node) -> bool:
        layer = producer_of(norm.inputs[0])
        if layer is None or not is_op(layer, "Conv", "ConvTranspose", "Gemm"):
            return False
        if is_op(layer, "ConvTranspose") and layer.attributes.get_int("group", 1) != 1:
            return False  # its weights are laid out by group, which not every release heeds
        # The rule writes over the layer's weight and bias, by their names.
        own = [value for value in layer.inputs[1:] if value is not None]
        if any(len(v.uses()) > 1 or v.graph is not norm.graph or v.is_graph_output() for v in own):
            return False
        if norm.attributes.get_int("training_mode", 0) or f"{own[0].name}_bias" in self._names:
            return False
        tensors = [stored_tensor(value, self._model) for value in norm.inputs[1:]]
        if any(tensor is None or tensor.dtype != own[0].dtype for tensor in tensors):
            return False
        scale, *_, variance = (tensor.numpy() for tensor in tensors if tensor is not None)
        with np.errstate(all="ignore"):
            factor = scale / np.sqrt(variance + norm.attributes.get_float("epsilon", 1e-5))
        return bool(np.isfinite(factor).all()) and layer.attributes.get_float("beta", 1.0) == 1

    def _array(self, value: ir.Value | None) -> np.ndarray[Any, Any] | None:
        """A small constant's numbers."""
        tensor = stored_tensor(value, self._model)
        return None if tensor is None or tensor.size > 64 else tensor.numpy()

    def _stated_dims(self, value: ir.Value | None) -> tuple[int | None, ...]:
        """The annotation, with None for a name. It is empty unless rank and numbers are proven."""
        proven = self._facts[value].dims
        if value is None or value.shape is None or proven is None:
            return ()
        stated = tuple(dim if isinstance(dim, int) else None for dim in value.shape)
        is_true = len(stated) == len(proven) and all(a in (None, b) for a, b in zip(stated, proven))
        return stated if is_true else ()
