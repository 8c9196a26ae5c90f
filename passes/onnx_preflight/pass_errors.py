"""Our errors as they leave a pass manager, which would bury them under its own PassErrors."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager

import onnx_ir as ir

from onnx_preflight.errors import InputError, PreflightError


class PassInputError(InputError, ir.passes.PassError):
    """An InputError that a pass raised. It can be caught as either of its bases."""


@contextmanager
def surfacing_errors() -> Iterator[None]:
    """Raise our own error, if one caused the block to fail, in a form that is a PassError too."""
    try:
        yield
    except (PreflightError, ir.passes.PassError) as error:
        cause: BaseException | None = error
        while cause is not None and not isinstance(cause, PreflightError):
            cause = cause.__cause__
        if cause is not error and isinstance(cause, ir.passes.PassError):
            raise cause from None
        if isinstance(cause, InputError) and not isinstance(cause, ir.passes.PassError):
            raise PassInputError(*cause.args) from cause
        raise
