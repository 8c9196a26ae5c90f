"""What a model declares twice. onnx-ir keeps one declaration, and a runtime may go by the other.

Verification reads both models alike, and so would not see that difference. Where ONNX Runtime has
a rule, the proto is made to follow it. Where it has none, the model is refused.
"""

from __future__ import annotations

import operator
from collections.abc import Callable, Hashable, Iterable
from typing import TypeVar

import onnx

from onnx_preflight.errors import InputError
from onnx_preflight.storage.protos.messages import EXPORT_AGAIN
from onnx_preflight.storage.protos.tensor_fields import declared_bytes
from onnx_preflight.storage.protos.traversal import Body

_SameTensor = Callable[[onnx.TensorProto, onnx.TensorProto], bool]
_Entry = TypeVar("_Entry")
_SMALL_BYTES = 128


def settle_declarations(
    model: onnx.ModelProto, bodies: Iterable[Body], same_tensor: _SameTensor
) -> None:
    """Make each repeated declaration in a model and its bodies agree, or raise an InputError.

    `same_tensor` says whether two initializers of one name hold the same data.
    """
    _settle_standard_opset(model)
    functions = ((f"{f.domain}.{f.name} {f.overload}".rstrip(), f) for f in model.functions)
    _refuse_conflicts("function", functions, operator.eq)
    for body in bodies:
        if isinstance(body, onnx.GraphProto):
            _settle_ports(body)
            _settle_initializers(body, same_tensor)
        else:
            _settle_defaults(body)
        for node in body.node:
            if len(node.attribute) > 1:
                what = f"in node {node.name or node.op_type}, attribute"
                _refuse_conflicts(what, ((a.name, a) for a in node.attribute), operator.eq)


def _settle_standard_opset(model: onnx.ModelProto) -> None:
    """The standard domain has two names, and the last import under either counts."""
    standard = [opset for opset in model.opset_import if opset.domain in ("", "ai.onnx")]
    for opset in standard:
        opset.version = standard[-1].version


def _settle_ports(graph: onnx.GraphProto) -> None:
    """An input or output has the first type that is stated for its name."""
    ports = [*graph.input, *graph.output]
    has_untyped = not all(map(_is_typed, ports))
    first: dict[str, onnx.ValueInfoProto] = {}
    for stated in filter(_is_typed, (*ports, *(graph.value_info if has_untyped else ()))):
        first.setdefault(stated.name, stated)
    for port in ports:
        if (stated := first.get(port.name, port)) is not port:
            port.ClearField("type")
            port.MergeFrom(stated)


def _is_typed(value: onnx.ValueInfoProto) -> bool:
    return value.type.WhichOneof("value") is not None


def _settle_initializers(graph: onnx.GraphProto, same_tensor: _SameTensor) -> None:
    """Of small tensors with one name, the last counts. Of large ones, it depends on the release."""

    def has_one_meaning(earlier: onnx.TensorProto, later: onnx.TensorProto) -> bool:
        return declared_bytes(later) < _SMALL_BYTES or same_tensor(earlier, later)

    _refuse_conflicts("initializer", ((t.name, t) for t in graph.initializer), has_one_meaning)


def _settle_defaults(function: onnx.FunctionProto) -> None:
    """An attribute that is listed both with a default and without one has the default."""
    defaults = [(default.name, default) for default in function.attribute_proto]
    _refuse_conflicts(f"in function {function.name}, attribute", defaults, operator.eq)
    with_default = dict(defaults)
    for index in reversed(range(len(function.attribute))):
        if function.attribute[index] in with_default:
            del function.attribute[index]


def _refuse_conflicts(
    what: str, entries: Iterable[tuple[Hashable, _Entry]], same: Callable[[_Entry, _Entry], bool]
) -> None:
    earlier: dict[Hashable, _Entry] = {}
    for name, entry in entries:
        if name in earlier and not same(earlier[name], entry):
            raise InputError(
                f"{what} {name} is given twice with different values, and tools differ on which "
                f"counts; remove one, or {EXPORT_AGAIN}"
            )
        earlier[name] = entry
