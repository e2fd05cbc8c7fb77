"""Whatever goes wrong in the proof of the cuda-ipc lane, tensors go through the host."""

import logging
import os

import numpy as np
import pytest
import tensorwire as tw
from tensorwire.transport.gpu import cuda, ipc

from ..harness import eventually, run_script, served, start_script
from . import rig

_UNKNOWN_ERROR = 999


def send_many(client):
    """The timeout is far below what one wait for each tensor would take."""
    value = [rig.upload(np.arange(3) + n) for n in range(20)]
    client.call("keep", {"value": value}, timeout=8)
    (kept,) = client.call("take_kept", device="cpu")
    assert [array[0] for array in kept] == list(range(20))


def warnings_of(caplog):
    return [record.getMessage() for record in caplog.records if record.levelno >= logging.WARNING]


def test_an_unexpected_error_at_the_peer_is_answered_logged_and_explained(caplog):
    with served("shm", "gpu") as (_, client):
        client.call("spoil_proofs", {"how": "raise"})
        send_many(client)
        assert "at the peer, OverflowError" in client.explain()
        assert client.gpu_lane == "host"
    (warning,) = warnings_of(caplog)
    assert "go through the host: at the peer, OverflowError" in warning


def test_an_unexpected_error_in_the_sender_is_too(shm, monkeypatch, caplog):
    monkeypatch.setattr(cuda, "allocate_exported", lambda device, size: 1 / 0)
    send_many(shm)
    assert "cannot be exported: ZeroDivisionError" in shm.explain()
    assert "ZeroDivisionError" in warnings_of(caplog)[0]


def test_a_peer_that_never_answers_is_waited_for_once(monkeypatch, caplog):
    monkeypatch.setattr(ipc, "_PROOF_SECONDS", 1.0)
    with served("shm", "gpu") as (_, client):
        client.call("spoil_proofs", {"how": "ignore"})
        send_many(client)
        assert "has not answered" in client.explain()
    assert len(warnings_of(caplog)) == 1


@rig.only_fake
@pytest.mark.parametrize("where", ["peer", "sender"])
def test_a_passing_failure_is_tried_again_by_later_calls(where):
    with served("shm", "gpu") as (_, client):
        if where == "peer":
            failure = {"function": "cuIpcOpenMemHandle_v2", "status": _UNKNOWN_ERROR}
            client.call("fail_in_cuda", failure)
        else:
            rig.fake.fail("cudaIpcGetMemHandle", _UNKNOWN_ERROR)
        send_many(client)
        assert "bytes between GPUs" not in client.call("counters")
        eventually(lambda: send_many(client) or "bytes between GPUs" in client.call("counters"))
        assert client.gpu_lane == "cuda-ipc"


@rig.only_fake
def test_an_export_that_fails_after_the_proof_goes_through_the_host(shm, caplog):
    assert shm.gpu_lane == "cuda-ipc"
    sent = np.arange(3 << 20, dtype=np.int32)
    value = rig.upload(sent)
    rig.fake.fail("cudaIpcGetMemHandle", _UNKNOWN_ERROR, 2)
    try:
        assert np.array_equal(shm.call("echo", {"value": value}, device="cpu"), sent)
    finally:
        rig.fake.fail("cudaIpcGetMemHandle", _UNKNOWN_ERROR, 0)
    (warning,) = warnings_of(caplog)
    assert "cannot export memory of cuda:0" in warning
    assert f"in allocate_exported, in process {os.getpid()}" in warning


def test_a_server_whose_methods_all_want_the_host_never_starts_cuda():
    script = """
        from tensorwire.transport.gpu import cuda
        cuda.has_driver = None  # Even asking would fail.
        server = tw.Server(":0")
        server.method(lambda value: value.tolist(), name="echo", framework="numpy")
        with server:
            print(server.address)
            input()
    """
    with start_script(script) as server, tw.connect(server.line()) as client:
        assert client.call("echo", {"value": rig.upload(np.arange(3))}) == [0, 1, 2]
        assert "every method takes its tensors on the host" in client.explain()


def test_a_failing_test_can_print_an_array_on_a_gpu(tmp_path):
    (tmp_path / "test_it.py").write_text(
        "import tensorwire as tw\n"
        "from tests.gpu import rig\n"
        "def check(array): assert False\n"
        "def test_it(): check(tw.Tensor(rig.empty((3, 2), 'f4'))._view.array)\n"
    )
    script = """
        import pytest
        pytest.main(["-q", "-p", "tests.gpu.conftest", "--showlocals", sys.argv[1]])
    """
    assert "<array on a GPU: float32 (3, 2)>" in run_script(script, tmp_path)
