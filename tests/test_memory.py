"""Promises 2 to 5: who owns which memory, and that all of it comes back."""

import gc
import os
import threading
import weakref
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import psutil
import pytest
import tensorwire as tw
from tensorwire.client.lanes import LANES
from tensorwire.transport.steward import STEWARD

from .harness import (
    KiB,
    MiB,
    ServerProcess,
    descriptors,
    echo,
    eventually,
    memory,
    random_bytes,
    run_script,
    segments,
    served,
    start_script,
    system_shared_memory,
)

SIZES = [100, 40 * KiB, 600 * KiB, 5 * MiB]


@pytest.mark.parametrize("size", SIZES)
def test_replies_read_only_afterwards_each_hold_their_own(client, size):
    array = np.empty(size, np.uint8)
    replies = []
    for index in range(20):
        array[:] = index  # What was sent is the sender's again.
        replies.append(echo(client, array))
    assert [(reply.min(), reply.max()) for reply in replies] == [(i, i) for i in range(20)]


@pytest.mark.parametrize("size", SIZES)
def test_writing_to_what_was_received_changes_nothing_else(client, size):
    array = np.ones(size, np.uint8)
    client.call("clobber", {"value": array})
    first, second = echo(client, [array, array])
    first[:] = 5
    assert (array.min(), second.max()) == (1, 1)


def test_every_kind_of_view_keeps_its_memory(client):
    def reply():
        return client.call("full", {"size": MiB, "fill": 9})

    views = [reply()[5:9], memoryview(reply())[7:], tw.Tensor(reply()), np.from_dlpack(reply())]
    views.append(reply().reshape(4, -1).T.view(np.int8))
    for _ in range(10):
        client.call("full", {"size": MiB, "fill": 0})
    client.close()
    gc.collect()
    assert [(np.min(view), np.max(view)) for view in map(np.asarray, views)] == [(9, 9)] * 5


def test_a_result_is_copied_before_the_turn_passes_on(client):
    def work(fill):
        result = client.call("reuse_buffer", {"fill": fill})
        return result.min(), result.max()

    with ThreadPoolExecutor(4) as pool:
        assert list(pool.map(work, range(16))) == [(fill, fill) for fill in range(16)]


def test_one_client_leaves_and_the_other_carries_on(client, server, lane):
    mine = echo(client, {"x": np.full(MiB, 1)})
    script = """
        client = tw.connect(sys.argv[1], lane=sys.argv[2])
        print(client.call("echo", {"value": {"x": np.full(1 << 20, 2)}})["x"].min())
    """
    assert run_script(script, server.address, lane) == "2"
    assert (mine["x"].max(), echo(client, mine)["x"].max()) == (1, 1)


def test_kept_inputs_outlive_their_senders_without_a_descriptor_each(lane):
    with ServerProcess() as server:
        for index in range(40):
            with tw.connect(server.address, lane=lane) as client:
                client.call("keep", {"value": np.full(100 * KiB, index, np.uint8)})
            if index == 0:
                baseline = descriptors(server.pid)
        eventually(lambda: descriptors(server.pid) <= baseline)
        with tw.connect(server.address, lane=lane) as client:
            kept = client.call("take_kept")
    assert [(array.min(), array.max()) for array in kept] == [(i, i) for i in range(40)]


def test_a_receiver_may_keep_everything(lane):
    """Also past the budget for shared bytes, which is half of the server's max_memory."""
    with served(lane, max_memory="200MiB") as (_, client):
        baseline = descriptors(os.getpid())
        kept = [client.call("full", {"size": 100 * KiB, "fill": i % 251}) for i in range(2500)]
        assert descriptors(os.getpid()) <= baseline
    assert all(array.min() == array.max() == i % 251 for i, array in enumerate(kept))


