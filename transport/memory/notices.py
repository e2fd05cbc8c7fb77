"""The control socket of a session, which carries segments and word of freed blocks."""

import contextlib
import errno
import os
import select
import socket
import sys
import threading
from collections import deque
from collections.abc import Callable
from typing import Any

from google.protobuf.message import DecodeError

from ...protos import tensorwire_pb2 as pb
from .. import forks
from ..errors import InvalidArgumentError
from ..interrupts import raise_if_interrupt
from ..limits import MiB
from ..shortage import is_shortage
from ..steward import Chore

_MAX_NOTICE = 1 << 16
_NOTICES_AT_ONCE = 1024  # More than a socket holds.
_MAX_UNSENT = 32 * MiB


class Notices(Chore):
    """Sending never blocks: what a stalled peer does not take waits here, in order.

    A peer that leaves too much waiting, or sends nonsense, is `dismissed`: it has finished.
    """

    def __init__(self, sock: socket.socket) -> None:
        self.sock = sock
        self._outbox: deque[bytes] = deque()
        self._unsent = 0  # The memory that the outbox takes.
        self.dismissed = False
        self._reading = threading.Lock()  # The main thread never takes it.

    def send(self, **fields: Any) -> None:
        if self.dismissed:
            return
        data = pb.Notice(**fields).SerializeToString()
        with forks.LOCK:
            self._outbox.append(data)
            self._unsent += sys.getsizeof(data)
        if self.tend(0):
            self.enlist()

    def send_now(self, fd: int | None, **fields: Any) -> None:
        """The notice is in the peer's queue when this returns. If not, OSError."""
        if self.tend(0):
            raise OSError(errno.EAGAIN, "the peer is not reading its control socket")
        data = pb.Notice(**fields).SerializeToString()
        with forks.LOCK:
            socket.send_fds(self.sock, [data], [] if fd is None else [fd])

    def tend(self, now: float) -> bool:
        with forks.LOCK:
            while self._outbox:
                data = self._outbox.popleft()  # First, so that no interrupt has it sent twice.
                try:
                    self.sock.send(data, socket.MSG_NOSIGNAL)
                except OSError as error:
                    raise_if_interrupt(error)
                    if isinstance(error, BlockingIOError) or is_shortage(error):
                        if self._unsent <= _MAX_UNSENT:
                            self._outbox.appendleft(data)
                            return True
                        self._dismiss()
                    self._outbox.clear()
                self._unsent -= sys.getsizeof(data)
            self._unsent = 0
        return False

    def _dismiss(self) -> None:
        self.dismissed = True
        with contextlib.suppress(OSError):
            self.sock.shutdown(socket.SHUT_RD)  # So the steward finds out, whoever did first.

    def read(
        self, handle: Callable[[pb.Notice, int | None], None], most: int = _NOTICES_AT_ONCE
    ) -> bool:
        """Handle what has come. False once the peer has finished, or has sent nonsense."""
        with self._reading:
            for _ in range(most):
                if self.dismissed:
                    break
                fds: list[int] = []
                try:
                    data, fds = receive_with_fd(self.sock, _MAX_NOTICE)
                    if not data:
                        return False
                    handle(pb.Notice.FromString(data), fds[0] if fds else None)
                except BlockingIOError:
                    break
                except OSError:
                    return False
                except (DecodeError, InvalidArgumentError):
                    self._dismiss()
                finally:
                    for fd in fds:
                        os.close(fd)
        return not self.dismissed

    def peer_is_gone(self) -> bool:
        """While our half is open, this is true only of a peer that has died."""
        poller = select.poll()
        poller.register(self.sock, select.POLLHUP)
        return bool(poller.poll(0))

    def close(self) -> None:
        with self._reading, forks.LOCK:
            self.sock.close()


def receive_with_fd(sock: socket.socket, size: int) -> tuple[bytes, list[int]]:
    """Bytes and the descriptors that came with them: none, if the process has no room."""
    data, extras, _, _ = sock.recvmsg(size, socket.CMSG_LEN(4), socket.MSG_CMSG_CLOEXEC)
    fds = [
        fd
        for _, kind, payload in extras
        if kind == socket.SCM_RIGHTS
        for fd in memoryview(payload).cast("i")
    ]
    return data, fds
