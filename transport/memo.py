"""Remembering work that depends only on the structure of a message, which seldom changes."""

from typing import TypeVar

from .limits import KiB, MiB

K = TypeVar("K")
V = TypeVar("V")

_MAX_ENTRIES = 256
_MAX_ENTRY = 512 * KiB
_MAX_TOTAL = 2 * MiB


class Memo(dict[K, V]):
    """Bounded by count, and by the size of the serialized heads. It starts over when full."""

    _total = 0

    def remember(self, key: K, value: V, size: int) -> V:
        if size <= _MAX_ENTRY:
            if len(self) >= _MAX_ENTRIES or self._total + size > _MAX_TOTAL:
                self.clear()
                self._total = 0
            self._total += size
            self[key] = value
        return value
