"""Each normal form against the kernels, over all small sizes and operands.

A family is many ways to compute from one input. The proof may give two of them one term only if
they agree wherever both run, and may call one safe only if it runs at every size.
"""

import itertools
from collections import defaultdict
from itertools import product

import numpy as np
import pytest

from onnx_preflight.ops import REDUCTIONS
from onnx_preflight.proof import prove
from onnx_preflight.proof.forms import _FORMS
from support import needs_new_runtime, parse, session

pytestmark = needs_new_runtime("crashes on some of these")
SIZES = list(product((0, 1, 2, 3, 5), (0, 1, 2)))
TYPES = (1, 2, 3, 6, 7, 9, 10, 11)
PERMS = [list(perm) for perm in itertools.permutations(range(3))]
OPERANDS = """n@ = Shape<end=1>(x)  m@ = Shape<start=1>(x)"""


def ints(name, *numbers):
    """A vector of numbers, and of the dims `n` and `m`."""
    parts = [f"{x}@" if isinstance(x, str) else f"{name}{i}@" for i, x in enumerate(numbers)]
    made = [f"{p} = Constant<value_ints=[{x}]>()" for p, x in zip(parts, numbers) if x not in ("n", "m")]  # fmt: skip
    return f"{'  '.join(made)}  {name}@ = Concat<axis=0>({', '.join(parts)})  "


def sliced(source, start, end, step, axis=0, to="y@"):
    name = f"s{to[0]}"
    operands = zip("abcd", (start, end, axis, step))
    made = "".join(ints(name + letter, number) for letter, number in operands)
    return f"{made}{to} = Slice({source}, {name}a@, {name}b@, {name}c@, {name}d@)  "


def padded(mode, before, after, to="y@"):
    return f'{ints("p", before, 0, after, 0)}{to} = Pad<mode="{mode}">(x, p@)  '


def slices():
    for start, end, step in product((-2, -1, 0, 1, "n"), ("MIN", -1, 0, 2, "n", "MAX"), (-2, -1, 1, 2)):  # fmt: skip
        yield sliced("x", start, end, step)
    for first, second, start in product((0, 1), (0, 1), (0, 1)):
        yield sliced("x", 1, "MAX", 1, first, "t@") + sliced("t@", start, 2, 1, second)
    cuts = [(1, 9, 1), (0, -1, 1), (0, 9, 2), (-1, -9, -1), (-2, -9, -2), (1, 2**63 - 1, 1)]
    for first, second in product(cuts, cuts):
        yield sliced("x", *first, to="t@") + sliced("t@", *second)
    for start, step in product((0, 1), (1, 2)):
        scalars = f"a@ = Constant<value_int={start}>()  d@ = Constant<value_int={step}>()"
        yield f"{scalars}  e@ = Squeeze(n@)  r@ = Range(a@, e@, d@)  y@ = Gather(x, r@)"
    for indices, axis in product(([0], [-1], [0, 1], [1, 0]), (0, 1, -2)):
        yield f"{ints('i', *indices)}y@ = Gather<axis={axis}>(x, i@)"


def pads():
    for mode, before, after in product(("constant", "edge", "reflect"), (-1, 0, 1, 2), (-1, 0, 1)):
        yield padded(mode, before, after)
        if before > 0 and after >= 0:
            for start, end in product((0, 1), (-1, "MAX")):
                yield padded(mode, before, after, "t@") + sliced("t@", start, end, 1)
    for start, end in product((0, 1), (-1, "MAX")):
        yield sliced("x", start, end, 1)


def regroupings():
    entries = (-1, 0, 1, "n", "m")
    targets = [*product(entries, repeat=1), *product(entries, repeat=2)]
    for target in targets + [(a, 1, b) for a, b in product(entries, repeat=2)]:
        yield f"{ints('t', *target)}y@ = Reshape(x, t@)"
        if 0 in target or "n" in target:
            yield f"{ints('t', *target)}y@ = Reshape<allowzero=1>(x, t@)"
    for axis in range(-3, 4):
        yield f"y@ = Flatten<axis={axis}>(x)"
        yield f"{ints('a', axis)}y@ = Unsqueeze(x, a@)"
        yield f"{ints('a', axis)}{ints('b', 1)}t@ = Unsqueeze(x, b@)  y@ = Squeeze(t@, a@)"


