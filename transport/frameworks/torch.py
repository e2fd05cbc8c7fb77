"""PyTorch tensors."""

from typing import Any

import torch

from .. import dtypes
from ..device import Device
from ..dlpack import Memory
from ..dtypes import DType
from ..view import View


def view(tensor: Any) -> View:
    found = _view(tensor)
    if tensor.is_conj() or tensor.is_neg():
        found.array.flags.writeable = False  # It is a copy, which writing would not reach past.
    return found


def _view(tensor: Any) -> View:
    dtype = dtypes.numeric(tensor.dtype)
    try:
        if not tensor.is_cpu:
            return _view_gpu(tensor, dtype)
        if not dtype.extended:
            # `force` detaches, and applies the conjugate and negative bits.
            return View(tensor.numpy(force=True), dtype)
        bits = tensor.detach().resolve_neg().view(getattr(torch, dtype.carrier.name))
        return View(bits.numpy().view(dtype.numpy), dtype)
    except (RuntimeError, TypeError) as error:  # Sparse, nested, or a subclass with no storage.
        raise dtypes.cannot_convert("this torch tensor", f"a dense one: {error}") from None


def _view_gpu(tensor: Any, dtype: DType) -> View:
    if not tensor.is_cuda:
        raise dtypes.cannot_convert(f"a torch tensor on {tensor.device}", "one on cpu or cuda")
    if tensor.is_conj() or tensor.is_neg():
        tensor = tensor.detach().resolve_conj().resolve_neg()
        torch.cuda.current_stream(tensor.device).synchronize()  # Too late for the caller's events.
    strides = tuple([step * dtype.itemsize for step in tensor.stride()])
    layout = tensor.data_ptr(), tuple(tensor.shape), strides, dtype
    return View.of(Memory(*layout, Device((2, tensor.get_device())), False, tensor.detach()))


def wrap(view: View) -> Any:
    dtype = view.dtype
    if dtype.extended:
        if not hasattr(torch, dtype.name):
            raise dtypes.cannot_convert(dtype.name, "torch, which has no such dtype")
        bits = view.but(view.array.view(dtype.carrier), dtypes.numeric(dtype.carrier))
        return wrap(bits).view(getattr(torch, dtype.name))
    if view.device.index is None:
        return torch.from_numpy(view.array)
    return torch.from_dlpack(view.__dlpack__())


def to_host(tensor: Any) -> Any:
    return tensor.detach().cpu()


def to_gpu(tensor: Any, device: Device | None) -> Any:
    if device is None and not torch.cuda.is_available():
        return tensor
    try:
        return tensor.to(str(device or "cuda"))
    except (AssertionError, RuntimeError) as error:  # The first is from a build without CUDA.
        raise dtypes.cannot_convert("a host tensor", f"torch on a GPU: {error}") from None
