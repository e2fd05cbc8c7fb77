"""The one background thread: it watches control sockets and gives memory back.

It ticks only while some chore has work left, so an idle process never wakes.
"""

import contextlib
import logging
import selectors
import socket
import threading
from collections import deque
from collections.abc import Callable
from functools import partial
from time import monotonic

from . import forks
from .finalizers import FINALIZERS
from .interrupts import raise_if_interrupt
from .shortage import no_socket
from .workers import run_by, shielded, start_thread

TICK = 0.1
# A pool gives back what went unused for a whole period of this many seconds.
IDLE_PERIOD = 5.0

_log = logging.getLogger("tensorwire")


class Chore:
    """Something that is tended on every tick for as long as it has work."""

    # Only the steward sets this. A caller that set it and was then interrupted would leave a chore
    # that is never tended, and never asks again.
    enlisted = False

    def enlist(self) -> None:
        """Safe in a finalizer."""
        if not self.enlisted:
            STEWARD.soon(partial(STEWARD.add, self))

    def tend(self, now: float) -> bool:
        """Do the work that is due, without blocking. Return whether any is left."""
        raise NotImplementedError

    def rest(self) -> bool:
        """Arrange to be enlisted by the next work, now that none is left. False if some came."""
        return True


class Steward:
    def __init__(self) -> None:
        self.chores: set[Chore] = set()
        self._jobs: deque[Callable[[], object]] = deque()
        self._bell: socket.socket | None = None
        self._thread: threading.Thread | None = None
        forks.in_child(self, Steward._forget)

    def _forget(self) -> None:
        if self._thread is not None:
            self._selector.close()  # Unregistering would change the parent's too.
        self._bell = self._thread = None
        self._jobs.clear()
        self.chores.clear()

    def start(self) -> None:
        """Whatever will later need the steward calls this first: a finalizer cannot."""
        if self._thread is None:
            shielded(self._start)

    def _start(self) -> None:
        with forks.LOCK, contextlib.ExitStack() as undo:
            if self._thread is None:
                FINALIZERS.start()
                try:
                    ear, bell = (undo.enter_context(forks.own(s)) for s in socket.socketpair())
                    self._selector = undo.enter_context(selectors.DefaultSelector())
                    self._selector.register(ear, selectors.EVENT_READ, partial(ear.recv, 4096))
                except OSError as error:
                    raise no_socket(error) from None
                self._bell = bell
                self._thread = start_thread("tensorwire", self._run)
                undo.pop_all()

    def add(self, chore: Chore) -> None:
        """Only on the steward's thread."""
        chore.enlisted = True
        self.chores.add(chore)

    def is_current(self) -> bool:
        return threading.current_thread() is self._thread

    def soon(self, job: Callable[[], object]) -> None:
        """Run `job` on the steward's thread. Safe in a finalizer: it takes no lock."""
        self._jobs.append(job)
        if self._bell is not None:
            try:
                self._bell.send(b"!")
            except OSError as error:  # It is ringing already, or the interpreter is closing.
                raise_if_interrupt(error)

    def now(self, job: Callable[[], object]) -> None:
        """Run `job` on the steward's thread, and wait for it."""
        self.start()
        run_by(self.soon, job).result()

    def watch(self, sock: socket.socket, on_readable: Callable[[], object]) -> None:
        self.start()
        self.soon(lambda: self._selector.register(sock, selectors.EVENT_READ, on_readable))

    def unwatch(self, sock: socket.socket) -> None:
        """Only on the steward's thread, and before the socket is closed."""
        if sock in self._selector.get_map():
            self._selector.unregister(sock)

    def _run(self) -> None:
        due = 0.0
        while True:
            try:
                due = self._turn(due)
            except Exception:
                with contextlib.suppress(MemoryError):
                    _log.exception("housekeeping failed")

    def _turn(self, due: float) -> float:
        """A function of its own, so that no local keeps anything alive through the sleep."""
        timeout = 0.0 if self._jobs else due - monotonic() if self.chores else None
        for key, _ in self._selector.select(timeout):
            key.data()
        now = monotonic()
        if not self.chores:
            due = now + TICK
        while self._jobs:
            self._jobs.popleft()()
        if now < due:
            return due
        for chore in list(self.chores):
            # Cleared first, so that work which arrives during `tend` enlists it again.
            chore.enlisted = False
            self.chores.discard(chore)
            if chore.tend(now) or not chore.rest():
                self.add(chore)
        return now + TICK


STEWARD = Steward()
