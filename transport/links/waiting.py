"""Waiting for a socket: a short poll where that pays, and then sleep."""

import math
import os
import select
import socket
from collections.abc import Callable
from time import monotonic

from ..deadline import Deadline
from ..errors import UnavailableError
from ..memory import transfers
from ..memory.copying import CORES
from .silence import Silence

_SPIN = 200e-6
_LONGEST_BACKOFF = 127


class _Spinner:
    """One thread of a process polls at a time: more would only fight over the GIL."""

    busy_until = 0.0  # Unlike a lock, this cannot stay taken after an interrupt or a fork.


_SPINNER = _Spinner()


class Waiter:
    """Waking a sleeping thread costs more than the rest of a small call.

    Each poll that comes to nothing doubles the number of waits that go straight to sleep, so
    polling stops by itself when the peer is slow or the host is busy.
    """

    __slots__ = ("_backoff", "_crowded", "_silence", "_skips", "poll")

    def __init__(self, sock: socket.socket, event: int, silence: Silence | None = None) -> None:
        poller = select.poll()
        poller.register(sock, event)
        self.poll = poller.poll
        self._backoff = self._skips = 0
        self._crowded = False  # The last wait was a long one.
        self._silence = silence or Silence(lambda: None)

    def wait(self, deadline: Deadline, in_frame: bool = False) -> None:
        if not self.spin():
            self.sleep(deadline, in_frame)

    def spin(self, poll: Callable[[int], object] | None = None) -> bool:
        """Whether the socket became ready in a short poll, or else `poll` became true."""
        poll = poll or self.poll
        if self._skips:
            self._skips -= 1
        elif CORES > 1 and (start := monotonic()) >= _SPINNER.busy_until:
            _SPINNER.busy_until = end = start + _SPIN
            # Yielding lets a peer on this very core run, but costs an idle host a tenth.
            polite = start if self._crowded else start + _SPIN / 2
            while not poll(0):
                if (now := monotonic()) >= polite:
                    if now > end:
                        break
                    os.sched_yield()
            else:
                _SPINNER.busy_until = self._silence.since = self._backoff = 0
                self._crowded = monotonic() > start + _SPIN / 2
                return True
            self._skips, self._crowded = self._backoff, True
            self._backoff = min(2 * self._backoff + 1, _LONGEST_BACKOFF)
        return False

    def sleep(self, deadline: Deadline, in_frame: bool = False) -> None:
        silence, start = self._silence, monotonic()
        silence.since = silence.since or start
        stalled = start + transfers.STALL if in_frame else math.inf
        longest = min(silence.interval, transfers.STALL / 10) if in_frame else silence.interval
        while not self.poll(1000 * min(deadline.nap(), longest)):
            silence.check()
            deadline.check()
            if monotonic() >= stalled:
                raise UnavailableError(transfers.stalled())
        silence.since = 0.0
