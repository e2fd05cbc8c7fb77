"""Health, reflection, metrics, and starting and stopping."""

import socket
import urllib.request

import grpc
import numpy as np
import pytest
import tensorwire as tw
from grpc_health.v1 import health_pb2, health_pb2_grpc
from grpc_reflection.v1alpha.proto_reflection_descriptor_database import (
    ProtoReflectionDescriptorDatabase,
)
from prometheus_client.parser import text_string_to_metric_families

from .apps import basic
from .harness import MiB, ServerProcess, count, echo, eventually, served

SERVICE = "tensorwire.v1.TensorwireService"


def test_health_and_reflection_answer_while_handlers_are_busy(server, key):
    with (
        tw.connect(server.address, lane="grpc") as client,
        grpc.insecure_channel(server.address) as channel,
    ):
        calls = [client.submit("hold_many", {"key": key}) for _ in range(70)]
        eventually(lambda: count(client, key) == 64)
        for name in ("", SERVICE):
            request = health_pb2.HealthCheckRequest(service=name)
            reply = health_pb2_grpc.HealthStub(channel).Check(request, timeout=10)
            assert reply.status == reply.SERVING
        database = ProtoReflectionDescriptorDatabase(channel)
        assert SERVICE in database.get_services()
        assert database.FindFileContainingSymbol(SERVICE).package == "tensorwire.v1"
        client.call("release", {"key": key})
        assert [call.result() for call in calls] == [None] * 70


def test_sigterm_drains(lane):
    with served(lane) as (server, client):
        call = client.submit("nap_async", {"key": "k", "seconds": 1, "value": np.ones(MiB)})
        eventually(lambda: count(client, "k"))
        server.popen.terminate()
        assert call.result().sum() == MiB
        assert server.popen.wait(20) == 0


def has_ipv6():
    try:
        socket.create_server(("::1", 0), family=socket.AF_INET6).close()
    except OSError:
        return False
    return True


@pytest.mark.skipif(not has_ipv6(), reason="this machine has no IPv6 loopback")
def test_ipv6(lane):
    with served(lane, address="[::1]:0") as (server, client):
        assert server.address.startswith("[::1]:")
        assert echo(client, 1) == 1


@pytest.mark.parametrize("setting", ["data_port", "metrics_port"])
def test_any_port_in_use_is_an_error_and_the_others_are_given_back(setting):
    with tw.Server(":0") as placeholder:
        pass
    taken = socket.create_server(("127.0.0.1", 0))
    with taken, pytest.raises(tw.UnavailableError, match="in use"):
        tw.Server(placeholder.address, **{setting: taken.getsockname()[1]}).start()
    tw.Server(placeholder.address).start().stop()


def test_wait_gives_up_in_the_end():
    with pytest.raises(tw.UnavailableError, match="cannot connect"):
        tw.connect("127.0.0.1:1", wait=0.2)


def scrape(server):
    opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    with opener.open(f"http://{server.metrics_address}/metrics") as page:
        families = text_string_to_metric_families(page.read().decode())
    return {
        (sample.name.removeprefix("tensorwire_"), *sorted(sample.labels.values())): sample.value
        for family in families
        for sample in family.samples
    }


def test_metrics_count_calls_and_take_no_label_from_a_peer(lane):
    with tw.Server(":0", metrics_port=0) as server, tw.connect(server.address, lane=lane) as client:
        basic.register(server)
        client.call("keep", {"value": np.ones(MiB, np.uint8)})
        for index in range(5):
            with pytest.raises(tw.NotFoundError):
                client.call(f"random-{index}")
        calls = [client.submit("hold", {"key": "k"}) for _ in range(3)]
        eventually(lambda: scrape(server)["queue_depth", "hold"] == 2)
        client.call("release", {"key": "k"})
        assert [call.result() for call in calls] == [None] * 3
        metrics = scrape(server)
    assert metrics[("calls_total", *sorted(["hold", lane]))] == 3
    assert metrics["call_seconds_count", "hold"] == 3
    assert metrics["errors_total", "(unknown)", "NOT_FOUND"] == 5
    assert metrics[("bytes_total", *sorted([lane, "received"]))] == MiB
    assert metrics["pool_bytes", "in_use", "shared_in" if lane == "shm" else "private"] >= MiB
    assert "random" not in str(metrics)


def test_metrics_count_fallbacks_by_reason():
    with tw.Server(":0", metrics_port=0, data_port=None) as server:
        server._fronts[0].drain()
        with tw.connect(server.address) as client:
            assert client.lane == "grpc"
            eventually(lambda: scrape(server).get(("fallbacks_total", "not_offered", "tcp")) == 1)
        assert scrape(server)["fallbacks_total", "shm", "unreachable"] == 1


def test_stats_show_what_is_held_for_each_peer():
    with ServerProcess() as server, tw.connect(server.address) as client:
        client.call("keep", {"value": np.ones(MiB, np.uint8)})
        stats = client.stats()
    assert (stats["held"], stats["calls"]) == (MiB, 0)
    assert [peer["pools"]["shared_in"]["in_use"] for peer in stats["peers"]] == [MiB]


def test_serve_refuses_a_bad_grace_before_it_serves():
    server = tw.Server(":0")
    with pytest.raises(tw.InvalidArgumentError, match="number of seconds"):
        server.serve(grace="5s")
    assert server.address.endswith(":0")
