"""How a node is written in an older opset, with the same meaning and the same bits.

Most new versions of an op only add types, or attributes whose defaults do as before. A node then
keeps its meaning wherever it fits the older schema. `_CHANGES` has the versions that do more.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Mapping
from typing import NamedTuple

import onnx
import onnx_ir as ir

from onnx_preflight.analysis import Analysis, Call, Unknown
from onnx_preflight.ops import expect, normalized
from onnx_preflight.targets.releases.operand_types import NodeTypes
from onnx_preflight.targets.releases.table import NEWEST

# The opsets whose changes were read for `_CHANGES`. No node is lowered across any other change.
REVIEWED_OPSETS = range(20, 30)
# Ops of ONNX Runtime's own that have the very kernel of a newer standard op.
STAND_INS = {
    ("com.microsoft", "Gelu"),
    ("com.microsoft", "FastGelu"),
    ("", "SimplifiedLayerNormalization"),
}
_FLOAT = ir.DataType.FLOAT


class Spelling(NamedTuple):
    """A node's op and attributes, and how many of its inputs it keeps."""

    domain: str
    op_type: str
    attributes: Mapping[str, ir.Attr]
    input_count: int

    @classmethod
    def of(cls, node: ir.Node) -> Spelling:
        return cls(node.domain, node.op_type, dict(node.attributes), len(node.inputs))

    def with_attributes(self, **values: int | str | None) -> Spelling:
        """None removes one."""
        kept = {name: attr for name, attr in self.attributes.items() if name not in values}
        new = ir.convenience.convert_attributes({k: v for k, v in values.items() if v is not None})
        return self._replace(attributes=kept | {attr.name: attr for attr in new})


def spelled_for(node: ir.Node, facts: Analysis, opset: int, older: int) -> Spelling | None:
    """A node of `opset` as it is written in an older one of its domain. None if it cannot be."""
    spelling = Spelling.of(node)
    if older >= opset or is_same_version(node, opset, older):
        return spelling
    schema = schema_of(node.domain, node.op_type, opset)
    if schema is None or not _is_known(node.domain, opset):
        return None
    try:
        while schema.since_version > older:
            version = schema.since_version
            expect(node.domain == "" and version in REVIEWED_OPSETS)
            if change := _CHANGES.get((node.op_type, version)):
                expect(node.graph is not None and facts.covers(node.graph))
                spelling = change(facts.call(node), spelling)
                if spelling[:2] in STAND_INS:
                    return spelling
            previous = schema_of(node.domain, node.op_type, version - 1)
            if previous is None:
                return None
            spelling = _fitted(spelling, node, NodeTypes.of(node, facts), schema, previous)
            schema = previous
    except Unknown:
        return None
    return spelling


def is_same_version(node: ir.Node, opset: int, older: int) -> bool:
    """Whether two opsets have the same version of a node's op. ONNX Runtime's own have but one."""
    if not onnx.defs.has(node.op_type, node.domain):
        return node.domain == "" and NEWEST.support(node.op_type, older) is not None
    schema = schema_of(node.domain, node.op_type, opset)
    return schema is not None and schema.since_version <= older and _is_known(node.domain, opset)


def _is_known(domain: str, opset: int) -> bool:
    """Whether the installed `onnx` has that opset. Else it would answer for its newest."""
    newest = onnx.defs.onnx_ml_opset_version() if domain else onnx.defs.onnx_opset_version()
    return opset <= newest


@functools.lru_cache(maxsize=4096)
def schema_of(domain: str, op_type: str, opset: int) -> onnx.defs.OpSchema | None:
    has_schema = onnx.defs.has(op_type, opset, domain)
    return onnx.defs.get_schema(op_type, opset, domain) if has_schema else None


def fits_types(schema: onnx.defs.OpSchema, types: NodeTypes) -> bool:
    """Whether a schema allows these types, and they agree where it says that they must."""
    bound: dict[str, ir.DataType] = {}
    for formals, dtypes in ((schema.inputs, types.inputs), (schema.outputs, types.outputs)):
        for index, dtype in enumerate(dtypes):
            if dtype is None or not formals:
                continue
            formal = formals[min(index, len(formals) - 1)]  # the last may be variadic
            if f"tensor({dtype.name.lower()})" not in formal.types:
                return False
            if formal.is_homogeneous and bound.setdefault(formal.type_str, dtype) != dtype:
                return False
    return True


def _fitted(
    spelling: Spelling,
    node: ir.Node,
    types: NodeTypes,
    newer: onnx.defs.OpSchema,
    older: onnx.defs.OpSchema,
) -> Spelling:
    """Without the attributes that the older version lacks, which must be at their defaults."""
    for name in spelling.attributes.keys() - older.attributes.keys():
        expect(name in newer.attributes and bool(newer.attributes[name].default_value.type))
        default = ir.serde.deserialize_attribute(newer.attributes[name].default_value)
        expect(spelling.attributes[name].value == default.value)
        spelling = spelling.with_attributes(**{name: None})
    count = min(spelling.input_count, older.max_input)
    expect(not any(node.inputs[count : spelling.input_count]))
    expect(len(node.outputs) <= older.max_output)
    expect(fits_types(older, types._replace(inputs=types.inputs[:count])))
    return spelling._replace(input_count=count)


