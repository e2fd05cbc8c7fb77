"""Connections and RPCs that never authenticate."""

import contextlib
import select
import socket
import ssl
import threading
import time

import grpc
import psutil
import pytest
import tensorwire as tw
import trustme
from grpc_health.v1 import health_pb2, health_pb2_grpc
from tensorwire.client.lanes import LANES
from tensorwire.server.socket_front import SocketFront

from ..harness import MiB, descriptors, echo, eventually
from .rogue import PATIENCE, Puppet

TOKEN = "token"
# What a client of HTTP/2 starts with: the preface, and empty settings.
HTTP2 = b"PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n" + b"\0\0\0\4\0\0\0\0\0"
CHECK = "/grpc.health.v1.Health/Check"


class Guarded(Puppet):
    """A server with a token, and perhaps TLS."""

    def start(self, folder=None):
        self.options, files = {"token": TOKEN}, None
        if folder is not None:
            authority, files = trustme.CA(), [str(folder / "both.pem")] * 2
            authority.issue_cert("127.0.0.1").private_key_and_cert_chain_pem.write_to_path(files[0])
            authority.cert_pem.write_to_path(folder / "ca.pem")
            self.options["tls"] = tw.TLS(ca=str(folder / "ca.pem"))
        self.address = self.serve(tls=files, token=TOKEN)
        with self.connect("auto") as client:
            setup = client._endpoint.ready_lane().setup
        self.doors = {
            "grpc": ("127.0.0.1", int(self.address.rpartition(":")[2])),
            "tcp": ("127.0.0.1", setup.offered("tcp").port),
            "shm": f"\0{setup.offered('shm').socket_name}",
        }

    def connect(self, lane):
        return tw.connect(self.address, lane=lane, **self.options)

    def knock(self, door, data=b""):
        sock = socket.socket(socket.AF_UNIX if door == "shm" else socket.AF_INET)
        sock.connect(self.doors[door])
        sock.sendall(data)
        return sock

    def serves(self, *lanes):
        for lane in lanes:
            with self.connect(lane) as client:
                assert echo(client, 1) == 1

    def threads(self):
        return psutil.Process(self.pid).num_threads()


def is_closed(sock):
    poller = select.poll()
    poller.register(sock, select.POLLRDHUP)
    return bool(poller.poll(0))


def test_each_stranger_is_closed_in_time(tmp_path):
    """All at once, since each takes the time limit."""
    with contextlib.ExitStack() as cleanup:
        plain, secure = servers = [cleanup.enter_context(Guarded()) for _ in range(2)]
        for server, folder in zip(servers, (None, tmp_path), strict=True):
            server.hurry(handshakes=1.5)
            server.start(folder)
        starts = b"", b"\x40abc", b"\x16\x03\x01\x02\x00", b"GET / HTTP/1.1\r\n\r\n"
        socks = [s.knock(door, data) for s in servers for door in LANES for data in starts]
        context = ssl.create_default_context(cafile=tmp_path / "ca.pem")
        context.set_alpn_protocols(["h2"])
        for door in ("tcp", "grpc"):
            socks.append(context.wrap_socket(secure.knock(door), server_hostname="127.0.0.1"))
        for sock in socks:
            cleanup.enter_context(sock)
        channel = cleanup.enter_context(grpc.insecure_channel(plain.address))
        cleanup.callback((never := threading.Event()).set)
        mute = channel.stream_unary(CHECK).future(iter(never.wait, True))
        eventually(lambda: [n for n, sock in enumerate(socks) if not is_closed(sock)] == [], 9)
        assert mute.exception(PATIENCE).code() == grpc.StatusCode.CANCELLED
        plain.hurry(), secure.hurry()
        for server in servers:
            server.serves(*LANES)


@pytest.fixture(scope="module")
def guarded():
    with Guarded() as server:
        server.limit_descriptors(256)
        server.start()
        yield server


@pytest.mark.parametrize("door", ["shm", "tcp"])
def test_a_crowd_at_a_socket_lane_takes_only_so_much_and_shuts_nobody_out(guarded, door):
    threads = guarded.threads()
    with guarded.growing_less_than(16 * MiB), contextlib.ExitStack() as cleanup:
        crowd = [cleanup.enter_context(guarded.knock(door)) for _ in range(400)]
        eventually(lambda: sum(map(is_closed, crowd)) >= 400 - 64, 9)
        eventually(lambda: guarded.threads() < threads + 150)
        guarded.serves(*LANES)


