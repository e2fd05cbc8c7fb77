"""A paused server is given up on every lane. A slow one is not, and a short pause costs nothing."""

import contextlib
import os
import signal
import time

import pytest
import tensorwire as tw
from tensorwire.client.lanes import LANES, liveness

from .harness import echo, start_script

LIMIT = 2
SHORT_LIMIT = f"""
        from tensorwire.transport import limits
        limits.SILENCE = {LIMIT}  # Before any other module has read it.
"""
SERVER = """
        import ctypes, threading
        from tests.apps import basic
        server = tw.Server(":0", store=tw.Store("1MiB"))
        basic.register(server)

        @server.method(concurrency=9)
        def slow(seconds, how):
            if how == "draining":
                threading.Timer(0.5, server.stop, [60]).start()
            (ctypes.PyDLL(None).sleep if how == "with the GIL" else time.sleep)(seconds)
            return "done"

        print(server.start().address)
        input()
"""


@contextlib.contextmanager
def on_every_lane(script, prelude=SHORT_LIMIT):
    """A server, and a client of it for each lane. They run at once, since each takes a while."""
    connect = "\n        client = tw.connect(sys.argv[1], lane=sys.argv[2])\n"
    with start_script(prelude + SERVER) as server, contextlib.ExitStack() as stack:
        address, source = server.line(), prelude + connect + script
        callers = [stack.enter_context(start_script(source, address, lane)) for lane in LANES]
        assert [caller.line() for caller in callers] == ["ready"] * len(LANES)
        yield server, callers


def tell(callers):
    for caller in callers:
        caller.tell()


def test_a_paused_server_is_lost_however_its_client_waits():
    script = """
        import asyncio
        from concurrent.futures import ThreadPoolExecutor

        async def in_asyncio():
            async with tw.aio.connect(sys.argv[1], lane=sys.argv[2]) as other:
                await other.call("hold_many", {"key": "k"})

        def poll(stream):
            while True:
                try:
                    stream.recv(0.01)
                except tw.DeadlineExceededError:
                    pass

        def flood(stream):
            while True:
                stream.send(np.ones(4 << 20, np.uint8))

        pool = ThreadPoolExecutor(9)
        unread = client.duplex("sizes", {"key": "never"})
        waits = [
            client.submit("hold_many", {"key": "k"}),
            pool.submit(asyncio.run, in_asyncio()),
            pool.submit(list, client.stream("numbers", {"pause": 0.01})),
            pool.submit(poll, client.duplex("totals")),
            pool.submit(next, client.watch("missing")),
        ]
        while client.call("count", {"key": "k"}) < 6 or client.stats()["calls"] < 18:
            time.sleep(0.01)
        print("ready")
        input()
        waits.append(pool.submit(flood, unread))
        print(*{type(wait.exception()).__name__ for wait in waits})
        input()
        print(client.call("echo", {"value": 1}))
    """
    with on_every_lane(script) as (server, callers):
        os.kill(server.pid, signal.SIGSTOP)
        tell(callers)
        assert [caller.line(10 * LIMIT) for caller in callers] == ["UnavailableError"] * len(LANES)
        os.kill(server.pid, signal.SIGCONT)
        tell(callers)
        assert [caller.line() for caller in callers] == ["1"] * len(LANES)


@pytest.mark.parametrize("how", ["with the GIL", "draining"])
def test_a_slow_server_is_not_lost(how):
    script = f"""
        print("ready")
        input()
        seconds = {2 * LIMIT} if sys.argv[2] == "shm" or {how!r} == "draining" else 0
        call = client.submit("slow", {{"seconds": seconds, "how": {how!r}}})
        print(call.result())
    """
    with on_every_lane(script) as (_, callers):
        callers[0].tell()
        time.sleep(0.1)
        tell(callers[1:])
        assert [caller.line() for caller in callers] == ["done"] * len(LANES)


def test_a_client_that_is_paused_for_less_than_the_limit_loses_nothing():
    """With the real limit. The server has more to send than the sockets hold."""
    script = """
        waiting = client.submit("slow", {"seconds": 18, "how": ""})
        items = client.stream("numbers", {"n": 100, "size": 1 << 20})
        talk = client.duplex("totals")
        print("ready")
        input()
        talk.send(5)
        print(len(list(items)), talk.recv(), waiting.result())
    """
    with on_every_lane(script, prelude="") as (_, callers):
        for sign, seconds in ((signal.SIGSTOP, 17), (signal.SIGCONT, 0)):
            for caller in callers:
                os.kill(caller.pid, sign)
            time.sleep(seconds)
        tell(callers)
        assert [caller.line() for caller in callers] == ["100 5 done"] * len(LANES)


@pytest.mark.parametrize("lane", ["shm", "tcp"])
def test_only_a_long_wait_makes_a_probe_and_all_calls_share_it(client, lane, key, monkeypatch):
    probes = []
    monkeypatch.setattr(liveness.Liveness, "_await_close", lambda _: probes.append(1))
    for _ in range(100):
        echo(client, 1, timeout=10)
    assert not probes
    calls = [client.submit("hold_many", {"key": key}, timeout=3) for _ in range(8)]
    assert {type(call.exception()) for call in calls} == {tw.DeadlineExceededError}
    assert len(probes) == 1
