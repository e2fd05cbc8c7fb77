"""pyzmq with a span on each side, and the trace context in a frame of its own."""

import json
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from typing import Any

import zmq
from opentelemetry import propagate, trace

from ..workloads import Payload, Workload
from . import Call, pyzmq
from .tensorwire_traced import start_sdk

_ATTRIBUTES = {"rpc.system": "zmq", "rpc.method": "exchange"}
_tracer = trace.get_tracer(__name__)


def serve(workload: Workload, transport: str) -> AbstractContextManager[str]:
    start_sdk()
    spans = []

    def receive(socket: zmq.Socket, payload: Payload) -> Any:
        parent = propagate.extract(json.loads(socket.recv()))
        spans.append(_tracer.start_span("exchange", parent, trace.SpanKind.SERVER, _ATTRIBUTES))
        return pyzmq.receive(socket, payload)

    def send(socket: zmq.Socket, value: Any) -> None:
        spans.pop().end()
        pyzmq.send(socket, value)

    return pyzmq.serving(workload, transport, send, receive)


@contextmanager
def connect(address: str, workload: Workload, transport: str) -> Iterator[Call]:
    start_sdk()

    def send(socket: zmq.Socket, value: Any) -> None:
        propagate.inject(headers := {})
        socket.send(json.dumps(headers).encode(), zmq.SNDMORE)
        pyzmq.send(socket, value)

    with pyzmq.calling(address, workload, send, pyzmq.receive) as call:

        def traced(value: Any) -> Any:
            with _tracer.start_as_current_span(
                "exchange", None, trace.SpanKind.CLIENT, _ATTRIBUTES
            ):
                return call(value)

        yield traced
