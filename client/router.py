"""Choosing the server for each call, among replicas and their workers.

All upkeep is set off by calls and runs on other threads: an idle client does nothing, and a call
waits for it only when no server is connected.
"""

import math
import os
from collections.abc import Sequence
from time import monotonic

from ..transport import errors, forks
from ..transport.deadline import Deadline
from ..transport.errors import CancelledError, Error, UnavailableError, UnsupportedError
from ..transport.interrupts import guarded
from ..transport.tasks import Task, Waiters
from ..transport.workers import WORKERS, shielded
from .endpoint import Endpoint
from .lanes.lane import Lane
from .names import Names
from .replica import Key, Replica
from .settings import Settings

# Level replicas take turns of this many seconds. One that has just answered is still polling, so
# changing on every small call would double its cost.
_TURN = 0.05
_LOOK_UP_EVERY = 2.0
_STRAGGLERS = 0.1  # How long `connect` waits for the other replicas once one has answered.
_RETRY_EVERY = 0.05
_REASONS_SHOWN = 5


class Router:
    def __init__(self, given: Sequence[Settings]) -> None:
        self.closed = False
        self.names = Names(given)
        self.attempts = Endpoint.attempts
        self.has_spares = False
        self._replicas: dict[Key, Replica] = {}
        self._leaving: list[Replica] = []  # Dropped, but with calls in flight.
        self._reset()
        forks.in_child(self, Router._reset)

    def _reset(self) -> None:
        self._waiters = Waiters()
        self._lane: Lane | None = None  # The only one, if no other can appear while it lasts.
        self._order: list[Lane] = []  # Those that take calls, the preferred first.
        self._due = self._lookup_due = 0.0
        self._lookup: Task[None] | None = None
        self._looked_up = not self.names.can_change
        self._turn = int.from_bytes(os.urandom(2))  # So that clients do not move in step.
        self._leaving = []
        for replica in self._replicas.values():
            replica.reset()

    def lane(self, deadline: Deadline) -> Lane:
        lane = self._lane
        if lane is not None and not lane.retired:
            return lane
        return self.ready_lane() or shielded(self._revive, deadline)

    def ready_lane(self) -> Lane | None:
        """The one with the fewest of this client's calls."""
        if monotonic() >= self._due and self._looked_up:
            guarded(self._review)
        best, least = None, math.inf
        for lane in self._order:
            if not lane.retired and (load := len(lane.busy)) < least:
                if not load:
                    return lane
                best, least = lane, load
        return best

    def last_lane(self, deadline: Deadline) -> Lane:
        """For questions about the connection, which need not revive it."""
        known = [lane for replica in self._replicas.values() if (lane := replica.lane)]
        if not known:
            return self.lane(deadline)
        return min(known, key=lambda lane: (lane.retired, lane.session is None))

    def connect(self, deadline: Deadline) -> None:
        self.lane(deadline)
        patience = deadline.within(_STRAGGLERS)
        for job in self._jobs():
            job.wait(patience.remaining())

    def explain(self) -> list[str]:
        """A line for each replica, if there are several."""
        return list(map(str, self._replicas.values())) if self.has_spares else []

    def _jobs(self) -> list[Task[None]]:
        return [job for replica in self._replicas.values() if (job := replica.pending())]

    def _changed(self) -> None:
        self._due = 0.0
        self._waiters.notify_all()

    def _review(self, since: float = -math.inf) -> None:
        """Bring the replicas and their order up to date. It never waits for the network."""
        with forks.LOCK:
            if self.closed:
                return
            now = monotonic()
            # Set first, so that a change which comes during the review asks for another.
            self._due = now + _TURN
            if now >= self._lookup_due:
                self._start_lookup(now)
            replicas = self._enrol()
            self.has_spares = len(replicas) > 1
            self.attempts = Endpoint.attempts + len(replicas) - 1
            if self.has_spares:
                for replica in replicas:
                    replica.tend(now, self._changed, since)
            up = [(lane, each.is_late(now)) for each in replicas if (lane := each.usable())]
            lanes = [lane for lane, late in up if not late] or [lane for lane, _ in up]
            near = [lane for lane in lanes if lane.session is not None]
            far = [lane for lane in lanes if lane.session is None]
            self._turn += 1
            self._order = _rotated(near, self._turn) + _rotated(far, self._turn)
            fixed = not (self.has_spares or self.names.can_change)
            self._lane = replicas[0].lane if fixed else None

    def _enrol(self) -> list[Replica]:
        before = self._replicas
        wanted: dict[Key, Replica] = {}
        for settings in self.names.servers():
            replica = wanted[settings, ()] = before.get((settings, ())) or Replica(settings)
            for key in replica.workers:
                wanted[key] = before.get(key) or Replica(*key)
        gone = [replica for key, replica in before.items() if key not in wanted]
        for replica in gone:
            WORKERS.start_or_run(replica.drop)
        staying = [old for old in self._leaving if old.pending() or (old.lane and old.lane.busy)]
        self._replicas, self._leaving = wanted, staying + gone
        return list(wanted.values())

    def _start_lookup(self, now: float) -> None:
        if self.names.can_change and (self._lookup is None or self._lookup.done()):
            self._lookup_due = now + _LOOK_UP_EVERY
            self._lookup = WORKERS.submit(self.names.look_up)

    def _look_up(self, deadline: Deadline) -> None:
        """Wait until the names have been looked up afresh."""
        with forks.LOCK:
            self._start_lookup(monotonic())
        if self._lookup is not None:
            deadline.wait(self._lookup)
        self._looked_up = True

    def _revive(self, deadline: Deadline) -> Lane:
        """No lane in the order works. Fail only once each server has had another chance."""
        since = monotonic()
        if not self.closed:
            self._look_up(deadline)
        while not self.closed:
            self._review(since)
            replicas = list(self._replicas.values())
            if len(replicas) == 1:
                replicas[0].adopt(only := replicas[0].endpoint.lane(deadline))
                self._review()
                return only
            if (lane := self.ready_lane()) is not None:
                return lane
            given = [replica for replica in replicas if not replica.group]
            if given and all(replica.failed_at >= since for replica in given):
                raise _none_answers(given)
            self._waiters.wait(lambda: not self._due, min(deadline.check(), _RETRY_EVERY))
        raise CancelledError("the client is closed")

    def close(self) -> None:
        with forks.LOCK:
            self.closed = True
        for replica in (*self._replicas.values(), *self._leaving):
            replica.endpoint.close()


