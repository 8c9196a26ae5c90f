"""Whether a model loads, by asking ONNX Runtime and ONNX's checker about a copy without weights.

Both stop at the first fault. So the node at fault is removed, its results become graph inputs, and
the rest is tried again.
"""

from __future__ import annotations

import itertools
import re
from collections.abc import Sequence
from pathlib import Path

import onnx
import onnx_ir as ir

from onnx_preflight.analysis import Analysis
from onnx_preflight.checks.findings import (
    MODEL,
    RUN_REWRITE,
    Entry,
    Kind,
    finding,
    unproven,
    warning,
)
from onnx_preflight.checks.stretches import may_know_more, stretches
from onnx_preflight.graph import all_nodes, is_op, label, nested_graphs, subgraphs
from onnx_preflight.runtime import (
    FailureKind,
    Libraries,
    Mode,
    RunError,
    Runtime,
    Settings,
    using_scratch,
)
from onnx_preflight.sizes import annotated_values, fault, first_where
from onnx_preflight.storage import outline
from onnx_preflight.targets import (
    Target,
    installed_release,
    lowering_for,
    may_round,
    op_name,
    unmet_versions,
)
from onnx_preflight.well_formed import unused_opsets

_MAX_FAULTS = 8
_FIRST_OPSET = 7  # ONNX Runtime has few kernels for older ones
_KEPT_ELEMENTS = 1024  # a tensor up to this size may be a shape, a bound or a scale
_MEMORY_LIMIT = 2**30  # a load that takes more is folding huge constants
_SECONDS, _SECONDS_PER_NODE = 4.0, 0.004
_RUNTIME_DOMAINS = ("ai.onnx", "com.microsoft")
_TAG = re.compile(r"node#(\d+)#")
_CHECKER_CLUTTER = re.compile(r"\[\w+Error\] |Inference error\(s\): |\(op_type:[^)]*\): ")
_UNREGISTERED = re.compile(r"(\S*):(\S+)\(-?\d+\) is not a registered function/op")
_OPSET_TOO_NEW = re.compile(r"support for domain (\S+) is till opset (\d+)")


def load_settings(model: ir.Model, custom_ops: Libraries) -> Settings:
    seconds = _SECONDS + _SECONDS_PER_NODE * sum(1 for _ in all_nodes(model))
    return Settings(custom_ops=custom_ops, time_limit=seconds, memory_limit=_MEMORY_LIMIT)


def load_errors(
    model: ir.Model, facts: Analysis, runtime: Runtime, target: Target | None
) -> tuple[list[Entry], list[ir.Node]]:
    """What does not load, and the nodes that are refused even with optimizations off."""
    loader = _Loader(model, facts, runtime, target)
    try:
        if loader.ask_runtime():
            loader.ask_checker()
    except RunError as error:
        message = f"whether it loads is not settled, since the trial load was stopped: {error}"
        loader.entries.append(unproven(MODEL, Kind.LOAD, message))
    except ir.serde.SerdeError as error:
        message = f"it cannot be written as ONNX: {error.__cause__ or error}"
        loader.entries.append(finding(MODEL, Kind.LOAD, message))
    return loader.entries, loader.refused


