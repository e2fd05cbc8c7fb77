"""The cuda-ipc lane itself: its proof, its pools and its fallbacks."""

import contextlib

import numpy as np
import pytest
import tensorwire as tw
from tensorwire.protos import tensorwire_pb2 as pb
from tensorwire.transport.deadline import NEVER
from tensorwire.transport.encode import encode
from tensorwire.transport.gpu import exports
from tensorwire.transport.links.link import BY_CUDA_IPC
from tensorwire.transport.message import Message

from ..harness import (
    MiB,
    echo,
    eventually,
    random_bytes,
    run_script,
    served,
    start_script,
)
from ..hosts import as_root
from ..peers.rogue import refusal
from . import fake, rig


def test_it_is_chosen_with_no_setting(shm):
    assert shm.gpu_lane == "cuda-ipc"
    assert shm.explain().endswith("cuda-ipc: in use")


@rig.only_fake
def test_a_value_larger_than_the_pool_never_touches_the_host():
    host = random_bytes(exports.POOL_LIMIT + 45 * MiB)
    with served("shm", "gpu") as (_, client):
        echo(client, rig.upload(host[:1]))
        array = rig.upload(host)
        before = fake.counters(), client.call("counters")
        back = echo(client, array)
        for earlier, now in zip(before, (fake.counters(), client.call("counters")), strict=True):
            assert now["bytes through the host"] == earlier["bytes through the host"]
        assert np.array_equal(rig.download(back), host)
        assert (
            sum(client.call("memory_stats")["pools"]["gpu_export"].values()) <= exports.POOL_LIMIT
        )


@rig.only_fake
def test_slabs_are_opened_once_and_given_back_when_idle():
    with served("shm", "gpu") as (_, client):
        client.call("shorten_idle_period")
        for _ in range(20):
            echo(client, [rig.upload(np.arange(1000))] * 300)
        assert client.call("counters")["cuIpcOpenMemHandle_v2"] <= 3
        eventually(lambda: client.call("used") == 0, timeout=30)
        assert rig.download(echo(client, rig.upload(np.arange(3)))).tolist() == [0, 1, 2]


def test_with_a_full_pool_the_bytes_go_through_the_host(shm, monkeypatch):
    assert shm.gpu_lane == "cuda-ipc"
    monkeypatch.setattr(exports, "POOL_LIMIT", 0)
    host = random_bytes(40 * MiB)
    assert np.array_equal(rig.download(echo(shm, rig.upload(host)[::-1])), host[::-1])


def test_refused_and_abandoned_calls_release_their_windows(shm):
    array = rig.upload(random_bytes(150 * MiB))
    pool = shm._endpoint.lane(NEVER).session.ipc.exports
    with pytest.raises(tw.NotFoundError):
        shm.call("nope", {"value": array})
    for timeout in (0.01, 0.05, 0.2):
        with contextlib.suppress(tw.DeadlineExceededError):
            echo(shm, array, timeout=timeout)
    eventually(lambda: not pool._blocks)


def test_gpu_memory_levels_off_when_one_of_two_receivers_is_killed():
    script = """
        from tests.gpu import rig
        client = tw.connect(sys.argv[1])
        for _ in range(10_000):
            client.call("take", {"size": 64 << 20})
            print("one")
    """
    with served("shm", "gpu") as (server, client):

        def level(calls):
            for _ in range(calls):
                client.call("take", {"size": 64 * MiB})
            return client.call("used")

        with start_script(script, server.address) as other:
            assert other.line() == "one"
            before = level(10)
        assert level(200 if rig.REAL else 30) <= before + exports.POOL_LIMIT // 4
        if not rig.REAL:
            client.close()
            with tw.connect(server.address) as last:
                eventually(
                    lambda: not any(last.call("memory_stats")["pools"]["gpu_export"].values())
                )


@rig.only_fake
def test_a_full_gpu_is_an_error_and_the_next_call_works():
    with served("shm", "gpu", env={"FAKE_CUDA_CAPACITY": str(20 * MiB)}) as (_, client):
        with pytest.raises(tw.ResourceExhaustedError, match=r'inputs\["value"\]: CUDA: .*out of'):
            echo(client, rig.upload(random_bytes(30 * MiB)))
        assert rig.download(echo(client, rig.upload(np.arange(2)))).tolist() == [0, 1]


