"""Plain grpcio: a unary call whose messages are pickles."""

import pickle
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from typing import Any

import grpc
from google.protobuf.wrappers_pb2 import BytesValue

from ..workloads import Handler, Payload, Workload
from . import Call
from .grpcio import serving, stub


def serve(workload: Workload) -> AbstractContextManager[str]:
    handler = Handler(workload)

    def exchange(request: BytesValue, context: grpc.ServicerContext) -> BytesValue:
        return _dump(handler(_load(request, workload.request)), workload.reply)

    return serving(grpc.unary_unary_rpc_method_handler, exchange)


@contextmanager
def connect(address: str, workload: Workload) -> Iterator[Call]:
    with stub(address, "unary_unary") as exchange:
        yield lambda value: _load(exchange(_dump(value, workload.request)), workload.reply)


def _dump(value: Any, payload: Payload) -> BytesValue:
    return BytesValue(value=pickle.dumps(payload.for_pickle(value), 5))


def _load(message: BytesValue, payload: Payload) -> Any:
    return payload.from_pickle(pickle.loads(message.value))
