"""Large containers of plain values travel as arrays, with no Python loop over their items.

The kinds "run", "rows", "lists", "tuples", "pairs" and "mixed" are described in the .proto file.
"""

import struct
from collections.abc import Iterable, Sequence
from functools import reduce
from itertools import accumulate, compress, pairwise, repeat
from operator import countOf, iadd, is_, itemgetter, setitem
from types import NoneType
from typing import Any

import numpy as np

from . import dtypes, strings
from .dtypes import DType
from .errors import Error, InvalidArgumentError
from .limits import Tally, check_value_count
from .outline import PLAIN

FROM, PAIRS_FROM = 16, 64  # A shorter list or mapping is cheaper item by item.
AS_LONG_AS_THE_FIRST = frozenset(("rows", "lists", "tuples", "mixed"))  # Of their columns.

_RUNS = {
    bool: dtypes.BY_NAME["bool"],
    int: dtypes.BY_NAME["int64"],
    float: dtypes.BY_NAME["float64"],
    str: dtypes.TEXT,
    bytes: dtypes.BYTES,
}
_CODES = {_RUNS[bool]: PLAIN["boolean"], _RUNS[int]: PLAIN["integer"], _RUNS[float]: PLAIN["real"]}
_KINDS = (*_RUNS, dict, list, tuple)


class _UnevenError(Exception):
    pass


class Columns(Tally):
    """The tokens, extents and arrays of one container. It goes on from the count of `outer`."""

    def __init__(self, outer: Tally) -> None:
        self.depth, self.values = outer.depth, outer.values
        self.tokens: list[Any] = []
        self.extents: list[Any] = []
        self.arrays: list[bytes] = []

    def take(self, items: Sequence[Any] | dict[Any, Any]) -> bool:
        """False if they must go item by item, which also finds the place of any fault."""
        try:
            if isinstance(items, dict):
                self._pairs(items)
            else:
                self._column(items)
        except (_UnevenError, Error, KeyError, UnicodeError, struct.error):
            return False
        return True

    def _column(self, items: Sequence[Any]) -> None:
        self.enter(len(items))
        kind = type(items[0]) if items else int
        if kind is not NoneType and kind not in _KINDS:
            raise _UnevenError
        if kind is str and self._texts(items):
            pass
        elif kind is NoneType or not _all_are(kind, items):
            self._mixed(items)
        elif kind is dict:
            self._rows(items)
        elif kind in _RUNS:
            self._run(items, _RUNS[kind])
        else:
            lengths = list(map(len, items))
            self.values += 2
            check_value_count(self.values + sum(lengths))
            self.tokens += "lists" if kind is list else "tuples", 2
            self._run(lengths, _RUNS[int])
            self._column(reduce(iadd, items, []))
        self.depth -= 1

    def _mixed(self, items: Sequence[Any]) -> None:
        kinds = list(map(type, items))
        found = set(kinds)
        present = [kind for kind in _KINDS if kind in found]
        if not found <= {NoneType, *present}:
            raise _UnevenError
        numbers = {kind: number for number, kind in enumerate([NoneType, *present])}
        self.values += len(numbers)
        self.tokens += "mixed", len(numbers)
        self._run(list(map(numbers.__getitem__, kinds)), _RUNS[int])
        for kind in present:
            self._column(list(compress(items, map(is_, kinds, repeat(kind)))))

    def _pairs(self, mapping: dict[Any, Any]) -> None:
        if not _all_are(str, names := list(mapping)):
            raise _UnevenError
        self.values += 2
        self.tokens += "pairs", 2
        self._column(list(mapping.values()))
        self._column(names)

    def _rows(self, rows: Sequence[dict[Any, Any]]) -> None:
        names = tuple(rows[0])
        if not (names and _all_are(str, names)) or countOf(map(tuple, rows), names) < len(rows):
            raise _UnevenError
        self.values += len(names)
        self.tokens += "rows", len(names)
        for name in names:
            self.tokens.append(name)
            self._column(list(map(itemgetter(name), rows)))

    def _run(self, items: Sequence[Any], dtype: DType) -> None:
        if dtype.itemsize:
            data = struct.pack(f"{len(items)}{_CODES[dtype]}", *items)
        else:
            data = strings.pack(items, dtype)
        self._add(data, len(items), dtype)

    def _texts(self, items: Sequence[Any]) -> bool:
        """False if some item is no text. Joining finds that out sooner than a look at each type."""
        try:
            data = "\0".join(items).encode()
        except TypeError:
            return False
        if np.count_nonzero(np.frombuffer(data, np.uint8)) + len(items) - 1 != len(data):
            raise _UnevenError
        self._add(data, len(items), dtypes.TEXT)
        return True

    def _add(self, data: bytes, count: int, dtype: DType) -> None:
        self.tokens += "run", dtype
        self.extents += len(data), (count,)
        self.arrays.append(data)


