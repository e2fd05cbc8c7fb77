"""TLS on a non-blocking socket, behind the methods of a plain one."""

import select
import socket
import ssl
import threading
from collections.abc import Sequence

from .. import forks
from ..deadline import Deadline
from ..interrupts import locked
from .waiting import Waiter

_WOULD_BLOCK = ssl.SSLWantReadError, ssl.SSLWantWriteError


def _unless_blocked(count: int | None) -> int:
    if count is None:
        raise BlockingIOError
    return count


class TlsSocket:
    """OpenSSL moves one record a call, and must not read and write on two threads at once."""

    def __init__(self, sock: socket.socket, context: ssl.SSLContext, name: str | None) -> None:
        self._tls = context.wrap_socket(
            sock, server_side=name is None, do_handshake_on_connect=False, server_hostname=name
        )
        forks.own(self._tls)
        self._lock = threading.RLock()
        self.fileno, self.close, self.pending = self._tls.fileno, self._tls.close, self._tls.pending
        self.getsockopt, self.setsockopt = self._tls.getsockopt, self._tls.setsockopt
        self.getpeername = self._tls.getpeername

    def negotiate(self, deadline: Deadline) -> None:
        while True:
            try:
                return self._tls.do_handshake()
            except ssl.SSLWantReadError:
                Waiter(self._tls, select.POLLIN).sleep(deadline)
            except ssl.SSLWantWriteError:
                Waiter(self._tls, select.POLLOUT).sleep(deadline)

    def send(self, data: bytes | memoryview, flags: int = 0) -> int:
        return self.sendmsg([memoryview(data)])

    def sendall(self, data: bytes) -> None:
        """Only for a few bytes on a new socket."""
        self._tls.sendall(data)

    def sendmsg(self, views: Sequence[memoryview], *_: object) -> int:
        return _unless_blocked(locked(self._lock, self._write, views))

    def _write(self, views: Sequence[memoryview]) -> int | None:
        sent, write = 0, self._tls.write
        try:
            for view in views:
                while view:
                    count = write(view)
                    sent += count
                    view = view[count:]
        except _WOULD_BLOCK:
            return sent or None
        return sent

    def recv(self, limit: int) -> bytes:
        try:
            return locked(self._lock, self._tls.recv, limit)
        except _WOULD_BLOCK:
            raise BlockingIOError from None

    def recv_into(self, target: memoryview) -> int:
        return _unless_blocked(locked(self._lock, self._read, target))

    def _read(self, target: memoryview) -> int | None:
        done, read = 0, self._tls.recv_into
        try:
            while done < len(target) and (count := read(target[done:])):
                done += count
        except _WOULD_BLOCK:
            return done or None
        return done

    def shutdown(self, how: int) -> None:
        # SSLSocket's own method drops TLS first, and a sender could go on in the clear.
        socket.socket.shutdown(self._tls, how)
