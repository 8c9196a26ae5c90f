"""Seed one bug at a time into a model. A mutation returns whether it applies to the node."""

import numpy as np
import onnx_ir as ir

from onnx_preflight.graph import label

SWAPS = {
    "Add": "Sub", "Sub": "Add", "Mul": "Div", "Div": "Mul", "Relu": "Abs", "Sigmoid": "Tanh",
    "Tanh": "Sigmoid", "Erf": "Tanh", "Sqrt": "Abs", "Sin": "Cos", "Cos": "Sin", "Max": "Min",
    "Less": "Greater", "Log": "Sqrt", "LeakyRelu": "Elu",
}  # fmt: skip
COMPARISONS = ("Less", "LessOrEqual", "Greater", "GreaterOrEqual")
CARRIERS = ("Cast", "Unsqueeze", "Reshape", "Expand", "Sub", "Mul", "Not")


def constant(value):
    tensor = value and ir.convenience.get_const_tensor(value)
    return None if tensor is None or tensor.size > 8 else tensor.numpy()


def set_input(node, index, array):
    new = ir.node("Constant", [], {"value": ir.tensor(array)})
    new.outputs[0].name = f"{node.outputs[0].name}/mutated"
    node.prepend(new)
    node.replace_input_with(index, new.outputs[0])


def become(node, op_type, inputs):
    node.op_type = op_type
    node.attributes.clear()
    node.resize_inputs(len(inputs))
    for index, value in enumerate(inputs):
        node.replace_input_with(index, value)


def is_mask(value, depth=6):
    """Whether it comes, by casts and reshapes, from a comparison or an integer input."""
    node = value.producer()
    if node is None:
        return value.is_graph_input() and value.dtype.is_integer() and len(value.shape) == 2
    if node.op_type in COMPARISONS:
        return True
    data = [v for v in node.inputs if v and constant(v) is None]
    if node.op_type == "Mul" and len(data) > 1:
        return depth > 0 and all(is_mask(v, depth - 1) for v in data)
    return depth > 0 and node.op_type in CARRIERS and bool(data) and is_mask(data[0], depth - 1)


def swapped_op(node, _):
    if node.op_type not in SWAPS:
        return False
    node.op_type = SWAPS[node.op_type]
    return True


def dropped_mask(node, _):
    if node.op_type == "Where" and is_mask(node.inputs[0]):
        kept = [v for v in node.inputs[1:] if constant(v) is None]
    elif node.op_type in ("Add", "Mul") and sum(map(is_mask, node.inputs)) == 1:
        kept = [v for v in node.inputs if not is_mask(v) and constant(v) is None]
    else:
        return False
    if kept:
        become(node, "Identity", kept[:1])
    return bool(kept)


def changed_axis(node, _):
    def other(axis):
        return axis - 1 if axis else 1

    attributes, reduces = node.attributes, node.op_type.startswith("Reduce")
    if node.op_type in ("Softmax", "Concat", "LayerNormalization") and "axis" in attributes:
        attributes["axis"] = ir.AttrInt64("axis", other(attributes["axis"].value))
    elif node.op_type == "Transpose" and "perm" in attributes:
        *rest, a, b = attributes["perm"].value
        attributes["perm"] = ir.AttrInt64s("perm", [*rest, b, a])
    elif reduces and "axes" in attributes:
        attributes["axes"] = ir.AttrInt64s("axes", [other(attributes["axes"].value[0])])
    elif reduces and len(node.inputs) > 1 and constant(node.inputs[1]) is not None:
        set_input(node, 1, np.array([other(constant(node.inputs[1]).flat[0])]))
    else:
        return False
    return True


def slice_bound(node, _):
    for index in (1, 2) if node.op_type == "Slice" and len(node.inputs) > 2 else ():
        bound = constant(node.inputs[index])
        if bound is not None and abs(int(bound[-1])) < 10**9:
            set_input(node, index, np.append(bound[:-1], bound[-1] + 1).astype(bound.dtype))
            return True
    return False


def baked_dim(node, traced):
    """A Shape becomes what it was on one input, as when an exporter traces it."""
    if node.op_type != "Shape" or node.outputs[0].name not in traced:
        return False
    become(node, "Constant", [])
    node.attributes["value"] = ir.AttrTensor("value", ir.tensor(traced[node.outputs[0].name]))
    return True


def inserter(node):
    """A function that adds an op before the node. Integers and lists become constants."""

    def add(op_type, *operands, **attributes):
        inputs = [
            x
            if isinstance(x, ir.Value)
            else add("Constant", value=ir.tensor(np.array(x, np.int64)))
            for x in operands
        ]
        new = ir.node(op_type, inputs, attributes)
        node.prepend(new)
        new.outputs[0].name = f"mutated {len(node.graph)}"
        return new.outputs[0]

    return add


def extends_cache(node):
    return node.op_type == "Concat" and node.inputs[0].is_graph_input()


def keep_of_cache(node, add, condition):
    kept = add("Mul", node.inputs[0], add("Cast", condition, to=ir.DataType.FLOAT))
    node.replace_input_with(0, kept)


def step_without_cache(node, _):
    """The cache reads as zeros when there is a single new token."""
    if not extends_cache(node):
        return False
    add = inserter(node)
    keep_of_cache(node, add, add("Greater", add("Gather", add("Shape", node.inputs[1]), 2), 1))
    return True


def short_cache(node, _):
    """The cache forgets all but its last 200 positions."""
    if not extends_cache(node):
        return False
    add = inserter(node)
    ages = add("Range", add("Gather", add("Shape", node.inputs[0]), 2), 0, -1)
    keep_of_cache(node, add, add("LessOrEqual", add("Unsqueeze", ages, [1]), 200))
    return True


def right_padding_only(node, _):
    """The mask is made anew from its lengths."""
    mask = node.inputs[0] if node.inputs and node.op_type != "Shape" else None
    if mask is None or mask.name != "attention_mask":
        return False
    add = inserter(node)
    positions = add("Range", 0, add("Gather", add("Shape", mask), 1), 1)
    inside = add("Less", positions, add("ReduceSum", mask, [1]))
    node.replace_input_with(0, add("Cast", inside, to=ir.DataType.INT64))
    return True


KINDS = (swapped_op, dropped_mask, changed_axis, slice_bound, baked_dim)
DECODER_KINDS = (step_without_cache, short_cache, right_padding_only)


def mutants(model, kind, traced, rng):
    """Copies of the model with one node mutated, in random order, each with that node's label."""
    scout = list(model.clone().graph.all_nodes())
    places = [index for index, node in enumerate(scout) if kind(node, traced)]
    nodes = list(model.graph.all_nodes())
    for index in rng.permutation(places):
        mutant = model.clone()
        if kind(list(mutant.graph.all_nodes())[index], traced):
            yield mutant, label(nodes[index])


def disguise(model, rng):
    """Deal the names of the inner values out anew, so that each name misleads."""
    values = [v for node in model.graph.all_nodes() for v in node.outputs if v.name]
    values = [v for v in values if v not in model.graph.outputs]
    names = [f"{v.name}~" if v.graph is not model.graph else v.name for v in values]
    unique = list(dict.fromkeys(names))
    unique += [f"spare {index}" for index in range(len(names) - len(unique))]
    for value, name in zip(values, rng.permutation(unique)):
        value.name = str(name)
    for node in model.graph.all_nodes():
        node.name = None
