"""The store, through a client on each lane and inside the server's process."""

import asyncio
import mmap
import os
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import tensorwire as tw
from hypothesis import given, settings
from tensorwire.client.lanes import LANES
from tensorwire.transport.memory.vault import Vault
from tensorwire.transport.packed import pack

from .harness import (
    KiB,
    MiB,
    ServerProcess,
    assert_same,
    eventually,
    memory,
    random_bytes,
    run_script,
    served,
    start_script,
    system_shared_memory,
)
from .optional import torch
from .test_faults import FORK
from .test_values import VALUES


@pytest.fixture(params=[*LANES, "in process"])
def store(request, server):
    if request.param == "in process":
        yield tw.Store("2GiB", keep=2)
    else:
        with tw.connect(server.address, lane=request.param) as client:
            yield client


def weights(fill, count=6, size=500 * KiB):
    return {f"layer.{n}": np.full(size if n % 3 else 7, fill, np.uint8) for n in range(count)}


def fills(value):
    return {int(bound) for array in value.values() for bound in (array.min(), array.max())}


@settings(max_examples=30)
@given(value=VALUES)
def test_any_value_comes_back_the_same(store, key, value):
    store.put(key, value)
    assert_same(store.get(key), value)


def test_large_tensors_of_any_layout_come_back_the_same(store, key):
    base = random_bytes(24 * MiB).view(np.int32).reshape(3, 1024, -1)
    value = {"plain": base, "more": [base.T, base[::-1, ::2]], "step": 7, "é": np.array(["a"], "O")}
    store.put(key, value)
    assert_same(store.get(key), value)


def test_versions_rise_and_the_newest_are_kept(store, key):
    first, second, third = (store.put(key, weights(fill)) for fill in (1, 2, 3))
    assert first < second < third
    assert (fills(store.get(key)), fills(store.get(key, version=second))) == ({3}, {2})
    with pytest.raises(tw.NotFoundError, match=rf"no version {first}: it keeps \[{second}, "):
        store.get(key, version=first)
    nbytes = 4 * 500 * KiB + 14
    assert store.keys()[key] == {"version": third, "nbytes": nbytes, "versions": [second, third]}
    assert store.inspect(key)["tensors"]["layer.0"] == {"dtype": "uint8", "shape": (7,)}
    kept = store.get(key)
    store.delete(key)
    for use in (store.get, store.delete):
        with pytest.raises(tw.NotFoundError, match=key):
            use(key)
    assert store.put(key, weights(4)) > third
    assert fills(kept) == {3}


def test_an_iterator_may_reuse_one_buffer(store, key):
    def layers():
        buffer = np.empty(300 * KiB, np.uint8)
        for index in range(10):
            buffer[:] = index
            yield f"layer.{index}", buffer

    store.put(key, layers())
    assert [array.max() for array in store.get(key).values()] == list(range(10))


@pytest.mark.parametrize("wrap", [dict, lambda value: iter(value.items())])
def test_tied_weights_are_stored_once_and_read_apart(store, key, wrap):
    tied = torch.ones(MiB)
    store.put(key, wrap({"embed": tied, "head": tied.detach(), "other": tied.clone()}))
    assert store.keys()[key]["nbytes"] == 8 * MiB
    value = store.get(key)
    value["embed"][:] = 2
    assert (value["head"].max(), value["other"].max()) == (1, 1)


def test_a_put_that_fails_halfway_leaves_the_old_version(store, key):
    def layers(last):
        yield from weights(2, size=5 * MiB).items()
        yield last()

    version = store.put(key, weights(1))
    for last, kind in (
        (lambda: 1 / 0, ZeroDivisionError),
        (lambda: ("layer.0", np.ones(1)), tw.InvalidArgumentError),
        (lambda: ("bad", {1, 2}), tw.InvalidArgumentError),
        (lambda: 5, tw.InvalidArgumentError),
    ):
        with pytest.raises(kind):
            store.put(key, layers(last))
    assert (store.keys()[key]["version"], fills(store.get(key))) == (version, {1})


def test_a_writer_that_dies_halfway_changes_nothing(lane):
    script = """
        def layers():
            yield "layer.0", np.full(30 << 20, 2, np.uint8)
            print("halfway")
            input()

        tw.connect(sys.argv[1], lane=sys.argv[2]).put("k", layers())
    """
    with served(lane, store=["40MiB"]) as (server, client):
        client.put("k", weights(1))
        with start_script(script, server.address, lane) as writer:
            assert writer.line() == "halfway"
            assert fills(client.get("k")) == {1}
        eventually(lambda: not client.stats()["calls"])
        assert fills(client.get("k")) == {1}
        assert client.put("other", random_bytes(35 * MiB))  # Its room came back.


