"""The promises, for GPU tensors, on every lane."""

import contextlib
import os
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import tensorwire as tw
from tensorwire.transport import dtypes
from tensorwire.transport.gpu.copies import Stream
from tensorwire.transport.gpu.devices import DEVICES
from tensorwire.transport.gpu.pool import POOL
from tensorwire.transport.view import address

from ..harness import MiB, ServerProcess, assert_same, echo, random_bytes, served
from ..optional import require
from . import rig


def test_pooled_arrays_and_slices_keep_their_own_values(client):
    arrays = [rig.upload(np.full(5, fill)) for fill in (1, 2, 3)]
    arrays.append(rig.upload(np.arange(100))[97:])
    back = [rig.download(array).tolist() for array in echo(client, arrays)]
    assert back == [[1] * 5, [2] * 5, [3] * 5, [97, 98, 99]]


def test_the_memory_of_tiny_tensors_is_used_again():
    device = tw.Tensor(rig.empty((1,), "uint8")).device
    pointers = {address(POOL.allocate((4,), dtypes.UINT8, device).array) for _ in range(10_000)}
    assert len(pointers) < 5000


def test_every_numeric_dtype_keeps_its_bits(client):
    data = random_bytes(4096)
    raw = tw.Tensor(rig.upload(data))
    sent = {dtype.name: raw.view(dtype.name) for dtype in dtypes.TABLE if dtype.itemsize}
    back = client.call("echo_handle", {"value": sent}, framework="tensor")
    for name, tensor in back.items():
        assert (tensor.dtype.name, tensor.name) == (name, name)
        assert rig.download(tensor.view("uint8")).tobytes() == data.tobytes()
    assert len(back) == len(sent)


@pytest.mark.parametrize("scale", [1, 500_000])
def test_any_layout_is_equal_by_index(client, scale):
    host = np.arange(24 * scale, dtype=np.int32).reshape(2, 4, 3 * scale)
    array = rig.upload(host)
    for change in (
        lambda a: a.transpose(2, 0, 1),
        lambda a: a[::-1, ::2, ::-1],
        lambda a: a[:, :0],
    ):
        assert np.array_equal(rig.download(echo(client, change(array))), change(host))


def test_host_and_gpu_tensors_mix_and_each_stays_where_it_was(client):
    hosts = [np.array(7), random_bytes(MiB), np.zeros((3, 0)), random_bytes(40 * MiB)]
    value = [item for host in hosts for item in (host, rig.upload(host))]
    assert client.call("where", {"value": value}) == ["cpu", "cuda:0"] * 4
    back = echo(client, {"tensors": value, "text": "a" * 100_000})
    assert_same(back["tensors"][::2], hosts)
    for array, host in zip(back["tensors"][1::2], hosts, strict=True):
        assert np.array_equal(rig.download(array), host)


def test_the_receiver_picks_the_device(client, server, lane):
    hosts = [np.arange(5), np.arange(3 * MiB)]
    value = [*hosts, *map(rig.upload, hosts)]
    assert client.call("where_on_host", {"value": value}) == ["cpu"] * 4
    assert client.call("where_on_gpu", {"value": value}) == ["cuda:0"] * 4
    assert_same(echo(client, value, device="cpu"), hosts * 2)
    assert_same(echo(client, value, framework="numpy"), hosts * 2)
    for array, host in zip(echo(client, value, framework="cupy"), hosts * 2, strict=True):
        assert np.array_equal(rig.download(array), host)
    with tw.connect(server.address, lane=lane, device="cpu_pinned", framework="tensor") as other:
        pinned = echo(other, value)
        assert {(str(tensor.device), tensor.committed) for tensor in pinned} == {
            ("cpu_pinned", True)
        }
        assert_same([tensor.numpy() for tensor in pinned], hosts * 2)
        assert str(echo(other, hosts[0], device="GPU:0").device) == "cuda:0"


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"device": "cuda:99"}, "cannot use cuda:99: this process sees"),
        ({"device": "cuda", "framework": "numpy"}, "numpy has no tensors on cuda"),
        ({"device": "cpu", "framework": "cupy"}, "cupy has no tensors on cpu"),
    ],
)
def test_a_form_that_cannot_be_had_is_refused_before_the_call(client, options, message):
    with pytest.raises(tw.Error, match=message) as caught:
        echo(client, 1, **options)
    assert not caught.value.may_have_run


