"""The link of the tcp lane: frames and their bytes on a socket of their own."""

import socket
import struct
import sys
from typing import Any

from ..deadline import Deadline
from ..errors import UnavailableError
from ..limits import SILENCE
from .sockets import SocketLink
from .tls import TlsSocket

# Of Linux's tcp_info: retransmits, probes, and milliseconds since the last acknowledgement.
_TCP_INFO = struct.Struct("2xBB52xI")


def tune(sock: socket.socket) -> None:
    sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    sock.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
    for name, value in (("KEEPIDLE", SILENCE // 2), ("KEEPINTVL", SILENCE // 10), ("KEEPCNT", 5)):
        if hasattr(socket, f"TCP_{name}"):
            sock.setsockopt(socket.IPPROTO_TCP, getattr(socket, f"TCP_{name}"), max(value, 1))


class TcpLink(SocketLink):
    lane = "tcp"

    def __init__(self, sock: Any) -> None:
        super().__init__(sock)
        if sys.platform == "linux":
            self.silence.add(lambda _: _check_silence(sock), SILENCE / 4)

    def _read_into(self, target: memoryview, deadline: Deadline) -> None:
        SocketLink._read_into(self, target, deadline)
        sock: Any = self.sock
        if type(sock) is TlsSocket and (count := sock.pending()):
            self._buffer += sock.recv(count)  # Already decrypted, so no poll would tell of it.


def _check_silence(sock: socket.socket) -> None:
    """Keepalive rests while data is unacknowledged, and the kernel retries that for 15 minutes.

    TCP_USER_TIMEOUT would do this, but it also ends a stream whose reader has merely paused.
    """
    retransmits, probes, quiet = _TCP_INFO.unpack(
        sock.getsockopt(socket.IPPROTO_TCP, socket.TCP_INFO, _TCP_INFO.size)
    )
    if max(retransmits, probes) > 1 and quiet > 1000 * SILENCE:
        raise UnavailableError(f"the peer has been silent for {SILENCE} s")