def read_run(data: bytes | memoryview, count: int, dtype: DType) -> list[Any]:
    if dtype is dtypes.TEXT:
        if len(texts := str(data, "utf-8").split("\0", count)) != count:
            raise InvalidArgumentError(f"its {len(data)} bytes are not {count} strings")
        return texts
    if dtype is dtypes.BYTES:
        return strings.unpack(bytes(data), count, dtype)
    if dtype not in _CODES:
        raise InvalidArgumentError(f"a run cannot be of {dtype.name}")
    items: list[Any] = np.frombuffer(data, dtype.numpy).tolist()
    return items


def join(kind: str, names: Sequence[Any], columns: list[Any]) -> Any:
    """What a peer has sent as one of the kinds of columns."""
    value: Any = None
    if not _all_are(list, columns):
        pass
    elif kind == "rows":
        value = _join_rows(names, columns)
    elif kind == "mixed" and columns:
        value = _join_mixed(*columns)
    elif len(columns) == 2:
        value = _join_pairs(*columns) if kind == "pairs" else _join_groups(kind, *columns)
    if value is None:
        raise InvalidArgumentError(f"the columns of its {kind} do not fit each other")
    return value


def _join_rows(names: Sequence[Any], columns: list[Any]) -> list[Any] | None:
    if len(set(map(len, columns))) != 1 or not _all_are(str, names):
        return None
    rows: list[Any] = [{} for _ in columns[0]]
    for name, column in zip(names, columns, strict=True):
        any(map(setitem, rows, repeat(name), column))  # It runs to the end: each gives None.
    return rows


def _join_mixed(numbers: list[Any], *columns: list[Any]) -> list[Any] | None:
    if len(columns) > len(_KINDS) or not _all_are(int, numbers):
        return None
    counts = [numbers.count(number) for number in range(len(columns) + 1)]
    if sum(counts) != len(numbers) or counts[1:] != list(map(len, columns)):
        return None
    sources = [repeat(None), *map(iter, columns)]
    return list(map(next, map(sources.__getitem__, numbers)))


def _join_pairs(values: list[Any], names: list[Any]) -> dict[str, Any] | None:
    if len(names) != len(values) or not _all_are(str, names):
        return None
    mapping = dict(zip(names, values, strict=True))
    return mapping if len(mapping) == len(names) else None


def _join_groups(kind: str, lengths: list[Any], items: list[Any]) -> list[Any] | None:
    if not _all_are(int, lengths) or sum(lengths) != len(items) or min(lengths, default=0) < 0:
        return None
    groups: Iterable[Any]
    if items and lengths.count(lengths[0]) == len(lengths):
        groups = zip(*[iter(items)] * lengths[0], strict=True)
    else:
        groups = [items[start:end] for start, end in pairwise(accumulate(lengths, initial=0))]
    return list(map(list if kind == "lists" else tuple, groups))


def _all_are(kind: type, items: Sequence[Any]) -> bool:
    return countOf(map(type, items), kind) == len(items)
