"""Promises 4, 8 and 9: deaths, restarts and forks."""

import os
import pickle
import signal
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import tensorwire as tw

from .harness import (
    MiB,
    ServerProcess,
    echo,
    eventually,
    random_bytes,
    run_script,
    segments,
    served,
    start_script,
    system_shared_memory,
)


def test_a_server_is_killed_in_a_call_and_restarted(lane):
    with served(lane) as (server, client), ThreadPoolExecutor() as pool:
        kept = echo(client, random_bytes(MiB))
        call = pool.submit(client.call, "hold", {"key": "k"})
        eventually(lambda: client.call("count", {"key": "k"}))
        server.kill()
        error = call.exception(10)
        assert (type(error), error.may_have_run) == (tw.UnavailableError, True)
        with pytest.raises(tw.UnavailableError, match=server.address) as caught:
            echo(client, 1)
        assert not caught.value.may_have_run
        with ServerProcess(address=server.address):
            assert client.call("count", {"key": "k"}) == 0  # The call was not repeated.
            assert (echo(client, random_bytes(MiB, 1)) == random_bytes(MiB, 1)).all()
            assert client.lane == lane
        assert (kept == random_bytes(MiB)).all()


@pytest.mark.parametrize("how", ["kill", "tell"])
def test_the_first_call_after_an_unnoticed_restart_works(lane, how):
    with served(lane) as (server, client):
        echo(client, random_bytes(MiB))
        getattr(server, how)()
        server.popen.wait()
        with ServerProcess(address=server.address):
            assert (echo(client, random_bytes(MiB)) == random_bytes(MiB)).all()


def test_a_dead_servers_memory_goes_but_for_what_is_kept(lane):
    shared = system_shared_memory()
    with served(lane) as (server, client):
        small, large = echo(client, [random_bytes(MiB), random_bytes(64 * MiB)])
        server.kill()
        eventually(lambda: system_shared_memory() < shared + 67 * MiB)
        assert (large == random_bytes(64 * MiB)).all()
        del large
        eventually(lambda: system_shared_memory() < shared + 3 * MiB)
        assert (small == random_bytes(MiB)).all()


def test_a_client_is_killed_while_the_handler_reads_its_input(lane):
    script = """
        client = tw.connect(sys.argv[1], lane=sys.argv[2])
        client.call("hold", {"key": "k", "value": np.ones(60 << 20, np.uint8)})
    """
    shared = system_shared_memory()
    with served(lane, max_memory="100MiB") as (server, client):
        with start_script(script, server.address, lane):
            eventually(lambda: client.call("count", {"key": "k"}))
        eventually(lambda: client.call("count", {"key": "k cancelled"}))
        eventually(lambda: system_shared_memory() < shared + MiB and not segments(server.pid))
        client.call("release", {"key": "k"})
        client.call("hold", {"key": "k"})  # The turn has passed, so the input is gone.
        assert client.call("checksum", {"value": np.zeros(60 * MiB, np.uint8)})


def test_a_stopped_server_costs_a_timeout_and_no_more(lane):
    with served(lane) as (server, client):
        os.kill(server.pid, signal.SIGSTOP)
        os.waitpid(server.pid, os.WUNTRACED)
        for size in (1, 50 * MiB):
            with pytest.raises(tw.DeadlineExceededError):
                echo(client, random_bytes(size), timeout=0.3)
        os.kill(server.pid, signal.SIGCONT)
        assert echo(client, 1) == 1


def test_a_servers_forked_child_does_not_hide_its_death(lane):
    with served(lane) as (server, client), ThreadPoolExecutor() as pool:
        call = pool.submit(client.call, "hold", {"key": "k"})
        eventually(lambda: client.call("count", {"key": "k"}))
        child = client.call("fork_and_linger", {"seconds": 60})
        try:
            server.kill()
            assert isinstance(call.exception(10), tw.UnavailableError)
        finally:
            os.kill(child, signal.SIGKILL)


FORK = """
        import warnings
        warnings.simplefilter("ignore", DeprecationWarning)
        client = tw.connect(sys.argv[1], lane=sys.argv[2])

        def full(fill, size=1 << 20):
            result = client.call("echo", {"value": np.full(size, fill, np.uint8)}, timeout=20)
            assert (result == fill).all()
            return result

        def wait(pid):
            assert os.waitpid(pid, 0)[1] == 0
"""


