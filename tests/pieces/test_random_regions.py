"""Random regions, computed in pieces under ONNX Runtime, against the whole."""

import itertools
import random

import numpy as np
import onnx
import onnx_ir as ir
import pytest

import onnx_preflight as pf
from common import same_bits
from onnx_preflight.pieces import as_loop, dependence, region_of, without_pieces
from support import needs_new_runtime, parse, session

CHANNELS = 2


def numbers(rng, *dims):
    """Small integers, so that no sum rounds and any difference is a mistake."""
    values = ", ".join(str(rng.randint(-2, 2)) for _ in range(int(np.prod(dims))))
    return f"Constant<value = float[{','.join(map(str, dims))}] {{{values}}}>()"


def ints(*values):
    return f"Constant<value = int64[{len(values)}] {{{', '.join(map(str, values))}}}>()"


def step(rng, x, y):
    """Nodes that make `y` from `x`. Both are [B, CHANNELS, length]."""
    kernel, stride, dilation = rng.randint(1, 4), rng.randint(1, 3), rng.randint(1, 2)
    front, back = rng.randrange(kernel), rng.randrange(kernel)
    window = f"kernel_shape=[{kernel}], strides=[{stride}]"
    pads = f"pads=[{front},{back}]"
    weight = f"{y}w = {numbers(rng, CHANNELS, CHANNELS, kernel)}"
    mode = rng.choice(["constant", "edge", "reflect"])
    resize = rng.choice(
        [
            'mode="linear"',
            'mode="nearest"',
            'coordinate_transformation_mode="asymmetric", nearest_mode="floor"',
        ]
    )
    return rng.choice(
        [
            f"{weight} {y} = Conv<{window}, {pads}, dilations=[{dilation}]>({x}, {y}w)",
            f'{weight} {y} = Conv<{window}, auto_pad="SAME_UPPER">({x}, {y}w)',
            f"{weight} {y} = ConvTranspose<{window}, {pads}, output_padding=[{stride - 1}]>({x}, {y}w)",
            f"{y} = MaxPool<{window}, {pads}, ceil_mode={(front + kernel) % 2}>({x})",
            f'{y}p = {ints(0, 0, front, 0, 0, back)} {y} = Pad<mode="{mode}">({x}, {y}p)',
            f"{y}s = {ints(front)} {y}e = {ints(-1 - back)} {y}a = {ints(2)} {y} = Slice({x}, {y}s, {y}e, {y}a)",
            f"{y}r = Constant<value = float[0] {{}}>() {y}s = Constant<value = float[3] {{1, 1, 2}}>() {y} = Resize<{resize}>({x}, {y}r, {y}s)",
            f"{y}w = {numbers(rng, CHANNELS, CHANNELS, 3)} {y}c = Conv<pads=[1,1]>({x}, {y}w) {y} = Add({x}, {y}c)",
            f"{y}w = {numbers(rng, CHANNELS, CHANNELS)} {y}t = Transpose<perm=[0,2,1]>({x}) {y}m = MatMul({y}t, {y}w) {y} = Transpose<perm=[0,2,1]>({y}m)",
            f"{y}m = ReduceMax<axes=[1]>({x}) {y} = Sub({x}, {y}m)",
            f"{y}a, {y}b = Split<axis=1>({x}) {y} = Concat<axis=1>({y}b, {y}a)",
            f"{y}t = Transpose<perm=[0,2,1]>({x}) {y}s = {ints(0, -1)} {y}f = Reshape({y}t, {y}s) {y}n = Neg({y}f) "
            f"{y}u = {ints(0, -1, CHANNELS)} {y}r = Reshape({y}n, {y}u) {y} = Transpose<perm=[0,2,1]>({y}r)",
        ]
    )


def random_model(rng, length, opset):
    names = ["x", *(f"v{index}" for index in range(rng.randint(0, 3))), "y"]
    nodes = " ".join(step(rng, x, y) for x, y in itertools.pairwise(names))
    second = f", float[?,?,?] {names[1]}" if len(names) > 2 and rng.random() < 0.4 else ""
    batch = "B" if length == "N" else 3
    text = f"g (float[{batch},{CHANNELS},{length}] x) => (float[?,?,?] y{second}) {{ {nodes} }}"
    return parse(text, opset=opset)


def axes_from_outputs(model, axis, facts):
    """The axis of each node, going back from the outputs. None if a node cannot be cut."""
    axes = {value.producer(): axis for value in model.graph.outputs}
    for node in reversed(model.graph):
        if node in axes:
            if (found := dependence(node, axes[node], facts)) is None:
                return None
            for index, follow in found.follows.items():
                if (producer := node.inputs[index].producer()) is not None:
                    axes[producer] = follow.axis
    return {node: axes[node] for node in model.graph if node in axes}


def in_pieces(model, axis, extra=0):
    """The whole model as one Loop, or None if the rules do not allow it."""
    model = model.clone()
    facts, graph = pf.analyze(model), model.graph
    axes = axes_from_outputs(model, axis, facts)
    if (region := axes and region_of(axes, list(graph.outputs), facts)) is None:
        return None
    serials = itertools.count()
    opset = model.opset_imports[""]
    block = region.least_block + extra
    looped = as_loop(region, block, facts, opset, lambda stem: f"{stem}{next(serials)}")
    graph.extend(looped.nodes)
    for place, (old, new) in enumerate(zip(list(graph.outputs), looped.outputs)):
        new.name, new.type, new.shape = old.name, old.type, old.shape
        graph.outputs[place] = new
    graph.remove(list(axes), safe=True)
    return model


