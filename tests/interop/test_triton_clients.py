"""Unchanged tritonclient and perf_analyzer against our server."""

import asyncio
import os
import queue
import zlib
from contextlib import contextmanager

import grpc
import ml_dtypes
import numpy as np
import pytest
import tensorwire as tw

pytest.importorskip("tritonclient")

import tritonclient.grpc as triton
import tritonclient.grpc.aio as triton_aio
from tensorwire.transport.links.grpc import SERVICE
from tritonclient.grpc import service_pb2, service_pb2_grpc
from tritonclient.utils import InferenceServerException, np_to_triton_dtype

from ..harness import MiB, ServerProcess, count, eventually, memory, random_bytes
from .tools import run, tool

X = np.arange(6, dtype=np.float32).reshape(2, 3)
PAIR = np.array([7, 8], np.int32)
INTEGERS = [f"{sign}int{bits}" for sign in ("", "u") for bits in (8, 16, 32, 64)]
NUMBERS = ["bool", *INTEGERS, "float16", "float32", "float64"]


def tensors(**arrays):
    return [
        triton.InferInput(name, array.shape, np_to_triton_dtype(array.dtype)).set_data_from_numpy(
            array
        )
        for name, array in arrays.items()
    ]


def refused(code, message):
    return pytest.raises(InferenceServerException, match=f"StatusCode.{code}.*{message}")


@pytest.fixture
def stock(server):
    with triton.InferenceServerClient(server.address) as client:
        yield client


@pytest.fixture
def channel(server):
    with grpc.insecure_channel(server.address) as channel:
        yield channel


@pytest.fixture
def stub(channel):
    return service_pb2_grpc.GRPCInferenceServiceStub(channel)


@pytest.fixture
def ours(server):
    with tw.connect(server.address) as client:
        yield client


@contextmanager
def streaming(stock, **options):
    """Gives a function that returns the next result, or raises the next error."""
    replies = queue.SimpleQueue()
    stock.start_stream(lambda result, error: replies.put(error or result), **options)

    def take():
        if isinstance(reply := replies.get(timeout=30), Exception):
            raise reply
        return reply

    try:
        yield take
    finally:
        stock.stop_stream(cancel_requests=True)


def summary(result):
    response = result.get_response()
    values = [result.as_numpy(output.name).tolist() for output in response.outputs]
    return response.id, values, response.parameters["triton_final_response"].bool_param


def test_health_metadata_and_config(stock):
    assert (stock.is_server_live(), stock.is_server_ready()) == (True, True)
    ready = [stock.is_model_ready(*model) for model in (["scale"], ["scale", "2"], ["absent"])]
    assert ready == [True, False, False]
    assert stock.get_server_metadata().name == "tensorwire"
    assert "scale" in [model.name for model in stock.get_model_repository_index().models]
    metadata = stock.get_model_metadata("scale", "1", as_json=True)
    assert metadata["inputs"][0] == {"name": "x", "datatype": "FP32", "shape": ["-1", "3"]}
    assert [output["name"] for output in metadata["outputs"]] == ["y", "total"]
    config = stock.get_model_config("scale", as_json=True)["config"]
    bias = {"name": "bias", "data_type": "TYPE_FP32", "dims": ["3"], "optional": True}
    assert config["input"][1] == bias
    assert not stock.get_model_config("scale").config.model_transaction_policy.decoupled
    assert stock.get_model_config("each").config.model_transaction_policy.decoupled
    with refused("NOT_FOUND", "no method"):
        stock.get_model_metadata("absent")


@pytest.mark.parametrize("size", [0, 8, 30_000, MiB])
def test_every_datatype_comes_back_the_same(stock, size):
    arrays = {name: random_bytes(size).view(name) for name in NUMBERS}
    arrays["strings"] = np.array([[b"", b"\xff\0"], [b"a" * size, b"b"]], object)
    arrays["scalar"] = np.array(1.5)
    result = stock.infer("anything", tensors(**arrays))
    assert [output.name for output in result.get_response().outputs] == list(arrays)
    for name, array in arrays.items():
        got = result.as_numpy(name)
        assert (got.dtype, got.shape) == (array.dtype, array.shape)
        assert (
            got.tolist() == array.tolist()
            if name == "strings"
            else got.tobytes() == array.tobytes()
        )


