"""The items that the caller of a two-way method sends."""

import asyncio
import threading
from collections.abc import Callable
from types import GenericAlias
from typing import Any, Self

from ..transport.form import Form
from ..transport.tasks import Task
from ..transport.waits import outcome, outlast
from ..transport.workers import WORKERS
from .gate import Turn

END = object()


class Stream:
    """Passed to a handler's parameter that is annotated with this class.

    Iterate over it, with `for` or `async for`. While the handler's own thread or task waits for
    an item, other calls have its turn. If the caller leaves, this raises `CancelledError`.
    """

    def __init__(self, read: Callable[..., Any], turn: Turn) -> None:
        self._read = read
        self._turn = turn
        self._pending: Task[Any] | None = None

    __class_getitem__ = classmethod(GenericAlias)  # type: ignore[var-annotated]

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> Any:
        own = self._turn.runner is threading.current_thread()
        if own:
            self._turn.give()
        try:
            item = self._read()
        finally:
            if own:
                self._turn.resume()
        if item is END:
            raise StopIteration
        return item

    def read_as(self, form: Form) -> Any:
        """For built-in methods: the next item in another form, with no change of turn."""
        return self._read(form)

    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> Any:
        # The read outlives a cancelled wait, so that a timeout around this loses no item.
        self._pending = self._pending or WORKERS.submit(self._read)
        own = _runs_for(self._turn.runner)
        if own:
            self._turn.give()
        try:
            await outcome(self._pending)
        finally:
            if own and not self._turn.try_resume():
                await outlast(WORKERS.submit(self._turn.resume))
        try:
            item = self._pending.result()
        finally:
            self._pending = None
        if item is END:
            raise StopAsyncIteration
        return item


def _runs_for(runner: object) -> bool:
    """Whether this is the handler's task, or one that it can only wait for.

    Python 3.11's `wait_for` makes such a task, and wakes its caller through a callback on it.
    """
    task, awaited = asyncio.current_task(), getattr(runner, "_fut_waiter", None)
    callbacks = getattr(task, "_callbacks", None) or ()
    woken = (argument for callback, _ in callbacks for argument in getattr(callback, "args", ()))
    return task is runner or (awaited is not None and awaited in (task, *woken))
