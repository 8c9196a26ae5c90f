"""Every standard shape rule against its kernel, over all small sizes and operands.

A case is a node and its inputs. In `x:A,B|A:int64`, each letter takes every size from 0 to 3, and
`|` gives other shapes. An operand that is listed by value is tried as a constant and as symbols.

Wherever the kernel runs, all that the rule says must hold, its requirements too. The proof takes
a node to run if its requirements hold, and its op is in `COMPLETE` or its result was computed.
Such requirements must foresee every refusal.
`tests/contracts/` has the ops of `com.microsoft`, and the attention ops at larger sizes.
"""

import itertools
import re

import numpy as np
import onnx_ir as ir
import pytest

import onnx_preflight as pf
from onnx_preflight import ops
from onnx_preflight.analysis import Origin, evaluate, lower, symbol, symbols_of, upper
from onnx_preflight.analysis.call import MICROSOFT, RULES
from rule_support import fact_of, filled, kernel_of, vectors
from support import needs_new_runtime

pytestmark = needs_new_runtime("has other kernels")

COMPLETE = "Add Sub Mul Min Max Equal Less Greater Where Range Reshape Flatten Squeeze Unsqueeze Expand Transpose Shape Size Cast".split()  # noqa: SIM905
NO_KERNEL = {"Expm1", "Log1p", "LogCumSumExp"}  # of opset 29, which ONNX Runtime does not load
CASES = {}


def case(ops, text, inputs, *, opset=21, sizes=range(4), attrs=("",), **operands):
    """`text` has `@` for an op with its attributes."""
    for op, attr in itertools.product(ops.split(), attrs):
        body = text.replace("@", f"{op}<{attr}>" if attr else op)

        CASES.setdefault(op, []).append((body, inputs, operands, opset, sizes))


def each(**choices):
    """Every combination of some attributes."""
    rows = itertools.product(*choices.values())
    return [", ".join(f"{k}={v}" for k, v in zip(choices, row)).replace("'", '"') for row in rows]


def scalars(numbers, dtype=np.int64):
    return [np.array(number, dtype) for number in numbers]


def floats(numbers, *lengths):
    return [np.float32(v) for n in lengths for v in itertools.product(numbers, repeat=n)]


ANY, PAIR, ONE = "x:|A|A,B", "x:|A|A,B z:|C|C,D", scalars([1], np.float32)
AXIS, AXES, FULL = each(axis=range(-3, 3)), vectors(range(-3, 3), 0, 1, 2), range(1, 4)
SMALL, BYTES = vectors(range(-2, 4), 1), {"s": ONE, "o": scalars([1], np.uint8)}
WINDOWS = each(kernel_shape=[[1], [2], [3]], strides=[[1], [2], [3]], dilations=[[1], [2]])
PADDED = [
    f"{window}, {padding}"
    for window in WINDOWS
    for padding in each(pads=[[0, 0], [0, 1], [1, 1]]) + each(auto_pad=['"SAME_UPPER"'])
]
BOUNDS = vectors([-(2**63), -3, -1, 0, 1, 2, 2**31 - 1, 2**63 - 1], 1)
SEQUENCE = "q = SequenceConstruct(x, z) "

