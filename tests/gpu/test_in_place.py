"""Loans, the store, into= and slots, on a GPU."""

import numpy as np
import pytest
import tensorwire as tw
from tensorwire.transport.deadline import NEVER
from tensorwire.transport.gpu.pool import Owner

from ..harness import MiB, assert_same, echo, eventually, random_bytes, served
from . import fake, rig


def test_a_gpu_loan_moves_both_ways(client):
    kept = []
    for fill in range(1, 5):
        loan = client.loan(3 * MiB, "uint8", device="cuda")
        rig.slowly(loan.array, fill)
        client.call("keep", {"value": loan})
        kept.append(client.call("lend_gpu", {"size": MiB, "fill": fill}))
        assert client.call("lend_gpu", {"size": MiB, "fill": 9}, device="cpu").min() == 9
    assert [array.max() for array in client.call("take_kept", device="cpu")] == [1, 2, 3, 4]
    client.close()
    assert [rig.download(array).max() for array in kept] == [1, 2, 3, 4]


@rig.only_fake
def test_by_cuda_ipc_a_loan_is_not_copied_and_its_memory_is_reused():
    with served("shm", "gpu") as (_, client):
        pool = client._endpoint.lane(NEVER).session.ipc.exports
        before = fake.counters()
        for _ in range(6):
            loan = client.loan(MiB, "int8", device="cuda")
            assert client.call("where", {"value": loan}) == "cuda:0"
            eventually(lambda: not any(slab.blocks for slab in pool._slabs.values()))
        theirs = client.call("counters")
        assert fake.counters()["bytes between GPUs"] == before["bytes between GPUs"]
        assert "bytes between GPUs" not in theirs
        assert theirs["cuIpcOpenMemHandle_v2"] == 2  # The test slab, and the loan's.


def test_the_store_keeps_gpu_tensors_and_loads_them_in_place(client, key):
    hosts = {"a": random_bytes(20 * MiB), "b": np.arange(6).reshape(2, 3), "c": np.zeros((0, 2))}
    client.put(key, {name: rig.upload(host) for name, host in hosts.items()} | {"host": np.ones(2)})
    hosts["host"] = np.ones(2)
    assert_same(client.get(key, device="cpu"), hosts)
    into = {name: rig.upload(np.zeros_like(host)) for name, host in hosts.items()}
    into["b"] = rig.upload(np.zeros((3, 2), np.int64)).transpose(1, 0)
    with rig.side_stream():
        rig.slowly(into["a"], 7)  # It must not land after the new values.
        client.get(key, into=into)
    rig.runtime.deviceSynchronize()
    assert all(np.array_equal(rig.download(into[name]), hosts[name]) for name in hosts)
    assert rig.download(client.get(key, select={"b": np.s_[:, 1]})["b"]).tolist() == [1, 4]
    rig.write(client.get(key)["b"], np.zeros((2, 3), np.int64))
    assert np.array_equal(rig.download(client.get(key, copy=False)["b"]), hosts["b"])


def test_without_a_copy_readers_share_the_stores_gpu_memory(shm, key):
    shm.put(key, rig.upload(np.arange(MiB)))
    first, second = (tw.Tensor(shm.get(key, copy=False)) for _ in range(2))
    assert first.same_memory(second)
    assert not first.same_memory(shm.get(key))
    shm.put(key, rig.upload(np.zeros(MiB)))
    shm.delete(key)
    shm.close()
    assert np.array_equal(rig.download(first), np.arange(MiB))


def test_in_the_servers_process_it_is_the_same():
    store, array = tw.Store(), rig.upload(np.arange(5))
    store.put("k", iter([("a", array), ("tied", array)]))
    assert store.keys()["k"]["nbytes"] == 40
    shared, again, copy = (tw.Tensor(store.get("k", copy=c)["a"]) for c in (False, False, True))
    assert (shared.same_memory(again), shared.same_memory(copy)) == (True, False)
    assert_same(store.get("k", device="cpu"), {"a": np.arange(5), "tied": np.arange(5)})


def test_into_and_slots_cross_between_host_and_gpu(client, lane):
    host = random_bytes(5 * MiB)
    into = [np.zeros_like(host), rig.upload(np.zeros_like(host)), rig.upload(host[:3] * 0)]
    echo(client, [rig.upload(host), host, host[:3]], into=into)
    assert np.array_equal(into[0], host)
    assert np.array_equal(rig.download(into[1]), host)
    assert np.array_equal(rig.download(into[2]), host[:3])
    descriptor = client.call("expect", {"shape": host.shape, "dtype": "uint8", "device": "cuda"})
    tw.send(rig.upload(host), descriptor, lane=lane)
    assert np.array_equal(rig.download(client.call("wait_for_slot", {"timeout": 10})[0]), host)


def test_targets_that_share_gpu_memory_take_only_equal_values(client):
    host = random_bytes(2 * MiB)
    tied, other = rig.upload(np.zeros_like(host)), rig.upload(np.zeros_like(host))
    for send in (np.array, rig.upload):
        with pytest.raises(tw.InvalidArgumentError, match=r"into\[1\] and into\[2\]: they share"):
            echo(client, [send(host), send(host), send(host + 1)], into=[other, tied, tied])
        assert (rig.download(tied).any(), rig.download(other).any()) == (False, False)
    echo(client, [rig.upload(host + 1), rig.upload(host), host], into=[other, tied, tied])
    assert np.array_equal([rig.download(other), rig.download(tied)], [host + 1, host])


def test_the_stores_memory_shows_a_reader_nothing_of_other_calls(server, client, key):
    secret = rig.upload(np.full(4 * MiB, 0x55, np.uint8))
    odd = [rig.upload(np.ones(40_001, np.uint8)) for _ in range(50)]
    echo(client, [secret[: 2 * MiB], secret])
    # The store keeps the first of these where it arrives, and copies the other.
    for value in (odd, odd[:3]):
        client.put(key, value)
        with tw.connect(server.address) as reader:
            kept = reader.get(key, copy=False, framework="tensor")[0]
            ((start, size),) = Owner.of_whole(kept._view.array).allocation.mappings.values()
            whole = tw.Tensor.from_pointer(start, [size], "uint8", "cuda:0")
            assert set(np.unique(rig.download(whole))) <= {0, 1}
            del kept
