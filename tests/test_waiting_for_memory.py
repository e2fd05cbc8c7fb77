"""Senders for whom max_memory has too little room take turns, and one that stalls is told why."""

import threading
import time
from concurrent.futures import ThreadPoolExecutor

import pytest
import tensorwire as tw
import trustme
from tensorwire.client.lanes import LANES
from tensorwire.transport.deadline import NEVER
from tensorwire.transport.memory import transfers
from tensorwire.transport.memory.budget import Budget

from .harness import KiB, MiB, ServerProcess, eventually, random_bytes, run_script, start_script
from .hosts import as_root, hosts, needs

# It stops in the middle of a body of 48 MiB, until it is told to go on.
STALLING_SENDER = """
        import asyncio
        from tensorwire.transport.memory.outbound import Outbound
        from tensorwire.transport.message import Body

        Outbound.take = lambda *_: None  # On shm too, the bytes go through the socket.
        peek, stalled = Body.peek, []

        def stalling_peek(body, limit):
            if body.remaining < 40 << 20 and not stalled:
                stalled.append(input())
            return peek(body, limit)

        Body.peek = stalling_peek
        address, lane, how, ca = sys.argv[1:]
        options = {"lane": lane, "tls": tw.TLS(ca=ca) if ca else None}
        client, value = tw.connect(address, **options), np.ones(48 << 20, np.uint8)

        async def in_asyncio():
            async with tw.aio.connect(address, **options) as other:
                return await other.call("size", {"value": value})

        def in_a_stream():
            with client.duplex("first_size") as stream:
                stream.send(value)
                return stream.recv()

        try:
            if how == "call":
                print(client.call("size", {"value": value}))
            else:
                print(asyncio.run(in_asyncio()) if how == "asyncio" else in_a_stream())
        except tw.Error as error:
            print(type(error).__name__, error)
        print(client.call("size", {"value": value}))
"""


def small_server(**options):
    def first_size(items: tw.Stream):
        return len(next(items))

    server = tw.Server(":0", max_memory="64MiB", **options)
    server.method(lambda value: len(value), name="size")
    server.method(first_size)
    return server


def test_a_sender_waits_for_a_transfer_that_holds_its_room(lane):
    with (
        small_server() as server,
        tw.connect(server.address, lane=lane) as client,
        ThreadPoolExecutor() as pool,
        start_script(STALLING_SENDER, server.address, lane, "call", "") as first,
    ):
        budget, inputs = server._service.budget, {"value": random_bytes(32 * MiB)}
        eventually(lambda: budget.held() == 48 * MiB)
        with pytest.raises(tw.DeadlineExceededError):
            client.call("size", inputs, timeout=0.2)
        eventually(lambda: not budget.waiting)
        second = pool.submit(client.call, "size", inputs)
        eventually(lambda: budget.waiting)
        assert client.call("size", {"value": random_bytes(MiB)}) == MiB  # There is room for this.
        first.tell()
        assert (first.line(), second.result()) == (str(48 * MiB), 32 * MiB)


def test_a_waiter_that_has_gone_leaves_the_queue(lane):
    script = """
        tw.connect(sys.argv[1], lane=sys.argv[2]).call("size", {"value": np.ones(1 << 19)})
    """
    with small_server() as server, start_script(STALLING_SENDER, server.address, lane, "call", ""):
        budget = server._service.budget
        eventually(lambda: budget.held() == 48 * MiB)
        budget.limit = 50 * MiB
        with start_script(script, server.address, lane):
            eventually(lambda: budget.waiting)
        eventually(lambda: not budget.waiting)


def test_room_that_comes_free_goes_to_who_has_waited_for_it(monkeypatch):
    budget, asleep, wake = Budget(MiB), threading.Event(), threading.Event()
    first = budget.take([MiB], budget)
    transfer = transfers.Transfer(budget, MiB, lambda: 0, lambda: None, patient=True)

    def sleep(seconds):
        time.sleep(seconds) if asleep.is_set() else (asleep.set(), wake.wait(10))

    monkeypatch.setattr("tensorwire.transport.memory.budget.sleep", sleep)
    with ThreadPoolExecutor() as pool:
        waiter = pool.submit(budget.take, [768 * KiB], budget)
        asleep.wait(10)
        transfer.end()
        first.size = 0
        with pytest.raises(tw.DeadlineExceededError):
            budget.take([512 * KiB], budget, NEVER.within(0.1))
        assert budget.take([256 * KiB], budget).size == 256 * KiB
        wake.set()
    assert waiter.result().size == 768 * KiB


@pytest.mark.parametrize(
    ("lane", "how", "tls"),
    [(lane, how, False) for lane in LANES for how in ("call", "asyncio", "stream")]
    + [("tcp", "call", True)],
)
def test_a_sender_that_is_cut_off_is_told_of_memory(lane, how, tls, tmp_path, monkeypatch):
    monkeypatch.setattr(transfers, "GRACE", 0.3)
    ca, serving, calling = "", {}, {}
    if tls:
        authority, ca, pem = trustme.CA(), str(tmp_path / "ca.pem"), str(tmp_path / "server.pem")
        authority.cert_pem.write_to_path(ca)
        authority.issue_cert("127.0.0.1").private_key_and_cert_chain_pem.write_to_path(pem)
        serving, calling = {"tls": tw.TLS(pem, pem)}, {"tls": tw.TLS(ca=ca)}
    with (
        small_server(**serving) as server,
        tw.connect(server.address, lane=lane, **calling) as client,
        start_script(STALLING_SENDER, server.address, lane, how, ca) as first,
    ):
        eventually(lambda: server._service.budget.held() == 48 * MiB)
        assert client.call("size", {"value": random_bytes(32 * MiB)}) == 32 * MiB
        first.tell()
        outcome = first.line()
        assert outcome.startswith("ResourceExhaustedError"), outcome
        assert "max_memory" in outcome
        assert first.line() == str(48 * MiB)


@as_root
@needs("ip", "tc")
@pytest.mark.parametrize(("lane", "size"), [("tcp", MiB), ("grpc", 3 * MiB + 64 * KiB)])
def test_two_senders_on_a_slow_link_both_end_with_room_for_one(lane, size):
    script = """
        from concurrent.futures import ThreadPoolExecutor

        def send(_):
            with tw.connect(sys.argv[1], lane=sys.argv[2], insecure=True) as client:
                return client.call("checksum", {"value": np.ones(int(sys.argv[3]), np.uint8)})

        print(len(list(ThreadPoolExecutor().map(send, range(2)))))
    """
    with hosts(2) as (near, far):
        far.run("tc qdisc add dev eth0 root tbf rate 4mbit burst 32kb latency 100ms")
        settings = {"insecure": True, "max_memory": size * 3 // 2, "prefix": near.prefix}
        with ServerProcess(address=f"{near.ip}:0", **settings) as server:
            assert run_script(script, server.address, lane, size, prefix=far.prefix) == "2"