@pytest.mark.parametrize(
    ("window", "fault"),
    [
        ({"block": 1 << 44 | 1 << 30, "sizes": [64]}, "past its slab"),
        ({"block": 99 << 44, "sizes": [64]}, "never shared"),
        ({"block": 1 << 44, "sizes": [65]}, "does not fit"),
        ({"block": 1 << 44}, "does not fit"),
    ],
)
def test_a_bad_window_is_refused(shm, window, fault):
    assert shm.gpu_lane == "cuda-ipc"
    request = encode(("inputs", "echo", 0, False), {"value": rig.upload(random_bytes(64))})
    request.parts, request.blocks = (), [BY_CUDA_IPC]

    def send(link):
        link.send(request, NEVER)
        link.send(Message(pb.Frame(window=window).SerializeToString()), NEVER)

    assert fault in str(refusal(shm, send))


def test_in_one_process_the_bytes_go_through_the_host():
    with tw.Server(":0") as server, tw.connect(server.address) as client:
        server.method(lambda value: value, name="echo")
        assert rig.download(echo(client, rig.upload(np.arange(3)))).tolist() == [0, 1, 2]
        assert (client.gpu_lane, "the same process" in client.explain()) == ("host", True)


@as_root
def test_across_pid_namespaces_it_works_or_says_why():
    prefix = "unshare", "--pid", "--fork", "--kill-child", "--mount-proc"
    with served("shm", "gpu", prefix=prefix) as (_, client):
        assert rig.download(echo(client, rig.upload(np.arange(3)))).tolist() == [0, 1, 2]
        assert (rig.REAL and client.gpu_lane == "cuda-ipc") or "PID namespace" in client.explain()


def test_a_forked_child_gets_host_tensors(server):
    script = """
        import warnings
        from tests.gpu import rig
        warnings.simplefilter("ignore", DeprecationWarning)
        client = tw.connect(sys.argv[1])
        before = client.call("on_gpu", {"size": 3, "fill": 1})
        if (pid := os.fork()) == 0:
            print(client.call("on_gpu", {"size": 3, "fill": 2}), "forked" in client.explain())
            sys.stdout.flush()
            os._exit(0)
        print(os.waitpid(pid, 0)[1], rig.download(before), client.gpu_lane)
    """
    assert run_script(script, server.address) == "[2 2 2] True\n0 [1 1 1] cuda-ipc"


def test_host_tensors_never_start_cuda(server):
    script = """
        from tensorwire.transport.gpu import cuda
        cuda.has_driver = cuda.has_cupy = None  # Even asking would fail.
        client = tw.connect(sys.argv[1])
        client.call("echo", {"value": np.ones(1 << 20)})
        print(client.call("on_gpu", {"size": 3, "fill": 2}, device="cpu"), "cupy" in sys.modules)
    """
    assert run_script(script, server.address) == "[2 2 2] False"


@pytest.mark.parametrize(
    ("driver", "reason"), [(False, "there is no NVIDIA driver"), (True, "CuPy is not installed")]
)
def test_a_client_without_cuda_gets_host_tensors_and_says_why(server, driver, reason):
    script = f"""
        from tensorwire.transport.gpu import cuda
        cuda.has_driver, cuda.has_cupy = lambda: {driver}, lambda: False
        client = tw.connect(sys.argv[1])
        result = client.call("on_gpu", {{"size": 3, "fill": 2}})
        print(result, client.gpu_lane, "cupy" in sys.modules)
        print(client.explain().splitlines()[-1])
        try:
            client.call("echo", {{"value": 1}}, device="cuda")
        except tw.UnsupportedError as error:
            print(error)
    """
    first, explanation, error = run_script(script, server.address).splitlines()
    assert first == "[2 2 2] host False"
    assert explanation.startswith(f"cuda-ipc: not used: {reason}")
    assert error.startswith(f"cannot use cuda: {reason}")
