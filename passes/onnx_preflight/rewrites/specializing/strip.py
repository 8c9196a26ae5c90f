"""Drop what a model tells about its source."""

from __future__ import annotations

from collections.abc import Callable, Iterator

import onnx
import onnx_ir as ir

from onnx_preflight.dims import TORCH_RANGES_KEY
from onnx_preflight.graph import all_graphs
from onnx_preflight.rewrites.support import PassContext, RewritePass
from onnx_preflight.storage import tensor_slots

_EXPORTERS_PREFIX = "pkg."  # of the keys that PyTorch and onnxscript write
_OUR_PREFIX = "onnx_preflight."
_LAYER_KEY = "layer_ann"  # by which ONNX Runtime assigns a node to a device

_Noted = ir.Graph | ir.Node | ir.Value | ir.TensorProtocol


class StripPass(RewritePass):
    """Drop doc strings, and the traces of an export: source paths, stack traces, module names.

    1. The model keeps its metadata.
    2. Its graph, inputs and outputs lose the exporter's entries, but for the ranges of dims.
    3. Everything inside keeps only the entries that we or ONNX Runtime act on.

    Left alone: the names of nodes and values.
    """

    name = "strip"

    def rewrite(self, context: PassContext) -> None:
        model, graph = context.model, context.model.graph
        interface = {graph, *graph.inputs, *graph.outputs}
        count = _drop_doc_string(model)  # case 1
        for part in _parts(model):
            count += _strip(part, _is_own if part in interface else _is_acted_on)  # cases 2 and 3
            if isinstance(part, ir.Node):
                count += sum(map(_drop_doc_string, part.attributes.values()))
        for function in model.functions.values():
            count += sum(map(_drop_doc_string, function.attributes.values()))
        for slot in tensor_slots(model):
            tensor = slot.tensor
            if not tensor.doc_string and all(map(_is_acted_on, tensor.metadata_props)):
                continue
            if isinstance(tensor, ir.serde.TensorProtoTensor):  # which is saved as it was read
                slot.put(_without_notes(tensor))
                count += 1
            else:
                count += _strip(tensor, _is_acted_on)
        if count:
            context.applied(graph.name or "graph", f"dropped {count:,} doc strings and traces")


def _parts(model: ir.Model) -> Iterator[_Noted]:
    for graph in all_graphs(model):
        yield graph
        yield from (*graph.inputs, *graph.initializers.values())
        for node in graph:
            yield node
            yield from node.outputs


def _is_own(key: str) -> bool:
    return key == TORCH_RANGES_KEY or not key.startswith(_EXPORTERS_PREFIX)


def _is_acted_on(key: str) -> bool:
    return key == _LAYER_KEY or key.startswith(_OUR_PREFIX)


def _strip(part: _Noted, stays: Callable[[str], bool]) -> int:
    """Returns how many notes went."""
    traces = [key for key in part.metadata_props if not stays(key)]
    for key in traces:
        del part.metadata_props[key]
    return len(traces) + _drop_doc_string(part)


def _drop_doc_string(part: _Noted | ir.Model | ir.Attr) -> int:
    if not part.doc_string:
        return 0
    part.doc_string = None
    return 1


def _without_notes(tensor: ir.serde.TensorProtoTensor) -> ir.TensorProtocol:
    proto = onnx.TensorProto()
    proto.CopyFrom(tensor.raw)
    proto.ClearField("doc_string")
    proto.ClearField("metadata_props")
    for key in filter(_is_acted_on, tensor.metadata_props):
        proto.metadata_props.add(key=key, value=tensor.metadata_props[key])
    return ir.serde.TensorProtoTensor(proto)
