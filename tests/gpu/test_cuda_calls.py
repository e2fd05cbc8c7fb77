"""How many CUDA calls a state dict takes, and how much memory its tensors pin."""

import numpy as np
import pytest
import tensorwire as tw
from tensorwire.transport.gpu import exports, pool

from ..harness import KiB, MiB, ServerProcess, eventually, run_script
from . import fake, rig

pytestmark = rig.only_fake

TENSORS, SIZE, WINDOWS, CHUNKS = 300, 320 * KiB, 3, 12
KINDS = {
    "copies": ("cudaMemcpyAsync", "cudaMemcpy2DAsync", "cudaMemcpy", "cuLaunchKernel"),
    "waits": ("cudaEventSynchronize", "cudaStreamSynchronize", "cudaStreamWaitEvent"),
    "switches": ("cudaSetDevice",),
    "allocations": ("cudaMalloc", "cudaHostAlloc"),
    "device syncs": ("cudaDeviceSynchronize",),
    "frees": ("cudaFree", "cudaFreeHost"),
}
LIMITS = {"waits": 20, "switches": 20, "allocations": 10, "device syncs": 0}
# For each, the most copies that the client and the server may make by CUDA IPC.
OPERATIONS = {
    "call": (lambda c, value: c.call("where_all", {"value": value}), TENSORS, WINDOWS),
    "put": (lambda c, value: c.put("weights", value), TENSORS, WINDOWS),
    "get": (lambda c, value: c.get("weights"), WINDOWS, TENSORS),
    "get into": (lambda c, value: c.get("weights", into=value), TENSORS, TENSORS),
    "get into, no copy": (lambda c, value: c.get("weights", into=value, copy=False), TENSORS, 0),
}
THROUGH_HOST = [("tcp", "put"), ("tcp", "get into"), ("grpc", "call")]


@pytest.fixture(scope="module")
def value():
    return {f"layer{n}": rig.upload(np.full(SIZE, n % 256, np.uint8)) for n in range(TENSORS)}


def counted(client, step):
    """The calls of each kind that the client and the server made for it."""
    before = fake.counters(), client.call("counters")
    step()
    after = fake.counters(), client.call("counters")
    return [
        {kind: sum(new.get(n, 0) - old.get(n, 0) for n in names) for kind, names in KINDS.items()}
        for old, new in zip(before, after, strict=True)
    ]


def check(counts, *most_copies):
    print(counts)
    for side, copies in zip(counts, most_copies, strict=True):
        assert all(side[kind] <= most for kind, most in (LIMITS | {"copies": copies}).items()), side


@pytest.mark.parametrize(("lane", "name"), [("shm", name) for name in OPERATIONS] + THROUGH_HOST)
def test_a_state_dict_takes_few_calls_also_after_a_pause(lane, value, name, monkeypatch):
    operation, *most_copies = OPERATIONS[name]
    if lane != "shm":
        most_copies = [CHUNKS + 2 if most == WINDOWS else TENSORS for most in most_copies]
    with (
        ServerProcess("gpu", store=["1GiB"]) as server,
        tw.connect(server.address, lane=lane) as client,
    ):
        for module in (pool, exports):
            monkeypatch.setattr(module, "IDLE_PERIOD", 0.3)
        monkeypatch.setattr(pool.POOL, "_period_end", 0.0)
        client.call("shorten_idle_period")
        client.put("weights", value)
        operation(client, value)
        check(counted(client, lambda: operation(client, value)), *most_copies)
        for stats in (tw.memory_stats, lambda: client.call("memory_stats")):
            eventually(lambda: is_trimmed(stats()), timeout=30)  # noqa: B023
        check(counted(client, lambda: operation(client, value)), *most_copies)


def is_trimmed(stats):
    pools = stats["pools"]
    return pools["gpu"]["idle"] < 4 * MiB and not any(pools["gpu_export"].values())


def test_steady_use_neither_allocates_nor_frees(value):
    """cudaFree waits for the whole GPU."""
    with ServerProcess("gpu", store=["1GiB"]) as server, tw.connect(server.address) as client:

        def rounds(count):
            for _ in range(count):
                for name in ("call", "put", "get", "get into"):
                    OPERATIONS[name][0](client, value)

        rounds(2)
        _, theirs = counted(client, lambda: rounds(4))
        assert theirs["frees"] == theirs["device syncs"] == 0
        assert theirs["allocations"] <= 1  # A window more may be in flight than ever before.


def test_a_version_that_was_read_in_place_is_given_back_soon_after_it_is_replaced(value):
    with ServerProcess("gpu", store=["1GiB"]) as server, tw.connect(server.address) as client:
        for _ in range(3):
            client.put("weights", value)
            client.get("weights", into=value, copy=False)
        in_use = lambda: client.call("memory_stats")["pools"]["gpu"]["in_use"]  # noqa: E731
        eventually(lambda: in_use() < 100 * MiB, timeout=4)  # An idle period is longer.


def test_host_tensors_go_to_a_gpu_in_few_calls(client):
    for size in (100, SIZE):
        hosts = [np.zeros(size, np.uint8) for _ in range(TENSORS)]
        step = lambda: client.call("echo", {"value": hosts}, device="cuda")  # noqa: B023, E731
        check(counted(client, step), TENSORS, 0)


def test_a_store_in_this_process_takes_few_calls_too(value, shm):
    store = tw.Store()
    for step in (store.put, lambda key, value: store.get(key, into=value)):
        check(counted(shm, lambda: step("weights", value)), TENSORS, 0)  # noqa: B023
    check(counted(shm, lambda: store.get("weights")), TENSORS, 0)


def test_kept_tensors_pin_little_more_than_themselves(server):
    script = """
        from tests.gpu import rig
        from tests.harness import echo, eventually
        client, kept = tw.connect(sys.argv[1]), []
        weight, bias = (rig.empty((size,), "uint8") for size in (320 << 10, 1 << 10))
        for _ in range(20):
            value = echo(client, [weight, bias] * 150)
            kept += [value[0], *value[1::10]]
        del value
        print(rig.used() >> 20)
        rig.shorten_idle_period()
        client.close()
        pinned = lambda: sum(tw.memory_stats()["pools"]["gpu"].values()) >> 20
        del kept[::31]
        eventually(lambda: pinned() <= 4, timeout=20)
        print(len(kept))
    """
    while_in_use, biases = map(int, run_script(script, server.address).split())
    assert while_in_use < 250  # Each call brings 47 MiB, so 20 would pin 940.
    assert biases == 600
