"""Parts that go from GPU to GPU, a window at a time.

After its frame and body, such a message has frames that each name one block of the sender's
pool. The receiver copies the block out and releases it, so any value fits through a small pool.
The parts cross largest first, which is how the receiver's pool lays them out.
"""

from collections import deque
from collections.abc import Callable, Sequence

import numpy as np

from ...protos import tensorwire_pb2 as pb
from ..deadline import Deadline
from ..dtypes import Array
from ..errors import Error, InvalidArgumentError
from ..interrupts import raise_if_interrupt
from ..message import Message, Part, Unsent
from ..usage import FALLBACKS
from ..view import View
from .copies import Piece, assign, streams
from .exports import Exports
from .imports import Imports
from .pool import MAX_SHARED_SEGMENT, largest_first, padded
from .staging import GpuPart
from .threads import on_gpu_thread

WINDOW = MAX_SHARED_SEGMENT
_AHEAD = 4 * WINDOW  # How far one link may run ahead of its reader.


class Shipment(Unsent):
    """A window joins `_windows` once it is filled, and only then do its pieces leave `_pieces`."""

    def __init__(self, parts: Sequence[GpuPart], exports: Exports, link: object) -> None:
        super().__init__(sum(part.size for part in parts))
        ordered = largest_first(parts, lambda part: part.size)
        self._pieces = deque(piece for part in ordered for piece in part.slices(WINDOW))
        self._windows: deque[tuple[int, Message]] = deque()
        self._exports = exports
        self._link = link

    @on_gpu_thread
    def stage(self) -> None:
        """Copy as much into the pool as fits without waiting."""
        with self.lock:
            self._fill()

    def send(self, send: Callable[[Message], None], deadline: Deadline) -> None:
        exports = self._exports
        while True:
            is_last = not self._pieces
            self._send_filled(send)
            self.check()
            if is_last:
                return
            seen = exports.last_return
            if not self._advance():
                has_changed = lambda: exports.last_return is not seen  # noqa: B023, E731
                exports.returns.wait(has_changed, deadline.check())

    def _send_filled(self, send: Callable[[Message], None]) -> None:
        while True:
            try:
                block, window = self._windows.popleft()
            except IndexError:
                return
            try:
                send(window)
            except Error as error:
                raise_if_interrupt(error)  # Then the window may have gone out whole.
                self._exports.give_back(block)
                raise

    @on_gpu_thread
    def _advance(self) -> bool:
        """False if the receiver must first release a window."""
        with self.lock:
            held = self._exports.held_by(self._link)
            # With none of the pool in our own hands, waiting would be for another call.
            if self._pieces and not self._fill() and not held:
                self._spill()
            return bool(self._windows or not self._pieces)

    def _fill(self) -> bool:
        """Fill all the windows that there is room for, and wait for them together."""
        exports, waiting = self._exports, deque(self._pieces)
        filled: list[tuple[int, list[int]]] = []
        try:
            with streams() as stream_on:
                while waiting:
                    gpu, pieces, size = _next_window(waiting)
                    if exports.held_by(self._link) + size > _AHEAD:
                        break
                    if (taken := exports.take(gpu, size, self._link)) is None:
                        break
                    filled.append((taken[0], [piece.array.nbytes for piece, _ in pieces]))
                    stream_on(gpu).gather(taken[1], pieces)
        except BaseException:
            for block, _ in filled:
                exports.give_back(block)
            raise
        for block, sizes in filled:
            frame = pb.Frame(window=pb.Window(block=block, sizes=sizes))
            self._add(block, Message(frame.SerializeToString()), sizes)
        return bool(filled)

    def _spill(self) -> None:
        """Send the next piece through the host."""
        FALLBACKS["cuda-ipc", "no_room"] += 1
        piece = self._pieces[0]
        size = piece.array.nbytes
        host = View(np.empty(piece.array.shape, piece.array.dtype), piece.dtype)
        assign(host, piece)
        head = pb.Frame(window=pb.Window(sizes=[size]), parts=[pb.Part(size=size)])
        message = Message(head.SerializeToString(), b"", [Part(size, [(0, host.array)])], size)
        self._add(0, message, [size])

    def _add(self, block: int, window: Message, sizes: list[int]) -> None:
        self._windows.append((block, window))
        for size in sizes:
            self._pieces.popleft()
            self.remaining -= size

    @on_gpu_thread
    def _copy_rest(self) -> None:
        while self._pieces:
            if not self._fill():
                self._spill()

    def _forget(self) -> None:
        self._pieces.clear()
        while self._windows:
            self._exports.give_back(self._windows.popleft()[0])


def _next_window(waiting: deque[View]) -> tuple[int, list[Piece], int]:
    """Takes the pieces for one window. Gives their GPU, their places and the window's size."""
    gpu, pieces, size = waiting[0].device.index, [], 0
    while waiting and waiting[0].device.index == gpu and size + waiting[0].array.nbytes <= WINDOW:
        pieces.append((piece := waiting.popleft(), size))
        size += padded(piece.array.nbytes)
    return gpu or 0, pieces, size


class Landing:
    """Fills flat byte views from the windows of one message."""

    def __init__(self, targets: Sequence[View], imports: Imports) -> None:
        self.targets = deque(largest_first(targets, lambda target: target.array.nbytes))
        self._imports = imports
        self._done = 0  # Of the first target.

    def _next(self, size: int) -> View:
        if not self.targets or not 0 < size <= self.targets[0].array.nbytes - self._done:
            raise InvalidArgumentError("a window does not fit the parts of its frame")
        target, start = self.targets[0], self._done
        self._done += size
        if self._done == target.array.nbytes:
            self.targets.popleft()
            self._done = 0
            if not start:
                return target
        return target.but(target.array[start : start + size], target.dtype)

    def from_pool(self, window: pb.Window) -> None:
        self._imports.copy_out(window.block, [self._next(size) for size in window.sizes[:] or [0]])

    def from_host(self, data: Array) -> None:
        target = self._next(len(data))
        assign(target, View(np.asarray(data), target.dtype))
