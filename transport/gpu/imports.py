"""The GPU memory that one peer fills and this process copies out of, or uses in place."""

import contextlib
import os
import threading
from collections import defaultdict, deque
from collections.abc import Callable
from functools import partial

from ...protos import tensorwire_pb2 as pb
from ..device import Device, gpu_device
from ..errors import Error, InvalidArgumentError, UnavailableError, UnsupportedError
from ..finalizers import when_gone
from ..memory.block import FLAGS, OFFSET_MASK, SEGMENT_SHIFT
from ..memory.inbound import MAX_REPORTS
from ..memory.notices import Notices
from ..steward import STEWARD
from ..view import View
from . import cuda
from .copies import Piece, streams
from .devices import DEVICES
from .events import USER_STREAMS, Streams, current_streams
from .exports import MAX_SLABS
from .pool import GPU_ALIGNMENT, Owner, padded
from .quarantine import QUARANTINE
from .threads import in_background, on_gpu_thread

# By the GPU whose context has it open: a pointer and a size.
_Mappings = dict[int, tuple[int, int]]


class _Slab:
    """Whatever uses its memory keeps this alive. It is closed once this has gone."""

    def __init__(self, announced: pb.Slab) -> None:
        self.uuid, self.handle = announced.gpu, announced.handle
        self.mappings: _Mappings = {}
        self.readers: dict[int | None, int] = {}

    @property
    def device(self) -> int:
        if self.uuid not in DEVICES.uuids:
            raise UnsupportedError(DEVICES.why_none or "the sender's GPU is not visible")
        return DEVICES.uuids.index(self.uuid)

    def reader_for(self, target: int | None) -> int:
        """The GPU through which its bytes go to the GPU `target`, or to the host."""
        if target not in self.readers:
            self.readers[target] = DEVICES.reader_of(self.device, target)
        return self.readers[target]


class Imports:
    """A slab is opened once, on first use, because that takes a millisecond."""

    def __init__(self, notices: Notices) -> None:
        self._notices = notices
        self._slabs: dict[int, _Slab] = {}
        self._unclosed: set[int] = set()  # Those, and the slabs that are on their way out.
        self._opening = threading.Lock()
        self._freed: deque[int] = deque()
        self.closing = False
        self._on_closed: Callable[[], object] | None = None
        self._pid = os.getpid()

    def add(self, announced: pb.Slab) -> None:
        number = announced.number
        has_room = len(self._unclosed) < 2 * MAX_SLABS and not self.closing
        if has_room and number not in self._unclosed and len(announced.handle) == cuda.HANDLE_SIZE:
            slab = _Slab(announced)
            when_gone(slab, self._close_soon, number, slab.mappings)
            self._unclosed.add(number)
            self._slabs[number] = slab

    def has(self, number: int) -> bool:
        return number in self._slabs

    def _slab_of(self, block: int) -> _Slab:
        if (slab := self._slabs.get(block >> SEGMENT_SHIFT)) is None:
            raise InvalidArgumentError("a window names GPU memory that was never shared")
        return slab

    @on_gpu_thread
    def _open(self, slab: _Slab, reader: int, streams: Streams) -> tuple[int, int]:
        USER_STREAMS.add(reader, streams)
        with self._opening:
            if reader not in slab.mappings:
                slab.mappings[reader] = cuda.open_import(reader, slab.handle)
        return slab.mappings[reader]

    @on_gpu_thread
    def copy_out(self, block: int, targets: list[View]) -> None:
        """Fill flat tensors from the pieces of a block, and wait for them."""
        slab, end = self._slab_of(block), block & OFFSET_MASK
        by_reader: dict[int, list[Piece]] = defaultdict(list)
        for target in targets:
            by_reader[slab.reader_for(target.device.index)].append((target, end))
            end += padded(target.array.nbytes)
        with streams() as stream_on:
            for reader, pieces in by_reader.items():
                start, size = self._open(slab, reader, {})
                if end > size:
                    raise InvalidArgumentError("a window reaches past its slab of GPU memory")
                stream_on(reader).scatter(start, pieces)
        self.check_peer()

    def check_peer(self) -> None:
        """After reading its memory. CUDA does not say what that holds once its owner has died."""
        if self._notices.peer_is_gone():
            raise UnavailableError("the sender died while its GPU memory was being read")

    def adopt(self, block: int, size: int, goal: Device, readers: set[int]) -> tuple[View, bool]:
        """The peer's own memory, as a GPU that can copy it to `goal` sees it.

        Also says whether that GPU is the one that it is on. `readers` lasts for one message.
        """
        slab, offset = self._slab_of(block), block & OFFSET_MASK & ~FLAGS
        reader = slab.reader_for(goal.index)
        if reader not in slab.mappings or reader not in readers:
            self._open(slab, reader, current_streams(reader))
            readers.add(reader)
        start, limit = slab.mappings[reader]
        if offset + size > limit or offset % GPU_ALIGNMENT:
            raise InvalidArgumentError("a part reaches past its slab of GPU memory")
        return Owner(slab, start + offset, size).view(gpu_device(reader)), reader == slab.device

    def release_with(self, view: View, block: int) -> None:
        """Give the block back once a view from `adopt` has gone, and kernels are done with it."""
        owner = Owner.of_whole(view.array)
        assert owner is not None
        release = partial(self._release_later, block, owner.allocation)
        when_gone(owner, QUARANTINE.add, view.device.index, 0, release, True)

    def _release_later(self, block: int, slab: object) -> None:
        """Blocks that die together are reported together. The slab stayed open until now."""
        self._freed.append(block)
        if len(self._freed) == 1:
            STEWARD.soon(self._report)

    def _report(self) -> None:
        while count := min(len(self._freed), MAX_REPORTS):
            self._notices.send(freed=[self._freed.popleft() for _ in range(count)])

    def release(self, block: int) -> None:
        self._notices.send(gpu=pb.GpuNotice(freed=block))

    def drop(self, number: int) -> None:
        self._slabs.pop(number, None)

    def _close_soon(self, number: int, mappings: _Mappings) -> None:
        if self._pid == os.getpid():
            STEWARD.soon(partial(self._close_slab, number, mappings))

    def _close_slab(self, number: int, mappings: _Mappings) -> None:
        """On the steward's thread, which must not wait for CUDA."""
        if mappings:
            in_background(self._unmap, number, mappings)
            return
        self._report()
        self._notices.send(gpu=pb.GpuNotice(closed=number))
        self._unclosed.discard(number)
        if self._on_closed is not None and not self._unclosed:
            self._on_closed()

    def _unmap(self, number: int, mappings: _Mappings) -> None:
        for reader, (pointer, _) in mappings.items():
            with contextlib.suppress(Error):  # CUDA has failed, and nothing uses the memory again.
                cuda.close_import(reader, pointer)
        self._close_soon(number, {})

    def close(self, on_closed: Callable[[], object]) -> bool:
        """Whether every slab is closed. If not, the steward calls `on_closed` when that is so.

        A tensor that is used in place keeps its slab open, and so the session.
        """
        self.closing = True
        self._slabs.clear()
        # It refers to the session, so keeping it for longer would make a cycle.
        self._on_closed = on_closed if self._unclosed else None
        return self._on_closed is None