def test_readers_never_see_a_mix(store, key):
    done = threading.Event()

    def read():
        held, into = [], weights(0)
        while not done.is_set():
            value = store.get(key)
            held = [*held[-3:], (value, fills(value))]
            assert len(held[-1][1]) == len(fills(store.get(key, into=into))) == 1
            assert all(fills(old) == seen for old, seen in held)

    store.put(key, weights(0))
    with ThreadPoolExecutor() as pool:
        readers = [pool.submit(read) for _ in range(2)]
        for fill in range(60):
            store.put(key, weights(fill))
        done.set()
    assert [reader.result() for reader in readers] == [None] * 2


def test_a_reader_changes_neither_the_store_nor_another_reader(store, key):
    store.put(key, weights(1))
    mine, theirs = store.get(key), store.get(key)
    for array in mine.values():
        array[:] = 9
    assert fills(theirs) == fills(store.get(key)) == fills(store.get(key, into=weights(0))) == {1}


def test_the_descriptor_that_a_reader_gets_cannot_write():
    vault = Vault(MiB)
    with pytest.raises(PermissionError):
        mmap.mmap(vault.fd, MiB)


def test_what_a_reader_holds_outlives_later_puts_its_connection_and_a_fork(lane):
    script = """
        def put(fill):
            writer.put("k", np.full(2 << 20, fill, np.uint8))

        writer = tw.connect(sys.argv[1])
        put(1)
        inherited = client.get("k")
        go, tell = os.pipe()
        if (pid := os.fork()) == 0:
            os.read(go, 1)
            os._exit(int(inherited.max() != 1))
        del inherited
        put(2)
        closed = client.get("k")
        client.close()
        for fill in range(3, 12):
            put(fill)
        os.write(tell, b"!")
        wait(pid)
        print(closed.max())
    """
    with ServerProcess(store=["1GiB"]) as server:
        assert run_script(FORK + script, server.address, lane) == "2"


def test_a_forked_child_keeps_the_versions_that_it_inherits():
    script = """
        import warnings
        warnings.simplefilter("ignore", DeprecationWarning)
        store, (go, tell) = tw.Store(), os.pipe()
        store.put("k", np.full(2 << 20, 1, np.uint8))
        if (pid := os.fork()) == 0:
            os.read(go, 1)
            os._exit(int(store.get("k").max()))
        for fill in range(2, 6):
            store.put("k", np.full(2 << 20, fill, np.uint8))
        os.write(tell, b"!")
        print(os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1]))
    """
    assert run_script(script) == "1"


def test_select_takes_names_and_slices(store, key):
    matrix = np.arange(600_000).reshape(1000, 600)
    store.put(key, {"a": matrix, "b": matrix + 1, "step": 3})
    assert_same(store.get(key, select=["step", "b"]), {"step": 3, "b": matrix + 1})
    for index in (np.s_[10:20], np.s_[:, ::-7], np.s_[..., 5], np.s_[-1, 2]):
        assert_same(store.get(key, select={"a": index}), {"a": matrix[index]})
    for select, kind, message in (
        (["c"], tw.NotFoundError, 'has no "c"'),
        ({"step": np.s_[:1]}, tw.InvalidArgumentError, "not a tensor"),
        ({"a": np.s_[5000]}, tw.InvalidArgumentError, 'cannot slice "a"'),
        ({"a": [1, 2]}, tw.InvalidArgumentError, "not made of ints"),
        ("a", tw.InvalidArgumentError, "list of names"),
    ):
        with pytest.raises(kind, match=message):
            store.get(key, select=select)
    store.put(key, matrix)
    for index in (np.s_[3:5, 1], np.s_[..., 0], np.s_[1]):
        assert_same(store.get(key, select=index), matrix[index])


def test_only_the_selected_bytes_move(client, key):
    client.put(key, {"a": random_bytes(20 * MiB), "b": random_bytes(20 * MiB)})
    call = tw.client.store.get(client._new_call, key, {"select": {"a": np.s_[:1000]}})
    call.complete()
    assert call._received == 1000


