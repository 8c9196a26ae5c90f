"""Things that exporters leave in a model: it runs, but should not be shipped with them."""

from __future__ import annotations

import itertools
import re
from collections.abc import Iterator, Mapping

import onnx_ir as ir

from onnx_preflight.analysis import Analysis
from onnx_preflight.checks.findings import (
    MODEL,
    Entry,
    Kind,
    warning,
)
from onnx_preflight.dims import InputAxis
from onnx_preflight.graph import all_graphs, is_op, label, stored_tensor
from onnx_preflight.storage import equal_tensors, is_transpose_of
from onnx_preflight.units import show_bytes

_LEAST_WEIGHT = 1024  # bytes; exporters repeat smaller constants freely
_MAX_TRANSPOSE_PAIRS = 256
_MAX_TEXT = 4096  # characters of each text that are searched for a path
_MERGE = "Run `onnx-preflight rewrite`, which keeps only copies that a quantizer or fusion needs."
_MERGE_TIED = "Unless you will quantize the model, run `onnx-preflight rewrite --merge-tied`."
_LAYER_NUMBER = re.compile(r"(?<=[._])\d+(?=[._])")
_SOURCE_PATH = re.compile(
    r"(?<![\w:/.\\-])(?:[A-Za-z]:[\\/]|/)(?:[\w.+@-]+[\\/])+[\w.+-]+\.(?:py|ipynb)\b"
    r"|(?<![\w:/.\\-])(?:/home/|/Users/|[A-Za-z]:\\Users\\)[\w.+@/\\-]+"
)


def shared_dim_names(model: ir.Model, facts: Analysis) -> Iterator[Entry]:
    """Axes that have the same name, although no nodes require them to be equal."""
    groups = facts.linked_dims()
    inputs = {value.name: value for value in model.graph.inputs}
    by_name: dict[str, dict[str, InputAxis]] = {}
    for axis in facts.input_axes:
        if axis.declared is not None and axis.default is None and _holds_data(inputs[axis.input]):
            by_name.setdefault(axis.declared, {}).setdefault(groups[axis.dim], axis)
    for name, unrelated in by_name.items():
        first, *others = unrelated.values()
        second = next(
            (a for a in others if _may_differ(inputs[first.input], inputs[a.input])), None
        )
        if second is not None:
            yield warning(
                first.input,
                Kind.SHARED_DIM_NAME,
                f"{first.label} and {second.label} are both named {name}, but no node needs them "
                "to be equal; where they differ, ONNX Runtime can reuse a buffer of the wrong size",
                "If their sizes can differ, export them with names of their own.",
            )


def _may_differ(a: ir.Value, b: ir.Value) -> bool:
    """False for the caches of two layers, and for inputs that only different branches read."""
    unnumbered = {_LAYER_NUMBER.sub("", str(value.name)) for value in (a, b)}
    if a is not b and len(unnumbered) == 1 and a.shape == b.shape:
        return False
    readers = [{use.node.graph for use in value.uses()} for value in (a, b)]
    return a.graph in readers[0] | readers[1] or not readers[0].isdisjoint(readers[1])


def _holds_data(value: ir.Value) -> bool:
    """False for an unused input, and for an integer vector such as the lengths of the rows."""
    is_integer_vector = (
        value.dtype is not None and value.dtype.is_integer() and len(value.shape or ()) == 1
    )
    return bool(value.uses()) and not is_integer_vector


def weights_as_inputs(model: ir.Model) -> Iterator[Entry]:
    """A default with one element may be meant as an option, so only larger ones warn."""
    defaults = [v for v in model.graph.inputs if v.is_initializer() and v.const_value is not None]
    weights = [v for v in defaults if v.const_value is not None and v.const_value.size > 1]
    if model.ir_version >= 4 and weights:
        yield warning(
            str(weights[0].name),
            Kind.WEIGHTS_AS_INPUTS,
            "it is stored but also listed as an input, so no tool may fold, fuse or prepack it",
            "Unless callers override them, run `onnx-preflight rewrite --freeze-defaults`.",
            also=[str(value.name) for value in defaults if value is not weights[0]],
        )


def duplicate_weights(model: ir.Model) -> Iterator[Entry]:
    weights = {}
    for graph in all_graphs(model):
        constants = (node.outputs[0] for node in graph if is_op(node, "Constant") and node.outputs)
        for value in (*graph.initializers.values(), *constants):
            tensor = stored_tensor(value, model)
            if tensor is not None and tensor.dtype != ir.DataType.STRING:
                if tensor.nbytes >= _LEAST_WEIGHT:
                    weights[value] = tensor
    for first, *copies in equal_tensors(weights):
        yield _stored_twice(first, copies, weights[first], "the same", _MERGE)
        for copy in copies:
            del weights[copy]
    for first, second in itertools.islice(_transposed_shapes(weights), _MAX_TRANSPOSE_PAIRS):
        if is_transpose_of(weights[first], weights[second]):
            is_table = any(map(_is_only_looked_up, (first, second)))
            fix = _MERGE_TIED if is_table else "Store one, and transpose it where it is read."
            yield _stored_twice(first, [second], weights[first], "its transpose", fix)


def _is_only_looked_up(value: ir.Value) -> bool:
    return all(is_op(node, "Gather") and index == 0 for node, index in value.uses())


def _transposed_shapes(
    weights: Mapping[ir.Value, ir.TensorProtocol],
) -> Iterator[tuple[ir.Value, ir.Value]]:
    """Matrices of one type whose shapes are each other's reverse, the largest first."""
    seen: dict[tuple[ir.DataType, tuple[int, ...]], list[ir.Value]] = {}
    for value, tensor in sorted(weights.items(), key=lambda item: -item[1].nbytes):
        dims = tuple(tensor.shape.numpy())
        if len(dims) == 2:
            yield from ((earlier, value) for earlier in seen.get((tensor.dtype, dims[::-1]), ()))
            seen.setdefault((tensor.dtype, dims), []).append(value)


def _stored_twice(
    first: ir.Value, copies: list[ir.Value], tensor: ir.TensorProtocol, relation: str, fix: str
) -> Entry:
    others = f" and {len(copies) - 1:,} more" if len(copies) > 1 else ""
    return warning(
        str(first.name),
        Kind.DUPLICATE_WEIGHTS,
        f"{relation} is stored again as {copies[0].name}{others}, "
        f"which takes {show_bytes(tensor.nbytes * len(copies))}",
        fix,
    )


def source_paths(model: ir.Model) -> Iterator[Entry]:
    holders: list[tuple[str, ir.Model | ir.Graph | ir.Node]] = [(MODEL, model)]
    for graph in all_graphs(model):
        holders += [(MODEL, graph), *((label(node), node) for node in graph)]
    paths = {}
    for name, holder in holders:
        for text in (holder.doc_string or "", *holder.metadata_props.values()):
            if name not in paths and (match := _SOURCE_PATH.search(text[:_MAX_TEXT])):
                paths[name] = match[0]
    if paths:
        first, *others = paths
        yield warning(
            first,
            Kind.SOURCE_PATHS,
            f"its metadata holds paths of the machine that exported it, such as {paths[first]}",
            "Run `onnx-preflight rewrite --strip`.",
            also=others,
        )