class StoreRoute:
    """The route of store calls, which must all reach one server."""

    has_spares = False
    attempts = Endpoint.attempts

    def __init__(self, router: Router) -> None:
        self._router = router

    @property
    def closed(self) -> bool:
        return self._router.closed

    def lane(self, deadline: Deadline) -> Lane:
        self._check()
        lane = self._router.lane(deadline)
        self._check()  # A name may have been looked up only now.
        return lane

    def ready_lane(self) -> Lane | None:
        lane = self._router.ready_lane()
        self._check()
        return lane

    def _check(self) -> None:
        if self._router.names.several:
            raise UnsupportedError(
                "a store belongs to one server, and this client spreads its calls over replicas: "
                "connect to the address of the one that has the store"
            )


def _rotated(lanes: list[Lane], turn: int) -> list[Lane]:
    first = turn % len(lanes) if lanes else 0
    return lanes[first:] + lanes[:first]


def _none_answers(replicas: list[Replica]) -> Error:
    failures = [replica.failure for replica in replicas if replica.failure]
    unavailable = any(isinstance(failure, UnavailableError) for failure in failures)
    if len(failures) == 1 or (failures and not unavailable):
        return errors.summary(failures[0])  # Such as a wrong token, which waiting would not cure.
    reasons = "; ".join(map(str, failures[:_REASONS_SHOWN]))
    return UnavailableError(f"none of {len(replicas)} replicas answers: {reasons}")
