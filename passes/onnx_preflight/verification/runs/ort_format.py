"""What we can know of a model in ONNX Runtime's own format: its inputs and outputs."""

from __future__ import annotations

import onnx_ir as ir

from onnx_preflight.runtime import Port, Ports


def interface_model(ports: Ports) -> ir.Model:
    """A model with no nodes, and the inputs and outputs that a session reports."""
    inputs = [_value(port) for port in ports.inputs]
    defaults = [_value(port) for port in ports.overridable]
    outputs = [_value(port) for port in ports.outputs]
    graph = ir.Graph(inputs + defaults, outputs, nodes=[], initializers=defaults)
    return ir.Model(graph, ir_version=10)


def _value(port: Port) -> ir.Value:
    kind = _parse_type(port.type)
    shape = None if isinstance(kind, ir.SequenceType) else ir.Shape(port.shape)
    return ir.Value(name=port.name, type=kind, shape=shape)


def _parse_type(text: str) -> ir.TypeProtocol | None:
    """Read text such as `seq(tensor(float))`. None for a map."""
    kind, _, inner = text.removesuffix(")").partition("(")
    if kind == "tensor":
        return ir.TensorType(ir.DataType[inner.upper()])
    if kind not in ("seq", "optional") or (element := _parse_type(inner)) is None:
        return None
    return ir.SequenceType(element) if kind == "seq" else ir.OptionalType(element)
