"""JAX arrays."""

from typing import Any

import jax
import numpy as np

from .. import dtypes
from ..view import View


def view(tensor: Any) -> View:
    dtype = dtypes.numeric(tensor.dtype)
    try:
        return View(np.asarray(tensor), dtype)
    except (RuntimeError, TypeError) as error:  # Deleted, or a tracer.
        raise dtypes.cannot_convert("this JAX array", f"a tensor: {error}") from None


def wrap(view: View) -> Any:
    if jax.dtypes.canonicalize_dtype(view.dtype.numpy) != view.dtype.numpy:
        raise dtypes.cannot_convert(
            view.dtype.name, "JAX while x64 is off: set jax_enable_x64, or send 32 bits"
        )
    return jax.device_put(view.array, jax.local_devices(backend="cpu")[0])
