"""The GPU and pinned memory that tensors arrive in.

cudaMalloc is slow and cudaFree waits for the whole GPU, so memory comes in segments that are kept
while they are in steady use. The tensors of a value lie side by side in a segment, which lets one
copy fill many of them. Each still gives its own bytes back when it goes.
"""

import math
import threading
from collections import deque
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any, TypeVar

import numpy as np

from .. import forks, usage
from ..device import Device, gpu_device
from ..dtypes import UINT8, Array, DType
from ..errors import ResourceExhaustedError
from ..finalizers import when_gone
from ..limits import MiB
from ..memory.ranges import Ranges
from ..steward import IDLE_PERIOD, Chore
from ..view import View
from . import cuda
from .devices import DEVICES
from .events import USER_STREAMS, Streams, current_streams
from .quarantine import QUARANTINE
from .threads import in_background, on_gpu_thread

T = TypeVar("T")

PINNED = Device("cpu_pinned")
GPU_ALIGNMENT = 256
# CUDA allocates in these units. With a smaller allocation it would export the neighbours too.
SEGMENT_UNIT = 2 * MiB
MAX_SHARED_SEGMENT = 32 * MiB  # A larger segment holds one tensor.
# A segment cannot be freed while one tensor is in it. So none is more than this many times the
# size of any of its tensors, unless it is a single unit.
_MOST_NEIGHBOURS = 128
# How much may be in quarantine, or empty and of the wrong size, before the pool deals with that
# instead of growing.
_SLACK = 256 * MiB


def padded(size: int) -> int:
    return size + -size % GPU_ALIGNMENT


def whole_units(size: int) -> int:
    return size + -size % SEGMENT_UNIT


def largest_first(items: Sequence[T], size_of: Callable[[T], int]) -> list[T]:
    """The order in which the tensors of a value lie in segments, and cross in windows."""
    return sorted(items, key=size_of, reverse=True)


@dataclass(eq=False)
class Segment:
    """One allocation from CUDA."""

    device: Device
    context: int  # The GPU that it was allocated through.
    pointer: int
    size: int
    # Whom it is exported to, if anybody. A peer may keep a handle open, so the segment never holds
    # what is meant for anybody else.
    audience: object = None
    handle: bytes = b""
    free: Ranges = field(init=False)
    taken: int = 0  # Its bytes that are in use or in quarantine.
    used: bool = True  # In this period.

    def __post_init__(self) -> None:
        self.free = Ranges(self.size)


class Owner:
    """Shows NumPy the bytes of one tensor on a GPU or in pinned memory.

    Its views keep it alive, so that we can tell when they have gone. The tensors of one
    `allocation` start at multiples of GPU_ALIGNMENT, and the padding after each is its own.
    """

    __slots__ = ("__array_interface__", "__weakref__", "allocation", "label", "pointer", "size")
    label: Any  # For live_tensors().

    def __init__(self, allocation: object, pointer: int, size: int) -> None:
        self.allocation, self.pointer, self.size = allocation, pointer, size
        data = pointer, False
        self.__array_interface__ = {"version": 3, "data": data, "shape": (size,), "typestr": "|u1"}

    def view(self, device: Device) -> View:
        return View(np.asarray(self), UINT8, device)

    @staticmethod
    def of_whole(array: Array) -> "Owner | None":
        """The owner of a contiguous array, if the array is all of its bytes."""
        base: Any = array
        while type(base) is np.ndarray:
            base = base.base
        return base if type(base) is Owner and base.size == array.nbytes else None


def shaped(flat: View, shape: tuple[int, ...], dtype: DType) -> View:
    return View(np.ndarray(shape, dtype.numpy, flat.array), dtype, flat.device)


