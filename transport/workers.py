"""Threads that start when work would otherwise wait, and end when they have been idle."""

import contextlib
import threading
from collections.abc import Callable
from concurrent.futures import Executor, Future
from functools import partial
from queue import Empty, SimpleQueue
from typing import Any, ParamSpec, TypeVar

from . import forks
from .errors import Error, ResourceExhaustedError, summary

P = ParamSpec("P")
T = TypeVar("T")

_IDLE_SECONDS = 2.0


class Workers(Executor):
    """Work never queues here, so a job may block for as long as it likes."""

    def __init__(self) -> None:
        # One inbox for each idle thread. Whoever removes an inbox from the list owns that thread.
        self._idle: list[SimpleQueue[Callable[[], object]]] = []
        forks.in_child(self, lambda workers: workers._idle.clear())

    def start(self, job: Callable[[], object]) -> None:
        try:
            self._idle.pop().put(job)
        except IndexError:
            inbox: SimpleQueue[Callable[[], object]] = SimpleQueue()
            inbox.put(job)
            thread = threading.Thread(None, self._work, "tensorwire-worker", (inbox,), daemon=True)
            try:
                thread.start()
            except RuntimeError as error:
                raise ResourceExhaustedError(f"cannot start a thread: {error}") from None

    def submit(self, fn: Callable[P, T], /, *args: P.args, **kwargs: P.kwargs) -> Future[T]:
        future: Future[T] = Future()
        future.set_running_or_notify_cancel()
        self.start(partial(settle, [future], partial(fn, *args, **kwargs)))
        return future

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
