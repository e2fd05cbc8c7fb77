"""Loans: the same results on every lane, and no copy on shm."""

import asyncio

import numpy as np
import pytest
import tensorwire as tw
from tensorwire.transport.links import shm

from .harness import MiB, ServerProcess, assert_same, echo, eventually, run_script, served
from .optional import torch
from .test_faults import FORK


def filled(client, fill, size=MiB):
    loan = client.loan(size, "uint8")
    loan.array[:] = fill
    return loan


@pytest.mark.parametrize("shape", [(), (0, 3), (5,), (8, 3, 224, 224)])
def test_a_loan_arrives_as_a_tensor_and_is_gone(client, shape):
    loan = client.loan(shape, "float32")
    loan.array[...] = 3
    assert loan.array.ctypes.data % 64 == 0 or not loan.array.size
    assert_same(echo(client, [loan]), [np.full(shape, 3, np.float32)])
    for use in (lambda: loan.array, lambda: echo(client, loan)):
        with pytest.raises(tw.InvalidArgumentError, match="has been sent"):
            use()


def test_a_refused_value_leaves_its_loan_alone(client):
    loan = filled(client, 1)
    for value, message in (([loan, set()], "cannot send a set"), ([loan, loan], "twice")):
        with pytest.raises(tw.InvalidArgumentError, match=message):
            echo(client, value)
    assert echo(client, loan).min() == 1


def test_a_loan_has_the_framework_that_is_asked_for(client):
    with client.loan((4, 100_000), torch.bfloat16, framework="torch") as loan:
        loan.array.fill_(2)
        assert echo(client, loan, framework="torch").double().sum() == 800_000
    with pytest.raises(tw.UnsupportedError, match="JAX"):
        client.loan(3, "int8", framework="jax")
    with pytest.raises(tw.ResourceExhaustedError, match="does not fit"):
        client.loan(2**50, "int8")


def test_on_shm_nothing_is_copied_either_way(monkeypatch):
    copied = []
    monkeypatch.setattr(shm, "copy_all", lambda copies, total: copied.append(total))
    with tw.Server(":0") as server, tw.connect(server.address) as client:

        @server.method
        def double(value, ctx: tw.Context):
            result = ctx.loan(value.shape, value.dtype)
            np.multiply(value, 2, out=result.array)
            return result

        async def in_asyncio():
            async with tw.aio.connect(server.address) as other:
                return await other.call("double", {"value": filled(other, 4, 9 * MiB)})

        assert client.call("double", {"value": filled(client, 3)}).min() == 6
        assert asyncio.run(in_asyncio()).min() == 8
    assert set(copied) == {0}


def test_a_block_is_reused_only_when_its_views_are_dead_on_both_sides(lane, no_gc):
    with served(lane) as (_, client):
        ours, theirs = filled(client, 1), filled(client, 2)
        old_view = ours.array[10:]
        client.call("checksum", {"value": ours})
        client.call("keep", {"value": theirs})
        mine = client.call("lend", {"size": MiB, "fill": 3})["loan"]
        client.call("lend", {"size": MiB, "fill": 4, "keep_view": True})
        for _ in range(8):
            client.call("checksum", {"value": filled(client, 9)})
            client.call("lend", {"size": MiB, "fill": 9})
        assert [a.max() for a in (old_view, mine, *client.call("take_kept"))] == [1, 3, 2, 4]


def test_loans_return_by_themselves(client, no_gc):
    def in_use():
        return tw.memory_stats()["in_use"]

    baseline = in_use()
    for _ in range(20):
        filled(client, 1, 8 * MiB)
        with filled(client, 1, 8 * MiB) as loan:
            assert in_use() >= 8 * MiB
        client.call("checksum", {"value": filled(client, 1, 8 * MiB)})
        with pytest.raises(tw.NotFoundError):
            client.call("nope", {"value": filled(client, 1, 8 * MiB)})
    eventually(lambda: in_use() <= baseline)
    with pytest.raises(tw.InvalidArgumentError, match="has been returned"):
        echo(client, loan)


def test_a_loan_from_another_connection_is_copied(client, server):
    with tw.connect(server.address) as other:
        early, late = filled(other, 1), filled(other, 2)
        assert echo(client, early).min() == 1
    assert echo(client, late).min() == 2


@pytest.mark.parametrize("how", ["kill", "tell"])
def test_an_unsent_loan_outlives_a_restart(lane, how):
    with served(lane) as (server, client):
        client.call("keep", {"value": filled(client, 1)})
        loan = filled(client, 2)
        getattr(server, how)()
        server.popen.wait()
        with ServerProcess(address=server.address):
            assert echo(client, loan).min() == 2


def test_each_side_of_a_fork_has_its_own_loan(server, lane):
    script = """
        loan = client.loan(1 << 20, "uint8")
        loan.array[:] = 1
        go, tell = os.pipe()
        if (pid := os.fork()) == 0:
            os.read(go, 1)
            loan.array[0] = 2
            print(np.unique(client.call("echo", {"value": loan})), flush=True)
            os._exit(0)
        loan.array[0] = 3
        print(np.unique(client.call("echo", {"value": loan})), flush=True)
        for _ in range(4):
            with client.loan(1 << 20, "uint8") as loan:
                loan.array[:] = 9
                assert client.call("echo", {"value": loan}).min() == 9
        os.write(tell, b"!")
        wait(pid)
    """
    assert run_script(FORK + script, server.address, lane) == "[1 3]\n[1 2]"
