"""Clients that have only the .proto file, or only reflection."""

import base64
import json
import os
import re
from pathlib import Path

import grpc
import pytest
import tensorwire as tw

from ..apps import interop
from ..harness import ROOT, MiB, Process, assert_same, random_bytes
from .tools import run, tool


@pytest.fixture(scope="module")
def address():
    server = tw.Server("127.0.0.1:0", store=tw.Store("64MiB"))
    interop.register(server)
    with server:
        yield server.address


def test_stubs_generated_in_a_clean_process_do_everything(address, tmp_path):
    python = tool(".venv-protoc/bin/python")
    outputs = f"--python_out={tmp_path}", f"--grpc_python_out={tmp_path}"
    run(python, "-m", "grpc_tools.protoc", f"-I{ROOT}/protos", *outputs, "tensorwire.proto")
    script = Path(__file__).with_name("stub_client.py")
    printed = run(python, script, address, env=os.environ | {"PYTHONPATH": str(tmp_path)})
    assert printed.splitlines() == [
        "call mine (-1.0, -2.0, -3.0, -4.0)",
        "error NOT_FOUND",
        "item [7] False",
        "item [8] False",
        "item [] True",
        "duplex [1, 3]",
        "store True True",
        "watch True keys True",
        "deleted True",
    ]


def test_invoke_without_a_request_is_refused(address):
    with grpc.insecure_channel(address) as channel:
        invoke = channel.stream_stream("/tensorwire.v1.TensorwireService/Invoke")
        with pytest.raises(grpc.RpcError, match="has no request") as refusal:
            next(invoke(iter([])))
        assert refusal.value.code() == grpc.StatusCode.UNIMPLEMENTED


@pytest.fixture
def grpcurl(address):
    program = tool(".venv-grpcurl/bin/grpcurl")

    def ask(rpc, message):
        flags = "-plaintext", "-max-msg-sz", str(64 * MiB), "-d", "@"
        name = f"tensorwire.v1.TensorwireService/{rpc}"
        printed = run(program, *flags, address, name, input=json.dumps(message))
        return [json.loads(text) for text in re.findall(r"^\{$.*?^\}$", printed, re.M | re.S)]

    return ask


def test_grpcurl_reads_a_stream_by_reflection(grpcurl):
    inputs = [{"name": "n", "integer": 3}]
    request = {"method": "numbers", "inputs": inputs, "kind": "CALL_KIND_STREAM"}
    *items, end = (frame["response"] for frame in grpcurl("Invoke", {"request": request}))
    assert [item["outputs"]["mapping"]["items"][0]["integer"] for item in items] == ["0", "1", "2"]
    assert end == {"last": True}


def test_grpcurl_stores_and_fetches_a_large_tensor(grpcurl, address):
    array = random_bytes(5 * MiB)
    data = base64.b64encode(array).decode()
    key = {"name": "key", "text": "curl"}
    value = {"name": "value", "tensor": {"dtype": "DTYPE_UINT8", "shape": [5 * MiB], "data": data}}
    grpcurl("Call", {"method": "tensorwire.put", "inputs": [key, value]})
    [reply] = grpcurl("Call", {"method": "tensorwire.get", "inputs": [key]})
    [got] = (item for item in reply["outputs"]["mapping"]["items"] if item["name"] == "value")
    assert base64.b64decode(got["tensor"]["data"]) == array.tobytes()
    with tw.connect(address) as client:
        assert_same(client.get("curl"), array)


def test_the_node_example_works():
    folder = tool("examples/node/node_modules").parent
    with Process(folder / "server.py", "127.0.0.1:0") as server:
        lines = run("node", folder / "client.js", server.line()).splitlines()
    assert lines[:-1] == ["scaled: 10 20 30", *(f"word: {w}" for w in ("one", "at", "a", "time"))]
    assert re.fullmatch(r"version \d+: 8 MiB, unchanged: true", lines[-1])
