"""Who may read a file. What we write is never open to more users than what it was made from."""

from __future__ import annotations

import os
import stat
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

PRIVATE_FILE = 0o600
PRIVATE_FOLDER = 0o700


class Access(NamedTuple):
    """A file's permission bits, and the group that they speak of."""

    mode: int
    group: int = -1

    @classmethod
    def of(cls, paths: Iterable[Path]) -> list[Access]:
        """That of each of these files that exists."""
        found = []
        for path in paths:
            with suppress(OSError):
                status = path.stat()
                found.append(cls(stat.S_IMODE(status.st_mode), status.st_gid))
        return found


def set_mode(path: Path, mode: int, within: Iterable[Access] = ()) -> None:
    """Set a mode, less the rights that any of `within` denies to all but its owner."""
    with suppress(OSError):  # it is gone, or the file system has no modes
        limits = set(within)
        for limit in limits:
            if limit.mode & stat.S_IRGRP and not limit.mode & stat.S_IROTH:
                with suppress(OSError):  # we are not in that group
                    os.chown(path, -1, limit.group)
        group = path.stat().st_gid
        for limit in limits:
            allowed = limit.mode
            if limit.group != group:  # anyone may be in either group, or in neither
                for_all = limit.mode >> 3 & limit.mode & stat.S_IRWXO
                allowed = for_all << 3 | for_all
            mode &= stat.S_IRWXU | allowed
        path.chmod(stat.S_IMODE(mode))
