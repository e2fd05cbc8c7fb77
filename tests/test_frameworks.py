"""Tensors go from any framework to any other, as the values that they show."""

import itertools

import numpy as np
import pytest
import tensorwire as tw
from tensorwire.transport import dtypes

from .harness import ServerProcess, assert_same, echo, random_bytes, run_script
from .optional import jax, jnp, require, torch

MODULES = {"numpy": "numpy", "torch": "torch", "jax": "jaxlib", "tensor": "tensorwire"}


@pytest.fixture(scope="module")
def converter():
    with ServerProcess("frameworks") as process:
        yield process


def supports(framework, dtype):
    if framework == "jax":
        return jax.dtypes.canonicalize_dtype(dtype.numpy) == dtype.numpy
    return framework != "torch" or hasattr(torch, dtype.name)


def make(framework, array):
    if framework == "torch":
        return torch.tensor(array.view(np.uint8)).view(getattr(torch, array.dtype.name))
    if framework == "jax":
        return jnp.asarray(array)
    return {"numpy": np.array, "tensor": tw.Tensor}[framework](array)


def to_numpy(framework, tensor):
    if framework == "torch":
        return tensor.view(torch.uint8).numpy().view(dtypes.numeric(tensor.dtype).numpy)
    return np.asarray(tensor)


@pytest.mark.parametrize(("ours", "theirs"), list(itertools.product(MODULES, repeat=2)))
def test_every_dtype_crosses_every_pair(converter, lane, ours, theirs):
    require(MODULES[ours]), require(MODULES[theirs])
    with tw.connect(converter.address, lane=lane, framework=ours) as client:
        for dtype, size in itertools.product(dtypes.TABLE, (32, 1 << 17)):
            if not (dtype.itemsize and supports(ours, dtype) and supports(theirs, dtype)):
                continue
            data = random_bytes(size) & (1 if dtype.name == "bool" else 255)
            array = data.view(dtype.numpy).reshape(2, -1)
            seen, back = client.call(theirs, {"value": make(ours, array)})
            assert (seen, type(back).__module__.split(".")[0]) == (MODULES[theirs], MODULES[ours])
            back = to_numpy(ours, back)
            assert (back.dtype, back.shape) == (array.dtype, array.shape)
            assert back.tobytes() == array.tobytes()


def test_a_reversed_view_arrives_as_torch(client):
    require("torch")
    array = np.arange(24).reshape(1, 2, 4, 3).transpose(3, 1, 0, 2)[::-1]
    assert echo(client, array, framework="torch").tolist() == array.tolist()


@pytest.mark.parametrize("shape", [(), (0,), (3, 0, 5), (1, 1, 7)])
def test_odd_shapes_keep_their_bfloat16(client, shape):
    back = echo(client, torch.ones(shape, dtype=torch.bfloat16), framework="torch")
    assert (back.shape, back.dtype) == (shape, torch.bfloat16)
    assert echo(client, back, framework="jax").shape == shape


def test_torch_tensors_arrive_as_the_values_that_they_show(client):
    z = torch.tensor([1 + 2j])
    tensors = [
        torch.nn.Parameter(torch.ones(2)) * 3,
        torch.nn.Parameter(torch.ones(1, dtype=torch.bfloat16)),
        z.conj(),
        z.conj().imag,
        torch.arange(6, dtype=torch.bfloat16).reshape(2, 3).T[::2],
    ]
    back = echo(client, tensors, framework="torch")
    assert [tensor.tolist() for tensor in back] == [[3, 3], [1], [1 - 2j], [-2], [[0, 3], [2, 5]]]


def test_what_a_framework_cannot_hold_is_an_error_and_never_a_cast(client, converter, lane):
    require("jax")
    big = {"id": np.array([2**40 + 3])}
    with pytest.raises(tw.UnsupportedError, match=r'result\["id"\]: cannot convert int64 .*x64'):
        echo(client, big, framework="jax")
    with tw.connect(converter.address, lane=lane) as other:
        with pytest.raises(tw.UnsupportedError, match=r'inputs\["value"\]\["id"\].*x64') as caught:
            other.call("jax", {"value": big})
        assert not caught.value.may_have_run
    with jax.enable_x64():
        assert echo(client, big, framework="jax")["id"].item() == 2**40 + 3
    require("torch")
    with pytest.raises(tw.UnsupportedError, match="cannot convert float8_e3m4 to torch"):
        echo(client, np.zeros(1, dtypes.numeric("float8_e3m4").numpy), framework="torch")


def test_tensors_without_dense_memory_are_refused(client):
    deleted = jnp.ones(3)
    deleted.delete()
    for tensor in (
        torch.eye(2).to_sparse(),
        torch.ones(2, device="meta"),
        torch.zeros(2, dtype=torch.uint8).view(torch.float4_e2m1fn_x2),
        jax.random.key(0),
        deleted,
    ):
        with pytest.raises(tw.UnsupportedError, match=r'inputs\["value"\]: cannot convert'):
            echo(client, tensor)


def test_any_dlpack_producer_can_be_sent(client):
    require("torch")

    class Old:
        def __dlpack__(self, stream=None):
            return torch.arange(6, dtype=torch.bfloat16).reshape(2, 3).T.__dlpack__()

    class New:
        def __dlpack__(self, **options):
            return np.arange(4)[::-1].__dlpack__(**options)

    old, new = echo(client, [Old(), New()])
    assert (old.dtype.name, old.tolist()) == ("bfloat16", [[0, 3], [1, 4], [2, 5]])
    assert new.tolist() == [3, 2, 1, 0]


@pytest.mark.parametrize("framework", MODULES)
def test_text_is_a_numpy_object_array_in_every_framework(client, framework):
    require(MODULES[framework])
    text = np.array(["é", ""], object)
    assert_same(echo(client, text, framework=framework), text)


def test_a_handle_is_named_after_its_key(converter, lane):
    with tw.connect(converter.address, lane=lane) as client:
        assert client.call("names", {"a": np.ones(1), "b/c": np.ones(1)}) == ["a", "b/c"]


def test_no_framework_is_imported_until_it_is_used(server):
    script = """
        tw.connect(sys.argv[1]).call("echo", {"value": np.ones(100_000)})
        print([name for name in ("torch", "jax", "cupy", "ml_dtypes") if name in sys.modules])
    """
    assert run_script(script, server.address) == "[]"


def test_jax_inputs_go_where_a_numpy_argument_would_unless_a_device_is_named(lane):
    require("jax")
    script = """
        import jax
        weights = jax.device_put(np.ones(1 << 16, np.float32), jax.devices()[1])
        scale = jax.jit(lambda weights, x: weights * x)
        server = tw.Server(":0")
        server.method(lambda x: scale(weights, x).device.id, name="run", framework="jax")
        server.method(lambda x: x.committed, name="placed", framework="jax", device="cpu")
        with server, tw.connect(server.address, lane=sys.argv[1]) as client:
            for x in (np.ones(1, np.float32), np.ones(1 << 16, np.float32)):
                print(client.call("run", {"x": x}), client.call("placed", {"x": x}))
    """
    env = {"XLA_FLAGS": "--xla_force_host_platform_device_count=2", "JAX_PLATFORMS": "cpu"}
    assert run_script(script, lane, env=env).split() == ["1", "True"] * 2
