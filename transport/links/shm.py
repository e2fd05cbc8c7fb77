"""The link of the shm lane: frames on a Unix socket, and their parts in shared memory."""

import socket

from ...protos import tensorwire_pb2 as pb
from ..deadline import NEVER, Deadline
from ..dtypes import Array
from ..errors import Error
from ..limits import KiB, MiB
from ..memory.block import OFFSET_MASK, Budget
from ..memory.copying import Copy, copy_all
from ..memory.private import PRIVATE
from ..message import Body, Message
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
    """

    lane = "shm"

    def __init__(self, sock: socket.socket, session: Session) -> None:
        session.attach()
        super().__init__(sock)
        self._session = session
        self._inbound = session.inbound
        self._taken = 0  # Shared bytes received since the last report.
        self._in_a_row = 0  # Frames sent since the last one was received.

    def stage(self, message: Message) -> None:
        if not message.parts:
            return
        message.tail = tail = pb.Frame()
        take = self._session.outbound.take
        copies: list[Copy] = []
        streamed = []
        shared = 0
        try:
            for part in message.parts:
                entry = tail.parts.add()
                entry.size = part.size
                if taken := take(part.size, message.nbytes):
                    entry.block, buffer = taken
                    copies += part.copies(buffer, taken[0] & OFFSET_MASK)
                    shared += part.size
                else:
                    streamed.append(part)
            copy_all(copies, shared)
        except BaseException:
            self._take_back(tail)
            raise
        if self._in_a_row:
            tail.ballast = min(shared // _BALLAST_RATIO, len(_BALLAST))
        message.body, message.parts = Body(streamed) if streamed else None, ()

    def send(self, message: Message, deadline: Deadline) -> None:
        super().send(message, deadline)
        self._in_a_row += 1
        if message.tail is not None and (ballast := message.tail.ballast):
            self._write(_BALLAST[:ballast], deadline)

    def _send_header(self, message: Message, deadline: Deadline) -> None:
        inbound, tail = self._inbound, message.tail
        if inbound.released or inbound.reports:
            if tail is None:
                message.tail = tail = pb.Frame()
            tail.freed.extend(inbound.collect())
        self._taken = 0
        try:
            super()._send_header(message, deadline)
        except Error:
            if tail is not None:
                self._take_back(tail)
            raise

    def _take_back(self, tail: pb.Frame) -> None:
        self._session.outbound.give_back(part.block for part in tail.parts)
        self._inbound.restore(tail.freed[:])

    def recv(self, deadline: Deadline) -> pb.Frame:
        if self._taken > _REPORT_AFTER:
            self._taken = 0
            self._inbound.flush()
        frame = super().recv(deadline)
        self._in_a_row = 0
        if freed := frame.freed[:]:
            self._session.outbound.give_back(freed)
        return frame

    def _adopt(self, part: pb.Part, total: int, budget: Budget) -> Array:
        block, size = part.block, part.size
        self._learn_of(block)
        self._taken += size
        if self._session.same_user:
            return self._inbound.adopt(block, size, budget)
        shared = self._inbound.adopt(block, size, None)
        part.block = 0  # Adopted: it must not be refused as well, if the copy fails.
        copy = PRIVATE.allocate(size, total, budget)
        copy_all([(copy, shared)], size)
        return copy

    def _learn_of(self, block: int) -> None:
        if not self._inbound.knows(block):
            self._session.read_notices()  # Its segment was announced before the frame was sent.

    def discard(self) -> None:
        while self._unclaimed:
            if block := self._unclaimed.popleft().block:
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