# fmt: off
case("Abs Acos Acosh Asin Asinh Atan Atanh Ceil Celu Clip Cos Cosh Elu Erf Exp Floor Gelu HardSigmoid HardSwish Identity IsInf IsNaN LeakyRelu Log Mish Neg Reciprocal Relu Round Selu Shrink Sigmoid Sign Sin Sinh Softplus Softsign Sqrt Tan Tanh ThresholdedRelu Bernoulli RandomNormalLike RandomUniformLike EyeLike Trilu Size NonZero Transpose Squeeze OptionalHasElement", "y = @(x)", ANY)
case("Swish", "y = @(x)", ANY, opset=24)
case("Softmax LogSoftmax Hardmax Flatten", "y = @(x)", ANY, attrs=AXIS)
case("LpNormalization", "y = @(x)", "x:A|A,B")
case("ArgMax ArgMin", "y = @(x)", "x:A|A,B", attrs=each(axis=[-2, -1, 0, 1], keepdims=[0, 1]))
case("MeanVarianceNormalization", "y = @(x)", "x:A,B,1,C")
case("LRN", "y = @(x)", "x:A,B,C,1", attrs=["size=1"], sizes=FULL)
case("InstanceNormalization", "y = @(x, g, g)", "x:A,B,C g:D", sizes=FULL)
case("GroupNormalization", "y = @(x, g, g)", "x:A,B,C g:D", attrs=["num_groups=1"])
case("LayerNormalization", "y, m, v = @(x, g)", "x:A,B g:C|C,D", attrs=each(axis=[-1, 0]))
case("SimplifiedLayerNormalization", "y = @(x, g)", "x:A,B g:C", opset=15)
case("Not", "y = @(x)", ANY + ":bool")
case("BitwiseNot", "y = @(x)", "", x=SMALL)
case("RegexFullMatch", "y = @(x)", ANY + ":O", attrs=['pattern="a"'])
case("StringConcat", "y = @(x, z)", "x:|A|A,B:O z:|C:O")
case("Cast", "y = @(x)", "", attrs=each(to=[1, 2, 3, 6, 9]), x=vectors([-129, -1, 0, 300, 2**31], 1))
case("CastLike", "y = @(x, z)", ANY + " z:C:int32")
case("Dropout", "y, m = @(x)", ANY)
case("CumSum", "y = @(x, a)", "x:A|A,B", a=scalars(range(-3, 3)))
case("CumProd", "y = @(x, a)", "x:A|A,B", a=scalars(range(-3, 3)), opset=26)
case("Add Sub Mul Div Pow PRelu Min Max Mean Sum Equal Less LessOrEqual Greater GreaterOrEqual", "y = @(x, z)", PAIR)
case("Add Sub Mul Div Mod Pow Min Max Equal Less LessOrEqual Greater GreaterOrEqual BitwiseAnd BitwiseOr BitwiseXor", "y = @(x, z)", "", x=SMALL, z=vectors([-3, -2, 1, 2, 3], 1))
case("Abs Neg Sign", "y = @(x)", "", x=SMALL)
case("Clip", "y = @(x, a, b)", "", x=SMALL, a=scalars(range(-1, 2)), b=scalars(range(-1, 2)))
case("Min Max Sum Mean", "y = @(x, z, w)", "x:A z:B w:C|C,D")
case("And Or Xor", "y = @(x, z)", "x:|A|A,B:bool z:|C:bool")
case("BitShift", "y = @(x, x)", ANY + ":uint8", attrs=['direction="LEFT"'])
case("Where", "y = @(c, x, z)", "c:|D:bool x:A|A,B z:|C")
case("Shape", "y = @(x)", "x:|A|A,B,2", attrs=each(start=[-4, -1, 0, 2], end=[-4, -1, 1, 4]))
case("Constant", "y = @()", "", attrs=["value_int=2", "value_ints=[1,2]", "value_float=0.5", "value_floats=[0.5]", 'value_strings=["a"]', "value=int32[1,2] {1,2}"])
case("ConstantOfShape", "y = @(t)", "", attrs=["", "value=int64[1] {3}"], t=vectors(range(-1, 3), 0, 1, 2))
case("Range", "y = @(a, b, d)", "", a=scalars(range(-2, 3)), b=scalars(range(-3, 4)), d=scalars(range(-2, 3)))
case("Range", "y = @(a, b, d)", "", a=scalars([0, 0.1], np.float32), b=scalars([-1, 0.7, 3], np.float32), d=scalars([-0.5, 0.1, 1], np.float32))
case("BlackmanWindow HammingWindow HannWindow", "y = @(n)", "", n=scalars(range(-1, 4)))
case("MelWeightMatrix", "y = @(m, n, r, f, g)", "", m=scalars(FULL), n=scalars(range(4, 9)), r=scalars([100]), f=ONE, g=scalars([20], np.float32))
case("AffineGrid", "y = @(x, t)", "x:2,2,3", t=[np.array([2, 1, *v]) for v in vectors(FULL, 2)])
case("Reshape", "y = @(x, t)", ANY, attrs=each(allowzero=[0, 1]), t=vectors(range(-2, 5), 0, 1, 2) + vectors([-1, 0, 2], 3))
case("Squeeze Unsqueeze", "y = @(x, a)", ANY, a=AXES)
case("Transpose", "y = @(x)", "x:A,B|A,B,C", attrs=each(perm=[[1, 0], [-1, 0], [0, 0], [2, 0, 1]]))
case("Expand Tile", "y = @(x, t)", ANY, t=vectors(range(-1, 4), 0, 1, 2))
case("Concat", "y = @(x, z)", PAIR, attrs=each(axis=[-1, 0, 2]))
case("Concat", "y = @(x, z, w)", "x:A,B z:C,D w:1,E", attrs=["axis=0"], sizes=range(3))
case("Split", "y, b = @(x, t)", "x:A|A,B", attrs=each(axis=[0, -1]), t=vectors(range(-1, 3), 2))
case("Split", "y, b, c = @(x)", "x:A", attrs=["num_outputs=3"], sizes=range(9))
case("Split", "y, b, c = @(x)", "x:A", attrs=["", "split=[1,0,2]"], sizes=range(9), opset=11)
case("Pad", "y = @(x, p)", "x:A|A,B", attrs=each(mode=['"constant"', '"edge"', '"reflect"', '"wrap"']), p=vectors(range(-2, 3), 2) + vectors([-1, 0, 1], 4))
case("Pad", "y = @(x, p, , a)", "x:A,B", p=vectors([0, 1], 2, 4), a=vectors([-1, 0, 1], 1, 2))
case("CenterCropPad", "y = @(x, t)", "x:A,B", t=vectors(range(4), 2))
case("DepthToSpace SpaceToDepth", "y = @(x)", "x:1,A,B,C", attrs=["blocksize=2"], sizes=range(5))
case("Slice", "y = @(x, s, e, , p)", "x:A", s=BOUNDS, e=BOUNDS, p=vectors([-2, -1, 0, 1, 2], 1))
case("Gather", "y = @(x, i)", "x:A|A,B", attrs=each(axis=[0, -1]), i=scalars(range(-4, 4)) + vectors([-2, 0, 2], 0, 2))
case("GatherElements", "y = @(x, i)", "x:A,B i:C,D:int64", attrs=each(axis=[0, -1]), sizes=FULL)
case("GatherElements", "y = @(x, i)", "x:A", i=vectors(range(-3, 3), 0, 1, 2))
case("GatherND", "y = @(x, i)", "x:A|A,B", i=vectors(range(-3, 3), 1, 2))
case("GatherND", "y = @(x, i)", "x:A,B,C i:D,1:int64", attrs=each(batch_dims=[0, 1]), sizes=FULL)
case("ScatterElements ScatterND", "y = @(x, i, u)", "x:A u:|B", i=vectors(range(-3, 3), 1, 2))
case("Scatter", "y = @(x, i, u)", "x:A u:B", i=SMALL, opset=10)
case("TensorScatter", "y = @(x, u)", "x:A,B,2 u:C,D,2", opset=24, sizes=FULL)
case("ReverseSequence", "y = @(x, n)", "x:A,B n:C:int64")
case("OneHot", "y = @(x, n, v)", ANY + ":int64 v:2", attrs=AXIS, n=scalars(range(3)))
case("TopK", "y, i = @(x, k)", "x:A|A,B", attrs=each(axis=[0, -1]), k=SMALL)
case("Compress", "y = @(x, c)", "x:A|A,B c:C:bool", attrs=["", "axis=-1"])
case("Unique", "y, a, b, c = @(x)", "x:A|A,B", attrs=["", "axis=0"], sizes=FULL)
case("NonMaxSuppression", "y = @(x, p, n)", "x:A,B,4 p:A,C,B", n=SMALL)
case(" ".join(op for _, op in RULES if op.startswith("Reduce")), "y = @(x, a)", ANY, sizes=range(3), attrs=["", "keepdims=0", "noop_with_empty_axes=1"], a=vectors(range(-2, 2), 0, 1) + vectors([0, -1], 2))
case("ReduceSum ReduceProd ReduceMin ReduceMax", "y = @(x)", "", x=vectors([-2, 0, 3], 0, 1, 2))
case("GlobalAveragePool GlobalLpPool GlobalMaxPool", "y = @(x)", "x:A,B,C|1,A,B,C")
case("MatMul", "y = @(x, z)", "x:A|A,B|E,2,B z:C|C,D|D,C,2")
case("MatMulInteger", "y = @(x, z)", "x:A,B:uint8 z:C,D:uint8")
case("QLinearMatMul", "y = @(x, s, o, z, s, o, s, o)", "x:A,B:uint8 z:C,D:uint8", **BYTES)
case("Gemm", "y = @(x, z)", "x:A,B z:C,D", attrs=each(transA=[0, 1], transB=[0, 1]))
case("Einsum", "y = @(x, z)", "x:A,B z:C,D", sizes=FULL, attrs=each(equation=['"ab,bc->ac"', '"ab,ab->ab"', '"...b,...b"', '"cb,ab"', '"aa,bc->a"']))
for recurrent, gates in (("RNN", 2), ("GRU", 6), ("LSTM", 8)):
    case(recurrent, "y, h = @(x, w, r)", f"x:A,B,C w:1,{gates},C r:1,{gates},2", attrs=["hidden_size=2"], sizes=FULL)