def repeats():
    entries = (0, 1, 2, "n", "m")
    for target in [*product(entries, repeat=1), *product(entries, repeat=2), (1, 1, 1), (2, 1, "m")]:  # fmt: skip
        yield f"{ints('t', *target)}y@ = Expand(x, t@)"
        yield f"{ints('t', *target)}y@ = Tile(x, t@)"


def transposes():
    for axis, first, second in product((0, 2), PERMS, PERMS):
        moved = f"t@ = Transpose<perm={first}>(u@)  y@ = Transpose<perm={second}>(t@)"
        yield f"{ints('a', axis)}u@ = Unsqueeze(x, a@)  {moved}"
    yield from ("y@ = Transpose(x)", "y@ = Transpose<perm=[0,1]>(x)", "y@ = Identity(x)")


def concats():
    parts = sliced("x", 0, 0, 1, 0, "e@") + "g@ = Neg(x)  "
    for inner, outer, part in product((0, 1), (0, -1), ("x", "e@", "g@")):
        if part == "e@" and (inner or outer):
            continue  # the kernel takes this empty part, and leaves its place unwritten
        nested = f"{parts}t@ = Concat<axis={inner}>(x, {part})  y@ = Concat<axis={outer}>"
        yield from (f"{nested}(t@)", f"{nested}(t@, x)", f"{nested}(x, t@)")
        yield f"{parts}y@ = Concat<axis={outer}>(x, {part}, x)"


def casts():
    for first, second in product(TYPES, TYPES):
        there = f"a@ = Cast<to={first}>(x)  b@ = Cast<to={second}>(a@)"
        yield f"{there}  c@ = CastLike(b@, a@)  y@ = Cast<to=1>(c@)"


def tables():
    """Rows of a stored table, in each order of casting, transposing and picking."""
    picks = "b@ = Cast<to=9>(x)  i@ = Cast<to=7>(b@)  "
    for values in ("15360, 16384, 16896, 17408", "15360, 16896, 16384, 17408"):
        table = f"{picks}w@ = Constant<value=float16[2,2] {{{values}}}>()"
        for axis, perm in product((0, 1), ([0, 1, 2], [1, 2, 0], [2, 0, 1])):
            gather, move = f"Gather<axis={axis}>", f"Transpose<perm={perm}>"
            yield f"{table}  a@ = Cast<to=1>(w@)  c@ = {gather}(a@, i@)  y@ = {move}(c@)"
            yield f"{table}  a@ = {gather}(w@, i@)  c@ = {move}(a@)  y@ = Cast<to=1>(c@)"


def arithmetic():
    for op, dims, value in product(("Add", "Sub", "Mul", "Div"), ("", "[1,1]", "[1,1,1]"), (0, 2)):
        yield f"k@ = Constant<value=float{dims} {{{value}}}>()  y@ = {op}(k@, x)"
        integers = f"k@ = Constant<value=int64{dims} {{{value}}}>()  i@ = Cast<to=7>(x)"
        if op != "Div":
            yield f"{integers}  t@ = {op}(i@, k@)  y@ = Cast<to=1>(t@)"


def elementwise():
    """Before or after a Transpose, and with operands that may change nothing."""
    flip, row = "Transpose<perm=[1,0]>", "k@ = Constant<value=float[2] {2, 3}>()"
    for op in ("Relu({})", "Elu({})", "Sub({}, k@)", "Div(k@, {})", "Sub({}, x)", "Mul({0}, {0})"):
        yield f"{row}  y@ = {op.format('x')}"
        yield f"{row}  t@ = {flip}(x)  e@ = {op.format('t@')}  y@ = {flip}(e@)"
    yield "k@ = Constant<value=float[2,1] {2, 3}>()  y@ = Sub(x, k@)"
    constants = ("{1}", "{0}", "{-0.0}", "[1,1,1] {1}", "[2] {1, 1}")
    for op, constant, order in product(("Add", "Sub", "Mul", "Div"), constants, ("x, k@", "k@, x")):
        yield f"k@ = Constant<value=float{constant}>()  y@ = {op}({order})"