def test_into_loads_a_live_model(store, key):
    def model():
        layers = torch.nn.Conv2d(64, 128, 3), torch.nn.BatchNorm2d(128), torch.nn.Linear(700, 900)
        return torch.nn.Sequential(*layers).to(torch.bfloat16, memory_format=torch.channels_last)

    trainer, worker = model(), model()
    store.put(key, trainer.state_dict())
    state = worker.state_dict()
    result = store.get(key, into=state)
    assert all(result[name] is state[name] for name in state)
    torch.testing.assert_close(worker.state_dict(), trainer.state_dict(), rtol=0, atol=0)


def test_into_is_checked_whole_before_anything_is_written(store, key):
    store.put(key, weights(1))
    for change, message in (
        ({"layer.5": np.zeros(3, np.uint8)}, r'into\["layer.5"\]: it is uint8 \(3,\), but uint8'),
        ({"layer.3": np.zeros(7, np.int8)}, "it is int8"),
        ({"extra": np.zeros(1)}, r'into\["extra"\]: no tensor came'),
        ({"layer.5": None}, r'into\["layer.5"\]: it has no such tensor'),
    ):
        into = weights(0) | change
        with pytest.raises(tw.InvalidArgumentError, match=message):
            store.get(key, into=into)
        assert not into["layer.1"].any()


def test_a_full_store_refuses_and_keeps_what_it_had(lane):
    with served(lane, store=["20MiB"]) as (_, client):
        client.put("a", random_bytes(15 * MiB))
        for value in (random_bytes(6 * MiB), iter([("x", random_bytes(30 * MiB))]), b"." * 6 * MiB):
            with pytest.raises(tw.ResourceExhaustedError, match="the store is full"):
                client.put("b", value)
        assert list(client.keys()) == ["a"]
        client.put("a", random_bytes(20 * MiB, 1))  # It takes the room of the one that it replaces.
        assert_same(client.get("a"), random_bytes(20 * MiB, 1))


def test_replacing_one_key_leaves_room_for_others():
    store = tw.Store("10MiB")

    def layers():
        yield "a", random_bytes(6 * MiB)
        store.put("step", 1)
        with pytest.raises(tw.ResourceExhaustedError):
            store.put("other", random_bytes(5 * MiB))

    store.put("weights", random_bytes(6 * MiB))
    store.put("weights", layers())
    assert list(store.keys()) == ["weights", "step"]


def test_a_value_may_be_larger_than_max_memory(lane):
    with served(lane, max_memory="64MiB", store=["1GiB"]) as (_, client):
        client.put("k", random_bytes(100 * MiB))
        assert_same(client.get("k"), random_bytes(100 * MiB))


def test_small_tied_tensors_count_once_and_a_refused_put_keeps_its_loan(client, key):
    small, loan = random_bytes(60_000), client.loan(3, "int8")
    client.put(key, [random_bytes(MiB), *[small] * 100])
    assert client.keys()[key]["nbytes"] == MiB + 60_000
    with pytest.raises(tw.InvalidArgumentError, match=r'^value\["bad"\]: cannot send a set'):
        client.put(key, {"loan": loan, "bad": set()})
    assert loan.array.shape == (3,)


def test_without_a_store_the_error_says_what_to_do(lane):
    with served(lane) as (_, client):
        for use in (client.keys, lambda: client.put("k", random_bytes(20 * MiB))):
            with pytest.raises(tw.UnsupportedError, match=r"store=tw\.Store"):
                use()


def test_many_keys_need_few_descriptors():
    script = """
        import resource
        resource.setrlimit(resource.RLIMIT_NOFILE, (1024, 1024))
        with tw.Server(":0", store=tw.Store("4GiB")) as server:
            for index in range(100_000):
                server.store.put(f"small {index}", np.int32(index))
            large = np.ones(1 << 20, np.uint8)
            client = tw.connect(server.address)
            for index in range(1100):
                client.put(f"large {index}", large)
            held = [client.get(f"large {index}") for index in range(1100)]
            print(len(client.keys()), client.get("small 99999"), {int(a[-1]) for a in held})
    """
    assert run_script(script) == "101100 99999 {1}"


