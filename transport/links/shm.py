"""The link of the shm lane: frames on a Unix socket, and their parts in shared memory."""

import socket
from array import array
from itertools import compress
from typing import Any

from ..deadline import NEVER, Deadline
from ..dtypes import Array
from ..errors import Error, InvalidArgumentError
from ..form import Form
from ..gpu.copies import GpuPart
from ..gpu.windows import WINDOW, Landing, Shipment
from ..head import Head
from ..limits import QUICK_COPY, KiB, MiB
from ..memory.block import OFFSET_MASK, SEGMENT_SHIFT, Budget
from ..memory.copying import Copy, copy_all
from ..memory.private import PRIVATE
from ..message import Body, Message, Part
from ..usage import FALLBACKS
from ..view import View
from .link import BY_CUDA_IPC
from .session import Session
from .sockets import SocketLink

# A receiver that sends no frames of its own reports freed blocks after taking this many bytes.
_REPORT_AFTER = 4 * MiB
# A socket holds about 200 KiB, so with this ratio a stream runs at most 50 MiB ahead.
_BALLAST_RATIO = 256
_BALLAST = memoryview(bytes(512 * KiB))


class ShmLink(SocketLink):
    """Once a header is written whole, its blocks and reports are the receiver's to deal with.

    That holds even if the receiver has lost interest: `close` reads what is left.

    A frame's notes are uint64s: its ballast, then a block, 0 or BY_CUDA_IPC for each part, then
    blocks reported free. Ballast is bytes to skip after the body. It stands in for shared bytes
    in the socket's buffer, so that a stream's back-pressure counts those too.
    """

    lane = "shm"

    def __init__(self, sock: socket.socket, session: Session) -> None:
        session.attach()
        super().__init__(sock)
        self._session = session
        self._inbound = session.inbound
        self._outbound = session.outbound
        self._taken = 0  # Shared bytes received since the last report.
        self._answering = True  # Nothing has been sent since the last frame came.

    def stage(self, message: Message, deadline: Deadline, on_host: bool = False) -> None:
        if not message.parts:
            return
        take, total = self._outbound.take, message.nbytes
        blocks: list[int] = []
        copies: list[Copy] = []
        streamed: list[Part] = []
        shipped: list[GpuPart] = []
        shared = 0
        try:
            for part in message.parts:
                if type(part) is GpuPart:
                    direct = not on_host and not self._session.ipc.why_not(part.device, deadline)
                    blocks.append(BY_CUDA_IPC if direct else 0)
                    if not (direct or on_host):
                        FALLBACKS["cuda-ipc", "unproven"] += 1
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
                message.shipment = Shipment(shipped, self._session.ipc.exports, self)
                message.shipment.stage()
        except BaseException:
            if message.shipment is not None:
                message.shipment.finish()
            self._outbound.give_back(blocks)
            raise
        if not self._answering:
            message.ballast = min(shared // _BALLAST_RATIO, len(_BALLAST))
        message.blocks, message.parts = blocks, ()
        if streamed:
            message.body = Body(streamed)

    def _try_stage(self, message: Message) -> bool:
        if not message.parts:
            return True
        if message.nbytes > QUICK_COPY or GpuPart in map(type, message.parts):
            return False
        trial = message.copy()
        self.stage(trial, NEVER)
        if trial.body is not None:
            self._outbound.give_back(trial.blocks)
            return False
        message.parts, message.blocks, message.ballast = (), trial.blocks, trial.ballast
        return True

    def is_light(self, head: Head, form: Form) -> bool:
        copied = not self._session.same_user and head.nbytes > QUICK_COPY
        return not copied and SocketLink.is_light(self, head, form)

    def send(self, message: Message, deadline: Deadline) -> None:
        try:
            SocketLink.send(self, message, deadline)
            self._answering = False
            self._taken = 0
            if message.ballast:
                self._write(_BALLAST[: message.ballast], deadline)
            if message.shipment is not None:
                watch = Deadline(deadline.at, lambda: self.hung_up() or deadline.is_over())
                message.shipment.send(lambda window: self.send(window, deadline), watch)
        finally:
            if message.shipment is not None:
                message.shipment.finish()

    def _send_header(self, message: Message, deadline: Deadline, notes: bytes = b"") -> None:
        inbound = self._inbound
        freed = inbound.collect() if inbound.released or inbound.reports else ()
        if freed or message.blocks:
            notes = array("Q", (message.ballast, *message.blocks, *freed)).tobytes()
        try:
            SocketLink._send_header(self, message, deadline, notes)
        except Error:
            self._outbound.give_back(message.blocks)
            inbound.restore(freed)
            raise

    def recv(self, deadline: Deadline) -> Head:
        if self._taken > _REPORT_AFTER:
            self._taken = 0
            self._inbound.flush()
        head = SocketLink.recv(self, deadline)
        while head.kind == "window":  # Of a frame that was refused.
            self._session.ipc.imports.release(head.frame.window.block)
            head = SocketLink.recv(self, deadline)
        self._answering = True
        return head

    def _read_notes(self, head: Head, notes: bytes) -> None:
        end = 1 + len(head.sizes)
        if len(notes) % 8 or len(notes) < 8 * end:
            raise InvalidArgumentError("a frame must name one block for each of its parts")
        words = array("Q", notes)
        blocks = words[1:end]
        self._blocks.extend(blocks)
        self._owed += words[0] - sum(compress(head.sizes, blocks))
        if len(words) > end:
            self._outbound.give_back(words[end:])

    def _adopt(self, size: int, total: int, budget: Budget | None) -> Array:
        block, same_user = self._blocks[0], self._session.same_user
        self._learn_of(block)
        shared = self._inbound.adopt(block, size, budget if same_user else None)
        self._blocks.popleft()
        self._taken += size
        if same_user or budget is None:
            return shared
        copy = PRIVATE.allocate(size, total, budget)
        copy_all([(copy, shared)], size)
        return copy

    def _read_windows(self, targets: list[View], deadline: Deadline) -> None:
        imports = self._session.ipc.imports
        landing = Landing(targets, imports)
        while landing.targets:
            head = SocketLink.recv(self, deadline)
            window = head.frame.window
            if head.kind != "window" or len(head.sizes) != (not window.block):
                self.abort()
                raise InvalidArgumentError("a frame came before the last one's windows")
            if window.block:
                try:
                    if not imports.has(window.block >> SEGMENT_SHIFT):
                        self._session.read_notices()
                    landing.from_pool(window)
                finally:
                    imports.release(window.block)
            else:
                parts: list[Any] = [b""]
                self._claim(head, parts, {}, Budget(WINDOW), deadline)
                landing.from_host(parts[1])

    def _learn_of(self, block: int) -> None:
        if not self._inbound.knows(block):
            self._session.read_notices()  # Its segment was announced before the frame was sent.

    def discard(self) -> None:
        while self._blocks:
            if (block := self._blocks.popleft()) > BY_CUDA_IPC:
                self._learn_of(block)
                self._inbound.refuse(block)

    def close(self) -> None:
        if self.sock.fileno() < 0:
            return
        self.abort()  # From here on the peer's writes fail, and no read waits.
        try:
            while True:
                self.recv(NEVER)
        except Error:
            self.discard()
        finally:
            self.sock.close()
            self._session.detach()
