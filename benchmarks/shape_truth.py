"""Holding stated shapes against those that ONNX Runtime really produces."""

import onnx

from common import exact_session
from onnx_preflight.analysis import INTEGER_RANGES, Expr, Origin, evaluate
from onnx_preflight.analysis.symbolic import symbols_of, wrap
from onnx_preflight.dims import input_axes


def tracing_session(proto):
    """A session that gives out every value of the main graph."""
    traced = onnx.ModelProto()
    traced.CopyFrom(proto)
    present = {output.name for output in traced.graph.output}
    names = (name for node in traced.graph.node for name in node.output)
    traced.graph.output.extend(onnx.ValueInfoProto(name=n) for n in names if n and n not in present)
    return exact_session(traced)


def all_values(session, feed):
    names = [output.name for output in session.get_outputs()]
    found = zip(names, session.run(names, feed))
    return {name: value for name, value in found if hasattr(value, "shape")}


def input_sizes(model, feed):
    given = [(input_axes(v), feed[v.name]) for v in model.graph.inputs if v.name in feed]
    pairs = (pair for axes, array in given for pair in zip(axes or (), getattr(array, "shape", ())))
    return {axis: size for axis, size in pairs if isinstance(axis, str)}


def wrong_claims(model, analysis, feed, values):
    """Each value whose symbolic fact, or whose entry in `shapes_at`, is untrue for this run."""
    sizes, wrong = input_sizes(model, feed), []
    shapes = {name: array.shape for name, array in feed.items() if hasattr(array, "shape")}
    concrete = analysis.shapes_at(shapes)

    def holds(claim, real):
        if not isinstance(claim, Expr):
            return claim is None or claim == real
        if all(s.name in sizes for s in claim.symbols):
            return evaluate(claim, sizes) == real and claim.lo <= real <= claim.hi
        if claim in claim.symbols and claim.origin is not Origin.INPUT:
            sizes[claim.name] = real  # a length keeps its size from here on
        return claim.lo <= real <= claim.hi

    def spans(span, array):
        if any(s.name not in sizes for s in symbols_of((span.least, span.most))):
            return True
        least, most = (evaluate(end, sizes) for end in (span.least, span.most))
        if span.wrapped:
            ends = (wrap(end, *INTEGER_RANGES[fact.dtype]) for end in (least, most))
            return not span.attained or all(end in array for end in ends)
        if span.step and array.ravel().tolist() != list(range(least, most + 1, span.step)):
            return False
        if not all(spans(column, array[..., i]) for i, column in enumerate(span.columns)):
            return False
        if span.attained:
            return (least, most) == (array.min(), array.max())
        return least <= array.min() and array.max() <= most

    for name in (
        value.name for node in model.graph for value in node.outputs if value.name in values
    ):
        array, fact = values[name], analysis[name]
        claims = [(dims, array.shape) for dims in (fact.dims, concrete[name]) if dims is not None]
        if fact.elements is not None and fact.dtype in INTEGER_RANGES:
            claims.append((fact.elements, array.ravel().tolist()))
        if fact.span is not None and array.size and not spans(fact.span, array):
            wrong.append(f"{name}: stated {fact.span}, really {array.tolist()}, at {sizes}")
        for claimed, real in claims:
            if len(claimed) != len(real) or not all(map(holds, claimed, real)):
                wrong.append(f"{name}: stated {claimed}, really {real}, at {sizes}")
    return wrong


def wrong_annotations(model, feed, values):
    """Each stored annotation that is untrue for this run. Equal names must be equal sizes."""
    sizes, wrong = input_sizes(model, feed), []
    for value in (value for node in model.graph for value in node.outputs):
        if value.shape is not None and value.name in values:
            real = values[value.name].shape
            stated = [
                dim
                if isinstance(dim, int)
                else sizes.setdefault(dim.value, size)
                if dim.value
                else size
                for dim, size in zip(value.shape, real)
            ]
            if len(value.shape) != len(real) or tuple(stated) != real:
                wrong.append(f"{value.name}: annotated {value.shape}, really {real}")
    return wrong
