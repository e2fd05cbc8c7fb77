"""Long lists of plain values that are all alike travel as arrays, with no Python loop over items.

A list of numbers or strings is a "run". One of mappings with the same names is "rows": a column
for each name. One of "lists" or "tuples" is a run of their lengths, and a column of their items.
"""

from collections.abc import Sequence
from itertools import accumulate, chain, repeat
from operator import countOf, itemgetter
from typing import Any

import numpy as np

from . import dtypes, strings
from .dtypes import Array, DType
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
_KINDS = frozenset((*_RUNS, dict, list, tuple))


class _UnevenError(Exception):
    pass


class Columns(Tally):
    """The tokens, extents and arrays of one list. It goes on from the count of `outer`."""

    def __init__(self, outer: Tally) -> None:
        self.depth, self.values = outer.depth, outer.values
        self.tokens: list[Any] = []
        self.extents: list[Any] = []
        self.arrays: list[Array] = []

    def take(self, items: Sequence[Any]) -> bool:
        """False if the list must go item by item, which also finds the place of any fault."""
        try:
            self._column(items)
        except (_UnevenError, Error, KeyError, OverflowError):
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
            self._column(list(chain.from_iterable(items)))
        self.depth -= 1

    def _rows(self, rows: Sequence[dict[Any, Any]]) -> None:
        names = tuple(rows[0])
        if set(map(type, names)) != {str} or not all(map(names.__eq__, map(tuple, rows))):
            raise _UnevenError
        self.values += len(names)
        self.tokens += "rows", len(names)
        for name in names:
            self.tokens.append(name)
            self._column(list(map(itemgetter(name), rows)))

    def _run(self, items: Sequence[Any], dtype: DType) -> None:
        if dtype.itemsize:
            array = np.fromiter(items, dtype.numpy, len(items))
        else:
            array = np.frombuffer(strings.pack(items, dtype), np.uint8)
        self.tokens += "run", dtype
        self.extents += array.nbytes, (len(items),)
        self.arrays.append(array)


def read_run(data: bytes | memoryview, count: int, dtype: DType) -> list[Any]:
    if dtype not in _RUNS.values():
        raise InvalidArgumentError(f"a run cannot be of {dtype.name}")
    if not dtype.itemsize:
        return strings.unpack(bytes(data), count, dtype)
    items: list[Any] = np.frombuffer(data, dtype.numpy).tolist()
    return items


def join(kind: str, names: Sequence[Any], columns: list[Any], count: int) -> list[Any]:
    """The list that a peer has sent as "rows", "lists" or "tuples", after `count` items."""
    if set(map(type, columns)) == {list}:
        if kind == "rows" and len(set(map(len, columns))) == 1:
            check_value_count(count + len(columns[0]))
            return list(map(dict, map(zip, repeat(names), zip(*columns, strict=True))))
        if kind != "rows" and len(columns) == 2 and _are_lengths(*columns):
            lengths, items = columns
            edges = list(accumulate(lengths, initial=0))
            groups = map(items.__getitem__, map(slice, edges, edges[1:]))
            return list(groups if kind == "lists" else map(tuple, groups))
    raise InvalidArgumentError(f"the columns of its {kind} do not fit each other")


def _are_lengths(lengths: list[Any], items: list[Any]) -> bool:
    whole = set(map(type, lengths)) <= {int}
    return whole and min(lengths, default=0) >= 0 and sum(lengths) == len(items)
