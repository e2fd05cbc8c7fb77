"""The control socket of a session, which carries segments and word of freed blocks."""

import os
import select
import socket
import threading
from collections import deque
from collections.abc import Callable
from typing import Any

from google.protobuf.message import DecodeError

from ...protos import tensorwire_pb2 as pb
from ..steward import Chore

_MAX_NOTICE = 1 << 16
_NOTICES_AT_ONCE = 1024


class Notices(Chore):
    """Sending never blocks: what a stalled peer does not take waits here, in order."""

    def __init__(self, sock: socket.socket) -> None:
        self.sock = sock
        self._outbox: deque[bytes] = deque()
        self._sending = threading.Lock()
        self._reading = threading.Lock()

    def send(self, **fields: Any) -> None:
        self._outbox.append(pb.Notice(**fields).SerializeToString())
        if self.tend(0):
            self.enlist()

    def send_now(self, fd: int | None, **fields: Any) -> None:
        """The notice is in the peer's queue when this returns. If not, OSError."""
        if self.tend(0):
            raise OSError("the peer is not reading its control socket")
        data = pb.Notice(**fields).SerializeToString()
        with self._sending:
            socket.send_fds(self.sock, [data], [] if fd is None else [fd])

    def tend(self, now: float) -> bool:
        with self._sending:
            try:
                while self._outbox:
                    self.sock.send(self._outbox[0], socket.MSG_NOSIGNAL)
                    self._outbox.popleft()
            except BlockingIOError:
                return True
            except OSError:
                self._outbox.clear()
        return False

    def read(self, handle: Callable[[pb.Notice, int | None], None]) -> bool:
        """Handle what has come. False once the peer has finished, or has sent nonsense."""
        with self._reading:
            for _ in range(_NOTICES_AT_ONCE):
                fds: list[int] = []
                try:
                    data, fds = receive_with_fd(self.sock, _MAX_NOTICE)
                    if not data:
                        return False
                    handle(pb.Notice.FromString(data), fds[0] if fds else None)
                except BlockingIOError:
                    break
                except (OSError, DecodeError):
                    return False
                finally:
                    for fd in fds:
                        os.close(fd)
        return True

    def peer_is_gone(self) -> bool:
        """While our half is open, this is true only of a peer that has died."""
        poller = select.poll()
        poller.register(self.sock, select.POLLHUP)
        return bool(poller.poll(0))

    def close(self) -> None:
        with self._reading, self._sending:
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
