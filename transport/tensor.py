"""A handle on a tensor's memory that belongs to no framework."""

from collections.abc import Iterable
from typing import Any

import numpy as np

from . import dlpack, dtypes, frameworks
from .device import Device, DeviceLike
from .dtypes import Array
from .errors import InvalidArgumentError
from .view import View, address, parse_shape


class Tensor:
    """Shares the memory of any tensor or DLPack capsule, and keeps it alive."""

    __slots__ = ("__weakref__", "_view", "name")

    def __init__(self, source: Any, name: str | None = None) -> None:
        view = view_of(source)
        self._view = View(view.array.view(), view.dtype, view.device)  # Arrays can be reshaped.
        self.name: str | None = source.name if name is None and isinstance(source, Tensor) else name

    @classmethod
    def from_pointer(
        cls,
        ptr: int,
        shape: Iterable[int],
        dtype: Any,
        device: DeviceLike = "cpu",
        owner: object = None,
    ) -> "Tensor":
        """A row-major tensor at an address. `owner` is kept alive for as long as any view is."""
        if not isinstance(ptr, int) or not 0 <= ptr < 1 << 64:
            raise InvalidArgumentError(f"{ptr!r} is not an address")
        place = Device(Device(device).dlpack)
        memory = dlpack.Memory(
            ptr, parse_shape(shape), None, dtypes.parse(dtype), place, False, owner
        )
        return cls(View.of(memory))

    @property
    def shape(self) -> tuple[int, ...]:
        return self._view.array.shape

    @property
    def ndim(self) -> int:
        return self._view.array.ndim

    @property
    def size(self) -> int:
        return self._view.array.size

    @property
    def nbytes(self) -> int:
        return self._view.array.nbytes

    @property
    def dtype(self) -> np.dtype[Any]:
        return self._view.array.dtype

    @property
    def device(self) -> Device:
        return self._view.device

    @property
    def is_cpu(self) -> bool:
        return self._view.device.is_cpu

    @property
    def strides(self) -> tuple[int, ...]:
        """In bytes, as in NumPy."""
        return self._view.array.strides

    @property
    def is_contiguous(self) -> bool:
        return self._view.array.flags.c_contiguous

    @property
    def data_ptr(self) -> int:
        return address(self._view.array)

    def same_memory(self, other: Any) -> bool:
        """Whether any byte of this tensor is also a byte of `other`."""
        mine, theirs = self._view, view_of(other)
        return mine.device.is_cpu == theirs.device.is_cpu and np.shares_memory(
            mine.array, theirs.array
        )

    def view(self, dtype: Any) -> "Tensor":
        """The same bytes as another type. A different width rescales the last dimension."""
        source, target = self._view, dtypes.parse(dtype)
        try:
            array = source.array.view(target.numpy)
        except (TypeError, ValueError) as error:
            raise InvalidArgumentError(f"cannot view {self!r} as {target.name}: {error}") from None
        return Tensor(View(array, target, source.device), self.name)

    def numpy(self) -> Array:
        if not self.is_cpu:
            raise InvalidArgumentError(f'this tensor is on {self.device}: use to("cpu") first')
        return self._view.array.view()

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> Array:
        return np.asarray(self.numpy(), dtype, copy=copy)

    def __dlpack_device__(self) -> tuple[int, int]:
        return self.device.dlpack

    def __dlpack__(
        self,
        *,
        stream: int | None = None,
        max_version: tuple[int, int] | None = None,
        dl_device: tuple[int, int] | None = None,
        copy: bool | None = None,
    ) -> object:
        view = self._view
        if dl_device is not None and Device(dl_device) != view.device:
            raise BufferError(f"this tensor is on {view.device}, not on {Device(dl_device)}")
        array = view.array
        if copy or (array.size and min(array.strides, default=0) < 0):
            # PyTorch aborts the process on a negative stride, and a consumer has no name.
            if copy is False or not self.is_cpu:
                raise BufferError("a reversed tensor cannot be exported without a copy")
            array = array.copy()
        elif max_version is None and not array.flags.writeable and array.dtype.isnative:
            # The old capsule has no read-only flag. JAX asks for no other, and never writes.
            array = view.unlocked()
        return dlpack.export(array, view.dtype, view.device, max_version)

    def __repr__(self) -> str:
        name = "" if self.name is None else f"name={self.name!r}, "
        return f"Tensor({name}shape={self.shape}, dtype={self.dtype}, device='{self.device}')"


def view_of(source: Any) -> View:
    if isinstance(source, View):
        return source
    if isinstance(source, Tensor):
        return source._view
    viewer = frameworks.viewer(source)
    if viewer is None:
        raise dtypes.cannot_convert(type(source).__name__, "a tensor")
    return viewer(source)
