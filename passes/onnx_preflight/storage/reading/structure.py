"""The checks on a ModelProto without which later steps would crash or mislead."""

from __future__ import annotations

import graphlib
from collections.abc import Callable

import onnx
import onnx_ir as ir

from onnx_preflight.errors import InputError
from onnx_preflight.storage.protos import EXPORT_AGAIN, Body, wire
from onnx_preflight.storage.reading.formats import TOO_DEEP

MAX_CALL_DEPTH = 100

# Every value of one graph by name, and whether the walk has passed its definition.
_Scope = dict[str, bool]
_Callees = set[ir.OperatorIdentifier]


class StructureCheck:
    """Checks names and nesting in one walk, and hands each graph and tensor to a callback.

    Attributes:
        is_sorted: Whether every value so far was defined before it was read.
    """

    def __init__(
        self, on_body: Callable[[Body], None], on_tensor: Callable[[onnx.TensorProto], None]
    ) -> None:
        self.is_sorted = True
        self._on_body = on_body
        self._on_tensor = on_tensor
        self._callees: _Callees = set()  # the ops in the function that is being walked

    def check_model(self, model: onnx.ModelProto) -> None:
        """Raise an InputError at the first fault. Doc strings that are not UTF-8 are mended."""
        if not model.graph.output:
            raise InputError("it holds no graph with outputs: it is truncated or not an ONNX model")
        if not model.opset_import:
            raise InputError(f"it imports no opset, so it may be truncated; {EXPORT_AGAIN}")
        if model.training_info:
            raise InputError("it holds training graphs, which would be lost; export for inference")
        if model.configuration and not hasattr(ir, "NodeDeviceConfiguration"):
            raise InputError(
                f"it holds device configurations, which onnx-ir {ir.__version__} would lose; "
                "upgrade onnx-ir"
            )
        _check_utf8(*(opset.domain for opset in model.opset_import))
        _mend_doc_string(model)
        self._check_body(model.graph, outer=[])

        calls: dict[ir.OperatorIdentifier, _Callees] = {}
        for function in model.functions:
            self._callees = set()
            self._check_body(function, outer=[])
            for default in function.attribute_proto:
                self._check_attribute(default, scopes=[])
            calls[function.domain, function.name, function.overload] = self._callees
        _check_calls(calls)

    def _check_body(self, body: Body, outer: list[_Scope]) -> None:
        if len(outer) > wire.MAX_NESTING:
            raise InputError(TOO_DEEP)
        self._on_body(body)
        _mend_doc_string(body)
        if isinstance(body, onnx.GraphProto):
            for tensor in body.initializer:
                self._on_tensor(tensor)
            given = [value.name for value in body.input]
            given += [tensor.name for tensor in body.initializer]
            results = [value.name for value in body.output]
        else:
            given = list(body.input)
            results = list(body.output)

        # Each read of a protobuf field makes new objects, so read them once.
        nodes = list(body.node)
        outputs_by_node = [[name for name in node.output if name] for node in nodes]
        scope = _new_scope(given, outputs_by_node)
        scopes = [scope, *outer]
        for node, outputs in zip(nodes, outputs_by_node):
            self._check_node(node, scopes)
            for name in outputs:
                scope[name] = True
        for name in results:
            if name not in scope:
                raise InputError(
                    f"nothing in graph {body.name} makes its output {name}; {EXPORT_AGAIN}"
                )
        _check_utf8(*scope)

    def _check_node(self, node: onnx.NodeProto, scopes: list[_Scope]) -> None:
        _check_utf8(node.name, node.op_type, node.domain)
        _mend_doc_string(node)
        self._callees.add((node.domain, node.op_type, node.overload))
        for name in node.input:
            if not name:
                continue  # an optional input that is left out
            scope = _scope_of(name, scopes)
            if scope is None:
                reader = node.name or node.op_type
                raise InputError(
                    f"node {reader} reads {name}, which nothing defines; {EXPORT_AGAIN}"
                )
            if not scope[name]:
                self.is_sorted = False
        for attribute in node.attribute:
            self._check_attribute(attribute, scopes)

    def _check_attribute(self, attribute: onnx.AttributeProto, scopes: list[_Scope]) -> None:
        if attribute.ref_attr_name:
            return
        kind = attribute.type
        if kind == attribute.TENSOR:
            self._on_tensor(attribute.t)
        elif kind == attribute.TENSORS:
            for tensor in attribute.tensors:
                self._on_tensor(tensor)
        elif kind == attribute.GRAPH:
            self._check_body(attribute.g, scopes)
        elif kind == attribute.GRAPHS:
            for graph in attribute.graphs:
                self._check_body(graph, scopes)
        elif kind in (attribute.SPARSE_TENSOR, attribute.SPARSE_TENSORS):
            raise InputError(
                f"attribute {attribute.name} is sparse, which is not supported; store it dense"
            )
        elif kind == attribute.UNDEFINED:
            raise InputError(f"attribute {attribute.name} has no type; {EXPORT_AGAIN}")


def _new_scope(given: list[str], outputs_by_node: list[list[str]]) -> _Scope:
    """The scope at the top of a graph, where only its inputs and initializers are defined."""
    if "" in given:
        raise InputError(f"an input or initializer has no name; {EXPORT_AGAIN}")
    scope = dict.fromkeys(given, True)
    for outputs in outputs_by_node:
        for name in outputs:
            if name in scope:
                raise InputError(f"value {name} is defined twice; {EXPORT_AGAIN}")
            scope[name] = False
    return scope


def _scope_of(name: str, scopes: list[_Scope]) -> _Scope | None:
    """The innermost scope that has a name."""
    for scope in scopes:
        if name in scope:
            return scope
    return None


def _mend_doc_string(owner: onnx.ModelProto | onnx.NodeProto | Body) -> None:
    text: str | bytes = owner.doc_string
    if isinstance(text, bytes):  # such as a stack trace with a path in a local encoding
        owner.doc_string = text.decode(errors="backslashreplace")


def _check_utf8(*names: str | bytes) -> None:
    for name in names:
        if isinstance(name, bytes):  # which is how protobuf returns invalid UTF-8
            raise InputError(f"the file is corrupt: a name in it is not UTF-8; {EXPORT_AGAIN}")


def _check_calls(calls: dict[ir.OperatorIdentifier, _Callees]) -> None:
    """Refuse functions that call themselves, or that nest too deeply to be followed."""
    callees = {caller: called & calls.keys() for caller, called in calls.items()}
    try:
        callees_first = list(graphlib.TopologicalSorter(callees).static_order())
    except graphlib.CycleError as error:
        _, cycle = error.args
        _, name, _ = cycle[0]
        raise InputError(
            f"function {name} calls itself, and ONNX allows no such cycle; {EXPORT_AGAIN}"
        ) from None
    depth: dict[ir.OperatorIdentifier, int] = {}
    for function in callees_first:
        depth[function] = 1 + max((depth[callee] for callee in callees[function]), default=0)
    if max(depth.values(), default=0) > MAX_CALL_DEPTH:
        raise InputError(
            f"its function calls are nested deeper than the limit of {MAX_CALL_DEPTH}; inline them"
        )