def test_a_committed_tensor_keeps_its_kind_of_memory(client):
    plain = tw.Tensor(np.arange(3))
    value = [plain, plain.to("cpu_pinned"), plain.to("cuda")]
    back = client.call("echo_handle", {"value": value}, framework="tensor")
    assert [(t.device.kind, t.committed) for t in back] == [
        ("cpu", False),
        ("cpu_pinned", True),
        ("cuda", True),
    ]
    assert echo(client, value[1], framework="tensor", device="cpu").device == "cpu"


@pytest.mark.parametrize("size", [100, 70 * MiB])
def test_reads_wait_for_the_current_stream_and_end_with_the_call(client, size):
    array = rig.upload(np.zeros(size, np.uint8))
    with rig.side_stream():
        rig.slowly(array, 1)
        client.call("keep", {"value": array})
    rig.write(array, np.full(size, 2, np.uint8))
    assert (client.call("take_kept", device="cpu")[0] == 1).all()


def test_producers_of_either_protocol_are_waited_for(client):
    class ByDlpack:
        def __init__(self, array):
            tensor = tw.Tensor(array)
            self._export, self.__dlpack_device__ = tensor.__dlpack__, tensor.__dlpack_device__

        def __dlpack__(self, **options):
            return self._export(**options)

    class ByInterface:
        def __init__(self, array):
            self.array = array
            self.__cuda_array_interface__ = {
                "version": 3,
                "data": (array.data.ptr, False),
                "shape": array.shape,
                "typestr": "<i8",
                "stream": rig.cupy.cuda.get_current_stream().ptr,
            }

    for wrap in (ByDlpack, ByInterface, tw.Tensor):
        array = rig.upload(np.zeros(9, np.int64))
        with rig.side_stream() as stream:
            rig.slowly(array, 4)
            producer = wrap(array)
        assert rig.download(echo(client, producer)).tolist() == [4] * 9
        del stream


def test_a_result_is_copied_before_the_turn_passes_on(client):
    def work(fill):
        result = rig.download(client.call("on_gpu", {"size": 140 * MiB, "fill": fill}))
        return result.min(), result.max()

    with ThreadPoolExecutor(3) as pool:
        assert list(pool.map(work, range(4))) == [(fill, fill) for fill in range(4)]


@pytest.mark.parametrize("stream", ["default", "receiving", "sending"])
def test_memory_is_not_reused_under_a_kernel_that_still_reads_it(client, stream):
    size, side = 70 * MiB, rig.side_stream()
    copy = rig.empty((size,), np.uint8)
    with side if stream == "receiving" else contextlib.nullcontext():
        received = echo(client, np.full(size, 1, np.uint8), device="cuda")
    with contextlib.nullcontext() if stream == "default" else side:
        if stream == "sending":
            echo(client, copy[:1])
        rig.slowly(copy, received)
    del received
    for _ in range(6):  # Enough for the pool to stop growing, and wait for that memory.
        assert rig.download(echo(client, np.full(size, 2, np.uint8), device="cuda")).min() == 2
    rig.runtime.deviceSynchronize()
    assert rig.download(copy).max() == 1


def test_what_was_received_outlives_its_sender(lane):
    with served(lane, "gpu") as (server, client):
        kept = client.call("on_gpu", {"size": MiB, "fill": 3})
        server.kill()
        with pytest.raises(tw.UnavailableError):
            echo(client, kept)
        with ServerProcess("gpu", address=server.address):
            assert (rig.download(echo(client, kept)) == 3).all()


def test_a_receiver_without_the_gpu_gets_host_tensors(lane):
    with served(lane, "gpu", env={"CUDA_VISIBLE_DEVICES": ""}) as (_, client):
        assert_same(echo(client, rig.upload(np.arange(MiB))), np.arange(MiB))
        assert client.gpu_lane == "host"
        reason = "no GPU is visible" if lane == "shm" else "it needs the shm lane"
        assert reason in client.explain().splitlines()[-1]