def test_both_sides_of_a_fork_keep_their_tensors_and_their_calls(server, lane):
    script = """
        written, dropped = full(1), full(2)
        go, tell = os.pipe()
        if (pid := os.fork()) == 0:
            written[:100] = 3
            full(4), full(4, 5 << 20)
            assert client.lane == sys.argv[2]
            os.read(go, 1)
            assert (written[:100] == 3).all() and (written[100:] == 1).all()
            assert (dropped == 2).all()
            client.close()
            sys.exit()
        written[50:] = 5
        del dropped
        for fill in range(10):
            full(fill)
        client.close()
        client = tw.connect(sys.argv[1], lane=sys.argv[2])
        os.write(tell, b"!")
        wait(pid)
        assert (written[:50] == 1).all() and (written[50:] == 5).all()
        print(full(6)[0])
    """
    assert run_script(FORK + script, server.address, lane) == "6"


def test_forks_beside_busy_threads_disturb_nobody(server, lane):
    script = """
        import threading
        from concurrent.futures import ThreadPoolExecutor
        done = threading.Event()

        def work(fill):
            while not done.is_set():
                full(fill, 200_000)

        with ThreadPoolExecutor() as pool:
            threads = [pool.submit(work, fill) for fill in (1, 2)]
            for index in range(6):
                if (pid := os.fork()) == 0:
                    full(index)
                    os._exit(0)
                wait(pid)
            done.set()
        print([thread.exception() for thread in threads])
    """
    assert run_script(FORK + script, server.address, lane) == "[None, None]"


def test_a_forked_child_follows_a_restart(lane):
    script = """
        full(1)
        if (pid := os.fork()) == 0:
            print(full(2)[0])
            input()
            print(full(3)[0])
            os._exit(0)
        wait(pid)
    """
    with ServerProcess() as server, start_script(FORK + script, server.address, lane) as caller:
        assert caller.line() == "2"
        server.kill()
        with ServerProcess(address=server.address):
            caller.tell()
            assert caller.line() == "3"


def test_a_pickled_client_connects_in_another_process(client, lane):
    script = """
        import pickle
        client = pickle.loads(bytes.fromhex(sys.argv[1]))
        print(client.call("echo", {"value": 5}), client.lane)
    """
    assert run_script(script, pickle.dumps(client).hex()) == f"5 {lane}"
    assert echo(client, 6) == 6


def test_ctrl_c_in_a_call_leaves_the_client_usable(server, lane):
    script = """
        import signal
        client = tw.connect(sys.argv[1], lane=sys.argv[2])
        signal.signal(signal.SIGALRM, signal.default_int_handler)
        signal.setitimer(signal.ITIMER_REAL, 0.3)
        try:
            client.call("hold_many", {"key": "never"})
        except KeyboardInterrupt:
            print(client.call("echo", {"value": 5}))
    """
    assert run_script(script, server.address, lane) == "5"


def test_stop_lets_a_call_finish_and_refuses_new_ones(lane):

    entered, go = threading.Event(), threading.Event()
    server = tw.Server(":0").start()
    server.method(lambda: (entered.set(), go.wait(), random_bytes(MiB))[2], name="slow")
    with tw.connect(server.address, lane=lane) as client, ThreadPoolExecutor() as pool:
        call = pool.submit(client.call, "slow")
        assert entered.wait(10)
        stopping = pool.submit(server.stop, 30)
        eventually(lambda: server._service.draining)
        with pytest.raises(tw.UnavailableError) as caught:
            client.call("slow")
        assert not caught.value.may_have_run
        go.set()
        stopping.result(10)
        assert (call.result() == random_bytes(MiB)).all()
    assert server.wait(0)


def test_stop_cancels_what_outlasts_the_grace(lane):
    with ServerProcess() as other, tw.Server(":0") as server, ThreadPoolExecutor() as pool:
        inner = tw.connect(other.address)
        server.method(lambda: inner.call("hold", {"key": "k"}), name="slow")
        call = pool.submit(tw.connect(server.address, lane=lane).call, "slow")
        eventually(lambda: inner.call("count", {"key": "k"}))
        server.stop(grace=0.1)
        assert isinstance(call.exception(10), tw.UnavailableError | tw.CancelledError)
        eventually(lambda: inner.call("count", {"key": "k cancelled"}))
