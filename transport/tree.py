"""Going over the tensors of a value, for the code that is not on the path of every call."""

from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from . import frameworks, places, state_dicts
from .errors import Error, InvalidArgumentError
from .limits import MAX_DEPTH
from .loan import Loan
from .memo import by_type
from .resident import Resident
from .tensor import Tensor
from .view import View

Path = tuple[Any, ...]
_PLAIN = frozenset((type(None), bool, int, float, str, bytes))
_TENSORS: dict[type, bool] = {}  # The types that have turned out to be.


def is_tensor(value: object) -> bool:
    if isinstance(value, np.ndarray | np.number | np.bool_ | Tensor | View | Resident):
        return True
    plain = value is None or isinstance(value, str | bytes | int | float)
    return not plain and (isinstance(value, Loan) or frameworks.viewer(value) is not None)


def map_tensors(
    value: Any,
    change: Callable[[Any, Path], Any],
    root: str,
    at: Path = (),
    check: Callable[[Any], None] | None = None,
) -> Any:
    """A copy of the containers of `value`, with `change(tensor, path)` for each tensor.

    `check` may refuse any container, or any object that is neither a tensor nor a plain value.
    """
    try:
        if type(value) in _TENSORS:
            return change(value, at)
        if len(at) > MAX_DEPTH:
            raise InvalidArgumentError(f"nesting is deeper than the limit of {MAX_DEPTH}")
        is_container = isinstance(value, Mapping | list | tuple)
        if not is_container and is_tensor(value):
            by_type(_TENSORS, value, True)
            return change(value, at)
        if check is not None:
            check(value)
        if not is_container:
            return value
    except Error as error:
        places.add(error, *at)
        places.name(error, root)
        raise
    pairs = value.items() if isinstance(value, Mapping) else enumerate(value)
    items = [
        item if type(item) in _PLAIN else map_tensors(item, change, root, (*at, key), check)
        for key, item in pairs
    ]
    if isinstance(value, Mapping):
        return state_dicts.like(value, zip(value, items, strict=True))
    return items if isinstance(value, list) else tuple(items)