class _Loader:
    """Tries to load one model again and again, without the nodes reported so far."""

    def __init__(
        self, model: ir.Model, facts: Analysis, runtime: Runtime, target: Target | None
    ) -> None:
        self.entries: list[Entry] = []
        self.refused: list[ir.Node] = []
        self._model, self._facts, self._runtime = model, facts, runtime
        self._nodes = list(all_nodes(model))
        self._target = target
        # Each node is renamed to a tag that can be found in an error message.
        self._tags = {node: f"node#{index}#" for index, node in enumerate(self._nodes)}
        self._dropped_opsets: list[str] = []
        self._bypassed: set[ir.Node] = set()
        # False annotations have their own check. They are left out, or they would hide faults.
        self._misannotated = {value for value in annotated_values(facts) if fault(value, facts)}
        self._kept = list(model.graph)
        # No node brings these into a part of the model, and the runtime may refuse them too.
        self._unread = [value for value in model.graph.initializers.values() if not value.uses()]

    def ask_runtime(self) -> bool:
        """Returns whether what is left of the model loads."""
        for _ in range(_MAX_FAULTS):
            if self._loads_in_parts():
                return True
            error = self._load_error(self._kept, Mode.OPTIMIZED)
            if error is None:
                return True
            plain_error = self._load_error(self._kept, Mode.PLAIN)
            mode = Mode.OPTIMIZED if plain_error is None else Mode.PLAIN
            error = plain_error or error
            if custom := self._custom_ops(error):
                self._remove(custom)
                continue
            if self._drop_refused_opset(error):
                continue
            if mode is Mode.OPTIMIZED and self._bypass_no_ops(error):
                continue
            node = self._named_in(error) or self._first_refused(mode)
            if node is None:
                message = f"ONNX Runtime refuses it: {self._readable(error)}"
                self.entries.append(finding(MODEL, Kind.LOAD, message, self._version_fix()))
                return False
            self._remove(self._refusal(node, error, mode))
        message = f"the trial load ended after {_MAX_FAULTS} refusals, so more nodes may not load"
        self.entries.append(unproven(MODEL, Kind.LOAD, message))
        return False

    def ask_checker(self) -> None:
        """Warn of what ONNX Runtime loads although the spec forbids it."""
        for _ in range(_MAX_FAULTS):
            error = self._runtime.spec_error(self._write(self._kept, annotated=False))
            node = None if error is None else self._named_in(error)
            if error is None or node is None:
                return
            similar = self._with_same_signature(node)
            if "No Op registered" in error:  # an op that ONNX Runtime adds to the default domain
                similar = [n for n in self._nodes if n.op_identifier() == node.op_identifier()]
            else:
                reason = self._readable(_CHECKER_CLUTTER.sub("", error.partition("\n")[0]))
                message = f"ONNX Runtime loads it, but ONNX's checker says: {reason}"
                self.entries.append(
                    warning(node, Kind.SPEC, message, "Other runtimes may refuse it.")
                )
            self._remove(similar)

    def _loads_in_parts(self) -> bool:
        """Whether it is very deep and loads in parts, and whole too where that could show more."""
        parts = stretches(self._kept)
        if not parts:
            return False
        needs_whole = may_know_more(self._facts, self._model.graph)
        if needs_whole and self._load_error(self._kept, Mode.PLAIN):
            return False
        return not any(self._load_error(part, Mode.OPTIMIZED) for part in parts)

    def _version_fix(self) -> str:
        release = installed_release()
        if release is None or not any(unmet_versions(self._model, release)):
            return ""
        if lowering_for(self._model, self._facts, release).in_the_way:
            return f"`check --target ort-{release.name}` names the nodes that need a newer release."
        return f"Run `onnx-preflight rewrite --target ort-{release.name}`, or an older release."

    def _drop_refused_opset(self, error: str) -> bool:
        """Report and leave out an opset import that is refused, if no node needs it."""
        match = _OPSET_TOO_NEW.search(error)
        if match is None or match[1] not in unused_opsets(self._model):
            return False
        domain, newest = match.groups()
        message = (
            f"it imports opset {self._model.opset_imports[domain]} of {domain}, which no node "
            f"uses, and ONNX Runtime takes up to {newest}"
        )
        self.entries.append(finding(MODEL, Kind.LOAD, message, RUN_REWRITE))
        self._dropped_opsets.append(domain)
        return True

    def _bypass_no_ops(self, error: str) -> bool:
        """Report and go around the nodes that do nothing, if the optimizer fails only with them."""
        if self._bypassed:
            return False
        no_ops = [node for node in self._nodes if _does_nothing(node, self._facts)]

        def is_cured_by(count: int) -> bool:
            self._bypassed = set(no_ops[:count])
            return self._load_error(self._kept, Mode.OPTIMIZED) != error

        count = first_where(range(1, len(no_ops) + 1), is_cured_by) if no_ops else None
        self._bypassed = set(no_ops) if count else set()
        if count:
            node = no_ops[count - 1]
            message = (
                f"this {node.op_type} does nothing, but with it the model loads only with "
                f"optimizations off: {self._readable(error)}"
            )
            self.entries.append(finding(node, Kind.LOAD, message, RUN_REWRITE))
        return bool(count)

    def _source_of(self, value: ir.Value | None) -> ir.Value | None:
        while value is not None and (node := value.producer()) and node in self._bypassed:
            value = node.inputs[0]
        return value

    def _refusal(self, node: ir.Node, error: str, mode: Mode) -> list[ir.Node]:
        """Report a node, and return it with those that would fail in the same way."""
        types = [self._facts[value].dtype for value in node.inputs if value is not None]
        shown = ", ".join("?" if dtype is None else dtype.name.lower() for dtype in types)
        call, reason = f"{node.op_type}({shown})", self._readable(error)
        lacks_kernel = mode is Mode.PLAIN and "Could not find an implementation" in error
        target, report = self._target, finding
        if lacks_kernel and target is not None and op_name(node) in target.own_ops:
            return self._with_same_signature(node)
        if mode is Mode.OPTIMIZED:
            message = f"{call} loads only with optimizations off: {reason}"
            fix = "Set graph_optimization_level to ORT_DISABLE_ALL, or export these ops otherwise."
        elif lacks_kernel and target is not None and target.release is None and not node.domain:
            message = f"ONNX Runtime has no CPU kernel for {call}, though {target.title} may"
            fix, report = f"Try it in {target.title}: nothing can be verified here.", warning
        elif lacks_kernel:
            message = f"ONNX Runtime has no CPU kernel for {call}"
            fix = self._kernel_fix(node, types)
        else:
            message = f"ONNX Runtime refuses {call}: {reason}"
            fix = "Mend the node in the exporter or converter that made it."
        is_about_types = "Could not find an implementation" in error or "Type Error" in error
        similar = self._with_same_signature(node) if is_about_types else [node]
        others = [label(other) for other in similar if other is not node]
        self.entries.append(report(node, Kind.LOAD, message, fix, also=others))
        if mode is Mode.PLAIN:
            self.refused += similar
        return similar

    def _kernel_fix(self, node: ir.Node, types: Sequence[ir.DataType | None]) -> str:
        if not node.domain and self._model.opset_imports.get("", _FIRST_OPSET) < _FIRST_OPSET:
            return f"Convert the model to opset {_FIRST_OPSET} or later."
        if set(types) == {ir.DataType.FLOAT}:
            return "Export the model without this op, or run it on a provider that has it."
        return "Export this op in a type that has a kernel, such as float."

    def _with_same_signature(self, node: ir.Node) -> list[ir.Node]:
        def signature(each: ir.Node) -> tuple[object, ...]:
            return tuple(self._facts[value].dtype for value in (*each.inputs, *each.outputs))

        same_op = [other for other in self._nodes if other.op_identifier() == node.op_identifier()]
        wanted = signature(node)
        return [node] if None in wanted else [n for n in same_op if signature(n) == wanted]

    def _custom_ops(self, error: str) -> list[ir.Node]:
        """The nodes of a domain that needs a library. That is no fault of the model."""
        match = _UNREGISTERED.search(error)
        if match is None or not match[1] or match[1].startswith(_RUNTIME_DOMAINS):
            return []
        functions = self._model.functions
        nodes = [
            n for n in self._nodes if n.domain == match[1] and n.op_identifier() not in functions
        ]
        if nodes:
            ops = ", ".join(dict.fromkeys(node.op_type for node in nodes))
            message = f"it loads only with a library for {match[1]} ({ops})"
            fix = "Give the library with --custom-ops."
            self.entries.append(unproven(nodes[0], Kind.LOAD, message, fix))
        return nodes

    def _named_in(self, error: str) -> ir.Node | None:
        """The innermost node that a message names."""
        if match := _UNREGISTERED.search(error):
            return next((n for n in self._nodes if (n.domain, n.op_type) == match.groups()), None)
        named = [self._nodes[int(number)] for number in _TAG.findall(error)]
        inner = [node for node in named if not subgraphs(node)]
        return next(iter(inner or named[::-1]), None)

    def _first_refused(self, mode: Mode) -> ir.Node | None:
        """The first node whose addition makes the load fail. None if it fails with no node."""
        counts = range(len(self._kept) + 1)
        count = first_where(counts, lambda n: self._load_error(self._kept[:n], mode) is not None)
        return self._kept[count - 1] if count else None

    def _readable(self, error: str) -> str:
        text = _TAG.sub(lambda match: label(self._nodes[int(match[1])]), " ".join(error.split()))
        return text.removeprefix("Exception during initialization: ").rstrip(".")

    def _remove(self, nodes: Sequence[ir.Node]) -> None:
        """Remove the top-level nodes that are or contain these.

        A result of unknown type cannot become a graph input, so its readers are removed too.
        """
        gone = set(nodes)
        untyped: set[ir.Value | None] = set()
        kept = []
        for node in self._kept:
            inside = _nodes_within(node, self._model)
            is_cut_off = any(value in untyped for each in inside for value in each.inputs)
            if is_cut_off or not gone.isdisjoint(inside):
                untyped.update(value for value in node.outputs if self._type_of(value) is None)
            else:
                kept.append(node)
        self._kept = kept

    def _type_of(self, value: ir.Value) -> ir.DataType | None:
        fact = self._facts[value]
        is_tensor = fact.container is None and isinstance(value.type, ir.TensorType | None)
        return (fact.dtype or value.dtype or None) if is_tensor else None

    def _read_by(self, nodes: Sequence[ir.Node]) -> list[ir.Value]:
        """The values of the main graph that these nodes and their subgraphs read."""
        bodies = [each for n in nodes for body in subgraphs(n) for each in nested_graphs(body)]
        readers = itertools.chain(nodes, *bodies)
        read = [self._source_of(value) for node in readers for value in node.inputs]
        read += [value for body in bodies for value in body.outputs]
        return [v for v in dict.fromkeys(read) if v is not None and v.graph is self._model.graph]

    def _load_error(self, nodes: Sequence[ir.Node], mode: Mode) -> str | None:
        try:
            self._runtime.load(self._write(nodes, annotated=True), mode)
        except RunError as error:
            if error.kind.is_limit:
                raise
            return f"it crashes: {error}" if error.kind is FailureKind.CRASH else str(error)
        return None

    def _write(self, nodes: Sequence[ir.Node], *, annotated: bool) -> Path:
        graph, present = self._model.graph, set(nodes)
        is_whole = len(nodes) == len(graph)
        outputs = list(graph.outputs) if is_whole else _outputs_of(nodes, present)
        read = [] if is_whole else [*self._read_by(nodes), *self._unread]
        proto = outline(
            self._model,
            nodes,
            outputs or graph.inputs[:1],
            initializers=None if is_whole else [v for v in read if v.is_initializer()],
            keeps_data=lambda tensor: tensor.size <= _KEPT_ELEMENTS,
            keeps_annotation=lambda value: annotated and value not in self._misannotated,
            node_name=self._tags.__getitem__,
            read_instead=self._source_of,
        )
        for opset in [each for each in proto.opset_import if each.domain in self._dropped_opsets]:
            proto.opset_import.remove(opset)
        if not annotated:  # the checker demands a shape on each output, and runtimes do not
            proto.graph.ClearField("output")
        for value in read:
            is_missing = value.producer() is not None and value.producer() not in present
            if value.name and is_missing and (dtype := self._type_of(value)):
                dims = self._facts[value].dims
                shape = dims and [dim if isinstance(dim, int) else None for dim in dims]
                proto.graph.input.append(
                    onnx.helper.make_tensor_value_info(value.name, dtype, shape)
                )
        path = self._runtime.scratch / "outline.onnx"
        with using_scratch():
            path.write_bytes(proto.SerializeToString())
        return path


