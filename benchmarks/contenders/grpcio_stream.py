"""Plain grpcio: a server stream, which yields the reply again and again."""

from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager

import grpc
from google.protobuf.wrappers_pb2 import BytesValue

from ..values import drain
from ..workloads import Handler, Workload
from . import Call
from .grpcio import message, serving, stub


def serve(workload: Workload, items: int) -> AbstractContextManager[str]:
    handler = Handler(workload)

    def stream(request: BytesValue, context: grpc.ServicerContext) -> Iterator[BytesValue]:
        reply = handler(workload.request.unpack(request.value))
        for _ in range(items):
            yield message(reply)

    return serving(grpc.unary_stream_rpc_method_handler, stream)


@contextmanager
def connect(address: str, workload: Workload, items: int) -> Iterator[Call]:
    unpack = workload.reply.unpack
    with stub(address, "unary_stream") as stream:
        yield lambda value: drain((unpack(item.value) for item in stream(message(value))), items)