def test_bfloat16_and_text_reach_the_handler_as_such(stock, stub):
    halves = np.array([1.5, -2], ml_dtypes.bfloat16).tobytes()
    request = service_pb2.ModelInferRequest(model_name="anything", raw_input_contents=[halves])
    request.inputs.add(name="x", datatype="BF16", shape=[2])
    response = stub.ModelInfer(request)
    assert (response.outputs[0].datatype, response.raw_output_contents) == ("BF16", [halves])
    result = stock.infer("shout", tensors(words=np.array(["é".encode()], object)))
    assert result.as_numpy("words").tolist() == ["É".encode()]
    with refused("INVALID_ARGUMENT", "not valid text"):
        stock.infer("shout", tensors(words=np.array([b"\xff"], object)))


@pytest.mark.parametrize(
    ("datatype", "field", "values"),
    [
        ("BOOL", "bool", [True, False]),
        ("INT8", "int", [-128, 127]),
        ("INT64", "int64", [-(2**63), 1]),
        ("UINT16", "uint", [0, 65535]),
        ("UINT64", "uint64", [2**64 - 1, 1]),
        ("FP32", "fp32", [0.5, -1]),
        ("FP64", "fp64", [0.1, 1e300]),
        ("BYTES", "bytes", [b"", b"a\0"]),
    ],
)
def test_typed_contents_are_read(stub, datatype, field, values):
    request = service_pb2.ModelInferRequest(model_name="echo")
    contents = {f"{field}_contents": values}
    request.inputs.add(name="value", datatype=datatype, shape=[2], contents=contents)
    assert triton.InferResult(stub.ModelInfer(request)).as_numpy("output").tolist() == values


@pytest.mark.parametrize(
    ("tensor", "raw", "message"),
    [
        ({"datatype": "FP8"}, [b"1"], "no datatype"),
        ({"shape": [-1]}, [b"1"], "negative"),
        ({"shape": [2**40, 2**40]}, [b"1"], "overflows"),
        ({"shape": [2**40]}, [b"1" * 100_000], "but 100000 came"),
        ({}, [b"1", b"2"], "2 raw contents"),
        ({"contents": {"int_contents": [1]}}, [b"1"], "both raw and typed"),
        ({"contents": {"int_contents": [128]}}, [], "not valid int8"),
        ({"contents": {"fp32_contents": [1]}}, [], "must come in int_contents"),
        ({"shape": [2**40]}, [], "but 0 came"),
        ({"datatype": "FP16"}, [], "must come in raw contents"),
        ({"datatype": "BYTES"}, [b"\x09\0\0\0short"], "not 1 strings"),
        ({"datatype": "BYTES", "shape": [2**40]}, [bytes(8)], "strings with lengths"),
    ],
)
def test_a_malformed_tensor_is_refused_by_name(stub, tensor, raw, message):
    request = service_pb2.ModelInferRequest(model_name="echo", raw_input_contents=raw)
    request.inputs.add(**{"name": "value", "datatype": "INT8", "shape": [1]} | tensor)
    with pytest.raises(grpc.RpcError, match=f"inputs.*{message}") as caught:
        stub.ModelInfer(request)
    assert caught.value.code() is grpc.StatusCode.INVALID_ARGUMENT


@pytest.mark.parametrize("field", [b"\x2a\0", b"\x32\0"], ids=["inputs", "outputs"])
def test_too_many_tensors_are_refused_before_any_is_read(channel, field):
    request = service_pb2.ModelInferRequest(model_name="echo")
    request.inputs.add().parameters["unknown"].bool_param = True
    with pytest.raises(grpc.RpcError, match="more tensors than the limit"):
        channel.unary_unary("/inference.GRPCInferenceService/ModelInfer")(
            request.SerializeToString() + field * 250_001
        )


@pytest.mark.parametrize("data", [b"\xff", b"\x3a\xff\xff\x7f" + bytes(100_000)], ids=len)
def test_a_request_that_does_not_parse_is_refused(channel, data):
    with pytest.raises(grpc.RpcError, match="does not parse"):
        channel.unary_unary("/inference.GRPCInferenceService/ModelInfer")(data)
    [reply] = channel.unary_stream("/inference.GRPCInferenceService/ModelStreamInfer")(data)
    assert "does not parse" in service_pb2.ModelStreamInferResponse.FromString(reply).error_message


