"""The GPU memory that one peer fills and this process copies out of."""

import contextlib
import os
import threading
from collections import Counter
from collections.abc import Callable, Iterable
from functools import partial

from ...protos import tensorwire_pb2 as pb
from ..device import Device
from ..dlpack import Memory
from ..dtypes import UINT8
from ..errors import Error, InvalidArgumentError, UnavailableError
from ..memory.block import FLAGS, OFFSET_MASK, SEGMENT_SHIFT
from ..memory.notices import Notices
from ..steward import STEWARD
from ..view import View
from ..workers import WORKERS
from . import cuda
from .copies import Stream
from .devices import DEVICES
from .exports import GPU_ALIGNMENT, MAX_SLABS

_HANDLE_SIZE = 64


class _InPlace:
    """Owns the views of one part that stays in the peer's memory."""

    def __init__(self, release: Callable[[], object]) -> None:
        self._release, self._pid = release, os.getpid()

    def __del__(self) -> None:
        if self._pid == os.getpid():
            STEWARD.soon(self._release)


class Imports:
    """A slab is opened once, on first use: that takes a millisecond, and holds the GIL."""

    def __init__(self, notices: Notices) -> None:
        self._notices = notices
        self._slabs: dict[int, pb.Slab] = {}
        self._open: dict[int, tuple[int, int, int]] = {}  # Device, pointer and size.
        self._lock = threading.Lock()
        self._in_place: Counter[int] = Counter()  # Live parts, by slab.
        self._dead: list[tuple[int, int, Callable[[], object]]] = []

    def add(self, slab: pb.Slab) -> None:
        if len(self._slabs) < 2 * MAX_SLABS and len(slab.handle) == _HANDLE_SIZE:
            self._slabs.setdefault(slab.number, slab)

    def has(self, number: int) -> bool:
        return number in self._slabs

    def copy_out(self, block: int, targets: Iterable[tuple[int, int]]) -> None:
        """Copy the pieces of a block to each (pointer, size), and wait for them."""
        with self._lock:
            device, base, limit = self._opened(block >> SEGMENT_SHIFT)
            offset = block & OFFSET_MASK
            with Stream(device) as stream:
                for pointer, size in targets:
                    if offset + size > limit:
                        raise InvalidArgumentError("a window reaches past its slab of GPU memory")
                    stream.copy(pointer, base + offset, size)
                    offset += size + -size % GPU_ALIGNMENT
        if self._notices.peer_is_gone():  # CUDA does not say what its memory held by then.
            raise UnavailableError("the sender died while its GPU memory was being read")

    def adopt(self, block: int, size: int, on_release: Callable[[], object]) -> View:
        """The peer's own memory. `on_release` runs once it has been given back."""
        number, offset = block >> SEGMENT_SHIFT, block & OFFSET_MASK & ~FLAGS
        with self._lock:
            device, base, limit = self._opened(number)
            if offset + size > limit or offset % GPU_ALIGNMENT:
                raise InvalidArgumentError("a part reaches past its slab of GPU memory")
            self._in_place[number] += 1
        owner = _InPlace(partial(self._died, (device, block, on_release)))
        return View.of(
            Memory(base + offset, (size,), None, UINT8, Device((2, device)), False, owner)
        )

    def _died(self, entry: tuple[int, int, Callable[[], object]]) -> None:
        self._dead.append(entry)
        if len(self._dead) == 1:
            WORKERS.submit(self._release_dead)

    def _release_dead(self) -> None:
        """One such job runs at a time, and takes all that has died until then."""
        dead = self._dead[:]
        for device in {device for device, _, _ in dead}:
            with contextlib.suppress(Error):
                cuda.synchronize(device)  # Kernels may still be queued on it.
        for _, block, on_release in dead:
            with self._lock:
                self._in_place -= Counter([block >> SEGMENT_SHIFT])
            self.release(block)
            on_release()
        STEWARD.soon(partial(self._forget_dead, len(dead)))

    def _forget_dead(self, count: int) -> None:
        del self._dead[:count]
        if self._dead:
            WORKERS.submit(self._release_dead)

    def _opened(self, number: int) -> tuple[int, int, int]:
        if number not in self._open:
            slab = self._slabs.get(number)
            if slab is None:
                raise InvalidArgumentError("a window names GPU memory that was never shared")
            if slab.gpu not in DEVICES.uuids:
                raise UnavailableError(DEVICES.why_none or "the sender's GPU is not visible")
            device = DEVICES.uuids.index(slab.gpu)
            self._open[number] = device, *cuda.open_import(device, slab.handle)
        return self._open[number]

    def release(self, block: int) -> None:
        self._notices.send(gpu=pb.GpuNotice(freed=block))

    def drop(self, number: int) -> None:
        with self._lock:
            if self._in_place[number]:  # Only a faulty peer asks for that.
                return
            self._slabs.pop(number, None)
            if number in self._open:
                cuda.close_import(*self._open.pop(number)[:2])
        self._notices.send(gpu=pb.GpuNotice(closed=number))

    def close(self) -> None:
        with self._lock:
            self._slabs.clear()
            while self._open:
                cuda.close_import(*self._open.popitem()[1][:2])
