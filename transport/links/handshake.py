"""How both ends of a new socket prove that they took part in the same gRPC set-up.

The secret never travels here, so a process that squats on the address learns nothing.
"""

import contextlib
import errno
import hmac
import os
import select
import socket
import ssl
from collections.abc import Iterator
from secrets import token_bytes

from google.protobuf.message import DecodeError

from ...protos import tensorwire_pb2 as pb
from .. import forks
from ..deadline import Deadline
from ..errors import (
    DeadlineExceededError,
    InvalidArgumentError,
    UnauthenticatedError,
    UnavailableError,
)
from ..memory.notices import receive_with_fd
from ..shortage import is_shortage, no_socket
from .sockets import lost
from .waiting import Waiter

SECONDS = 10.0  # The longest that a socket may take to prove itself.


@contextlib.contextmanager
def explained(place: str, deadline: Deadline) -> Iterator[None]:
    """Around a client's handshakes with `place`. `deadline` is that of its call."""
    try:
        yield
    except DeadlineExceededError:
        deadline.check()
        raise UnavailableError(f"{place} stays silent") from None
    except (ConnectionError, ssl.SSLEOFError, UnavailableError):
        raise UnavailableError(
            f"the connection to {place} was lost in the handshake: "
            "the server may be stopping, or out of descriptors or threads"
        ) from None
    except OSError as error:
        raise no_socket(error) if is_shortage(error) else lost(error) from None


class Issuer:
    """Makes tickets, and finds their secrets again without storing any."""

    def __init__(self) -> None:
        self._key = token_bytes(32)

    def issue(self) -> tuple[bytes, bytes]:
        ticket = token_bytes(16)
        return ticket, self.secret(ticket)

    def secret(self, ticket: bytes) -> bytes:
        return hmac.digest(self._key, ticket, "sha256")


class Handshake:
    """Each Hello follows one byte that gives its length. Nothing beyond it is read."""

    def __init__(self, sock: socket.socket, lane: str, deadline: Deadline) -> None:
        self._sock = sock
        self._lane = lane
        self._deadline = deadline.within(SECONDS)
        self._readable = Waiter(sock, select.POLLIN)

    def dial(self, offer: pb.ConnectResponse, session: bytes = b"") -> bytes:
        """The client's part. Returns the session that was joined."""
        mine = token_bytes(16)
        self._send(pb.Hello(ticket=offer.ticket, nonce=mine))
        reply = self._recv()
        nonces = mine + reply.nonce
        self._verify(reply, offer.secret, "server", nonces)
        self._send(pb.Hello(proof=self._proof(offer.secret, "client", nonces), session=session))
        return self._recv().session

    def answer(self, issuer: Issuer) -> bytes:
        """The server's part, up to `welcome`. Returns the session that the client asks for."""
        hello = self._recv()
        secret, mine = issuer.secret(hello.ticket), token_bytes(16)
        nonces = hello.nonce + mine
        self._send(pb.Hello(nonce=mine, proof=self._proof(secret, "server", nonces)))
        reply = self._recv()
        self._verify(reply, secret, "client", nonces)
        return reply.session

    def welcome(self, session: bytes = b"") -> None:
        self._send(pb.Hello(session=session))

    def send_socket(self, other: socket.socket) -> None:
        socket.send_fds(self._sock, [b"+"], [other.fileno()])

    def recv_socket(self) -> socket.socket:
        self._readable.sleep(self._deadline)
        data, fds = receive_with_fd(self._sock, 1)
        if not fds:
            raise no_socket(OSError(errno.EMFILE, os.strerror(errno.EMFILE))) if data else lost()
        try:
            sock = socket.socket(fileno=fds[0])
        except OSError:
            os.close(fds[0])
        else:
            if (sock.family, sock.type) == (socket.AF_UNIX, socket.SOCK_SEQPACKET):
                return forks.own(sock)
            sock.close()
        raise InvalidArgumentError("the server passed something other than a control socket")

    def _proof(self, secret: bytes, role: str, nonces: bytes) -> bytes:
        # With the lane in it, a proof cannot be relayed from a Unix socket to the data port.
        return hmac.digest(secret, f"{role} {self._lane} ".encode() + nonces, "sha256")

    def _verify(self, hello: pb.Hello, secret: bytes, role: str, nonces: bytes) -> None:
        if not hmac.compare_digest(hello.proof, self._proof(secret, role, nonces)):
            raise UnauthenticatedError(f"the socket leads to another {role} than the set-up did")

    def _send(self, hello: pb.Hello) -> None:
        data = hello.SerializeToString()
        self._sock.sendall(bytes([len(data)]) + data)

    def _recv(self) -> pb.Hello:
        try:
            return pb.Hello.FromString(self._read(self._read(1)[0]))
        except DecodeError:
            raise UnauthenticatedError("the socket leads to another kind of program") from None

    def _read(self, count: int) -> bytes:
        data = b""
        while len(data) < count:
            try:
                piece = self._sock.recv(count - len(data))
            except BlockingIOError:
                self._readable.sleep(self._deadline)
                continue
            if not piece:
                raise lost()
            data += piece
        return data
