"""What a target and a hazard are."""

from __future__ import annotations

import importlib.util
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

import onnx_ir as ir

from onnx_preflight.analysis import Analysis, Call, Unknown
from onnx_preflight.errors import InputError
from onnx_preflight.runtime import DrivenRuntime, Settings
from onnx_preflight.targets.releases import Release

DRIVERS = Path(__file__).with_name("drivers")


@dataclass(frozen=True, kw_only=True)
class Hazard:
    """Something that a runtime refuses or gets wrong, although ONNX Runtime runs it.

    Attributes:
        name: Unique within its target. Its test in the real runtime goes by it.
        ops: The ops that it concerns, as `Slice` or `com.microsoft.Gelu`. Empty for all.
        spot: Whether a node of those ops has it. It may raise `Unknown`, which means no.
        confirm: A further condition, for one that needs the facts about other values.
        message: What happens. `{op}` stands for the node's op.
        certain: Whether every such node fails. `check` makes it a finding, or else a warning.
        rewrite: The name of the pass that mends it, if there is one.
        fix: What the user can do if there is none, or where that pass does not apply.
    """

    name: str
    ops: tuple[str, ...] = ()
    spot: Callable[[Call], bool] = lambda call: True
    confirm: Callable[[ir.Node, Analysis], bool] = lambda node, facts: True
    message: str
    certain: bool = True
    rewrite: str | None = None
    fix: str = ""

    def is_at(self, node: ir.Node, facts: Analysis) -> bool:
        if self.ops and op_name(node) not in self.ops:
            return False
        try:
            return self.spot(facts.call(node)) and self.confirm(node, facts)
        except Unknown:
            return False


@dataclass(frozen=True, kw_only=True)
class Target:
    """A runtime that models are shipped to.

    Attributes:
        name: As in `--target`.
        title: As in a sentence.
        backends: The driver of each backend, by name. A model must be right in all of them.
            A driver is a Python file with `load(path, inputs, outputs)`. That takes a model file
            and the names of its ports, and returns a function from a feed to the list of results.
            It may also have `start()`, whose failure is not held against the model.
        missing: Says what to install, or None if the runtime is there.
        release: The release of ONNX Runtime that it is a build of, if it is one.
        own_ops: The ops that it runs although ONNX Runtime has no CPU kernel for them.
        int32: Whether it narrows int64 to int32.
        precision: The error that its approximations may leave, as a share of an output's largest
            value. It is 0 where there is only rounding.
        takes_shapes: Whether stored shapes do it no harm. If not, the passes add none.
        static_shapes: Whether it gains from static shapes. If not, the passes may hide them to
            save memory.
        runs_loops: Whether `--budget` may give it a Loop.
        single_file: Whether it needs the weights inside the model file.
        data_files_line: What an app has to write to load data files of these names, if anything.
    """

    name: str
    title: str
    hazards: tuple[Hazard, ...]
    backends: Mapping[str, Path]
    missing: Callable[[], str | None]
    release: Release | None = None
    own_ops: tuple[str, ...] = ()
    int32: bool = False
    takes_shapes: bool = True
    static_shapes: bool = True
    runs_loops: bool = False
    single_file: bool = False
    precision: float = 0.0
    data_files_line: Callable[[Sequence[str]], str] | None = None

    def runtimes(self, settings: Settings) -> Iterator[tuple[str, DrivenRuntime]]:
        """A worker for each backend, by name, that has not started yet."""
        for backend, driver in self.backends.items():
            yield backend, DrivenRuntime(settings, driver)

    def check_takes_saved_session(self) -> None:
        """Raise if it is known not to load what the installed ONNX Runtime saves for itself."""
        if self.release is None:
            raise InputError(
                "a .ort file and prepacked weights are for ONNX Runtime alone, and not for "
                f"{self.title}; write a .onnx file with other --weights"
            )

    def title_of(self, backend: str) -> str:
        return f"{self.title} ({backend} backend)" if len(self.backends) > 1 else self.title

    def hazards_at(self, node: ir.Node, facts: Analysis) -> Iterator[Hazard]:
        return (hazard for hazard in self.hazards if hazard.is_at(node, facts))


def op_name(node: ir.Node) -> str:
    return f"{node.domain}.{node.op_type}" if node.domain else node.op_type


def needs_module(module: str, extra: str) -> Callable[[], str | None]:
    """`Target.missing` for a runtime that is one of our extras."""
    advice = f"run `pip install '.[{extra}]'` in the checkout of onnx-preflight"
    return lambda: None if importlib.util.find_spec(module) else advice
