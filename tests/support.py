"""Helpers for tests. They judge with ONNX Runtime directly, never with our own verifier."""

import itertools
import json
import re
import subprocess
import sys
from pathlib import Path

import numpy as np
import onnx_ir as ir
import onnxruntime
import pytest

import onnx_preflight as pf
from common import exact_session, same_bits
from onnx_preflight.dims import dim_names, input_axes

ROOT = Path(__file__).parent.parent
CASES = sorted((ROOT / "tests" / "cases").glob("*.onnxtxt"))
# Python 3.10 only gets an older runtime, which has bugs of its own.
OLD_RUNTIME = tuple(map(int, onnxruntime.__version__.split(".")[:2])) < (1, 32)


def needs_new_runtime(reason):
    return pytest.mark.skipif(OLD_RUNTIME, reason=f"an older ONNX Runtime {reason}")


def parse(text, opset=18, ir_version=10):
    """A model from ONNX text. The header is optional, and MAX and MIN are int64's limits."""
    text = re.sub(r"\bMIN\b", str(-(2**63)), re.sub(r"\bMAX\b", str(2**63 - 1), text))
    if "ir_version" not in text:
        others = ', "com.microsoft": 1' * ("com.microsoft." in text) + ', "lab": 1' * (
            "lab" in text
        )
        text = f'<ir_version: {ir_version}, opset_import: ["": {opset}{others}]>\n{text}'
    return ir.from_onnx_text(text)


def session(model):
    """A session with optimization and prepacking off, for an ir.Model, a proto or a path."""
    if isinstance(model, ir.Model):
        model = ir.to_proto(model)
    return exact_session(model)


def run(model, feed):
    return session(model).run(None, feed)


def make_feed(model, spec):
    """Arrays from {name: shape to fill with distinct numbers, or {"v": literal}}."""
    dtypes = {value.name: value.dtype.numpy() for value in model.graph.inputs}
    with np.errstate(over="ignore"):
        return {
            name: np.array(entry["v"], dtypes[name])
            if isinstance(entry, dict)
            else np.arange(1, 1 + int(np.prod(entry))).reshape(entry).astype(dtypes[name])
            for name, entry in spec.items()
        }


def feeds_at(model, sizes):
    """One feed for each way of giving the model's dims these sizes."""
    names = dim_names(model)
    inputs = [value for value in model.graph.inputs if not value.is_initializer()]
    for chosen in itertools.product(sizes, repeat=len(names)):
        size_of = dict(zip(names, chosen))
        yield make_feed(model, {v.name: [size_of.get(d, d) for d in input_axes(v)] for v in inputs})


def load_case(path):
    """A corpus graph and its feeds."""
    text = path.read_text()
    model = ir.from_onnx_text(text)
    specs = json.loads(text.splitlines()[1].removeprefix("# feeds:"))
    return model, [make_feed(model, spec) for spec in specs]


def interface(model):
    inputs = [v for v in model.graph.inputs if model.ir_version >= 4 or not v.is_initializer()]
    return [(value.name, value.type) for value in (*inputs, *model.graph.outputs)]


def rewritten(rewrite, model, *, sizes=(0, 1, 2, 5), feeds=None, **header):
    """Run a pass. Check the bits wherever the original runs, `modified`, and idempotence."""
    model = parse(model, **header) if isinstance(model, str) else model
    feeds = list(feeds_at(model, sizes) if feeds is None else feeds)
    feeds = [
        f if all(isinstance(v, np.ndarray) for v in f.values()) else make_feed(model, f)
        for f in feeds
    ]
    before, ports, original = ir.to_proto(model), interface(model), session(model)

    result = rewrite(model)
    after = ir.to_proto(result.model)
    assert result.modified == (after != before)
    assert interface(result.model) == ports

    changed, compared = session(after), 0
    for feed in feeds:
        try:
            expected = original.run(None, feed)
        except Exception:  # the original rejects these sizes
            continue
        assert same_bits(expected, changed.run(None, feed)), {k: v.shape for k, v in feed.items()}
        compared += 1
    assert compared, "the original ran on no feed"

    remarks = getattr(rewrite, "remarks", None)
    again = rewrite(result.model)
    assert not again.modified and ir.to_proto(again.model) == after
    if remarks is not None:
        rewrite.remarks = remarks
    return result.model


def op_types(model):
    """The ops of the main graph and its subgraphs, without Constant."""
    return [node.op_type for node in model.graph.all_nodes() if node.op_type != "Constant"]


def static_check(model, *, ignore=(), **options):
    """`check` without the trial load, which takes a process."""
    return pf.check(model, ignore=[*ignore, "load", "spec"], **options)


def command(*args, **options):
    """Run the command as a user would."""
    argv = [sys.executable, "-m", "onnx_preflight", *map(str, args)]
    return subprocess.run(argv, capture_output=True, text=True, check=False, **options)


def renamed(model):
    """The model with other names on all its nodes and inner values, as a minifier leaves it."""
    for index, node in enumerate(model.graph.all_nodes()):
        node.name = f"n{index}"
        for position, value in enumerate(node.outputs):
            if not value.is_graph_output():
                value.name = f"v{index}_{position}"
    for index, value in enumerate(list(model.graph.initializers.values())):
        if not value.is_graph_input():
            value.name = value.const_value.name = f"c{index}"
    return model
