"""The event loop that `async def` handlers share, driven from the thread of each call."""

import asyncio
import contextlib
import threading
from collections.abc import Generator
from queue import Empty, SimpleQueue
from types import AsyncGeneratorType
from typing import Any

from ..transport.deadline import Deadline
from ..transport.waits import wake
from ..transport.workers import start_thread
from .gate import Turn


class Loop:
    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._loop: asyncio.AbstractEventLoop | None = None

    def _running(self) -> asyncio.AbstractEventLoop:
        with self._lock:
            if self._loop is None:
                with contextlib.ExitStack() as undo:
                    loop = undo.enter_context(contextlib.closing(asyncio.new_event_loop()))
                    start_thread("tensorwire-asyncio", _run, loop)
                    undo.pop_all()
                self._loop = loop
            return self._loop

    def close(self) -> None:
        """It stops once its tasks have ended."""
        with self._lock:
            loop, self._loop = self._loop, None
        if loop is not None:
            asyncio.run_coroutine_threadsafe(_wind_down(), loop)

    def drive(self, body: Any, deadline: Deadline, turn: Turn) -> Generator[Any, None, Any]:
        """A coroutine or async generator as a generator. All of it runs in one task.

        When the deadline ends, or this is closed, the task is cancelled and waited for.
        """
        loop = self._running()
        outbox: SimpleQueue[tuple[str, Any]] = SimpleQueue()
        tasks: list[asyncio.Task[tuple[str, Any]]] = []

        def start(body: Any) -> None:
            turn.runner = task = loop.create_task(_work(body, outbox))
            task.add_done_callback(lambda _: outbox.put(("ended", None)))
            tasks.append(task)

        loop.call_soon_threadsafe(start, body)
        del body
        kind = ""
        try:
            while True:
                try:
                    kind, content = outbox.get(timeout=deadline.check())
                except Empty:
                    continue
                if kind == "item":
                    yield content.pop()
                    loop.call_soon_threadsafe(wake, content.pop())
                elif kind == "result":
                    return content.pop()
                else:
                    raise content.pop() if content else asyncio.CancelledError
        finally:
            if kind in ("", "item"):
                # Twice through the loop, so that the task has begun and its `finally` will run.
                loop.call_soon_threadsafe(loop.call_soon, lambda: tasks[0].cancel())
                while outbox.get()[0] != "ended":
                    pass


async def _work(body: Any, outbox: SimpleQueue[tuple[str, Any]]) -> Any:
    """Contents go in lists that the other thread empties, so that no frame here keeps them."""
    try:
        if isinstance(body, AsyncGeneratorType):
            async with contextlib.aclosing(body):
                async for item in body:
                    resumed = asyncio.get_running_loop().create_future()
                    outbox.put(("item", [resumed, item]))
                    del item
                    await resumed
            outbox.put(("result", [None]))
        else:
            outbox.put(("result", [await body]))
    except BaseException as error:  # SystemExit would end the loop.
        outbox.put(("error", [error]))


def _run(loop: asyncio.AbstractEventLoop) -> None:
    with contextlib.closing(loop):
        loop.run_forever()


async def _wind_down() -> None:
    others = asyncio.all_tasks() - {asyncio.current_task()}
    for task in others:
        task.cancel()
    await asyncio.gather(*others, return_exceptions=True)
    loop = asyncio.get_running_loop()
    loop.call_soon(loop.stop)
