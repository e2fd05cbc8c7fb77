"""Parts that go from GPU to GPU, a window at a time.

After its frame and body, such a message has frames that each name one block of the sender's
pool. The receiver copies the block out and releases it, so any value fits through a small pool.
"""

import itertools
from collections import deque
from collections.abc import Callable, Sequence

import numpy as np

from ...protos import tensorwire_pb2 as pb
from ..deadline import Deadline
from ..dlpack import Memory
from ..dtypes import Array
from ..errors import Error, InvalidArgumentError
from ..limits import MiB
from ..message import Message, Part, Unsent
from ..usage import FALLBACKS
from ..view import View, address
from .copies import GpuPart, Stream, assign, wait_for
from .exports import GPU_ALIGNMENT, Exports
from .imports import Imports

WINDOW = 32 * MiB
_AHEAD = 4 * WINDOW  # How far one link may run ahead of its reader.


class Shipment(Unsent):
    def __init__(self, parts: Sequence[GpuPart], exports: Exports, link: object) -> None:
        super().__init__(sum(part.size for part in parts))
        self._pieces = deque(piece for part in parts for piece in part.slices(WINDOW))
        self._windows: deque[tuple[int, Message]] = deque()
        self._exports = exports
        self._link = link

    def stage(self) -> None:
        """Copy as much into the pool as fits without waiting."""
        with self.lock:
            while self._pieces and self._fill():
                pass

    def send(self, send: Callable[[Message], None], deadline: Deadline) -> None:
        exports = self._exports
        while True:
            with self.lock:
                self.check()
                if not self._windows and not self._pieces:
                    return
                held = exports.held_by(self._link)
                # With none of the pool in our own hands, waiting would be for another call.
                if not self._windows and not self._fill() and not held:
                    self._spill()
            if self._windows:
                block, window = self._windows.popleft()
                try:
                    send(window)
                except Error:
                    exports.give_back(block)
                    raise
                continue
            with exports.changed:
                if exports.held_by(self._link) == held:
                    exports.changed.wait(deadline.check())

    def _fill(self) -> bool:
        device, offsets, size = self._pieces[0].device, [], 0
        for piece in self._pieces:
            if piece.device != device or size + piece.array.nbytes > WINDOW:
                break
            offsets.append(size)
            size += piece.array.nbytes + -piece.array.nbytes % GPU_ALIGNMENT
        if self._exports.held_by(self._link) + size > _AHEAD:
            return False
        index = device.index or 0
        if (taken := self._exports.take(index, size, self._link)) is None:
            return False
        block, pointer = taken
        pieces = list(itertools.islice(self._pieces, len(offsets)))
        window = pb.Window(block=block, sizes=[piece.array.nbytes for piece in pieces])
        self._windows.append((block, Message(pb.Frame(window=window).SerializeToString())))
        events = {id(event): event for piece in pieces for event in piece.ready}
        with Stream(index, events.values()) as stream:
            for piece, offset, nbytes in zip(pieces, offsets, window.sizes[:], strict=True):
                if piece.array.flags.c_contiguous:
                    stream.copy(pointer + offset, address(piece.array), nbytes)
                else:
                    layout = pointer + offset, piece.array.shape, None, piece.dtype, device
                    stream.pack(View.of(Memory(*layout, False, None)), piece)
                self._pieces.popleft()
                self.remaining -= nbytes
        return True

    def _spill(self) -> None:
        """Send the next piece through the host."""
        FALLBACKS["cuda-ipc", "no_room"] += 1
        piece = self._pieces.popleft()
        size = piece.array.nbytes
        host = View(np.empty(piece.array.shape, piece.array.dtype), piece.dtype)
        with Stream(piece.device.index or 0, piece.ready) as stream:
            stream.pack(host, piece)
        head = pb.Frame(window=pb.Window(sizes=[size]), parts=[pb.Part(size=size)])
        message = Message(head.SerializeToString(), b"", [Part(size, [(0, host.array)])], size)
        self._windows.append((0, message))
        self.remaining -= size

    def _copy_rest(self) -> None:
        while self._pieces:
            if not self._fill():
                self._spill()

    def _forget(self) -> None:
        self._pieces.clear()
        while self._windows:
            self._exports.give_back(self._windows.popleft()[0])


class Landing:
    """Fills flat byte views, in order, from the windows of one message."""

    def __init__(self, targets: Sequence[View], imports: Imports) -> None:
        self.targets = deque(targets)
        self._imports = imports
        self._done = 0  # Of the first target.
        wait_for({id(event): event for view in targets for event in view.ready}.values())

    def _next(self, size: int) -> View:
        if not self.targets or not 0 < size <= self.targets[0].array.nbytes - self._done:
            raise InvalidArgumentError("a window does not fit the parts of its frame")
        target, start = self.targets[0], self._done
        self._done += size
        if self._done == target.array.nbytes:
            self.targets.popleft()
            self._done = 0
        return View(target.array[start : start + size], target.dtype, target.device)

    def from_pool(self, window: pb.Window) -> None:
        # The views in `pieces` keep the memory alive until the copies are done.
        pieces = [self._next(size) for size in window.sizes[:] or [0]]
        self._imports.copy_out(window.block, [(address(p.array), p.array.nbytes) for p in pieces])

    def from_host(self, data: Array) -> None:
        target = self._next(len(data))
        assign(target, View(np.asarray(data), target.dtype))
