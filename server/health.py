"""The standard health service, which answers callers that have no token.

grpcio's own would let any of them hold threads by sending no request, fill memory with names to
watch, or block every check by not reading a watch.
"""

import contextlib
import threading
from collections.abc import Callable, Iterator
from typing import Any

import grpc
from grpc_health.v1 import health_pb2

from ..transport.errors import Error
from ..transport.workers import WORKERS
from .lobby import Lobby

SERVICE = health_pb2.DESCRIPTOR.services_by_name["Health"].full_name
_MAX_ASKING = 64
_MAX_WATCHES = 10_000

Reply = health_pb2.HealthCheckResponse
Send = Callable[[Reply | None], object]  # It blocks while the watcher does not read.


class Health:
    """The requests are read as streams, because only then does our code run before they come."""

    def __init__(self) -> None:
        self.services = {""}
        self._status: Any = Reply.SERVING
        self._asking = Lobby(_MAX_ASKING)
        self._watches: dict[Send, bool] = {}  # Whether each is of a service that we have.
        self._lock = threading.Lock()

        def watch(requests: Iterator[Any], context: Any, send: Send) -> None:
            self._watch(requests, context, send)

        vars(watch)["experimental_non_blocking"] = True  # An open watch then takes no thread.
        codec = health_pb2.HealthCheckRequest.FromString, Reply.SerializeToString
        self.handlers: dict[str, Any] = {
            "Check": grpc.stream_unary_rpc_method_handler(self._check, *codec),
            "Watch": grpc.stream_stream_rpc_method_handler(watch, *codec),
        }

    @contextlib.contextmanager
    def _asked(self, requests: Iterator[Any], context: Any) -> Iterator[bool]:
        """Whether we have the service that the caller names."""
        self._asking.enter(context, context.cancel)
        try:
            request: Any = next(requests, None)
            if request is None:
                context.abort(grpc.StatusCode.INVALID_ARGUMENT, "no request came")
            yield request.service in self.services
        finally:
            self._asking.leave(context)

    def _check(self, requests: Iterator[Any], context: Any) -> Reply:
        with self._asked(requests, context) as known:
            if not known:
                context.set_code(grpc.StatusCode.NOT_FOUND)
            return Reply(status=self._status if known else Reply.UNKNOWN)

    def _watch(self, requests: Iterator[Any], context: Any, send: Send) -> None:
        with self._asked(requests, context) as known:
            if len(self._watches) >= _MAX_WATCHES:
                context.abort(grpc.StatusCode.RESOURCE_EXHAUSTED, "too many watches are open")
            status = self._status
            send(Reply(status=status if known else Reply.SERVICE_UNKNOWN))
            with self._lock:
                self._watches[send] = known
                missed = known and status != self._status
            if not context.add_callback(lambda: self._watches.pop(send)):
                del self._watches[send]
            elif missed:
                send(Reply(status=self._status))

    def stop_serving(self) -> None:
        with self._lock:
            self._status = Reply.NOT_SERVING
            watchers = [send for send, known in list(self._watches.items()) if known]
        if watchers:
            with contextlib.suppress(Error):  # Their RPCs are about to be cancelled anyway.
                WORKERS.start(lambda: [send(Reply(status=self._status)) for send in watchers])
