"""The grpc lane: one RPC for each call, and no state between calls."""

import threading

from ...transport.deadline import NEVER, Deadline
from ...transport.errors import CancelledError, Error, UnavailableError
from ...transport.interrupts import locked, raise_if_interrupt
from ...transport.limits import QUICK_COPY
from ...transport.links.grpc import ONE_FRAME, SERVICE, GrpcLink
from ...transport.links.link import Link
from ...transport.message import Message, Part
from ...transport.tasks import Task
from ...transport.workers import WORKERS, shielded
from ..channel import Channel, DirectChannel, Rpc
from ..rpcs import Headers
from .lane import Lane, User

_INVOKE, _EXCHANGE = f"/{SERVICE}/Invoke", f"/{SERVICE}/Exchange"


class GrpcLane(Lane):
    name = "grpc"

    def _open(self, deadline: Deadline) -> Link:
        return RpcLink(self.setup.channel)

    def take_idle(self) -> Link:
        """A link is nothing until its RPC starts."""
        return self._open(NEVER)

    def give(self, user: User, link: Link | None, reusable: bool) -> None:
        if reusable and isinstance(link, RpcLink):
            link.finish()
        super().give(user, link, False)

    def abandon(self, user: User, link: Link | None) -> None:
        """Its calls share nothing that an interrupt could spoil."""
        self.give(user, link, False)


class RpcLink(GrpcLink):
    """The RPC starts with the first message, whose size decides which one it is."""

    def __init__(self, channel: Channel) -> None:
        super().__init__()
        self._channel = channel
        self._rpc: Rpc | None = None
        self._pending: Task[bytes | None] | None = None
        self._prefetching = threading.RLock()
        self._aborted = self._finished = False

    def send(self, message: Message, deadline: Deadline) -> None:
        self.stage(message, deadline)
        pieces = self.split(message)
        try:
            if self._rpc is None:
                body = message.body
                whole = not self.two_way and (body is None or body.remaining <= ONE_FRAME)
                path, only = (_INVOKE, next(pieces)) if whole else (_EXCHANGE, None)
                self._rpc = self._start(path, only, deadline)
                if whole:
                    return
            if self.two_way:
                self._prefetch()  # gRPC tells a sender of the end only once all has been read.
            if not all(self._rpc.send(piece, deadline) for piece in pieces):
                if self.two_way:
                    raise UnavailableError("the call has ended")
            elif not self.two_way:
                self._rpc.send(None, deadline)
        finally:
            pieces.close()

    def try_send(self, message: Message, deadline: Deadline) -> bool:
        if self.two_way or type(self._channel) is not DirectChannel or not self._channel.is_ready():
            return False
        if len(message.head) + len(message.inline) + message.nbytes > QUICK_COPY:
            return False
        if any(type(part) is not Part for part in message.parts):  # It is on a GPU.
            return False
        self.send(message, deadline)
        return True

    def _start(
        self, path: str, only: bytes | None, deadline: Deadline, headers: Headers = ()
    ) -> Rpc:
        channel = self._channel
        if type(channel) is not DirectChannel or only is None or not channel.is_ready():
            return shielded(self._connect_and_open, path, only, deadline, headers)
        return self._open(path, only, deadline, headers)

    def _connect_and_open(
        self, path: str, only: bytes | None, deadline: Deadline, headers: Headers
    ) -> Rpc:
        if type(self._channel) is DirectChannel:  # The helper of a forked child does the same.
            self._channel.connect(deadline)
        return self._open(path, only, deadline, headers)

    def _open(self, path: str, only: bytes | None, deadline: Deadline, headers: Headers) -> Rpc:
        self._rpc = rpc = self._channel.open(path, only, deadline.remaining(), headers)
        if self._aborted:
            rpc.cancel()
        return rpc

    def _prefetch(self) -> None:
        if self._pending is None:
            locked(self._prefetching, self._start_reading)

    def _start_reading(self) -> None:
        if self._pending is None and self._rpc is not None:
            self._pending = WORKERS.submit(self._rpc.recv)

    def wait(self, deadline: Deadline) -> None:
        self._prefetch()
        if self._pending is not None:
            deadline.wait(self._pending)  # In a local, it would be in a cycle with its error.

    def _next_message(self, deadline: Deadline) -> bytes:
        if (data := self._next_or_end(deadline)) is None:
            raise UnavailableError("the server ended the call without its last response")
        return data

    def _next_or_end(self, deadline: Deadline) -> bytes | None:
        if self._rpc is None:
            raise CancelledError("the call was never sent")
        try:
            if self.two_way or deadline.is_cancelled is not None:  # gRPC keeps only the time.
                self.wait(deadline)
            return self._rpc.recv() if self._pending is None else self._pending.result()
        except Error as error:
            self.may_have_arrived = error.may_have_run or not isinstance(error, UnavailableError)
            raise
        finally:
            self._pending = None

    def finish(self) -> None:
        """Read the status after the last response, so that the RPC does not count as cancelled."""
        if self._rpc is not None and not self._finished:
            try:
                self._finished = self._rpc.recv(expected=False) is None
            except Error as error:
                raise_if_interrupt(error)

    def hung_up(self) -> bool:
        return self._aborted

    def abort(self) -> None:
        self._aborted = True
        if self._rpc is not None and not self._finished:
            self._rpc.cancel()
