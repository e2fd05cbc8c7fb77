"""Waiting in asyncio for work on another thread."""

import asyncio
from concurrent.futures import Future
from typing import Any


def wake(waiter: asyncio.Future[None]) -> None:
    if not waiter.done():
        waiter.set_result(None)


async def outcome(future: Future[Any], timeout: float | None = None) -> bool:
    """Wait until the future is done, and say whether it is. Cancelling this leaves it alone."""
    if future.done():
        return True
    loop = asyncio.get_running_loop()
    waiter: asyncio.Future[None] = loop.create_future()

    def notify(_: object) -> None:
        try:
            loop.call_soon_threadsafe(wake, waiter)
        except RuntimeError:  # The loop has closed.
            pass

    future.add_done_callback(notify)
    timer = None if timeout is None else loop.call_later(timeout, wake, waiter)
    try:
        await waiter
    finally:
        if timer is not None:
            timer.cancel()
    return future.done()


async def outlast(future: Future[Any]) -> None:
    """Wait until the future is done. A cancellation takes effect only then."""
    cancelled = False
    while not future.done():
        try:
            await outcome(future)
        except asyncio.CancelledError:
            cancelled = True
    if cancelled:
        raise asyncio.CancelledError
