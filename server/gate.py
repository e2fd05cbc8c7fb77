"""Whose turn it is to run a method."""

import threading
from collections import deque

from ..transport.deadline import Deadline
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

    def enter(self, deadline: Deadline, admitted: bool = False) -> None:
        """`admitted` is for a stream that comes back for another turn, and is never refused."""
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
        if ticket is not None:
            self._wait(ticket, deadline)
        if self._unsent:
            self._make_room()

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