case("Conv", "y = @(x, w)", "x:1,1,A w:1,1,B", attrs=PADDED, sizes=range(7))
case("ConvTranspose", "y = @(x, w)", "x:1,1,A w:1,1,B", attrs=PADDED, sizes=FULL)
case("AveragePool LpPool MaxPool", "y = @(x)", "x:1,1,A", attrs=[f"{w}, ceil_mode={c}" for w in PADDED for c in (0, 1)], sizes=range(8))
case("Conv", "y = @(x, w)", "x:A,B,2 w:C,D,1", attrs=each(group=[1, 2]), sizes=range(1, 5))
case("ConvInteger", "y = @(x, w)", "x:1,A,B:uint8 w:1,C,D:uint8", sizes=FULL)
case("QLinearConv", "y = @(x, s, o, w, s, o, s, o)", "x:1,A,B:uint8 w:1,C,D:uint8", sizes=FULL, **BYTES)
case("DeformConv", "y = @(x, w, d)", "x:1,1,A,B w:2,1,2,1 d:1,4,C,D", sizes=FULL)
case("MaxUnpool", "p, i = MaxPool<kernel_shape=[2], strides=[2]>(x) y = @(p, i)", "x:1,1,A", attrs=["kernel_shape=[2], strides=[2]"], sizes=range(2, 8))
case("Col2Im", "y = @(x, t, b)", "x:1,A,B", t=vectors([2, 3], 2), b=vectors([1, 2], 2), sizes=range(1, 5))
case("Resize", "y = @(x, , s)", "x:A,B", s=floats([0.4, 1, 1.5], 2))
case("Resize", "y = @(x, , , t)", "x:A,B", t=vectors(range(4), 2), attrs=each(keep_aspect_ratio_policy=['"stretch"', '"not_larger"', '"not_smaller"']))
case("Upsample", "y = @(x, s)", "x:A,B", s=floats([1, 1.5], 2), opset=9)
case("Upsample", "y = @(x)", "x:A,B", attrs=["scales=[1.0, 2.5]"], opset=7)
case("STFT", "y = @(x, h, , n)", "x:1,A,1", attrs=each(onesided=[0, 1]), h=scalars(FULL), n=scalars(range(1, 5)), sizes=range(1, 8))
case("DFT", "y = @(x, n, a)", "x:A,B,1|A,B,2", attrs=["", "onesided=1", "inverse=1"], n=scalars([2, 3]), a=scalars([-2, 0, 1]), sizes=FULL)
case("Attention", "y = @(q, k, v)", "q:A,1,B,2 k:C,1,D,2 v:C,1,E,2", opset=23, sizes=(1, 2))
case("RotaryEmbedding", "y = @(x, c, c, i)", "x:1,1,2,2 c:A,1", opset=23, i=[v[None] for v in vectors(range(4), 2)], sizes=FULL)
case("SequenceEmpty", "q = @() y = SequenceLength(q)", "")
case("SequenceConstruct SequenceAt", SEQUENCE + "y = SequenceAt(q, i)", "x:A z:B|B,2", i=scalars(range(-3, 3)))
case("SequenceLength", SEQUENCE + "y = @(q)", "x:A z:B")
case("SequenceInsert", SEQUENCE + filled("w", [5]) + "r = @(q, w, i) y = SequenceAt(r, j)", "x:A z:B", i=scalars(range(-3, 4)), j=scalars(range(3)), sizes=(1, 2))
case("SequenceErase", SEQUENCE + "r = @(q, i) y = SequenceAt(r, j)", "x:A z:B", i=scalars(range(-3, 3)), j=scalars([0]))
case("SplitToSequence", "q = @(x, n) y = SequenceAt(q, i)", "x:A,B", n=scalars(FULL) + vectors(range(3), 2), i=scalars([0, -1]))
case("SplitToSequence", "q = @(x) y = SequenceLength(q)", "x:A,B", attrs=each(keepdims=[0, 1]))
case("ConcatFromSequence", SEQUENCE + "y = @(q)", "x:A,B z:C,D", attrs=each(axis=[0, -1], new_axis=[0, 1]), sizes=range(3))
case("Optional OptionalGetElement", "o = Optional(x) y = OptionalGetElement(o)", ANY)
ROWS, TREE = "x:A|A,B", 'nodes_treeids=[0], nodes_nodeids=[0], nodes_featureids=[0], nodes_modes=["LEAF"], nodes_values=[0.0], nodes_truenodeids=[0], nodes_falsenodeids=[0], '
for op, given in {
    "Imputer": "imputed_value_floats=[1.0]",
    "Normalizer": 'norm="L1"',
    "Scaler": "offset=[0.0], scale=[2.0]",
    "LinearRegressor": "coefficients=[1.0, 1.0, 1.0, 1.0], intercepts=[0.0, 0.0], targets=2",
    "SVMRegressor": 'coefficients=[1.0, 1.0], rho=[0.0], kernel_params=[0.0, 0.0, 0.0]',
    "TreeEnsembleRegressor": TREE + "n_targets=2, target_treeids=[0], target_nodeids=[0], target_ids=[0], target_weights=[1.0]",
    "SVMClassifier": "classlabels_ints=[0, 1, 2], coefficients=[1.0, 1.0, 1.0, 1.0, 1.0, 1.0], rho=[0.0, 0.0, 0.0], kernel_params=[0.0, 0.0, 0.0]",
    "TreeEnsembleClassifier": TREE + "classlabels_int64s=[0, 1], class_treeids=[0], class_nodeids=[0], class_ids=[0], class_weights=[1.0]",
}.items():
    case(op, f"y{', p' * ('Classifier' in op)} = ai.onnx.ml.@(x)", ROWS, attrs=[given], sizes=FULL)
