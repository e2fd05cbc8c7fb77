"""Each operation of a client, on values that say which call they belong to."""

import itertools
from collections import deque

import numpy as np
import tensorwire as tw

from ..harness import KiB, MiB

SIZES = (66 * KiB, 270 * KiB, 100)
STORED = (MiB, 70 * KiB, 100)


class Ledger:
    """It makes values, and keeps some results, which must never change."""

    def __init__(self, key):
        self.key = key
        self._fills = itertools.cycle(range(1, 250))
        self._kept = deque(maxlen=8)

    def value(self, sizes=SIZES):
        return [np.full(size, next(self._fills), np.uint8) for size in sizes]

    def keep(self, got, sent):
        pairs = [(array, len(twin), twin[0]) for array, twin in zip(got, sent, strict=True)]
        self._kept.append(pairs)
        assert_filled(pairs)

    def check(self):
        for pairs in self._kept:
            assert_filled(pairs)

    def clear(self):
        self._kept.clear()


def assert_filled(pairs):
    for array, size, fill in pairs:
        # Blocks are whole pages, so one that is handed out twice shows in these bytes.
        assert (len(array), set(array[::4096].tolist()), array[-1]) == (size, {fill}, fill)


def call(client, ledger):
    sent = ledger.value()
    ledger.keep(client.call("echo", {"value": sent}, timeout=60), sent)


def call_into(client, ledger):
    sent = ledger.value()
    targets = [np.zeros_like(array) for array in sent]
    ledger.keep(client.call("echo", {"value": sent}, into=targets), sent)


def failing_call(client, ledger):
    try:
        client.call("fail", {"kind": "NotFoundError", "value": ledger.value()})
    except tw.NotFoundError:
        return
    raise AssertionError("it did not fail")


def submit(client, ledger):
    sent = ledger.value()
    ledger.keep(client.submit("echo", {"value": sent}).result(), sent)


def cancel(client, ledger):
    future = client.submit("hold_many", {"key": ledger.key}, into=np.zeros(8))
    try:
        assert future.cancel()
    except KeyboardInterrupt:
        future.cancel()
        raise


def stream(client, ledger):
    with client.stream("numbers", {"n": 2, "size": SIZES[0]}) as items:
        for index, item in enumerate(items):
            ledger.keep([item["data"]], [np.full(SIZES[0], index, np.uint8)])


def duplex(client, ledger):
    [sent] = ledger.value(SIZES[:1])
    with client.duplex("totals") as talk:
        talk.send(sent)
        ledger.keep([talk.recv(60)], [sent])


def loan(client, ledger):
    [sent] = ledger.value(SIZES[1:2])
    with client.loan(len(sent), "uint8") as lent:
        lent.array[:] = sent
        ledger.keep([lent.array], [sent])
        ledger.keep([client.call("echo", {"value": lent})], [sent])


def put_and_get(store, ledger):
    sent = ledger.value(STORED)
    store.put(ledger.key, sent)
    ledger.keep(store.get(ledger.key), sent)


def upload(store, ledger):
    sent = ledger.value(SIZES[:2])
    store.put(ledger.key, iter(enumerate(sent)))
    targets = dict(enumerate(map(np.zeros_like, sent)))
    ledger.keep(store.get(ledger.key, into=targets).values(), sent)


async def call_async(client, ledger):
    sent = ledger.value()
    ledger.keep(await client.call("echo", {"value": sent}), sent)


async def submit_async(client, ledger):
    sent = ledger.value()
    ledger.keep(await (await client.submit("echo", {"value": sent})), sent)


async def duplex_async(client, ledger):
    [sent] = ledger.value(SIZES[:1])
    async with client.duplex("totals") as talk:
        await talk.send(sent)
        ledger.keep([await talk.recv(60)], [sent])


async def put_and_get_async(client, ledger):
    sent = ledger.value(STORED)
    await client.put(ledger.key, sent)
    ledger.keep(await client.get(ledger.key), sent)


BLOCKING = call, call_into, failing_call, submit, cancel, stream, duplex, loan, put_and_get, upload
ASYNCIO = call_async, submit_async, duplex_async, put_and_get_async
