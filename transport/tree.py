"""Going over the tensors of a value, for the code that is not on the path of every call."""

from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from . import frameworks, places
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


def map_tensors(value: Any, change: Callable[[Any, Path], Any], root: str, at: Path = ()) -> Any:
    """A copy of the containers of `value`, with `change(tensor, path)` for each tensor."""
    try:
        if type(value) in _TENSORS:
            return change(value, at)
        if len(at) > MAX_DEPTH:
            raise InvalidArgumentError(f"nesting is deeper than the limit of {MAX_DEPTH}")
        if not isinstance(value, Mapping | list | tuple):
            if not is_tensor(value):
                return value
            by_type(_TENSORS, value, True)
            return change(value, at)
    except Error as error:
        places.add(error, *at)
        places.name(error, root)
        raise
    pairs = value.items() if isinstance(value, Mapping) else enumerate(value)
    items = [
        item if type(item) in _PLAIN else map_tensors(item, change, root, (*at, key))
        for key, item in pairs
    ]
    if isinstance(value, Mapping):
        return dict(zip(value, items, strict=True))
    return items if isinstance(value, list) else tuple(items)
