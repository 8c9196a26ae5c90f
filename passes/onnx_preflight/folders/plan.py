"""What `rewrite` will do with each file of a folder, decided before anything is written."""

from __future__ import annotations

import os
from dataclasses import dataclass, field
from pathlib import Path

from onnx_preflight import storage
from onnx_preflight.conditions import output_candidates
from onnx_preflight.errors import InputError
from onnx_preflight.folders.listing import FolderListing
from onnx_preflight.folders.shipping import leads_outside, why_not_copied

_LISTED = 5


@dataclass
class FolderPlan:
    """The files by what becomes of them, as paths relative to the folder.

    Attributes:
        models: To rewrite, in this order.
        linked: Those of the models that are links out of the folder, or have such a data file.
        copies: To copy byte for byte.
        separated: Models by content only, such as `b.pb`, whose data file will not be in the
            output as it was. Each is saved unchanged, with a data file of its own.
        skipped: Left out, each with the reason.
    """

    models: list[str] = field(default_factory=list)
    linked: set[str] = field(default_factory=set)
    copies: list[str] = field(default_factory=list)
    separated: list[str] = field(default_factory=list)
    skipped: dict[str, str] = field(default_factory=dict)

    @classmethod
    def of(cls, listing: FolderListing, target: Path) -> FolderPlan:
        """Raises an InputError if the output would replace a file that is not ours to replace."""
        listing.require_models()
        folder = listing.folder
        plan = cls(skipped=dict(listing.skipped))
        uses = {name: _data_files(folder, name) for name in listing.models}
        plan.models = sorted(listing.models, key=lambda name: _order(folder, name, uses[name]))
        for name in plan.models:
            # A location that is absolute or climbs is an error, which loading the model reports.
            inner = [file for file in uses[name] if not os.path.isabs(file) and "../" not in file]
            if any(leads_outside(folder / file, folder) for file in (name, *inner)):
                plan.linked.add(name)
        if not storage.is_one_of(target, [folder]):
            plan._add_others(listing, data={file for files in uses.values() for file in files})
            _check_spares_the_input(listing, target)
            plan._check_spares_other_files(folder, target)
        return plan

    def _add_others(self, listing: FolderListing, data: set[str]) -> None:
        others = []
        for name in listing.others:
            if name in data or any(_is_data_by_name(name, model) for model in listing.models):
                continue
            if reason := why_not_copied(listing.folder / name, listing.folder):
                self.skipped[name] = reason
            else:
                others.append(name)
        copied = set(others)
        for name in others:
            uses = _data_files(listing.folder, name)
            left_behind = {file for file in uses - copied if (listing.folder / file).exists()}
            if withheld := left_behind & self.skipped.keys():
                self.skipped[name] = f"its data file {min(withheld)} is left out"
            else:
                (self.separated if left_behind else self.copies).append(name)

    def _check_spares_other_files(self, folder: Path, target: Path) -> None:
        taken = [n for n in self.copies if not storage.may_copy(folder / n, target / n)]
        taken += [n for n in self.models if _is_another_model(folder / n, target / n)]
        if taken:
            listed = ", ".join(str(target / name) for name in taken[:_LISTED])
            more = f" and {len(taken) - _LISTED:,} more" if len(taken) > _LISTED else ""
            raise InputError(
                f"cannot write {listed}{more}: another file is there, which no earlier run wrote "
                "or which has changed since; move it away, or pick another folder. "
                "Nothing was written"
            )


def _is_another_model(source: Path, path: Path) -> bool:
    """Whether `path` holds a model that can be no rewrite of this one, or of an earlier export."""
    if not path.is_file() or storage.is_marked(path):
        return False
    try:
        old, new = (storage.load(file) for file in (path, source))
    except InputError:  # a damaged output may be replaced, and a damaged input fails in its turn
        return False
    # `--set` and `--outputs` take inputs and outputs away, and may make inner values outputs.
    outputs = {value.name for value in old.graph.outputs}
    if not outputs.isdisjoint(value.name for value in new.graph.outputs):
        return False
    inputs = {value.name for value in old.graph.inputs}
    has_no_other_input = inputs <= {value.name for value in new.graph.inputs}
    return not (has_no_other_input and outputs <= output_candidates(new).keys())


def _data_files(folder: Path, name: str) -> set[str]:
    locations = storage.data_files_of(folder / name)
    return {(Path(name).parent / location).as_posix() for location in locations}


def _is_data_by_name(name: str, model: str) -> bool:
    is_beside = Path(name).parent == Path(model).parent
    return is_beside and storage.is_usual_for(Path(name).name, Path(model).name)


def _order(folder: Path, model: str, data: set[str]) -> tuple[bool, bool]:
    """A sort key for rewriting in place. A link is read before its target changes.

    A model goes after the others that use its data file, so that it can keep that file's name.
    """
    return not (folder / model).is_symlink(), any(_is_data_by_name(file, model) for file in data)


def _check_spares_the_input(listing: FolderListing, target: Path) -> None:
    looks_like_a_model = target.suffix.lower() in storage.MODEL_SUFFIXES
    if not target.is_dir() and (os.path.lexists(target) or looks_like_a_model):
        raise InputError(f"cannot write {target}: the input is a folder, so give a folder")
    # Only the folders are resolved: a link in the output is replaced, and its target stays.
    names = [*listing.models, *listing.others]
    inputs = {_entry(listing.folder / name) for name in names}
    inputs |= {Path(os.path.realpath(listing.folder / name)) for name in names}
    for name in names:
        if _entry(target / name) in inputs:
            raise InputError(
                f"cannot write {target / name}: it is a file of the input; pick another folder"
            )


def _entry(path: Path) -> Path:
    return Path(os.path.realpath(path.parent), path.name)
