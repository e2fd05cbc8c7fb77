"""Threads that start when work would otherwise wait, and end when they have been idle."""

import contextlib
import operator
import threading
from collections.abc import Callable
from concurrent.futures import Executor, Future
from functools import partial
from queue import Empty, SimpleQueue
from typing import Any, ParamSpec, TypeVar

from . import forks
from .errors import Error, ResourceExhaustedError, summary
from .shortage import no_thread

P = ParamSpec("P")
T = TypeVar("T")
HandOver = Callable[[Callable[[], object]], object]

_IDLE_SECONDS = 2.0


def start_thread(name: str, target: Callable[..., object], *arguments: object) -> threading.Thread:
    try:
        thread = threading.Thread(None, target, name, arguments, daemon=True)
        thread.start()
    except RuntimeError as error:
        raise no_thread(error) from None
    return thread


class Workers(Executor):
    """Work never queues here, so a job may block for as long as it likes."""

    def __init__(self) -> None:
        # One inbox for each idle thread. Whoever removes an inbox from the list owns that thread.
        self._idle: list[SimpleQueue[Callable[[], object]]] = []
        forks.in_child(self, lambda workers: workers._idle.clear())

    def start(self, job: Callable[[], object]) -> None:
        self.reserve()(job)

    def start_or_run(self, job: Callable[[], object]) -> None:
        """For work that must be done and ends by itself: without a thread, it is done here."""
        try:
            hand_over = self.reserve()
        except ResourceExhaustedError:
            hand_over = operator.call
        hand_over(job)

    def reserve(self) -> HandOver:
        """A thread that waits for one job, as the function that must then give it that."""
        try:
            return self._idle.pop().put
        except IndexError:
            inbox: SimpleQueue[Callable[[], object]] = SimpleQueue()
        start_thread("tensorwire-worker", self._work, inbox)
        return inbox.put

    def submit(self, fn: Callable[P, T], /, *args: P.args, **kwargs: P.kwargs) -> Future[T]:
        return run_by(self.start, partial(fn, *args, **kwargs))

    def _work(self, inbox: SimpleQueue[Callable[[], object]]) -> None:
        while True:
            try:
                job = inbox.get(timeout=_IDLE_SECONDS)
            except Empty:
                with contextlib.suppress(ValueError):  # Taken just now: the job is on its way.
                    self._idle.remove(inbox)
                    return
            else:
                job()
                del job
                self._idle.append(inbox)


def run_by(hand_over: HandOver, work: Callable[[], T]) -> Future[T]:
    future: Future[T] = Future()
    future.set_running_or_notify_cancel()
    hand_over(partial(settle, [future], work))
    return future


def settle(future: list[Future[Any]], work: Callable[[], object]) -> None:
    """Give a future the outcome of `work`.

    It comes in a list that is emptied, or the traceback would lead back to it in a cycle.
    """
    try:
        result = work()
    except BaseException as error:
        # One of ours says all in its message. Its traceback would only keep blocks alive.
        future.pop().set_exception(summary(error) if isinstance(error, Error) else error)
    else:
        future.pop().set_result(result)


WORKERS = Workers()