# fmt: on


def test_every_rule_has_a_case():
    built_in = {key for key, rule in RULES.items() if rule.__module__.startswith("onnx_preflight")}
    assert {op for domain, op in built_in if domain != MICROSOFT} == CASES.keys() | NO_KERNEL


@pytest.mark.parametrize("op", sorted(CASES))
def test_a_rule_holds_wherever_the_kernel_runs(op):
    assert sum(runs_checked(op, *given) for given in CASES[op]) > 0


@pytest.mark.parametrize(
    ("op", "wrong"),
    [
        ("Slice", lambda call: call.result(call.shape())),
        ("Relu", lambda call: call.result([call.at_least(dim, 1) for dim in call.shape()])),
        (
            "Squeeze",
            lambda call: call.result(
                [d for i, d in enumerate(call.shape()) if i not in ops.squeezed_axes(call)]
                if ops.squeezed_axes(call)
                else None
            ),
        ),
    ],
    ids=["wrong dims", "needless requirement", "missing requirement"],
)
def test_a_wrong_rule_is_caught(op, wrong, monkeypatch):
    monkeypatch.setitem(RULES, ("", op), wrong)
    with pytest.raises(AssertionError):
        test_a_rule_holds_wherever_the_kernel_runs(op)


def runs_checked(op, body, inputs, operands, opset, sizes):
    """Check one case, and count the runs at which the rule had something to say."""
    shapes, dtypes = {}, {name: arrays[0].dtype for name, arrays in operands.items()}
    for given in inputs.split():
        name, choices, dtype, *_ = *given.split(":"), "float32"
        shapes[name] = [re.findall(r"\w+", shape) for shape in choices.split("|")]
        dtypes[name] = np.dtype(dtype)
    model, kernel = kernel_of(body, dtypes, opset)
    overlay, runs = pf.analyze(model).overlay(), 0
    for chosen in itertools.product(*shapes.values()):
        dims = {name: tuple(map(as_dim, shape)) for name, shape in zip(shapes, chosen)}
        data = {name: pf.Fact(ir.DataType.from_numpy(dtypes[name]), dims[name]) for name in dims}
        letters = [s.name for s in symbols_of(dim for shape in dims.values() for dim in shape)]
        for arrays in itertools.product(*operands.values()):
            constants = dict(zip(operands, arrays))
            named, numbers = as_symbols(constants)
            ways = [{name: fact_of(array) for name, array in constants.items()}, named]
            claims = [inferred(model, overlay, data | way) for way in ways[: 1 + bool(numbers)]]
            for picked in itertools.product(sizes, repeat=len(letters)):
                at = dict(zip(letters, picked)) | numbers
                feed = {name: array_at(dims[name], at, dtypes[name]) for name in dims} | constants
                truth = kernel(feed)
                runs += truth is not None and claims[0][0]["y"].dims is not None
                for facts, requirements in claims:
                    where = body, constants, {name: feed[name].shape for name in dims}, facts
                    check(op, truth, facts, requirements, at, where)
    return runs