def agree(model, looped, feeds):
    """How many feeds the original accepts. On each of them the results must be equal."""
    onnx.checker.check_model(ir.to_proto(looped), full_check=True)
    whole, pieces, count = session(model), session(looped), 0
    for feed in feeds:
        try:
            expected = whole.run(None, feed)
        except Exception:
            continue
        assert same_bits(expected, pieces.run(None, feed)), [x.shape for x in feed.values()]
        count += 1
    return count


def data(*dims):
    return np.random.default_rng(0).integers(1, 9, dims).astype(np.float32)


@pytest.mark.parametrize("first_seed", range(0, 240, 40))
@needs_new_runtime("reads beyond a short tensor in some ops")
def test_a_region_in_pieces_equals_the_whole(first_seed):
    tried = 0
    for seed in range(first_seed, first_seed + 40):
        rng = random.Random(seed)
        length, axis = rng.choice(["N", rng.randint(60, 200)]), rng.choice([0, 2, 2, 2])
        model = random_model(rng, length, rng.choice([11, 17]))
        if (looped := in_pieces(model, axis, rng.randrange(3))) is None:
            continue
        sizes = (
            itertools.product([1, 3], [1, 2, 9, 30, 61, 128, 333])
            if length == "N"
            else [(3, length)]
        )
        feeds = [{"x": data(batch, CHANNELS, size)} for batch, size in sizes]
        tried += bool(agree(model, looped, feeds))
        whole = without_pieces(looped)
        assert sorted(n.op_type for n in whole.graph) == sorted(n.op_type for n in model.graph), (
            seed
        )
    assert tried >= 25


@pytest.mark.parametrize("opset", [11, 17])
@pytest.mark.parametrize("axis", [0, 1, 2])
def test_empty_inputs_and_one_row_beside_many(axis, opset):
    text = "g (float[A,B,C] x, float[A,B,C] m) => (float[?,?,?] y) { s = Add(x, m) y = Neg(s) }"
    model = parse(text, opset=opset)
    shapes = list(itertools.product([0, 1, 2, 5], repeat=3))
    feeds = [{"x": data(*a), "m": data(*b)} for a in shapes for b in (a, (1, 1, 1), (5, 1, 5))]
    assert agree(model, in_pieces(model, axis, extra=1), feeds) > 128


FILLED = "g (float[A,B] x, int64[2] s) => (float[?,?] y) <float one = {1}, int64 k = {-2}>"
ATTENDING = "g (float[1,6,A,2] x, float[1,3,B,2] s) => (float[?,?,?,?] y)"
RECURRENT = """g (float[A,B,2] x, float[1,B,1] s) => (float[?,?,?,?] y)
    <float[1,3,2] w = {1,0,1,1,0,1}, float[1,3,1] r = {1,0,1}>"""


@pytest.mark.parametrize(
    ("header", "nodes", "axes"),
    [
        (FILLED, "e = Expand(one, s) t = Trilu(e, k) y = Add(x, t)", [0, 1]),
        (FILLED, "e = ConstantOfShape<value=float[1]{3}>(s) t = Trilu<upper=0>(e) y = Mul(t, x)", [0, 1]),
        (ATTENDING, "y = Attention<is_causal=1>(x, s, s)", [1]),
        (RECURRENT, "y = GRU<hidden_size=1>(x, w, r, , , s)", [2]),
        ("g (float[1,A,B] x) => (float[?,?,?] y)", "y = AveragePool<kernel_shape=[4], strides=[2], pads=[1,1], ceil_mode=1>(x)", [2]),
    ],
)  # fmt: skip
@needs_new_runtime("pairs the heads of a grouped Attention otherwise")
def test_masks_heads_states_and_rounded_up_pools(header, nodes, axes):
    model, feeds = parse(f"{header} {{ {nodes} }}", opset=23), []
    for a, b in itertools.product([1, 7, 20], [1, 8, 21]):
        dims = {
            v.name: [{"A": a, "B": b}.get(str(d), d) for d in v.shape] for v in model.graph.inputs
        }
        feed = {name: data(*shape) for name, shape in dims.items()}
        shapes = [[a, b], [1, b], [a, 1], [5, 9]] if header == FILLED else []
        feeds += [feed | {"s": np.array(shape)} for shape in shapes] or [feed]
    for axis in axes:
        looped = in_pieces(model, axis, extra=1)
        assert agree(model, looped, feeds) >= 8
        assert pf.verify(model, looped, prove_only=True).ok


def changed_constants(looped):
    """Copies of the model, each with one integer Constant of the Loop's form raised by 1."""
    for index, node in enumerate(looped.graph.all_nodes()):
        value = node.attributes["value"].as_tensor() if node.op_type == "Constant" else None
        if value is not None and value.dtype == ir.DataType.INT64:
            copy = looped.clone()
            twin = list(copy.graph.all_nodes())[index]
            twin.attributes["value"] = ir.AttrTensor("value", ir.tensor(value.numpy() + 1))
            yield copy


def test_a_loop_that_differs_from_the_form_is_not_proven():
    text = """g (float[1,1,N] x) => (float[?,?,?] y) <float[1,1,3] w = {1, 2, 3}> {
        c = Conv<pads=[1,1]>(x, w) y = Relu(c) }"""
    model = parse(text)
    looped = in_pieces(model, axis=2, extra=3)
    assert pf.verify(model, looped, prove_only=True).ok
    forged = list(changed_constants(looped))
    assert len(forged) > 5
    assert not any(pf.verify(model, each, prove_only=True).ok for each in forged)
