"""What a caller can say about the files to write."""

from __future__ import annotations

import enum
import os
from dataclasses import dataclass
from pathlib import Path

from onnx_preflight.errors import InputError
from onnx_preflight.runtime import Libraries, Settings
from onnx_preflight.storage.reading import TEXT_SUFFIXES


class OutputFormat(enum.Enum):
    BINARY = enum.auto()
    TEXT = enum.auto()
    ORT = enum.auto()

    @classmethod
    def of(cls, path: Path) -> OutputFormat:
        """The format that a file's name asks for."""
        suffix = path.suffix.lower()
        if suffix == ".ort":
            return cls.ORT
        if suffix in TEXT_SUFFIXES:
            return cls.TEXT
        return cls.BINARY


@dataclass(frozen=True, kw_only=True)
class OutputLayout:
    """Where and how to write a model. `save` explains the fields.

    Raises:
        InputError: The fields do not go together. So make it before any slow work.
    """

    path: str | os.PathLike[str]
    single_file: bool = False
    prepacked: bool = False
    custom_ops: Libraries = None

    def __post_init__(self) -> None:
        given = os.fspath(self.path)
        if given.endswith(("/", os.sep)):  # which a Path would drop
            raise InputError(f"cannot write {given}: it is a folder; give a file name")
        if self.prepacked and (self.single_file or self.format is OutputFormat.TEXT):
            raise InputError(
                "packed weights need a data file; write a .onnx file without --single-file, "
                "or use --weights precast"
            )
        if self.prepacked or self.format is OutputFormat.ORT:  # no other output loads them
            self.libraries()

    @property
    def format(self) -> OutputFormat:
        return OutputFormat.of(Path(self.path))

    def libraries(self) -> list[str]:
        """The absolute paths of the custom-op libraries. Raises if one does not exist."""
        return Settings(custom_ops=self.custom_ops).libraries
