"""The link of the shm lane: frames on a Unix socket, and their parts in shared memory."""

import socket
from array import array
from collections.abc import Container
from itertools import compress
from typing import Any

from ..deadline import NEVER, Deadline
from ..dtypes import Array
from ..errors import Error, InvalidArgumentError
from ..gpu.events import wait_for
from ..gpu.staging import GpuPart, in_runs
from ..gpu.windows import WINDOW, Landing, Shipment
from ..head import Head
from ..interrupts import raise_if_interrupt
from ..limits import QUICK_COPY, KiB, MiB
from ..memory.block import BORROWED, OFFSET_MASK, ON_GPU, SEGMENT_SHIFT
from ..memory.budget import Budget
from ..memory.copying import Copy, copy_all
from ..message import Body, Message, Part
from ..placement import Placement
from ..resident import lent_by
from ..usage import FALLBACKS
from ..view import View
from .link import BY_CUDA_IPC
from .session import Session
from .sockets import SocketLink

# A receiver that sends no frames of its own reports freed blocks after taking this many bytes.
_REPORT_AFTER = 4 * MiB
# A socket holds about 200 KiB, so with this ratio a stream runs at most 50 MiB ahead.
_BALLAST_RATIO = 256
_MAX_BALLAST = 512 * KiB


class ShmLink(SocketLink):
    """Once a header is written whole, its blocks and reports are the receiver's to deal with.

    That holds even if the receiver has lost interest: `close` reads what is left.

    A frame's notes are uint64s: a block, 0 or BY_CUDA_IPC for each part, then blocks reported
    free. The inline bytes of a stream's item end in ballast. It stands in for shared bytes in
    the socket's buffer, so that back-pressure counts those too.
    """

    lane = "shm"
    session: Session

    def __init__(self, sock: socket.socket, session: Session) -> None:
        session.attach(sock)
        super().__init__(sock)
        self.session = session
        self._inbound = session.inbound
        self._outbound = session.outbound
        self._borrowed = session.borrowed
        self._taken = 0  # Shared bytes received since the last report.
        self._moved = 0  # Counts what has come other than through the socket.

    def stage(self, message: Message, deadline: Deadline, on_host: bool = False) -> None:
        if not message.parts:
            return
        take, total = self._outbound.take, message.nbytes
        blocks: list[int] = []
        copies: list[Copy] = []
        streamed: list[Part] = []
        shipped: list[GpuPart] = []
        shares: dict[Any, int] = {}
        shared = 0
        try:
            for part in message.parts:
                on_gpu = type(part) is GpuPart
                direct = not on_gpu or (not on_host and self._has_cuda_ipc(part, deadline))
                if direct and part.home is not None and (block := self._share(part, shares)):
                    blocks.append(block)
                elif isinstance(part, GpuPart):
                    blocks.append(BY_CUDA_IPC if direct else 0)
                    (shipped if direct else streamed).append(part)
                elif taken := take(part.size, total):
                    blocks.append(taken[0])
                    copies += part.copies(taken[1], taken[0] & OFFSET_MASK)
                    shared += part.size
                else:
                    FALLBACKS["shm", "no_room"] += 1
                    blocks.append(0)
                    streamed.append(part)
            copy_all(copies, shared)
            if shipped:
                message.shipment = Shipment(shipped, self.session.ipc.exports, self)
                message.shipment.stage()
        except BaseException:
            if message.shipment is not None:
                message.shipment.finish()
            self.session.take_back(blocks)
            raise
        if message.more:
            message.inline += bytes(min(total // _BALLAST_RATIO, _MAX_BALLAST))
        message.blocks, message.parts = blocks, ()
        if streamed:
            message.body = Body(in_runs(streamed))

    def _has_cuda_ipc(self, part: Any, deadline: Deadline) -> bool:
        if part.device in self.session.ipc.proved:
            return True
        if refused := self.session.ipc.why_not(part.device, deadline):
            FALLBACKS["cuda-ipc", "unproven"] += 1
        return not refused

    def _share(self, part: Part, shares: dict[Any, int]) -> int:
        if type(part) is GpuPart:
            wait_for(part.view.ready)  # The peer will not wait for our streams.
        self.session.shares_in_place = True
        return int(part.home.share(self.session, shares))

    def _try_stage(self, message: Message, header_size: int) -> bool:
        if not message.parts:
            return True
        copied = sum(part.size for part in message.parts if not lent_by(part.home, self.session))
        ballast = message.more and message.nbytes > QUICK_COPY
        if copied > QUICK_COPY or ballast or GpuPart in map(type, message.parts):
            return False
        trial = message.copy()
        self.stage(trial, NEVER)
        if trial.body is not None:
            self.session.take_back(trial.blocks)
            return False
        message.parts, message.blocks, message.inline = (), trial.blocks, trial.inline
        return True

    def _send_header(self, message: Message, deadline: Deadline, notes: bytes = b"") -> None:
        inbound = self._inbound
        freed = inbound.collect() if inbound.released or inbound.reports else ()
        if freed or message.blocks:
            notes = array("Q", (*message.blocks, *freed)).tobytes()
        if self._borrowed.released or self._borrowed.reports:
            self._borrowed.flush()
        self._taken = 0
        try:
            SocketLink._send_header(self, message, deadline, notes)
        except Error as error:
            raise_if_interrupt(error)  # Then the header may have gone out whole.
            self.session.take_back(message.blocks)
            inbound.restore(freed)
            raise

    def recv(self, deadline: Deadline) -> Head:
        if self._taken > _REPORT_AFTER:
            self._taken = 0
            self._inbound.flush()
        while (head := SocketLink.recv(self, deadline)).kind == "window":  # Of a refused frame.
            self.session.ipc.imports.release(head.frame.window.block)
        return head

    def _read_notes(self, head: Head, notes: bytes) -> None:
        count = len(head.sizes)
        if len(notes) % 8 or len(notes) < 8 * count:
            raise InvalidArgumentError("a frame must name one block for each of its parts")
        words = array("Q", notes)
        self._expect(words[:count])
        self._owed -= sum(compress(head.sizes, words))
        if len(words) > count:
            self.session.take_reports(words[count:])

    def _expect(self, blocks: "array[int]") -> None:
        self._blocks.extend(blocks)

    def position(self) -> int:
        return self._owed - self._moved

    def _borrow(self, size: int, part: int, placement: Placement | None) -> Array:
        block = self._blocks[0]
        if not block & BORROWED:
            return self._borrow_from_gpu(size, part, placement)
        self._learn_of(block)
        shared = self._borrowed.adopt(block, size, placement is not None and placement.only_reads)
        self._blocks.popleft()
        return shared

    def _lent_parts(self) -> Container[int]:
        return {part for part, block in enumerate(self._blocks, 1) if block & ON_GPU}

    def _borrow_from_gpu(self, size: int, part: int, placement: Placement | None) -> Array:
        block, imports = self._blocks[0], self.session.ipc.imports
        if not block & ON_GPU or placement is None:
            raise InvalidArgumentError("a part is unaligned, or in GPU memory without saying so")
        self._learn_of(block)
        goal, arrivals = placement.goal(placement.leaf_of(part)), placement.arrivals
        view, is_at_home = imports.adopt(block, size, goal, arrivals.readers)
        self._blocks.popleft()
        imports.release_with(view, block)
        arrivals.after_copies = imports.check_peer
        # A peer with another user id could change it later.
        placement.leave_on_gpu(part, view.device, is_at_home and self.session.same_user)
        return view.array

    def _adopt(self, size: int, total: int, budget: Budget | None) -> Array:
        block = self._blocks[0]
        self._learn_of(block)
        shared = self._inbound.adopt(block, size, budget)
        self._blocks.popleft()
        self._taken += size
        return shared

    def _read_windows(self, targets: list[View], deadline: Deadline) -> None:
        imports = self.session.ipc.imports
        landing = Landing(targets, imports)
        while landing.targets:
            head = SocketLink.recv(self, deadline)
            window = head.frame.window
            if head.kind != "window" or len(head.sizes) != (not window.block):
                self.abort()
                raise InvalidArgumentError("a frame came before the last one's windows")
            if window.block:
                try:
                    self._learn_of(window.block | ON_GPU)
                    landing.from_pool(window)
                finally:
                    imports.release(window.block)
                self._moved += sum(window.sizes)
            else:
                parts: list[Any] = [b""]
                self._claim(head, parts, None, Budget(WINDOW), deadline)
                landing.from_host(parts[1])
                self._moved += head.nbytes

    def _learn_of(self, block: int) -> None:
        """Its segment or slab was announced before the frame was sent."""
        if block & ON_GPU:
            known = self.session.ipc.imports.has(block >> SEGMENT_SHIFT)
        else:
            known = (self._borrowed if block & BORROWED else self._inbound).knows(block)
        if not known:
            self.session.read_notices()

    def discard(self) -> None:
        if self._blocks:
            self.session.read_notices()  # Their segments may not be known yet.
        while self._blocks:
            if (block := self._blocks.popleft()) > BY_CUDA_IPC:
                if block & ON_GPU:
                    self.session.ipc.imports.release(block)
                else:
                    (self._borrowed if block & BORROWED else self._inbound).refuse(block)

    def close(self) -> None:
        if self.sock.fileno() < 0:
            return
        self.abort()  # From here on the peer's writes fail, and no read waits.
        try:
            while True:
                self.recv(NEVER)
        except (Error, MemoryError) as error:
            raise_if_interrupt(error)
            self.discard()
        finally:
            self.drop()

    def drop(self) -> None:
        """What is left in it stays unread, so the session must end too."""
        SocketLink.close(self)
        self.session.detach(self.sock)
