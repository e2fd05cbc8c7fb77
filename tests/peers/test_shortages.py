"""A process that is short of something fails clearly or makes do, and works again afterwards."""

import re

import grpc
import pytest
import tensorwire as tw
from tensorwire.client.lanes import LANES

from ..harness import MiB, eventually
from .rogue import PATIENCE, Puppet

# For each shortage how much is left, in turn, and what an error must then speak of.
SHORTAGES = {
    "descriptors": ((0, 1, 2, 3, 6), "descriptors|Too many open files|gave no answer"),
    "threads": ((0, 1, 2), "thread"),
    "memory": ((4 * MiB, 40 * MiB), "memory|thread"),
    "memfd": ((0, 1), None),
}


@pytest.fixture(scope="module")
def shared_pair():
    with Puppet() as server, Puppet() as client:
        yield {"server": server, "client": client}, server.serve()


@pytest.fixture
def pair(shared_pair):
    yield shared_pair
    puppets, address = shared_pair
    for lane in LANES:
        puppets["client"].disconnect(address, lane)


def outcome(client, address, lane):
    try:
        return client.workout(address, lane)
    except tw.Error as error:
        return [str(error)]


def cases():
    for kind in SHORTAGES:
        for lane in ("shm",) if kind == "memfd" else LANES:
            yield kind, lane


@pytest.mark.parametrize(("kind", "lane"), list(cases()))
def test_a_shortage_at_set_up_or_later_is_named_and_passes(pair, side, kind, lane):
    (puppets, address), (amounts, cause) = pair, SHORTAGES[kind]
    client, short, failures = puppets["client"], puppets[side], []
    # gRPC leaves a caller waiting when it has no descriptor, and tries again each second.
    waits = (side, kind) == ("server", "descriptors")
    for connected, left in [(False, left) for left in amounts[waits:]] + [(True, amounts[0])]:
        client.disconnect(address, lane)
        eventually(lambda: not puppets["server"].has_clients())
        if connected:
            client.round_trip(address, lane, 1)
        client.hurry(set_up=0.1 if waits else 10)
        short.evaluate(f"short_of_{kind}({left})")
        try:
            failures += outcome(client, address, lane)
        finally:
            short.relieve(), client.hurry()
    assert client.workout(address, lane) == []
    assert [text for text in failures if not (cause and re.search(cause, text))] == []
    # Memory that the process has already may do, and gRPC needs no descriptor for a call.
    assert failures or kind in ("memory", "memfd") or (waits and lane == "grpc")


@pytest.mark.parametrize("kind", ["descriptors", "threads", "memory"])
def test_a_shortage_at_the_very_start_is_named_and_passes(server, side, kind):
    """gRPC's core would abort the process."""
    start = "listen()" if side == "server" else f"round_trip({server.address!r}, 'auto', 1)"
    step = MiB * 12 if kind == "memory" else 1
    with Puppet() as puppet:
        for left in range(step, 99 * step, step):
            puppet.evaluate(f"short_of_{kind}({left})")
            try:
                puppet.evaluate(start)
                break
            except tw.Error as error:
                failure = str(error)
            finally:
                puppet.relieve()
            assert re.search(SHORTAGES[kind][1], failure)
        assert left > step
        address = puppet.serve() if side == "server" else server.address
        assert puppet.workout(address, "auto") == []


def test_a_value_that_cannot_be_encoded_or_decoded_for_lack_of_memory(pair, lane):
    puppets, address = pair
    client = puppets["client"]
    peer = f"client({address!r}, {lane!r})"
    assert client.round_trip(address, lane, 1)
    for side, method, inputs, may_have_run in (
        ("client", "echo", "{'value': STRINGS}", False),
        ("server", "make_strings", "{}", True),
        ("server", "echo", "{'value': [1]}", False),
        ("client", "echo", "{'value': [1]}", True),
    ):
        decoding = "[1]" in inputs
        puppets[side].evaluate("fail_to_build()" if decoding else f"short_of_memory({100 * MiB})")
        try:
            with pytest.raises(
                tw.ResourceExhaustedError, match=f"{side} is out of memory"
            ) as caught:
                client.evaluate(f"{peer}.call({method!r}, {inputs})")
        finally:
            puppets[side].relieve()
        assert caught.value.may_have_run == may_have_run
    assert client.workout(address, lane) == []


def test_the_grpc_port_outlives_a_message_that_it_has_no_memory_for():
    with Puppet() as server, grpc.insecure_channel(address := server.serve()) as channel:
        call = channel.unary_unary("/tensorwire.v1.TensorwireService/Call")
        server.note_thread_failures()
        server.short_of_memory(500 * MiB)  # For gRPC's copy of the message, but not Python's too.
        lost = call.future(bytes(320 * MiB), timeout=PATIENCE)
        eventually(lambda: server.evaluate("failures") == ["MemoryError"], PATIENCE)
        lost.cancel()
        server.relieve()
        assert server.workout(address, "grpc") == []


def test_async_handlers_work_after_their_thread_could_not_start():
    with Puppet() as server, tw.connect(server.serve()) as client:
        nap = "nap_async", {"key": "", "seconds": 0, "value": 4}
        server.short_of_threads(0)
        with pytest.raises(tw.ResourceExhaustedError, match="thread"):
            client.call(*nap, timeout=PATIENCE)
        server.relieve()
        assert client.call(*nap, timeout=PATIENCE) == 4
        server.short_of_threads(0)
        server.evaluate("servers[0].stop()")


def test_an_asyncio_stream_without_a_thread_skips_no_item_and_closes(pair):
    puppets, address = pair
    assert puppets["client"].stream_while_short(address) == [0]


def test_a_call_that_was_sent_and_found_no_thread_may_have_run(pair):
    puppets, address = pair
    client = puppets["client"]
    assert client.round_trip(address, "shm", 1)
    client.short_of_threads(0)
    try:
        with pytest.raises(tw.ResourceExhaustedError, match="thread") as caught:
            client.ask(address, "shm", "anything")
        assert client.round_trip(address, "shm", 8 * MiB)  # One thread does all the copying.
    finally:
        client.relieve()
    assert caught.value.may_have_run
