"""When a wait must end: at a point in time, or when the caller has gone."""

import math
import numbers
import os
from collections.abc import Callable
from contextvars import ContextVar
from time import monotonic
from typing import TypeVar

from .errors import CancelledError, DeadlineExceededError, InvalidArgumentError
from .tasks import Task

T = TypeVar("T")

_WATCH_INTERVAL = 0.05
_LONGEST_NAP = 3600.0
_LONGEST_TIMEOUT = 1e8  # Three years. Longer ones overflow in gRPC, and mean "never" anyway.


class Deadline:
    __slots__ = ("at", "is_cancelled")

    def __init__(self, at: float = math.inf, is_cancelled: Callable[[], bool] | None = None):
        self.at = at
        self.is_cancelled = is_cancelled

    def within(self, timeout: float | None) -> "Deadline":
        """This deadline, or `timeout` seconds from now if that comes first."""
        if timeout is None:
            return self
        if not isinstance(timeout, (float, int, numbers.Real)) or math.isnan(timeout):
            raise InvalidArgumentError(f"timeout must be a number of seconds, not {timeout!r}")
        if timeout > _LONGEST_TIMEOUT:
            return self
        return Deadline(min(self.at, monotonic() + float(timeout)), self.is_cancelled)

    def lift(self) -> None:
        self.at, self.is_cancelled = math.inf, None

    def remaining(self) -> float | None:
        return None if self.at == math.inf else max(0.0, self.at - monotonic())

    def is_over(self) -> bool:
        return self.at <= monotonic() or (self.is_cancelled is not None and self.is_cancelled())

    def nap(self) -> float:
        """How many seconds to sleep before asking again whether the wait is over."""
        longest = _LONGEST_NAP if self.is_cancelled is None else _WATCH_INTERVAL
        return max(0.0, min(self.at - monotonic(), longest))

    def check(self) -> float:
        """Raise if the wait is over. Otherwise, `nap`."""
        if not (nap := self.nap()):
            raise DeadlineExceededError("the timeout passed")
        if self.is_cancelled is not None and self.is_cancelled():
            raise CancelledError("the caller has gone")
        return nap

    def wait(self, task: Task[T]) -> T:
        """The task's result. It is left running if the deadline comes first."""
        while not task.done():
            task.wait(self.check())
        try:
            return task.result()
        finally:
            del task  # Its exception's traceback leads back to this frame.


NEVER = Deadline()
# In a handler, the deadline of its call. Calls that the handler makes inherit it.
CURRENT: ContextVar[Deadline] = ContextVar("tensorwire.deadline", default=NEVER)
os.register_at_fork(after_in_child=lambda: CURRENT.set(NEVER))