def test_python_objects_count_against_max_memory(lane):
    """Nested mappings of booleans take a byte each in a frame, and 2 kB in the server."""
    row = True
    for _ in range(10):
        row = {"a": row}
    with served(lane, max_memory="10MiB") as (_, client):
        with pytest.raises(tw.ResourceExhaustedError, match="max_memory is 10 MiB") as refusal:
            client.call("anything", {"rows": [row] * 6000})
        assert not refusal.value.may_have_run
        with client.duplex("totals", {"start": []}) as stream:
            for count in (3000, 6000, 9000):
                stream.send([row] * 3000)
                assert stream.recv() == [row] * count
            assert 5 * MiB < client.stats()["held"] < 6 * MiB
        eventually(lambda: not client.stats()["held"])


def test_max_memory_refuses_and_recovers(lane):
    with served(lane, max_memory="10MiB") as (_, client):
        with pytest.raises(tw.ResourceExhaustedError, match="max_memory is 10 MiB"):
            echo(client, random_bytes(11 * MiB))
        client.call("keep", {"value": random_bytes(6 * MiB)})
        with pytest.raises(tw.ResourceExhaustedError, match="holds 6 MiB") as caught:
            echo(client, random_bytes(6 * MiB))
        assert not caught.value.may_have_run
        assert np.array_equal(client.call("take_kept")[0], random_bytes(6 * MiB))
        eventually(lambda: len(echo(client, random_bytes(4 * MiB))))
        assert len(echo(client, random_bytes(10 * MiB))) == 10 * MiB


def test_mixed_calls_level_off_and_kill_leaves_nothing(lane):
    script = """
        import gc, random
        gc.disable()
        client = tw.connect(sys.argv[1], lane=sys.argv[2])
        data, random = np.ones(1 << 21, np.uint8), random.Random(0)
        for line in sys.stdin:
            for index in range(int(line)):
                size = int(2 ** random.uniform(0, 21))
                assert len(client.call("echo", {"value": data[:size]})) == size
            print("done")
    """
    shared, files = system_shared_memory(), os.listdir("/dev/shm")
    with ServerProcess() as server, start_script(script, server.address, lane) as caller:
        levels = []
        for calls in (2000, 8000):
            caller.tell(calls)
            assert caller.line(120) == "done"
            levels.append((memory(server.pid, caller.pid), descriptors(server.pid)))
        assert levels[1][0] < levels[0][0] + 16 * MiB
        assert levels[1][1] == levels[0][1]
    eventually(lambda: system_shared_memory() < shared + MiB)
    assert os.listdir("/dev/shm") == files


def test_failed_calls_leak_nothing(lane, no_gc):
    """Blocks in frames that nobody reads must come back too, or the pools would keep growing."""
    value = random_bytes(8 * MiB)

    def fail_in_every_way(client):
        for method, inputs, timeout in (
            ("nope", {"value": value}, None),
            ("add", {"value": value}, None),
            ("fail", {"kind": "NotFoundError", "value": value}, None),
            *(("echo", {"value": value}, 0.0005 * 2**step) for step in range(5)),
        ):
            try:
                client.call(method, inputs, timeout=timeout)
            except tw.Error:
                continue
            assert timeout

    with served(lane) as (server, client):
        baseline = memory(server.pid, os.getpid())
        for _ in range(30):
            fail_in_every_way(client)
        eventually(lambda: memory(server.pid, os.getpid()) < baseline + 120 * MiB, timeout=20)
        assert np.array_equal(echo(client, value), value)


@pytest.mark.parametrize("layout", ["whole", "strided", "small tensors"])
def test_moving_a_value_adds_little_more_than_its_size(lane, layout):
    script = """
        from tests.harness import memory
        client = tw.connect(sys.argv[1], lane=sys.argv[2])
        data = np.ones((6400, 40_000), np.uint8)
        value = {"whole": data, "strided": data[::-1], "small tensors": list(data)}[sys.argv[3]]
        print(memory(os.getpid(), int(sys.argv[4])))
        client.call("keep", {"value": value})
        input()
    """
    with served(lane) as (server, client):
        with start_script(script, server.address, lane, layout, server.pid) as caller:
            baseline, peak = int(caller.line()), 0
            while not client.call("kept_count"):
                peak = max(peak, memory(server.pid, caller.pid))
            peak = max(peak, memory(server.pid, caller.pid))
        assert 256e6 <= peak - baseline + 8 * MiB <= 1.1 * 256e6 + 64 * MiB


