"""Finding out whether a server that says nothing is slow, or has stopped altogether.

The kernel keeps the sockets of a paused process open, so a call on one would wait for ever. gRPC's
core, though, closes a connection that ends before its first byte, and it needs no Python code for
that. So it answers such a probe even while a handler holds the GIL, unless the process is paused.
"""

import contextlib
import select
import socket
from time import monotonic

from ...transport import forks
from ...transport.address import Address
from ...transport.errors import Error, UnavailableError
from ...transport.interrupts import raise_if_interrupt
from ...transport.limits import SILENCE
from ...transport.links.sockets import SocketLink
from ...transport.workers import WORKERS
from .lane import Setup

# A probe's silence is counted in naps, and not by the clock, which also runs while this process is
# itself paused.
_NAPS = 20
_NAP = SILENCE / _NAPS
_NAPS_BETWEEN_PROBES = 10


class Liveness:
    """The probes of one lane's server. They run only while some call has had to wait long."""

    def __init__(self, setup: Setup) -> None:
        address = setup.settings.address
        # On a port that workers share, a probe could reach any of them. Each has its own too.
        self._address = Address(address.host, setup.workers().port or address.port)
        self._unanswered = 0  # The naps of the probe that is under way.
        self._asked_at = self._due = 0.0
        self._permit = [None]  # The one probe that is under way has taken it.

    def watch(self, link: SocketLink) -> SocketLink:
        link.silence.add(self._check, 2 * _NAP)
        return link

    def _check(self, quiet: float) -> None:
        """For a call that has heard nothing for `quiet` seconds. Raises if its server is lost."""
        if quiet < _NAP:
            return
        if self._unanswered >= _NAPS and quiet >= _NAPS * _NAP:
            raise UnavailableError(f"the server has been silent for {SILENCE} s")
        self._asked_at = now = monotonic()
        if self._permit and now >= self._due:
            try:
                WORKERS.start(self._probe)
            except Error as error:  # Without a thread, the next check tries again.
                raise_if_interrupt(error)

    def _probe(self) -> None:
        """Only silence on an open connection counts. A server that is draining refuses one."""
        with contextlib.suppress(IndexError):
            self._permit.pop()
            try:
                if (now := monotonic()) >= self._due:  # Another call's probe may have just ended.
                    self._due = now + _NAPS_BETWEEN_PROBES * _NAP
                    with contextlib.suppress(OSError, OverflowError, UnicodeError):
                        self._await_close()
            finally:
                self._unanswered = 0
                self._permit.append(None)

    def _await_close(self) -> None:
        with forks.own(socket.create_connection(self._address, 5 * _NAP)) as sock:
            sock.shutdown(socket.SHUT_WR)
            poller = select.poll()
            poller.register(sock, select.POLLIN)
            while not poller.poll(1000 * _NAP) and monotonic() < self._asked_at + _NAPS * _NAP:
                self._unanswered += 1