@rig.two_gpus
def test_gpus_are_matched_by_uuid(lane):
    first, second = os.environ.get("CUDA_VISIBLE_DEVICES", "0,1").split(",")[:2]
    arrays = [rig.upload(np.arange(4) + device, device) for device in (0, 1)]
    with served(lane, "gpu", env={"CUDA_VISIBLE_DEVICES": f"{second},{first}"}) as (_, client):
        assert client.call("where", {"value": arrays}) == ["cuda:1", "cuda:0"]
        uuid, values = client.call("uuid_and_values", {"value": arrays[1]})
        assert (uuid, values.tolist()) == (DEVICES.uuids[1], [1, 2, 3, 4])
        assert rig.download(echo(client, arrays[0], device="cuda:1")).tolist() == [0, 1, 2, 3]
    with served(lane, "gpu", env={"CUDA_VISIBLE_DEVICES": second}) as (_, client):
        back = echo(client, arrays)
        assert [array.device.id for array in back] == [1, 1]
        assert [rig.download(array)[0] for array in back] == [0, 1]


@rig.two_gpus
def test_into_fills_a_tensor_on_a_gpu_that_is_not_the_current_one(client):
    host = random_bytes(80 * MiB)
    for value in (host, rig.upload(host)):
        into = rig.empty(host.shape, host.dtype, 1)
        echo(client, value, into=into)
        assert np.array_equal(rig.download(into), host)


def test_many_tensors_of_odd_sizes_keep_their_own_bytes(client, key):
    sizes = np.random.default_rng(0).choice([0, 1, 255, 256, 4097, 70_001, 900_000], 200)
    hosts = {f"t{n}": random_bytes(size, n) for n, size in enumerate(sizes)}
    value = {name: rig.upload(host) for name, host in hosts.items()}
    client.put(key, value)
    results = echo(client, value), echo(client, hosts, device="cuda"), client.get(key)
    for result in (*results, client.get(key, copy=False)):
        assert all(np.array_equal(rig.download(result[name]), hosts[name]) for name in hosts)


def test_filling_slices_of_a_received_tensor_leaves_what_is_between_them(client):
    whole = echo(client, np.zeros(1024, np.uint8), device="cuda")
    ones = rig.upload(np.ones(100, np.uint8))
    echo(client, [ones, ones], into=[whole[:100], whole[256:356]])
    assert np.flatnonzero(rig.download(whole)).tolist() == [*range(100), *range(256, 356)]


@pytest.mark.parametrize("has_kernels", [True, False])
def test_into_writes_only_the_elements_of_a_strided_target(client, monkeypatch, has_kernels):
    monkeypatch.setattr(Stream, "has_kernels", has_kernels)
    for change in (lambda a: a.T, lambda a: a[::-2, 1::3], lambda a: a[1:, 5]):
        expected = np.zeros((300, 200), np.float32)
        whole, part = rig.upload(expected), change(expected)
        part[...] = np.arange(part.size).reshape(part.shape)
        for value in (part, rig.upload(part)):
            rig.write(whole, np.zeros_like(expected))
            echo(client, value, into=change(whole))
            assert np.array_equal(rig.download(whole), expected)
        assert np.array_equal(echo(client, change(whole), device="cpu"), part)


def test_a_kernel_changes_the_layout_where_cupy_can_compile_one(shm):
    try:
        rig.upload(np.zeros((2, 2))).T.copy()
    except Exception as error:
        pytest.skip(f"CuPy cannot compile kernels here: {type(error).__name__}")
    host = np.arange(6).reshape(2, 3)
    assert np.array_equal(rig.download(echo(shm, rig.upload(host).T)), host.T)
    assert Stream.has_kernels


@rig.only_fake
def test_jax_without_a_gpu_gets_gpu_tensors_on_its_default_device(client):
    require("jax")
    back = echo(client, rig.upload(np.arange(MiB, dtype=np.int32)), framework="jax")
    assert (back.device.platform, back.committed, int(back[-1])) == ("cpu", False, MiB - 1)


def test_threads_that_keep_and_drop_tensors_never_get_each_others_memory(client, key):
    def work(seed):
        random, kept, name = np.random.default_rng(seed), [], f"{key}{seed}"
        for step in range(25):
            sizes = random.choice([7, 5000, 300_000, 3 * MiB], random.integers(1, 6))
            hosts = [random_bytes(size, 100 * seed + step) for size in sizes]
            value = list(map(rig.upload, hosts))
            if step % 3:
                client.put(name, value)
            got = client.get(name, copy=step % 3 == 1) if step % 3 else echo(client, value)
            kept = [pair for pair in kept if random.random() < 0.8]
            kept += zip(got, hosts, strict=True)
        return all(np.array_equal(rig.download(array), host) for array, host in kept)

    with ThreadPoolExecutor(4) as pool:
        assert all(pool.map(work, range(4)))
