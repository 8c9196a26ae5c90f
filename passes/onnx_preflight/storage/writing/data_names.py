"""What an output's data files are called.

Loaders guess the name and do not read it from the model: Transformers.js and Optimum fetch
`model.onnx_data`, then `model.onnx_data_1`. So the input's names are kept, and follow the output's.
"""

from __future__ import annotations

import itertools
import os
import re
import zlib
from collections.abc import Iterator, Sequence
from pathlib import PurePath

_MAX_NAME = 255  # bytes, in most file systems
_MAX_STEM = _MAX_NAME - len(".01234567.data")

_SHARD = r"(_\d+)?"
_USUAL = rf"[._]data{_SHARD}"
# Release 0.1.0 put a checksum here. Today it is a count, for when the usual name is taken.
_NUMBERED = rf"\.[0-9a-f]{{8}}\.data{_SHARD}"
_PENDING = r"\.pending\d+"


def shortened(name: str, room: int = _MAX_STEM) -> str:
    """A name with room for our suffixes. A long one is cut, and stays distinct by a checksum.

    So does one that loses bytes that are not UTF-8, with which a model could not name the file.
    """
    encoded = os.fsencode(name)
    if len(encoded) <= room and encoded.decode(errors="ignore").encode() == encoded:
        return name
    mark = f"~{zlib.crc32(encoded):08x}"
    return encoded[: room - len(mark)].decode(errors="ignore") + mark


def default_name(output: str) -> str:
    return f"{shortened(output)}.data"


def hub_name(output: str) -> str:
    """The one that Transformers.js and Optimum fetch."""
    return f"{shortened(output)}_data"


def shard_names(first: str, count: int) -> list[str]:
    return [first if index == 0 else f"{first}_{index}" for index in range(count)]


def in_shard_order(name: str) -> tuple[int, str]:
    """A sort key that puts `_2` before `_10`."""
    public = _public(name)
    return len(public), public


def inherited_names(names: Sequence[str], source: str | None, output: str) -> list[str]:
    """The output's name for each of the input's data files, or none. `source` is the input's."""
    followed = [_followed(_public(name), source, output) for name in names]
    usable = [name for name in followed if name and name != output and fits(name)]
    return usable if len(set(usable)) == len(names) else []


def _followed(name: str, source: str | None, output: str) -> str | None:
    if re.search(rf"{_NUMBERED}$", name):
        return None
    if source and name.startswith(source):
        return shortened(output) + name.removeprefix(source)
    if usual := re.search(rf"\.onnx({_USUAL})$", name):  # the model was renamed since its export
        return shortened(output) + usual[1]
    if source and (rest := re.fullmatch(rf"{re.escape(PurePath(source).stem)}([._-].+)", name)):
        return shortened(PurePath(output).stem) + rest[1]
    return name if source == output else None


def spare_names(output: str, count: int) -> Iterator[list[str]]:
    """Names for `count` files, without end, for when the wanted ones are taken."""
    yield shard_names(default_name(output), count)
    for number in itertools.count(1):
        first = f"{shortened(output, _MAX_STEM - len(f'_{count}'))}.{number:08x}.data"
        yield shard_names(first, count)


def pending_names(name: str) -> Iterator[str]:
    """Names under which a data file can wait for its own, which they spell out."""
    for number in itertools.count():
        suffix = f".pending{number}"
        yield shortened(name, _MAX_NAME - len(suffix)) + suffix


def _public(name: str) -> str:
    return re.sub(rf"{_PENDING}$", "", name)


def fits(name: str) -> bool:
    return len(os.fsencode(name)) <= _MAX_NAME


def is_named_after(name: str, output: str) -> bool:
    by_stem = re.fullmatch(re.escape(PurePath(output).stem) + _USUAL, name)
    return name.startswith((output, shortened(output))) or by_stem is not None


def is_usual_for(name: str, output: str) -> bool:
    """Whether a name says that it is this model's data file, as `model.onnx_data` does.

    `train.data` beside `train.onnx` does not: it may be anything.
    """
    owners = "|".join(map(re.escape, (output, shortened(output))))
    return re.fullmatch(rf"({owners}){_USUAL}", name) is not None or is_ours(name, output)


def is_ours(name: str, output: str) -> bool:
    """Whether only a run of ours to this output gives a file such a name."""
    pattern = rf"{re.escape(shortened(output))}({_NUMBERED}|.*{_PENDING})"
    return re.fullmatch(pattern, name) is not None
