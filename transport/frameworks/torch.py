"""PyTorch tensors."""

from typing import Any

import torch

from .. import dtypes
from ..view import View


def view(tensor: Any) -> View:
    dtype = dtypes.numeric(tensor.dtype)
    if not tensor.is_cpu:
        raise dtypes.cannot_convert(f"a torch tensor on {tensor.device}", "a host tensor")
    try:
        if not dtype.extended:
            # `force` detaches, and applies the conjugate and negative bits.
            return View(tensor.numpy(force=True), dtype)
        bits = tensor.detach().resolve_neg().view(getattr(torch, dtype.carrier.name))
        return View(bits.numpy().view(dtype.numpy), dtype)
    except (RuntimeError, TypeError) as error:  # Sparse, nested, or a subclass with no storage.
        raise dtypes.cannot_convert("this torch tensor", f"a dense one: {error}") from None


def wrap(view: View) -> Any:
    dtype = view.dtype
    if not dtype.extended:
        return torch.from_numpy(view.array)
    if not hasattr(torch, dtype.name):
        raise dtypes.cannot_convert(dtype.name, "torch, which has no such dtype")
    return torch.from_numpy(view.array.view(dtype.carrier)).view(getattr(torch, dtype.name))
