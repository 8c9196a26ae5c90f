"""Amounts of memory, as people write them."""

from __future__ import annotations

import numbers
import re
from fractions import Fraction

from onnx_preflight.errors import InputError

_SIZE = re.compile(r"(\d[\d_]{0,30}(?:\.\d{1,30})?)\s*(?:([kmgt])(i?))?b?", re.IGNORECASE)
_POWERS = {"": 0, "k": 1, "m": 2, "g": 3, "t": 4}


def parse_bytes(amount: int | str, what: str) -> int:
    """A positive number of bytes, from a number or from text such as `256MiB` or `200MB`."""
    size = 0
    if isinstance(amount, numbers.Real) and 0 < float(amount) < 2**64:
        size = int(amount)
    elif match := _SIZE.fullmatch(str(amount).strip()):
        number, prefix, binary = match.groups(default="")
        unit = (1024 if binary else 1000) ** _POWERS[prefix.lower()]
        size = int(Fraction(number.replace("_", "")) * unit)
    if size <= 0:
        raise InputError(f"cannot read {amount!r} as {what}: write 256MiB, 1.5GiB or 200MB")
    return size


def show_bytes(count: float) -> str:
    """A size for people: `512 B`, `1.5 MiB`."""
    for power, unit in ((40, "TiB"), (30, "GiB"), (20, "MiB"), (10, "KiB")):
        if abs(count) >= 2**power:
            return f"{count / 2**power:,.1f} {unit}"
    return f"{count:.0f} B"
