"""A connection for RPCs that carry bytes."""

import threading
import traceback
from typing import Any, Protocol

import grpc

from ..transport.deadline import Deadline
from ..transport.errors import DeadlineExceededError, Error, UnavailableError
from ..transport.grpc_forks import GRPCIO
from ..transport.inference_wire import MAX_MESSAGE
from ..transport.links.grpc import OPTIONS
from ..transport.outbox import Outbox
from ..transport.shortage import no_thread
from ..transport.steward import STEWARD
from .rpcs import Headers, OneRequestRpc, StreamingRpc
from .settings import Settings

_OPTIONS = [
    *OPTIONS,
    ("grpc.enable_http_proxy", 0),  # It would capture loopback too.
    ("grpc.use_local_subchannel_pool", 1),  # A new channel must not inherit an old back-off.
    ("grpc.service_config_disable_resolution", 1),  # DNS must not switch on retries.
]
# For a server that is not ours. It sends a result in one message, and by gRPC's default it drops
# a connection that pings more often than every five minutes.
_FOREIGN = {"grpc.max_receive_message_length": MAX_MESSAGE, "grpc.keepalive_time_ms": 360_000}


HEALTH_CHECK = "/grpc.health.v1.Health/Check"
_READY = grpc.ChannelConnectivity.READY.value[0]


class Rpc(Protocol):
    def send(self, data: bytes | None, deadline: Deadline) -> bool:
        """Send a message, or None for the end. False if the RPC is over: `recv` says why."""

    def recv(self, expected: bool = True) -> bytes | None:
        """The next message, or None after a clean end. That comes sooner if none is `expected`."""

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
        STEWARD.start()  # In a shortage of threads, fail before gRPC starts, which cannot.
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
        self._core: Any = vars(self._channel)["_channel"]
        token = settings.authorization
        self._metadata = () if token is None else (("authorization", token),)
        self._opening = threading.Lock()  # No RPC may come to rely on a thread that fails to start.
        GRPCIO.objects.add(self._channel)
        GRPCIO.adopt(self, self._channel)

    def connect(self, deadline: Deadline) -> None:
        """Make sure of a connection before a call is sent, by sending a harmless one first.

        A call that fails here has provably not run. Of a later failure, nothing can be known.
        """
        try:
            if self._core.check_connectivity_state(False) != _READY:
                ask(self, HEALTH_CHECK, b"", deadline)
        except ValueError:
            raise UnavailableError("the channel is closed") from None
        except Error as error:  # Any other is an answer, as from a server that has no health.
            if isinstance(error, UnavailableError | DeadlineExceededError):
                error.may_have_run = False
                raise

    def open(
        self, path: str, only: bytes | None, timeout: float | None, headers: Headers = ()
    ) -> Rpc:
        metadata = (*self._metadata, *headers)
        try:
            if only is not None:
                return OneRequestRpc(self._core, path, only, timeout, metadata, self._foreign)
            stub: Any = self._channel.stream_stream(path)
            outbox = Outbox()
            with self._opening:
                try:
                    call = stub(iter(outbox), timeout, metadata)
                except RuntimeError as error:
                    _undo_start(error)
                    raise no_thread(error) from None
            return StreamingRpc(call, outbox, self._foreign)
        except ValueError:
            raise UnavailableError("the channel is closed") from None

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
