"""Promise 9: an exception between any two bytecodes costs that call, and nothing else.

By default, code that several operations share is swept only in the first of them. With
TENSORWIRE_TEST_SWEEP=full each operation is swept whole, and each loop twice round.
"""

import asyncio
import gc
import os
import threading
from functools import partial

import numpy as np
import pytest
import tensorwire as tw
from tensorwire.transport import forks

from ..harness import ServerProcess, descriptors, eventually
from . import operations
from .operations import Ledger
from .sweep import Sweep

FULL = os.environ.get("TENSORWIRE_TEST_SWEEP") == "full"
pytestmark = pytest.mark.timeout(3600 if FULL else 600)


@pytest.fixture(scope="module")
def server():
    with ServerProcess(store=["1GiB", 2]) as process:
        yield process


@pytest.fixture(scope="module")
def shared_sweeps():
    return {}


@pytest.fixture
def new_sweep(shared_sweeps):
    def make(group, **options):
        if FULL:
            return Sweep(rounds=2, **options)
        sweep = Sweep(**options)
        sweep.done = shared_sweeps.setdefault(group, set())
        return sweep

    return make


def lock_is_free():
    taken = []

    def take():
        taken.append(forks.LOCK.acquire(timeout=20) and not forks.LOCK.release())

    (thread := threading.Thread(target=take)).start()
    thread.join()
    return taken[0]


def sweep_through(sweep, operation, ledger):
    """Every interrupted run is followed by one that must succeed."""
    operation()
    operation()
    gc.disable()  # It would run the finalizers of other tests in the middle of ours.
    try:
        while sweep.run(operation):
            try:
                assert lock_is_free()
                operation()
                ledger.check()
            except BaseException as error:
                error.add_note(f"after an interrupt at {sweep.place}")
                raise
    finally:
        gc.enable()
    assert len(sweep.done) > 200


def held(server):
    gc.collect()  # An exception can leave a cycle through its own traceback.
    with tw.connect(server.address, lane="grpc") as observer:
        stats = observer.stats()
    pools = tw.memory_stats()["pools"]
    ours = sum(pools[kind]["in_use"] for kind in ("private", "shared_in", "shared_out"))
    return stats["calls"], stats["held"], len(stats["peers"]), ours


@pytest.fixture
def ledger(server, key):
    """Afterwards neither side holds more than it did before."""
    with tw.connect(server.address) as client:  # What a process opens only once.
        operations.call(client, Ledger(key))
    before, fds = held(server), descriptors(os.getpid())
    yield (ledger := Ledger(key))
    ledger.clear()
    with tw.connect(server.address) as client:
        if key in client.keys():
            client.delete(key)
    try:
        eventually(lambda: all(map(int.__le__, held(server), before)), timeout=20)
    except AssertionError as error:
        error.add_note(f"{held(server)} is held, and {before} was")
        raise
    eventually(lambda: descriptors(os.getpid()) <= fds, timeout=20)


@pytest.mark.parametrize("operation", operations.BLOCKING)
def test_the_blocking_client(server, lane, ledger, new_sweep, operation):
    with tw.connect(server.address, lane=lane) as client:
        sweep_through(new_sweep(lane), partial(operation, client, ledger), ledger)


@pytest.mark.filterwarnings("ignore:coroutine .* was never awaited")
@pytest.mark.parametrize("operation", operations.ASYNCIO)
def test_the_asyncio_client(server, lane, ledger, new_sweep, operation):
    """The event loop itself does not survive one at any bytecode, so only ours are swept."""

    async def connect():
        return await tw.aio.connect(server.address, lane=lane)

    def run():
        task = loop.create_task(operation(client, ledger))
        try:
            loop.run_until_complete(task)
        except KeyboardInterrupt:
            for each in asyncio.all_tasks(loop):
                each.cancel()
            loop.run_until_complete(asyncio.wait([task, *asyncio.all_tasks(loop)]))
            raise

    with asyncio.Runner() as runner:
        loop, client = runner.get_loop(), runner.run(connect())
        loop.set_exception_handler(lambda *_: None)  # It would log each interrupted task.
        sweep_through(new_sweep(lane, ours_only=True), run, ledger)
        runner.run(client.close())


@pytest.mark.parametrize("operation", [operations.put_and_get, operations.upload])
def test_the_servers_own_store(ledger, new_sweep, operation):
    with tw.Server(":0", store=tw.Store("4MiB", 2)) as own:
        sweep_through(new_sweep("store"), partial(operation, own.store, ledger), ledger)


@pytest.mark.parametrize("framework", ["torch", "jax", "tensor"])
def test_each_framework(server, ledger, new_sweep, framework):
    """A framework's own code is not swept: how that takes an interrupt is not up to us."""
    pytest.importorskip("numpy" if framework == "tensor" else framework)
    sent = ledger.value()
    with tw.connect(server.address, lane="shm", framework=framework) as client:
        native = client.call("echo", {"value": sent})

        def call():
            ledger.keep(map(np.asarray, client.call("echo", {"value": native})), sent)

        sweep_through(new_sweep("shm", ours_only=True), call, ledger)
