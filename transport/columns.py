"""Long lists of plain values that are all alike travel as arrays, with no Python loop over items.

A list of numbers or strings is a "run". One of mappings with the same names is "rows": a column
for each name. One of "lists" or "tuples" is a run of their lengths, and a column of their items.
"""

import struct
from collections.abc import Iterable, Sequence
from functools import reduce
from itertools import accumulate, pairwise, repeat
from operator import countOf, iadd, itemgetter, setitem
from typing import Any

import numpy as np

from . import dtypes, strings
from .dtypes import DType
from .errors import Error, InvalidArgumentError
from .limits import Tally, check_value_count

FROM = 16  # A shorter list is cheaper item by item.

_RUNS = {
    bool: dtypes.BY_NAME["bool"],
    int: dtypes.BY_NAME["int64"],
    float: dtypes.BY_NAME["float64"],
    str: dtypes.TEXT,
    bytes: dtypes.BYTES,
}
_CODES = {_RUNS[bool]: "?", _RUNS[int]: "q", _RUNS[float]: "d"}
_KINDS = frozenset((*_RUNS, dict, list, tuple))


class _UnevenError(Exception):
    pass


class Columns(Tally):
    """The tokens, extents and arrays of one list. It goes on from the count of `outer`."""

    def __init__(self, outer: Tally) -> None:
        self.depth, self.values = outer.depth, outer.values
        self.tokens: list[Any] = []
        self.extents: list[Any] = []
        self.arrays: list[bytes] = []

    def take(self, items: Sequence[Any]) -> bool:
        """False if the list must go item by item, which also finds the place of any fault."""
        try:
            self._column(items)
        except (_UnevenError, Error, KeyError, UnicodeError, struct.error):
            return False
        return True

    def _column(self, items: Sequence[Any]) -> None:
        self.enter(len(items))
        kind = type(items[0]) if items else int
        if kind not in _KINDS or countOf(map(type, items), kind) < len(items):
            raise _UnevenError
        if kind is dict:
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

    def _rows(self, rows: Sequence[dict[Any, Any]]) -> None:
        names = tuple(rows[0])
        if set(map(type, names)) != {str} or countOf(map(tuple, rows), names) < len(rows):
            raise _UnevenError
        self.values += len(names)
        self.tokens += "rows", len(names)
        for name in names:
            self.tokens.append(name)
            self._column(list(map(itemgetter(name), rows)))

    def _run(self, items: Sequence[Any], dtype: DType) -> None:
        if dtype.itemsize:
            data = struct.pack(f"{len(items)}{_CODES[dtype]}", *items)
        elif dtype is dtypes.BYTES:
            data = strings.pack(items, dtype)
        elif (data := "\0".join(items).encode()).count(0) >= len(items):
            raise _UnevenError
        self.tokens += "run", dtype
        self.extents += len(data), (len(items),)
        self.arrays.append(data)


def read_run(data: bytes | memoryview, count: int, dtype: DType) -> list[Any]:
    if dtype is dtypes.TEXT:
        if (text := str(data, "utf-8")).count("\0") != count - 1:
            raise InvalidArgumentError(f"its {len(data)} bytes are not {count} strings")
        return text.split("\0")
    if dtype is dtypes.BYTES:
        return strings.unpack(bytes(data), count, dtype)
    if dtype not in _CODES:
        raise InvalidArgumentError(f"a run cannot be of {dtype.name}")
    items: list[Any] = np.frombuffer(data, dtype.numpy).tolist()
    return items


def join(kind: str, names: Sequence[Any], columns: list[Any], count: int) -> list[Any]:
    """The list that a peer has sent as "rows", "lists" or "tuples", after `count` items."""
    if set(map(type, columns)) == {list}:
        if kind == "rows" and set(map(type, names)) == {str} and len(set(map(len, columns))) == 1:
            check_value_count(count + len(columns[0]))
            rows: list[Any] = [{} for _ in columns[0]]
            for name, column in zip(names, columns, strict=True):
                any(map(setitem, rows, repeat(name), column))  # Runs to the end: all give None.
            return rows
        if kind != "rows" and len(columns) == 2 and _are_lengths(*columns):
            lengths, items = columns
            groups: Iterable[Any]
            if items and lengths.count(lengths[0]) == len(lengths):
                groups = zip(*[iter(items)] * lengths[0], strict=True)
            else:
                groups = [items[a:b] for a, b in pairwise(accumulate(lengths, initial=0))]
            return list(map(list if kind == "lists" else tuple, groups))
    raise InvalidArgumentError(f"the columns of its {kind} do not fit each other")


def _are_lengths(lengths: list[Any], items: list[Any]) -> bool:
    whole = countOf(map(type, lengths), int) == len(lengths)
    return whole and sum(lengths) == len(items) and min(lengths, default=0) >= 0
