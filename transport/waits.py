"""Waiting in asyncio for work on another thread, or for a while."""

import asyncio
import weakref
from contextvars import Context
from time import monotonic
from typing import Any

from .tasks import Task


def wake(waiter: asyncio.Future[None]) -> None:
    try:
        waiter.set_result(None)
    except asyncio.InvalidStateError:  # Asking first would not do: Ctrl-C may cancel it in between.
        pass


class Alarm:
    """A timer that many waits share. One for each would add a tenth to a small call."""

    def __init__(self) -> None:
        # The loop of the newest timer, the time until which waits may join it, and those waits.
        self._newest: tuple[weakref.ref[Any], float, set[asyncio.Future[None]]] | None = None

    def sleepers(self, loop: asyncio.AbstractEventLoop, within: float) -> set[asyncio.Future[None]]:
        """A set whose members are woken within that many seconds."""
        newest, now = self._newest, monotonic()
        if newest is not None and newest[0]() is loop and now < newest[1] <= now + within / 2:
            return newest[2]
        sleepers: set[asyncio.Future[None]] = set()
        # An empty context, or the timer would keep the variables of this task alive.
        loop.call_later(within, _wake_all, sleepers, context=Context())
        self._newest = weakref.ref(loop), now + within / 2, sleepers
        return sleepers


def _wake_all(sleepers: set[asyncio.Future[None]]) -> None:
    for waiter in sleepers:
        wake(waiter)


ALARM = Alarm()


async def outcome(task: Task[Any], timeout: float | None = None) -> bool:
    """Wait until the task is done, and say whether it is. Cancelling this leaves it alone."""
    if task.done():
        return True
    loop = asyncio.get_running_loop()
    waiter: asyncio.Future[None] = loop.create_future()

    def notify(_: None) -> None:
        try:
            loop.call_soon_threadsafe(wake, waiter)
        except RuntimeError:  # The loop has closed.
            pass

    timer = None if timeout is None else loop.call_later(timeout, wake, waiter)
    try:
        task.waiters.callbacks.add(notify)
        if not task.done():
            await waiter
    finally:
        task.waiters.callbacks.discard(notify)
        if timer is not None:
            timer.cancel()
    return task.done()


async def outlast(task: Task[Any]) -> None:
    """Wait until the task is done. A cancellation takes effect only then."""
    cancelled = False
    while not task.done():
        try:
            await outcome(task)
        except asyncio.CancelledError:
            cancelled = True
    if cancelled:
        raise asyncio.CancelledError
