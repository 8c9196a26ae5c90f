"""Run models at each limit that `check` states, where they must work, and just past it.

With no arguments this takes the real models. Otherwise it takes .onnx files, such as decoder
exports, and feeds them ones.
"""

import itertools
import multiprocessing
import re
import sys
from pathlib import Path

import numpy as np

import onnx_preflight as pf
import real_models
from common import exact_session, print_row
from onnx_preflight.dims import DimSum, dim_labels, dynamic_axes

BASE_SIZE = 3  # one less is still no size that broadcasts
OTHER_VALUES = {"sr": 8000}  # for `sr != 16000`
OVERRIDES = {"kokoro": {"speed": [100.0]}}  # the shortest audio for each token
_MULTIPLES = (
    r"(.+): multiples of (\d+)(?: plus (\d+))?(?: to (\d+))?(?: from (\d+))?(?: up to (\d+))?"
)
_SUM = r"([\w:.]+) >?= ([^/(]+)"


class Runner:
    """One model, fed a valid sample that is cut or repeated to other sizes."""

    def __init__(self, path, contract, sample=None):
        model = pf.load(path)
        self.session, self.contract = exact_session(path), contract
        labels = dim_labels(model)  # what the contract calls a dim such as `s16`
        self.axes = [
            axis._replace(declared=labels.get(axis.declared, axis.declared))
            for axis in dynamic_axes(model)
        ]
        self.sample = sample or {
            v.name: np.ones(
                [d if isinstance(d, int) else BASE_SIZE for d in v.shape], v.dtype.numpy()
            )
            for v in model.graph.inputs
        }
        self.base = {a.declared or a.label: self.sample[a.input].shape[a.axis] for a in self.axes}

    def sizes(self, chosen):
        """The chosen sizes, with the dims that the contract derives from them."""
        sizes = self.base | chosen
        for line in self.contract:
            if (match := re.fullmatch(_SUM, line)) and match[1] not in chosen:
                sizes[match[1]] = DimSum.parse(match[2]).at(sizes)
        return sizes

    def runs(self, chosen, values):
        sizes = self.sizes(chosen)
        shapes = {name: list(array.shape) for name, array in self.sample.items()}
        for axis in self.axes:
            shapes[axis.input][axis.axis] = sizes.get(axis.label, sizes.get(axis.declared))
        feed = {name: np.resize(array, shapes[name]) for name, array in self.sample.items()}
        feed |= {name: np.full_like(feed[name], value) for name, value in values.items()}
        # Some sizes crash the runtime, so a child process runs them.
        child = multiprocessing.get_context("fork").Process(target=self._run, args=(feed,))
        child.start()
        child.join()
        return child.exitcode == 0

    def _run(self, feed):
        try:
            self.session.run(None, feed)
        except Exception:  # the runtime's errors share no base class
            sys.exit(1)


def holds(formula, sizes):
    functions = {"__builtins__": {}, "min": min, "max": max, "int": int, "float32": np.float32}
    return eval(formula.replace(" = ", " == "), functions | sizes)


def is_formula(rule):
    return ": " not in rule and "//" in rule


def along_formula(rule, runner):
    """For a formula over several dims: where it stops holding, as each moves from the sample."""
    steps = dict(re.findall(r"(\S+): multiples of (\d+)", "\n".join(runner.contract)))
    pairs = []
    for name, direction in itertools.product(runner.base, (-1, 1)):
        step = direction * int(steps.get(name, 1))
        for size in range(runner.base[name], 1024 if step > 0 else -step, step):
            if not holds(rule, runner.base | {name: size + step}):
                pairs.append(({name: size}, {name: size + step}))
                break
    return pairs


def trials(rule, runner):
    """Pairs of sizes: at a limit, and just past it."""
    if match := re.fullmatch(r"(.+): some sizes only, such as (.+)", rule):
        if named := re.findall(r"(\S+) = (\d+)", match[2]):
            return [({name: int(size) for name, size in named}, None)]
        return [({match[1]: int(size)}, None) for size in match[2].split(", ")]
    if match := re.fullmatch(r"(.+): at least (\d+)", rule):
        return [({n: int(match[2])}, {n: int(match[2]) - 1}) for n in match[1].split(", ")]
    if match := re.fullmatch(r"(.+): (\d+)\.\.(\d+)", rule):
        name, low, high = match[1], int(match[2]), int(match[3])
        return [
            ({name: high}, {name: high + 1}),
            ({name: low}, {name: low - 1} if low > 1 else None),
        ]
    if match := re.fullmatch(_MULTIPLES, rule):
        name, (step, offset, last, low, high) = match[1], (int(n or 0) for n in match.groups()[1:])
        sizes = range(low or offset or step, (high or 2**20) + 1, step)
        chosen = [*sizes[:2], *sizes[4:5], *([high] if high else [])]
        slack = max(last - offset, 0)
        return [({name: n + at}, {name: n + slack + 1}) for n in chosen for at in {0, slack}]
    if match := re.fullmatch(r"only (.+) = (\d+)", rule):
        return [({match[1]: int(match[2])}, {match[1]: int(match[2]) + d}) for d in (-1, 1)]
    if match := re.fullmatch(r"([\w:. +]+) <= (\d+)", rule):
        ones = dict.fromkeys(DimSum.parse(match[1]).names, 1)
        most = int(match[2]) - len(ones) + 1
        return [(ones | {name: most}, ones | {name: most + 1}) for name in ones]
    if match := re.fullmatch(_SUM, rule):
        total = DimSum.parse(match[2])
        parts = dict.fromkeys(total.names, BASE_SIZE)
        return [(parts | {match[1]: total.at(parts)}, parts | {match[1]: total.at(parts) - 1})]
    return along_formula(rule, runner)


def switch_values(condition):
    values = {}
    for name, operator, text in re.findall(r"(\S+) (!?=) (\w+)", condition):
        value = {"true": 1, "false": 0}.get(text, text)
        values[name] = int(value) if operator == "=" else OTHER_VALUES[name]
    return values


def confirmed(line, runner):
    """Whether the model runs at the limit that a line states, and whether it fails past it."""
    rule, _, condition = line.partition(" (if ")
    values, pairs = switch_values(condition), trials(rule, runner)
    for formula in filter(is_formula, runner.contract):  # all lines hold together
        pairs = [(at, past) for at, past in pairs if holds(formula, runner.sizes(at))]
    works = all(runner.runs(at, values) for at, _ in pairs)
    return works, not any(runner.runs(past, values) for _, past in pairs if past)


def confirm(title, path, sample=None):
    """Print a row for each line of the contract, and return how many do not hold."""
    contract = pf.check(path, ignore=["load", "spec", "duplicate-weights"]).contract
    if not contract:
        print_row(title, "none stated", "", "")
        return 0
    runner, misses = Runner(path, contract, sample), 0
    for line in contract:
        works, fails = confirmed(line, runner)
        print_row(title, f"`{line}`", "yes" if works else "NO", "yes" if fails else "NO")
        misses += not (works and fails)
    return misses


def main(paths):
    print_row("Model", "Stated", "Runs at the limit", "Fails past it", header=True)
    misses = sum(confirm(f"{path.parent.name}/{path.stem}", path) for path in paths)
    for name in () if paths else real_models.MODELS:
        sample = real_models.feeds(name)[0]
        for key, value in OVERRIDES.get(name, {}).items():
            sample[key] = np.array(value, sample[key].dtype)
        misses += confirm(name, real_models.fetch(name), sample)
    return int(misses > 0)


if __name__ == "__main__":
    sys.exit(main([Path(argument) for argument in sys.argv[1:]]))
