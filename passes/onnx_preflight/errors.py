"""The errors that users are meant to see. Each message names the cause and the way out."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager


class PreflightError(Exception):
    """Base of our errors. The command prints the message and exits with `exit_status`."""

    exit_status = 2


class InputError(PreflightError, ValueError):
    """A file, model or argument that cannot be used."""


@contextmanager
def unwrapped() -> Iterator[None]:
    """Re-raise our own error where a pass manager has buried it under PassErrors."""
    try:
        yield
    except PreflightError:
        raise
    except Exception as error:
        cause = error.__cause__
        while cause is not None and not isinstance(cause, PreflightError):
            cause = cause.__cause__
        if cause is None:
            raise
        raise cause from None
