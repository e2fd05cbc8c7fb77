"""RPCs that carry bytes, on grpcio. Its errors become ours here."""

import re
import threading
import traceback
from collections.abc import Sequence
from typing import Any, Protocol

import grpc

from ..transport import errors
from ..transport.deadline import Deadline
from ..transport.grpc_forks import GRPCIO
from ..transport.inference_wire import MAX_MESSAGE
from ..transport.links.grpc import OPTIONS
from ..transport.outbox import Outbox
from ..transport.shortage import no_thread
from ..transport.workers import WORKERS
from .settings import Settings

_OPTIONS = [
    *OPTIONS,
    ("grpc.enable_http_proxy", 0),  # It would capture loopback too.
    ("grpc.use_local_subchannel_pool", 1),  # A new channel must not inherit an old back-off.
    ("grpc.service_config_disable_resolution", 1),  # DNS must not switch on retries.
    ("SingleThreadedUnaryStream", 1),
]
# For a server that is not ours. It sends a result in one message, and by gRPC's default it drops
# a connection that pings more often than every five minutes.
_FOREIGN = {"grpc.max_receive_message_length": MAX_MESSAGE, "grpc.keepalive_time_ms": 360_000}
_NEVER_SENT = ("failed to connect to all addresses", "errors resolving", "DNS resolution failed")
_BROKEN = ("Stream removed", "Received RST_STREAM")
_TOO_LARGE = re.compile(r"http2 header with status: 413")
_NGINX = "nginx: set client_max_body_size 0"

Headers = Sequence[tuple[str, str]]


class Rpc(Protocol):
    def send(self, data: bytes | None, deadline: Deadline) -> bool:
        """Send a message, or None for the end. False if the RPC is over: `recv` says why."""

    def recv(self) -> bytes | None:
        """The next message, or None after a clean end."""

    def cancel(self) -> None: ...


class Channel(Protocol):
    def open(
        self, path: str, only: bytes | None, timeout: float | None, headers: Headers = ()
    ) -> Rpc:
        """Start an RPC. `only` is its one request, if no more will follow."""

    def close(self) -> None: ...


def ask(channel: Channel, path: str, request: bytes, deadline: Deadline) -> bytes:
    """The whole of a unary RPC."""
    rpc = channel.open(path, request, deadline.remaining())
    reply = rpc.recv() or b""
    rpc.recv()
    return reply


def open_channel(settings: Settings, foreign: bool = False) -> Channel:
    if GRPCIO.usable:
        return DirectChannel(settings, foreign)
    from .relay import RelayedChannel  # Only a forked child needs it.

    return RelayedChannel(settings, foreign)


class DirectChannel:
    def __init__(self, settings: Settings, foreign: bool = False) -> None:
        self._foreign = foreign
        options = list((dict(_OPTIONS) | _FOREIGN).items()) if foreign else _OPTIONS
        target, tls = f"dns:///{settings.address}", settings.tls
        if tls is not None and tls.server_name:
            options = [*options, ("grpc.ssl_target_name_override", tls.server_name)]
        credentials = None if tls is None else tls.channel_credentials()
        with GRPCIO.starting():
            if credentials is None:
                self._channel = grpc.insecure_channel(target, options)
            else:
                self._channel = grpc.secure_channel(target, credentials, options)
        token = settings.authorization
        self._metadata = () if token is None else (("authorization", token),)
        self._stubs: dict[tuple[str, bool], Any] = {}
        self._opening = threading.Lock()  # No RPC may come to rely on a thread that fails to start.
        GRPCIO.objects.add(self._channel)

    def open(
        self, path: str, only: bytes | None, timeout: float | None, headers: Headers = ()
    ) -> Rpc:
        try:
            stub: Any = self._stubs.get((path, only is None))
            if stub is None:
                make = self._channel.stream_stream if only is None else self._channel.unary_stream
                stub = self._stubs[path, only is None] = make(path)
            metadata = (*self._metadata, *headers) or None
            if only is not None:
                return _DirectRpc(stub(only, timeout, metadata), None, self._foreign)
            outbox = Outbox()
            with self._opening:
                try:
                    return _DirectRpc(stub(iter(outbox), timeout, metadata), outbox, self._foreign)
                except RuntimeError as error:
                    _undo_start(error)
                    raise no_thread(error) from None
        except ValueError:
            raise errors.UnavailableError("the channel is closed") from None

    def close(self) -> None:
        self._channel.close()
        GRPCIO.objects.discard(self._channel)


