"""Copies to, from and between GPUs, ordered after the work that their owner has queued."""

import threading
from collections.abc import Generator, Iterable, Iterator
from typing import Any, Self

import numpy as np

from .. import dtypes, frameworks
from ..device import Device
from ..limits import MiB
from ..memory.copying import copy_all
from ..message import Part, native
from ..view import View, address, aligned_empty, raw_bytes, split
from . import cuda
from .pool import POOL

PINNED = Device("cpu_pinned")
_CHUNK = 4 * MiB

_local = threading.local()


def mark(device: int) -> tuple[Any, ...]:
    """Events for the work on this thread's current stream, in every framework that is loaded."""
    return tuple(cuda.record(device, stream) for stream in _current_streams(device))


def hold_back(device: int, events: Iterable[Any]) -> None:
    """Make what this thread queues from now on wait for `events`."""
    for event in events:
        for stream in _current_streams(device):
            cuda.follow(device, stream, event)


def _current_streams(device: int) -> set[int]:
    return {cuda.current_stream(device), *frameworks.current_streams(device)}


def wait_for(events: Iterable[Any]) -> None:
    for event in events:
        cuda.wait(event)


class Stream:
    """Our stream for one thread and GPU. Leaving a `with` block waits for its work."""

    def __init__(self, device: int, after: Iterable[Any] = ()) -> None:
        streams = vars(_local).setdefault("streams", {})
        if device not in streams:
            streams[device] = cuda.new_stream(device)
        self.device, self._stream = device, streams[device]
        for event in after:
            cuda.follow(device, self._stream.ptr, event)

    def copy(self, target: int, source: int, size: int) -> None:
        if size:
            cuda.copy(self.device, self._stream, target, source, size)

    def pack(self, target: View, source: View) -> None:
        """Copy a tensor on this GPU, in any layout, to a contiguous one anywhere."""
        if not source.array.flags.c_contiguous:
            here = target.device == source.device
            dense = (
                target if here else POOL.allocate(source.array.shape, source.dtype, source.device)
            )
            cuda.copy_strided(self.device, self._stream, dense.array, source.array)
            if here:
                return
            source = dense
        self.copy(address(target.array), address(source.array), source.array.nbytes)

    def unpack(self, target: View, source: View) -> None:
        """Copy a contiguous tensor anywhere to one on this GPU, in any layout."""
        dense = target
        if not target.array.flags.c_contiguous:
            dense = POOL.allocate(target.array.shape, target.dtype, target.device)
        self.copy(address(dense.array), address(source.array), source.array.nbytes)
        if dense is not target:
            cuda.copy_strided(self.device, self._stream, target.array, dense.array)

    def record(self) -> Any:
        return cuda.record(self.device, self._stream.ptr)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        cuda.wait(self.record())


def allocate_like(view: View, device: Device) -> View:
    if device.kind == "cpu":
        return View(aligned_empty(view.array.shape, view.dtype.numpy), view.dtype)
    return POOL.allocate(view.array.shape, view.dtype, device)


def assign(target: View, source: View) -> None:
    """Copy between tensors of one shape and dtype, wherever they are, and wait for it."""
    if source.device.index is None and target.device.index is None:
        copy_all([(target.array, source.array)], source.array.nbytes)
        return
    for view in (source, target):
        if view.device.index is not None:
            wait_for(view.ready + mark(view.device.index))
    if source.device.index is not None:
        direct = target.array.flags.c_contiguous and target.array.dtype.isnative
        dense = target if direct else allocate_like(source, target.device)
        with Stream(source.device.index) as stream:
            stream.pack(dense, source)
        if direct:
            return
        source = dense
    else:
        source = View(np.asarray(source.array, native(source.array), order="C"), source.dtype)
    if target.device.index is None:
        assign(target, source)
    else:
        with Stream(target.device.index) as stream:
            stream.unpack(target, source)


def moved(view: View, device: Device) -> View:
    """A copy of `view` on `device`, ready to use."""
    target = allocate_like(view, device)
    assign(target, view)
    return target


class GpuPart(Part):
    """One tensor on a GPU. Reading it must wait for `view.ready`."""

    __slots__ = ("device", "view")

    def __init__(self, view: View) -> None:
        super().__init__(view.array.nbytes, [])
        self.view = view
        self.device = view.device.index or 0

    def slices(self, limit: int) -> Iterator[View]:
        view = self.view
        whole = view.array.reshape(-1) if view.array.flags.c_contiguous else view.array
        for piece in split(whole, limit):
            yield View(piece, view.dtype, view.device, view.ready)

    def chunks(self) -> Iterator[memoryview]:
        """Through pinned memory. The next chunk is on its way while the link sends this one."""
        earlier = None
        with Stream(self.device, self.view.ready) as stream:
            for piece in self.slices(_CHUNK):
                pinned = allocate_like(piece, PINNED)
                stream.pack(pinned, piece)
                later = stream.record(), raw_bytes(pinned.array)
                if earlier is not None:
                    cuda.wait(earlier[0])
                    yield earlier[1]
                earlier = later
        if earlier is not None:
            yield earlier[1]


def fill(target: View) -> Generator[memoryview, None, None]:
    """Buffers for the caller to fill in turn. Each goes to the GPU while the next is filled."""
    start, size = address(target.array), target.array.nbytes
    with Stream(target.device.index or 0, target.ready) as stream:
        for offset in range(0, size, _CHUNK):
            pinned = POOL.allocate((min(_CHUNK, size - offset),), dtypes.UINT8, PINNED).array
            yield pinned.data
            stream.copy(start + offset, address(pinned), len(pinned))
