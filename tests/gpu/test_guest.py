"""What the library must leave alone in a process that uses CUDA for itself."""

import textwrap
import threading

import numpy as np
import pytest
import tensorwire as tw

from ..harness import MiB, ServerProcess, echo, run_script, served
from . import rig

_PRELUDE = """
from tests.gpu import fake, rig
from tests.harness import echo, eventually
host = np.arange(1 << 20)
"""


def run(script, *arguments, **options):
    return run_script(_PRELUDE + textwrap.dedent(script), *arguments, **options)


@rig.two_gpus
def test_processes_that_work_on_one_gpu_get_no_context_on_another(lane):
    script = """
        rig.runtime.setDevice(1)
        rig.shorten_idle_period()
        with tw.connect(sys.argv[1], lane=sys.argv[2]) as client:
            client.explain()
            array = rig.upload(host)
            client.put("k", {"a": array[::2]})
            client.get("k", into={"a": array[::2]})
            loan = client.loan(8, "int8", device="cuda")
            echo(client, [array, loan, client.get("k", copy=False)], device="cpu_pinned")
            assert np.array_equal(rig.download(echo(client, host, device="cuda")), host)
            del loan
            eventually(lambda: rig.holds_nothing(tw.memory_stats()))
            print(rig.contexts(), client.call("contexts"), rig.runtime.getDevice())
    """
    with ServerProcess("gpu", store=["1GiB"]) as server:
        assert run(script, server.address, lane) == "[1] [1] 1"


@rig.only_fake
@pytest.mark.parametrize("peer_access", [True, False])
def test_a_worker_on_another_gpu_reads_by_peer_access_if_there_is_any(server, key, peer_access):
    script = """
        rig.runtime.setDevice(1)
        into = rig.upload(host * 0)
        with tw.connect(sys.argv[1]) as client:
            before = fake.counters()["bytes between GPUs"]
            for copy in (True, False):
                client.get(sys.argv[2], into=into, copy=copy)
                own = client.get(sys.argv[2], device="cuda:1", copy=copy)
                assert all(np.array_equal(rig.download(got), host) for got in (into, own))
                rig.write(own, host * 0)  # It is a copy, since it is on another GPU.
            print(rig.contexts(), (fake.counters()["bytes between GPUs"] - before) / host.nbytes)
    """
    with tw.connect(server.address) as client:
        client.put(key, rig.upload(np.arange(1 << 20)))
    env = {"FAKE_CUDA_PEER_ACCESS": str(int(peer_access))}
    assert run(script, server.address, key, env=env) == f"[1] {4.0 * peer_access}"


@rig.only_fake
def test_a_copy_between_gpus_enables_peer_access():
    script = """
        tw.Tensor(rig.upload(host, 0)).to("cuda:1")
        print(fake.counters()["bytes between GPUs"] == host.nbytes)
    """
    assert run(script) == "True"


@pytest.mark.parametrize("non_blocking", [True, False])
def test_giving_memory_back_does_not_break_a_graph_capture(server, key, non_blocking):
    script = """
        rig.shorten_idle_period()
        client = tw.connect(sys.argv[1])
        stream = rig.cupy.cuda.Stream(non_blocking=sys.argv[3] == "True")
        client.put(sys.argv[2], rig.upload(host))
        kept = [client.get(sys.argv[2], copy=copy) for copy in (True, False)]
        kept.append(echo(client, host, device="cpu_pinned"))
        rig.runtime.streamBeginCapture(stream.ptr, rig.runtime.streamCaptureModeGlobal)
        del kept
        eventually(lambda: rig.holds_nothing(tw.memory_stats()))
        client.close()
        rig.runtime.streamEndCapture(stream.ptr)
        print("valid")
    """
    assert run(script, server.address, key, non_blocking) == "valid"


def test_a_call_on_a_stream_that_is_being_captured_is_refused_and_the_capture_lives(client):
    array, stream = rig.upload(np.arange(3)), rig.side_stream()
    with stream:
        rig.runtime.streamBeginCapture(stream.ptr, rig.runtime.streamCaptureModeGlobal)
        try:
            for value, options in ((array, {}), (np.arange(3), {"into": array})):
                with pytest.raises(tw.InvalidArgumentError, match="being captured") as caught:
                    echo(client, value, **options)
                assert not caught.value.may_have_run
            assert echo(client, 1) == 1
        finally:
            rig.runtime.streamEndCapture(stream.ptr)


def test_a_call_in_another_thread_does_not_break_a_capture(client):
    host, stream, results = np.arange(3 * MiB), rig.side_stream(), []
    array = rig.upload(host)
    rig.runtime.streamBeginCapture(stream.ptr, rig.runtime.streamCaptureModeGlobal)
    thread = threading.Thread(target=lambda: results.append(echo(client, array)))
    thread.start()
    thread.join()
    rig.runtime.streamEndCapture(stream.ptr)
    assert np.array_equal(rig.download(results[0]), host)


@rig.only_fake
def test_nothing_waits_for_a_stream_that_the_call_does_not_use():
    unrelated, array = rig.upload(np.zeros(8, np.uint8)), rig.upload(np.arange(MiB))
    with served("shm", "gpu") as (_, client):
        rig.slowly(unrelated, 1)  # On the default stream.
        with rig.side_stream():
            client.call("where", {"value": array})
        assert not rig.download(unrelated).any()


@rig.only_fake
def test_a_forked_child_makes_no_cuda_call(server, lane, key):
    """The fake reports any as a violation."""
    script = """
        import gc, warnings
        warnings.simplefilter("ignore", DeprecationWarning)
        client = tw.connect(sys.argv[1], lane=sys.argv[2], framework="tensor")
        client.put(sys.argv[3], tw.Tensor(host).to("cuda"))
        kept = [client.get(sys.argv[3], copy=copy) for copy in (True, False)]
        kept += [client.loan(8, "int8", device="cuda"), echo(client, kept[0], device="cpu_pinned")]
        kept[0].copy_to_host_async()
        if (pid := os.fork()) == 0:
            try:
                echo(client, kept[0])
            except tw.UnsupportedError as error:
                print("forked" in str(error))
            del kept
            gc.collect()
            print(echo(client, 1), rig.holds_nothing(tw.memory_stats()))
            sys.exit()
        print(os.waitpid(pid, 0)[1], np.array_equal(rig.download(kept[1]), host))
    """
    assert run(script, server.address, lane, key) == "True\n1 True\n0 True"


@rig.only_fake
def test_nor_does_a_child_whose_parent_started_cuda_without_us(server):
    script = """
        rig.runtime.setDevice(0)
        client = tw.connect(sys.argv[1])
        if (pid := os.fork()) == 0:
            print(client.call("on_gpu", {"size": 3, "fill": 2}), flush=True)
            os._exit(0)
        os.waitpid(pid, 0)
    """
    env = {"PYTHONWARNINGS": "ignore::DeprecationWarning"}
    assert run(script, server.address, env=env) == "[2 2 2]"
