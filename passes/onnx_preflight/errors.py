"""The errors that users are meant to see. Each message names the cause and the way out."""

BUG_STATUS = 70  # for any other exception. Python's own 1 would say that the models differ.


class PreflightError(Exception):
    """Base of our errors. The command prints the message and exits with `exit_status`."""

    exit_status = 2


class InputError(PreflightError, ValueError):
    """A file, model or argument that cannot be used."""


class Unknown(Exception):
    """Something cannot be derived. In a shape rule, it costs the facts about that one node."""
