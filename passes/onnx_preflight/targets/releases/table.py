"""What each release of ONNX Runtime takes. `benchmarks/release_table.py` writes `table.json`.

The table has a line for each version of each op, with the fields that each release changed.
"""

from __future__ import annotations

import functools
import json
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

_TABLE = json.loads(Path(__file__).with_name("table.json").read_bytes())


@dataclass(frozen=True, eq=False)
class OpSupport:
    """One version of an op in one release.

    Attributes:
        since: The opset that brought this version.
        kernels: Each maps operands, as `i0` for the first input or `o1` for the second output,
            to the names of the types that it takes there.
        attributes: The names that it knows. None if all releases know the same.
        most: How many inputs and outputs it takes. None if all releases take as many.
        refused: Values of attributes that it does not take together.
    """

    since: int
    kernels: Sequence[Mapping[str, str]] = ()
    attributes: str | None = None
    most: Sequence[int] | None = None
    refused: Sequence[Mapping[str, int]] = ()
    deprecated: bool = False


@dataclass(frozen=True, eq=False)
class Release:
    """A release, as its last patch has it.

    Attributes:
        name: Such as `1.20`.
        ir_version: The newest that it loads.
        opsets: The newest that it loads, for each domain that it knows.
    """

    name: str
    ir_version: int
    opsets: Mapping[str, int]

    def support(self, op: str, opset: int) -> OpSupport | None:
        """What it has for an op, named as `Slice` or `com.microsoft.Gelu`, in an opset."""
        return _support(self.name, op, opset)


# From the oldest to the newest.
RELEASES = {
    name: Release(name, limits["ir_version"], limits["opsets"])
    for name, limits in _TABLE["releases"].items()
}
NEWEST = list(RELEASES.values())[-1]


@functools.lru_cache(maxsize=4096)
def _support(release: str, op: str, opset: int) -> OpSupport | None:
    for since, changes in _versions().get(op, ()):
        fields: dict[str, Any] = {}
        for name, change in changes.items():
            if _minor(name) <= _minor(release):
                fields |= change
        if fields and since <= opset:
            return OpSupport(since, **fields)
    return None


@functools.cache
def _versions() -> dict[str, list[tuple[int, Any]]]:
    """The versions of each op, the newest first."""
    versions = defaultdict(list)
    for key, changes in _TABLE["ops"].items():
        op, since = key.split()
        versions[op].append((int(since), changes))
    return {op: sorted(each, key=lambda version: -version[0]) for op, each in versions.items()}


def _minor(name: str) -> int:
    return int(name.partition(".")[2])
