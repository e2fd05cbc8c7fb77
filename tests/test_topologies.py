"""Which lane is chosen between real hosts and containers, and that it carries the bytes."""

import contextlib
import subprocess

import pytest

from .harness import ServerProcess, eventually, run_script, start_script
from .hosts import as_root, hosts, needs

pytestmark = [as_root, needs("ip", "nft")]

CHECK = """
        client = tw.connect(sys.argv[1], wait=20, **eval(sys.argv[2]))
        for size in (10, 100_000, 16 << 20):
            value = np.arange(size)
            assert (client.call("echo", {"value": value}) == value).all()
        assert len(list(client.stream("numbers", {"n": 30, "size": 200_000}))) == 30
        with client.duplex("totals") as stream:
            stream.send(2)
            assert stream.recv(10) == 2
        print(client.lane, client.explain(), sep="\\n")
"""


def check(address, prefix, prelude="", **options):
    """The lane, and the explanation."""
    return run_script(prelude + CHECK, address, repr(options), prefix=prefix).split("\n", 1)


@pytest.fixture
def pair():
    with hosts(2) as members:
        yield members


def serve_on(host, **settings):
    return ServerProcess(address=f"{host.ip}:7878", prefix=host.prefix, insecure=True, **settings)


def test_two_hosts_use_tcp(pair):
    with serve_on(pair[0]) as server:
        lane, why = check(server.address, pair[1].prefix)
    assert lane == "tcp"
    assert "on another host" in why


def test_with_the_data_port_dropped_they_use_grpc(pair):
    pair[0].drop("tcp dport 7879")
    with serve_on(pair[0], data_port=7879) as server:
        lane, why = check(server.address, pair[1].prefix)
    assert lane == "grpc"
    assert f"cannot reach the data port {pair[0].ip}:7879 (Connection timed out)" in why


def test_a_token_crosses_hosts_in_the_clear_only_when_told_to(pair):
    with serve_on(pair[0], token="t") as server:
        assert check(server.address, pair[1].prefix, token="t", insecure=True)[0] == "tcp"


def test_separate_networks_with_a_shared_folder_use_shm(pair, tmp_path_factory):
    folder = tmp_path_factory.mktemp("s")
    with serve_on(pair[0], socket_dir=str(folder)) as server:
        assert check(server.address, pair[1].prefix)[0] == "shm"
        lane, why = check(server.address, pair[1].prefix, socket_dir="/nowhere")
    assert lane == "tcp"
    assert "cannot reach /nowhere/tensorwire-" in why


def test_containers_on_one_network_use_shm_whatever_their_dev_shm(server):
    mount = 'mount -t tmpfs -o size=16m tmpfs /dev/shm && exec "$@"'
    prefix = "unshare", "--mount", "--ipc", "--pid", "--fork", "sh", "-c", mount, "sh"
    assert check(server.address, prefix)[0] == "shm"


def test_another_user_gets_shm_and_cannot_change_what_it_has_sent():
    script = """
        import ctypes
        tw.connect(sys.argv[1]).close()  # Loads every module while the files can still be read.
        os.setuid(12345)
        client = tw.connect(sys.argv[1])
        client.call("keep", {"value": np.ones(1 << 20, np.uint8)})
        segment = client._endpoint._lane.session.outbound._current
        ctypes.memset(segment.buffer, 9, 1 << 20)
        client.put("key", [np.full(1 << 20, 2), np.full(1 << 20, 3)])
        stored = [tensor.min() for tensor in client.get("key")]
        print(client.lane, client.call("take_kept")[0].max(), *stored)
    """
    with ServerProcess(store=["1GiB"]) as server:
        assert run_script(script, server.address) == "shm 1 2 3"


NGINX = """
daemon off; master_process off; pid {folder}/pid; error_log {folder}/log; events {{}}
http {{
    access_log off;
    server {{ listen 80 http2; location / {{ grpc_pass {server}; }} }}
    server {{ listen 81 http2; client_max_body_size 0; location / {{ grpc_pass {server}; }} }}
}}
"""


@needs("nginx")
def test_behind_nginx_they_use_grpc(tmp_path):
    script = """
        client = tw.connect(sys.argv[1], wait=20)
        for _ in range(10):
            client.call("echo", {"value": np.ones(600_000, np.uint8)})
        print(len(client.call("make", {"size": 20 << 20})))
        try:
            client.call("echo", {"value": np.ones(2 << 20, np.uint8)})
        except tw.ResourceExhaustedError as error:
            print(error)
        print(client.call("echo", {"value": 1}))
    """
    with hosts(3) as (back, proxy, front), serve_on(back) as server:
        config = tmp_path / "nginx.conf"
        config.write_text(NGINX.format(folder=tmp_path, server=server.address))
        with subprocess.Popen([*proxy.prefix, "nginx", "-c", config]) as nginx:
            try:
                assert check(f"{proxy.ip}:81", front.prefix)[0] == "grpc"
                lines = run_script(script, f"{proxy.ip}:80", prefix=front.prefix).splitlines()
            finally:
                nginx.kill()
    assert (lines[0], lines[2]) == (str(20 << 20), "1")
    assert "client_max_body_size" in lines[1]


def test_a_cut_link_is_found_on_both_sides(pair):
    """All at once, since each takes the 20 s of silence."""
    script = """
        from concurrent.futures import ThreadPoolExecutor
        client = tw.connect(sys.argv[1], lane=sys.argv[2])
        waiting = client.submit("hold_many", {"key": "k"})
        reading = client.stream("numbers", {"key": "k", "size": 1000, "pause": 0.01})
        writing = client.duplex("totals", {"key": "k"})
        next(reading), writing.send(1), writing.recv()
        print("ready")
        input()
        writing.send(1)  # It is never acknowledged, so keepalive is not sent.
        with ThreadPoolExecutor() as pool:
            steps = waiting, pool.submit(list, reading), pool.submit(writing.recv)
            print(*{type(step.exception()).__name__ for step in steps})
        input()
        print(client.call("echo", {"value": 1}))
    """
    ask = """
        client = tw.connect(sys.argv[1])
        print(*(client.call("count", {"key": key}) for key in ("k cancelled", "k ended")))
    """
    with serve_on(pair[0]) as server, contextlib.ExitStack() as stack:
        callers = [
            stack.enter_context(start_script(script, server.address, lane, prefix=pair[1].prefix))
            for lane in ("tcp", "grpc")
        ]
        assert [caller.line() for caller in callers] == ["ready"] * 2
        for host in pair:
            host.drop('iifname "eth0"')
        for caller in callers:
            caller.tell()
        assert [caller.line(60) for caller in callers] == ["UnavailableError"] * 2
        eventually(lambda: run_script(ask, server.address, prefix=pair[0].prefix) == "2 4", 60)
        for host in pair:
            host.restore()
        for caller in callers:
            caller.tell()
            assert caller.line() == "1"
