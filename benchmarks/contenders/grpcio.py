"""Plain grpcio: a unary call, with the tensors in a protobuf `bytes` field."""

from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import AbstractContextManager, contextmanager
from typing import Any

import grpc
from google.protobuf.wrappers_pb2 import BytesValue

from ..values import split
from ..workloads import Handler, Workload
from . import Call

OPTIONS = [("grpc.max_send_message_length", -1), ("grpc.max_receive_message_length", -1)]


def serve(workload: Workload, credentials: Any = None) -> AbstractContextManager[str]:
    handler = Handler(workload)

    def exchange(request: BytesValue, context: grpc.ServicerContext) -> BytesValue:
        return message(handler(workload.request.unpack(request.value)))

    return serving(grpc.unary_unary_rpc_method_handler, exchange, credentials)


@contextmanager
def connect(address: str, workload: Workload, credentials: Any = None) -> Iterator[Call]:
    with stub(address, "unary_unary", credentials) as exchange:
        yield lambda value: workload.reply.unpack(exchange(message(value)).value)


def message(value: Any) -> BytesValue:
    return BytesValue(value=b"".join(split(value)))


@contextmanager
def serving(
    kind: Callable[..., Any], function: Callable[..., Any], credentials: Any = None
) -> Iterator[str]:
    method = kind(function, BytesValue.FromString, BytesValue.SerializeToString)
    server = grpc.server(ThreadPoolExecutor(1), options=OPTIONS)
    server.add_registered_method_handlers("Benchmark", {"Exchange": method})
    if credentials is None:
        port = server.add_insecure_port("127.0.0.1:0")
    else:
        port = server.add_secure_port("127.0.0.1:0", credentials)
    server.start()
    try:
        yield f"127.0.0.1:{port}"
    finally:
        server.stop(None).wait()


@contextmanager
def stub(address: str, kind: str, credentials: Any = None) -> Iterator[Call]:
    if credentials is None:
        channel = grpc.insecure_channel(address, OPTIONS)
    else:
        channel = grpc.secure_channel(address, credentials, OPTIONS)
    with channel:
        grpc.channel_ready_future(channel).result(timeout=10)
        yield bind(channel, kind)


def bind(channel: Any, kind: str) -> Call:
    """As generated stubs do it."""
    return getattr(channel, kind)(
        "/Benchmark/Exchange",
        BytesValue.SerializeToString,
        BytesValue.FromString,
        _registered_method=True,
    )
