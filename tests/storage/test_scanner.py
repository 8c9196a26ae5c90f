"""The scanner must agree with protobuf on every file: valid, mutated or truncated."""

import io
import os
import random

import numpy as np
import onnx
import pytest
from google.protobuf.message import DecodeError
from onnx import helper, numpy_helper

from onnx_preflight.storage.protos import Tokens, tensors_in, wire
from weight_support import halves

ROUNDS = 3000 * int(os.environ.get("PREFLIGHT_FUZZ", "1"))


def tensors_everywhere():
    def tensor(name):
        return numpy_helper.from_array(halves(12, seed=len(name)), name)

    def graph(name, nodes=()):
        floats = helper.make_tensor(f"{name}_floats", onnx.TensorProto.FLOAT, [6], range(6))
        return helper.make_graph(nodes, name, [], [], [tensor(name), floats], doc_string="doc")

    attributes = {"t": tensor("t"), "ts": [tensor("t1"), tensor("t22")], "gs": [graph("listed")]}
    attributes |= {"ints": [1, -1, 300], "floats": [0.5, 2.0], "strings": ["", "LEAF", "long" * 9]}
    node = helper.make_node("Op", ["a"], ["b"], g=graph("inner"), f=0.5, i=-1, **attributes)
    default = helper.make_attribute("default", tensor("default"))
    function = helper.make_function("lab", "F", [], [], [node], [], attribute_protos=[default])
    return helper.make_model(graph("main", [node]), functions=[function]).SerializeToString()


def canonical(model):
    for tensor in tensors_in(model):
        if tensor.data_type == tensor.FLOAT and tensor.float_data and not tensor.raw_data:
            # Through the wire format, which keeps the payload of a NaN.
            only = onnx.TensorProto.FromString(tensor.SerializeToString())
            only.DiscardUnknownFields()
            for field, _ in only.ListFields():
                if field.name != "float_data":
                    only.ClearField(field.name)
            tensor.raw_data = only.SerializeToString()[-4 * len(tensor.float_data) :]
            tensor.ClearField("float_data")
    return model.SerializeToString()


def by_protobuf(data):
    try:
        return canonical(onnx.ModelProto.FromString(data))
    except DecodeError:
        return None


def by_scanner(data):
    """Lift the tensors out, parse the rest, and splice them back into what protobuf writes."""
    tokens = Tokens()
    try:
        rest = wire.lift(io.BytesIO(data), lambda at, n: tokens.add(data[at : at + n]), smallest=16)
        model = onnx.ModelProto.FromString(rest)
    except (wire.Malformed, DecodeError):
        return None, 0
    whole = b"".join(wire.splice(model.SerializeToString(), tokens, len))
    return canonical(onnx.ModelProto.FromString(whole)), len(tokens.items)


def field(number, payload):
    length = bytes([len(payload) & 0x7F | 0x80, len(payload) >> 7])
    return bytes([number << 3 | 2]) + length + payload


def test_every_tensor_is_lifted_and_comes_back():
    data = tensors_everywhere()
    count = len(list(tensors_in(onnx.ModelProto.FromString(data))))
    assert by_scanner(data) == (by_protobuf(data), count)


def test_every_truncation():
    data = tensors_everywhere()
    for end in range(len(data)):
        assert by_scanner(data[:end])[0] == by_protobuf(data[:end]), end


def test_mutations():
    rng, original, parsed = random.Random(0), tensors_everywhere(), 0
    for _ in range(ROUNDS):
        data = bytearray(original)
        for _ in range(rng.choice([1, 1, 2, 4])):
            at, count = rng.randrange(len(data)), rng.randrange(1, 9)
            kind = rng.randrange(8)
            if kind < 3:
                data[at] ^= 1 << rng.randrange(8)
            elif kind < 6:
                data[at] = rng.choice([0, 0x0B, 0x0C, 0x22, 0x2A, 0x4A, 0x80, 0xFF, count])
            else:
                data[at : at + count * (kind - 6)] = rng.randbytes(rng.randrange(9))
        expected = by_protobuf(bytes(data))
        assert by_scanner(bytes(data))[0] == expected, data.hex()
        parsed += expected is not None
    assert ROUNDS // 10 < parsed < ROUNDS


RAW, FLOATS, FLOAT = field(9, bytes(range(32))), field(4, np.ones(8, "<f4").tobytes()), b"\x10\x01"


@pytest.mark.parametrize(
    "graph",
    [
        field(5, RAW + field(9, b"last wins")),
        field(5, field(9, b"first loses") + RAW),
        field(5, FLOAT + FLOATS + FLOATS),
        field(5, FLOAT + FLOATS + b"\x25\0\0\0\0"),
        field(5, FLOAT + FLOATS + b"\x10\x0e"),
        field(5, FLOAT + FLOATS + b"\xfb\x01\xfc\x01" + FLOATS),
        field(5, FLOAT + field(4, bytes(33))),
        field(5, b"\xfb\x01" + RAW + b"\xfc\x01" + RAW),
        field(5, b"\x4a\xa0\x80\x80\x80\x80\x00" + bytes(32)),
        field(1, field(5, field(5, FLOAT + FLOATS) + field(5, FLOAT + FLOATS))),
    ],
)
def test_encodings_that_no_writer_uses(graph):
    for data in (field(7, graph), field(7, graph) * 2):
        assert by_scanner(data)[0] == by_protobuf(data)


def test_a_tensor_after_a_long_list_is_lifted():
    items = onnx.AttributeProto(name="t", ints=range(5000), strings=[b"LEAF"] * 2000)
    tensor = onnx.AttributeProto(t=numpy_helper.from_array(halves(12, seed=0)))
    message = items.SerializeToString() + tensor.SerializeToString()
    for number in (5, 1, 7):  # in a node, in a graph, in a model
        message = bytes([number << 3 | 2]) + wire._encode_varint(len(message)) + message
    assert by_scanner(message) == (by_protobuf(message), 1)
