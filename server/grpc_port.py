"""The gRPC server itself: its port, who may call it, health and reflection."""

import contextlib
import hmac
import operator
import os
import sys
import threading
import time
from collections.abc import Callable, Mapping
from concurrent.futures import Executor, Future
from functools import partial
from typing import Any

import grpc
from grpc_reflection.v1alpha import reflection

from ..transport.address import Address
from ..transport.deadline import Deadline
from ..transport.errors import Error, ResourceExhaustedError, UnauthenticatedError, UnavailableError
from ..transport.finalizers import when_gone
from ..transport.grpc_forks import GRPCIO
from ..transport.inference_wire import MAX_MESSAGE
from ..transport.links import handshake
from ..transport.links.grpc import MAX_FRAME, OPTIONS, SERVICE
from ..transport.security import TLS
from ..transport.shortage import check_room, max_descriptors, no_thread
from ..transport.steward import STEWARD
from ..transport.workers import WORKERS, HandOver, start_thread
from . import health
from .core_rpcs import CoreMethod, Handler
from .service import going_away

# A connection then takes no more RPCs, and closes after its last. That rids us of idle ones.
# gRPC's own limit on idleness closes without warning, and loses a call that crosses.
_OLDEST_CONNECTION = 300
_CONNECT, _HEALTH = f"/{SERVICE}/Connect", f"/{health.SERVICE}/"
_FLUSH_SECONDS, _LONGEST_STOP = 0.5, 10.0
_QUIET_SECONDS, _LONGEST_LINGER = 0.1, 1.0


class GrpcPort:
    """Every RPC gets a thread at once, so health checks never queue behind handlers."""

    def __init__(self, authorization: str | None, max_memory: int, shared: bool = False) -> None:
        settings = dict(OPTIONS) | {
            "grpc.http2.max_ping_strikes": 0,
            # Off unless it is meant, or a second server would bind the same port in silence.
            "grpc.so_reuseport": int(shared),
            "grpc.server_handshake_timeout_ms": int(1000 * handshake.SECONDS),
            "grpc.max_connection_age_ms": int(1000 * _OLDEST_CONNECTION),
            # Strangers must leave descriptors for the clients that are connected, and for handlers.
            "grpc.max_allowed_incoming_connections": max_descriptors() * 3 // 4,
        }
        # Triton's clients send all in one message. But the limit is one for all RPCs, so with a
        # token it stays low: health takes messages from anybody.
        if authorization is None:
            settings["grpc.max_receive_message_length"] = min(MAX_FRAME + max_memory, MAX_MESSAGE)
        options = list(settings.items())
        self._door = door = _Door(authorization, self._revive)
        self._health = health.Health()
        self._has_started = self._has_thread = False
        with GRPCIO.starting():
            check_room(0, 1)  # Even `abandon` needs a thread, to free what is made here.
            self._server = grpc.server(door, [], [door], options)  # type: ignore[arg-type]
        GRPCIO.objects.add(self._server)
        self._listed = [reflection.SERVICE_NAME]
        self._core_methods: list[CoreMethod] = []
        self.add(health.SERVICE, self._health.handlers)

    def add(self, service: str, handlers: Mapping[str, Any], listed: bool = True) -> None:
        """`listed` shows the service in reflection, which needs its descriptor under that name."""
        handler = grpc.method_handlers_generic_handler(service, dict(handlers))
        self._server.add_generic_rpc_handlers([handler])
        self._health.services.add(service)
        self._listed += [service] * listed

    def add_to_core(self, path: str, handler: Handler) -> None:
        """A method with one request, in less time than `add` takes for each RPC."""
        self._core_methods.append(CoreMethod(self._server, path, self._door.admit, handler))

    def bind(self, address: Address, tls: TLS | None) -> Address:
        """Returns the address with the port that it got."""
        target = str(Address(address.numeric(), address.port))
        try:
            if tls is None:
                port = self._server.add_insecure_port(target)
            else:
                port = self._server.add_secure_port(target, tls.server_credentials())
        except RuntimeError:
            raise UnavailableError(
                f"cannot listen on {address}: the port is in use, or the host is not this machine"
            ) from None
        return Address(address.host, port)

    def start(self) -> None:
        reflection.enable_server_reflection(self._listed, self._server)
        check_room(0, 1)  # grpcio cannot try again once its thread has failed to start.
        self._door.opened = True
        self._start_serving()
        for method in self._core_methods:
            method.expect()

    def _start_serving(self) -> None:
        self._has_started = True
        try:
            self._server.start()
        except RuntimeError as error:
            raise no_thread(error) from None
        self._has_thread = True

    def abandon(self) -> None:
        """Give everything back after a failure before or in `start`.

        grpcio closes a server's ports only when it stops, and stops only one that has started.
        """
        self._door.opened = False
        if not self._has_started:
            with contextlib.suppress(ResourceExhaustedError):
                self._start_serving()
        # A stop with no grace waits for the serving thread. Without that thread the stop can
        # only be begun, which is enough to close the ports.
        with contextlib.suppress(RuntimeError):
            self._server.stop(None if self._has_thread else 0)
        GRPCIO.objects.discard(self._server)

    def _revive(self) -> None:
        """grpcio's serving thread dies if a message is too much for the memory that is left.

        The port would stay open and never answer again. There is no public way to restart it.
        """
        server: Any = self._server
        if server._state.stage.name != "STOPPED":
            start_thread("tensorwire-grpc", _serve_on, server._state)

    def turn_away(self) -> None:
        """Fail health checks and set-ups. Calls still get in, to be told that they never ran."""
        self._health.stop_serving()
        self._door.closing = True

    def drain(self, deadline: Deadline) -> None:
        """Refuse new RPCs, once callers have had time to go elsewhere.

        gRPC cancels one that crosses its goodbye, and the caller cannot tell that it never ran.
        """
        deadline = deadline.within(_LONGEST_LINGER)
        while time.monotonic() < self._door.last_call + _QUIET_SECONDS and not deadline.is_over():
            time.sleep(0.005)
        with contextlib.suppress(RuntimeError):  # It has begun to stop, and lacks only a timer.
            self._server.stop(threading.TIMEOUT_MAX)

    def stop(self) -> None:
        """Cancel what is left, such as health watches, once the last replies are out."""
        try:
            # An RPC that lost its message with the serving thread never ends.
            self._server.stop(_FLUSH_SECONDS).wait(_LONGEST_STOP)
        except RuntimeError:  # There is no thread to time that with.
            self._server.stop(None)
        GRPCIO.objects.discard(self._server)


