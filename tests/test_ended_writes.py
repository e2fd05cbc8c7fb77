"""A put, a delete or a send that has ended does nothing later, and stands in nobody's way."""

import asyncio
import threading
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import numpy as np
import pytest
import tensorwire as tw
from tensorwire.client.store import Write
from tensorwire.server import store as store_module
from tensorwire.server import store_methods
from tensorwire.server.stream import Stream
from tensorwire.server.writes import Writes
from tensorwire.transport import builtin
from tensorwire.transport.deadline import NEVER

from .harness import MiB, assert_same, eventually, random_bytes

WRITES = {
    "packed": lambda client: client.put("k", "late", timeout=0.2),
    "in pieces": lambda client: client.put("k", [np.ones(3)] * 2, timeout=0.2),
    "streamed": lambda client: client.put("k", iter([("a", np.ones(3))]), timeout=0.2),
    "delete": lambda client: client.delete("k", timeout=0.2),
}


@pytest.fixture
def local():
    with tw.Server(":0", store=tw.Store("20MiB")) as server:
        yield server


@pytest.fixture(params=["blocking", "asyncio"])
def writer(request, local, lane):
    """One client, which has the blocking interface either way."""
    if request.param == "blocking":
        with tw.connect(local.address, lane=lane) as client:
            yield client
        return

    class Blocking:
        def __getattr__(self, name):
            return lambda *given, **options: runner.run(getattr(client, name)(*given, **options))

    with asyncio.Runner() as runner:
        client = runner.run(tw.aio.connect(local.address, lane=lane).__aenter__())
        yield Blocking()
        runner.run(client.close())


def hold_once(monkeypatch, owner, name, after=False):
    """The next thread that comes to a method waits there, until the event is set."""
    go, first, original = threading.Event(), [True], getattr(owner, name)

    def held(*arguments):
        pause = partial(go.wait, 30 if first and first.pop() else 0)
        if not after:
            pause()
        try:
            return original(*arguments)
        finally:
            if after:
                pause()

    monkeypatch.setattr(owner, name, held)
    return go


def until_idle(server):
    eventually(lambda: not server._service.calls)


@pytest.mark.parametrize("after", [False, True], ids=["before it begins", "once it has begun"])
@pytest.mark.parametrize("late", WRITES)
def test_a_write_that_timed_out_never_lands_after_the_next(local, writer, late, after, monkeypatch):
    # As behind a proxy, the server does not learn that the first call has ended.
    monkeypatch.setattr(
        store_methods, "_write", lambda key, v, ids: store_methods.Write(key, v, NEVER, ids)
    )
    go = hold_once(monkeypatch, Writes, "begin", after)
    with pytest.raises(tw.DeadlineExceededError):
        WRITES[late](writer)
    version = writer.put("k", "acknowledged")
    go.set()
    until_idle(local)
    assert (local.store.get("k"), local.store.keys()["k"]["version"]) == ("acknowledged", version)


@pytest.mark.parametrize("late", WRITES)
def test_a_write_whose_call_is_over_commits_nothing(local, writer, late, monkeypatch):
    local.store.put("k", "kept")
    go = hold_once(monkeypatch, Writes, "begin")
    with pytest.raises(tw.DeadlineExceededError):
        WRITES[late](writer)
    eventually(lambda: all(call.deadline.is_over() for call in list(local._service.calls)))
    go.set()
    until_idle(local)
    assert local.store.get("k") == "kept"


@pytest.mark.parametrize("same_client", [True, False])
def test_a_put_waits_for_the_room_of_an_aborted_one(local, writer, same_client, monkeypatch):
    def aborted():
        yield "a", random_bytes(15 * MiB)
        eventually(lambda: local.store.used >= 15 * MiB)
        raise ZeroDivisionError

    go = hold_once(monkeypatch, Writes, "end")
    with pytest.raises(ZeroDivisionError):
        writer.put("first", aborted())
    if not same_client:
        eventually(lambda: all(write.is_over() for write in local.store._writes.open))
    threading.Timer(0.3, go.set).start()
    (writer if same_client else local.store).put("second", random_bytes(15 * MiB))
    assert (list(local.store.keys()), local.store.used) == (["second"], 15 * MiB)


def test_calling_a_put_abandoned_gains_no_room_while_it_holds_memory(local, lane, monkeypatch):
    monkeypatch.setattr(store_module, "SILENCE", 0.2)
    first, second = bytes(16), bytes(range(16))
    with (
        tw.connect(local.address, lane=lane) as client,
        client.duplex(builtin.UPLOAD, {"key": "a", "ids": first}) as upload,
    ):
        upload.send({"pieces": [[np.ones(1, np.uint8), [15 * MiB], None]]})
        eventually(lambda: local.store.used)
        inputs = {"key": "b", "nbytes": 15 * MiB, "ids": second + first}
        with pytest.raises(tw.ResourceExhaustedError, match="the store is full"):
            list(client.duplex(builtin.UPLOAD, inputs))
        for wrong in ("text", b"short", bytes(16 * 1000)):
            with pytest.raises(tw.InvalidArgumentError, match="ids of a write"):
                client.call(builtin.DELETE, {"key": "a", "ids": wrong})


def test_a_client_remembers_few_abandoned_writes_and_none_after_an_answer():
    abandoned = {}
    for _ in range(1000):
        with pytest.raises(ZeroDivisionError), Write(abandoned, "k", None):
            raise ZeroDivisionError
    assert len(abandoned) == builtin.MAX_ABANDONED + 1
    with Write(abandoned, "k", None):
        pass
    assert not abandoned


@pytest.mark.parametrize("after", [False, True], ids=["before it is read", "once it is read"])
@pytest.mark.parametrize("send", [tw.send, lambda *a, **o: asyncio.run(tw.aio.send(*a, **o))])
def test_a_send_just_after_one_that_timed_out_fills_the_slot(local, lane, send, after, monkeypatch):
    slot = local.expect(max_shape=1000, dtype="uint8")
    with pytest.raises(tw.InvalidArgumentError):  # So that connecting takes none of the timeout.
        send(np.ones(1), slot.descriptor, lane=lane)
    until_idle(local)
    go = hold_once(monkeypatch, Stream, "read_as", after)
    with pytest.raises(tw.DeadlineExceededError):
        send(random_bytes(1000), slot.descriptor, timeout=0.2, lane=lane)
    with ThreadPoolExecutor() as pool:
        second = pool.submit(send, random_bytes(900, 1), slot.descriptor, lane=lane)
        eventually(lambda: len(local._service.calls) == 2 or second.done())
        eventually(lambda: any(call.deadline.is_over() for call in list(local._service.calls)))
        go.set()
    second.result()
    assert_same(slot.wait(0), random_bytes(900, 1))
