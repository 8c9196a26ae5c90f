"""The constants of the memory estimate, against ONNX Runtime."""

import sys

import pytest

import onnx_preflight as pf
from onnx_preflight.memory.ort.session import NODE_BYTES, SESSION_BYTES
from support import parse

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="the estimate models Linux")


def measured(nodes):
    body = " ".join(f"x{i + 1} = Neg(x{i})" for i in range(nodes))
    model = parse(f"g (float[4] x0) => (float[4] x{nodes}) {{ {body} }}")
    return pf.plan(model, measure=True).measured_bytes


def test_what_a_session_and_a_node_cost():
    one, many = measured(1), measured(5001)
    assert SESSION_BYTES / 2 < one < SESSION_BYTES * 2
    assert NODE_BYTES / 2 < (many - one) / 5000 < NODE_BYTES * 2
