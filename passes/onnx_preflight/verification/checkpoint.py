"""Put a model back as it was, into the objects that its owner holds."""

from __future__ import annotations

from collections.abc import Mapping, MutableMapping
from typing import TypeVar

import onnx_ir as ir

from onnx_preflight.copies import independent_copy

_Key = TypeVar("_Key")
_Item = TypeVar("_Item")

_MODEL_FIELDS = (
    "ir_version",
    "producer_name",
    "producer_version",
    "domain",
    "model_version",
    "doc_string",
)


class Checkpoint:
    """A model's state before a pass.

    Attributes:
        original: A copy that no edit of the model reaches. `restore` uses it up.
    """

    def __init__(self, model: ir.Model) -> None:
        self.original = independent_copy(model)
        self._model = model
        self._graph = model.graph
        self._functions = list(model.functions.values())

    def restore(self) -> None:
        """Refill the model, its graph and its functions. Nodes and values are new objects."""
        model, original = self._model, self.original
        for name in _MODEL_FIELDS:
            setattr(model, name, getattr(original, name))
        _refill(model.metadata_props, original.metadata_props)
        _refill(model.meta, original.meta)
        model.graph = self._graph
        _move_contents(original.graph, self._graph)

        model.functions.clear()
        for function, saved in zip(self._functions, original.functions.values()):
            function.domain, function.name, function.overload = saved.identifier()
            _refill(function.attributes, saved.attributes)
            _move_contents(saved.graph, function.graph)
            model.functions[function.identifier()] = function


def _move_contents(source: ir.Graph, target: ir.Graph) -> None:
    inputs, outputs = list(source.inputs), list(source.outputs)
    initializers, nodes = dict(source.initializers), list(source)
    _empty(source)  # a node or value belongs to one graph at a time
    _empty(target)
    target.inputs.extend(inputs)
    target.initializers.update(initializers)
    target.extend(nodes)
    target.outputs.extend(outputs)
    target.name = source.name
    target.doc_string = source.doc_string
    _refill(target.opset_imports, source.opset_imports)
    _refill(target.metadata_props, source.metadata_props)
    _refill(target.meta, source.meta)


def _empty(graph: ir.Graph) -> None:
    graph.outputs.clear()
    graph.remove(list(graph))
    graph.initializers.clear()
    graph.inputs.clear()


def _refill(target: MutableMapping[_Key, _Item], source: Mapping[_Key, _Item]) -> None:
    items = dict(source)  # a clone may share the mapping itself
    target.clear()
    target.update(items)