class _Door(grpc.ServerInterceptor, Executor):
    """Sees every RPC before the services do, and finds it a thread or refuses it.

    grpcio's one serving thread calls `intercept_service`, and then `submit`. An exception from
    the second would end that thread, and the port would never answer again.
    """

    opened = closing = False
    last_call = -_QUIET_SECONDS

    def __init__(self, authorization: str | None, on_thread_end: Callable[[], object]) -> None:
        self._on_thread_end = on_thread_end
        self._serving = threading.local()
        self._token = None if authorization is None else authorization.partition(" ")[2].encode()
        self._hand_over: HandOver = operator.call

    def intercept_service(self, continuation: Callable[[Any], Any], details: Any) -> Any:
        try:
            self.admit(details.method, details.invocation_metadata)
            if (handler := continuation(details)) is not None:
                self._hand_over = WORKERS.reserve()
        except Error as error:
            where = "at the server, " * isinstance(error, ResourceExhaustedError)
            refuse = partial(_refuse, error.code, f"{where}{error}")
            return grpc.stream_stream_rpc_method_handler(refuse)
        return handler

    def admit(self, path: str, headers: Any) -> None:
        if not self.opened:
            raise going_away()
        if not vars(self._serving):
            self._serving.mark = mark = set[None]()  # It goes when the thread does.
            when_gone(mark, _in_process, os.getpid(), self._on_thread_end)
        if path.startswith(_HEALTH):
            return
        if self._token is not None:
            header = dict(headers).get("authorization", "")
            scheme, _, token = header.partition(" ")
            if scheme.lower() != "bearer" or not hmac.compare_digest(token.encode(), self._token):
                raise UnauthenticatedError("the token is missing or wrong")
        if path != _CONNECT:
            self.last_call = time.monotonic()
        elif self.closing:
            raise going_away()

    def submit(self, fn: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Future[Any]:
        """A refusal waits for nothing, so it runs right here."""
        hand_over, self._hand_over = self._hand_over, operator.call
        future: Future[Any] = Future()
        hand_over(partial(_run_rpc, partial(fn, *args, **kwargs), future))
        return future


def _run_rpc(work: Callable[[], object], future: Future[Any]) -> None:
    try:
        future.set_result(work())
    except BaseException as error:
        future.set_exception(error)
        del future  # The error's traceback leads back to this frame.


def _serve_on(state: object) -> None:
    while True:
        with contextlib.suppress(MemoryError):
            sys.modules["grpc._server"]._serve(state)
            return


def _in_process(pid: int, job: Callable[[], object]) -> None:
    if os.getpid() == pid:  # A fork ends the thread too, in the child.
        STEWARD.soon(job)


def _refuse(code: grpc.StatusCode, message: str, requests: object, context: Any) -> None:
    context.abort(code, message)
