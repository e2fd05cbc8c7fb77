"""The soak's operations, written once for the blocking client and for asyncio."""

import asyncio
import contextlib
import time
from concurrent.futures import Future
from inspect import isawaitable

import numpy as np
import tensorwire as tw

from .certificates import tls_of
from .ledger import DONE, INTERRUPTED, LEFT
from .member import PATIENCE
from .payloads import LARGE, LENT, STORED, make, make_several, make_tensor, scribble, writable
from .versions import KEYS, WATCHED

# How often each kind is picked.
WEIGHTS = {
    "call": 470,
    "call_several": 30,
    "call_into": 40,
    "into_cancelled": 8,
    "call_refused": 10,
    "call_anew": 1,
    "submit": 110,
    "submit_cancelled": 3,
    "stream": 60,
    "stream_left": 5,
    "duplex": 8,
    "duplex_left": 3,
    "loans": 80,
    "put": 30,
    "put_pairs": 3,
    "put_again": 3,
    "get": 80,
    "delete": 2,
    "watch": 5,
    "slot": 6,
}
# These make several calls, or change nothing that would tell two runs from one.
UNCOUNTED = ("put_again", "get", "delete", "watch", "slot")
ON_ONE_SERVER = ("put", "put_pairs", *UNCOUNTED)  # Replicas share no store and no slots.


async def outcome(result):
    return await result if isawaitable(result) else result


def _cancel(future):
    """The call has ended afterwards, even if Ctrl-C meets the first attempt to end it."""
    try:
        if not (cancelled := future.cancel()):
            future.exception()
        return cancelled
    except KeyboardInterrupt:
        _cancel(future)
        raise
    finally:
        del future  # Its exception's traceback may lead back to this frame.


