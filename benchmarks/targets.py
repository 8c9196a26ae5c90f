"""Which real models are right in each target runtime: as they come, after us, and after peers.

    python benchmarks/targets.py [--targets webgpu-jsep] [--models magika] [--variants target]

Results are kept beside the models, so the matrix can be filled a few cells at a time. `--fresh`
runs the chosen cells again. Dims stay dynamic, and each model runs at its two smallest sizes.
The exit status is 1 if a rewrite for a target fails there, and `check` did not foretell it.
"""

import argparse
import json
import subprocess
import sys
import tempfile
from functools import cache
from pathlib import Path

import onnx_ir as ir

import onnx_preflight as pf
import real_models
from common import exact_session
from onnx_preflight.targets import TARGETS
from onnx_preflight.verification.in_target.samples import has_random_op, make_draws_constant
from target_runs import BACKENDS, RTOL, fault, started

VARIANTS = ("original", "default", "target", "onnxsim", "onnxslim")
RESULTS = real_models.CACHE / "targets"
# Three more front ends from the wheel of nemo_mel, which take the same inputs.
FRONT_ENDS = {"kaldi_fbank": "kaldi", "gigaam_mel": "gigaam_v3", "nemo_mel_conv": "nemo128_conv"}
# Kokoro turns rounding into another waveform, so only its length is judged. Its cells say "runs".
AMPLIFIES_ROUNDING = {"kokoro"}


def fetch(name):
    if name not in FRONT_ENDS:
        return real_models.fetch(name)
    source = real_models.MODELS["nemo_mel"]["source"]
    file = Path(source["file"]).with_stem(FRONT_ENDS[name]).as_posix()
    return real_models.download(name, source | {"file": file})


def comparable(path, scratch):
    """The file, or a copy whose random ops give one value in every runtime."""
    model = pf.load(path)
    if not has_random_op(model):
        return path
    make_draws_constant(model)
    return pf.save(model, scratch / f"steady-{path.name}")[0]


@cache
def runs(name, scratch):
    session = exact_session(comparable(fetch(name), scratch))
    feeds = real_models.feeds("nemo_mel" if name in FRONT_ENDS else name)[:2]
    return [(feed, session.run(None, feed)) for feed in feeds]


@cache
def build(name, variant, target, scratch):
    """The file of one variant, or None if the tool fails to make it."""
    source, output = fetch(name), scratch / f"{variant}-{target}.onnx"
    if variant == "original":
        return source
    if variant in ("default", "target"):
        return pf.rewrite(source, output, target=target, verify=False).files[0]
    done = subprocess.run([sys.executable, "-m", variant, source, output], capture_output=True)
    return output if done.returncode == 0 and output.exists() else None


def measure(name, variant, backend, scratch):
    target, driver = BACKENDS[backend]
    path = build(name, variant, target if variant == "target" else None, scratch)
    if path is None:
        return {"fault": f"fails: {variant} gave no model"}
    with started(driver) as runtime:
        found = fault(
            runtime,
            comparable(path, scratch),
            runs(name, scratch),
            max(RTOL, TARGETS[target].precision),
        )
    cell = {"fault": found}
    if variant == "target":
        assert dynamic_axes(path) == dynamic_axes(fetch(name))
        cell |= foretold(pf.check(path, target=target))
    return cell


def foretold(report):
    """The gravest thing that `check` says of the target. A slow node is no failure."""
    for level, entries in {"finding": report.findings, "warning": report.warnings}.items():
        said = [entry.message for entry in entries if entry.kind == "target"]
        if said := [message for message in said if "falls back to the CPU" not in message]:
            return {"check": level, "said": said}
    return {"check": "nothing"}


def dynamic_axes(path):
    return [[not isinstance(d, int) for d in v.shape or ()] for v in ir.load(path).graph.inputs]


def cell_file(name, variant, target):
    return RESULTS / f"{name}.{variant}.{target}.json"


def word_for(name, found):
    if name in AMPLIFIES_ROUNDING and (found is None or " is off by " in found):
        return "runs"
    return (found or "right").split(":")[0]


def print_matrix(target, names):
    """Returns whether each failure was foretold."""
    unforetold = []
    print(f"\n| {target} | {' | '.join(VARIANTS)} | `check` on the third |\n|" + "---|" * 7)
    right, tried = dict.fromkeys(VARIANTS, 0), dict.fromkeys(VARIANTS, 0)
    for name in names:
        words, said = [], ""
        for variant in VARIANTS:
            file = cell_file(name, variant, target)
            if not file.exists():
                words.append("")
                continue
            cell = json.loads(file.read_text())
            words.append(word_for(name, cell["fault"]))
            said = cell.get("check", said)
            if cell.get("check") == "nothing" and words[-1] not in ("right", "runs"):
                unforetold.append(name)
            right[variant] += words[-1] == "right"
            tried[variant] += 1
        print(f"| {name} | {' | '.join(words)} | {said} |")
    print(f"| right | {' | '.join(f'{right[v]}/{tried[v]}' for v in VARIANTS)} | |")
    if unforetold:
        print(f"\nNot foretold: {', '.join(unforetold)}")
    return not unforetold


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    every = {
        "targets": BACKENDS,
        "models": [*FRONT_ENDS, *real_models.MODELS],
        "variants": VARIANTS,
    }
    for flag, names in every.items():
        parser.add_argument(f"--{flag}", type=lambda text: text.split(","), default=list(names))
    parser.add_argument("--fresh", action="store_true", help="run cells that have a result too")
    parser.add_argument("--show", action="store_true", help="only print the results so far")
    args = parser.parse_args()

    RESULTS.mkdir(parents=True, exist_ok=True)
    for name in () if args.show else args.models:
        with tempfile.TemporaryDirectory() as scratch:
            for variant in args.variants:
                for target in args.targets:
                    file = cell_file(name, variant, target)
                    if args.fresh or not file.exists():
                        cell = measure(name, variant, target, Path(scratch))
                        file.write_text(json.dumps(cell))
                        print(name, variant, target, cell, file=sys.stderr, flush=True)
    all_foretold = [print_matrix(target, args.models) for target in args.targets]
    return 0 if all(all_foretold) else 1


if __name__ == "__main__":
    sys.exit(main())
