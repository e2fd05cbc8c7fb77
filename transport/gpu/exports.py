"""The GPU memory that this process fills and one peer copies out of.

It is plain cudaMalloc memory of our own, so the caller's allocator does not matter, and the peer
sees nothing but what was sent to it.
"""

import itertools
import threading
from dataclasses import dataclass

from ...protos import tensorwire_pb2 as pb
from .. import forks, usage
from ..errors import ResourceExhaustedError
from ..limits import MiB
from ..memory.block import SEGMENT_SHIFT
from ..memory.notices import Notices
from ..memory.ranges import Ranges
from ..steward import IDLE_PERIOD, Chore
from ..workers import WORKERS
from . import cuda
from .devices import DEVICES

POOL_LIMIT = 256 * MiB  # For each peer.
MIN_SLAB = 2 * MiB  # The driver would share a smaller allocation's neighbours with it.
GPU_ALIGNMENT = 256


@dataclass
class _Slab:
    device: int
    pointer: int
    size: int
    free: Ranges
    blocks: int = 0
    used: bool = True  # In this period.
    dropped: bool = False


class Exports(Chore):
    """A slab is freed only once the peer has closed it: the other order is undefined in CUDA."""

    kind = "gpu_export"

    def __init__(self, notices: Notices) -> None:
        self.changed = threading.Condition()
        self._notices = notices
        self._slabs: dict[int, _Slab] = {}
        self._blocks: dict[int, tuple[_Slab, int, int, object]] = {}
        self._numbers = itertools.count(1)
        self._period_end = 0.0
        usage.register(self)
        forks.in_child(self, Exports._forget)

    def _forget(self) -> None:
        self.changed, self._slabs, self._blocks = threading.Condition(), {}, {}

    def usage(self) -> tuple[int, int]:
        with self.changed:
            in_use = sum(size for _, _, size, _ in self._blocks.values())
            return in_use, sum(slab.size for slab in self._slabs.values()) - in_use

    def take(self, device: int, size: int, holder: object) -> tuple[int, int] | None:
        """A block's id and its pointer, or None if the pool is full."""
        size += -size % GPU_ALIGNMENT
        with self.changed:
            found = self._find(device, size) or (
                self._grow(device, size) and self._find(device, size)
            )
            if not found:
                return None
            number, offset = found
            slab = self._slabs[number]
            block = number << SEGMENT_SHIFT | offset
            self._blocks[block] = slab, offset, size, holder
            slab.blocks += 1
            slab.used = True
        self.enlist()
        return block, slab.pointer + offset

    def _find(self, device: int, size: int) -> tuple[int, int] | None:
        for number, slab in self._slabs.items():
            if slab.device == device and not slab.dropped and (offset := slab.free.take(size)) >= 0:
                return number, offset
        return None

    def _grow(self, device: int, size: int) -> bool:
        size = max(MIN_SLAB, 1 << (size - 1).bit_length())
        if sum(slab.size for slab in self._slabs.values()) + size > POOL_LIMIT:
            self._drop_empty(even_if_used=True)
            return False
        try:
            pointer, handle = cuda.export(device, size)
        except ResourceExhaustedError:
            return False
        number = next(self._numbers)
        try:
            added = pb.Slab(number=number, gpu=DEVICES.uuids[device], handle=handle)
            self._notices.send_now(None, gpu=pb.GpuNotice(added=added))
        except OSError:
            cuda.free_export(device, pointer)
            return False
        self._slabs[number] = _Slab(device, pointer, size, Ranges(size))
        return True

    def held_by(self, holder: object) -> int:
        with self.changed:
            return sum(size for _, _, size, who in self._blocks.values() if who is holder)

    def give_back(self, block: int) -> None:
        with self.changed:
            if block in self._blocks:
                slab, offset, size, _ = self._blocks.pop(block)
                slab.free.give(offset, offset + size)
                slab.blocks -= 1
                self.changed.notify_all()
        self.enlist()

    def tend(self, now: float) -> bool:
        with self.changed:
            if now >= self._period_end:
                self._period_end = now + IDLE_PERIOD
                self._drop_empty(even_if_used=False)
            return any(not slab.blocks and not slab.dropped for slab in self._slabs.values())

    def _drop_empty(self, even_if_used: bool) -> None:
        for number, slab in self._slabs.items():
            if not slab.blocks and not slab.dropped and (even_if_used or not slab.used):
                slab.dropped = True
                self._notices.send(gpu=pb.GpuNotice(dropped=number))
            slab.used = False

    def closed_by_peer(self, number: int) -> None:
        with self.changed:
            if number in self._slabs and self._slabs[number].dropped:
                slab = self._slabs.pop(number)
                WORKERS.submit(cuda.free_export, slab.device, slab.pointer)

    def close(self) -> None:
        """The peer has closed every slab, or is dead."""
        with self.changed:
            slabs, self._slabs, self._blocks = self._slabs, {}, {}
        for slab in slabs.values():
            cuda.free_export(slab.device, slab.pointer)
