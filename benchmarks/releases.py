"""Hold `oldest_runtime` and `--target ort-1.N` against the real releases of ONNX Runtime.

Usage: python benchmarks/releases.py models [PART_OF_NAME]   the real models and the exports
       python benchmarks/releases.py nodes [PART_OF_NAME]    ONNX's node tests, in every release

`export_architectures.py` makes the exports. The releases are installed on first use.
"""

import json
import logging
import sys
import tempfile
from collections import Counter
from pathlib import Path


def load_errors(paths):
    """Runs in a release: why each model does not load with default options, or None."""
    import onnxruntime

    onnxruntime.set_default_logger_severity(4)
    for path in paths:
        try:
            onnxruntime.InferenceSession(path, providers=["CPUExecutionProvider"])
            yield None
        except Exception as error:
            yield " ".join(str(error).split())[-200:]


def errors_in(release, paths):
    from old_runtimes import python_in

    with tempfile.TemporaryDirectory() as folder:
        listing = Path(folder) / "paths.json"
        listing.write_text(json.dumps(list(map(str, paths))))
        return json.loads(python_in(release, __file__, "--load", listing).splitlines()[-1])


def disagreements(paths, releases):
    """Print where the table and a real load disagree, and count the pairs."""
    import onnx_preflight as pf
    from onnx_preflight.copies import inlined
    from onnx_preflight.targets import RELEASES, unmet_needs

    needs = {}
    for path in paths:
        model = inlined(pf.load(path))
        facts = pf.analyze(model)
        for name in releases:
            need = next(unmet_needs(model, facts, RELEASES[name]), None)
            needs[path, name] = need and need.what
    counts = Counter()
    for name in releases:
        for path, error in zip(paths, errors_in(name, paths)):
            agrees = bool(error) == bool(needs[path, name])
            counts["agree" if agrees else "refused unforetold" if error else "loads after all"] += 1
            if not agrees:
                print(f"{path.stem} in {name}: {error or 'loads without ' + needs[path, name]}")
    return counts


def models(part=""):
    import onnx_preflight as pf
    from common import print_row
    from onnx_preflight.targets import RELEASES
    from real_models import CACHE

    paths = [p for p in sorted(CACHE.glob("*.onnx")) if part in p.name and p.stem != "separator"]
    paths += [p for p in sorted(CACHE.glob("architectures/*.onnx")) if part in p.name]
    oldest, *_, newest = RELEASES
    counts = disagreements(paths, [oldest, "1.20", newest])
    print(f"{len(paths)} models in {oldest}, 1.20 and {newest}: {dict(counts)}")

    print_row("Export", "Oldest runtime", f"After --target ort-{oldest}", header=True)
    exports, right = [path for path in paths if "dynamo" in path.name], 0
    for path in exports:
        needed = pf.check(path, ignore=["load", "spec", "memory"]).oldest_runtime
        with tempfile.TemporaryDirectory() as folder:
            try:
                report = pf.rewrite(path, Path(folder) / "out.onnx", target=f"ort-{oldest}")
                there = report.verification.target.verdict
                proven = "proven" if report.verification.proven else "not proven"
                outcome = f"{there.value}, {proven}"
                right += there == "close"
            except pf.PreflightError as error:
                outcome = str(error)[:300]
        print_row(path.stem, needed, outcome)
    print(f"{right} of {len(exports)} dynamo exports give the original's results in {oldest}")
    return int(counts.total() != counts["agree"] or 2 * right < len(exports))


def nodes(part=""):
    """Each node test as it is, and lowered for the oldest release, where its bits must hold."""
    import onnx
    import onnx_ir as ir

    import node_cases
    import onnx_preflight as pf
    from common import exact_session, same_bits
    from onnx_preflight.proof import prove
    from onnx_preflight.targets import RELEASES

    lower = pf.pipeline(passes=["lower-versions"], target=f"ort-{next(iter(RELEASES))}")
    paths, lowered = [], Counter()
    with tempfile.TemporaryDirectory() as folder:
        for case in node_cases.cases():
            if part not in case.name or "expanded" in case.name:
                continue
            paths.append(Path(folder) / f"{case.name}.onnx")
            onnx.save(case.model, paths[-1])
            *_, (_, proto, feed) = node_cases.variants(case, freeze_integers=True)
            result = lower(ir.from_proto(proto))
            if not result.modified:
                continue
            paths.append(Path(folder) / f"{case.name}_lowered.onnx")
            ir.save(result.model, paths[-1])
            try:
                expected = exact_session(proto).run(None, feed)
                is_repeatable = same_bits(expected, exact_session(proto).run(None, feed))
            except Exception:
                is_repeatable = False
            if not is_repeatable:
                lowered["not runnable, or random"] += 1
                continue
            try:
                is_same = same_bits(expected, exact_session(paths[-1]).run(None, feed))
            except Exception:
                is_same = False
            is_proven = prove(ir.from_proto(proto), result.model).proven
            outcome = "wrong" if not is_same else "proven" if is_proven else "same bits"
            lowered[outcome] += 1
            if outcome != "proven":
                print(f"{case.name}, lowered: {outcome}")
        counts = disagreements(paths, list(RELEASES))
    print(f"lowered: {dict(lowered)}")
    print(f"{len(paths)} models in {len(RELEASES)} releases: {dict(counts)}")
    return int(bool(lowered["wrong"]))


if __name__ == "__main__":
    logging.getLogger("onnx_preflight").setLevel(logging.ERROR)
    if sys.argv[1] == "--load":
        print(json.dumps(list(load_errors(json.loads(Path(sys.argv[2]).read_text())))))
    else:
        sys.exit({"models": models, "nodes": nodes}[sys.argv[1]](*sys.argv[2:]))
