"""Promise 3: nothing writes to a target once its call has ended, however it ended."""

import asyncio
import concurrent.futures
import contextlib
import time

import numpy as np
import pytest
import tensorwire as tw

from .harness import MiB, count, echo, eventually

SIZE = 64 * MiB
INPUTS = {"size": SIZE, "fill": 1}


def assert_left_alone(client, target):
    target[:] = 7
    assert echo(client, 1) == 1
    time.sleep(0.05)
    assert target.min() == 7


def is_being_written(target):
    return target[:: 4 * MiB].any()


def test_a_cancelled_future_writes_no_more(client):
    target, cancelled = np.empty(SIZE, np.uint8), 0
    for wait in [False, *[True] * 4]:
        target[:] = 0
        future = client.submit("full", INPUTS, into=target)
        while wait and not is_being_written(target):
            time.sleep(0.0002)
        cancelled += future.cancel()
        assert future.done()
        assert_left_alone(client, target)
    assert cancelled


def test_a_future_is_done_only_after_the_last_write_when_its_client_closes(server, client, lane):
    target = np.zeros(SIZE, np.uint8)
    with tw.connect(server.address, lane=lane) as other:
        future = other.submit("full", INPUTS, into=target)
        while not is_being_written(target):
            time.sleep(0.0002)
    future.exception(10)
    assert_left_alone(client, target)


def test_a_cancelled_task_writes_no_more(server, client, lane):
    async def main():
        async with tw.aio.connect(server.address, lane=lane) as other:
            for _ in range(4):
                target = np.zeros(SIZE, np.uint8)
                task = await other.submit("full", INPUTS, into=target)
                while not is_being_written(target):
                    await asyncio.sleep(0)
                task.cancel()
                with contextlib.suppress(asyncio.CancelledError):
                    await task
                assert_left_alone(client, target)

    asyncio.run(main())


def test_an_asyncio_stream_writes_only_while_it_is_read(server, client, lane, key):
    async def main():
        target = np.zeros(2 * MiB, np.uint8)
        async with (
            tw.aio.connect(server.address, lane=lane) as other,
            other.duplex("totals", {"key": key}, into=target) as stream,
        ):
            with pytest.raises(tw.DeadlineExceededError):
                await stream.recv(0.01)
            await stream.send(np.ones(2 * MiB, np.uint8))
            eventually(lambda: count(client, key))
            await asyncio.sleep(0.2)
            assert not target.any()
            assert await stream.recv() is target
            assert target.all()

    asyncio.run(main())


def test_a_failed_send_does_not_write_over_the_item_in_hand(client, key):
    target, item = np.zeros(MiB, np.uint8), np.ones(MiB, np.uint8)
    with client.duplex("totals", {"key": key}, into=target) as stream:
        for value in (item, item, "this cannot be added"):
            stream.send(value)
        assert stream.recv().max() == 1
        eventually(lambda: count(client, f"{key} ended"))
        with contextlib.suppress(tw.CancelledError):
            for _ in range(100):
                stream.send(0)
        assert target.max() == 1
        assert stream.recv().min() == 2
        with pytest.raises(tw.RemoteError):
            stream.recv()


def test_futures_work_with_the_standard_library(client, key):
    slow, quick, called = (
        client.submit("hold_many", {"key": key}),
        client.submit("add", {"a": 1}),
        [],
    )
    slow.add_done_callback(lambda future: called.append(future.cancelled()))
    done, waiting = concurrent.futures.wait([slow, quick], 10, "FIRST_COMPLETED")
    assert (done, waiting, quick.done(), quick.cancel()) == ({quick}, {slow}, True, False)
    with pytest.raises(TimeoutError):
        slow.result(0.01)
    assert slow.cancel()
    assert (called, list(concurrent.futures.as_completed([slow], 0))) == ([True], [slow])
    with pytest.raises(concurrent.futures.CancelledError):
        slow.result()
