"""What a caller can say about the files to write."""

from __future__ import annotations

import enum
import os
from dataclasses import dataclass
from pathlib import Path

from onnx_preflight.errors import InputError
from onnx_preflight.runtime import Libraries, Settings
from onnx_preflight.storage.reading import TEXT_SUFFIXES
from onnx_preflight.storage.writing.data_names import fits, shortened
from onnx_preflight.units import parse_bytes

MODEL_PLACEHOLDER = "{model}"  # in a data file's name, for the name of the output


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
    external_data: bool = False
    data_file: str | None = None
    shard_size: int | str | None = None
    prepacked: bool = False
    custom_ops: Libraries = None

    def __post_init__(self) -> None:
        given = os.fspath(self.path)
        if given.endswith(("/", os.sep)):  # which a Path would drop
            raise InputError(f"cannot write {given}: it is a folder; give a file name")
        self._check_data_files()
        if self.prepacked and (self.single_file or self.format is OutputFormat.TEXT):
            raise InputError(
                "packed weights need a data file; write a .onnx file without --single-file, "
                "or use --weights precast"
            )
        if self.prepacked or self.format is OutputFormat.ORT:  # no other output loads them
            self.libraries()

    def _check_data_files(self) -> None:
        if self.wants_data_file and (self.single_file or self.format is not OutputFormat.BINARY):
            raise InputError(
                "--external-data, --data-file and --shard-size need a .onnx output, and go with "
                "neither --single-file nor a target that reads one file only; drop one of them"
            )
        name = self.data_name
        if name is None:
            return
        is_plain = name.strip(".") and name.isprintable() and not set(name) & set("/\\")
        if not is_plain or not fits(name) or name.casefold() == Path(self.path).name.casefold():
            raise InputError(
                f"cannot call the data file {name!r}: it goes beside the model, so give a file "
                "name of its own without a folder, such as model.onnx_data"
            )

    @property
    def wants_data_file(self) -> bool:
        return self.shard_bytes is not None or self.data_file is not None or self.external_data

    @property
    def data_name(self) -> str | None:
        """The name that the caller gives the first data file."""
        if self.data_file is None:
            return None
        return os.fspath(self.data_file).replace(MODEL_PLACEHOLDER, shortened(Path(self.path).name))

    @property
    def shard_bytes(self) -> int | None:
        return None if self.shard_size is None else parse_bytes(self.shard_size, "a shard size")

    @property
    def format(self) -> OutputFormat:
        return OutputFormat.of(Path(self.path))

    def libraries(self) -> list[str]:
        """The absolute paths of the custom-op libraries. Raises if one does not exist."""
        return Settings(custom_ops=self.custom_ops).libraries
