"""A watch gives what is newest when it is read, and loses no change."""

import asyncio
import signal
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import tensorwire as tw
from tensorwire.client import admission
from tensorwire.client.lanes import LANES
from tensorwire.transport.latest import Latest

from .harness import ServerProcess, eventually


@pytest.fixture(scope="module")
def local():
    with tw.Server(":0", store=tw.Store("64MiB")) as server:
        yield server


@pytest.fixture(params=[*LANES, "in process"])
def store(request, local):
    if request.param == "in process":
        yield local.store
    else:
        with tw.connect(local.address, lane=request.param) as client:
            yield client


def waits(server, key):
    """How many watchers wait for the key just now."""
    return len(server.store.catalog._watched.get(key, (None, ()))[1])


def test_it_gives_the_current_version_and_then_the_newest_when_it_is_read(store, key):
    with pytest.raises(tw.DeadlineExceededError):
        next(store.watch(key, timeout=0.1))
    first = store.put(key, b"abc")
    with store.watch(key) as changes:
        assert next(changes) == tw.Change(key, first, 3)
        last = [store.put(key, fill) for fill in range(200)][-1]
        assert next(changes).version == last
        assert store.get(key, version=last) == 199
        for timeout in (0, 0.05):
            with pytest.raises(tw.DeadlineExceededError, match="no change came in time"):
                changes.recv(timeout)
        last = store.put(key, 1)
        assert changes.recv(0).version == last


def test_it_sees_a_key_that_begins_again_at_the_same_number(store, key):
    changes = store.watch(key)
    store.put(key, b"a", version=0)
    assert next(changes) == (key, 0, 1)
    store.delete(key)
    with pytest.raises(tw.DeadlineExceededError):
        changes.recv(0)
    store.put(key, b"bb", version=0)
    assert next(changes) == (key, 0, 2)


def test_a_put_wakes_a_reader_and_closing_ends_its_wait(local, store, key):
    changes = store.watch(key)
    with ThreadPoolExecutor() as pool:
        readers = [pool.submit(next, changes) for _ in range(2)]
        eventually(lambda: waits(local, key) == 2)
        version = store.put(key, 1)
        eventually(lambda: any(reader.done() for reader in readers) and waits(local, key) == 1)
        changes.close()
    served, refused = sorted(readers, key=lambda reader: reader.exception() is not None)
    assert served.result().version == version
    assert type(refused.exception()) is tw.CancelledError
    with pytest.raises(tw.CancelledError, match="closed"):
        next(changes)
    eventually(lambda: key not in local.store.catalog._watched)


def test_ctrl_c_in_next_loses_no_change(local, store, key):
    def press():
        eventually(lambda: waits(local, key))
        signal.pthread_kill(threading.main_thread().ident, signal.SIGINT)

    changes = store.watch(key)
    with ThreadPoolExecutor() as pool:
        pool.submit(press)
        with pytest.raises(KeyboardInterrupt):
            next(changes)
    version = store.put(key, 1)
    assert next(changes).version == version


def test_it_goes_on_after_a_restart(lane):
    with ServerProcess(store=["1MiB"]) as first, tw.connect(first.address, lane=lane) as client:
        changes = client.watch("k")
        client.put("k", b"a", version=1)
        assert next(changes) == ("k", 1, 1)
        first.kill()
        with pytest.raises(tw.UnavailableError) as caught:
            next(changes)
        assert "next_change" not in str(caught.value)
        with ServerProcess(address=first.address, store=["1MiB"]):
            client.put("k", b"bb", version=1)
            assert next(changes) == ("k", 1, 2)


def test_it_does_not_hold_up_a_stopping_server(lane):
    with (
        tw.Server(":0", store=tw.Store()) as server,
        tw.connect(server.address, lane=lane) as client,
        ThreadPoolExecutor() as pool,
    ):
        readers = [pool.submit(next, client.watch("k"))]
        readers += [pool.submit(next, client.stream("tensorwire.watch", {"key": "k"}))]
        eventually(lambda: waits(server, "k") == 2)
        server.stop(grace=1000)
        for reader in readers:
            with pytest.raises(tw.UnavailableError, match="stopping"):
                reader.result()


def test_a_put_wakes_no_watcher_of_another_key(local, key, monkeypatch):
    woken, wait = [], Latest.wait

    def noting_wait(cell, cursor, timeout):
        woken.append(found := wait(cell, cursor, 60))
        return found

    monkeypatch.setattr(Latest, "wait", noting_wait)
    with ThreadPoolExecutor() as pool:
        reader = pool.submit(next, local.store.watch(key))
        eventually(lambda: waits(local, key))
        for fill in range(50):
            local.store.put("another key", fill)
        version = local.store.put(key, 1)
    assert [change.version for _, change in woken] == [reader.result().version] == [version]


def test_the_stream_for_plain_callers_gives_each_change(client, key):
    first = client.put(key, b"abc")
    with client.stream("tensorwire.watch", {"key": key}) as changes:
        assert next(changes) == {"key": key, "version": first, "nbytes": 3}
        second = client.put(key, b"")
        assert next(changes)["version"] == second


def test_in_asyncio_it_gives_the_newest_and_takes_no_place(local, lane, key, monkeypatch):
    async def main():
        async with tw.aio.connect(local.address, lane=lane) as client:
            changes = await client.watch(key)
            waiting = [asyncio.create_task(anext(client.watch(key))) for _ in range(3)]
            cancelled = asyncio.create_task(changes.recv())
            await asyncio.to_thread(eventually, lambda: waits(local, key) == 4)
            cancelled.cancel()
            first = await client.put(key, 1, timeout=10)
            assert {change.version for change in await asyncio.gather(*waiting)} == {first}
            async for change in changes:
                assert change.version == first
                break
            last = [await client.put(key, fill) for fill in range(200)][-1]
            assert (await anext(changes)).version == last
            with pytest.raises(tw.DeadlineExceededError):
                await changes.recv(0.05)
            closed = asyncio.create_task(changes.recv())
            await asyncio.sleep(0)
            await changes.close()
            with pytest.raises(tw.CancelledError):
                await closed

    monkeypatch.setattr(admission, "MAX_IN_FLIGHT", 2)
    asyncio.run(main())
