"""Whichever step of `start` fails, nothing is left, and the same server can start later."""

import socket
import threading
import urllib.request

import psutil
import pytest
import tensorwire as tw
from tensorwire.client.lanes import LANES
from tensorwire.server.seat import Seat
from tensorwire.transport.grpc_forks import GRPCIO

from .harness import eventually
from .peers.rogue import Puppet


@pytest.fixture(scope="module")
def puppet():
    """Its garbage collector is off, and it has what a process makes once for all its servers."""
    with Puppet() as puppet:
        puppet.evaluate("tw.Server(':0', metrics_port=0).start().stop()")
        puppet.evaluate("servers.append(tw.Server(':0', data_port=None).start())")
        yield puppet


@pytest.fixture
def taken():
    with socket.create_server(("127.0.0.1", 0)) as sock:
        yield sock.getsockname()[1]


def holdings(puppet):
    process = psutil.Process(puppet.pid)
    threads = puppet.evaluate("[thread.name for thread in threading.enumerate()]")
    return {
        "sockets": {(sock.laddr, sock.status) for sock in process.net_connections("all")},
        "descriptors": process.num_fds(),
        "threads": sorted(name for name in threads if name != "tensorwire-worker"),
        "gRPC servers": puppet.evaluate("len(grpc_port.GRPCIO.objects)"),
    }


def make_server(puppet, folder, **changes):
    settings = {"address": ":0", "socket_dir": str(folder), "metrics_port": 0} | changes
    puppet.evaluate(f"servers.append(tw.Server(**{settings!r}))")
    puppet.evaluate("basic.register(servers[-1])")


def check_nothing_is_left(puppet, before, folder):
    eventually(lambda: holdings(puppet) == before)
    assert not [file for file in folder.rglob("*") if file.is_socket()]
    assert puppet.evaluate("servers[-1].metrics_address") is None


def check_it_starts(puppet, before, folder):
    settings = {"socket_dir": str(folder), "data_port": 0, "metrics_port": 0}
    puppet.evaluate(f"servers[-1].configure(':0', **{settings!r})")
    address = puppet.evaluate("servers[-1].start().address")
    for lane in LANES:
        with tw.connect(address, lane=lane) as client:
            assert client.call("echo", {"value": 1}) == 1
    metrics = puppet.evaluate("servers[-1].metrics_address")
    with urllib.request.urlopen(f"http://{metrics}/metrics") as page:
        assert b'tensorwire_calls_total{lane="tcp",method="echo"} 1.0' in page.read()
    puppet.evaluate("servers.pop().stop()")
    eventually(lambda: holdings(puppet) == before)


@pytest.mark.parametrize(
    ("step", "cause"),
    [
        ("address", "cannot listen on .* in use"),
        ("socket_dir", "cannot use socket_dir"),
        ("data_port", "data port .* in use"),
        ("metrics_port", "metrics .* in use"),
    ],
)
def test_a_step_that_fails_leaves_nothing(puppet, taken, tmp_path, step, cause):
    before = holdings(puppet)
    bad = {"address": f":{taken}", "socket_dir": str(tmp_path / ("long" * 30))}.get(step, taken)
    make_server(puppet, tmp_path, **{step: bad})
    for verb in ("start", "serve"):
        with pytest.raises(tw.Error, match=cause):
            puppet.evaluate(f"servers[-1].{verb}()")
        check_nothing_is_left(puppet, before, tmp_path)
    check_it_starts(puppet, before, tmp_path)


@pytest.mark.parametrize("kind", ["threads", "descriptors"])
def test_a_shortage_at_any_step_leaves_nothing(puppet, tmp_path, kind):
    before = holdings(puppet)
    make_server(puppet, tmp_path)
    for left in range(20):
        puppet.evaluate(f"short_of_{kind}({left})")
        try:
            puppet.evaluate("servers[-1].start().address")
            break
        except tw.Error:
            pass
        finally:
            puppet.relieve()
        check_nothing_is_left(puppet, before, tmp_path)
    assert 1 < left < 19
    puppet.evaluate("servers.pop().stop()")
    eventually(lambda: holdings(puppet) == before)


def test_a_worker_whose_own_port_is_taken_gives_the_shared_one_back(taken):
    with tw.Server(":0") as placeholder:
        shared = int(placeholder.address.rpartition(":")[2])
    server, objects, threads = tw.Server(), set(GRPCIO.objects), set(threading.enumerate())
    server._take_seat(Seat(0, shared, (taken,)))
    with pytest.raises(tw.UnavailableError, match=f"cannot listen on .*:{taken}"):
        server.start()
    socket.create_server(("127.0.0.1", shared)).close()
    assert objects >= GRPCIO.objects
    eventually(lambda: threads >= set(threading.enumerate()))


@pytest.mark.parametrize("folder", ["a file", "a\0b"])
def test_a_socket_dir_that_is_no_folder_is_named(tmp_path, folder):
    (tmp_path / "a file").touch()
    with pytest.raises(tw.InvalidArgumentError, match="cannot use socket_dir"):
        tw.Server(":0", socket_dir=tmp_path / folder).start()