def test_outputs_parameters_and_ids(stock):
    total = [triton.InferRequestedOutput("total")]
    result = stock.infer("scale", tensors(x=X), "1", total, "mine", parameters={"factor": 3})
    assert summary(result)[:2] == ("mine", [45])
    bare = stock.infer(
        "negate", tensors(x=X.ravel()[:4]), outputs=[triton.InferRequestedOutput("y")]
    )
    assert bare.as_numpy("y").tolist() == [0, -1, -2, -3]
    scalars = stock.infer("odd", [], parameters={"kind": "scalars"})
    assert summary(scalars)[1] == [3, 0.5, True, "é".encode(), b"\xff\0"]
    assert stock.infer("lend_rows", [], parameters={"columns": 3}).as_numpy("y").sum() == 30_000


def test_the_context_has_the_metadata_the_timeout_and_the_trace(stock):
    trace = "0af7651916cd43dd8448eb211c80319c"
    headers = {"traceparent": f"00-{trace}-b7ad6b7169203331-01"}
    extra = {"tenant": "a", "fast": True}
    result = stock.infer(
        "about", [], "", None, "7", timeout=10**8, headers=headers, parameters=extra
    )
    request_id, metadata, parent, limited = summary(result)[1]
    assert (request_id, metadata) == (b"7", b"[('fast', 'true'), ('tenant', 'a')]")
    assert trace.encode() in parent
    assert limited
    assert not stock.infer("about", []).as_numpy("limited")


@pytest.mark.parametrize(
    ("model", "arrays", "parameters", "code", "message"),
    [
        ("absent", {}, {}, "NOT_FOUND", "no method"),
        ("scale", {"x": X.T}, {}, "INVALID_ARGUMENT", "declares float32"),
        ("scale", {"x": X}, {"x": 1}, "INVALID_ARGUMENT", "an input and a parameter"),
        ("fail", {}, {"kind": "KeyError", "message": "é" * 9000}, "UNKNOWN", "KeyError"),
        ("each", {"x": PAIR}, {}, "UNIMPLEMENTED", "ModelStreamInfer"),
        ("totals", {}, {}, "UNIMPLEMENTED", "two-way"),
        ("add", {"a": X}, {}, "UNKNOWN", r"cannot carry result\[7\]"),
        ("odd", {}, {"kind": "nested"}, "UNKNOWN", r'cannot carry result\["a"\], a dict'),
        ("odd", {}, {"kind": "list"}, "UNKNOWN", "cannot carry .* a list"),
        ("odd", {}, {"kind": "none"}, "UNKNOWN", "cannot carry .* a NoneType"),
        ("odd", {}, {"kind": "huge"}, "UNKNOWN", "cannot carry .* beyond int64"),
        ("odd", {}, {"kind": "complex"}, "UNKNOWN", r'result\["a"\]: .* cannot carry complex64'),
        ("full", {}, {"size": 1 << 31, "fill": 1}, "RESOURCE_EXHAUSTED", "under 2 GiB"),
    ],
)
def test_errors_have_a_status_and_a_cause(stock, model, arrays, parameters, code, message):
    with refused(code, message):
        stock.infer(model, tensors(**arrays), parameters=parameters)


def test_shared_memory_by_name_points_to_our_client(stock):
    region = triton.InferInput("value", [1], "INT8").set_shared_memory("region", 1)
    for step in (
        lambda: stock.register_system_shared_memory("region", "/key", 1),
        lambda: stock.register_cuda_shared_memory("region", b"AAAA", 0, 1),
        lambda: stock.infer("echo", [region]),
    ):
        with refused("UNIMPLEMENTED", "tensorwire.connect"):
            step()
    with refused("UNIMPLEMENTED", "classification"):
        stock.infer("scale", tensors(x=X), outputs=[triton.InferRequestedOutput("y", 2)])


def test_the_token_and_the_memory_limit_apply():
    server = ServerProcess("interop", token="secret", max_memory="1MiB")
    with server, triton.InferenceServerClient(server.address) as stock:
        with refused("UNAUTHENTICATED", "token"):
            stock.infer("echo", tensors(value=X))
        headers = {"authorization": "Bearer secret"}
        for _ in range(3):  # What a call took is given back.
            stock.infer("echo", tensors(value=random_bytes(MiB)), headers=headers)
        with refused("RESOURCE_EXHAUSTED", "max_memory"):
            stock.infer("echo", tensors(value=random_bytes(2 * MiB)), headers=headers)


