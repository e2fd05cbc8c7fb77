"""The soak's operations, written once for the blocking client and for asyncio."""

import asyncio
import contextlib
from concurrent.futures import Future
from inspect import isawaitable

import numpy as np
import tensorwire as tw

from .ledger import DONE, LEFT
from .payloads import LENT, STORED, make, make_tensor, scribble, writable

# How often each kind is picked.
WEIGHTS = {
    "call": 470,
    "call_into": 40,
    "call_refused": 10,
    "call_anew": 0.3,
    "submit": 110,
    "submit_cancelled": 3,
    "stream": 60,
    "stream_left": 5,
    "duplex": 8,
    "duplex_left": 3,
    "loans": 80,
    "put": 30,
    "put_pairs": 3,
    "get": 80,
    "delete": 2,
}
OF_THE_STORE = ("put", "put_pairs", "get", "delete")
UNCOUNTED = ("get", "delete")  # They change nothing that would tell two runs from one.


async def outcome(result):
    return await result if isawaitable(result) else result


class Operation:
    """Each method of WEIGHTS is one kind. It returns LEFT if it gave the call up."""

    def __init__(self, client, number, random, member, timeout):
        self.client, self.number, self.random, self.member = client, number, random, member
        self.label = member.seed, number
        self.options = {} if timeout is None else {"timeout": timeout}
        # As a tensor, it leaves the head of the frame as it was.
        self.inputs = {"number": np.int64(number) if random.random() < 0.7 else number}

    def _take(self, got, expected):
        self.member.shelf.take(got, expected, f"a result of operation {self.number}")

    def _either(self, method):
        return f"{method}_async" if self.random.random() < 0.1 else method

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

    async def call_into(self):
        expected = make_tensor(self.label, LENT)
        into = np.empty(expected.nbytes + 64, np.uint8)
        into = np.ndarray(expected.shape, expected.dtype, into, -into.ctypes.data % 64)
        await outcome(self.client.call("reuse", self.inputs, into=into, **self.options))
        self._take(into, expected)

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
        return self.client.stream(self._either("items"), inputs, **self.options)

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

    def _key(self):
        return f"key {self.random.randrange(4)}"

    def _stored(self, number):
        return {"number": number, "value": make((self.member.seed, number), STORED)}

    async def put(self, form=lambda value: value):
        key = self._key()
        await self._sending(
            self._stored(self.number),
            lambda value: self.client.put(key, form(value), **self.options),
        )

    async def put_pairs(self):
        await self.put(lambda value: iter(value.items()))

    async def get(self):
        select = ["number", "value"] if self.random.random() < 0.2 else None
        with contextlib.suppress(tw.NotFoundError):
            got = await outcome(self.client.get(self._key(), select=select, **self.options))
            self._take(got, self._stored(got["number"]))

    async def delete(self):
        with contextlib.suppress(tw.NotFoundError):
            await outcome(self.client.delete(self._key(), **self.options))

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