def as_dim(text):
    return int(text) if text.isdigit() else symbol(text, 0, 2**40, Origin.INPUT)


def array_at(dims, at, dtype):
    fill = {"O": "a", "i": 0}.get(dtype.kind, 1)
    return np.full([evaluate(dim, at) for dim in dims], fill, dtype)


def as_symbols(constants):
    """Facts with a symbol for each small integer, of which the sign alone is known."""
    facts, numbers = {}, {}
    for name, array in constants.items():
        elements = array.ravel().tolist()
        for i, x in enumerate(elements):
            if array.dtype == np.int64 and abs(x) < 10:
                numbers[f"{name}{i}"] = x
                elements[i] = symbol(f"{name}{i}", -9 * (x < 0), 9, Origin.INPUT)
        facts[name] = fact_of(array)._replace(elements=tuple(elements))
    return facts, numbers


def inferred(model, overlay, given):
    facts, requirements = dict(given), []
    for node in model.graph:
        found = overlay.infer(node, [v and facts[v.name] for v in node.inputs], model.opset_imports)
        facts |= {value.name: fact for value, fact in zip(node.outputs, found.outputs)}
        requirements += found.requirements
    return facts, requirements


def is_left_to_the_proof(target, at):
    """The proof never takes a Reshape to run with an entry of unknown sign, or a -1 beside a 0."""
    numbers = {evaluate(entry, at) for entry in target}
    return {-1, 0} <= numbers or any(s.lo < 0 for s in symbols_of(target))