def test_readers_on_one_host_share_the_stores_memory_and_it_all_comes_back():
    script = """
        from tests.harness import memory
        client = tw.connect(sys.argv[1])
        print(memory(os.getpid()))
        input()
        value = client.get("k")
        print(int(value["a"].min()))
        input()
    """
    shared = system_shared_memory()
    with served("shm", store=["1GiB"]) as (server, client):
        client.put("k", {"a": np.ones(256 * MiB, np.uint8)})
        with (
            start_script(script, server.address) as one,
            start_script(script, server.address) as two,
        ):
            pids = [os.getpid(), server.pid, one.pid, two.pid]
            one.line(), two.line()
            before = memory(*pids)
            one.tell(), two.tell()
            assert one.line() == two.line() == "1"
            assert memory(*pids) < before + 10 * MiB
        client.delete("k")
        eventually(lambda: system_shared_memory() < shared + 5 * MiB, timeout=30)


def test_asyncio_has_the_same_store(server, lane, key):
    async def main():
        async with tw.aio.connect(server.address, lane=lane) as client:
            await client.put(key, weights(1))
            async with client.watch(key) as changes:
                version = (await anext(changes)).version
                assert await client.put(key, iter(weights(2, size=5 * MiB).items())) > version
                assert (await anext(changes)).version > version
            assert fills(await client.get(key, version=version)) == {1}
            assert fills(await client.get(key, into=weights(0, size=5 * MiB))) == {2}
            assert (await client.inspect(key))["version"] == (await client.keys())[key]["version"]
            await client.delete(key)
            assert key not in await client.keys()

    asyncio.run(main())


def test_text_with_every_dimension_is_stored(client, key):
    client.put(key, np.full([1] * 64, "é"))
    assert_same(client.get(key), np.full([1] * 64, "é", object))


def test_numbers_too_long_to_print_get_plain_errors(client, key):
    client.put(key, 1)
    with pytest.raises(tw.NotFoundError, match="has no version"):
        client.get(key, version=10**5000)
    with pytest.raises(tw.InvalidArgumentError, match="sizes"):
        list(client.duplex("tensorwire.upload", {"key": key, "nbytes": 10**5000}))


def test_inspect_does_not_repeat_a_long_key_without_bound(client, key):
    client.put(key, {"k" * MiB: [np.zeros(1)] * 1000})
    with pytest.raises(tw.ResourceExhaustedError, match="names of its tensors"):
        client.inspect(key)


def test_a_plain_caller_uses_the_built_in_methods(client, key):
    version = client.call("tensorwire.put", {"key": key, "value": {"a": np.arange(3), "b": 1}})
    reply = client.call("tensorwire.get", {"key": key, "select": ["a"]})
    assert_same(reply, {"version": version, "value": {"a": np.arange(3)}})


@pytest.mark.parametrize(
    "change",
    [{"offsets": [1 << 30]}, {"offsets": [64]}, {"offsets": []}, {"head": b""}, {"image": 5}],
)
def test_a_malformed_packed_value_stores_nothing(client, key, change):
    inputs, copy = pack(key, random_bytes(2 * MiB))
    copy()
    with pytest.raises(tw.InvalidArgumentError, match="malformed"):
        client.call("tensorwire.put_packed", {"key": key} | inputs | change)
    assert key not in client.keys()


def test_what_a_writer_on_the_same_host_put_reads_the_same_on_every_lane(server, client, key):
    tied = random_bytes(2 * MiB)
    value = {"a": tied, "b": [tied, np.arange(9000), np.array(["é"], object)], "text": "x" * 70_000}
    with tw.connect(server.address) as writer:
        writer.put(key, value)
    assert_same(client.get(key), value)
    assert_same(client.get(key, select=["b"]), {"b": value["b"]})
    assert_same(client.call("tensorwire.get", {"key": key})["value"], value)
    inputs, copy = pack(key, value)  # On any other lane, the store must copy it.
    copy()
    client.call("tensorwire.put_packed", {"key": key} | inputs)
    assert_same(client.get(key), value)


@pytest.mark.parametrize(
    "items",
    [
        [],
        [{"pieces": 5}],
        [{"pieces": [[np.ones(3), [2], None]]}],
        [{"pieces": [[np.ones(3), [4], None]]}, {"skeleton": np.int64(0)}],
        [{"pieces": [[np.ones(3), [3], 9]]}],
        [{"pieces": [[np.ones(3), [-3], None]]}],
        [{"skeleton": np.int64(0)}],
    ],
)
def test_malformed_pieces_store_nothing(client, key, items):
    with pytest.raises(tw.InvalidArgumentError):
        client.call("tensorwire.put_pieces", {"key": key, "size": 0, "items": items})
    assert key not in client.keys()
