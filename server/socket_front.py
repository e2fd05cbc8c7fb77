"""A lane on sockets of its own. Each has a thread, which reads a request and runs its handler."""

import contextlib
import logging
import socket
import time
from functools import partial
from typing import Any, ClassVar

from ..protos import tensorwire_pb2 as pb
from ..transport import forks
from ..transport.deadline import NEVER
from ..transport.errors import Error, InvalidArgumentError, UnavailableError
from ..transport.links.handshake import Handshake
from ..transport.links.sockets import SocketLink
from ..transport.shortage import max_descriptors, no_memory
from ..transport.steward import STEWARD, Chore
from ..transport.workers import WORKERS
from .dispatch import Dispatch, failure
from .lobby import Lobby
from .service import Service, going_away

_MAX_UNPROVEN = 256
_COMPLAIN_EVERY = 10.0
_BACKLOG = 4096
_PARTING_SECONDS = 0.25
_log = logging.getLogger("tensorwire")


class SocketFront(Chore):
    lane: ClassVar[str]

    def __init__(self, service: Service) -> None:
        self.service = service
        self.offer = pb.LaneOffer(lane=self.lane)
        self._listeners: list[socket.socket] = []
        self._paused: list[socket.socket] = []
        self._spare: socket.socket | None = None
        self._next_complaint = 0.0
        self._unproven = Lobby(min(_MAX_UNPROVEN, max_descriptors() // 4))
        self._links: set[SocketLink] = set()
        self._idle: set[SocketLink] = set()

    def _prepare(self, sock: socket.socket) -> Any:
        """Set up a socket that was just accepted, without waiting."""
        return sock

    def _admit(self, sock: socket.socket) -> tuple[SocketLink, str]:
        """Shake hands. Returns the link, and the peer's name."""
        raise NotImplementedError

    def handshake(self, sock: socket.socket) -> Handshake:
        return Handshake(sock, self.lane, NEVER)

    def listen(self, sock: socket.socket) -> None:
        sock.listen(_BACKLOG)
        self._keep_spare(sock)
        self._listeners.append(forks.own(sock))
        STEWARD.watch(sock, partial(self._accept, sock))

    def _accept(self, listener: socket.socket) -> None:
        self._keep_spare(listener)  # Another thread may have taken its number in a shortage.
        try:
            sock = forks.own(listener.accept()[0])
        except (BlockingIOError, ConnectionError):
            return
        except OSError as error:
            self._complain(error)
            self._turn_away(listener)
            return
        try:
            sock = self._prepare(sock)
            self._unproven.enter(sock, partial(sock.shutdown, socket.SHUT_RDWR))
            WORKERS.start(partial(self._serve, sock))
        except (Error, OSError, MemoryError) as error:
            if not isinstance(error, OSError):  # That is a caller which has left already.
                self._complain(error)
            self._unproven.leave(sock)
            sock.close()

    def _complain(self, error: Exception) -> None:
        if time.monotonic() > self._next_complaint:
            self._next_complaint = time.monotonic() + _COMPLAIN_EVERY
            _log.warning("cannot take a connection to the %s lane: %r", self.lane, error)

    def _turn_away(self, listener: socket.socket) -> None:
        """Out of descriptors. One is kept spare so that a caller finds out, and does not wait."""
        try:
            if self._spare is not None:
                self._spare.close()
            listener.accept()[0].close()
        except OSError:  # The listener stays readable, so rest it.
            STEWARD.unwatch(listener)
            self._paused.append(listener)
            self.enlist()
        self._keep_spare(listener)

    def _keep_spare(self, listener: socket.socket) -> None:
        if self._spare is None or self._spare.fileno() < 0:
            with contextlib.suppress(OSError):
                self._spare = forks.own(listener.dup())

    def tend(self, now: float) -> bool:
        while self._paused:
            listener = self._paused.pop()
            if listener in self._listeners:
                STEWARD.watch(listener, partial(self._accept, listener))
        return False

    def _serve(self, sock: socket.socket) -> None:
        try:
            link, peer = self._admit(sock)
        except (Error, OSError, MemoryError):
            sock.close()
            return
        else:
            self._links.add(link)
        finally:
            self._unproven.leave(sock)
        try:
            while self._serve_one(link, peer):
                pass
        except (Error, MemoryError):
            pass  # The link broke in a call. Its client finds that out for itself.
        finally:
            self._links.discard(link)
            link.close()

    def _serve_one(self, link: SocketLink, peer: str) -> bool:
        self._idle.add(link)
        try:
            if self.service.draining:
                raise going_away()
            head = link.recv(NEVER)
            if head.root != "inputs":
                raise InvalidArgumentError("a call must start with a request")
        except Error as error:
            # If a request is on its way just now, this tells its sender that it never ran.
            gone = isinstance(error, UnavailableError) and self.service.draining
            link.send(failure(going_away() if gone else error), NEVER.within(0))
            return False
        except MemoryError as error:
            link.send(failure(no_memory("server", error)), NEVER.within(0))
            return False
        finally:
            self._idle.discard(link)
        call = Dispatch(self.service, link, head, peer)
        replies = call.replies()
        two_way = head.call_kind == pb.CALL_KIND_DUPLEX
        try:
            for reply in replies:
                link.send(reply, call.link_deadline)
        except BaseException:
            link.abort()
            raise
        finally:
            replies.close()
            if two_way:
                self._see_off(link, call.reading or contextlib.nullcontext())
        return not two_way

    def _see_off(self, link: SocketLink, reading: contextlib.AbstractContextManager[Any]) -> None:
        """Read until the caller closes. Closing on unread items could lose the last replies."""
        link.abort(socket.SHUT_WR)
        with reading, contextlib.suppress(Error):
            while True:
                link.recv(NEVER)

    def drain(self) -> None:
        """Take no more calls. `service.draining` is set already."""
        listeners, self._listeners = self._listeners, []
        STEWARD.now(partial(self._close_listeners, listeners))
        for link in list(self._idle):
            link.abort(socket.SHUT_RD)

    def _close_listeners(self, listeners: list[socket.socket]) -> None:
        for listener in listeners:
            STEWARD.unwatch(listener)
            listener.close()
        if self._spare is not None:
            self._spare.close()

    def stop(self) -> None:
        # A link between two calls is about to say that the next never ran. Cut off, it could not.
        parting = NEVER.within(0 if self.service.calls else _PARTING_SECONDS)
        while (self._unproven or self._links) and not parting.is_over():
            time.sleep(0.001)
        for link in list(self._links - self._idle):
            link.abort()
