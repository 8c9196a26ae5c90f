"""How the worker runs models."""

from __future__ import annotations

import enum
import os
from collections.abc import Sequence
from dataclasses import dataclass

from onnx_preflight.errors import InputError

Libraries = Sequence[str | os.PathLike[str]] | str | os.PathLike[str] | None


class Mode(enum.Enum):
    """The options of a session."""

    PLAIN = "plain"  # no optimization, no prepacking, one thread
    # As PLAIN, and each buffer starts full of one byte. The two differ where a kernel skips a part.
    FILLED_POSITIVE = "filled positive"
    FILLED_NEGATIVE = "filled negative"
    OPTIMIZED = "optimized"  # the default optimizations, one thread
    DEFAULT = "default"  # what an app gets that sets nothing


@dataclass(frozen=True)
class Settings:
    """The user's choices. Limits are per load or run, in seconds and bytes."""

    provider: str | None = None
    custom_ops: Libraries = None
    time_limit: float | None = None
    memory_limit: int | str | None = None
    seed: int = 0

    def __post_init__(self) -> None:
        if self.time_limit is not None and not self.time_limit > 0:
            raise InputError(f"--time-limit must be above 0, not {self.time_limit}")
        if self.seed < 0:
            raise InputError(f"--seed must be 0 or more, not {self.seed}")
        for library in self.libraries:
            if not os.path.isfile(library):
                raise InputError(f"the custom-op library {library} does not exist")

    @property
    def libraries(self) -> list[str]:
        """The absolute paths of the custom-op libraries."""
        given = self.custom_ops or ()
        paths = [given] if isinstance(given, str | os.PathLike) else given
        return [os.path.abspath(path) for path in paths]
