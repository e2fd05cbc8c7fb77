"""A framework's tensor is more than its pointer: it owns its memory, and tracks writes to it."""

import asyncio
import warnings
import weakref
from unittest import mock

import numpy as np
import pytest
import tensorwire as tw
from tensorwire.transport.links.sockets import SocketLink

from .harness import MiB, echo, run_script, served
from .optional import jax, jnp, require, torch

SIZES = pytest.mark.parametrize("size", [8, MiB])


def free(tensor):
    tensor.untyped_storage().resize_(0)
    return tensor


@SIZES
@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_sending_leaves_a_torch_tensor_as_it_was(client, lane, key, size, dtype):
    tensor = torch.ones(size, dtype=getattr(torch, dtype), requires_grad=True)
    loss = (tensor * tensor).sum()
    handle = tw.Tensor(tensor)
    echo(client, [tensor, handle, tensor[::2]])
    client.put(key, {"a": tensor})
    client.put(key, iter([("a", tensor)]))
    tw.Store().put(key, handle)
    tw.send(tensor, client.call("expect", {"shape": (size,), "dtype": dtype}), lane=lane)
    with tw.Server(":0") as server, tw.connect(server.address, lane=lane) as other:
        server.method(lambda: tensor, name="give")
        assert other.call("give").shape == (size,)
    assert tensor.grad is None
    loss.backward()
    assert tensor.grad.min() == 2
    assert free(tensor).untyped_storage().nbytes() == 0


def shrunk():
    tensor = torch.ones(4, 4)
    tensor.untyped_storage().resize_(60)
    return tensor


def fake():
    with require("torch._subclasses").FakeTensorMode():
        return torch.ones(2)


def nested(layout):
    return torch.nested.nested_tensor([torch.ones(1), torch.ones(2)], layout=layout)


WITHOUT_MEMORY = [
    (lambda: free(torch.ones(8)), "freed or shrunk to 0 bytes"),
    (lambda: free(torch.ones(MiB, dtype=torch.bfloat16)[5:]), "freed"),
    (lambda: free(torch.ones(8, dtype=torch.complex64)).conj(), "freed"),
    (shrunk, "shrunk to 60"),
    (lambda: free(torch.ones(4, 4).T), "freed"),
    (lambda: torch.ones(2, device="meta"), "on meta.*to_empty"),
    (fake, "FakeTensor"),
    (lambda: require("torch")._efficientzerotensor(2), "zero tensor"),
    (lambda: torch.eye(2).to_sparse(), "sparse_coo.*to_dense"),
    (lambda: torch.eye(2).to_sparse_csr(), "sparse_csr.*to_dense"),
    (lambda: nested(torch.strided), "nested.*unbind"),
    (lambda: nested(torch.jagged), "nested.*unbind"),
    (lambda: torch.masked.masked_tensor(torch.ones(1), torch.tensor([True])), "MaskedTensor"),
    (lambda: torch.nn.UninitializedParameter(), "uninitialized"),
]


@pytest.mark.parametrize(("make", "reason"), WITHOUT_MEMORY, ids=lambda value: "")
def test_a_tensor_that_lacks_its_memory_is_refused_by_name(server, key, make, reason):
    with warnings.catch_warnings(action="ignore"):  # Some of these kinds are prototypes.
        tensor = make()
    with tw.connect(server.address) as client:
        for root, use in (
            (r'inputs\["value"\]', lambda value: echo(client, value)),
            ("value", lambda value: client.put(key, value)),
            ("value", lambda value: tw.Store().put(key, value)),
            ("into", lambda value: client.get(key, into=value)),
        ):
            with pytest.raises(tw.UnsupportedError, match=rf'^{root}\["w"\]: .*{reason}'):
                use({"w": tensor})
    with pytest.raises(tw.UnsupportedError, match=reason):
        tw.Tensor(tensor)


def test_a_dtensor_is_refused_with_what_to_do(tmp_path):
    require("torch")
    script = """
        import torch, torch.distributed as dist
        from torch.distributed.tensor import Shard, distribute_tensor, init_device_mesh
        dist.init_process_group("gloo", f"file://{sys.argv[1]}", rank=0, world_size=1)
        tensor = distribute_tensor(torch.ones(4), init_device_mesh("cpu", (1,)), [Shard(0)])
        store = tw.Store()
        store.put("k", {"w": tensor.full_tensor()})
        try:
            store.put("k", {"w": tensor})
        except tw.UnsupportedError as error:
            print(error)
        dist.destroy_process_group()
    """
    message = run_script(script, tmp_path / "group", env={"GLOO_SOCKET_IFNAME": "lo"})
    assert message.startswith('value["w"]: cannot convert a DTensor')
    assert "full_tensor()" in message


def test_a_kept_handle_notices_that_its_storage_was_freed(client):
    tensor = torch.ones(MiB)
    handle = tw.Tensor(tensor)
    handles = handle, handle.clone(), handle.view("int32"), handle.to("cpu")
    free(tensor)
    for kept in handles:
        for use in (tw.Tensor.numpy, np.from_dlpack, lambda kept: echo(client, kept)):
            with pytest.raises(tw.InvalidArgumentError, match="freed or moved"):
                use(kept)
    with pytest.raises(tw.InvalidArgumentError, match=r"^into: .*freed or moved"):
        echo(client, np.ones(MiB, np.float32), into=handle)
    assert "1048576" in repr(handle)


