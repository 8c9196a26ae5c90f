"""Each reading against the kernel, over all small sizes and operands.

A few lines of NumPy carry out what a reading says. They must give the kernel's result wherever it
runs, and a reading that is accepted must not be refused by the kernel for any reason but sizes.
"""

import itertools

import numpy as np
import onnx_ir as ir
import pytest

from onnx_preflight import ops
from onnx_preflight.analysis import SliceBound, Unknown, target_dims
from rule_support import call_on, kernel_of, vectors
from support import needs_new_runtime, parse, run

pytestmark = needs_new_runtime("has other kernels")

MAX, MIN, MAX32 = 2**63 - 1, -(2**63), 2**31 - 1


def tensors(*ranks, sizes=(0, 1, 2, 3)):
    shapes = (shape for rank in ranks for shape in itertools.product(sizes, repeat=rank))
    return [np.arange(1, 1 + np.prod(s, dtype=int), dtype=np.float32).reshape(s) for s in shapes]


def sliced(call, x):
    for bound in map(SliceBound._make, ops.slice_axes(call)):
        dim = x.shape[bound.axis]
        if bound.ambiguous:
            return None
        first, length = bound.first(dim), bound.length(dim)
        taken = [first + i * bound.step for i in range(length)]
        assert not bound.takes_all(dim) or taken == list(range(dim))
        x = x.take(np.array(taken, int), bound.axis)
    return x


def padded(call, x):
    """The kernel crops first. What it makes of an axis that is left too short is not specified."""
    amounts = [ops.pad_amounts(call).get(axis, (0, 0)) for axis in range(x.ndim)]
    for (before, after), dim in zip(amounts, x.shape):
        kept = dim + min(before, 0) + min(after, 0)
        if kept < {"constant": 0, "reflect": max(before, after, 0) + 1}.get(ops.pad_mode(call), 1):
            return None
    x = x[tuple(slice(max(-a, 0), dim - max(-b, 0)) for (a, b), dim in zip(amounts, x.shape))]
    return np.pad(x, np.maximum(amounts, 0), ops.pad_mode(call))


def reshaped(call, x):
    dims = target_dims(call, x.shape)
    if None in dims and 0 in dims:
        return None  # the spec forbids it, and the kernel has a way of its own
    return x.reshape([-1 if dim is None else dim for dim in dims])


def squeezed(call, x):
    return x.squeeze(tuple(ops.squeezed_axes(call)) or None)


def unsqueezed(call, x):
    return np.expand_dims(x, tuple(ops.unsqueezed_axes(call)))


def summed(call, x):
    return x.sum(tuple(ops.reduced_axes(call)), keepdims=call.flag("keepdims", True))


def transposed(call, x):
    return x.transpose(ops.permutation(call))


BOUNDS = vectors([MIN, -(10**9), *range(-4, 5), MAX32, MAX - 1, MAX], 1)
AXES = vectors(range(-3, 3), 0, 1, 2)
ODD_RANKS = [np.array(0), np.array([[0]])]
CASES = [
    (sliced, "Slice(x, s, e, , p)", tensors(1), BOUNDS, BOUNDS, vectors([MIN, -2, -1, 0, 1, 2, 3, MAX], 1)),
    (sliced, "Slice(x, s, e, a)", tensors(1, 2, sizes=(2, 3)), vectors([1], 1, 2) + ODD_RANKS, vectors([-1, 9], 1, 2), AXES[1:]),
    (sliced, "Slice(x, s, e)", tensors(1, 2), vectors([0, 1], 1, 2, 3), vectors([2], 1, 2, 3)),
    *((padded, f'Pad<mode="{mode}">(x, p)', tensors(1, sizes=range(5)), vectors(range(-3, 4), 1, 2)) for mode in ("constant", "edge", "reflect", "wrap")),
    (padded, "Pad(x, p)", tensors(1, 2), vectors([-1, 0, 2], 2, 4)),
    (padded, "Pad(x, p, , a)", tensors(2, sizes=(1, 2)), vectors([0, 1], 2, 4), AXES[1:]),
    *((reshaped, f"Reshape<allowzero={zero}>(x, t)", tensors(0, 1, 2), vectors(range(-2, 5), 0, 1, 2) + vectors([-1, 0, 2], 3) + ODD_RANKS) for zero in (0, 1)),
    (squeezed, "Squeeze(x, a)", tensors(0, 1, 2, 3, sizes=(0, 1, 2)), AXES + ODD_RANKS),
    (squeezed, "Squeeze(x)", tensors(0, 1, 2, 3)),
    (unsqueezed, "Unsqueeze(x, a)", tensors(0, 1, 2, sizes=(0, 2)), AXES + ODD_RANKS),
    *((summed, f"ReduceSum<keepdims={keep}, noop_with_empty_axes={noop}>(x, a)", tensors(1, 2, 3, sizes=(1, 2)), AXES) for keep in (0, 1) for noop in (0, 1)),
    (summed, "ReduceSum(x)", tensors(0, 1, 2)),
    (transposed, "Transpose(x)", tensors(0, 1, 2, 3)),
    *((transposed, f"Transpose<perm={list(perm)}>(x)", tensors(2, 3, sizes=(1, 2))) for perm in [*itertools.permutations(range(3)), *itertools.product(range(-1, 3), repeat=2)]),
]  # fmt: skip
# The readings give up on these, which the spec forbids and the kernel takes.
LENIENT = ("Pad(x, p, , a)",)


