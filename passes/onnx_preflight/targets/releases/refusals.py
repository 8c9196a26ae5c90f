"""What a release refuses to load, going by the table."""

from __future__ import annotations

import functools
from collections.abc import Iterable, Iterator, Mapping
from typing import NamedTuple

import onnx
import onnx.inliner
import onnx_ir as ir

from onnx_preflight.analysis import Analysis
from onnx_preflight.graph import all_nodes, is_op, opset_versions
from onnx_preflight.targets.releases.carriers import Carrier, carriers
from onnx_preflight.targets.releases.operand_types import NodeTypes, Types
from onnx_preflight.targets.releases.spellings import Spelling, fits_types, schema_of
from onnx_preflight.targets.releases.table import NEWEST, OpSupport, Release


class Shortfall(NamedTuple):
    """Something that a model needs and a release lacks.

    Attributes:
        what: Such as `IR version 10` or `a kernel for Trilu(bool)`.
        node: None if it is about the whole model.
        newest: For a version, the newest that the release takes.
    """

    what: str
    node: ir.Node | None = None
    newest: int | None = None


def unmet_needs(model: ir.Model, facts: Analysis, release: Release) -> Iterator[Shortfall]:
    """All that keeps a release from loading a model whose functions are inlined."""
    yield from unmet_versions(model, release)
    opsets = opset_versions(model.graph)
    for node in all_nodes(model):
        if what := unmet_at(node, Spelling.of(node), facts, opsets, release):
            yield Shortfall(what, node)


def unmet_versions(model: ir.Model, release: Release) -> Iterator[Shortfall]:
    if model.ir_version > release.ir_version:
        yield Shortfall(f"IR version {model.ir_version}", newest=release.ir_version)
    for domain, opset in opset_versions(model.graph).items():
        if opset > release.opsets.get(domain, opset):
            yield Shortfall(opset_name(domain, opset), newest=release.opsets[domain])


def opset_name(domain: str, opset: int) -> str:
    return f"opset {opset} of {domain}" if domain else f"opset {opset}"


def unmet_at(
    node: ir.Node, spelling: Spelling, facts: Analysis, opsets: Mapping[str, int], release: Release
) -> str | None:
    """What a release lacks for a node, if it is spelled so. A custom op is not its affair."""
    types = NodeTypes.of(node, facts)
    if dtype := types.newer_than(release.ir_version):
        return f"the type {dtype.name.lower()}"
    if spelling.domain not in NEWEST.opsets or is_op(node, "Constant"):
        return None
    types = types._replace(inputs=types.inputs[: spelling.input_count])
    op = f"{spelling.domain}.{spelling.op_type}".lstrip(".")
    opset = opsets.get(spelling.domain, 1)
    support = release.support(op, opset)
    if support is None or support.deprecated:
        return f"the op {op}"
    if setting := _refused_setting(spelling, support):
        return f"{op} with {setting}"
    if support.most is not None:
        if spelling.input_count > support.most[0] or len(node.outputs) > support.most[1]:
            return f"{op} with {spelling.input_count} inputs and {len(node.outputs)} outputs"
    if _has_kernel(support, types) or _runs_as_function(node, spelling, facts, opset, release):
        return None
    return f"a kernel for {op}({types})"


def carrier_for(node: ir.Node, facts: Analysis, opset: int, release: Release) -> Carrier | None:
    """A type in which a release has a kernel for the node, with the same results."""
    for carrier, types in carriers(node, NodeTypes.of(node, facts)):
        support = release.support(node.op_type, opset)
        if support is not None and _has_kernel(support, types):
            return carrier
    return None


def _refused_setting(spelling: Spelling, support: OpSupport) -> str | None:
    given = {name: attr.value for name, attr in spelling.attributes.items()}
    known: Iterable[str] = given
    if support.attributes is not None:
        known = support.attributes.split()
    elif schema := schema_of(spelling.domain, spelling.op_type, support.since):
        known = schema.attributes
    if unknown := given.keys() - known:
        return f"the attribute {min(unknown)}"
    for setting in support.refused:
        if all(given.get(name) == value for name, value in setting.items()):
            return " and ".join(f"{name} = {value}" for name, value in setting.items())
    return None


@functools.lru_cache(maxsize=4096)
def _has_kernel(support: OpSupport, types: NodeTypes) -> bool:
    """Where float16 has no kernel, the runtime casts to float and back."""

    def widened(dtypes: Types) -> Types:
        return tuple(ir.DataType.FLOAT if t == ir.DataType.FLOAT16 else t for t in dtypes)

    def takes(kernel: Mapping[str, str], given: NodeTypes) -> bool:
        found = ((given.at(slot), names) for slot, names in kernel.items())
        return all(t is None or t.name.lower() in names.split() for t, names in found)

    if any(takes(kernel, types) for kernel in support.kernels):
        return True
    return any(takes(kernel, NodeTypes(*map(widened, types))) for kernel in support.kernels)


def _runs_as_function(
    node: ir.Node, spelling: Spelling, facts: Analysis, opset: int, release: Release
) -> bool:
    """Without a kernel, the runtime takes the body that the spec gives the op, if there is one."""
    schema = schema_of(spelling.domain, spelling.op_type, opset)
    if schema is None or not fits_types(schema, NodeTypes.of(node, facts)):
        return False
    versions = (*schema.function_opset_versions, *schema.context_dependent_function_opset_versions)  # type: ignore[attr-defined]
    if not any(version <= opset for version in versions):
        return False
    alone = _alone(node, spelling, facts, opset)
    body = alone and _expanded(alone, spelling.domain, spelling.op_type)
    return not body or not any(unmet_needs(*body, release))


def _alone(node: ir.Node, spelling: Spelling, facts: Analysis, opset: int) -> bytes | None:
    """A model of just this node. None if the type of an input is not known."""
    inputs: list[ir.Value | None] = []
    given = zip(node.inputs[: spelling.input_count], NodeTypes.of(node, facts).inputs)
    for index, (value, dtype) in enumerate(given):
        if value is not None and dtype is None:
            return None
        dims = facts[value].dims
        shape = dims and [dim if isinstance(dim, int) else None for dim in dims]
        inputs.append(value and ir.val(f"x{index}", dtype, shape))
    outputs = [ir.val(value.name and f"y{index}") for index, value in enumerate(node.outputs)]
    copy = ir.Node(*spelling[:2], inputs, spelling.attributes.values(), outputs=outputs)
    graph = ir.Graph(
        [value for value in inputs if value is not None],
        outputs[:1],
        nodes=[copy],
        opset_imports={spelling.domain: opset},
        name="alone",
    )
    proto: bytes = ir.to_proto(ir.Model(graph, ir_version=8)).SerializeToString()
    return proto


@functools.lru_cache(maxsize=256)
def _expanded(alone: bytes, domain: str, op_type: str) -> tuple[ir.Model, Analysis] | None:
    """That model with the op's body in its place. None if ONNX cannot build it for this node."""
    try:
        proto = onnx.inliner.inline_selected_functions(
            onnx.load_from_string(alone), [(domain, op_type)], inline_schema_functions=True
        )
    except (RuntimeError, onnx.checker.ValidationError, onnx.shape_inference.InferenceError):
        return None
    model = ir.from_proto(proto)
    if any(node.op_identifier()[:2] == (domain, op_type) for node in model.graph):
        return None
    return model, Analysis(model)