def _undo_start(error: RuntimeError) -> None:
    """End an RPC for which grpcio could not start a thread. Only the traceback still has it.

    If that was the thread which takes the channel's events, grpcio believes that it runs, and all
    later streams and `close` would wait for it. So its work is done here. There is no public way.
    """
    frames = {frame.f_code.co_name: frame for frame, _ in traceback.walk_tb(error.__traceback__)}
    spinner = frames.get("_run_channel_spin_thread")
    frame = frames["create" if spinner else "__call__"]
    frame.f_locals["call"].cancel(grpc.StatusCode.CANCELLED.value[0], "no thread")
    if spinner:
        spinner.f_locals["channel_spin"]()


class _DirectRpc:
    def __init__(self, call: Any, outbox: Outbox | None, foreign: bool) -> None:
        self._foreign = foreign
        self._call = call
        self._outbox = outbox
        self._reading = threading.Lock()
        self._must_drain = outbox is None
        if outbox is not None and not call.add_callback(outbox.close):
            outbox.close()

    def send(self, data: bytes | None, deadline: Deadline) -> bool:
        return self._outbox is not None and self._outbox.put(data, deadline)

    def recv(self) -> bytes | None:
        with self._reading:
            try:
                if (data := self._next()) is None:
                    self._drain()
                return data
            except errors.Error:
                self._drain()
                raise
            except BaseException:
                self._must_drain = False  # Interrupted, grpcio destroys the call's events itself.
                raise

    def _drain(self) -> None:
        """Take the events that are left of an RPC that has ended.

        Read on one thread, it has nobody else to take them. grpcio would keep the call for good,
        and with it the channel and its connection. There is no public way to do this.
        """
        call, wanted, self._must_drain = self._call, self._must_drain, False
        while wanted and call._state.due:
            call._consume_next_event()

    def _drain_when_unread(self) -> None:
        with self._reading:
            self._drain()

    def _next(self) -> bytes | None:
        try:
            return next(self._call, None)
        except grpc.RpcError as failure:
            # The failure is the call itself, so either of these would be a cycle.
            failure.__traceback__ = failure.__context__ = None
            code, details = self._call.code(), self._call.details() or ""
        except ValueError:
            code, details = grpc.StatusCode.CANCELLED, "the channel is closed"
        if _TOO_LARGE.search(details):
            code = grpc.StatusCode.RESOURCE_EXHAUSTED
            details = f"a proxy refused the request as too large ({_NGINX})"
        elif "Data frame with END_STREAM" in details:  # gRPC may lose the page's status.
            details += f": a proxy answered with an error page, perhaps for size ({_NGINX})"
        if code == grpc.StatusCode.CANCELLED:  # If it was our own doing, the caller knows.
            code, details = grpc.StatusCode.UNAVAILABLE, f"the RPC was cut off ({details})"
        if code in (grpc.StatusCode.UNKNOWN, grpc.StatusCode.INTERNAL):
            # Our handlers' errors come in frames, so the stream broke. Others' come like this.
            broke = not self._foreign or details.startswith(_BROKEN)
            code = grpc.StatusCode.UNAVAILABLE if broke else grpc.StatusCode.UNKNOWN
        raise errors.for_code(
            code.value[0], errors.printable(details), not details.startswith(_NEVER_SENT)
        )

    def cancel(self) -> None:
        if self._call.cancel() and self._must_drain:
            WORKERS.start_or_run(self._drain_when_unread)
