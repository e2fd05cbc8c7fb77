"""Waiting for another thread, in a way that an interrupt cannot break.

The standard library's Condition, Event and Future take a lock in Python code. Ctrl-C can leave
that lock held, and the other thread then hangs. These classes take no lock.
"""

from collections.abc import Callable
from queue import Empty, SimpleQueue
from typing import Any, Generic, TypeVar

from .errors import Error, summary

T = TypeVar("T")


class Waiters:
    """Those who wait for some state to change. Change it first, and then call `notify_all`."""

    __slots__ = ("callbacks",)

    def __init__(self) -> None:
        self.callbacks: set[Callable[[None], object]] = set()

    def notify_all(self) -> None:
        for callback in list(self.callbacks):
            callback(None)

    def wait(self, is_ready: Callable[[], object], timeout: float | None) -> None:
        """Return if `is_ready()`, or else at the next notification or the timeout."""
        inbox: SimpleQueue[None] = SimpleQueue()
        try:
            self.callbacks.add(inbox.put)
            if not is_ready():
                inbox.get(timeout=timeout if timeout is None else max(timeout, 0.0))
        except Empty:
            pass
        finally:
            self.callbacks.discard(inbox.put)


class Task(Generic[T]):
    """The outcome of work on another thread. If it is set twice, the first one counts."""

    __slots__ = ("_outcomes", "waiters")

    def __init__(self) -> None:
        self._outcomes: list[tuple[Any, BaseException | None]] = []
        self.waiters = Waiters()

    def set_result(self, result: T) -> None:
        self._outcomes.append((result, None))
        self.waiters.notify_all()

    def set_exception(self, error: BaseException) -> None:
        self._outcomes.append((None, error))
        self.waiters.notify_all()

    def done(self) -> bool:
        return bool(self._outcomes)

    def wait(self, timeout: float | None = None) -> bool:
        """Whether it was done in time."""
        if not self._outcomes:
            self.waiters.wait(self.done, timeout)
        return bool(self._outcomes)

    def exception(self) -> BaseException | None:
        self.wait()
        return self._outcomes[0][1]

    def result(self) -> T:
        error = self.exception()
        if error is None:
            result: T = self._outcomes[0][0]
            return result
        try:
            # A copy, since the traceback would otherwise lead from this task back to itself.
            raise summary(error) if isinstance(error, Error) else error
        finally:
            del self, error


def settle(task: list[Task[Any]], work: Callable[[], object]) -> None:
    """Give a task the outcome of `work`.

    It comes in a list that is emptied, or the traceback would lead back to it in a cycle.
    """
    try:
        result = work()
    except BaseException as error:
        # One of ours says all in its message. Its traceback would only keep blocks alive.
        task.pop().set_exception(summary(error) if isinstance(error, Error) else error)
    else:
        task.pop().set_result(result)
