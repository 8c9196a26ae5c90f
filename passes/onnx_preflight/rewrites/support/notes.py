"""What a model says about its nodes and values for other tools, and how that follows an edit.

That is doc strings, metadata, quantization annotations and device configurations.
"""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace

import onnx_ir as ir

# Where in a value's `meta` onnx-ir keeps its entry of the graph's `quantization_annotation`.
_QUANTIZATION = "quant_parameter_tensor_names"

_Successors = Mapping[ir.Value | None, ir.Value | None]


def copy_notes(new: ir.Node | ir.Value, old: ir.Node | ir.Value) -> None:
    """Carry the notes over, where `new` has none of its own."""
    new.doc_string = new.doc_string or old.doc_string
    new.metadata_props.update(old.metadata_props | new.metadata_props)
    if isinstance(new, ir.Value) and isinstance(old, ir.Value):
        copy_quantization(new, old)
    elif isinstance(new, ir.Node) and isinstance(old, ir.Node) and not device_configurations(new):
        successors = dict(zip(old.inputs, new.inputs)) | dict(zip(old.outputs, new.outputs))
        configure_devices(new, device_configurations(old), successors)


def is_quantized(value: ir.Value) -> bool:
    return _QUANTIZATION in value.meta


def copy_quantization(new: ir.Value, old: ir.Value) -> None:
    if is_quantized(old):
        new.meta.setdefault(_QUANTIZATION, old.meta[_QUANTIZATION])


def quantization_parameters(graphs: Iterable[ir.Graph]) -> set[str]:
    """The scales and zero points that quantization annotations name."""
    names: set[str] = set()
    for graph in graphs:
        made = (value for node in graph for value in node.outputs)
        for value in (*graph.inputs, *graph.initializers.values(), *made):
            if is_quantized(value):
                names.update(value.meta[_QUANTIZATION].values())
    return names


def replace_input(node: ir.Node, index: int, value: ir.Value | None) -> None:
    """Replace an input by one that is sharded as it was. onnx-ir would drop the sharding."""
    configurations, old = device_configurations(node), node.inputs[index]
    node.replace_input_with(index, value)
    configure_devices(node, configurations, {old: value})


def device_configurations(node: ir.Node) -> Sequence[ir.NodeDeviceConfiguration]:
    return getattr(node, "device_configurations", ())  # older releases of onnx-ir have none


def configure_devices(
    node: ir.Node, configurations: Sequence[ir.NodeDeviceConfiguration], successors: _Successors
) -> None:
    """Give a node these configurations, with one sharding at most for each value that it has."""
    if not configurations:
        return
    operands = {*node.inputs, *node.outputs} - {None}
    updated = []
    for configuration in configurations:
        specs = {s.value: s for s in configuration.sharding_specs if s.value in operands}
        for spec in configuration.sharding_specs:
            if (successor := successors.get(spec.value)) in operands:
                specs.setdefault(successor, replace(spec, value=successor))
        updated.append(replace(configuration, sharding_specs=tuple(specs.values())))
    node.device_configurations = tuple(updated)
