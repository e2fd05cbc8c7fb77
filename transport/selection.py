"""`select=`: names, or slices of tensors, as a plain value that can travel.

That is a mapping of names to indices, or for a value that is one tensor, a list with the index.
An index is None for everything, or a list of ints, "..." and [start, stop, step].
"""

import operator
from collections.abc import Iterable, Mapping
from typing import Any

from . import places, state_dicts
from .errors import InvalidArgumentError, NotFoundError
from .resident import Resident
from .view import View

_INDEX = slice | int | type(Ellipsis)


def to_wire(select: Any) -> Any:
    if select is None:
        return None
    sliced = isinstance(select, tuple) and any(not isinstance(item, int) for item in select)
    if isinstance(select, _INDEX) or (sliced and all(isinstance(item, _INDEX) for item in select)):
        return [_index_to_wire(select)]
    if isinstance(select, str | bytes) or not isinstance(select, Iterable):
        raise InvalidArgumentError("select must be a list of names, or map names to slices")
    entries = select.items() if isinstance(select, Mapping) else select
    pairs = [entry if isinstance(entry, tuple) else (entry, None) for entry in entries]
    if not all(len(pair) == 2 and isinstance(pair[0], str | int) for pair in pairs):
        raise InvalidArgumentError("select must be a list of names, or map names to slices")
    return {name: None if index is None else _index_to_wire(index) for name, index in pairs}


def _index_to_wire(index: Any) -> list[Any]:
    def convert(item: Any) -> Any:
        if isinstance(item, slice):
            ends = item.start, item.stop, item.step
            return [None if end is None else operator.index(end) for end in ends]
        return "..." if item is Ellipsis else operator.index(item)

    try:
        return list(map(convert, index if isinstance(index, tuple) else (index,)))
    except TypeError:
        raise InvalidArgumentError(f"{index!r} is not made of ints, slices and ...") from None


def apply(value: Any, select: Any) -> Any:
    """The selected part of a value whose tensors are Residents. A plain caller may list names."""
    if select is None:
        return value
    if isinstance(select, list) and len(select) == 1 and isinstance(select[0], list):
        return _slice(value, select[0], "the value")
    if isinstance(select, list) and all(isinstance(name, str | int) for name in select):
        select = dict.fromkeys(select)
    if not isinstance(select, dict) or not isinstance(value, dict):
        raise InvalidArgumentError("select picks names, and needs a value that is a mapping")
    for name in select:
        if name not in value:
            raise NotFoundError(f"the value has no {places.quote(name)}")
    items = [(name, _slice(value[name], at, places.quote(name))) for name, at in select.items()]
    return state_dicts.like(value, items)


def _slice(node: Any, index: Any, name: str) -> Any:
    if index is None:
        return node
    if not isinstance(node, Resident):
        raise InvalidArgumentError(f"{name} is not a tensor, so it cannot be sliced")
    view: View = node.view
    try:
        key = list(map(_from_wire, index))
        array = view.array[(*key, ...) if ... not in key else tuple(key)]
    except (IndexError, OverflowError, TypeError, ValueError) as error:
        raise InvalidArgumentError(f"cannot slice {name}: {error}") from None
    return Resident(view.but(array, view.dtype))


def _from_wire(item: Any) -> Any:
    """Nothing but basic indexing gets through, which never reads the memory."""
    if type(item) is list and len(item) == 3:
        return slice(*item)
    if type(item) is str and item == "...":
        return ...
    if type(item) is int:
        return item
    raise TypeError('an index is made of ints, "..." and [start, stop, step]')