def test_idle_pools_shrink_and_idle_peers_sleep(no_gc):

    with ServerProcess() as server:
        clients = [tw.connect(server.address, lane=lane) for lane in LANES]
        value = random_bytes(100 * MiB)
        shared, private = system_shared_memory(), memory(server.pid)
        kept = [echo(client, [value, value[: 100 * KiB]])[1] for client in clients]
        with ThreadPoolExecutor(8) as pool:
            for client in clients:
                list(pool.map(echo, [client] * 64, range(64)))
        assert memory(server.pid) > private + 100 * MiB
        eventually(lambda: system_shared_memory() < shared + 2 * MiB, timeout=30)
        eventually(lambda: memory(server.pid) < private + 64 * MiB, timeout=30)
        assert all(np.array_equal(array, value[: 100 * KiB]) for array in kept)

        eventually(lambda: not STEWARD.chores, timeout=30)
        eventually(lambda: all(t.name != "tensorwire-worker" for t in threading.enumerate()))
        assert psutil.Process(server.pid).cpu_percent(1.0) < 5
        for client in clients:
            assert np.array_equal(echo(client, value), value)
            client.close()


def test_a_client_that_is_closed_or_dropped_leaves_nothing(server, lane, no_gc):
    def use():
        client = tw.connect(server.address, lane=lane)
        assert len(echo(client, random_bytes(5 * MiB))) == 5 * MiB
        return client

    def held():
        return [
            count(pid) for pid in (os.getpid(), server.pid) for count in (descriptors, segments)
        ]

    use().close()
    baseline = held()
    for _ in range(10):
        use().close()
        use()
    eventually(lambda: all(now <= before for now, before in zip(held(), baseline, strict=True)))


def test_a_session_that_has_ended_needs_no_collection(server, no_gc):
    """Each interrupt ends one, so they would add up."""
    with tw.connect(server.address, lane="shm") as client:
        session = weakref.ref(client._endpoint.ready_lane().session)
    del client
    eventually(lambda: session() is None)


def test_abandoned_calls_and_failed_connections_leave_nothing(lane):
    script = """
        from tests.harness import descriptors, eventually, memory

        def abandon(count):
            for _ in range(count):
                next(client.stream("numbers", {"pause": 0.001}))
                client.submit("echo", {"value": 1}).cancel()
            eventually(lambda: not client.stats()["calls"])
            return memory(os.getpid())

        for _ in range(30):
            try:
                tw.connect(sys.argv[1])
            except tw.UnavailableError:
                pass
        print("failed")
        input()
        client = tw.connect(sys.argv[1], lane=sys.argv[2])
        before = abandon(300)
        print(abandon(600) - before < 8 << 20)
        client.close()
        time.sleep(2)  # A channel that lived on would have reconnected by now.
        print(descriptors(os.getpid()) < 20)
    """
    with tw.Server(":0") as placeholder:
        pass
    with start_script(script, placeholder.address, lane) as caller:
        assert caller.line() == "failed"
        with ServerProcess(address=placeholder.address):
            caller.tell()
            assert [caller.line(), caller.line()] == ["True", "True"]


def test_a_cancelled_async_handler_frees_its_inputs(lane):
    with served(lane) as (_, client):
        for _ in range(5):
            with client.duplex("totals_async") as stream:
                stream.send(random_bytes(MiB))
                stream.recv()
        eventually(lambda: not client.stats()["held"])


def test_memory_that_dies_during_exit_leaves_the_programs_clean_up_alone(server, key):
    """At exit, weakref walks its finalizers. None of ours may come or go in the middle of that."""
    script = """
        import weakref
        client = tw.connect(sys.argv[1], lane="shm")
        before = len(weakref.finalize._registry)
        client.put(sys.argv[2], np.ones(2 << 20, np.uint8))
        held = client.get(sys.argv[2]), client.call("full", {"size": 1 << 20, "fill": 1})
        client.delete(sys.argv[2])
        print(len(weakref.finalize._registry) - before)
    """
    assert run_script(script, server.address, key) == "0"
