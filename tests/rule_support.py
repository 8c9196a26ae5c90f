"""Small graphs around one node, with every claim about them held against ONNX Runtime."""

import onnx_ir as ir

import onnx_preflight as pf
from onnx_preflight.analysis.symbolic import Origin, symbols_of
from shape_truth import all_values, tracing_session, wrong_claims
from support import feeds_at, parse

SIZES = (0, 1, 2, 3, 4, 5, 8, 13)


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