def test_a_crowd_at_the_grpc_port_leaves_descriptors_for_the_connected(guarded):
    with contextlib.ExitStack() as cleanup:
        clients = [cleanup.enter_context(guarded.connect(lane)) for lane in LANES]
        crowd = [cleanup.enter_context(guarded.knock("grpc", HTTP2)) for _ in range(400)]
        eventually(lambda: sum(map(is_closed, crowd)) >= 400 - 192, 9)
        for client in clients:
            with client.duplex("totals"):  # So the call needs a new socket.
                assert client.call("make", {"size": MiB}).size == MiB
    eventually(lambda: descriptors(guarded.pid) < 64)
    guarded.serves(*LANES)


def test_health_takes_only_so_many_threads_for_requests_that_never_come(guarded):
    never = threading.Event()
    with grpc.insecure_channel(guarded.address) as channel, contextlib.ExitStack() as cleanup:
        cleanup.callback(never.set)
        mutes = [channel.stream_unary(CHECK).future(iter(never.wait, True)) for _ in range(100)]
        eventually(lambda: sum(mute.done() for mute in mutes) >= 100 - 64, 9)
        reply = health_pb2_grpc.HealthStub(channel).Check(health_pb2.HealthCheckRequest())
        assert reply.status == reply.SERVING


def test_health_keeps_nothing_of_the_names_that_were_watched(guarded):
    with grpc.insecure_channel(guarded.address) as channel, guarded.growing_less_than(40 * MiB):
        stub = health_pb2_grpc.HealthStub(channel)
        for number in range(80):
            watch = stub.Watch(health_pb2.HealthCheckRequest(service=str(number).ljust(MiB)))
            assert next(watch).status == health_pb2.HealthCheckResponse.SERVICE_UNKNOWN
            watch.cancel()
        with pytest.raises(grpc.RpcError) as caught:
            stub.Check(health_pb2.HealthCheckRequest(service="unknown"))
    assert caught.value.code() == grpc.StatusCode.NOT_FOUND


def test_a_watcher_that_never_reads_blocks_no_check_and_no_other_watch():
    with tw.Server(":0") as server, grpc.insecure_channel(server.address) as channel:
        stub, request = health_pb2_grpc.HealthStub(channel), health_pb2.HealthCheckRequest()
        deaf = grpc.insecure_channel(server.address, NO_WINDOW)
        with deaf:
            unread = health_pb2_grpc.HealthStub(deaf).Watch(request)
            eventually(lambda: len(server._grpc._health._asking))
            watch = stub.Watch(request, timeout=PATIENCE)
            assert next(watch).status == stub.Check(request, PATIENCE).status == 1
            server.stop(0)
            assert next(watch).status == health_pb2.HealthCheckResponse.NOT_SERVING
            unread.cancel()


NO_WINDOW = [("grpc.http2.lookahead_bytes", 0), ("grpc.http2.bdp_probe", 0)]


def test_an_old_grpc_connection_is_closed_and_no_call_or_stream_is_lost():
    with Puppet() as server:
        server.hurry(age=0.02)
        with grpc.insecure_channel(address := server.serve()) as idle:
            health_pb2_grpc.HealthStub(idle).Check(health_pb2.HealthCheckRequest())
            connections = psutil.Process(server.pid).net_connections
            eventually(lambda: all(each.status == "LISTEN" for each in connections()))
        with tw.connect(address, lane="grpc") as client, client.duplex("totals") as stream:
            end = time.monotonic() + 0.5
            while time.monotonic() < end:
                assert echo(client, 1) == 1
            stream.send(2)
            assert stream.recv(PATIENCE) == 2


def test_a_client_gives_up_a_server_that_never_answers_its_handshake(monkeypatch):
    held = contextlib.ExitStack()
    monkeypatch.setattr(SocketFront, "_serve", lambda front, sock: held.enter_context(sock))
    with held, tw.Server(":0") as server, Puppet() as client:
        server.method(lambda value: value, name="echo")
        client.hurry(handshakes=0.2)
        for lane in ("shm", "tcp"):
            with pytest.raises(tw.UnavailableError, match="stays silent"):
                client.round_trip(server.address, lane, 1)
        assert client.round_trip(server.address, "auto", 1)
