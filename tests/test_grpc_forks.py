"""A fork beside gRPC's threads and sockets."""

import os
import signal

import pytest
import tensorwire as tw
import trustme

from .harness import ServerProcess, count, echo, eventually, run_script, start_script
from .test_faults import FORK


def test_forks_in_the_midst_of_rpcs_neither_abort_nor_hang(server):
    script = """
        import threading
        done = threading.Event()

        def work():
            while not done.is_set():
                with tw.connect(sys.argv[1], lane="grpc") as other:
                    other.describe()
                full(1, 100_000)

        threads = [threading.Thread(target=work, daemon=True) for _ in range(3)]
        for thread in threads:
            thread.start()
        for _ in range(50):
            if (pid := os.fork()) == 0:
                time.sleep(0.01)
                os._exit(len(os.listdir("/proc/self/task")) - 1)
            wait(pid)
        done.set()
        for thread in threads:
            thread.join()
        print(os.environ.get("GRPC_ENABLE_FORK_SUPPORT"))
    """
    assert run_script(FORK + script, server.address, "grpc") == "None"


def test_grpc_with_tls_starts_no_thread_in_a_child_either(tmp_path):
    authority = trustme.CA()
    authority.cert_pem.write_to_path(ca := tmp_path / "ca")
    authority.issue_cert("127.0.0.1").private_key_and_cert_chain_pem.write_to_path(
        own := tmp_path / "own"
    )
    script = """
        import warnings
        warnings.simplefilter("ignore", DeprecationWarning)
        client = tw.connect(sys.argv[1], tls=tw.TLS(ca=sys.argv[2]))
        if (pid := os.fork()) == 0:
            os._exit(len(os.listdir("/proc/self/task")))
        print(os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1]))
    """
    with ServerProcess(tls=[str(own), str(own)]) as server:
        assert run_script(script, server.address, ca) == "1"


def test_a_clients_forked_child_does_not_hide_its_death(server, client, lane, key):
    script = """
        future = client.submit("hold_many", {"key": sys.argv[3]})
        print(os.fork() or time.sleep(60))
        time.sleep(60)
    """
    with start_script(FORK + script, server.address, lane, key) as caller:
        child = int(caller.line())
        try:
            eventually(lambda: count(client, key))
            caller.kill()
            eventually(lambda: count(client, f"{key} cancelled"), timeout=8)
        finally:
            os.kill(child, signal.SIGKILL)


def test_a_servers_forked_child_does_not_keep_its_port():
    with ServerProcess() as server, tw.connect(server.address, lane="grpc") as client:
        child = client.call("fork_and_linger", {"seconds": 60})
        try:
            server.kill()
            with ServerProcess(address=server.address):
                assert echo(client, 1) == 1
        finally:
            os.kill(child, signal.SIGKILL)


@pytest.mark.parametrize("used", [False, True])
def test_a_child_serves_unless_its_parent_had_started_grpc(used):
    script = """
        import warnings
        warnings.simplefilter("ignore", DeprecationWarning)
        server = tw.Server(":0")
        if sys.argv[1] == "True":
            first = tw.Server(":0").start()
            client = tw.connect(first.address, lane="grpc")
        if (pid := os.fork()) == 0:
            try:
                with server, tw.connect(server.address) as client:
                    print(client.lane)
            except tw.UnsupportedError as error:
                print(error)
            sys.exit()
        assert os.waitpid(pid, 0)[1] == 0
        assert sys.argv[1] == "False" or client.describe(timeout=20)
    """
    assert run_script(script, used).endswith('"spawn"' if used else "shm")