def layers():
    signal = f"{ints('a', 1)}u@ = Unsqueeze(x, a@)  w@ = Constant<value=float[1,1,2] {{1, 2}}>()"
    stated = ("group=1", "strides=[1]", "strides=[2]", "pads=[0,0]", "pads=[1,0]", "dilations=[1]")
    for attribute in (*stated, "kernel_shape=[2]", 'auto_pad="SAME_UPPER"'):
        yield f"{signal}  y@ = Conv<{attribute}>(u@, w@)"
    for source, hop in product(("x", "u@"), (1, 2)):
        frames = f"h@ = Constant<value_int={hop}>()  f@ = Constant<value_int=1>()"
        yield f"{ints('a', 2)}u@ = Unsqueeze(x, a@)  {frames}  y@ = STFT({source}, h@, , f@)"
    yield from ("y@ = Dropout(x)", "y@ = Identity(x)")
    for filters, start in product(("1, 2, 0, 0", "1, 2, 3, 4", "3, 4, 1, 2"), (0, 1)):
        wider = f"{signal}  v@ = Constant<value=float[2,1,2] {{{filters}}}>()  c@ = Conv(u@, v@)"
        yield f"{wider}  {sliced('c@', start, start + 1, 1, axis=1)}"
    for op, axes, flag in product(REDUCTIONS, ([], [0], [1]), (0, 1)):
        listed = f"a@ = Constant<value=int64[{len(axes)}] {{{', '.join(map(str, axes))}}}>()"
        yield f"{listed}  y@ = {op}<noop_with_empty_axes={flag}>(x, a@)"
    for outputs in ("y@", "y@, h@", "y@, h@, c@", "s@, y@", "s@, y@, c@", "s@, h@, y@"):
        # The kernel aborts on an empty batch.
        filled = f"{ints('p', 0, 0, 1, 1)}f@ = Pad(x, p@)  {ints('a', 2)}u@ = Unsqueeze(f@, a@)"
        yield f"{filled}  w@ = Constant<value=float[1,4,1] {{1, 2, 3, 4}}>()  {outputs} = LSTM<hidden_size=1>(u@, w@, w@)"
    for other in ("s@", "k@"):
        less = f"s@ = ReduceSum<keepdims=0>(x)  k@ = Neg(s@)  l@ = Less({other}, s@)"
        yield f"{less}  y@ = Cast<to=1>(l@)"
    yield from ("y@ = Constant<value_float=0.0>()", "y@ = Softmax<axis=0>(x)", "y@ = Softmax(x)")


def parts():
    """One part of the first axis, cut out in each way."""
    for index, size in product((0, 1, -1), ("", 1, 2, "n")):
        place = f"i@ = Constant<value_int={index}>()"
        chunk = f"{ints('c', size)}k@ = Squeeze(c@)" if size else ""
        yield f"{place}  {chunk}  s@ = SplitToSequence(x{', k@' * bool(size)})  y@ = SequenceAt(s@, i@)"
        if not size:
            yield f"{place}  s@ = SplitToSequence<keepdims=0>(x)  y@ = SequenceAt(s@, i@)"
            yield f"{place}  y@ = Gather(x, i@)"
    for index, outputs in enumerate(("y@, o@", "o@, y@")):
        yield f"{outputs} = Split<num_outputs=2>(x)"
        for lengths in ((1, 1), (2, 1), (0, "n"), ("m", "m")):
            yield f"{ints('l', *lengths)}{outputs} = Split(x, l@)"
            yield f"{ints('l', *lengths)}i@ = Constant<value_int={index}>()  s@ = SplitToSequence(x, l@)  y@ = SequenceAt(s@, i@)"
    for start, end in product((0, 1, 2), (1, 2, 4, "MAX")):
        yield sliced("x", start, end, 1)