def _does_nothing(node: ir.Node, facts: Analysis) -> bool:
    """Whether it is an Identity, or a Cast to the type that it is given, which `rewrite` drops."""
    if not is_op(node, "Cast", "Identity") or len(node.inputs) != 1 or len(node.outputs) != 1:
        return False
    dtype = facts[node.inputs[0]].dtype
    keeps_type = dtype is not None and dtype == facts[node.outputs[0]].dtype
    return keeps_type and not node.outputs[0].is_graph_output() and not may_round(node, facts)


def _outputs_of(nodes: Sequence[ir.Node], present: set[ir.Node]) -> list[ir.Value]:
    """The results that nothing among these nodes reads, or that the whole model returns."""
    return [
        value
        for node in nodes
        for value in node.outputs
        if value.name and (value.is_graph_output() or present.isdisjoint(value.consumers()))
    ]


def _nodes_within(node: ir.Node, model: ir.Model) -> set[ir.Node]:
    """A node, with those in its subgraphs and in the functions that they call."""
    found, pending = {node}, [node]
    while pending:
        outer = pending.pop()
        function = model.functions.get(outer.op_identifier())
        for root in (*subgraphs(outer), *([function.graph] if function is not None else [])):
            inner = {each for graph in nested_graphs(root) for each in graph} - found
            found |= inner
            pending += inner
    return found