def _other_meaning(call: Call, spelling: Spelling) -> Spelling:
    raise Unknown


def _gelu(call: Call, spelling: Spelling) -> Spelling:
    """In float16 and double the stand-ins round otherwise."""
    op_type = {"none": "Gelu", "tanh": "FastGelu"}.get(call.str_attr("approximate", "none"))
    if op_type is None or call.dtype() != _FLOAT:
        raise Unknown
    return Spelling("com.microsoft", op_type, {}, 1)


def _rms_normalization(call: Call, spelling: Spelling) -> Spelling:
    """Old kernels of the stand-in do not broadcast the scale."""
    expect(call.dtype() == call.dtype(1) == _FLOAT and call.int_attr("stash_type", 1) == _FLOAT)
    dims = call.shape()
    expect(call.shape(1) == dims[call.axis(len(dims), default=-1) :])
    return spelling._replace(op_type="SimplifiedLayerNormalization")


def _dft(call: Call, spelling: Spelling) -> Spelling:
    """The axis was an attribute, and its default was 1 in place of -2."""
    axes = call.axes(2) or (-2,)
    expect(len(axes) == 1)
    axis = normalized(axes[0], len(call.shape()))
    return spelling.with_attributes(axis=axis)._replace(input_count=min(2, spelling.input_count))


def _grid_sample(call: Call, spelling: Spelling) -> Spelling:
    """It took only images, and its modes had other names."""
    call.shape(rank=4)
    modes = {"linear": "bilinear", "cubic": "bicubic", "nearest": "nearest"}
    expect(call.str_attr("mode", "linear") in modes)
    return spelling.with_attributes(mode=modes[call.str_attr("mode", "linear")])


def _pool(call: Call, spelling: Spelling) -> Spelling:
    """With `ceil_mode`, a last window that starts past the data used to count.

    That window starts less than a stride after the last place where one fits. So it starts inside
    the data if the stride and the padding at the end together are no wider than the window.
    """
    if call.flag("ceil_mode"):
        expect(call.str_attr("auto_pad", "NOTSET") == "NOTSET")
        kernel = call.ints_attr("kernel_shape")
        strides = call.ints_attr("strides") or (1,) * len(kernel)
        dilations = call.ints_attr("dilations") or (1,) * len(kernel)
        ends = call.ints_attr("pads")[len(kernel) :] or (0,) * len(kernel)
        for size, stride, dilation, end in zip(kernel, strides, dilations, ends):
            expect(stride + end <= (size - 1) * dilation + 1)
    return spelling


def _cast(call: Call, spelling: Spelling) -> Spelling:
    """An infinity used to become NaN in the FNUZ types."""
    target = call.dtype(1) if call.has(1) else call.dtype_attr("to")
    expect(target is not None and not target.name.endswith("FNUZ"))
    return spelling


def _mod(call: Call, spelling: Spelling) -> Spelling:
    """Floats used to need `fmod`."""
    dtype = call.dtype()
    expect(call.flag("fmod") or (dtype is not None and dtype.is_integer()))
    return spelling


def _gemm(call: Call, spelling: Spelling) -> Spelling:
    """It took only matrices."""
    call.shape(rank=2)
    return spelling


def _scatter_nd(call: Call, spelling: Spelling) -> Spelling:
    """An index had at least one element."""
    length = call.shape(1, min_rank=1)[-1]
    expect(isinstance(length, int) and length > 0)
    return spelling


# By op and version: the spelling for the version before. Each raises `Unknown` if there is none.
_CHANGES: dict[tuple[str, int], Callable[[Call, Spelling], Spelling]] = {
    ("DFT", 20): _dft,
    ("Gelu", 20): _gelu,
    ("GridSample", 20): _grid_sample,
    ("GroupNormalization", 21): _other_meaning,  # a scale for each channel, not each group
    ("AveragePool", 22): _pool,
    ("LpPool", 22): _pool,
    ("MaxPool", 22): _pool,
    ("RMSNormalization", 23): _rms_normalization,
    ("Attention", 24): _other_meaning,  # each version takes other masks
    ("Cast", 24): _cast,
    ("CastLike", 24): _cast,
    ("Attention", 25): _other_meaning,
    ("BitShift", 28): _other_meaning,  # a shift by the whole width became defined
    ("Mod", 28): _mod,
    ("ReduceLogSum", 28): _other_meaning,  # it runs as a function, which rounds otherwise
    ("ReduceLogSumExp", 28): _other_meaning,
    ("CausalConvWithState", 29): _other_meaning,
    ("Gemm", 29): _gemm,
    ("HammingWindow", 29): _other_meaning,  # other coefficients
    ("LinearAttention", 29): _other_meaning,
    ("MeanVarianceNormalization", 29): _other_meaning,  # another formula for the variance
    ("ScatterND", 29): _scatter_nd,
}
