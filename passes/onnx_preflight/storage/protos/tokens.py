"""Stand-ins for tensor data, so that protobuf never holds the data itself."""

from __future__ import annotations

import os
from typing import Generic, TypeVar

T = TypeVar("T")


class Tokens(Generic[T]):
    """Short byte strings that stand for items: a random prefix, which no file can forge, and an
    index.
    """

    def __init__(self) -> None:
        self.prefix = os.urandom(16)
        self.items: list[T] = []

    def add(self, item: T) -> bytes:
        index = len(self.items)
        self.items.append(item)
        return self.prefix + index.to_bytes(8, "little")

    def get(self, data: bytes) -> T | None:
        """The item that `data` stands for, or None if it is not one of these tokens."""
        if not data.startswith(self.prefix):
            return None
        index = int.from_bytes(data[len(self.prefix) :], "little")
        return self.items[index]
