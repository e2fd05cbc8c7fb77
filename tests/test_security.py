"""TLS, mutual TLS and tokens hold on every lane and every RPC but health."""

import pickle
import socket

import grpc
import numpy as np
import pytest
import tensorwire as tw
import trustme
from grpc_health.v1 import health_pb2, health_pb2_grpc
from tensorwire.transport.deadline import NEVER
from tensorwire.transport.links.handshake import Handshake

from .harness import MiB, ServerProcess, echo, random_bytes, run_script

TOKEN = "s3cret-token"


@pytest.fixture(scope="module")
def files(tmp_path_factory):
    folder = tmp_path_factory.mktemp("tls")
    paths = {}
    for name, authority in (("", trustme.CA()), ("other_", trustme.CA())):
        issued = authority.issue_cert("127.0.0.1", "models.test")
        blobs = authority.cert_pem, issued.cert_chain_pems[0], issued.private_key_pem
        for kind, blob in zip(("ca", "cert", "key"), blobs, strict=True):
            paths[name + kind] = str(folder / f"{name}{kind}.pem")
            blob.write_to_path(paths[name + kind])
    return paths


@pytest.fixture(scope="module")
def mutual(files):
    with ServerProcess(tls=[files["cert"], files["key"], files["ca"]], token=TOKEN) as server:
        yield server


@pytest.fixture
def good(files):
    return {"tls": tw.TLS(files["cert"], files["key"], files["ca"]), "token": TOKEN}


def test_calls_and_streams_work_under_mutual_tls_and_a_token(mutual, good, lane):
    with tw.connect(mutual.address, lane=lane, **good) as client:
        for size in (1, 16_384, 20_000, 70_000, 9 * MiB + 1):
            value = [random_bytes(size), random_bytes(size + 70_000)[::-1]]
            assert all(map(np.array_equal, echo(client, value), value))
        items = client.stream("numbers", {"n": 50, "size": 70_001})
        assert [item["data"][-1] for item in items] == list(range(50))
        with client.duplex("totals") as stream:
            stream.send(np.ones(MiB))
            assert stream.recv(10).sum() == MiB
        assert TOKEN not in repr(client) + client.explain() + repr(client._arguments)
        script = """
            import pickle, warnings
            warnings.simplefilter("ignore", DeprecationWarning)
            client = pickle.loads(bytes.fromhex(sys.argv[1]))
            client.describe()
            if os.fork() == 0:
                print(client.call("echo", {"value": 5}), flush=True)
                os._exit(0)
            os.wait()
        """
        assert run_script(script, pickle.dumps(client).hex()) == "5"


def test_a_client_that_lacks_anything_gets_no_lane(mutual, good, files, lane):
    cert, key, ca = files["cert"], files["key"], files["ca"]
    for change, kind in (
        ({"token": None}, tw.UnauthenticatedError),
        ({"token": "wrong"}, tw.UnauthenticatedError),
        ({"tls": None}, tw.UnavailableError),
        ({"tls": tw.TLS(ca=ca)}, tw.UnavailableError),
        ({"tls": tw.TLS(files["other_cert"], files["other_key"], ca)}, tw.UnavailableError),
        ({"tls": tw.TLS(cert, key, files["other_ca"])}, tw.UnavailableError),
        ({"tls": tw.TLS(cert, key, ca, server_name="wrong.test")}, tw.UnavailableError),
    ):
        with pytest.raises(kind) as caught:
            tw.connect(mutual.address, lane=lane, **good | change)
        assert TOKEN not in str(caught.value)


def test_plain_tls_needs_no_client_certificate(files, lane):
    with tw.Server(":0", tls=tw.TLS(files["cert"], files["key"])) as server:
        tls = tw.TLS(ca=files["ca"], server_name="models.test")
        with tw.connect(server.address, lane=lane, tls=tls) as client:
            assert client.describe()["methods"] == {}


def test_the_data_port_refuses_plain_text_even_with_the_secret(mutual, good):
    with tw.connect(mutual.address, lane="tcp", **good) as client:
        setup = client._endpoint.lane(NEVER).setup
        with socket.create_connection(("127.0.0.1", setup.offered("tcp").port)) as sock:
            sock.setblocking(False)
            with pytest.raises((tw.Error, ConnectionError)):
                Handshake(sock, "tcp", NEVER).dial(setup.offer)


def test_every_rpc_but_health_needs_the_token():
    with tw.Server(":0", token=TOKEN) as server, grpc.insecure_channel(server.address) as channel:
        for path in (
            *(
                f"/tensorwire.v1.TensorwireService/{m}"
                for m in ("Connect", "Call", "Invoke", "Exchange")
            ),
            "/grpc.reflection.v1alpha.ServerReflection/ServerReflectionInfo",
        ):
            with pytest.raises(grpc.RpcError) as caught:
                channel.unary_unary(path)(b"")
            assert caught.value.code() == grpc.StatusCode.UNAUTHENTICATED
        reply = health_pb2_grpc.HealthStub(channel).Check(health_pb2.HealthCheckRequest())
    assert reply.status == reply.SERVING


def test_a_token_never_leaves_the_host_unencrypted():
    with pytest.raises(tw.InvalidArgumentError, match="unencrypted"):
        tw.connect("192.0.2.1:7878", token=TOKEN)  # Refused before anything is dialled.


@pytest.mark.parametrize("token", ["", "two words", f"{TOKEN}\n", b"bytes"])
def test_a_malformed_token_is_refused_without_being_shown(token):
    with pytest.raises(tw.InvalidArgumentError, match="a token must be") as caught:
        tw.Server(token=token)
    assert TOKEN not in str(caught.value)


def test_bad_tls_files_are_named(files):
    for tls, message in (
        (tw.TLS(ca=files["ca"]), "a server needs both"),
        (tw.TLS("missing.pem", files["key"]), "cannot load missing.pem"),
        (tw.TLS(files["cert"], files["other_key"]), "a key that fits"),
        (tw.TLS("-----BEGIN x", "-----BEGIN y"), "paths of PEM files"),
    ):
        with pytest.raises(tw.InvalidArgumentError, match=message):
            tw.Server(tls=tls)
