"""The client's end of one RPC on grpcio. Its failures become our errors here."""

import re
import threading
import time
from collections.abc import Sequence
from typing import Any

import grpc

from ..transport import errors
from ..transport.deadline import Deadline
from ..transport.grpc_core import CORE
from ..transport.grpc_forks import GRPCIO
from ..transport.outbox import Outbox
from ..transport.workers import WORKERS

Headers = Sequence[tuple[str, str]]

_BROKEN = ("Stream removed", "Received RST_STREAM")
_TOO_LARGE = re.compile(r"http2 header with status: 413")
_NGINX = "nginx: set client_max_body_size 0"
_CODES = {code.value[0]: code for code in grpc.StatusCode}
_CANCELLED = grpc.StatusCode.CANCELLED.value[0]


class OneRequestRpc:
    """It runs on gRPC's core, and whoever reads takes its events: it needs no other thread.

    The core keeps the call, and with it the connection, until all its events have been taken.
    """

    def __init__(
        self,
        channel: Any,
        path: str,
        request: bytes,
        timeout: float | None,
        headers: Headers,
        foreign: bool,
    ) -> None:
        first = (
            CORE.SendInitialMetadataOperation(headers, 0),
            CORE.SendMessageOperation(request, 0),
            CORE.SendCloseFromClientOperation(0),
            CORE.ReceiveInitialMetadataOperation(0),
            CORE.ReceiveMessageOperation(0),
        )
        batches = (first, "message"), ((CORE.ReceiveStatusOnClientOperation(0),), "status")
        deadline = None if timeout is None else time.time() + timeout
        self._call = channel.segregated_call(
            0, path.encode(), None, deadline, headers, None, batches, None, None
        )
        self._foreign = foreign
        self._due = {"message", "status"}
        self._status = _CANCELLED, "it was cancelled"
        self._reading = threading.Lock()

    def send(self, data: bytes | None, deadline: Deadline) -> bool:
        return False

    def recv(self, expected: bool = True) -> bytes | None:
        with self._reading:
            if (expected or self._foreign) and "status" in self._due and "message" not in self._due:
                self._call.operate((CORE.ReceiveMessageOperation(0),), "message")
                self._due.add("message")
            while self._due:
                if (data := self._take_event()) is not None:
                    return data
        if self._status[0]:
            raise _error(_CODES.get(self._status[0]), self._status[1], self._foreign)
        return None

    def _take_event(self) -> bytes | None:
        event = self._call.next_event()
        operation, data = event.batch_operations[-1], None
        if event.tag == "status":
            self._status = operation.code(), operation.details()
        elif event.tag == "message":
            data = operation.message()
        self._due.remove(event.tag)
        return data

    def _drain(self) -> None:
        with self._reading:
            while self._due:
                self._take_event()
            self._status = _CANCELLED, "it was cancelled"  # A message may have been dropped.

    def cancel(self) -> None:
        self._call.cancel(_CANCELLED, "it was cancelled")
        if self._due or self._reading.locked():
            WORKERS.start_or_run(self._drain)


class StreamingRpc:
    """grpcio sends its requests from one thread of its own, and takes its events on another."""

    def __init__(self, call: Any, outbox: Outbox, foreign: bool) -> None:
        self._call, self._outbox, self._foreign = call, outbox, foreign
        self._reading = threading.Lock()
        GRPCIO.adopt(self, call)
        if not call.add_callback(outbox.close):
            outbox.close()

    def send(self, data: bytes | None, deadline: Deadline) -> bool:
        return self._outbox.put(data, deadline)

    def recv(self, expected: bool = True) -> bytes | None:
        try:
            with self._reading:
                return next(self._call, None)
        except grpc.RpcError as failure:
            # The failure is the call itself, so either of these would be a cycle.
            failure.__traceback__ = failure.__context__ = None
            code, details = self._call.code(), self._call.details() or ""
        except ValueError:
            code, details = grpc.StatusCode.CANCELLED, "the channel is closed"
        raise _error(code, details, self._foreign)

    def cancel(self) -> None:
        self._call.cancel()


def _error(code: grpc.StatusCode | None, details: str, foreign: bool) -> errors.Error:
    if _TOO_LARGE.search(details):
        code = grpc.StatusCode.RESOURCE_EXHAUSTED
        details = f"a proxy refused the request as too large ({_NGINX})"
    elif "Data frame with END_STREAM" in details:  # gRPC may lose the page's status.
        details += f": a proxy answered with an error page, perhaps for size ({_NGINX})"
    if code == grpc.StatusCode.CANCELLED:  # If it was our own doing, the caller knows.
        code, details = grpc.StatusCode.UNAVAILABLE, f"the RPC was cut off ({details})"
    if code is None or code in (grpc.StatusCode.UNKNOWN, grpc.StatusCode.INTERNAL):
        # Our handlers' errors come in frames, so the stream broke. Others' come like this.
        broke = not foreign or details.startswith(_BROKEN)
        code = grpc.StatusCode.UNAVAILABLE if broke else grpc.StatusCode.UNKNOWN
    # Even a status that says "failed to connect" may be the answer of a handler that has run.
    return errors.for_code(code.value[0], errors.printable(details), may_have_run=True)