class Operation:
    """Each method of WEIGHTS is one kind. It returns LEFT if it gave the call up."""

    def __init__(self, client, path, number, random, member, timeout):
        self.client, self.number, self.random, self.member = client, number, random, member
        self.style, self.lane, self.security, self.target = path
        self._name = f"{number} on {path}"
        self._stream = None  # The one that it has opened.
        self.label = member.seed, number
        self.options = {} if timeout is None else {"timeout": timeout}
        # As a tensor, it leaves the head of the frame as it was.
        self.inputs = {"number": np.int64(number) if random.random() < 0.7 else number}

    def _take(self, got, expected):
        self.member.shelf.take(got, expected, f"a result of operation {self._name}")

    def _either(self, method):
        return f"{method}_async" if self.random.random() < 0.1 else method

    def _moment(self):
        """Seconds that may run out at any point of a call."""
        return 0.03 / 300 ** self.random.random()

    async def _sleep(self, seconds):
        await outcome((asyncio if self.style == "asyncio" else time).sleep(seconds))

    async def _sending(self, value, send):
        """What was sent is the sender's again as soon as `send` ends."""
        value = writable(value)
        try:
            return await outcome(send(value))
        finally:
            scribble(value)

    async def _swap(self, verb, method):
        return await self._sending(
            make(self.label),
            lambda value: verb(method, self.inputs | {"value": value}, **self.options),
        )

    async def call(self):
        self._take(
            await self._swap(self.client.call, self._either("swap")), make((*self.label, -1))
        )

    async def call_several(self):
        inputs = self.inputs | {"value": make_several(self.label)}
        result = self.client.call("swap_several", inputs, **self.options)
        self._take(await outcome(result), make_several((*self.label, -1)))

    async def _filling(self, expected, fill):
        """`fill(target)` returns LEFT or raises if its call ended early."""
        into = np.zeros(expected.nbytes + 64, np.uint8)
        into = np.ndarray(expected.shape, expected.dtype, into, -into.ctypes.data % 64)
        result = LEFT
        try:
            result = LEFT if await outcome(fill(into)) is LEFT else DONE
        finally:
            if result == LEFT:
                self.member.shelf.abandon(into, f"the target of operation {self._name}")
        if result == DONE:
            self._take(into, expected)
        return result

    async def call_into(self):
        await self._filling(
            make_tensor(self.label, LENT),
            lambda into: self.client.call("reuse", self.inputs, into=into, **self.options),
        )

    async def into_cancelled(self):
        return await self._filling(make_tensor(self.label, LARGE), self._cancel_filling)

    async def _cancel_filling(self, into):
        """Cancel when the first bytes show in the target, or sooner."""
        direct = self.style == "asyncio" and self.random.random() < 0.5
        verb = self.client.call if direct else self.client.submit
        future = verb("large", self.inputs, into=into, **self.options)
        if self.style == "asyncio":
            future = asyncio.create_task(future) if direct else await future
        try:
            start, end = into.reshape(-1).view(np.uint8)[:8], time.monotonic() + self._moment()
            while not (start.any() or future.done() or time.monotonic() > end):
                await self._sleep(1e-4)
        finally:
            cancelled = _cancel(future) if self.style == "main" else future.cancel()
            # A task has ended only once it is done, even if this one is cancelled meanwhile.
            while self.style == "asyncio" and not future.done():
                with contextlib.suppress(asyncio.CancelledError):
                    await asyncio.wait([future])
        try:
            return LEFT if cancelled and future.cancelled() else future.result()
        finally:
            del future  # Its exception's traceback leads back to this frame.

    async def call_refused(self):
        try:
            await self._swap(self.client.call, "refuse")
        except tw.UnavailableError as error:
            if str(error) != "refused on purpose" or not error.may_have_run:
                raise
        else:
            raise AssertionError("the handler's error was lost")

    async def call_anew(self):
        """On a connection of its own, which is closed or dropped."""
        make_client, arguments = self.client.__reduce__()
        self.client = make_client(*arguments)
        await self.call()
        if self.random.random() < 0.5:
            await outcome(self.client.close())

    async def submit(self):
        future = await self._swap(self.client.submit, self._either("swap"))
        try:
            result = future.result() if isinstance(future, Future) else await future
            self._take(result, make((*self.label, -1)))
        finally:
            del future  # Its exception's traceback leads back to this frame.

    async def submit_cancelled(self):
        future = await self._swap(self.client.submit, self._either("swap"))
        if not future.cancel():
            future.exception()
        return LEFT

    async def _read(self, stream, labels):
        for label in labels:
            self._take(await outcome(stream.recv()), make(label))

    async def _expect_end(self, stream):
        with contextlib.suppress(EOFError):
            await outcome(stream.recv())
            raise AssertionError("the stream has an item too many")

    async def _leave(self, stream):
        if self.random.random() < 0.7:  # Otherwise it is dropped.
            await outcome(stream.close())
        return LEFT

    def _items(self, count):
        inputs = self.inputs | {"count": count}
        self._stream = self.client.stream(self._either("items"), inputs, **self.options)
        return self._stream

    async def stream(self):
        stream = self._items(count := self.random.randrange(4))
        await self._read(stream, [(*self.label, index) for index in range(count)])
        await self._expect_end(stream)

    async def stream_left(self):
        stream = self._items(self.random.choice([4, 10]))
        await self._read(stream, [(*self.label, i) for i in range(self.random.randrange(3))])
        return await self._leave(stream)

    async def _chat(self):
        stream = self.client.duplex(self._either("chat"), self.inputs, **self.options)
        self._stream = stream
        for index in range(count := self.random.randrange(1, 4)):
            await self._sending(make((*self.label, index)), stream.send)
            if index < count - 1:
                await self._read(stream, [(*self.label, index, -1)])
        return stream, (*self.label, count - 1, -1)

    async def duplex(self):
        stream, unread = await self._chat()
        await outcome(stream.done_sending())
        await self._read(stream, [unread])
        await self._expect_end(stream)

    async def duplex_left(self):
        return await self._leave((await self._chat())[0])

    async def loans(self):
        tensor = make_tensor(self.label, LENT)
        loan = self.client.loan(tensor.shape, tensor.dtype)
        loan.array[...] = tensor
        result = self.client.call("lend", self.inputs | {"value": loan}, **self.options)
        self._take(await outcome(result), make_tensor((*self.label, -1), LENT))

    def _place(self, keys=KEYS):
        return self.security, self.target, self.random.choice(keys)

    def _stored(self, number, round=0):
        value = make((self.member.seed, number, round), STORED)
        return {"number": number, "round": round, "value": value}

    async def _store(self, key, round, form=lambda value: value, **options):
        return await self._sending(
            self._stored(self.number, round),
            lambda value: self.client.put(key, form(value), **self.options | options),
        )

    async def put(self, place=None, round=0, **options):
        place, versions = place or self._place(), self.member.versions
        before = versions.acknowledged(place)
        version = await self._store(place[-1], round, **options)
        assert version > before, f"{place} went from version {before} to {version}"
        versions.note(place, version, (self.number, round))
        versions.acknowledge(place, version)

    async def put_pairs(self):
        await self.put(form=lambda value: iter(value.items()))

    async def put_again(self):
        """A put that has timed out must not land on top of the one that follows it."""
        key = f"of operation {self.number}"
        with contextlib.suppress(tw.DeadlineExceededError):
            await self._store(key, 1, timeout=self._moment())
        await self._store(key, 2)
        await self._sleep(self._moment())
        got = await outcome(self.client.get(key, **self.options))
        assert got["round"] == 2, "a put that had timed out replaced a later one"
        self._take(got, self._stored(self.number, 2))
        await outcome(self.client.delete(key, **self.options))

    async def get(self):
        place, versions = self._place(), self.member.versions
        select = ["number", "round", "value"] if self.random.random() < 0.2 else None
        version = versions.acknowledged(place) or None if self.random.random() < 0.3 else None
        with contextlib.suppress(tw.NotFoundError):
            got = self.client.get(place[-1], version=version, select=select, **self.options)
            got = await outcome(got)
            label = got["number"], got["round"]
            self._take(got, self._stored(*label))
            if version is not None:
                versions.note(place, version, label)

    async def delete(self):
        key = self.random.choice([key for key in KEYS if key not in WATCHED])
        with contextlib.suppress(tw.NotFoundError):
            await outcome(self.client.delete(key, **self.options))

    async def watch(self):
        """A watcher that falls behind its own puts, and those of everybody else."""
        place = self._place(WATCHED)
        self._stream = stream = await outcome(self.client.watch(place[-1], **self.options))
        seen = 0
        for round in range(1, self.random.randrange(3, 8)):
            if self.random.random() < 0.3:  # What a read gave up on must not come later, stale.
                with contextlib.suppress(tw.DeadlineExceededError):
                    seen = await self._read_change(stream, place, seen, self._moment())
            await self.put(place, round)
            if self.random.random() < 0.5:
                seen = await self._read_change(stream, place, seen, PATIENCE / 3)
        await self._leave(stream)

    async def _read_change(self, stream, place, seen, timeout):
        due = max(self.member.versions.acknowledged(place), seen + 1)
        version = (await outcome(stream.recv(timeout))).version
        assert version >= due, f"a watch of {place} gave version {version}, not {due} or later"
        return version

    async def slot(self):
        """Often a first send runs out of time. Unless it filled the slot, the next one must."""
        tensor = make_tensor(self.label, LARGE)
        inputs = self.inputs | {"shape": tensor.shape, "dtype": tensor.dtype.name}
        descriptor = await outcome(self.client.call("open_slot", inputs, **self.options))
        send = tw.aio.send if self.style == "asyncio" else tw.send
        options = self.options | {"lane": self.lane}
        options["tls"] = tls_of(self.member.folder, self.security)

        async def fill(value, **changes):
            await self._sending(value, lambda sent: send(sent, descriptor, **options | changes))

        try:
            await fill(tensor, timeout=self._moment())
        except tw.DeadlineExceededError:
            with contextlib.suppress(tw.NotFoundError):  # Then the first must be in the slot.
                await fill(second := np.flip(tensor))
                tensor = second
        got = await outcome(self.client.call("empty_slot", self.inputs, **self.options))
        self._take(got, tensor)

    async def run_interrupted(self, kind, interrupts):
        try:
            with interrupts.once(self.random):
                return await self.run(kind)
        except KeyboardInterrupt:
            if self._stream is not None:
                await self._leave(self._stream)
            return INTERRUPTED

    async def run(self, kind, cancel_after=None):
        if cancel_after is None:
            return await getattr(self, kind)() or DONE
        task = asyncio.current_task()
        timer = asyncio.get_running_loop().call_later(cancel_after, task.cancel)
        try:
            return await getattr(self, kind)() or DONE
        except asyncio.CancelledError:
            task.uncancel()
            return LEFT
        finally:
            timer.cancel()
