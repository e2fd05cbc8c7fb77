"""The gRPC server itself: its port, who may call it, health and reflection."""

import hmac
import threading
import time
from collections.abc import Callable, Mapping
from typing import Any

import grpc
from grpc_health.v1 import health, health_pb2, health_pb2_grpc
from grpc_reflection.v1alpha import reflection

from ..transport import forks
from ..transport.address import Address
from ..transport.deadline import Deadline
from ..transport.errors import UnavailableError
from ..transport.inference_wire import MAX_MESSAGE
from ..transport.links.grpc import MAX_FRAME, OPTIONS, SERVICE
from ..transport.security import TLS
from ..transport.workers import WORKERS
from .service import going_away

_OPTIONS = [
    *OPTIONS,
    ("grpc.http2.max_ping_strikes", 0),
]
_CONNECT, _CHECK = f"/{SERVICE}/Connect", f"/{health.SERVICE_NAME}/Check"
_FLUSH_SECONDS = 0.5
_QUIET_SECONDS, _LONGEST_LINGER = 0.1, 1.0


class GrpcPort:
    """Every RPC gets a thread at once, so health checks never queue behind handlers."""

    def __init__(self, authorization: str | None, max_memory: int, shared: bool = False) -> None:
        forks.grpc_started = True
        guards = [] if authorization is None else [_TokenGuard(authorization)]
        # Off unless it is meant, or a second server would bind the same port in silence.
        settings = dict(_OPTIONS) | {"grpc.so_reuseport": int(shared)}
        # Triton's clients send all in one message. But the limit is one for all RPCs, so with a
        # token it stays low: health takes messages from anybody.
        if authorization is None:
            settings["grpc.max_receive_message_length"] = min(MAX_FRAME + max_memory, MAX_MESSAGE)
        options = list(settings.items())
        self._door = _Door()
        self._server = grpc.server(WORKERS, [self._door], guards, options)  # type: ignore[arg-type]
        self._health = health.HealthServicer()
        health_pb2_grpc.add_HealthServicer_to_server(self._health, self._server)
        self._listed = [health.SERVICE_NAME, reflection.SERVICE_NAME]

    def add(self, service: str, handlers: Mapping[str, Any], listed: bool = True) -> None:
        """`listed` shows the service in reflection, which needs its descriptor under that name."""
        handler = grpc.method_handlers_generic_handler(service, dict(handlers))
        self._server.add_generic_rpc_handlers([handler])
        self._health.set(service, health_pb2.HealthCheckResponse.SERVING)
        self._listed += [service] * listed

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
        self._server.start()

    def turn_away(self) -> None:
        """Fail health checks and set-ups. Calls still get in, to be told that they never ran."""
        self._health.enter_graceful_shutdown()
        self._door.closing = True

    def drain(self, deadline: Deadline) -> None:
        """Refuse new RPCs, once callers have had time to go elsewhere.

        gRPC cancels one that crosses its goodbye, and the caller cannot tell that it never ran.
        """
        deadline = deadline.within(_LONGEST_LINGER)
        while time.monotonic() < self._door.last_call + _QUIET_SECONDS and not deadline.is_over():
            time.sleep(0.005)
        self._server.stop(threading.TIMEOUT_MAX)

    def stop(self) -> None:
        """Cancel what is left, such as health watches, once the last replies are out."""
        self._server.stop(_FLUSH_SECONDS).wait()


class _Door(grpc.GenericRpcHandler):
    """Sees every RPC before the services do."""

    closing = False
    last_call = -_QUIET_SECONDS

    def service(self, details: Any) -> Any:
        if details.method == _CONNECT:
            return grpc.stream_stream_rpc_method_handler(_send_away) if self.closing else None
        if details.method != _CHECK:
            self.last_call = time.monotonic()
        return None


def _send_away(requests: object, context: Any) -> None:
    context.abort(grpc.StatusCode.UNAVAILABLE, str(going_away()))


class _TokenGuard(grpc.ServerInterceptor):
    def __init__(self, authorization: str) -> None:
        self._expected = authorization.partition(" ")[2].encode()
        self._refusal: Any = grpc.stream_stream_rpc_method_handler(_refuse)

    def intercept_service(self, continuation: Callable[[Any], Any], details: Any) -> Any:
        header = dict(details.invocation_metadata).get("authorization", "")
        scheme, _, token = header.partition(" ")
        known = scheme.lower() == "bearer" and hmac.compare_digest(token.encode(), self._expected)
        if known or details.method.startswith(f"/{health.SERVICE_NAME}/"):
            return continuation(details)
        return self._refusal


def _refuse(requests: object, context: Any) -> None:
    context.abort(grpc.StatusCode.UNAUTHENTICATED, "the token is missing or wrong")
