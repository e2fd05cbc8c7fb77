"""Threads that start when work would otherwise wait, and end when they have been idle."""

import _thread
import contextlib
import importlib
import operator
import sys
import threading
import weakref
from collections.abc import Callable
from functools import partial
from queue import Empty, SimpleQueue
from typing import Any, ParamSpec, TypeVar

from . import forks
from .errors import ResourceExhaustedError
from .interrupts import insist, is_nested, nested, on_main_thread
from .shortage import no_thread
from .tasks import Task, settle

P = ParamSpec("P")
T = TypeVar("T")
Job = Callable[[], object]
HandOver = Callable[[Job], object]

_IDLE_SECONDS = 2.0


def start_thread(name: str, target: Callable[..., object], *arguments: object) -> threading.Thread:
    def start() -> threading.Thread:
        thread = threading.Thread(None, target, name, arguments, daemon=True)
        thread.start()
        return thread

    try:
        if not on_main_thread():
            return start()
        # An interrupt in Thread.start can leave locks held. A bare thread starts in one step.
        return run_by(lambda job: _thread.start_new_thread(job, ()), start).result()
    except RuntimeError as error:
        raise no_thread(error) from None


class Workers:
    """Work never queues here, so a job may block for as long as it likes."""

    def __init__(self) -> None:
        # One for each idle thread. Whoever removes it from the list owns that thread.
        self._idle: list[HandOver] = []
        forks.in_child(self, lambda workers: workers._idle.clear())

    def start(self, job: Job) -> None:
        self.reserve()(job)

    def start_or_run(self, job: Job) -> None:
        """For work that must be done and ends by itself: without a thread, it is done here."""
        try:
            hand_over = self.reserve()
        except ResourceExhaustedError:
            hand_over = operator.call
        hand_over(job)

    def reserve(self) -> HandOver:
        """A thread that waits for one job, as the function that gives it that.

        If the function is dropped without a call, the thread ends.
        """
        try:
            return self._idle.pop()
        except IndexError:
            inbox: SimpleQueue[Job] = SimpleQueue()
        hand_over = partial(inbox.put)
        start_thread("tensorwire-worker", self._work, inbox, weakref.ref(hand_over))
        return hand_over

    def submit(self, fn: Callable[P, T], /, *args: P.args, **kwargs: P.kwargs) -> Task[T]:
        return run_by(self.start, partial(fn, *args, **kwargs))

    def _work(self, inbox: SimpleQueue[Job], reserved: Callable[[], HandOver | None]) -> None:
        while True:
            try:
                job = inbox.get(timeout=_IDLE_SECONDS)
            except Empty:
                if self._may_end(reserved()) and inbox.empty():
                    return
            else:
                job()
                del job
                reserved = weakref.ref(hand_over := partial(inbox.put))
                self._idle.append(hand_over)
                del hand_over

    def _may_end(self, hand_over: HandOver | None) -> bool:
        if hand_over is None:
            return True
        with contextlib.suppress(ValueError):  # It was taken just now, and a job is on its way.
            self._idle.remove(hand_over)
            return True
        return False


def run_by(hand_over: HandOver, work: Callable[[], T]) -> Task[T]:
    task: Task[T] = Task()
    hand_over(partial(settle, [task], work))
    return task


def shielded(step: Callable[P, T], /, *args: P.args, **kwargs: P.kwargs) -> T:
    """Run a step where no signal handler can interrupt it: never on the main thread.

    An interrupt ends only the wait for the step, which goes on. So the step itself must put
    whatever it opens where something else will close it.
    """
    if not on_main_thread() or sys.is_finalizing():
        return step(*args, **kwargs)
    if is_nested():  # The step could wait for ever for the lock that this thread holds.
        raise nested()
    return run_by(WORKERS.start_or_run, partial(step, *args, **kwargs)).result()


def import_shielded(name: str, package: str | None = None) -> Any:
    """Import a module on its first use. Cache the result, because this waits for a thread.

    An interrupt inside the import machinery can leave the module's lock held, and every other
    thread that needs the module then hangs.
    """
    if is_nested():
        return importlib.import_module(name, package)
    return shielded(importlib.import_module, name, package)


def clean_up(step: Callable[[], object]) -> None:
    """Run a step that may be repeated, shielded, and see it through even after an interrupt.

    A signal handler that has paused our code on this thread cannot wait, and only starts it.
    """
    if is_nested():
        WORKERS.start(step)
        return
    try:
        shielded(step)
    except BaseException:
        if on_main_thread():
            insist(partial(shielded, step))
        raise


WORKERS = Workers()
