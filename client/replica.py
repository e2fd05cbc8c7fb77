"""One of a client's servers: whether it answers, found out in the background."""

import dataclasses
import math
from collections.abc import Callable
from time import monotonic

from ..transport import errors
from ..transport.address import Address
from ..transport.deadline import NEVER
from ..transport.errors import DeadlineExceededError, Error, UnavailableError
from ..transport.tasks import Task
from ..transport.workers import WORKERS
from .channel import HEALTH_CHECK, ask
from .endpoint import Endpoint
from .lanes import LANES
from .lanes.lane import Lane
from .settings import Settings

_NOT_SERVING = b"\x08\x02"  # The whole reply. Its module is slow to import.
_CHECK_EVERY = 1.0
_LATE = 0.25  # A replica that leaves a check unanswered for this long is passed over meanwhile.
_LOST = 10.0
_FIRST_PAUSE, _LONGEST_PAUSE = 0.02, 1.0
_MAX_WORKERS = 1024

Key = tuple[Settings, tuple[int, ...]]  # What a Replica is made from.


class Replica:
    """`group` has the ports of a server's workers, if this is one that another told of."""

    def __init__(self, settings: Settings, group: tuple[int, ...] = ()) -> None:
        self.endpoint = Endpoint(settings)
        self.group = group
        self.failure: Error | None = None  # Of the last attempt to connect.
        self.workers: list[Key] = []  # The others at its address.
        self.failed_at = -math.inf
        self._dropped = False
        self.reset()

    def reset(self) -> None:
        self.lane: Lane | None = None
        self.job: Task[None] | None = None  # A check, or an attempt to connect.
        self._began = self._due = 0.0
        self._pause = _FIRST_PAUSE

    def usable(self) -> Lane | None:
        lane = self.lane
        return None if lane is None or lane.retired else lane

    def pending(self) -> Task[None] | None:
        job = self.job
        return None if job is None or job.done() else job

    def is_late(self, now: float) -> bool:
        return now - self._began > _LATE and self.pending() is not None

    def __str__(self) -> str:
        if (lane := self.usable()) is None:
            state = f"not used: {self.failure or 'it is not connected'}"
        elif self.is_late(monotonic()):
            state = "passed over: it is slow to answer a health check"
        else:
            state = f"in use, on {lane.name}"
        return f"replica {self.endpoint.settings.address}: {state}"

    def tend(self, now: float, changed: Callable[[], object], since: float) -> None:
        """Start what is due. A failure from before `since` is no reason to wait with connecting."""
        lane = self.usable()
        untried = lane is None and (self.failure is None or self.failed_at < since)
        if self.pending() is None and (untried or now >= self._due):
            self._began = now
            self.job = WORKERS.submit(self._work, lane, changed)

    def _work(self, lane: Lane | None, changed: Callable[[], object]) -> None:
        try:
            if lane is None:
                self.adopt(self.endpoint.lane(NEVER))
            elif not _is_serving(lane):
                lane.retire()
            self._due = monotonic() + _CHECK_EVERY
        except Error as error:
            self.failure, self.failed_at = errors.summary(error), monotonic()
            self._due = self.failed_at + self._pause
            self._pause = min(2 * self._pause, _LONGEST_PAUSE)
        changed()

    def adopt(self, lane: Lane) -> None:
        """Take the endpoint's new lane into use."""
        settings, offer = self.endpoint.settings, lane.setup.workers()
        group = tuple(offer.workers[:_MAX_WORKERS])
        if self.group and group != self.group:
            lane.retire()
            raise UnavailableError(f"{settings.address} is no longer a worker of the same server")
        # Where every lane but the last has failed, a proxy or a firewall hides the other ports.
        hidden = len(lane.setup.reasons) >= len(LANES) - 1
        if not self.group:
            host = settings.address.host
            self.workers = [
                (dataclasses.replace(settings, address=Address(host, port)), group)
                for port in group
                if not hidden and port != offer.port and 0 < port < 65536
            ]
        self.lane, self.failure, self._pause = lane, None, _FIRST_PAUSE
        if self._dropped:
            lane.retire()

    def drop(self) -> None:
        """Take no more calls. Those in flight run to their end."""
        self._dropped = True
        if (lane := self.lane) is not None:
            lane.retire()


def _is_serving(lane: Lane) -> bool:
    try:
        reply = ask(lane.setup.channel, HEALTH_CHECK, b"", NEVER.within(_LOST))
    except Error as error:  # Any other is an answer, as from a proxy that does not pass this on.
        return not isinstance(error, UnavailableError | DeadlineExceededError)
    return reply != _NOT_SERVING
