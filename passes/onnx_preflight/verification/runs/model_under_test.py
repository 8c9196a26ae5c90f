"""A model under test: its graph for us to read, and a file for ONNX Runtime to open."""

from __future__ import annotations

import contextlib
import copy
import itertools
import os
from collections.abc import Callable, Container, Mapping
from dataclasses import replace
from functools import cached_property
from pathlib import Path

import numpy as np
import onnx
import onnx_ir as ir
from google.protobuf.message import EncodeError

from onnx_preflight import storage
from onnx_preflight.analysis import ModelSource, analyze
from onnx_preflight.conditions import Condition
from onnx_preflight.copies import convert_tensors, inline_functions, inlined, snapshot
from onnx_preflight.errors import InputError
from onnx_preflight.graph import all_graphs, all_nodes, label
from onnx_preflight.runtime import Feed, Mode, Results, RunError, Runtime, using_scratch
from onnx_preflight.sizes import InputConstraints
from onnx_preflight.verification.runs.float16 import round_every_op
from onnx_preflight.verification.runs.mending import mend
from onnx_preflight.verification.runs.ort_format import interface_model
from onnx_preflight.verification.runs.random_ops import Seeding
from onnx_preflight.verification.runs.restriction import restrict, still_open
from onnx_preflight.verification.runs.weight_file import WeightFile

_numbers = itertools.count()


