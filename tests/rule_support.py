"""Small graphs around one node, with every claim about them held against ONNX Runtime."""

import itertools

import numpy as np
import onnx_ir as ir
import onnxruntime
from onnxruntime.capi import onnxruntime_pybind11_state as errors

import onnx_preflight as pf
from onnx_preflight.analysis.call import Frame
from onnx_preflight.analysis.symbolic import Origin, symbols_of
from shape_truth import all_values, tracing_session, wrong_claims
from support import feeds_at, parse, session

SIZES = (0, 1, 2, 3, 4, 5, 8, 13)
REFUSALS = (
    errors.Fail,
    errors.InvalidArgument,
    errors.InvalidGraph,
    errors.RuntimeException,
    errors.NotImplemented,
)
QUIET = onnxruntime.RunOptions()
QUIET.log_severity_level = 4


def runs_checked(inputs, body, *, opset=21, sizes=SIZES, complete=True):
    """Check every claim wherever the graph runs, and count those runs."""
    model = parse(f"g ({inputs}) => (y) {{ {body} }}", opset)
    analysis, runs = pf.analyze(model), 0
    try:
        traced = tracing_session(ir.to_proto(model))
    except Exception:
        return 0
    for feed in feeds_at(model, sizes):
        try:
            values = all_values(traced, feed)
        except Exception:
            continue
        runs += 1
        assert not wrong_claims(model, analysis, feed, values), body
    for value in model.graph[-1].outputs if complete and runs else ():
        dims = analysis[value].dims
        if value.name:
            assert dims is not None and analysis[value].dtype is not None, body
            assert analysis[value].dtype.numpy() == values[value.name].dtype, body
            assert all(s.origin is Origin.INPUT for s in symbols_of(dims)), (body, dims)
    return runs


def const(name, values, dtype="int64"):
    shape, listed = (f"[{len(values)}]", values) if isinstance(values, list) else ("", [values])
    return f"{name} = Constant<value={dtype}{shape} {{{', '.join(map(str, listed))}}}>() "


def filled(name, shape, dtype="float"):
    return (
        const(f"{name}_shape", shape)
        + f"{name} = ConstantOfShape<value={dtype}[1] {{1}}>({name}_shape) "
    )


def vectors(numbers, *lengths):
    """Every int64 vector of these lengths over these numbers."""
    return [np.array(v, np.int64) for n in lengths for v in itertools.product(numbers, repeat=n)]


def kernel_of(body, dtypes, opset=21):
    """A model whose inputs take any shape, and a function from a feed to all values or to None."""
    header = f'<ir_version: 10, opset_import: ["": {opset}, "ai.onnx.ml": 3]>'
    model = parse(f"{header} g ({', '.join(dtypes)}) => (y) {{ {body} }}")
    for value in model.graph.inputs:
        value.dtype = ir.DataType.from_numpy(np.dtype(dtypes[value.name]))
    model.graph.outputs[:] = [value for value in model.graph[-1].outputs if value.name]
    names = [value.name for value in model.graph.outputs]
    try:
        loaded = session(model)
    except REFUSALS:
        return model, lambda feed: None

    def kernel(feed):
        try:
            return dict(zip(names, loaded.run(None, feed, QUIET)))
        except REFUSALS:
            return None

    return model, kernel


def fact_of(array):
    elements = array.ravel().tolist()
    return pf.Fact(ir.DataType.from_numpy(array.dtype), array.shape, tuple(elements))


def call_on(model, feed):
    """The model's first node with these arrays as its operands."""
    node = model.graph[0]
    inputs = [value and fact_of(feed[value.name]) for value in node.inputs]
    return pf.Call(node, inputs, Frame(model.opset_imports))