@pytest.mark.parametrize("export", [tw.Tensor.numpy, np.from_dlpack])
def test_an_array_that_a_handle_exports_stays_valid(export):
    tensor = torch.ones(MiB)
    array = export(tw.Tensor(tensor))
    with pytest.raises(RuntimeError, match="not resizable"):
        free(tensor)
    assert array.min() == 1


def test_a_handle_keeps_the_memory_but_not_the_history(no_gc):
    tensor = torch.ones(MiB, requires_grad=True) * 2
    alive, handle = weakref.ref(tensor), tw.Tensor(tensor)
    tensor.data = torch.zeros(1)
    del tensor
    assert (alive(), handle.numpy().min()) == (None, 2)


def test_inputs_that_are_freed_before_they_are_read_are_refused(server, lane):
    async def main():
        async with tw.aio.connect(server.address, lane=lane) as client:
            tensor = torch.ones(16 * MiB)
            stream = client.stream("echo", {"value": tensor})
            free(tensor)
            with pytest.raises(tw.InvalidArgumentError, match="freed or moved"):
                await stream.recv()
            assert await client.call("echo", {"value": 1}) == 1

    asyncio.run(main())


@SIZES
def test_a_target_of_a_stream_may_get_other_memory_between_items(lane, size):
    def fills():
        for fill in range(4):
            yield np.full(size, fill, np.float32)

    target = torch.zeros(size)
    with tw.Server(":0") as server, tw.connect(server.address, lane=lane) as client:
        server.method(fills)
        with client.stream("fills", into=target) as stream:
            stream.recv()
            target.untyped_storage().resize_(64 * size)
            assert stream.recv().min() == 1
            old, target.data = target.data, torch.zeros(size)
            assert (stream.recv().min(), old.max()) == (2, 1)
            free(target)
            with pytest.raises(tw.UnsupportedError, match=r"^into: .*freed"):
                stream.recv()


@SIZES
@pytest.mark.parametrize("form", ["parameter", "detached", "view", "handle"])
def test_autograd_knows_that_a_target_was_written(any_store, key, size, form):
    weight, x = torch.nn.Parameter(torch.ones(size)), torch.ones(size, requires_grad=True)
    loss = (weight * x).sum()
    forms = {"parameter": weight, "detached": weight.detach(), "view": weight[:]}
    target = forms.get(form, tw.Tensor(weight))
    any_store.put(key, torch.ones(size + 1))
    with pytest.raises(tw.InvalidArgumentError):
        any_store.get(key, into=target)
    loss.backward(retain_graph=True)  # A refusal is no change.
    any_store.put(key, torch.full((size,), 5.0))
    any_store.get(key, into=target)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()
    assert (weight.min(), weight.is_leaf, weight.requires_grad) == (5, True, True)
    assert free(weight).untyped_storage().nbytes() == 0


def test_autograd_knows_of_half_a_write():
    weight = torch.zeros(MiB)
    loss = (weight * torch.ones(MiB, requires_grad=True)).sum()
    with (
        served("tcp") as (_, client),
        mock.patch.object(SocketLink, "_read_into", side_effect=KeyboardInterrupt),
        pytest.raises(KeyboardInterrupt),
    ):
        echo(client, weight + 1, into=weight)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


def test_a_computed_target_no_longer_depends_on_its_inputs(client):
    weight = torch.ones(2, requires_grad=True)
    computed = weight * 2
    echo(client, torch.full((2,), 7.0), into=computed)
    (computed.sum() + weight.sum()).backward()
    assert (computed.tolist(), weight.grad.tolist()) == ([7, 7], [1, 1])


def test_inference_mode_changes_nothing(client):
    weight = torch.ones(2)
    loss = (weight * torch.ones(2, requires_grad=True)).sum()
    with torch.inference_mode():
        made_inside = torch.zeros(2)
        echo(client, [made_inside + 1, made_inside + 2], into=[made_inside, weight.detach()])
    echo(client, made_inside + 2, into=made_inside)
    assert (made_inside.tolist(), weight.tolist()) == ([3, 3], [2, 2])
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


@SIZES
def test_a_jax_array_can_be_donated_after_it_was_sent(client, key, size, no_gc):
    step = jax.jit(lambda array: array + 1, donate_argnums=0)
    array = jnp.arange(size, dtype=jnp.float32).block_until_ready()
    pointer = array.unsafe_buffer_pointer()
    back = echo(client, array, framework="jax")
    client.put(key, array)
    assert step(array).unsafe_buffer_pointer() == pointer
    assert array.is_deleted()
    assert (back[-1], step(back)[-1], client.get(key)[-1]) == (size - 1, size, size - 1)


def test_a_handle_outlives_the_donation_or_deletion_of_its_jax_array():
    step = jax.jit(lambda array: array * 0, donate_argnums=0)
    for end in (step, lambda array: array.delete()):
        array = jnp.ones(MiB) + 1
        handle = tw.Tensor(array)
        jax.block_until_ready([end(array), jnp.zeros(MiB)])
        assert handle.numpy().min() == 2
