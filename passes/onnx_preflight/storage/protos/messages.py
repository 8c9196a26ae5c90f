"""Parts that the messages about a bad model share."""

from __future__ import annotations

EXPORT_AGAIN = "export the model again"


def root_cause(error: BaseException) -> str:
    """A dependency's complaint, on one short line."""
    while error.__cause__ is not None:
        error = error.__cause__
    return " ".join(str(error).split())[:300]
