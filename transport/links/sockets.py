"""Frames on a stream socket: four uint32 lengths, then head, tail, notes, inline and body.

Notes are a lane's own business.
"""

import fcntl
import select
import socket
import struct
import termios
from array import array
from functools import partial
from typing import Any

from .. import forks
from ..deadline import Deadline
from ..errors import InvalidArgumentError, ResourceExhaustedError, UnavailableError
from ..form import Form
from ..head import Head, read_head
from ..interrupts import locked, raise_if_interrupt
from ..limits import MAX_HEADER, QUICK_COPY, MiB, format_size
from ..message import Body, Message, Part
from .link import Link
from .silence import Silence
from .waiting import Waiter

_LENGTHS = struct.Struct("<IIII")
_PREFIX = _LENGTHS.size
_READ_AHEAD = 1 << 16
_SEND_AT_ONCE = 4 * MiB
_ALWAYS_FITS = 4096
_NO_SIGPIPE = getattr(socket, "MSG_NOSIGNAL", 0)
# POLLRDHUP sees the peer's close behind unread data. Only Linux has it.
_HANG_UP = getattr(select, "POLLRDHUP", 0) | select.POLLHUP


def lost(error: OSError | None = None) -> UnavailableError:
    if error is not None:
        raise_if_interrupt(error)
    return UnavailableError(f"the connection was lost ({error or 'closed by the peer'})")


def _shut_down(sock: socket.socket, how: int) -> None:
    try:
        # Under the lock, another thread cannot close the descriptor and have it reused first.
        locked(forks.LOCK, sock.shutdown, how)
    except OSError as error:
        raise_if_interrupt(error)


