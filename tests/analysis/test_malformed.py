"""A malformed node costs only its facts: ONNX's node tests and the corpus, damaged at random."""

import os
import random

import numpy as np
import onnx_ir as ir
import pytest

import onnx_preflight as pf
from node_cases import cases, variants
from onnx_preflight.analysis import can_evaluate, evaluate_node
from onnx_preflight.analysis.call import RULES
from onnx_preflight.graph import all_nodes, stored_tensor
from onnx_preflight.targets import misinferences
from support import CASES, load_case, parse

SCALE = int(os.environ.get("PREFLIGHT_SCALE", "1"))
NUMBERS = (0, 0, 1, 1, 2, 3, -1, -2, 7, 99, -99, 2**31, 2**63 - 1, -(2**63))
OPS = [*sorted(RULES), ("", "If"), ("", "Loop"), ("", "Scan"), ("", "SequenceMap")]
ATTRIBUTES = [
    "axes",
    "axis",
    "bits",
    "blocksize",
    "dilations",
    "group",
    "keepdims",
    "kernel_shape",
    "kv_num_heads",
    "N",
    "new_axis",
    "num_heads",
    "num_outputs",
    "output_padding",
    "pads",
    "perm",
    "q_num_heads",
    "split",
    "strides",
    "to",
    "transA",
    "value",
]


def numbers(rng, count):
    return [rng.choice(NUMBERS) for _ in range(count)]


def any_tensor(rng):
    shape = [rng.choice((0, 1, 1, 2, 3)) for _ in range(rng.choice((0, 1, 1, 1, 2, 3)))]
    array = np.array(numbers(rng, int(np.prod(shape))), np.int64).reshape(shape)
    return ir.tensor(array.astype(rng.choice(("int64", "int64", "int32", "float32", "bool"))))


def any_operand(rng, model):
    """A new constant, or a new input of any rank."""
    value = ir.Value(name=f"v{rng.getrandbits(40)}")
    if rng.random() < 0.6:
        value.const_value = any_tensor(rng)
        model.graph.register_initializer(value)
    else:
        value.dtype = rng.choice((ir.DataType.FLOAT, ir.DataType.INT64))
        value.shape = ir.Shape([rng.choice((0, 1, 4, "A", "B")) for _ in range(rng.randrange(6))])
        model.graph.inputs.append(value)
    return value


def set_attribute(rng, model, node):
    name = rng.choice([*node.attributes] if node.attributes and rng.random() < 0.6 else ATTRIBUTES)
    node.attributes[name] = rng.choice(
        (
            ir.AttrInt64(name, rng.choice(NUMBERS)),
            ir.AttrInt64(name, rng.choice(NUMBERS)),
            ir.AttrInt64s(name, numbers(rng, rng.randrange(5))),
            ir.AttrInt64s(name, numbers(rng, rng.randrange(5))),
            ir.AttrFloat32(name, rng.choice((0.0, 1.5, float("nan")))),
            ir.AttrFloat32s(name, [0.5, float("inf")]),
            ir.AttrString(name, rng.choice(("", "SAME_UPPER", "ij,...k->z"))),
            ir.AttrTensor(name, any_tensor(rng)),
        )
    )


def drop_attribute(rng, model, node):
    if node.attributes:
        del node.attributes[rng.choice([*node.attributes])]


def replace_input(rng, model, node):
    if node.inputs:
        value = None if rng.random() < 0.15 else any_operand(rng, model)
        node.replace_input_with(rng.randrange(len(node.inputs)), value)


def change_input_count(rng, model, node):
    known = len(node.inputs)
    node.resize_inputs(rng.randrange(known + 3))
    for index in range(known, len(node.inputs)):
        node.replace_input_with(index, any_operand(rng, model))


def change_op(rng, model, node):
    node.domain, node.op_type = rng.choice(OPS)


def shorten_body(rng, model, node):
    for attr in node.attributes.values():
        if attr.type == ir.AttributeType.GRAPH and not attr.is_ref():
            if values := rng.choice((attr.value.inputs, attr.value.outputs)):
                values.pop()


DAMAGES = (
    *(set_attribute, replace_input) * 2,
    drop_attribute,
    change_input_count,
    change_op,
    shorten_body,
)


