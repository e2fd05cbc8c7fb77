"""Our client against a real Triton, and against a server that has only the standard's calls."""

import asyncio
import json
import re
import shutil
import socket
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path

import grpc
import numpy as np
import psutil
import pytest
import tensorwire as tw

pytest.importorskip("tritonclient")

from tritonclient.grpc import service_pb2, service_pb2_grpc

from benchmarks.contenders.triton import _install

from ..harness import MiB, assert_same, run_script
from .tools import run, tool

X = np.arange(5, dtype=np.float32)


@pytest.fixture(scope="module")
def address(tmp_path_factory):
    home, environment = _install(tool(".venv-triton/ready").parent)
    models = tmp_path_factory.mktemp("triton") / "models"
    shutil.copytree(Path(__file__).with_name("models"), models)
    with socket.socket() as spare:
        spare.bind(("127.0.0.1", 0))
        host, port = spare.getsockname()
    flags = f"--grpc-address={host} --grpc-port={port} --allow-http=0 --allow-metrics=0".split()
    folders = f"--model-repository={models}", f"--backend-directory={home}/backends"
    with psutil.Popen([home / "bin/tritonserver", *flags, *folders], env=environment) as triton:
        try:
            tw.connect(f"{host}:{port}", wait=60).close()
            yield f"{host}:{port}"
        finally:
            triton.terminate()  # Only so does it remove its files in /dev/shm.


@pytest.fixture
def client(address):
    with tw.connect(address) as client:
        yield client


def start(n):
    return {"start": np.array([n], np.int32)}


def test_the_client_finds_out_by_itself(client, address):
    assert client.lane == "grpc"
    assert '"triton", which speaks only the Open Inference Protocol' in client.lanes()["shm"]
    with pytest.raises(tw.UnavailableError, match="Open Inference Protocol"):
        tw.connect(address, lane="shm")


def test_the_probe_lists_its_models(address):
    printed = run(Path(sys.executable).with_name("tensorwire"), "probe", address)
    assert "lane: grpc\n" in printed
    assert re.search(r"methods +arithmetic, countdown\n", printed)


def test_describe_has_the_form_of_ours(client, server):
    description = client.describe()
    arithmetic = description["methods"]["arithmetic"]
    with tw.connect(server.address) as other:
        ours = other.describe()
    assert description.keys() == ours.keys()
    assert arithmetic.keys() == ours["methods"]["scale"].keys()
    assert arithmetic["inputs"]["words"] == {"required": False, "dtype": "bytes", "shape": [-1]}
    assert arithmetic["outputs"]["twice"] == {"dtype": "float32", "shape": [-1]}
    assert (arithmetic["kind"], description["methods"]["countdown"]["kind"]) == ("call", "stream")


@pytest.mark.parametrize("size", [5, 10_000, 18 * MiB])
def test_a_result_is_ours_at_any_size(client, size):
    x = np.arange(2 * size, dtype=np.float32)[::2]
    assert_same(client.call("arithmetic", {"x": x}, outputs=["twice"]), {"twice": 2 * x})


def test_strings_parameters_and_ids_arrive(client):
    parameters = {"n": 3, "yes": True, "half": 0.5, "short": "é", "long": "a" * 1000}
    inputs = {"x": X, "words": np.array(["é", ""]), **parameters}
    result = client.call("arithmetic", inputs, request_id="mine", metadata={"tenant": "a"})
    request_id, seen, *words = result["seen"]
    assert (request_id, words) == (b"mine", ["é".encode(), b""])
    assert json.loads(seen) == parameters | {"tenant": "a"}
    assert type(client.call("arithmetic", {"x": X}, framework="tensor")["twice"]) is tw.Tensor


def test_streams_end_or_fail_after_their_items(client):
    assert [item["n"][0] for item in client.stream("countdown", start(3))] == [3, 2, 1]
    assert list(client.stream("countdown", start(0))) == []
    [only] = client.stream("arithmetic", {"x": X}, outputs=["twice"])
    assert_same(only, {"twice": 2 * X})
    with pytest.raises(tw.RemoteError, match="negative"):
        list(client.stream("countdown", start(-1)))
    with client.stream("countdown", start(50)) as items:
        assert items.recv(timeout=30)["n"] == 50


