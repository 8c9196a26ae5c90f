"""The checks on a ModelProto without which later steps would crash or mislead."""

from __future__ import annotations

import graphlib
import math
from collections.abc import Callable, Iterator

import onnx
import onnx_ir as ir

from onnx_preflight.errors import InputError
from onnx_preflight.storage.formats import TOO_DEEP
from onnx_preflight.storage.wire import MAX_NESTING

MAX_CALL_DEPTH = 100
_AGAIN = "export the model again"

Body = onnx.GraphProto | onnx.FunctionProto
_FunctionId = tuple[str, str, str]


class Structure:
    """Checks names and nesting in one walk, and hands each graph and tensor to a callback.

    Attributes:
        is_sorted: Whether every value is defined before it is read.
    """

    def __init__(
        self,
        model: onnx.ModelProto,
        on_body: Callable[[Body], None],
        on_tensor: Callable[[onnx.TensorProto], None],
    ) -> None:
        self.is_sorted = True
        self._on_body, self._on_tensor = on_body, on_tensor
        self._called: set[_FunctionId] = set()
        if not model.graph.output:
            raise InputError("it holds no graph with outputs: it is truncated or not an ONNX model")
        if not model.opset_import:
            raise InputError(f"it imports no opset, so it may be truncated; {_AGAIN}")
        if model.training_info:
            raise InputError("it holds training graphs, which would be lost; export for inference")
        _check_text(*(opset.domain for opset in model.opset_import))
        _mend_doc_string(model)
        self._body(model.graph, [])
        calls: dict[_FunctionId, set[_FunctionId]] = {}
        for function in model.functions:
            self._called = calls[function.domain, function.name, function.overload] = set()
            self._body(function, [])
            for default in function.attribute_proto:
                self._attribute(default, [])
        _check_calls(calls)

    def _body(self, body: Body, outer: list[dict[str, bool]]) -> None:
        if len(outer) > MAX_NESTING:
            raise InputError(TOO_DEEP)
        self._on_body(body)
        _mend_doc_string(body)
        if isinstance(body, onnx.GraphProto):
            for tensor in body.initializer:
                self._on_tensor(tensor)
            given = [*(v.name for v in body.input), *(t.name for t in body.initializer)]
            results = [value.name for value in body.output]
        else:
            given, results = list(body.input), list(body.output)
        if "" in given:
            raise InputError(f"an input or initializer has no name; {_AGAIN}")
        ready = dict.fromkeys(given, True)
        nodes = [(node, node.output[:]) for node in body.node]
        for _, outputs in nodes:
            for name in filter(None, outputs):
                if name in ready:
                    raise InputError(f"value {name} is defined twice; {_AGAIN}")
                ready[name] = False
        scopes = [ready, *outer]
        for node, outputs in nodes:
            self._node(node, scopes)
            ready.update((name, True) for name in outputs if name)
        for name in results:
            if name not in ready:
                raise InputError(f"nothing in graph {body.name} makes its output {name}; {_AGAIN}")
        _check_text(*ready)

    def _node(self, node: onnx.NodeProto, scopes: list[dict[str, bool]]) -> None:
        _check_text(node.name, node.op_type, node.domain)
        _mend_doc_string(node)
        self._called.add((node.domain, node.op_type, node.overload))
        for name in node.input:
            if not name or scopes[0].get(name):
                continue
            ready = next((scope[name] for scope in scopes if name in scope), None)
            if ready is None:
                reader = node.name or node.op_type
                raise InputError(f"node {reader} reads {name}, which nothing defines; {_AGAIN}")
            self.is_sorted &= ready
        for attribute in node.attribute:
            self._attribute(attribute, scopes)

    def _attribute(self, attribute: onnx.AttributeProto, scopes: list[dict[str, bool]]) -> None:
        kind = attribute.type
        if attribute.ref_attr_name:
            return
        if kind in (attribute.TENSOR, attribute.TENSORS):
            for tensor in [attribute.t] if kind == attribute.TENSOR else attribute.tensors:
                self._on_tensor(tensor)
        elif kind in (attribute.GRAPH, attribute.GRAPHS):
            for graph in [attribute.g] if kind == attribute.GRAPH else attribute.graphs:
                self._body(graph, scopes)
        elif kind in (attribute.SPARSE_TENSOR, attribute.SPARSE_TENSORS):
            raise InputError(
                f"attribute {attribute.name} is sparse, which is not supported; store it dense"
            )
        elif kind == attribute.UNDEFINED:
            raise InputError(f"attribute {attribute.name} has no type; {_AGAIN}")


