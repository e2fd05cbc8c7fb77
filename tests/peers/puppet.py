"""python -m tests.peers.puppet: a server or client that prints the value of each line it reads."""

import asyncio
import contextlib
import gc
import os
import resource
import sys
import threading
from unittest import mock

import numpy as np
import psutil
import tensorwire as tw
from tensorwire.client import call, endpoint
from tensorwire.server import grpc_port
from tensorwire.transport.links import handshake, session
from tensorwire.transport.memory import libc, notices, transfers
from tensorwire.transport.plan import Plan
from tensorwire.transport.steward import STEWARD
from tensorwire.transport.workers import WORKERS

from ..apps import basic
from ..harness import MiB, echo, random_bytes

NO_IDLE_WORKERS = {"pop.side_effect": IndexError}
STRINGS = np.array(["é" * MiB] * 1000, object)  # Small until it is encoded.
LARGE = random_bytes(5 * MiB)
clients, futures, servers, failures = {}, [], [], []
limits = contextlib.ExitStack()


def listen(tls=None, **settings):
    server = tw.Server(":0", tls=tls and tw.TLS(*tls), store=tw.Store("1GiB"), **settings)
    servers.append(server.start())


def serve(**settings):
    if not servers:
        listen(**settings)
    (server,) = servers
    basic.register(server)
    server.method(lambda: STRINGS, name="make_strings")
    return server.address


def has_clients():
    return any(front._links or front.service.sessions for s in servers for front in s._fronts)


def client(address, lane):
    if (address, lane) not in clients:
        clients[address, lane] = tw.connect(address, lane=lane)
    return clients[address, lane]


def disconnect(address, lane):
    futures.clear()
    if (address, lane) in clients:
        clients.pop((address, lane)).close()


def round_trip(address, lane, size):
    value = random_bytes(size)
    return bool((echo(client(address, lane), value) == value).all())


def workout(address, lane):
    """The errors of a few operations, each of which needs something that the others do not."""
    peer = client(address, lane)

    def second_link():
        with peer.duplex("totals") as stream:
            stream.send(2)
            assert (stream.recv(), echo(peer, 3)) == (2, 3)

    def large():
        assert np.array_equal(echo(peer, LARGE), LARGE)

    def stored():
        peer.put("key", LARGE[: 2 * MiB])
        assert np.array_equal(peer.get("key"), LARGE[: 2 * MiB])

    def lent():
        loan = peer.loan(MiB, "uint8")
        loan.array[:] = 5
        assert peer.submit("echo", {"value": loan}).result().min() == 5

    def awaited():
        assert peer.call("nap_async", {"key": "", "seconds": 0, "value": 4}) == 4

    errors = []
    for step in (second_link, large, stored, lent, awaited):
        try:
            step()
        except tw.Error as error:
            errors.append(f"{type(error).__name__}: {error}")
    return errors


def stream_while_short(address):
    """The items of an asyncio stream that has no thread for its second one, nor for closing."""

    async def main():
        numbers = []
        async with (
            tw.aio.connect(address, lane="tcp") as peer,
            peer.stream("numbers", {"n": 4, "size": 2 * MiB}) as stream,
        ):
            for number in range(3):
                with limits, contextlib.suppress(tw.Error):
                    if number == 1:
                        short_of_threads(0)
                    numbers.append(int((await anext(stream))["data"][0]))
            short_of_threads(0)
        return numbers

    with limits:
        return asyncio.run(main())


def ask(address, lane, method, **inputs):
    futures.append(client(address, lane).submit(method, inputs))


def answer():
    result = futures.pop(0).result()
    return int(result.max()) if isinstance(result, np.ndarray) else result


def tighten(max_memory, stall=60, grace=0.05):
    call._BUDGET.limit, transfers.STALL, transfers.GRACE = max_memory, stall, grace


def hurry(handshakes=10, age=300, set_up=10):
    handshake.SECONDS, grpc_port._OLDEST_CONNECTION = handshakes, age
    endpoint._SETUP_SECONDS = set_up


def keep_few_notices():
    limits.enter_context(mock.patch.object(notices, "_MAX_UNSENT", MiB))


def ration_notices():
    """So tightly that the share is used up however busy the machine is."""
    limits.enter_context(mock.patch.object(session, "_SHARE_OF_TICK", 0.002))


def rests_from_notices():
    return any(isinstance(chore, session.Session) for chore in list(STEWARD.chores))


def distrust():
    """Take every peer for another user, which would otherwise need root."""
    session.is_same_user = lambda uid: False


def _limit(kind, soft):
    before = resource.getrlimit(kind)
    limits.callback(resource.setrlimit, kind, before)
    resource.setrlimit(kind, (soft, before[1]))


def limit_descriptors(count):
    _limit(resource.RLIMIT_NOFILE, count)


def short_of_descriptors(left):
    limit_descriptors(max(map(int, os.listdir("/proc/self/fd"))) + 16)
    taken = []
    with contextlib.suppress(OSError):
        while True:
            taken.append(os.dup(0))
    for fd in taken[:left]:
        os.close(fd)
    for fd in taken[left:]:
        limits.callback(os.close, fd)


def short_of_memory(left):
    _limit(resource.RLIMIT_AS, psutil.Process().memory_info().vms + left)


def short_of_threads(left):
    """After `left` more, no thread's stack can be mapped. The workers so far do not help."""
    limits.enter_context(mock.patch.object(WORKERS, "_idle", mock.Mock(**NO_IDLE_WORKERS)))
    start = threading.Thread.start

    def counted(thread):
        nonlocal left
        left -= 1
        threading.stack_size(0 if left >= 0 else 1 << 60)
        start(thread)

    threading.Thread.start = counted
    limits.callback(threading.stack_size, 0)
    limits.callback(setattr, threading.Thread, "start", start)


def short_of_memfd(left):
    create = libc.memfd_create

    def counted(*arguments):
        nonlocal left
        if (left := left - 1) < 0:
            raise PermissionError("memfd_create is not permitted")
        return create(*arguments)

    libc.memfd_create = counted
    limits.callback(setattr, libc, "memfd_create", create)


def fail_to_build():
    limits.enter_context(mock.patch.object(Plan, "build", side_effect=MemoryError))


def note_thread_failures():
    threading.excepthook = lambda failure: failures.append(failure.exc_type.__name__)


def relieve():
    limits.close()


_ = tw.connect, tw.Server  # Their modules could not be imported in a shortage.
gc.disable()
for line in sys.stdin:
    try:
        outcome = True, eval(line)
    except tw.Error as error:
        outcome = False, (type(error).__name__, str(error), error.may_have_run)
    print(repr(outcome), flush=True)