def test_a_stream_marks_last_responses_and_outlives_an_error(stock):
    with streaming(stock) as take:
        stock.async_stream_infer("each", tensors(x=PAIR), request_id="a")
        assert [summary(take()) for _ in PAIR] == [("a", [[7]], False), ("a", [[8]], False)]
        stock.async_stream_infer("each", tensors(x=X), request_id="b")
        with pytest.raises(InferenceServerException, match="declares int32"):
            take()
        stock.async_stream_infer(
            "each", tensors(x=PAIR), "", None, "c", enable_empty_final_response=True
        )
        assert [summary(take()) for _ in range(3)][2] == ("c", [], True)


def test_a_streamed_error_has_its_id_or_ends_the_stream_if_asked(stub):
    request = service_pb2.ModelInferRequest(model_name="absent", id="mine")
    replies = list(stub.ModelStreamInfer(iter([request] * 2)))
    assert [(r.infer_response.id, "no method" in r.error_message) for r in replies] == [
        ("mine", True)
    ] * 2
    with pytest.raises(grpc.RpcError) as caught:
        next(stub.ModelStreamInfer(iter([request]), metadata=[("triton_grpc_error", "true")]))
    assert caught.value.code() is grpc.StatusCode.NOT_FOUND


def test_requests_of_one_stream_overlap_and_answer_in_order(stock, ours, key):
    with streaming(stock) as take:
        stock.async_stream_infer("hold_many", [], request_id="held", parameters={"key": key})
        stock.async_stream_infer("hold_many", [], request_id="too", parameters={"key": key})
        for index in range(100):
            stock.async_stream_infer("echo", tensors(value=X), request_id=str(index))
        eventually(lambda: count(ours, key) == 2)
        ours.call("release", {"key": key})
        assert [summary(take())[0] for _ in range(102)] == ["held", "too", *map(str, range(100))]


def test_leaving_a_stream_ends_its_generator(stock, ours, key):
    with streaming(stock) as take:
        stock.async_stream_infer("numbers", [], parameters={"key": key, "pause": 0.01})
        take()
    eventually(lambda: count(ours, f"{key} ended") and ours.stats()["calls"] == 0)


def test_the_asyncio_client_works(server):
    async def requests():
        yield {"model_name": "each", "inputs": tensors(x=PAIR), "request_id": "a"}

    async def main():
        async with triton_aio.InferenceServerClient(server.address) as client:
            assert await client.is_model_ready("scale")
            result = await client.infer("scale", tensors(x=X))
            assert result.as_numpy("y").tolist() == (2 * X).tolist()
            return [summary(result)[1] async for result, _ in client.stream_infer(requests())]

    assert asyncio.run(main()) == [[[7]], [[8]]]


@pytest.mark.parametrize(
    "arguments", ["-m scale --shape x:2,3", "-m negate --async", "-m each --streaming"]
)
def test_perf_analyzer_measures_us(server, arguments):
    libraries = tool(".venv-perf/lib/*/site-packages/nvidia/cuda_runtime/lib")
    brief = "--measurement-interval 100 --stability-percentage 999 --concurrency-range 2"
    printed = run(
        tool(".venv-perf/bin/perf_analyzer"),
        *f"-i grpc -u {server.address} {brief} {arguments}".split(),
        env=os.environ | {"LD_LIBRARY_PATH": str(libraries)},
    )
    assert "Concurrency: 2, throughput: " in printed


def test_calls_errors_and_streams_leave_no_memory_behind():
    inputs = tensors(value=random_bytes(8 * MiB))
    with ServerProcess("interop") as server, triton.InferenceServerClient(server.address) as stock:

        def memory_after(rounds):
            for _ in range(rounds):
                stock.infer("echo", inputs)
                with refused("UNKNOWN", "KeyError"):
                    stock.infer("fail", inputs, parameters={"kind": "KeyError"})
                with streaming(stock) as take:
                    stock.async_stream_infer("echo", inputs)
                    take()
            return memory(server.pid)

        before = memory_after(5)
        assert memory_after(30) < before + 160 * MiB  # One message a round would be 240.


def test_only_raw_contents_may_be_larger_than_a_frame(stock, channel):
    value = random_bytes(80 * MiB)
    assert stock.infer("checksum", tensors(value=value)).as_numpy("output") == zlib.crc32(value)
    for rpc in ("inference.GRPCInferenceService/ModelInfer", f"{SERVICE}/Call"):
        with pytest.raises(grpc.RpcError, match="over the limit of 67 MiB"):
            channel.unary_unary(f"/{rpc}")(bytes(80 * MiB))
    [frame] = channel.unary_stream(f"/{SERVICE}/Invoke")(bytes(80 * MiB))
    assert b"over the limit of 67 MiB" in frame
