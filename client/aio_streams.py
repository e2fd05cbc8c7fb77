"""The steps of a call in asyncio.

A step runs on the event loop only if it is short and cannot block. Any other runs on a thread.
"""

import asyncio
from collections.abc import Callable, Generator
from functools import partial
from typing import Any, Self

from ..transport.deadline import NEVER, Deadline
from ..transport.errors import Error
from ..transport.links.sockets import SocketLink
from ..transport.tasks import Task
from ..transport.waits import outcome, outlast, wake
from ..transport.workers import WORKERS, run_by
from .call import END, Call
from .streams import OpenCall, at_the_end, too_late

_IN_FLIGHT: set[Call] = set()  # Polling for one reply would hold up the others.
_STEPS_IN_A_ROW = 32  # A stream that is always ready must still let the loop turn.
_LONGEST_NAP = 5.0  # Between looks at a link whose peer may have gone silent.


async def off_loop(call: Call, step: Callable[[], Any]) -> Any:
    """Run a step on a thread. Cancelling this cancels the call, and waits for the thread."""
    future = WORKERS.submit(step)
    try:
        await outcome(future)
        return future.result()
    except asyncio.CancelledError:
        call.cancel()
        await outlast(future)
        raise
    finally:
        del future  # Its exception's traceback leads back to this frame.


async def start(call: Call) -> None:
    if not call.start(eager=True):
        await off_loop(call, call.start)


async def arrival(link: SocketLink, deadline: Deadline) -> bool:
    """Wait until a frame begins or the link fails. False if the deadline came first."""
    loop, fd = asyncio.get_running_loop(), link.sock.fileno()
    while not link.has_news():
        if deadline.is_over():
            return False
        waiter: asyncio.Future[None] = loop.create_future()
        timer = None
        if deadline is not NEVER or link.can_fall_silent:
            timer = loop.call_later(min(deadline.nap(), _LONGEST_NAP), wake, waiter)
        loop.add_reader(fd, wake, waiter)
        try:
            await waiter
        finally:
            loop.remove_reader(fd)
            if timer is not None:
                timer.cancel()
    return True


def receive_now(call: Call, link: SocketLink) -> tuple[bool, Any]:
    """(False, the next value) if it is all there. Otherwise (True, the step that is left)."""
    if not link.has_header():
        return True, call.receive
    head = call.receive_head()
    if head is None:
        return True, call.receive
    if link.is_light(head, call.form):
        return False, call.receive_value(head)
    return True, partial(call.receive_value, head)


async def complete(call: Call) -> Any:
    """The result of a call with one response."""
    _IN_FLIGHT.add(call)
    try:
        if call.link is None:
            call.start(eager=True)
        step: Any = call.complete
        if isinstance(link := call.link, SocketLink):
            await asyncio.sleep(0)  # Other tasks get their turn while the server works.
            if len(_IN_FLIGHT) == 1:
                link.spin()
            await arrival(link, call.deadline)
            again, step = receive_now(call, link)
            if not again:
                return step
        return await off_loop(call, step)
    finally:
        _IN_FLIGHT.discard(call)
        if not call.ended:
            call.close()


class AsyncResults(OpenCall):
    """The items of a stream. It starts when it is first awaited, entered or iterated over."""

    def __init__(self, call: Call, convert: Callable[[Any], Any] | None = None) -> None:
        super().__init__(call, convert)
        self._started = False
        self._steps = 0
        self._starting, self._reading = asyncio.Lock(), asyncio.Lock()
        self._pending: Task[Any] | None = None  # A read that outlives a cancelled wait.

    async def _start(self) -> Self:
        async with self._starting:
            if not self._started:
                self._started = True
                try:
                    await start(self._call)
                except BaseException:
                    self._reader.close()
                    raise
                self._call.let_go()
        return self

    def __await__(self) -> Generator[Any, None, Self]:
        return self._start().__await__()

    async def _be_fair(self) -> None:
        self._steps += 1
        if not self._steps % _STEPS_IN_A_ROW:
            await asyncio.sleep(0)

    async def _receive(self, timeout: float | None) -> Any:
        await self._be_fair()
        if not self._started or self._starting.locked():
            await self._start()
        call, reader = self._call, self._reader
        patience = call.deadline.within(timeout)
        async with self._reading:
            if self._pending is None:
                step, link = call.receive, call.link
                if isinstance(link, SocketLink) and not (reader.backlog or reader.inherited):
                    if not await arrival(link, patience) and patience.at < call.deadline.at:
                        raise too_late()
                    again, step = reader.note_failure(partial(receive_now, call, link))
                    if not again:
                        return step
                try:
                    self._pending = WORKERS.submit(reader.next, step)
                except Error:
                    reader.close()  # It must not go on without the item that was begun.
                    raise
            if not await outcome(self._pending, timeout and patience.remaining()):
                raise too_late()
            try:
                return self._pending.result()
            finally:
                self._pending = None

    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> Any:
        if (value := await self._receive(None)) is END:
            raise StopAsyncIteration
        return self._deliver(value)

    async def recv(self, timeout: float | None = None) -> Any:
        """The next item, or EOFError. After a timeout or a cancellation the stream goes on."""
        if (value := await self._receive(timeout)) is END:
            raise at_the_end()
        return self._deliver(value)

    async def close(self) -> None:
        self._call.cancel()
        self._started = True
        async with self._starting, self._reading:  # The socket must not close under the loop.
            await outlast(run_by(WORKERS.start_or_run, self._reader.close))
            self._pending = None

    aclose = close

    async def __aenter__(self) -> Self:
        return await self._start()

    async def __aexit__(self, *exception: object) -> None:
        await self.close()


class AsyncDuplex(AsyncResults):
    """A two-way stream. One task may send while another receives."""

    def __init__(self, call: Call) -> None:
        super().__init__(call)
        self._writing = asyncio.Lock()

    async def send(self, value: Any) -> None:
        """Cancelling this while it waits cancels the stream: the item may be half sent."""
        await self._be_fair()
        item = self._item(value)
        await self._start()
        async with self._writing:
            if self._call.send(item, eager=True):
                return
            if not await off_loop(self._call, partial(self._call.send, item)) and value is not END:
                async with self._reading:
                    if self._pending is not None:
                        await outcome(self._pending)
                    await off_loop(self._call, self._reader.explain_end)

    async def done_sending(self) -> None:
        """End the handler's iteration."""
        if not self._done_sending:
            await self.send(END)