def lists():
    made = "g@ = Neg(x)  h@ = Abs(x)  s@ = SequenceConstruct(x, g@)"
    edits = [f"i@ = Constant<value_int={place}>()  t@ = {edit}" for place in range(-3, 4) for edit in ("SequenceInsert(s@, h@, i@)", "SequenceErase(s@, i@)")]  # fmt: skip
    for edit in (*edits, "t@ = SequenceInsert(s@, h@)", "t@ = SequenceErase(s@)"):
        yield f"{made}  {edit}  y@ = ConcatFromSequence<axis=0>(t@)"
    for axis, new in product((0, -1), (0, 1)):
        yield f"{made}  y@ = ConcatFromSequence<axis={axis}, new_axis={new}>(s@)"
        wider = f"{ints('a', axis)}u@ = Unsqueeze(x, a@)  v@ = Unsqueeze(g@, a@)"
        yield f"{made}  {wider}  y@ = Concat<axis={axis}>({'u@, v@' if new else 'x, g@'})"


FAMILIES = [parts, lists, slices, pads, regroupings, repeats, transposes, concats, casts, tables, arithmetic, elementwise, layers]  # fmt: skip


def model(*bodies):
    nodes = "\n".join(f"{OPERANDS}  {body}".replace("@", f"_{i}") for i, body in enumerate(bodies))
    outputs = ", ".join(f"float[] y_{i}" for i in range(len(bodies)))
    return parse(f"g (float[N,M] x) => ({outputs}) {{ {nodes} }}")


def results(body):
    """By size, wherever the kernels run."""
    values = np.array([0.5, -0.0, 3, 300.25, -7, 1e-9, 70000, 2, 0, 11], np.float32)
    found = {}
    try:
        loaded = session(model(body))
    except Exception:
        return found
    for dims in SIZES:
        try:
            (y,) = loaded.run(None, {"x": np.resize(values, dims)})
        except Exception:
            continue
        found[dims] = y.shape, y.tobytes()
    return found


@pytest.mark.parametrize("family", FAMILIES)
def test_the_forms_agree_with_the_kernels(family):
    bodies = list(family())
    real = {body: results(body) for body in bodies}
    plain, together = model("y@ = Identity(x)"), model(*bodies)
    terms = prove(plain, together).b.terms
    alike = defaultdict(list)
    for body, output in zip(bodies, together.graph.outputs):
        alike[terms[output]].append(body)
    assert 1 < len(alike) < len(bodies)

    for group in alike.values():
        for a, b in itertools.permutations(group, 2):
            assert all(real[a][d] == real[b][d] for d in real[a].keys() & real[b].keys()), (a, b)
        # One of each set of sizes that run is enough to ask about.
        for a, b in itertools.permutations({tuple(real[x]): x for x in group}.values(), 2):
            if real[a].keys() - real[b].keys():
                assert not prove(model(a), model(b)).proven, (a, b)
    for body in bodies:
        if len(real[body]) < len(SIZES):
            assert prove(plain, model(body)).unproven_nodes, body


def test_slices_on_different_axes_may_come_in_any_order():
    rows, columns, more_rows = (1, "MAX", 1, 0), (-1, "MIN", -1, 1), (0, -1, 2, 0)
    a, b = (
        model(sliced("x", *first, "t@") + sliced("t@", *second, "u@") + sliced("u@", *third))
        for first, second, third in [(rows, columns, more_rows), (rows, more_rows, columns)]
    )
    assert prove(a, b).proven


def test_every_form_is_in_a_family():
    ops = {node.op_type for family in FAMILIES for node in model(*family()).graph}
    assert ops >= _FORMS.keys()