def check(op, truth, facts, requirements, at, where):
    def is_known(*numbers):
        return all(s.name in at for s in symbols_of(numbers))

    def may_be(claim, number):
        return (
            evaluate(claim, at) == number
            if is_known(claim)
            else lower(claim) <= number <= upper(claim)
        )

    unmet = [r for r in requirements if is_known(r.left, r.right, *r.guards) and not r.holds(at)]
    if truth is None:
        dims = facts["y"].dims
        if op == "Reshape" and is_left_to_the_proof(facts["t"].elements, at):
            return
        elements = facts["y"].elements
        is_trusted = op in COMPLETE or (elements is not None and is_known(*elements))
        assert not is_trusted or unmet or dims is None or not is_known(*dims), where
        return
    assert not unmet, where
    for name, array in truth.items():
        fact = facts[name]
        assert fact.dtype in (None, ir.DataType.from_numpy(array.dtype)), where
        if fact.dims is not None:
            assert len(fact.dims) == array.ndim and all(map(may_be, fact.dims, array.shape)), (
                array.shape,
                where,
            )
        if fact.elements is not None:
            assert all(map(may_be, fact.elements, array.ravel().tolist())), (array, where)
        if fact.span and array.size and is_known(*fact.span[:2]) and not fact.span.wrapped:
            least, most = (evaluate(end, at) for end in fact.span[:2])
            assert least <= array.min() and array.max() <= most, (array, where)
            assert not fact.span.attained or (least, most) == (array.min(), array.max()), where
