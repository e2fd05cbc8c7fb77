"""PyTorch tensors.

A tensor is described by its address, and never through `Tensor.numpy()`. That would forbid
resizing its storage for good, and FSDP frees parameters by resizing their storage to nothing.
"""

import sys
from typing import Any

import numpy as np
import torch
from torch.autograd.graph import increment_version

from .. import dtypes
from ..device import Device, gpu_device
from ..dtypes import DType
from ..errors import Error, InvalidArgumentError
from ..view import ALIGNMENT, Origin, View

_PLAIN_TYPES = (torch.Tensor, torch.nn.Parameter)
# For each of torch's dtypes, ours and the name of its carrier in NumPy's array interface.
_DTYPES = {
    getattr(torch, dtype.name): (dtype, dtype.carrier.str)
    for dtype in dtypes.TABLE
    if dtype.itemsize and hasattr(torch, dtype.name)
}


class _Origin(Origin):
    """Shows a tensor's memory to NumPy, once it is certain that the storage has all of it."""

    __slots__ = (
        "__array_interface__",
        "_dtype",
        "_shape",
        "_start",
        "_storage",
        "_strides",
        "_tensor",
    )

    def __init__(self, tensor: Any, dtype: DType, typestr: str) -> None:
        self._tensor, self._dtype = tensor, tensor.dtype
        self._storage = storage = tensor.untyped_storage()
        self._start = start = storage.data_ptr()
        self._shape = shape = tensor.shape
        pointer = tensor.data_ptr()
        if tensor.is_contiguous():  # So is every empty tensor.
            self._strides = strides = None
            size = tensor.nbytes
        else:
            self._strides = tensor.stride()
            strides = tuple([step * dtype.itemsize for step in self._strides])
            reaches = [(n - 1) * step for n, step in zip(shape, strides, strict=True)]
            size = dtype.itemsize + sum(reaches)
        self.span = pointer, pointer + size
        if size and (not start or pointer + size > start + storage.nbytes()):
            raise _refusal(tensor)
        self.__array_interface__ = {
            "version": 3,
            "data": (pointer or ALIGNMENT, False),  # NumPy allocates for a null pointer.
            "shape": shape,
            "strides": strides,
            "typestr": typestr,
        }

    def check(self) -> None:
        (first, end), start, storage = self.span, self._start, self._storage
        if first != end and (storage.data_ptr() != start or start + storage.nbytes() < end):
            raise InvalidArgumentError(
                "the storage of a torch tensor was freed or moved while tensorwire had a view of "
                "it: resize it only after its call has ended, and make a new tw.Tensor afterwards"
            )

    def is_current(self) -> bool:
        tensor, strides = self._tensor, self._strides
        return (
            tensor.data_ptr() == self.span[0]
            and tensor.dtype is self._dtype
            and tensor.shape == self._shape
            and (tensor.is_contiguous() if strides is None else tensor.stride() == strides)
            and self._storage.data_ptr() == self._start
        )

    def detach(self) -> None:
        self._tensor = self._tensor.detach()

    def pin(self) -> None:
        if self._tensor.is_cpu:
            torch.empty(0, dtype=torch.uint8, device="cpu").set_(self._storage).numpy()

    def before_write(self) -> None:
        tensor = self._tensor
        if not tensor.is_leaf:
            # Its new values do not depend on what it was computed from. Copying it onto itself
            # moves no bytes, and makes autograd record that.
            try:
                tensor.copy_(tensor.detach())
            except RuntimeError:
                pass  # It is a view of a parameter, whose gradient still belongs there.
        increment_version(tensor)


def view(tensor: Any) -> View:
    on_host = tensor.is_cpu
    if not (on_host or tensor.is_cuda) or (type(tensor) not in _PLAIN_TYPES and _wraps(tensor)):
        raise _refusal(tensor)
    if (known := _DTYPES.get(tensor.dtype)) is None:
        raise dtypes.cannot_convert(tensor.dtype, "a numeric tensorwire dtype")
    dtype, typestr = known
    try:
        origin = _Origin(tensor, dtype, typestr)
        array = np.asarray(origin)
    except Error:
        raise
    except (RuntimeError, TypeError, ValueError):  # It has no storage, or no one shape.
        raise _refusal(tensor) from None
    if tensor.is_neg() or tensor.is_conj():
        return _resolved(tensor)
    found = View(array.view(dtype.numpy) if dtype.extended else array, dtype)
    if not on_host:
        found.device = gpu_device(tensor.get_device())
    found.origin = origin
    return found


def _resolved(tensor: Any) -> View:
    """A copy with the values that a lazily negated or conjugated tensor shows."""
    copy = view(tensor.detach().resolve_conj().resolve_neg())
    if tensor.is_cuda:
        torch.cuda.current_stream(tensor.device).synchronize()  # Too late for the caller's events.
    copy.array.flags.writeable = False  # A write to the copy would not reach the tensor.
    return copy


def _wraps(tensor: Any) -> bool:
    """Whether its class implements torch's operators, so that its memory need not be its values."""
    return type(tensor).__torch_dispatch__ is not torch.Tensor.__torch_dispatch__


def _refusal(tensor: Any) -> Error:
    what, remedy = _fault(tensor)
    return dtypes.cannot_convert(what, f"a tensor in memory: {remedy}")


def _fault(tensor: Any) -> tuple[str, str]:
    """What a tensor with no plain memory of its own is, and what to do about it."""
    if isinstance(tensor, getattr(sys.modules.get("torch.distributed.tensor"), "DTensor", ())):
        return "a DTensor", "use its full_tensor(), which every rank must call, or its to_local()"
    if tensor.is_nested:
        return "a nested torch tensor", "use the tensors of its unbind()"
    if tensor.layout != torch.strided:
        return f"a tensor with the layout {tensor.layout}", "use its to_dense()"
    if torch.nn.parameter.is_lazy(tensor):
        return "an uninitialized torch parameter", "run its module once first"
    if _wraps(tensor):
        return f"a {type(tensor).__name__}", "use a plain torch.Tensor with its values"
    if tensor.is_meta:
        return "a torch tensor on meta", "give it memory first, as Module.to_empty() does"
    if not (tensor.is_cpu or tensor.is_cuda):
        return f"a torch tensor on {tensor.device}", "move it to cpu or cuda"
    try:
        storage = tensor.untyped_storage()
        storage.data_ptr()
    except RuntimeError:
        what = "a torch tensor with no storage, such as a zero tensor or one inside torch.func"
        return what, "use its clone(), outside any transform"
    return (
        f"a torch tensor of shape {tuple(tensor.shape)} whose storage was freed or shrunk to "
        f"{storage.nbytes()} bytes",
        "use it while it has its memory, which under FSDP is while it is unsharded",
    )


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
