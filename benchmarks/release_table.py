"""Write `targets/releases/table.json` from what the real releases of ONNX Runtime register.

Usage: python benchmarks/release_table.py NEWEST, such as 1.32. It installs each release from 1.16.
"""

import itertools
import json
import sys
from collections import defaultdict
from pathlib import Path

OLDEST = 16
TABLE = Path(__file__).parent.parent / "passes/onnx_preflight/targets/releases/table.json"
NO_END = 2**31 - 1  # the last opset of a kernel that is for one version of its op
DOMAINS_WITH_OPS = ("", "ai.onnx.ml", "ai.onnx.preview", "com.microsoft", "com.microsoft.nchwc")
OTHER_DOMAINS = (  # which a model that ONNX Runtime has saved imports
    "ai.onnx.preview.training",
    "ai.onnx.training",
    "com.microsoft.experimental",
    "com.ms.internal.nhwc",
    "org.pytorch.aten",
)
# Attribute values that only later releases take. No registry tells of those, so each is tried.
MATMUL_N_BITS = """(float[1,32] x, uint8[8,1,?] w, float[8] scales) => (y)
    { y = com.microsoft.MatMulNBits<K=32, N=8, block_size=32, SETTING>(x, w, scales) }"""
SETTINGS = (
    ("DFT", {"inverse": 1, "onesided": 1}, "(float[1,5,2] x) => (y) { y = DFT<SETTING>(x) }"),
    ("MatMulNBits", {"bits": 2}, MATMUL_N_BITS),
    ("MatMulNBits", {"bits": 8}, MATMUL_N_BITS),
)


def describe_release():
    """Runs in the release. The limits are found by loading, the rest is in its registries."""
    import onnx.parser
    import onnxruntime

    registry = onnxruntime.capi.onnxruntime_pybind11_state
    onnxruntime.set_default_logger_severity(4)

    def loads(ir_version=8, imports=None, graph="(float x) => (float x) {}"):
        opsets = json.dumps({"": 17, "com.microsoft": 1, **(imports or {})}).strip("{}")
        text = f"<ir_version: {ir_version}, opset_import: [{opsets}]> g {graph}"
        model = onnx.parser.parse_model(text).SerializeToString()
        try:
            onnxruntime.InferenceSession(model, providers=["CPUExecutionProvider"])
        except Exception:
            return False
        return True

    def last_opset(domain):
        return next(v for v in itertools.count(1) if not loads(imports={domain: v + 1}))

    limited = [d for d in (*DOMAINS_WITH_OPS, *OTHER_DOMAINS) if not loads(imports={d: 999})]
    refused = defaultdict(list)
    for op, setting, graph in SETTINGS:
        attributes = ", ".join(f"{name}={value}" for name, value in setting.items())
        if not loads(graph=graph.replace("SETTING", attributes)):
            refused[op].append(setting)
    kernels = defaultdict(list)
    for kernel in registry.get_all_opkernel_def():
        if kernel.provider == "CPUExecutionProvider":
            kernels[kernel.domain, kernel.op_name].append(kernel)
    return {
        "limits": {
            "version": onnxruntime.__version__,
            "ir_version": next(v for v in itertools.count(8) if not loads(v + 1)),
            "opsets": {domain: last_opset(domain) for domain in limited},
        },
        "ops": {
            f"{schema.domain}.{schema.name} {schema.since_version}".lstrip("."): describe_op(
                schema, kernels[schema.domain, schema.name], refused[schema.name]
            )
            for schema in registry.get_all_operator_schema()
            if schema.domain in DOMAINS_WITH_OPS
        },
    }


def describe_op(schema, kernels, refused):
    """One version of an op. A kernel maps operands, as `i0` or `o1`, to the types that it takes."""
    if schema.deprecated:
        return {"deprecated": True}
    slots = {}
    for side, formals in (("i", schema.inputs), ("o", schema.outputs)):
        for index, formal in enumerate(formals):
            slots.setdefault(formal.typeStr, f"{side}{index}")
    found = []
    for kernel in kernels:
        first, last = kernel.version_range
        if first == schema.since_version or first < schema.since_version <= last < NO_END:
            constraints = kernel.type_constraints.items()
            types = {slots[name]: tensor_types(each) for name, each in constraints if name in slots}
            found.append({slot: names for slot, names in sorted(types.items()) if names})
    return {
        "deprecated": False,
        "attributes": " ".join(sorted(schema.attributes)),
        "most": [schema.max_input, schema.max_output],
        "refused": refused,
        "kernels": merged(found),
    }


def tensor_types(names):
    return {name[len("tensor(") : -1] for name in names if name.startswith("tensor(")}


def merged(kernels):
    """Join kernels that differ in one operand's types only."""
    kernels.sort(key=lambda kernel: [(slot, sorted(names)) for slot, names in kernel.items()])
    joined = []
    for kernel in kernels:
        for other in joined:
            differing = [slot for slot in kernel if kernel[slot] != other.get(slot)]
            if kernel.keys() == other.keys() and len(differing) <= 1:
                other.update({slot: other[slot] | kernel[slot] for slot in differing})
                break
        else:
            joined.append(kernel)
    return [{slot: " ".join(sorted(names)) for slot, names in each.items()} for each in joined]


def history(by_release):
    """For each release that changes the op, the fields that it changes."""
    # Attributes and counts of operands can set a release only where they differ between releases.
    fixed = [
        field
        for field in ("attributes", "most")
        if len({str(op[field]) for op in by_release.values() if field in op}) == 1
    ]
    changes, state = {}, {"deprecated": False, "refused": []}
    for release, op in by_release.items():
        if new := {k: v for k, v in op.items() if k not in fixed and state.get(k) != v}:
            changes[release] = new
        state |= op
    return changes


def main(newest):
    from old_runtimes import python_in

    names = [f"1.{minor}" for minor in range(OLDEST, int(newest.removeprefix("1.")) + 1)]
    described = {name: json.loads(python_in(name, __file__, "--describe")) for name in names}
    ops = defaultdict(dict)
    for name, release in described.items():
        for key, op in release["ops"].items():
            ops[key][name] = op
    for by_release in ops.values():  # 1.16 loads any `bits`, only because it does not look
        later = []
        for op in reversed(by_release.values()):
            if "refused" in op:
                op["refused"] = later = [*later, *(s for s in op["refused"] if s not in later)]
    for key, by_release in ops.items():  # an op that was taken out counts as deprecated
        for name in names[names.index(next(reversed(by_release))) + 1 :]:
            ops[key][name] = {"deprecated": True}

    def lines(entries):
        return ",\n".join(f'"{k}":{json.dumps(v, separators=(",", ":"))}' for k, v in entries)

    releases = lines((name, release["limits"]) for name, release in described.items())
    histories = lines((key, history(ops[key])) for key in sorted(ops))
    TABLE.write_text(f'{{"releases":{{\n{releases}\n}},"ops":{{\n{histories}\n}}}}\n')


if __name__ == "__main__":
    if sys.argv[1] == "--describe":
        print(json.dumps(describe_release()))
    else:
        main(sys.argv[1])
