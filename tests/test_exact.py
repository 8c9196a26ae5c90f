"""Graphs that tempt a wrong rewrite: the passes keep their results, and `rewrite` publishes them.

After its description and its feeds, a graph may have these headers: `dims` to pin, the `passes` to
run, and `through: hook`.
"""

import re

import onnx_ir as ir
import pytest

import onnx_preflight as pf
from common import same_bits
from onnx_preflight.onnxscript_hook import optimize
from onnx_preflight.verification.runs.float16 import round_every_op
from support import ROOT, interface, load_case, needs_new_runtime, session

pytestmark = needs_new_runtime("lacks some of these ops, and shapes empty results otherwise")

GRAPHS = sorted((ROOT / "tests" / "graphs" / "exact").glob("*.onnxtxt"))


def headers(path):
    return dict(re.findall(r"^# (dims|passes|through): (.*)$", path.read_text(), re.MULTILINE))


def options(path):
    return {key: text.split() for key, text in headers(path).items() if key != "through"}


def original_session(path):
    """A model that the runtime refuses over a stored type means what it gives without any."""
    proto = ir.to_proto(load_case(path)[0])
    try:
        return session(proto)
    except Exception:
        proto.graph.ClearField("value_info")
        return session(proto)


def rounding_every_op(source):
    model = source.clone() if isinstance(source, ir.Model) else pf.load(source)
    round_every_op(model)
    return model


def assert_same_results(path, result):
    original, changed = original_session(path), session(result)
    if path.stem.startswith("fp16"):  # the runtime places its roundings by the graph's form
        original, changed = session(rounding_every_op(path)), session(rounding_every_op(result))
    for feed in load_case(path)[1]:
        assert same_bits(original.run(None, feed), changed.run(None, feed))


@pytest.mark.parametrize("path", GRAPHS, ids=lambda path: path.stem)
def test_the_passes_keep_the_results(path):
    model, _ = load_case(path)
    ports = interface(model)
    if headers(path).get("through") == "hook":
        model = optimize(model)
    else:
        pf.pipeline(**options(path))(model)
        assert not pf.pipeline(**options(path))(model).modified
    assert interface(model) == ports
    assert_same_results(path, model)


@pytest.mark.parametrize("path", GRAPHS, ids=lambda path: path.stem)
def test_rewrite_publishes(path, tmp_path):
    output = tmp_path / "out.onnx"
    assert pf.rewrite(path, output, **options(path)).verification.ok
    assert_same_results(path, output)
