"""NumPy arrays and scalars."""

import sys
from typing import Any

import numpy as np

from .. import dtypes, strings
from ..view import View


def view(tensor: Any) -> View:
    if type(tensor) is not np.ndarray:
        if isinstance(tensor, getattr(sys.modules.get("numpy.ma"), "MaskedArray", ())):
            raise dtypes.cannot_convert("a masked array", "a tensor: send its data and its mask")
        scalar, tensor = isinstance(tensor, np.generic), np.asarray(tensor)
        if scalar:
            tensor.flags.writeable = False  # It is a copy, which writing would not reach past.
    if (dtype := dtypes.BY_NUMPY.get(tensor.dtype)) is not None:
        return View(tensor, dtype)
    if tensor.dtype.kind in strings.KINDS:
        return View(tensor, strings.dtype_of(tensor))
    return View(tensor, dtypes.numeric(tensor.dtype))


def wrap(view: View) -> Any:
    return view.array
