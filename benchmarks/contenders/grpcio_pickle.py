"""Plain grpcio: a unary call whose messages are pickles."""

import pickle
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from typing import Any

import grpc
from google.protobuf.wrappers_pb2 import BytesValue

from ..values import convert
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
    plain = convert(value, "numpy") if payload.framework in ("torch", "jax") else value
    return BytesValue(value=pickle.dumps(plain, 5))


def _load(message: BytesValue, payload: Payload) -> Any:
    value = pickle.loads(message.value)
    return convert(value, payload.framework) if payload.framework in ("torch", "jax") else value
