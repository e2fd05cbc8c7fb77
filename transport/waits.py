"""Waiting in asyncio for work on another thread."""

import asyncio
from typing import Any

from .tasks import Task


def wake(waiter: asyncio.Future[None]) -> None:
    if not waiter.done():
        waiter.set_result(None)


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
