"""The GPU memory that this process fills and one peer copies out of.

It is plain cudaMalloc memory of our own, so the caller's allocator does not matter, and the peer
sees nothing but what was sent to it.
"""

import itertools
import threading
from collections import deque
from dataclasses import dataclass, field
from typing import Any

from ...protos import tensorwire_pb2 as pb
from .. import forks, usage
from ..device import gpu_device
from ..errors import Error
from ..limits import MiB
from ..memory.block import ON_GPU, SEGMENT_SHIFT
from ..memory.notices import Notices
from ..steward import IDLE_PERIOD, STEWARD, Chore
from ..tasks import Waiters
from ..view import View
from .devices import DEVICES
from .pool import SEGMENT_UNIT, Owner, Segment, free_segment, new_segment, padded
from .quarantine import QUARANTINE
from .shared import SharedGpu
from .threads import LOG, in_background, on_gpu_thread

POOL_LIMIT = 256 * MiB  # For each peer.
MAX_SLABS = 4096


@dataclass(eq=False)
class _Slab:
    """A segment that the peer has been told of."""

    number: int
    segment: Segment
    shared: SharedGpu | None  # Then it is used in place, and is no part of the pool.
    blocks: list[None] = field(default_factory=list)  # An entry for each that the peer has.
    used: bool = True  # In this period.
    dropped: bool = False


