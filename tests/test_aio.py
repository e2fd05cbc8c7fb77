"""The asyncio client."""

import asyncio
import contextlib
import functools
import inspect
import os
import random
import threading

import numpy as np
import pytest
import tensorwire as tw
from tensorwire.transport import packed
from tensorwire.transport.deadline import NEVER
from tensorwire.transport.links import shm, sockets

from .harness import MiB, ServerProcess, assert_same, descriptors, echo, random_bytes


def with_client(test):
    """Runs an async test with `aio`, a client of the shared server on each lane."""
    parameters = [p for p in inspect.signature(test).parameters if p != "aio"]

    @functools.wraps(test)
    def run(**fixtures):
        async def main():
            async with tw.aio.connect(fixtures["server"].address, lane=fixtures["lane"]) as aio:
                await test(aio=aio, **{name: fixtures[name] for name in parameters})

        asyncio.run(main())

    names = dict.fromkeys(["server", "lane", *parameters])
    kind = inspect.Parameter.KEYWORD_ONLY
    run.__signature__ = inspect.Signature([inspect.Parameter(name, kind) for name in names])
    return run


async def counted(aio, key, value=1):
    async with asyncio.timeout(10):
        while await aio.call("count", {"key": key}) < value:
            await asyncio.sleep(0.01)


def test_it_has_the_methods_and_arguments_of_the_blocking_client():
    for name, method in inspect.getmembers(tw.Client, inspect.isfunction):
        if not name.startswith("_"):
            twin = inspect.signature(getattr(tw.aio.Client, name))
            assert twin.parameters == inspect.signature(method).parameters, name


@with_client
async def test_calls_of_every_size_run_side_by_side(aio, lane):
    values = [random_bytes(size, size) for size in (1, 30_000, 600_000, 9 * MiB) * 4]
    assert_same(await asyncio.gather(*(echo(aio, value) for value in values)), values)
    assert await asyncio.gather(*(echo(aio, index) for index in range(600))) == list(range(600))
    assert aio.lane == (await aio.call("context"))["lane"] == lane
    assert "echo" in (await aio.describe())["methods"]


@with_client
async def test_errors_and_timeouts(aio, key):
    with pytest.raises(tw.NotFoundError):
        await aio.call("nope", {"value": random_bytes(MiB)})
    with pytest.raises(tw.DeadlineExceededError):
        await aio.call("hold_many", {"key": key}, timeout=0.2)
    await counted(aio, f"{key} cancelled")


@with_client
async def test_submit_hands_the_inputs_back(aio, key):
    array = np.ones(5 * MiB, np.uint8)
    task = await aio.submit("echo", {"value": array})
    array[:] = 2
    assert (await task).max() == 1
    task = await aio.submit("hold_many", {"key": key})
    await counted(aio, key)
    task.cancel()
    await counted(aio, f"{key} cancelled")


@with_client
async def test_streams(aio, key):
    items = [item async for item in aio.stream("numbers", {"n": 5, "size": 2 * MiB})]
    assert [item["data"].max() for item in items] == list(range(5))
    async with aio.stream("numbers", {"n": 1, "fail": True}) as stream:
        await anext(stream)
        for _ in range(2):
            with pytest.raises(tw.RemoteError):
                await anext(stream)
    async for _ in aio.stream("numbers", {"key": key}):
        break
    await counted(aio, f"{key} ended")


@with_client
async def test_a_two_way_stream_survives_timeouts_and_cancelled_waits(aio):
    async def send(stream):
        for _ in range(40):
            await stream.send(np.ones(400_000, np.int32))
        await stream.done_sending()

    async with aio.duplex("totals") as stream:
        with pytest.raises(tw.DeadlineExceededError):
            await stream.recv(0.02)
        sending, seen = asyncio.create_task(send(stream)), []
        with contextlib.suppress(EOFError):
            while True:
                with contextlib.suppress(TimeoutError):
                    async with asyncio.timeout(0.0005):
                        item = await stream.recv()
                        seen.append(item if isinstance(item, str) else item[-1])
        await sending
    assert seen == [*range(1, 41), "done"]


@with_client
async def test_closing_wakes_a_reader_and_send_raises_the_cause(aio):
    stream = await aio.duplex("totals")
    reading = asyncio.create_task(stream.recv())
    await asyncio.sleep(0.05)
    await stream.close()
    with pytest.raises(tw.CancelledError):
        await reading

    async def send_on(stream):
        for _ in range(1000):
            await stream.send("text")
            await asyncio.sleep(0.01)

    async with aio.duplex("totals") as stream:
        with pytest.raises(tw.RemoteError, match="TypeError"):
            await send_on(stream)


@with_client
async def test_a_cancelled_reader_lets_its_stream_go(aio, key, no_gc):
    async def read():
        async for _ in aio.duplex("totals", {"key": key}):
            pass

    task = asyncio.create_task(read())
    await asyncio.sleep(0.3)
    task.cancel()
    await asyncio.wait([task])
    del task
    await counted(aio, f"{key} ended")


@with_client
async def test_cancelling_at_any_point_leaks_nothing(aio, no_gc):
    dice = random.Random(0)
    await echo(aio, 1)
    baseline = descriptors(os.getpid())
    for _ in range(150):
        value = np.ones(dice.choice([10, 600_000, 8 * MiB]), np.uint8)
        task = asyncio.create_task(aio.call("echo", {"value": value}))
        await asyncio.sleep(dice.choice([0, 0, 1e-4, 1e-3, 5e-3]))
        task.cancel()
        with contextlib.suppress(asyncio.CancelledError):
            assert (await task).min() == 1
    assert (await echo(aio, np.ones(MiB))).min() == 1
    lane = aio._endpoint.lane(NEVER)
    assert not lane.busy
    assert descriptors(os.getpid()) <= baseline + 1
    async with asyncio.timeout(10):
        while lane.session and lane.session.outbound.usage()[0]:
            await asyncio.sleep(0.01)


@with_client
async def test_no_large_copy_runs_on_the_loop(aio, monkeypatch):
    on_loop = []

    def watch(owner, name):
        original = getattr(owner, name)

        def watched(*arguments):
            on_loop.append(threading.current_thread() is threading.main_thread())
            return original(*arguments)

        monkeypatch.setattr(owner, name, watched)

    watch(shm, "copy_all")
    watch(packed, "copy_all")
    watch(sockets.SocketLink, "_send_body")
    watch(tw.transport.message.Body, "peek")
    watch(sockets.SocketLink, "_read_into")
    await echo(aio, random_bytes(20 * MiB))
    await aio.put("many", list(random_bytes(20 * MiB).reshape(1024, -1)))
    await aio.delete("many")
    async with aio.duplex("totals") as stream:
        await stream.send(random_bytes(20 * MiB))
        await stream.recv()
    assert set(on_loop) == {False}


def test_it_waits_for_a_server_and_follows_a_restart(lane):
    async def main(address):
        connecting = asyncio.ensure_future(tw.aio.connect(address, lane=lane, wait=60))
        for value in (1, 2):
            with await asyncio.to_thread(ServerProcess, address=address):
                client = await connecting
                assert await echo(client, value) == value
        await client.close()

    with tw.Server(":0") as placeholder:
        pass
    asyncio.run(main(placeholder.address))
