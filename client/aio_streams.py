"""The steps of a call in asyncio.

A step runs on the event loop only if it is short and cannot block. Any other runs on a thread.
"""

import asyncio
from collections.abc import Callable, Generator
from functools import partial
from typing import Any, Self

from ..transport.deadline import NEVER, Deadline
from ..transport.errors import Error
from ..transport.interrupts import insist
from ..transport.links.sockets import SocketLink
from ..transport.tasks import Task
from ..transport.waits import ALARM, outcome, outlast, wake
from ..transport.workers import WORKERS, run_by
from .admission import Admission
from .call import END, Call
from .streams import OpenCall, at_the_end, too_late

_IN_FLIGHT: set[Call] = set()  # Polling for one reply would hold up the others.
_STEPS_IN_A_ROW = 32  # A stream that is always ready must still let the loop turn.


async def off_loop(call: Call, step: Callable[[], Any]) -> Any:
    """Run a step on a thread. Cancelling this cancels the call, and waits for the thread."""
    task = None
    try:
        try:
            task = WORKERS.submit(step)
            await outcome(task)
        except asyncio.CancelledError:
            call.cancel()
            if task is not None:
                await outlast(task)
            raise
        return task.result()
    except BaseException as error:
        if not isinstance(error, Error | asyncio.CancelledError):  # The loop may never run again.
            insist(call.close)
            if task is not None:
                insist(task.wait)
        raise
    finally:
        del task  # Its exception's traceback leads back to this frame.


async def admit(call: Call, admission: Admission) -> None:
    turn = admission.enter(call)
    if turn is not None and not await outcome(turn, call.deadline.remaining()):
        call.expire()


async def start(call: Call) -> None:
    if not call.start(eager=True):
        await off_loop(call, call.start)


async def arrival(call: Call, link: SocketLink, deadline: Deadline) -> bool:
    """Wait until a frame begins or the link fails. False if the deadline came first."""
    loop = asyncio.get_running_loop()
    while call.link is link and not call.run(link.has_news):
        if deadline.is_over():
            return False
        waiter: asyncio.Future[None] = loop.create_future()
        timer, fd, interval = None, link.sock.fileno(), link.silence.interval
        if deadline is not NEVER and (nap := deadline.nap()) < interval:
            timer = loop.call_later(nap, wake, waiter)
        sleepers = ALARM.sleepers(loop, interval)
        sleepers.add(waiter)
        call.before_closing = partial(_stop_watching, call, waiter, fd)
        try:
            loop.add_reader(fd, wake, waiter)
            await waiter
        finally:
            _stop_watching(call, waiter, fd)
            sleepers.discard(waiter)
            if timer is not None:
                timer.cancel()
    return True


def _stop_watching(call: Call, waiter: asyncio.Future[None], fd: int) -> None:
    """The loop must forget a descriptor before that is closed, since its number will be reused."""
    if call.before_closing is not None and not (loop := waiter.get_loop()).is_closed():
        loop.remove_reader(fd)
        wake(waiter)
    call.before_closing = None


async def complete(call: Call, admission: Admission | None = None) -> Any:
    """The result of a call with one response."""
    try:
        _IN_FLIGHT.add(call)
        if admission is not None:
            await admit(call, admission)
        if call.link is None:
            call.start(eager=True)
        again, step = True, call.complete
        if isinstance(link := call.link, SocketLink):
            await asyncio.sleep(0)  # Other tasks get their turn while the server works.
            if len(_IN_FLIGHT) == 1:
                link.spin()
            await arrival(call, link, call.deadline)
            again, step = call.receive_now()
        result = await off_loop(call, step) if again else step
        _IN_FLIGHT.discard(call)
        return result
    except BaseException:
        _IN_FLIGHT.discard(call)
        insist(call.close)
        raise


class AsyncResults(OpenCall):
    """The items of a stream. It starts when it is first awaited, entered or iterated over."""

    def __init__(self, call: Call) -> None:
        super().__init__(call)
        self._started = False
        self._steps = 0
        self._starting, self._reading = asyncio.Lock(), asyncio.Lock()
        self._pending: Task[Any] | None = None  # A step that outlives a cancelled wait.

    async def _start(self) -> Self:
        async with self._starting:
            if not self._started:
                try:
                    self._started = True
                    await start(self._call)
                    self._call.let_go()
                except BaseException:
                    insist(self._call.close)
                    raise
        return self

    def __await__(self) -> Generator[Any, None, Self]:
        return self._start().__await__()

    async def _be_fair(self) -> None:
        self._steps += 1
        if not self._steps % _STEPS_IN_A_ROW:
            await asyncio.sleep(0)

    async def _receive(self, timeout: float | None) -> Any:
        self._check_process()
        await self._be_fair()
        if not self._started or self._starting.locked():
            await self._start()
        patience = self._call.deadline.within(timeout)
        try:
            async with self._reading:
                return await self._next(patience, timeout)
        except BaseException as error:
            if not isinstance(error, Error | asyncio.CancelledError):  # An item may be lost.
                insist(self._call.abandon)
            raise

    async def _next(self, patience: Deadline, timeout: float | None) -> Any:
        call = self._call
        step, link = call.receive, call.link
        if self._pending is None and isinstance(link, SocketLink) and not call.backlog:
            if not await arrival(call, link, patience) and patience.at < call.deadline.at:
                raise too_late()
            again, step = call.receive_now()
            if not again:
                return step
        elif call.form.into is not None:
            await self._in_background(call.wait, timeout and patience.remaining())
        if call.form.into is not None:  # Targets are written only while the user awaits an item.
            return await off_loop(call, step)
        return await self._in_background(step, timeout and patience.remaining())

    async def _in_background(self, step: Callable[[], Any], timeout: float | None) -> Any:
        """The outcome of `step`, or of the step that an earlier wait left running."""
        if self._pending is None:
            try:
                self._pending = WORKERS.submit(step)
            except Error:
                self._call.close()  # It must not go on without the item that was begun.
                raise
        if not await outcome(self._pending, timeout):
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
        return value

    async def recv(self, timeout: float | None = None) -> Any:
        """The next item, or EOFError. After a timeout or a cancellation the stream goes on."""
        if (value := await self._receive(timeout)) is END:
            raise at_the_end()
        return value

    async def close(self) -> None:
        if self._inherited:
            return
        self._call.cancel()
        self._started = True
        if self._call.ended:  # An interrupt may have left the locks held.
            self._pending = self._call.backlog = None
            return
        async with self._starting, self._reading:  # The socket must not close under the loop.
            await outlast(run_by(WORKERS.start_or_run, self._call.close))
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
        self._done_sending = value is END
        await self._start()
        async with self._writing:
            if self._call.send(item, eager=True):
                return
            if not await off_loop(self._call, partial(self._call.send, item)) and value is not END:
                async with self._reading:
                    if self._pending is not None:
                        await outcome(self._pending)
                    await off_loop(self._call, self._call.explain_end)

    async def done_sending(self) -> None:
        """End the handler's iteration."""
        if not self._done_sending:
            await self.send(END)