class Exports(Chore):
    """A slab is freed only once the peer has closed it: the other order is undefined in CUDA.

    The main thread never takes the lock, and nothing calls CUDA under it.
    """

    kind = "gpu_export"

    def __init__(self, notices: Notices) -> None:
        self.last_return = object()  # A new object whenever a block has come back.
        self.returns = Waiters()
        self.fault = ""  # Why the pool last failed to grow.
        self._notices = notices
        self._numbers = itertools.count(1)
        self._period_end = 0.0
        self._reset()
        usage.register(self)
        forks.in_child(self, Exports._reset)

    def _reset(self) -> None:
        self._lock = threading.Lock()
        self._slabs: dict[int, _Slab] = {}
        self._blocks: dict[int, tuple[_Slab, int, int, object]] = {}
        self._returned: deque[tuple[_Slab, int, int, object]] = deque()
        self._growing = 0  # The bytes of slabs that are being allocated.

    def _pool_size(self) -> int:
        return sum(slab.segment.size for slab in self._slabs.copy().values() if not slab.shared)

    def usage(self) -> tuple[int, int]:
        in_use = sum(size for _, _, size, _ in self._blocks.copy().values())
        return in_use, max(0, self._pool_size() - in_use)

    def held_by(self, holder: object) -> int:
        return sum(size for _, _, size, who in self._blocks.copy().values() if who is holder)

    @on_gpu_thread
    def take(self, device: int, size: int, holder: object) -> tuple[int, View] | None:
        """A block's id and its bytes, or None if the pool is full or cannot grow."""
        size = padded(size)
        found = self._find(device, size, holder)
        if found is None and self._grow(device, size):
            found = self._find(device, size, holder)
        self.enlist()
        return found

    def _find(self, device: int, size: int, holder: object) -> tuple[int, View] | None:
        with self._lock:
            self._reclaim()
            for slab in self._slabs.values():
                segment = slab.segment
                usable = segment.context == device and not slab.dropped and slab.shared is None
                if usable and (offset := segment.free.take(size)) >= 0:
                    block = slab.number << SEGMENT_SHIFT | offset
                    slab.blocks.append(None)
                    slab.used = True
                    self._blocks[block] = slab, offset, size, holder
                    return block, Owner(slab, segment.pointer + offset, size).view(segment.device)
        return None

    def _reclaim(self) -> None:
        while self._returned:
            slab, offset, size, _ = self._returned.popleft()
            slab.segment.free.give(offset, offset + size)
            slab.blocks.pop()

    def _grow(self, device: int, size: int) -> bool:
        size = max(SEGMENT_UNIT, 1 << (size - 1).bit_length())
        with self._lock:
            if self._pool_size() + self._growing + size > POOL_LIMIT:
                self._drop_empty(even_if_used=True)
                return False
            self._growing += size
        try:
            segment = new_segment(gpu_device(device), device, size, audience=self._notices)
            with self._lock:
                slab = self._announce(segment, None)
            if slab is None:
                free_segment(segment)
            return slab is not None
        except Error as error:  # The tensors then go through the host.
            if self.fault != str(error):
                self.fault = str(error)
                LOG.warning("cannot export memory of cuda:%d: %s", device, error)
            return False
        finally:
            with self._lock:
                self._growing -= size

    def _announce(self, segment: Segment, shared: SharedGpu | None) -> _Slab | None:
        slab = _Slab(next(self._numbers), segment, shared)
        gpu = DEVICES.uuids[segment.context]
        added = pb.Slab(number=slab.number, gpu=gpu, handle=segment.handle)
        try:
            self._notices.send_now(None, gpu=pb.GpuNotice(added=added))
        except OSError:
            return None
        self._slabs[slab.number] = slab
        return slab

    @on_gpu_thread
    def spare(self, device: int, size: int) -> tuple[SharedGpu, View]:
        """Memory for a loan. That of an earlier one, dead on both sides, is open already."""
        QUARANTINE.release_finished()
        with self._lock:
            for slab in self._slabs.values():
                shared, segment = slab.shared, slab.segment
                if shared is None or slab.blocks or slab.dropped or shared.views:
                    continue
                suits = segment.audience is self._notices and segment.context == device
                if suits and size <= segment.size <= 2 * size + SEGMENT_UNIT:
                    return shared, shared.view(0, size)
        shared = SharedGpu(device, size, audience=self._notices)
        return shared, shared.view(0, size)

    def lend(self, shared: SharedGpu, shares: dict[Any, Any]) -> int:
        """The id of its first byte, or 0. The peer frees each id that it is sent.

        `shares` lasts for one message. The first of its ids keeps the slab for the others.
        """
        if shared not in shares:
            slab = shares[shared] = self._lend_first(shared)
        elif (slab := shares[shared]) is not None:
            slab.blocks.append(None)
        return 0 if slab is None else slab.number << SEGMENT_SHIFT | ON_GPU

    @on_gpu_thread
    def _lend_first(self, shared: SharedGpu) -> _Slab | None:
        with self._lock:
            known = (s for s in self._slabs.values() if s.shared is shared and not s.dropped)
            slab = next(known, None)
            if slab is None and len(self._slabs) < MAX_SLABS:
                slab = self._announce(shared.segment, shared)
            if slab is not None:
                slab.blocks.append(None)
                slab.used = True
            return slab

    def give_back(self, block: int) -> None:
        """On any thread. An interrupt can lose the block, but never free it twice."""
        if block & ON_GPU:
            if (slab := self._slabs.get(block >> SEGMENT_SHIFT)) and slab.shared:
                del slab.blocks[-1:]
        elif (entry := self._blocks.pop(block, None)) is not None:
            self._returned.append(entry)
            self.last_return = object()
            self.returns.notify_all()
        self.enlist()

    def tend(self, now: float) -> bool:
        with self._lock:
            self._reclaim()
            if now >= self._period_end:
                self._period_end = now + IDLE_PERIOD
                self._drop_empty(even_if_used=False)
            for slab in self._slabs.values():
                # Only a loan's memory is lent again, so a version that a store has let go is dead.
                is_loan = slab.segment.audience is self._notices
                if slab.shared and not (is_loan or slab.shared.views):
                    self._drop_if_empty(slab)
            return any(not slab.blocks and not slab.dropped for slab in self._slabs.values())

    def _drop_empty(self, even_if_used: bool) -> None:
        for slab in self._slabs.values():
            if even_if_used or not slab.used:
                self._drop_if_empty(slab)
            slab.used = False

    def _drop_if_empty(self, slab: _Slab) -> None:
        if not slab.blocks and not slab.dropped:
            slab.dropped = True
            self._notices.send(gpu=pb.GpuNotice(dropped=slab.number))

    def closed_by_peer(self, number: int) -> None:
        """That answers a drop, or the peer is leaving."""
        if number in self._slabs:
            STEWARD.soon(lambda: self._forget(number))

    def _forget(self, number: int) -> None:
        with self._lock:
            self._reclaim()
            slab = self._slabs.get(number)
            if slab is None or slab.blocks:
                return
            del self._slabs[number]
        if slab.shared is None:
            in_background(free_segment, slab.segment)

    def close(self) -> None:
        """The peer has closed every slab, or is dead."""
        if self._slabs:
            self._free_all()

    @on_gpu_thread
    def _free_all(self) -> None:
        with self._lock:
            slabs, self._slabs, self._blocks = self._slabs, {}, {}
        for slab in slabs.values():
            if slab.shared is None:
                free_segment(slab.segment)
