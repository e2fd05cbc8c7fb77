"""ModelStreamInfer: one RPC that carries many requests, and all their responses."""

import threading
from collections.abc import Iterator
from contextlib import closing
from typing import Any

import grpc

from ..transport import inference_wire as wire
from ..transport.deadline import NEVER
from ..transport.errors import Error, status
from ..transport.outbox import Outbox
from ..transport.tasks import Task
from ..transport.workers import WORKERS
from .inference_call import InferenceCall, stream_error
from .service import Service

_MAX_IN_FLIGHT = 64  # Beyond this, the next request is not read.


class InferenceStream:
    """Methods with one result answer in the order of their requests. Generators interleave."""

    def __init__(self, service: Service, requests: Iterator[bytes], context: Any) -> None:
        self._service = service
        self._requests = requests
        self._context = context
        headers = dict(context.invocation_metadata())
        self._errors_end_it = headers.get(wire.ERRORS_END_STREAM) == "true"
        self._failure: tuple[grpc.StatusCode, str] | None = None
        self._places = threading.Semaphore(_MAX_IN_FLIGHT)
        self._previous: Task[None] | None = None  # The latest call that must answer first.
        self._outbox = Outbox()

    def __iter__(self) -> Iterator[bytes]:
        if self._context.add_callback(self._outbox.close):
            WORKERS.start(self._read)
            yield from self._outbox
        if self._failure is not None:
            self._context.abort(*self._failure)

    def _read(self) -> None:
        try:
            for data in self._requests:
                self._start(data)
                del data
        except grpc.RpcError as error:
            error.__traceback__ = None  # grpcio keeps the error in a cycle.
        finally:
            for _ in range(_MAX_IN_FLIGHT):
                self._places.acquire()
            self._outbox.put(None, NEVER)

    def _start(self, data: bytes) -> None:
        self._places.acquire()
        try:
            call = InferenceCall(self._service, data, self._context, streamed=True)
            method = self._service.own_methods().get(call.head.method)
            if method is not None and method.verb == "call":
                in_turn = method.gate.concurrency == 1  # Then it also runs in that order.
                self._previous = WORKERS.submit(self._answer, call, self._previous, in_turn)
            else:
                WORKERS.submit(self._answer, call, None, False)
        except Error as error:
            self._send(stream_error(error), error)
            self._places.release()

    def _answer(self, call: InferenceCall, previous: Task[None] | None, in_turn: bool) -> None:
        try:
            if in_turn and previous is not None:
                previous.wait()
            with closing(call.replies()) as replies:
                for reply in replies:
                    if previous is not None:
                        previous.wait()
                    if reply.head and not self._send(reply.head, call.error):
                        return
        except BaseException:
            self._context.cancel()  # The caller would wait for ever.
            raise
        finally:
            self._places.release()

    def _send(self, data: bytes, error: Error | None) -> bool:
        if error is None or not self._errors_end_it:
            return self._outbox.put(data, NEVER)
        self._failure = self._failure or status(error)
        return self._outbox.put(None, NEVER)
