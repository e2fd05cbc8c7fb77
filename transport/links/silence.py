"""How long a link has waited for its peer in vain, and giving up on a peer that is lost."""

import math
from collections.abc import Callable
from time import monotonic

from ..errors import UnavailableError
from ..interrupts import raise_if_interrupt

Check = Callable[[float], None]  # It gets the seconds of silence, and raises if the peer is lost.


class Silence:
    """Both directions of a link share one. It outlasts a wait that times out."""

    __slots__ = ("_abort", "_checks", "fault", "interval", "since")

    def __init__(self, abort: Callable[[], object]) -> None:
        self._abort = abort
        self._checks: list[Check] = []
        self.interval = math.inf  # The seconds that a wait may sleep between two checks.
        self.since = 0.0  # Set this to 0 whenever the peer shows a sign of life.
        self.fault = ""  # Why the link was given up.

    def add(self, check: Check, interval: float) -> None:
        self._checks.append(check)
        self.interval = min(self.interval, interval)

    def check(self) -> None:
        """Call this during a wait. If the peer is lost, it aborts the link and raises."""
        now = monotonic()
        since = self.since = self.since or now
        try:
            for check in self._checks:
                check(now - since)
        except UnavailableError as error:
            raise_if_interrupt(error)
            self.fault = str(error)
            self._abort()
            raise
