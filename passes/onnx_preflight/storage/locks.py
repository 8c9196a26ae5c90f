"""A folder that one run has to itself, under a lock that dies with the process."""

from __future__ import annotations

import os
import shutil
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from onnx_preflight.storage.access import PRIVATE_FOLDER, set_mode

LOCK_FILE = ".lock"  # on Windows, which cannot lock a folder


@contextmanager
def exclusive_folder(folder: Path) -> Iterator[None]:
    """Make the folder for the block. Take it over from a killed run; wait for a live one."""
    descriptor = _make_and_lock(folder)
    try:
        set_mode(folder, folder.stat().st_mode & ~0o077)  # an older release may have made it
        yield
    finally:
        shutil.rmtree(folder, ignore_errors=True)
        os.close(descriptor)
        if sys.platform == "win32":  # where the lock kept the folder from going
            with suppress(OSError):  # fails if a waiting run has it open, which then owns it
                (folder / LOCK_FILE).unlink()
                folder.rmdir()


def _make_and_lock(folder: Path) -> int:
    """The descriptor that holds the lock. `_lock` gives None where it is worth another try."""
    while True:
        if folder.is_symlink():  # or we would write into, and clear, some other folder
            folder.unlink()
        with suppress(FileExistsError):
            os.mkdir(folder, PRIVATE_FOLDER)
        with suppress(FileNotFoundError):  # its last owner has just deleted it
            descriptor = _lock(folder)
            if descriptor is not None:
                return descriptor


if sys.platform == "win32":
    import msvcrt
    import time

    def _lock(folder: Path) -> int | None:
        # The lock is on the file's first byte. That the file exists means nothing: it may be stale.
        descriptor = os.open(folder / LOCK_FILE, os.O_CREAT | os.O_RDWR)
        try:
            msvcrt.locking(descriptor, msvcrt.LK_NBLCK, 1)
        except PermissionError:  # a live run holds it
            os.close(descriptor)
            time.sleep(0.1)
            return None
        except OSError:  # some network file systems have no locks
            pass
        return descriptor

else:
    import fcntl

    def _lock(folder: Path) -> int | None:
        descriptor = os.open(folder, os.O_RDONLY | os.O_DIRECTORY)
        with suppress(OSError):  # some network file systems have no locks
            fcntl.flock(descriptor, fcntl.LOCK_EX)
        # While we waited, the owner may have deleted this folder and a third run made a new one.
        with suppress(FileNotFoundError):
            if os.path.samestat(os.fstat(descriptor), folder.stat()):
                return descriptor
        os.close(descriptor)
        return None