class SocketLink(Link):
    def __init__(self, sock: socket.socket) -> None:
        super().__init__()
        self.sock = sock
        self._buffer = b""
        self.silence = Silence(partial(_shut_down, sock, socket.SHUT_RDWR))
        self._readable = Waiter(sock, select.POLLIN, self.silence)
        self._writable = Waiter(sock, select.POLLOUT, self.silence)

    def send(self, message: Message, deadline: Deadline) -> None:
        if message.parts:
            self.stage(message, deadline)
        try:
            self._send_header(message, deadline)
            if message.body is not None:
                self._send_body(message.body, deadline)
            if message.shipment is not None:
                self._ship(message.shipment, deadline)
        finally:
            if message.body is not None:
                message.body.finish()
            if message.shipment is not None:
                message.shipment.finish()

    def _ship(self, shipment: Any, deadline: Deadline) -> None:
        def is_over() -> bool:
            self.silence.check()  # This wait is for the peer too, though not on the socket.
            return self.hung_up() or deadline.is_over()

        watch = Deadline(deadline.at, is_over)
        shipment.send(lambda window: self.send(window, deadline), watch)

    def try_send(self, message: Message, deadline: Deadline) -> bool:
        size = len(message.head) + len(message.tail) + len(message.inline)
        if not (self._takes_at_once(size) and self._try_stage(message, size)):
            return False
        self.send(message, deadline)
        return True

    def _takes_at_once(self, size: int) -> bool:
        """A socket that polls as writable has a third of its buffer free."""
        if size > _ALWAYS_FITS and (
            size > QUICK_COPY
            or size > self.sock.getsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF) * 0.3
        ):
            return False
        return bool(self._writable.poll(0))

    def _try_stage(self, message: Message, header_size: int) -> bool:
        """Whether the parts can be staged, and their body sent, quickly and without blocking."""
        parts = message.parts
        return not parts or (
            all(type(part) is Part for part in parts)
            and self._takes_at_once(header_size + sum(part.size for part in parts))
        )

    def _send_header(self, message: Message, deadline: Deadline, notes: bytes = b"") -> None:
        head, tail, inline = message.head, message.tail, message.inline
        lengths = _LENGTHS.pack(len(head), len(tail), len(notes), len(inline))
        data: bytes | memoryview = b"".join((lengths, head, tail, notes, inline))
        while True:
            try:
                sent = self.sock.send(data, _NO_SIGPIPE)
                if sent == len(data):
                    return
                data = memoryview(data)[sent:]
            except BlockingIOError:
                self._writable.wait(deadline)
            except OSError as error:
                raise lost(error) from None

    def _send_body(self, body: Body, deadline: Deadline) -> None:
        while body.remaining:
            try:
                with body.lock:
                    body.consume(self.sock.sendmsg(body.peek(_SEND_AT_ONCE), (), _NO_SIGPIPE))
                if body.remaining:
                    deadline.check()
            except BlockingIOError:
                self._writable.wait(deadline)
            except OSError as error:
                raise lost(error) from None

    def wait(self, deadline: Deadline) -> None:
        if self._owed:
            self._skip(deadline)
        if not self._buffer:
            self._buffer = self._read(_READ_AHEAD, deadline, False)

    def spin(self) -> None:
        """Poll briefly for the next frame, if that has been paying."""
        self._readable.spin()

    def has_news(self) -> bool:
        """Whether `recv` would find the start of a frame, or a fault. It never blocks."""
        if not self._buffer:
            try:
                self._buffer = self.sock.recv(_READ_AHEAD)
                self.silence.since = 0.0
            except BlockingIOError:
                return self._is_silent()
            except OSError as error:
                raise_if_interrupt(error)
        return True

    def _is_silent(self) -> bool:
        try:
            self.silence.check()
        except UnavailableError as error:
            raise_if_interrupt(error)
            return True
        return False

    def has_header(self) -> bool:
        """Whether `recv` has all that it needs."""
        data = self._buffer
        if self._owed or self._blocks or len(data) < _PREFIX:
            return False
        return len(data) >= _PREFIX + int(sum(_LENGTHS.unpack_from(data)))

    def is_light(self, head: Head, form: Form) -> bool:
        """Whether `recv_value` for the last frame is short and cannot block."""
        return (
            (self._owed <= len(self._buffer) or self._body_comes_at_once())
            and (form.device is None or form.device == "cpu")
            and form.into is None
            and not (self._repeats and self.tail)
            and head.is_light()
        )

    def _body_comes_at_once(self) -> bool:
        missing = self._owed - len(self._buffer)
        if missing > QUICK_COPY or type(self.sock) is not socket.socket:  # TLS has its own buffer.
            return False
        queued = array("i", [0])

        def has_come(_: int) -> bool:
            fcntl.ioctl(self.sock, termios.FIONREAD, queued)
            return queued[0] >= missing

        return has_come(0) or self._readable.spin(has_come)

    def recv(self, deadline: Deadline) -> Head:
        if self._owed or self._blocks:
            self._skip(deadline)
        data = self._buffer
        while len(data) < _PREFIX:
            self._buffer = data = data + self._read(_READ_AHEAD, deadline, bool(data))
        head_size, tail_size, notes_size, inline_size = _LENGTHS.unpack_from(data)
        tail_at = _PREFIX + head_size
        notes_at = tail_at + tail_size
        inline_at = notes_at + notes_size
        end = inline_at + inline_size
        if len(data) < end:
            data = self._read_long_header(end, deadline)
        self._buffer = data[end:]
        self._inline = data[inline_at:end]
        head = read_head(data[_PREFIX:tail_at])
        self._owed = head.nbytes
        if notes_size:
            self._read_notes(head, data[notes_at:inline_at])
        self.tail = None
        if tail_size:
            self._read_tail(head, data[tail_at:notes_at])
        return head

    def _read_notes(self, head: Head, notes: bytes) -> None:
        raise InvalidArgumentError(f"a frame names shared memory on the {self.lane} lane")

    def _read_long_header(self, end: int, deadline: Deadline) -> bytes:
        if end > MAX_HEADER:
            raise ResourceExhaustedError(
                f"a header of {format_size(end)} is over the limit of {format_size(MAX_HEADER)}"
            )
        pieces, have = [self._buffer], len(self._buffer)
        try:
            while have < end:
                pieces.append(self._read(min(end - have, MiB), deadline, True))
                have += len(pieces[-1])
        finally:
            self._buffer = b"".join(pieces)
        return self._buffer

    def _read(self, limit: int, deadline: Deadline, in_frame: bool) -> bytes:
        while True:
            if not self._readable.spin():
                self._readable.sleep(deadline, in_frame)
            try:
                data = self.sock.recv(limit)
            except BlockingIOError:
                continue
            except OSError as error:
                raise lost(error) from None
            if not data:
                raise UnavailableError(self.silence.fault) if self.silence.fault else lost()
            return data

    def _read_into(self, target: memoryview, deadline: Deadline) -> None:
        size = len(target)
        if done := min(len(self._buffer), size):
            target[:done] = memoryview(self._buffer)[:done]
            self._buffer = self._buffer[done:]
            self._owed -= done
        while done < size:
            try:
                count = self.sock.recv_into(target[done:])
            except BlockingIOError:
                deadline.check()  # The wait does not, if a byte trickles in before it times out.
                self._readable.wait(deadline, True)
                continue
            except OSError as error:
                raise lost(error) from None
            if not count:
                raise lost()
            done += count
            self._owed -= count
            if size - done > _SEND_AT_ONCE and deadline.remaining() == 0:
                deadline.check()

    def hung_up(self) -> bool:
        poller = select.poll()
        try:
            poller.register(self.sock, _HANG_UP)
        except ValueError:  # Closed.
            return True
        return bool(poller.poll(0))

    def abort(self, how: int = socket.SHUT_RDWR) -> None:
        _shut_down(self.sock, how)

    def close(self) -> None:
        self.abort()
        locked(forks.LOCK, self.sock.close)