@pytest.mark.parametrize("case", CASES, ids=lambda case: case[1])
def test_a_reading_says_what_the_kernel_does(case):
    carry_out, text, *operands = case
    names = [name for name in text[text.index("(") + 1 : -1].split(", ") if name]
    model, kernel = kernel_of(f"y = {text}", {n: each[0].dtype for n, each in zip(names, operands)})
    for arrays in itertools.product(*operands):
        feed = dict(zip(names, arrays))
        truth = kernel(feed)
        try:
            said = carry_out(call_on(model, feed), feed["x"])
        except (Unknown, ValueError):  # NumPy refuses sizes that do not suit
            assert truth is None or text in LENIENT, feed
            continue
        if said is not None:
            assert truth is not None, feed
            assert said.shape == truth["y"].shape and (said == truth["y"]).all(), feed


@pytest.mark.parametrize("opset", range(7, 24))
@pytest.mark.parametrize(
    ("op_type", "lists", "carry_out", "expected"),
    [
        ("Slice", {"starts": [1], "ends": [3], "axes": [2]}, sliced, lambda x: x[..., 1:]),
        ("Pad", {"pads": [0, 0, 1, 0, 0, 0]}, padded, lambda x: np.insert(x, 0, 0, 2)),
        ("Reshape", {"shape": [0, -1]}, reshaped, lambda x: x.reshape(1, 6)),
        ("Squeeze", {"axes": [0]}, squeezed, lambda x: x[0]),
        ("Unsqueeze", {"axes": [1]}, unsqueezed, lambda x: x[:, None]),
        ("ReduceSum", {"axes": [1]}, summed, lambda x: x.sum(1, keepdims=True)),
        ("ReduceL1", {"axes": [1]}, summed, lambda x: x.sum(1, keepdims=True)),
    ],
)
def test_a_node_is_written_and_read_back_in_every_opset(op_type, lists, carry_out, expected, opset):
    model = parse("g (float[1,2,3] x) => (y) { y = Identity(x) }", opset)
    x, graph, feed = tensors(3, sizes=(1, 2, 3))[5], model.graph, {}

    def constant(numbers):
        name = f"c{len(feed)}"
        feed[name] = np.array(numbers)
        graph.register_initializer(ir.val(name, const_value=ir.tensor(feed[name], name=name)))
        return graph.initializers[name]

    inputs, attributes = ops.for_opset(op_type, opset, graph.inputs, lists, constant)
    node = ir.node(op_type, inputs, attributes, outputs=[ir.val("made")])
    graph[0].prepend(node)
    graph[1].replace_input_with(0, node.outputs[0])
    assert all(ops.is_given(node, name) for name in lists)
    np.testing.assert_array_equal(run(model, {"x": x})[0], expected(x), strict=True)
    np.testing.assert_array_equal(carry_out(call_on(model, feed | {"x": x}), x), expected(x))


@pytest.mark.parametrize("opset", range(9, 15))
@pytest.mark.parametrize(("op_type", "expected"), [("Min", np.minimum), ("Max", np.maximum)])
def test_the_extreme_of_integers_in_every_opset(op_type, expected, opset):
    model = parse("g (int64[N] a, int64[N] b) => (y) { y = Identity(a) }", opset)
    last, tape = model.graph[0], ir.tape.Tape()
    made = ops.integer_extreme(op_type, opset, *model.graph.inputs, lambda op, *x: tape.op(op, x))
    last.prepend(tape.nodes)
    last.replace_input_with(0, made)
    a, b = np.array(list(itertools.product([MIN, -1, 0, 2, MAX], repeat=2))).T
    np.testing.assert_array_equal(run(model, {"a": a, "b": b})[0], expected(a, b))