@pytest.mark.parametrize(
    ("method", "inputs", "error", "message"),
    [
        ("absent", {}, tw.NotFoundError, "absent"),
        ("arithmetic", {"x": X.astype(int)}, tw.InvalidArgumentError, "INT64"),
        ("arithmetic", {"x": X, "fail": "it broke"}, tw.RemoteError, "it broke"),
        ("arithmetic", {"x": [X]}, tw.UnsupportedError, r'cannot carry inputs\["x"\]'),
        ("arithmetic", {"x": X * 1j}, tw.UnsupportedError, r'inputs\["x"\]: .* carry complex64'),
        ("countdown", start(1), tw.UnsupportedError, "decoupled"),
        ("tensorwire.put", {}, tw.UnsupportedError, "put needs a tensorwire server"),
    ],
)
def test_errors_have_their_class(client, method, inputs, error, message):
    with pytest.raises(error, match=message):
        client.call(method, inputs)


def test_the_rest_is_unsupported(client):
    for step in (client.stats, lambda: client.duplex("countdown"), lambda: client.get("key")):
        with pytest.raises(tw.UnsupportedError, match="needs a tensorwire server"):
            step()


def test_a_timeout_ends_the_call(client):
    with pytest.raises(tw.DeadlineExceededError):
        client.call("arithmetic", {"x": X, "sleep": 1}, timeout=0.05)


def test_the_asyncio_client_works(address):
    async def main():
        async with tw.aio.connect(address) as client:
            assert "countdown" in (await client.describe())["methods"]
            assert_same((await client.call("arithmetic", {"x": X}))["twice"], 2 * X)
            return [item["n"][0] async for item in client.stream("countdown", start(2))]

    assert asyncio.run(main()) == [2, 1]


def test_a_forked_child_goes_on_calling(address):
    source = """
        client = tw.connect(sys.argv[1])
        if os.fork() == 0:
            x = np.ones(17 << 20, np.float32)
            print(len(client.describe()["methods"]), flush=True)
            print(client.call("arithmetic", {"x": x})["twice"].min(), flush=True)
            os._exit(0)
        os.wait()
    """
    assert run_script(source, address).split() == ["2", "2.0"]


class Standard(service_pb2_grpc.GRPCInferenceServiceServicer):
    """It answers in typed contents, as KServe's servers may."""

    def ServerMetadata(self, request, context):
        return service_pb2.ServerMetadataResponse(name="standard")

    def ModelInfer(self, request, context):
        response = service_pb2.ModelInferResponse()
        shape = [request.parameters["claim"].int64_param]
        response.outputs.add(
            name="y", datatype="INT16", shape=shape, contents={"int_contents": [7]}
        )
        parent = dict(context.invocation_metadata()).get("traceparent", "")
        response.parameters["parent"].string_param = parent
        return response


@contextmanager
def serving(servicer):
    with ThreadPoolExecutor() as pool:
        server = grpc.server(pool)
        if servicer is not None:
            service_pb2_grpc.add_GRPCInferenceServiceServicer_to_server(servicer, server)
        port = server.add_insecure_port("127.0.0.1:0")
        server.start()
        try:
            yield f"127.0.0.1:{port}"
        finally:
            server.stop(None).wait()


def test_a_standard_server_is_enough_and_is_not_trusted():
    with serving(Standard()) as address, tw.connect(address) as client:
        assert_same(client.call("m", {"claim": 1})["y"], np.array([7], np.int16))
        with pytest.raises(tw.InvalidArgumentError, match=r'result\["y"\]: .* but 1 came'):
            client.call("m", {"claim": 1 << 40})
        with pytest.raises(tw.NotFoundError, match='no output "z"'):
            client.call("m", {"claim": 1}, outputs=["z"])
        assert "does not list" in client.describe()["info"]["note"]


def test_the_trace_goes_in_the_headers():
    source = """
        from opentelemetry import trace
        from opentelemetry.sdk.trace import TracerProvider
        with TracerProvider().get_tracer("test").start_as_current_span("outer") as span:
            parent = tw.connect(sys.argv[1]).call("m", {"claim": 1})["parent"]
        print(trace.format_trace_id(span.context.trace_id) in parent)
    """
    with serving(Standard()) as address:
        assert run_script(source, address) == "True"


def test_a_handler_that_says_it_failed_to_connect_is_not_run_again():
    runs = []

    class Forwarding(Standard):
        def ModelInfer(self, request, context):
            runs.append(request.model_name)
            context.abort(grpc.StatusCode.UNAVAILABLE, "failed to connect to all addresses")

    with serving(Forwarding()) as address:
        client = tw.connect(address)
        with pytest.raises(tw.UnavailableError) as caught:
            client.call("m")
        assert (runs, caught.value.may_have_run) == (["m"], True)
    with client, pytest.raises(tw.UnavailableError) as caught:
        client.call("m")
    assert not caught.value.may_have_run


def test_a_server_of_neither_protocol_is_refused():
    with serving(None) as address, pytest.raises(tw.UnsupportedError, match="neither"):
        tw.connect(address)
