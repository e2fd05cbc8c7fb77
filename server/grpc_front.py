"""Our own gRPC service: set-up, the grpc lane, and plain unary calls."""

from collections.abc import Callable, Generator, Iterator
from contextlib import closing
from typing import Any

import grpc

from ..protos import tensorwire_pb2 as pb
from ..transport.deadline import NEVER, Deadline
from ..transport.encode import encode_by_item
from ..transport.errors import (
    CancelledError,
    Error,
    InvalidArgumentError,
    status,
)
from ..transport.inference_wire import parse
from ..transport.links.grpc import GrpcLink, check_frame
from ..transport.message import Message
from ..transport.shortage import no_memory
from ..transport.spelled import spelled_frame
from ..transport.tasks import Task
from ..transport.tracing import HEADERS
from ..transport.version import PROTOCOL
from ..transport.workers import WORKERS, run_by
from .core_rpcs import CoreRpc
from .dispatch import Dispatch, failure
from .service import Service


class GrpcFront:
    def __init__(self, service: Service, offers: Callable[[], list[pb.LaneOffer]]) -> None:
        self._service = service
        self._offers = offers
        self.handlers: dict[str, Any] = {
            "Connect": grpc.unary_unary_rpc_method_handler(
                self._connect, pb.ConnectRequest.FromString, pb.ConnectResponse.SerializeToString
            ),
            "Call": grpc.unary_unary_rpc_method_handler(self._call),
            "Exchange": grpc.stream_stream_rpc_method_handler(self._exchange),
        }

    def _connect(self, request: pb.ConnectRequest, context: Any) -> pb.ConnectResponse:
        if request.protocol < PROTOCOL:
            context.abort(
                grpc.StatusCode.UNIMPLEMENTED,
                f"the client speaks protocol {request.protocol}, and this server {PROTOCOL}",
            )
        metrics = self._service.metrics
        if metrics is not None:
            metrics.count_fallbacks(request.fallbacks[:8], [offer.lane for offer in self._offers()])
        ticket, secret = self._service.issuer.issue()
        return pb.ConnectResponse(
            protocol=PROTOCOL,
            max_memory=self._service.budget.limit,
            ticket=ticket,
            secret=secret,
            lanes=self._offers(),
            counts_fallbacks=metrics is not None,
        )

    def _call(self, data: bytes, context: Any) -> bytes:
        try:
            request = parse(pb.Request, data)
        except Error as error:
            context.abort(*status(error))
        request.kind = pb.CALL_KIND_UNSPECIFIED
        link = RpcLink(iter([pb.Frame(request=request).SerializeToString()]), context)
        call = _PlainDispatch(self._service, link, link.recv(NEVER), context.peer())
        (reply,) = from_rpc(call, context).replies()
        if call.error is not None:
            context.abort(*call.error)
        return reply.head

    def invoke(self, request: bytes, rpc: CoreRpc) -> None:
        with closing(self._answer(iter([request]), rpc)) as messages:
            for data, last in messages:
                if not (rpc.send(data, last) or last):
                    return

    def _exchange(self, requests: Iterator[bytes], context: Any) -> Iterator[bytes]:
        return (data for data, _ in self._answer(requests, context))

    def _answer(
        self, requests: Iterator[bytes], context: Any
    ) -> Generator[tuple[bytes, bool], None, None]:
        """Each message, and whether it is the last."""
        link = RpcLink(requests, context)
        try:
            head = link.recv(NEVER)
            if head.root != "inputs":
                raise InvalidArgumentError("the first frame must be a request")
        except Error as error:
            yield failure(error).head, True
            return
        except MemoryError as error:
            yield failure(no_memory("server", error)).head, True
            return
        call = Dispatch(self._service, link, head, context.peer())
        for reply in from_rpc(call, context).replies():
            for data in link.split(reply):
                yield data, call.concluded and not (reply.body and reply.body.remaining)


def from_rpc(call: Dispatch, context: Any) -> Dispatch:
    """Give a call the deadline and the trace headers of its RPC."""
    call.limit(context.time_remaining())
    call.headers = {key: text for key, text in context.invocation_metadata() if key in HEADERS}
    return call


class RpcLink(GrpcLink):
    def __init__(self, requests: Iterator[bytes], context: Any) -> None:
        super().__init__()
        self._requests = requests
        self._context = context
        self._pending: Task[bytes] | None = None

    def _next_message(self, deadline: Deadline) -> bytes:
        """Only cancelling the RPC wakes a read in grpcio, and then no error could be sent.

        So a read that may have to be given up is left to another thread.
        """
        if self._pending is None:
            if deadline.is_cancelled is None:
                return self._read()
            self._pending = run_by(WORKERS.start_or_run, self._read)
        while not self._pending.done():
            self._pending.wait(deadline.check())
        try:
            data = self._pending.result()
        finally:
            self._pending = None
        if self._owed > len(data):  # Reading ahead makes up for the change of threads.
            self._pending = run_by(WORKERS.start_or_run, self._read)
        return data

    def _read(self) -> bytes:
        try:
            data = next(self._requests)
        except StopIteration:
            raise CancelledError("the caller stopped sending before its last frame") from None
        except grpc.RpcError as error:
            error.__traceback__ = None  # grpcio keeps the error in a cycle, and with it our blocks.
            raise CancelledError("the caller has gone") from None
        check_frame(len(data))
        return data

    def hung_up(self) -> bool:
        return not self._context.is_active()

    def abort(self) -> None:
        self._context.cancel()


class _PlainDispatch(Dispatch):
    """Answers with a bare Response that has every tensor inline, or with a gRPC status."""

    error: tuple[grpc.StatusCode, str] | None = None

    def encode(self, result: Any, last: bool) -> Message:
        response = spelled_frame(encode_by_item(("result", last), result), own_data=True).response
        response.id = self.options.id
        return Message(response.SerializeToString())

    def encode_error(self, error: Error) -> Message:
        self.error = status(error)
        return Message(b"")
