"""Whose turn it is to run a method."""

import threading
from collections import deque
from time import monotonic

from ..transport.deadline import NEVER, Deadline
from ..transport.errors import ResourceExhaustedError
from ..transport.message import Message


class Gate:
    """Lets `concurrency` calls run at once. The others wait in order of arrival.

    A result may still be read from the handler's arrays while it is sent, with the turn given
    up. Whoever needs that turn detaches the result first, so a slow reader delays nobody, and
    nothing is copied while nobody waits.
    """

    def __init__(self, concurrency: int, max_queue: int) -> None:
        self.concurrency = concurrency
        self.max_queue = max_queue
        self.waiting: deque[threading.Lock] = deque()
        self._running = 0
        self._unsent: deque[Message] = deque()
        self._lock = threading.Lock()

    def enter(self, deadline: Deadline, admitted: bool) -> float:
        """Returns the seconds waited. A stream that has been `admitted` is never refused."""
        with self._lock:
            if self._running < self.concurrency:
                self._running += 1
                ticket = None
            elif admitted or len(self.waiting) < self.max_queue:
                ticket = threading.Lock()
                ticket.acquire()
                self.waiting.append(ticket)
            else:
                raise ResourceExhaustedError(f"the method's queue is full ({self.max_queue} calls)")
        if ticket is None and not self._unsent:
            return 0.0
        start = monotonic()
        if ticket is not None:
            self._wait(ticket, deadline)
        self._make_room()
        return monotonic() - start

    def try_enter(self) -> bool:
        with self._lock:
            free = self._running + len(self._unsent) < self.concurrency
            self._running += free
            return free

    def _wait(self, ticket: threading.Lock, deadline: Deadline) -> None:
        try:
            while not ticket.acquire(timeout=deadline.check()):
                pass
            deadline.check()
        except BaseException:
            with self._lock:
                if ticket in self.waiting:
                    self.waiting.remove(ticket)
                    raise
            self.leave()
            raise

    def _make_room(self) -> None:
        with self._lock:
            self._unsent = deque(reply for reply in self._unsent if reply.unsent())
            if self._running + len(self._unsent) <= self.concurrency:
                return
            reply = self._unsent.popleft()
        for rest in reply.unsent():
            rest.detach()

    def leave(self, reply: Message | None = None) -> None:
        with self._lock:
            if reply is not None and (reply.body or reply.shipment):
                self._unsent.append(reply)
            if self.waiting:
                self.waiting.popleft().release()
            else:
                self._running -= 1


class Turn:
    """One call's hold on a gate."""

    __slots__ = ("_gate", "_held", "queued", "runner")

    def __init__(self, gate: Gate) -> None:
        self._gate = gate
        self._held = False
        self.queued = 0.0
        self.runner: object = None  # The thread or task that runs the handler's code.

    def take(self, deadline: Deadline) -> None:
        self.queued = self._gate.enter(deadline, False)
        self._held = True

    def resume(self) -> None:
        """It waits even for a caller that has gone: a handler's `finally` needs the turn too."""
        self.queued += self._gate.enter(NEVER, True)
        self._held = True

    def try_resume(self) -> bool:
        self._held = self._gate.try_enter()
        return self._held

    def give(self, reply: Message | None = None) -> None:
        if self._held:
            self._held = False
            self._gate.leave(reply)