class ModelUnderTest:
    """One of the two models. A file is run as it is, unless it is text or needs an edit.

    Attributes:
        model: The graph. For a `.ort` file it has inputs and outputs only, and `opaque` is set.
        path: The user's file, if ONNX Runtime reads its format.
        size: The bytes of its files, or 0 for a model in memory.
        stateful: Whether every run needs a new session, because random ops keep state between runs.
        unseeded: Whether its random ops could not be seeded like the other model's.
        mended: Whether it runs with unique node names, and with versions that the runtime takes.
        bare: Whether it runs without its stored shapes and types.
        rounds_every_op: Whether it is compared as a copy that rounds each fp16 result.
    """

    def __init__(
        self, source: ModelSource, runtime: Runtime, loaded: tuple[ir.Model, int] | None = None
    ) -> None:
        """`loaded` is what `storage.load_with_size` gives for the file, if that is at hand."""
        self.runtime = runtime
        self.path: Path | None = None
        self.size = 0
        self.opaque = self.stateful = self.unseeded = self.bare = False
        self.mended = self.rounds_every_op = False
        self.edit: Callable[[ir.Model], None] | None = None
        self._files: dict[bool, Path] = {}  # by whether every op is rounded
        self._seeded_files: set[Path] = set()
        self._weights = WeightFile(runtime.scratch / f"{next(_numbers)}.data")
        self.model = self._read(source, loaded)
        self.restriction = restrict(self.model, Condition())
        self._widened = {} if self.opaque else _unreadable_outputs(self.model)

    def restrict(self, condition: Condition) -> None:
        """Fix inputs and choose outputs. The user's file still runs if it has those outputs."""
        if not condition:
            return
        self.restriction = restrict(self.model, condition)
        self.model = self.restriction.model
        if self.restriction.has_new_outputs:
            self.path = None
        self._files.clear()
        vars(self).pop("inlined", None)
        vars(self).pop("constraints", None)
        self._widened = {} if self.opaque else _unreadable_outputs(self.model)

    def _read(self, source: ModelSource, loaded: tuple[ir.Model, int] | None) -> ir.Model:
        if isinstance(source, ir.Model):
            return source
        if isinstance(source, onnx.ModelProto):
            try:
                model = storage.from_proto(source)
                model.graph.sort()
            except (ir.serde.SerdeError, ValueError) as error:
                raise InputError(
                    f"cannot read the ModelProto: {storage.root_cause(error)}"
                ) from None
            return model
        if not isinstance(source, str | os.PathLike):
            kind = type(source).__name__
            raise InputError(f"cannot run a {kind}; give a path, an ir.Model or a ModelProto")
        return self._read_file(source, loaded)

    def _read_file(
        self, source: str | os.PathLike[str], loaded: tuple[ir.Model, int] | None
    ) -> ir.Model:
        path = Path(os.path.abspath(source))
        if is_ort_file(path):
            self.path, self.opaque = path, True
            try:
                return interface_model(self.runtime.load(path))
            except RunError as error:
                raise InputError(f"ONNX Runtime cannot load {source}: {error}") from None
        model, self.size = loaded or storage.load_with_size(source)
        if _head(path)[:1] == b"\x08" and path.suffix.lower() != ".ort":  # the tag of ir_version
            self.path = path
        return model

    @cached_property
    def inlined(self) -> ir.Model:
        """The model without functions, for reading."""
        return inlined(self.model)

    @cached_property
    def constraints(self) -> InputConstraints:
        return InputConstraints(self.inlined)

    def prepare(self, edit: Callable[[ir.Model], None] | None) -> None:
        """From now on, run copies with this edit."""
        if edit != self.edit:
            self.edit = edit
            self._files.clear()

    def use_copy(self, *, mended: bool = False, bare: bool = False) -> None:
        """Run the model as we read it, for a file that ONNX Runtime cannot open directly."""
        if not self.opaque:
            self.path = None
            self._files.clear()
            self.mended, self.bare = mended, bare

    def file(self, mode: Mode = Mode.PLAIN) -> Path:
        """What the runtime opens."""
        rounded = self._is_rounded(mode)

        def edit(model: ir.Model) -> None:
            _widen(model, self._widened)
            if rounded:
                round_every_op(model)

        if file := self._ready_file(mode):
            return file
        path = None if self._widened or rounded else self.path
        seeded = self._seeded_file(path) if path else None
        self._files[rounded] = seeded or self.write(self.copy(edit))
        return self._files[rounded]

    def _ready_file(self, mode: Mode) -> Path | None:
        """What the runtime opens, unless that has yet to be written."""
        rounded = self._is_rounded(mode)
        if self.path and not (self._widened or rounded or self.edit):
            return self.path
        return self._files.get(rounded)

    def _is_rounded(self, mode: Mode) -> bool:
        """With optimizations on, fp16 is left as the user has it."""
        return self.rounds_every_op and mode is not Mode.OPTIMIZED

    def runs_as_stored(self, mode: Mode) -> bool:
        """Whether the runtime opens the user's file, or one that differs from it in seeds only."""
        return self.file(mode) in (self.path, *self._seeded_files)

    def _seeded_file(self, source: Path) -> Path | None:
        if not isinstance(self.edit, Seeding) or self.model is not self.restriction.whole:
            return None
        path = self.runtime.scratch / f"{next(_numbers)}.onnx"
        with using_scratch():
            if not self.edit.copy_file(self.model, source, path):
                return None
        self._seeded_files.add(path)
        return path

    def load(self, mode: Mode = Mode.PLAIN) -> None:
        self.runtime.open(self.file(mode), mode)

    def load_ahead(self, mode: Mode = Mode.PLAIN) -> None:
        """Have the session ready for its first use, which will also report any error."""
        if self.path and self.runtime.ahead.has_room_for(self.size):
            with contextlib.suppress(RunError):
                self.runtime.load_ahead(self.file(mode), mode)

    def is_loading_ahead(self, mode: Mode) -> bool:
        return self.runtime.ahead.is_opening((self._ready_file(mode), mode))

    def on(self, runtime: Runtime) -> ModelUnderTest:
        """The model as it is now, to run in another runtime."""
        other = copy.copy(self)
        other.runtime, other._files = runtime, dict(self._files)
        return other

    def run(self, feed: Feed, mode: Mode = Mode.PLAIN, time_limit: float | None = None) -> Feed:
        return dict(self.results(feed, mode, time_limit))

    def results(
        self, feed: Feed, mode: Mode, time_limit: float | None, resume: bool = False
    ) -> Results:
        """With `resume`, random ops continue from the previous run, which saves a load."""
        self.runtime.open(self.file(mode), mode, unused=self.stateful and not resume)
        if self.file(mode) == self.path:
            results = self.runtime.results({**feed, **self.restriction.feed}, time_limit)
            return self.restriction.chosen(results)
        return _narrowed(self.runtime.results(feed, time_limit), self._widened)

    def copy(self, edit: Callable[[ir.Model], None] | None = None) -> ir.Model:
        """An edited copy to `write`. All copies share one file of weights."""
        try:
            model = snapshot(self.model)
            if self.mended:
                mend(model)
            if self.bare:
                _drop_annotations(model)
            for step in filter(None, (self.edit, edit)):
                step(model)
            with using_scratch():
                convert_tensors(model, self._weights.store)
        except (RuntimeError, ValueError) as error:
            raise RunError(
                f"it is malformed: {_dangling(self.model) or storage.root_cause(error)}"
            ) from None
        for graph in all_graphs(model):
            for value in graph.initializers.values():
                if value.const_value is None:
                    raise RunError(f"initializer {value.name} has no data; attach the weights")
        return model

    def inlined_copy(self, edit: Callable[[ir.Model], None] | None = None) -> ir.Model:
        """A copy whose values are named as in `inlined`, and that rounds fp16 as the runs do."""

        def inline_and_edit(model: ir.Model) -> None:
            inline_functions(model)
            if edit:
                edit(model)
            if self.rounds_every_op:
                round_every_op(model)

        return self.copy(inline_and_edit)

    def write(self, model: ir.Model | onnx.ModelProto) -> Path:
        path = self.runtime.scratch / f"{next(_numbers)}.onnx"
        try:
            proto = storage.to_proto(model) if isinstance(model, ir.Model) else model
            data = proto.SerializeToString()
        except (ir.serde.SerdeError, EncodeError) as error:
            raise RunError(f"it cannot be saved: {storage.root_cause(error)}") from None
        with using_scratch():
            path.write_bytes(data)
        return path


