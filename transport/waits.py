"""Waiting in asyncio for work on another thread."""

import asyncio
from concurrent.futures import Future
from typing import Any


def wake(waiter: asyncio.Future[None]) -> None:
    if not waiter.done():
        waiter.set_result(None)


def _notify(waiters: set[asyncio.Future[None]]) -> None:
    for waiter in list(waiters):
        try:
            waiter.get_loop().call_soon_threadsafe(wake, waiter)
        except RuntimeError:  # The loop has closed.
            pass


async def outcome(future: Future[Any], timeout: float | None = None) -> bool:
    """Wait until the future is done, and say whether it is. Cancelling this leaves it alone."""
    if future.done():
        return True
    loop = asyncio.get_running_loop()
    waiter: asyncio.Future[None] = loop.create_future()

    # A callback cannot be removed, so one serves all the waits that a future ever has.
    waiters: set[asyncio.Future[None]] = set()
    if (known := vars(future).setdefault("asyncio_waiters", waiters)) is waiters:
        waiters.add(waiter)
        future.add_done_callback(lambda _: _notify(known))
    else:
        known.add(waiter)
        if future.done():
            wake(waiter)
    timer = None if timeout is None else loop.call_later(timeout, wake, waiter)
    try:
        await waiter
    finally:
        known.discard(waiter)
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
