"""Receiving in place with into= and slots, and the lifetime of what was received."""

import asyncio
from unittest import mock

import numpy as np
import pytest
import tensorwire as tw
from tensorwire.transport.links.sockets import SocketLink

from .harness import MiB, assert_same, echo, eventually, random_bytes, served
from .optional import jnp, torch


@pytest.mark.parametrize("size", [6, 30_000, 6 * MiB])
def test_into_fills_the_callers_tensors(client, size):
    sent = np.arange(size, dtype=np.int32).reshape(2, -1)
    into = {
        "plain": np.zeros_like(sent),
        "nested": [torch.zeros(sent.shape[::-1], dtype=torch.int32).T],
        "swapped": np.zeros(sent.shape, ">i4"),
    }
    value = {"plain": sent, "nested": [sent, "text"], "swapped": sent, "other": sent}
    result = echo(client, value, into=into)
    assert result["plain"] is into["plain"]
    assert_same([result["nested"][1], result["other"]], ["text", sent])
    for target in (into["plain"], into["nested"][0], into["swapped"]):
        assert np.array_equal(target, sent)
    assert echo(client, sent + 1, into=into["plain"]) is into["plain"]
    assert np.array_equal(into["plain"], sent + 1)


@pytest.mark.parametrize(
    "make",
    [
        lambda: np.broadcast_to(np.zeros(1), 3),
        lambda: torch.zeros(1).expand(3),
        lambda: torch.zeros(3, dtype=torch.complex64).conj(),
        lambda: jnp.zeros(3),
        lambda: np.float32(0),
        lambda: np.array(["a"], object),
        lambda: [1, 2],
    ],
    ids=lambda value: "",
)
def test_a_target_that_cannot_be_written_is_refused_before_the_call(client, make):
    target = make()
    with pytest.raises(tw.InvalidArgumentError, match=r"^into") as caught:
        echo(client, np.ones(3), into=target)
    assert not caught.value.may_have_run


def test_a_failure_halfway_says_that_the_targets_are_partly_written():
    into = [np.zeros(60 * MiB, np.uint8) for _ in range(2)]
    with served("tcp") as (server, client):
        original = SocketLink._read_into

        def read_then_kill(*arguments):
            original(*arguments)
            server.kill()

        with (
            mock.patch.object(SocketLink, "_read_into", read_then_kill),
            pytest.raises(tw.UnavailableError, match="into= are partly written"),
        ):
            echo(client, [array + 1 for array in into], into=into)
    assert (into[0].min(), into[1].min()) == (1, 0)


@pytest.mark.parametrize("size", [0, 3, 2 * MiB])
def test_a_descriptor_fills_its_slot_once(client, lane, size):
    descriptor = client.call("expect", {"shape": (size,), "dtype": "uint8"})
    with pytest.raises(tw.DeadlineExceededError):
        client.call("wait_for_slot", {"timeout": 0.01})
    for wrong in (random_bytes(size + 1), random_bytes(size).view(np.int8)):
        with pytest.raises(tw.InvalidArgumentError, match=rf"the slot takes uint8 \({size},\)"):
            tw.send(wrong, descriptor, lane=lane)
    with pytest.raises(tw.NotFoundError):
        tw.send(random_bytes(size), descriptor[:-1] + bytes([descriptor[-1] ^ 1]), lane=lane)
    tw.send(random_bytes(size), descriptor, lane=lane)
    with pytest.raises(tw.NotFoundError, match="has been used"):
        tw.send(random_bytes(size, 1), descriptor, lane=lane)
    assert_same(client.call("wait_for_slot", {"timeout": 10}), (random_bytes(size), (size,)))


def test_max_shape_reports_the_real_shape(client, lane):
    descriptor = client.call("expect", {"max_shape": (10, 50_000), "dtype": "int64"})
    sent = np.arange(120_000).reshape(40_000, 3).T
    with pytest.raises(tw.InvalidArgumentError, match="up to"):
        tw.send(sent.T, descriptor, lane=lane)
    asyncio.run(tw.aio.send(sent, descriptor, lane=lane))
    assert_same(client.call("wait_for_slot", {"timeout": 10}), (sent, (3, 40_000)))


def test_a_slot_needs_the_servers_token_and_ends_with_its_holder_or_its_server():
    expected = torch.arange(2)
    with tw.Server(":0", token="t") as server:
        slot, dropped = (
            server.expect(2, "int64", framework="torch"),
            server.expect(2, "int64").descriptor,
        )
        with pytest.raises(tw.UnauthenticatedError):
            tw.send(np.arange(2), slot.descriptor)
        with pytest.raises(tw.NotFoundError):
            tw.send(np.arange(2), dropped, token="t")
        tw.send(np.arange(2), slot.descriptor, token="t")
        assert torch.equal(slot.wait(0), expected)
        unfilled = server.expect(2, "int64", host="pod.example")
        assert b"pod.example:" in unfilled.descriptor
    with pytest.raises(tw.CancelledError):
        unfilled.wait()
    with pytest.raises(tw.InvalidArgumentError, match="not the descriptor"):
        tw.send(np.arange(2), b"\xff")


def test_delete_lets_go_but_clones_and_exports_stay_valid(client, no_gc):
    def held():
        return [t for t in tw.live_tensors() if t.name == 'result["mine"]']

    tensor = echo(client, {"mine": np.ones(MiB, np.uint8)}, framework="tensor")["mine"]
    clone, array = tensor.clone(), tensor.numpy()
    assert (clone.same_memory(tensor), clone.name) == (True, "mine")
    tensor.delete()
    tensor.delete()
    assert (tensor.is_deleted, clone.is_deleted) == (True, False)
    for use in (tensor.numpy, tensor.clone, lambda: tensor.shape, lambda: echo(client, tensor)):
        with pytest.raises(tw.InvalidArgumentError, match="deleted"):
            use()
    clone.delete()
    echo(client, np.zeros(MiB, np.uint8))
    assert (array.min(), len(held())) == (1, 1)
    del array
    assert not held()


def test_live_tensors_and_memory_stats_show_what_holds_memory(client, lane, key):
    def mine():
        return [tensor for tensor in tw.live_tensors() if tensor.shape == (3, 123_456)]

    value = np.ones((3, 123_456), np.float32)
    untracked = echo(client, value)
    tw.track_tensors()
    try:
        view, loan = (
            client.call("anything", {"x": value})["x"][0, :5],
            client.loan(value.shape, "int8"),
        )
    finally:
        tw.track_tensors(False)
    found = {tensor.name: tensor for tensor in mine()}
    assert found.keys() == {"result", 'result["x"]', "loan"}
    assert (found["result"].where, found["result"].dtype) == (None, "float32")
    assert found['result["x"]'].where.startswith(f"{__file__}:")
    assert found["loan"].where.startswith(f"{__file__}:")
    pool = found["result"].pool
    before = tw.memory_stats()["pools"][pool]["in_use"]
    del untracked, view, loan
    eventually(lambda: tw.memory_stats()["pools"][pool]["in_use"] <= before - 2 * value.nbytes)
    assert not mine()


def test_a_weak_type_survives_from_jax_to_jax(client, key):
    value = [jnp.asarray(2.0), jnp.full(100_000, 3), jnp.float32(2)]
    client.put(key, value)
    for back in (
        client.get(key, framework="jax"),
        client.call("echo_handle", {"value": value}, framework="jax"),
    ):
        assert [(a.weak_type, a.dtype) for a in back] == [(a.weak_type, a.dtype) for a in value]
    assert [array.weak_type for array in value] == [True, True, False]