@pytest.fixture(scope="module")
def protos_by_op():
    found = {"corpus": [ir.to_proto(load_case(path)[0]) for path in CASES]}
    for case in cases():
        if "expanded" not in case.name:
            for _, proto, _ in variants(case, freeze_integers=True):
                found.setdefault(proto.graph.node[-1].op_type, []).append(proto)
    return found


def damaged(rng, protos_by_op):
    op = "corpus" if rng.random() < 0.1 else rng.choice([*protos_by_op])
    model = ir.from_proto(rng.choice(protos_by_op[op]))
    for _ in range(rng.randint(1, 3)):
        rng.choice(DAMAGES)(rng, model, rng.choice(list(all_nodes(model))))
    return model


def ask_everything(model):
    facts = pf.analyze(model)
    misinferences(facts)
    for node in filter(can_evaluate, model.graph):
        tensors = [stored_tensor(value, model) for value in node.inputs]
        stored = all(t is not None or v is None for t, v in zip(tensors, node.inputs))
        if stored and (facts[node.outputs[0]].count or 0) < 10_000:
            evaluate_node(facts, node, [None if t is None else t.numpy() for t in tensors])
    return facts


def test_no_damage_makes_the_analysis_raise(protos_by_op):
    runs, known = 4000 * SCALE, 0
    for seed in range(runs):
        model = damaged(random.Random(seed), protos_by_op)
        known += ask_everything(model)[model.graph.outputs[0]].dims is not None
        if seed % 4 == 0:
            pf.analyze(model).for_report()
    assert runs * 0.2 < known < runs * 0.9  # the damage reaches the rules, and stops some


@pytest.mark.parametrize(
    "node",
    [
        "Conv<strides=[0]>(x, x)",
        "Gemm(x, x)",
        "Cast(x)",
        "Cast<to=999>(x)",
        "Transpose<perm=[0, 1, 5]>(x)",
        'Flatten<axis="one">(x)',
        "Concat<axis=0>()",
        "If(x)",
    ],
)
def test_a_malformed_node_costs_only_its_own_facts(node):
    facts = pf.analyze(parse(f"g (float[N,2,3] x) => (y, z) {{ y = {node} z = Neg(x) }}"))
    assert not any(isinstance(dim, int) for dim in facts["y"].dims or ())
    assert str(facts["z"].dims) == "(N, 2, 3)"


@pytest.mark.parametrize(
    ("rule", "error"),
    [
        (lambda call: call.shpae(), AttributeError),
        (lambda call: call.result(call.shape() + 1), TypeError),
        (lambda call: call.result([call.shape()[3]]), IndexError),
        (lambda call: call.result([call.shape()[0] * call.attr("fctor")]), TypeError),
        (lambda call: call.result([call.shape()[0] + call.attr("pda")]), TypeError),
    ],
)
def test_a_mistake_in_a_rule_raises(rule, error, monkeypatch):
    monkeypatch.setitem(RULES, ("lab", "Op"), rule)
    with pytest.raises(error):
        pf.analyze(parse("g (float[N] x) => (y) { y = lab.Op(x) }"))


@pytest.mark.parametrize("node", ["Cast<to=1>()", "Loop<body=1.5>(c)", "Sub(c)", "Sub(c, c, c)"])
def test_check_sees_past_a_malformed_node(node):
    report = pf.check(
        parse(f"""g (float[N] x) => (y, z) <int64[2,1] c = {{1, 2}}, int64[1] s = {{1}},
            int64[1] e = {{MAX}}> {{ y = {node} z = Slice(x, s, e) }}""")
    )
    assert "slice-sentinel" in [finding.kind for finding in report.findings]


@pytest.mark.parametrize(
    "node", ["If()", "If(c)", "If<then_branch=1>(c)", "Shape()", "Loop<body=1.5>(c)"]
)
def test_the_passes_leave_a_malformed_node(node):
    model = parse(f"g (float[N] x) => (y) <bool c = {{1}}> {{ y = {node} }}")
    op_type = model.graph[0].op_type
    assert [left.op_type for left in pf.pipeline()(model).model.graph] == [op_type]
