"""The models and the other files in a folder."""

from __future__ import annotations

import os
from dataclasses import dataclass, field
from pathlib import Path

from onnx_preflight import storage
from onnx_preflight.errors import InputError

_MODEL_SUFFIXES = (".onnx", *storage.TEXT_SUFFIXES)
_CACHES = ("__pycache__", "node_modules")


@dataclass
class FolderListing:
    """What a folder and its subfolders hold, by paths relative to it.

    Attributes:
        others: The files that are not named as models, data files included.
        skipped: What is neither a file nor a real folder, each with the reason.
    """

    folder: Path
    models: list[str] = field(default_factory=list)
    others: list[str] = field(default_factory=list)
    skipped: dict[str, str] = field(default_factory=dict)

    @classmethod
    def of(cls, folder: Path, *, without: Path | None = None) -> FolderListing:
        """List a folder, less hidden folders such as .git, caches and the subfolder `without`."""
        listing = cls(folder)
        try:
            listing._add_folder(folder, without)
        except OSError as error:
            raise InputError(f"cannot read {error.filename}: {error.strerror}") from None
        listing.models.sort()
        return listing

    def require_models(self) -> None:
        if not self.models:
            raise InputError(
                f"the folder {self.folder} holds no .onnx file; give a model, or a folder of them"
            )

    def _add_folder(self, folder: Path, without: Path | None) -> None:
        for path in sorted(folder.iterdir()):
            name = path.relative_to(self.folder).as_posix()
            is_hidden = path.name.startswith(".")
            if path.name == ".git":  # a file, in a worktree or a submodule
                continue
            if os.path.isdir(path):
                is_excluded = without is not None and storage.is_one_of(path, [without])
                is_cache = path.name in _CACHES or os.path.exists(path / "pyvenv.cfg")
                if is_hidden or is_cache or is_excluded:
                    continue
                if path.is_symlink():
                    self.skipped[name] = "a link to a folder is not followed"
                else:
                    self._add_folder(path, without)
            elif path.suffix.lower() in _MODEL_SUFFIXES and not is_hidden:
                self.models.append(name)
            elif os.path.isfile(path):
                self.others.append(name)
            else:
                self.skipped[name] = "it is a broken link, a pipe or a device"
