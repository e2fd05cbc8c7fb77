"""Remembering work that depends only on the structure of a message, which seldom changes."""

from collections.abc import Callable
from typing import Any, Generic, TypeVar

from .limits import MiB

K = TypeVar("K")
V = TypeVar("V")

_MAX_ENTRIES = 256
_MAX_TYPES = 1000
_MAX_ENTRY = MiB
_MAX_TOTAL = 2 * MiB


class Memo(dict[K, V]):
    """Bounded by count, and by the size of the serialized heads. It starts over when full.

    A key is kept only when it comes a second time. Keeping those that never repeat would push the
    others out, and make each of them allocate memory that is cold.
    """

    def __init__(self) -> None:
        self._total = 0
        self._seen: set[int] = set()

    def remember(self, key: K, value: V, size: int) -> V:
        if (mark := hash(key)) not in self._seen:
            if len(self._seen) >= _MAX_ENTRIES:
                self._seen.clear()
            self._seen.add(mark)
        elif size <= _MAX_ENTRY:
            if len(self) >= _MAX_ENTRIES or self._total + size > _MAX_TOTAL:
                self.clear()
                self._total = 0
            self._total += size
            self[key] = value
        return value


class cached_property(Generic[V]):
    """Like that of functools, which in Python 3.11 has one lock for all instances."""

    def __init__(self, compute: Callable[[Any], V]) -> None:
        self._compute = compute

    def __get__(self, instance: object, _: object) -> V:
        value = vars(instance)[self._compute.__name__] = self._compute(instance)
        return value


def by_type(table: dict[type, V], example: object, answer: V) -> V:
    """Keep an answer for all objects of a type, while there is room: types can be made at will."""
    if len(table) < _MAX_TYPES:
        table[type(example)] = answer
    return answer