class Pool(Chore):
    kind = "gpu"

    def __init__(self) -> None:
        self._reset()
        self._period_end = 0.0
        usage.register(self)
        forks.in_child(self, Pool._reset)

    def _reset(self) -> None:
        self._lock = threading.Lock()
        self._segments: list[Segment] = []
        self._released: deque[tuple[Segment, int, int]] = deque()

    def usage(self) -> tuple[int, int]:
        segments = self._segments[:]
        in_use = sum(segment.taken for segment in segments)
        return in_use, sum(segment.size for segment in segments) - in_use

    def allocate(self, shape: tuple[int, ...], dtype: DType, device: Device) -> View:
        """Uninitialized memory on a GPU with an index, or on "cpu_pinned"."""
        (flat,) = self.allocate_all([math.prod(shape) * dtype.itemsize], device)
        return shaped(flat, shape, dtype)

    def allocate_all(self, sizes: Sequence[int], device: Device) -> list[View]:
        """Flat bytes for tensors that the user may get. The sizes come `largest_first`."""
        gpu = DEVICES.current() if device.index is None else device.index
        return self._allocate_all(sizes, device, gpu, current_streams(gpu))

    @on_gpu_thread
    def _allocate_all(
        self, sizes: Sequence[int], device: Device, gpu: int, streams: Streams
    ) -> list[View]:
        USER_STREAMS.add(gpu, streams)
        rooms = [padded(size or 1) for size in sizes]  # Frameworks want a real pointer.
        views = []
        tidy: Callable[[], None] | None = partial(self._tidy, sum(rooms))  # Once is enough.
        for index, room in enumerate(rooms):
            found = self._find(device, room)
            if found is None:
                found, tidy = self._take(device, gpu, room, _run_length(rooms, index), tidy), None
            segment, offset = found
            owner = Owner(segment, segment.pointer + offset, sizes[index])
            release = partial(self.release, segment, offset, room)
            when_gone(owner, QUARANTINE.add, device.index, room, release)
            views.append(owner.view(device))
        return views

    @on_gpu_thread
    def allocate_scratch(self, size: int, device: Device, gpu: int, wanted: int = 0) -> View:
        """Flat bytes that only our own copies touch. Keep the view until those have ended.

        `wanted` also counts the scratch memory that the caller will need at the same time.
        """
        room = padded(size or 1)
        total = max(room, min(wanted, _largest_segment(room)))
        found = self._find(device, room)
        segment, offset = found or self._take(device, gpu, room, total, partial(self._tidy, room))
        owner = Owner(segment, segment.pointer + offset, size)
        when_gone(owner, self.release, segment, offset, room)
        return owner.view(device)

    @on_gpu_thread
    def allocate_exported(self, size: int, gpu: int, audience: object) -> Segment:
        """All of one segment, until the caller releases that. No other audience has had it."""
        size, tidy = whole_units(size or 1), partial(self._tidy, size)
        return self._take(gpu_device(gpu), gpu, size, size, tidy, audience)[0]

    def _tidy(self, wanted: int) -> None:
        """Before the pool grows by `wanted` bytes, take back what can be had."""
        QUARANTINE.release_finished()
        if QUARANTINE.size > max(_SLACK, 2 * wanted):
            QUARANTINE.release_finished(wait=True)

    def _take(
        self,
        device: Device,
        gpu: int,
        size: int,
        total: int,
        tidy: Callable[[], None] | None,
        audience: object = None,
    ) -> tuple[Segment, int]:
        """A segment and an offset. If the segment must be new, it has room for `total` bytes."""
        find = partial(self._find, device, size, audience)
        if tidy is not None:
            tidy()
            if found := find():
                return found
            if sum(s.size for s in self._segments[:] if not s.taken) > max(_SLACK, 2 * total):
                self._free_empty(even_if_used=True)
        try:
            segment = new_segment(device, gpu, total, audience)
        except ResourceExhaustedError:
            QUARANTINE.release_finished(wait=True)
            if found := find():
                return found
            self._free_empty(even_if_used=True)
            segment = new_segment(device, gpu, size, audience)
        with self._lock:
            self._segments.append(segment)
            return segment, _cut(segment, size)

    def _find(
        self, device: Device, size: int, audience: object = None
    ) -> tuple[Segment, int] | None:
        alone = audience is not None or size > MAX_SHARED_SEGMENT
        largest = whole_units(size + size // 4) if alone else _largest_segment(size)
        with self._lock:
            if self._released:
                self._reclaim()
            for segment in self._segments:
                if segment.size - segment.taken < size or segment.size > largest:
                    continue
                suits = segment.device.index == device.index and segment.audience is audience
                if suits and (offset := _cut(segment, size)) >= 0:
                    return segment, offset
        return None

    def release(self, segment: Segment, offset: int, size: int) -> None:
        """No GPU has work queued on these bytes. Safe in a finalizer."""
        if not cuda.PROCESS.forked:
            self._released.append((segment, offset, size))
            self.enlist()

    def _reclaim(self) -> None:
        while self._released:
            segment, offset, size = self._released.popleft()
            segment.free.give(offset, offset + size)
            segment.taken -= size
            segment.used = True

    def tend(self, now: float) -> bool:
        with self._lock:
            self._reclaim()
            has_empty = any(not segment.taken for segment in self._segments)
        if has_empty and now >= self._period_end:
            self._period_end = now + IDLE_PERIOD
            in_background(self._free_empty, False)
        return has_empty

    def _free_empty(self, even_if_used: bool) -> None:
        with self._lock:
            self._reclaim()
            gone = {s for s in self._segments if not s.taken and (even_if_used or not s.used)}
            self._segments = [segment for segment in self._segments if segment not in gone]
            for segment in self._segments:
                segment.used = False
        for segment in gone:
            free_segment(segment)


def _largest_segment(size: int) -> int:
    """That a tensor of this size may share."""
    return min(whole_units(_MOST_NEIGHBOURS * size), MAX_SHARED_SEGMENT)


def _run_length(sizes: Sequence[int], start: int) -> int:
    """The bytes of the tensors from `start` on that may share one segment."""
    total = sizes[start]
    for index in range(start + 1, len(sizes)):
        if total + sizes[index] > _largest_segment(sizes[index]):
            break
        total += sizes[index]
    return total


def _cut(segment: Segment, size: int) -> int:
    size = size if segment.audience is None else segment.size
    if (offset := segment.free.take(size)) >= 0:
        segment.taken += size
        segment.used = True
    return offset


def new_segment(device: Device, gpu: int, size: int, audience: object = None) -> Segment:
    """One for an audience is zeroed, as CUDA may hand out what this process has used before."""
    size = whole_units(size)
    if audience is None:
        return Segment(device, gpu, cuda.allocate(gpu, size, device.is_cpu), size)
    pointer, handle = cuda.allocate_exported(gpu, size)
    return Segment(device, gpu, pointer, size, audience, handle)


def free_segment(segment: Segment) -> None:
    cuda.free(segment.context, segment.pointer, segment.device.is_cpu)


POOL = Pool()