def restrict_alike(a: ModelUnderTest, b: ModelUnderTest, asked: Condition) -> Condition:
    """Restrict both to the caller's condition and to the one that B was specialized to."""
    condition = still_open(Condition.of(b.model), a.model, b.model) | asked
    lost = {v.name for v in a.model.graph.outputs} - {v.name for v in b.model.graph.outputs}
    a.restrict(condition)
    for_b = still_open(condition, b.model, a.model)
    # An inner value of B is no substitute for an output, and a .ort file is taken as it is.
    lacks_output = not lost.isdisjoint(value.name for value in a.model.graph.outputs)
    if lacks_output or (b.opaque and a.restriction.has_new_outputs):
        for_b = replace(for_b, outputs=None)
    b.restrict(for_b)
    return condition


def is_ort_file(source: ModelSource) -> bool:
    return isinstance(source, str | os.PathLike) and _head(Path(source))[4:] == b"ORTM"


def _head(path: Path) -> bytes:
    if not (os.path.isfile(path) and os.access(path, os.R_OK)):
        return b""
    with path.open("rb") as file:
        return file.read(8)


def _drop_annotations(model: ir.Model) -> None:
    """Forget the stored shapes, and correct the types: the runtime cannot infer them all."""
    facts = analyze(model)
    for node in all_nodes(model):
        for value in node.outputs:
            value.shape = None
            if isinstance(value.type, ir.TensorType) and (dtype := facts[value].dtype):
                value.type = ir.TensorType(dtype)


def _dangling(model: ir.Model) -> str | None:
    for node in all_nodes(model):
        for value in filter(None, node.inputs):
            if value.graph is None:
                return f"node {label(node)} reads {value.name}, which nothing defines"
    return None


def _unreadable_outputs(model: ir.Model) -> dict[str, ir.DataType]:
    """Outputs such as bf16, which Python can fetch only where all inputs are numeric tensors."""
    if all(
        isinstance(value.type, ir.TensorType) and value.dtype != ir.DataType.STRING
        for value in model.graph.inputs
    ):
        return {}
    return {
        str(value.name): value.type.dtype
        for value in model.graph.outputs
        if isinstance(value.type, ir.TensorType) and value.type.dtype >= ir.DataType.BFLOAT16
    }


def _widen(model: ir.Model, names: Container[str]) -> None:
    """Give these outputs as float."""
    for index, value in enumerate(model.graph.outputs):
        if value.name is not None and value.name in names:
            wide = ir.val(_widened_name(value.name), ir.DataType.FLOAT)
            model.graph.append(ir.node("Cast", [value], {"to": ir.DataType.FLOAT}, outputs=[wide]))
            model.graph.outputs[index] = wide


def _narrowed(results: Results, dtypes: Mapping[str, ir.DataType]) -> Results:
    """Undo `_widen`."""
    names = {_widened_name(name): name for name in dtypes}
    for name, value in results:
        if name in names:
            name = names[name]
            with np.errstate(invalid="ignore"):
                value = value.astype(dtypes[name].numpy())
        yield name, value


def _widened_name(name: str) -> str:
    return f"{name} as float"
