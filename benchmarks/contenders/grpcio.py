"""Plain grpcio: a unary call, with the tensors in a protobuf `bytes` field."""

from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import grpc
from google.protobuf.wrappers_pb2 import BytesValue

from ..values import split
from ..workloads import Handler, Workload
from . import Call

_OPTIONS = [("grpc.max_send_message_length", -1), ("grpc.max_receive_message_length", -1)]


@contextmanager
def serve(workload: Workload) -> Iterator[str]:
    handler = Handler(workload)

    def exchange(request: BytesValue, context: grpc.ServicerContext) -> BytesValue:
        return BytesValue(value=b"".join(split(handler(workload.request.unpack(request.value)))))

    method = grpc.unary_unary_rpc_method_handler(
        exchange, BytesValue.FromString, BytesValue.SerializeToString
    )
    server = grpc.server(ThreadPoolExecutor(1), options=_OPTIONS)
    server.add_registered_method_handlers("Benchmark", {"Exchange": method})
    port = server.add_insecure_port("127.0.0.1:0")
    server.start()
    try:
        yield f"127.0.0.1:{port}"
    finally:
        server.stop(None).wait()


@contextmanager
def connect(address: str, workload: Workload) -> Iterator[Call]:
    with grpc.insecure_channel(address, _OPTIONS) as channel:
        grpc.channel_ready_future(channel).result(timeout=10)
        # As generated stubs do it.
        exchange = channel.unary_unary(
            "/Benchmark/Exchange",
            BytesValue.SerializeToString,
            BytesValue.FromString,
            _registered_method=True,
        )
        yield lambda value: workload.reply.unpack(
            exchange(BytesValue(value=b"".join(split(value)))).value
        )
