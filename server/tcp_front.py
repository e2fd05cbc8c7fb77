"""The server's end of the tcp lane."""

import socket
import ssl
from typing import Any

from ..transport.address import Address
from ..transport.deadline import NEVER
from ..transport.errors import UnavailableError
from ..transport.links.sockets import SocketLink
from ..transport.links.tcp import TcpLink, tune
from ..transport.links.tls import TlsSocket
from .service import Service
from .socket_front import SocketFront


class TcpFront(SocketFront):
    lane = "tcp"

    def __init__(
        self, service: Service, address: Address | None, tls: ssl.SSLContext | None
    ) -> None:
        super().__init__(service)
        self._address, self._tls = address, tls

    def open(self) -> None:
        """Start to listen. If this fails, `drain` closes whatever it had opened."""
        if (address := self._address) is None:
            self.offer.refusal = "the server has no data port"
            return
        host = address.numeric()
        try:
            sock = socket.create_server(
                (host, address.port),
                family=socket.AF_INET6 if ":" in host else socket.AF_INET,
                dualstack_ipv6=host == "::",
            )
        except (OSError, OverflowError) as error:
            raise UnavailableError(f"cannot open the data port {address}: {error}") from None
        self.listen(sock)
        self.offer.port, self.offer.tls = sock.getsockname()[1], self._tls is not None

    def _prepare(self, sock: socket.socket) -> Any:
        tune(sock)
        return sock if self._tls is None else TlsSocket(sock, self._tls, None)

    def _admit(self, sock: Any) -> tuple[SocketLink, str]:
        if self._tls is not None:
            sock.negotiate(NEVER)
        handshake = self.handshake(sock)
        handshake.answer(self.service.issuer)
        peer = Address(*sock.getpeername()[:2])
        handshake.welcome()
        return TcpLink(sock), f"{'ipv6' if ':' in peer.host else 'ipv4'}:{peer}"
