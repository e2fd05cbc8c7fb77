"""The GPU memory that one peer fills and this process copies out of."""

import threading
from collections.abc import Iterable

from ...protos import tensorwire_pb2 as pb
from ..errors import InvalidArgumentError, UnavailableError
from ..memory.block import OFFSET_MASK, SEGMENT_SHIFT
from ..memory.notices import Notices
from . import cuda
from .copies import Stream
from .devices import DEVICES
from .exports import GPU_ALIGNMENT, MIN_SLAB, POOL_LIMIT

_MAX_SLABS = 2 * POOL_LIMIT // MIN_SLAB
_HANDLE_SIZE = 64


class Imports:
    """A slab is opened once, on first use: that takes a millisecond, and holds the GIL."""

    def __init__(self, notices: Notices) -> None:
        self._notices = notices
        self._slabs: dict[int, pb.Slab] = {}
        self._open: dict[int, tuple[int, int, int]] = {}  # Device, pointer and size.
        self._lock = threading.Lock()

    def add(self, slab: pb.Slab) -> None:
        if len(self._slabs) < _MAX_SLABS and len(slab.handle) == _HANDLE_SIZE:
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
            self._slabs.pop(number, None)
            if number in self._open:
                cuda.close_import(*self._open.pop(number)[:2])
        self._notices.send(gpu=pb.GpuNotice(closed=number))

    def close(self) -> None:
        with self._lock:
            self._slabs.clear()
            while self._open:
                cuda.close_import(*self._open.popitem()[1][:2])
