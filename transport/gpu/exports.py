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
from ..memory.block import ON_GPU, SEGMENT_SHIFT
from ..memory.notices import Notices
from ..memory.ranges import Ranges
from ..steward import IDLE_PERIOD, Chore
from ..view import View
from ..workers import WORKERS
from . import cuda
from .devices import DEVICES
from .shared import MIN_SLAB, SharedGpu

POOL_LIMIT = 256 * MiB  # For each peer.
GPU_ALIGNMENT = 256
MAX_SLABS = 4096


@dataclass
class _Slab:
    device: int
    pointer: int
    size: int
    free: Ranges
    blocks: int = 0
    used: bool = True  # In this period.
    dropped: bool = False
    shared: SharedGpu | None = None  # Then it is used in place, and is no part of the pool.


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

    def _pooled(self) -> list[_Slab]:
        return [slab for slab in self._slabs.values() if slab.shared is None]

    def usage(self) -> tuple[int, int]:
        with self.changed:
            in_use = sum(size for _, _, size, _ in self._blocks.values())
            return in_use, sum(slab.size for slab in self._pooled()) - in_use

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
            usable = slab.device == device and not slab.dropped and slab.shared is None
            if usable and (offset := slab.free.take(size)) >= 0:
                return number, offset
        return None

    def _grow(self, device: int, size: int) -> bool:
        size = max(MIN_SLAB, 1 << (size - 1).bit_length())
        if sum(slab.size for slab in self._pooled()) + size > POOL_LIMIT:
            self._drop_empty(even_if_used=True)
            return False
        try:
            pointer, handle = cuda.export(device, size)
        except ResourceExhaustedError:
            return False
        if not self._announce(_Slab(device, pointer, size, Ranges(size)), handle):
            cuda.free_export(device, pointer)
            return False
        return True

    def _announce(self, slab: _Slab, handle: bytes) -> int:
        number = next(self._numbers)
        added = pb.Slab(number=number, gpu=DEVICES.uuids[slab.device], handle=handle)
        try:
            self._notices.send_now(None, gpu=pb.GpuNotice(added=added))
        except OSError:
            return 0
        self._slabs[number] = slab
        return number

    def spare(self, device: int, size: int) -> tuple[SharedGpu, View]:
        """Memory for a loan. That of an earlier one, dead on both sides, is open already."""
        with self.changed:
            for slab in self._slabs.values():
                shared = slab.shared
                if shared is None or not shared.for_loans or slab.blocks or shared.has_views:
                    continue
                if shared.device == device and size <= shared.size <= 2 * size + MIN_SLAB:
                    view = shared.view()
                    break
            else:
                shared = SharedGpu(device, size, for_loans=True)
                return shared, shared.view()
        cuda.synchronize(device)  # Our own kernels may still be queued on it.
        return shared, view

    def lend(self, shared: SharedGpu) -> int:
        """The id of its first byte, or 0. The peer frees each id that it is sent."""
        with self.changed:
            known = (
                n for n, slab in self._slabs.items() if slab.shared is shared and not slab.dropped
            )
            slab = _Slab(shared.device, shared.pointer, shared.size, Ranges(0), shared=shared)
            if len(self._slabs) >= MAX_SLABS:
                return 0
            if not (number := next(known, 0) or self._announce(slab, shared.handle)):
                return 0
            self._slabs[number].blocks += 1
            self._slabs[number].used = True
        return number << SEGMENT_SHIFT | ON_GPU

    def held_by(self, holder: object) -> int:
        with self.changed:
            return sum(size for _, _, size, who in self._blocks.values() if who is holder)

    def give_back(self, block: int) -> None:
        with self.changed:
            if block & ON_GPU and (lent := self._slabs.get(block >> SEGMENT_SHIFT)) and lent.shared:
                lent.blocks = max(0, lent.blocks - 1)
            elif block in self._blocks:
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
                if slab.shared is None:
                    WORKERS.submit(cuda.free_export, slab.device, slab.pointer)

    def close(self) -> None:
        """The peer has closed every slab, or is dead."""
        with self.changed:
            slabs, self._slabs, self._blocks = self._slabs, {}, {}
        for slab in slabs.values():
            if slab.shared is None:
                cuda.free_export(slab.device, slab.pointer)
