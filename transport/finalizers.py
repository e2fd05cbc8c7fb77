"""Clean-up for objects that have died.

An exception in a finalizer is printed and dropped. So if Ctrl-C met one that was written in Python,
both the keypress and the clean-up would be lost. Here the thread that drops an object only puts
its weak reference in a queue, which takes no Python code, and a thread of ours does the rest.
"""

import logging
import os
import sys
import weakref
from collections.abc import Callable
from functools import partial
from queue import SimpleQueue
from typing import Any

from .workers import start_thread

_log = logging.getLogger("tensorwire")


class Finalizers:
    def __init__(self) -> None:
        self._jobs: dict[object, tuple[_Reference, Callable[[], object]]] = {}
        self._dead: SimpleQueue[_Reference] = SimpleQueue()
        self._started = False
        os.register_at_fork(after_in_child=self._after_fork)

    def start(self) -> None:
        """The steward calls this when it starts. Until then, jobs wait."""
        if not self._started:
            start_thread("tensorwire-finalizers", self._work)
            self._started = True

    def add(self, target: object, job: Callable[[], object]) -> Callable[[], object]:
        reference = _Reference(target, self._dead.put)
        reference.key = key = object()
        self._jobs[key] = reference, job
        return partial(self._jobs.pop, key, None)

    def _work(self) -> None:
        while True:
            try:
                self._run(self._dead.get())
            except Exception:
                _log.exception("a clean-up failed")

    def _run(self, reference: "_Reference", exiting: Any = sys.is_finalizing) -> None:
        entry = self._jobs.pop(getattr(reference, "key", None), None)
        if entry is not None and not exiting():
            entry[1]()

    def _after_fork(self) -> None:
        """A child may never start the thread, so what it inherits is cleaned up on the spot."""
        self._dead, self._started = SimpleQueue(), False
        for key, (reference, job) in list(self._jobs.items()):
            if (target := reference()) is None:
                self._run(reference)
            else:
                self._jobs[key] = (direct := _Reference(target, self._run)), job
                direct.key = key


class _Reference(weakref.ref[Any]):
    __slots__ = ("key",)
    key: object


FINALIZERS = Finalizers()


def when_gone(target: object, job: Callable[..., object], *arguments: Any) -> Callable[[], object]:
    """Run `job` soon after `target` dies, but not at exit. Gives a function that calls this off.

    The job must be quick, and take no lock.
    """
    return FINALIZERS.add(target, partial(job, *arguments))
