"""The tcp lane: sockets to the server's data port, on the host that the client was given."""

import contextlib
import errno
import os
import select
import socket
import struct
from typing import Any

from ...transport import forks
from ...transport.address import Address
from ...transport.deadline import Deadline
from ...transport.errors import DeadlineExceededError, UnavailableError
from ...transport.links.handshake import SECONDS, Handshake, explained
from ...transport.links.link import Link
from ...transport.links.tcp import TcpLink, tune
from ...transport.links.tls import TlsSocket
from ...transport.links.waiting import Waiter
from ...transport.shortage import is_shortage, no_socket
from .lane import Lane, Setup
from .liveness import Liveness

# Closing resets the connection. A plain close would queue behind data that the server is not
# reading, and it would never learn that the call was cancelled.
_RESET = struct.pack("ii", 1, 0)


class TcpLane(Lane):
    name = "tcp"

    def __init__(self, setup: Setup, deadline: Deadline) -> None:
        super().__init__(setup, deadline)
        offer, settings = setup.offered(self.name), setup.settings
        if offer.tls != (settings.tls is not None) or not 0 < offer.port < 65536:
            raise UnavailableError("its encryption differs from gRPC's: a proxy ends TLS between")
        self._tls = settings.tls and settings.tls.context(server=False)
        self._address = Address(settings.address.host, offer.port)
        self._hosts = self._address.resolve()
        self._liveness = Liveness(setup)
        # The set-up took several round trips, so a port that is open answers sooner than that.
        patience = min(setup.seconds, 1.0) + 0.02 if settings.lane == "auto" else SECONDS
        self._idle.append(self._keep(self._open(deadline, patience)))

    def take_idle(self) -> Link | None:
        # A send to a dead peer succeeds here, and nobody could then tell that the call never ran.
        while (link := super().take_idle()) is not None and link.hung_up():
            self._close_link(link)
        return link

    def _open(self, deadline: Deadline, patience: float = SECONDS) -> Link:
        sock: Any = self._dial(deadline, patience)
        step = deadline.within(min(SECONDS, 4 * patience + 0.25))
        try:
            with explained(f"the data port {self._address}", deadline):
                tune(sock)
                sock.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, _RESET)
                if (tls := self.setup.settings.tls) and self._tls:
                    sock = TlsSocket(sock, self._tls, tls.server_name or self._address.host)
                    sock.negotiate(step)
                Handshake(sock, self.name, step).dial(self.setup.offer)
            return self._liveness.watch(TcpLink(sock))
        except BaseException:
            sock.close()
            raise

    def _dial(self, deadline: Deadline, patience: float) -> socket.socket:
        for host in self._hosts:
            with contextlib.ExitStack() as cleanup:
                try:
                    family = socket.AF_INET6 if ":" in host else socket.AF_INET
                    sock = cleanup.enter_context(forks.own(socket.socket(family)))
                    code = sock.connect_ex((host, self._address.port))
                    if code == errno.EINPROGRESS:
                        Waiter(sock, select.POLLOUT).sleep(deadline.within(patience))
                        code = sock.getsockopt(socket.SOL_SOCKET, socket.SO_ERROR)
                except DeadlineExceededError:
                    deadline.check()
                    code = errno.ETIMEDOUT
                except OSError as error:
                    if is_shortage(error):
                        raise no_socket(error) from None
                    code = error.errno or errno.EIO
                if not code:
                    self._hosts = [host]  # Later sockets must reach the same replica.
                    cleanup.pop_all()
                    return sock
        raise UnavailableError(
            f"cannot reach the data port {self._address} ({os.strerror(code)}): "
            "give the server a fixed data_port, and let it through"
        )