def declared_bytes(tensor: onnx.TensorProto) -> int:
    """The size of a tensor's raw data, going by its type and dims."""
    if not tensor.data_type or tensor.data_type not in onnx.TensorProto.DataType.values():
        raise InputError(
            f"tensor {tensor.name} has the unknown data type {tensor.data_type}; "
            f"upgrade onnx, or {_AGAIN}"
        )
    dims = tensor.dims[:]
    if len(dims) > 64 or min(dims, default=0) < 0 or math.prod(filter(None, dims)) >= 2**60:
        raise InputError(f"tensor {tensor.name} declares the impossible size {dims[:8]}; {_AGAIN}")
    if tensor.data_type == tensor.STRING:
        return 0
    return -(-math.prod(dims) * ir.DataType(tensor.data_type).bitwidth // 8)


def check_size(tensor: onnx.TensorProto, nbytes: int, raw_length: int | None) -> None:
    """Compare a tensor's dims with its raw data, or with its typed data if there is none."""
    needed, held, unit = nbytes, raw_length, "bytes"
    dtype = ir.DataType(tensor.data_type)
    if held is None or dtype == ir.DataType.STRING:
        held, unit = len(getattr(tensor, onnx.helper.tensor_dtype_to_field(dtype))), "values"
        if dtype == ir.DataType.STRING or dtype.bitwidth not in (2, 4):
            needed = math.prod(tensor.dims) * (2 if dtype.name.startswith("COMPLEX") else 1)
    if held != needed:
        raise InputError(
            f"the declared size of tensor {tensor.name or '(unnamed)'}, {dtype}{tensor.dims[:]}, "
            f"needs {needed:,} {unit}, but its data holds {held:,}; {_AGAIN}"
        )


def bodies_in(model: onnx.ModelProto) -> Iterator[Body]:
    """Every graph and function of a model, valid or not."""
    pending: list[Body] = [model.graph, *model.functions]
    for body in pending:
        yield body
        for attribute in _attributes(body):
            pending += [attribute.g] if attribute.HasField("g") else attribute.graphs


def tensors_in(model: onnx.ModelProto) -> Iterator[onnx.TensorProto]:
    """Every tensor of a model, valid or not."""
    for body in bodies_in(model):
        if isinstance(body, onnx.GraphProto):
            yield from body.initializer
            yield from (part for s in body.sparse_initializer for part in (s.values, s.indices))
        for attribute in _attributes(body):
            yield from [attribute.t] if attribute.HasField("t") else attribute.tensors


def _attributes(body: Body) -> Iterator[onnx.AttributeProto]:
    yield from (attribute for node in body.node for attribute in node.attribute)
    if isinstance(body, onnx.FunctionProto):
        yield from body.attribute_proto


def root_cause(error: BaseException) -> str:
    """A dependency's complaint, on one short line."""
    while error.__cause__ is not None:
        error = error.__cause__
    return " ".join(str(error).split())[:300]


def _mend_doc_string(owner: onnx.ModelProto | onnx.NodeProto | Body) -> None:
    text: str | bytes = owner.doc_string
    if isinstance(text, bytes):  # such as a stack trace with a path in a local encoding
        owner.doc_string = text.decode(errors="backslashreplace")


def _check_text(*names: object) -> None:
    if bytes in map(type, names):  # which is how protobuf returns invalid UTF-8
        raise InputError(f"the file is corrupt: a name in it is not UTF-8; {_AGAIN}")


def _check_calls(calls: dict[_FunctionId, set[_FunctionId]]) -> None:
    callees = {caller: called & calls.keys() for caller, called in calls.items()}
    depth: dict[_FunctionId, int] = {}
    try:
        for function in graphlib.TopologicalSorter(callees).static_order():
            depth[function] = 1 + max((depth[callee] for callee in callees[function]), default=0)
    except graphlib.CycleError as error:
        raise InputError(
            f"function {error.args[1][0][1]} calls itself, and ONNX allows no such cycle; {_AGAIN}"
        ) from None
    if max(depth.values(), default=0) > MAX_CALL_DEPTH:
        raise InputError(
            f"its function calls are nested deeper than the limit of {MAX_CALL_DEPTH}; inline them"
        )
