"""A handle on a tensor's memory that belongs to no framework."""

from collections.abc import Iterable
from typing import Any, Self

import numpy as np

from . import dlpack, dtypes, frameworks
from .device import Device, DeviceLike
from .dtypes import Array
from .errors import InvalidArgumentError
from .gpu import copies, events
from .gpu.devices import DEVICES
from .view import View, address, parse_shape


class Tensor:
    """Shares the memory of any tensor or DLPack capsule, and keeps it alive."""

    __slots__ = ("__weakref__", "_held", "_host", "name")

    def __init__(self, source: Any, name: str | None = None) -> None:
        view = view_of(source)
        self._held: View | None = view.but(view.array.view(), view.dtype)  # Arrays get reshaped.
        if not isinstance(source, View | Tensor):
            self._view.ready = self._pending()
            if view.origin is not None:
                view.origin.detach()
        self._host: View | None = None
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
        tensor = cls(View.of(memory))
        tensor._view.ready = tensor._pending()
        return tensor

    @property
    def _view(self) -> View:
        if (view := self._held) is None:
            raise InvalidArgumentError("the tensor has been deleted")
        return view.checked()

    def _exported(self) -> View:
        """The view, for an array that outlives this handle's checks."""
        view = self._view
        if view.origin is not None:
            view.origin.pin()
        return view

    def delete(self) -> None:
        """Let go of the memory now. Clones, and arrays that were exported, keep it alive."""
        self._held = self._host = None

    @property
    def is_deleted(self) -> bool:
        return self._held is None

    def clone(self) -> "Tensor":
        """A second handle on the same memory."""
        return Tensor(self)

    def _pending(self) -> tuple[Any, ...]:
        """Events for the work that was queued when the handle was made, and that is now."""
        view = self._view
        if view.device.index is None or not DEVICES.uuids:
            return ()
        DEVICES.check(view.device)
        return view.ready + events.mark(view.device.index)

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
        return Tensor(source.but(array, target), self.name)

    @property
    def committed(self) -> bool:
        """Whether it was placed on its device by name. It then keeps that kind of memory."""
        return self._view.committed

    def to(self, device: DeviceLike) -> "Tensor":
        """A committed tensor on `device`, ready to use. It shares memory if it is there already."""
        source, place = self._view, Device(device)
        if place == "cuda" and not self.is_cpu:
            place = source.device
        place = DEVICES.resolve(place)
        if self._host is not None and place.is_cpu:
            source = self._host
            events.wait_for(source.ready)
        if source.device == place or (source.device.is_cpu and place == "cpu"):
            view = View(source.array, source.dtype, place, () if place.is_cpu else source.ready)
            view.origin = source.origin
        else:
            DEVICES.resolve(source.device)
            view = copies.moved(source.but(source.array, dtypes.parse(source.dtype.name)), place)
        view.committed = True
        return Tensor(view, self.name)

    def copy_to_host_async(self) -> None:
        """Start a copy to the host, and keep it for `to("cpu")`. Later writes do not reach it."""
        view = self._view
        if view.device.index is not None and self._host is None:
            DEVICES.check(view.device)
            self._host = copies.start_download(view, view.device.index)

    def is_ready(self) -> bool:
        """Whether the work queued before the handle was made, and any copy to the host, is done."""
        return events.are_done(self._view.ready + (self._host.ready if self._host else ()))

    def block_until_ready(self) -> Self:
        events.wait_for(self._view.ready + (self._host.ready if self._host else ()))
        return self

    @property
    def __cuda_array_interface__(self) -> dict[str, Any]:
        view = self._view
        if view.device.is_cpu or view.dtype.extended:
            raise AttributeError(f"{self!r} has no __cuda_array_interface__: use DLPack")
        events.wait_for(self._pending())
        interface = view.array.__array_interface__
        pointer = interface["data"] if self.size else (0, False)
        return interface | {"data": pointer, "version": 3, "stream": None}

    def numpy(self) -> Array:
        if not self.is_cpu:
            raise InvalidArgumentError(f'this tensor is on {self.device}: use to("cpu") first')
        return self._exported().array.view()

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
        if not view.dtype.itemsize:
            raise BufferError(f"DLPack has no type for {view.dtype.name}")
        array = view.array
        if copy or (array.size and min(array.strides, default=0) < 0):
            # PyTorch aborts the process on a negative stride, and a consumer has no name.
            if copy is False:
                raise BufferError("a reversed tensor cannot be exported without a copy")
            array = copies.moved(view, view.device).array
        elif max_version is None and not array.flags.writeable and array.dtype.isnative:
            # The old capsule has no read-only flag. JAX asks for no other, and never writes.
            array = view.unlocked()
        if view.device.index is not None and stream != -1:
            if stream == 0:
                raise BufferError("stream 0 is ambiguous: pass 1 for the legacy default stream")
            if pending := self._pending():
                events.hold_back(view.device.index, {stream or 1: None}, pending)
        if array is view.array:
            self._exported()
        return dlpack.export(array, view.dtype, view.device, max_version)

    def __repr__(self) -> str:
        if (view := self._held) is None:
            return "Tensor(deleted)"
        name = "" if self.name is None else f"name={self.name!r}, "
        array = view.array
        return f"Tensor({name}shape={array.shape}, dtype={array.dtype}, device='{view.device}')"


def view_of(source: Any) -> View:
    if isinstance(source, View):
        return source.checked()
    if isinstance(source, Tensor):
        return source._view
    viewer = frameworks.viewer(source)
    if viewer is None:
        raise dtypes.cannot_convert(type(source).__name__, "a tensor")
    return viewer(source)
