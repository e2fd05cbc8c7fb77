"""The grpc lane: one RPC for each call, and no state between calls."""

import threading
from collections.abc import Callable
from functools import partial

from ...transport.deadline import NEVER, Deadline
from ...transport.errors import CancelledError, Error, UnavailableError
from ...transport.interrupts import locked, on_main_thread
from ...transport.links.grpc import ONE_FRAME, SERVICE, GrpcLink, cut_frame
from ...transport.links.link import Link
from ...transport.memory.transfers import Transfer
from ...transport.message import Message
from ...transport.tasks import Task
from ...transport.workers import WORKERS, clean_up, shielded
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
        elif link is not None:
            link.abort()
        super().give(user, None, False)

    def abandon(self, user: User, link: Link | None, returning: Link | None) -> None:
        """Its calls share nothing that an interrupt could spoil."""
        self.give(user, link or returning, False)


class RpcLink(GrpcLink):
    """The RPC starts with the first message, whose size decides which one it is.

    The main thread runs none of grpcio's code. That takes locks in Python, so an interrupt could
    leave them held, and a signal handler that made a call would wait for them for ever.
    """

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
                if not self.two_way and (body is None or body.remaining <= ONE_FRAME):
                    self._ask(_INVOKE, next(pieces), deadline)
                    return
                self._rpc = shielded(self._open, _EXCHANGE, None, deadline)
            if self.two_way:
                self._prefetch()  # gRPC tells a sender of the end only once all has been read.
            if not all(self._rpc.send(piece, deadline) for piece in pieces):
                if self.two_way:
                    raise UnavailableError("the call has ended")
            elif not self.two_way:
                self._rpc.send(None, deadline)
        finally:
            pieces.close()

    def _ask(self, path: str, request: bytes, deadline: Deadline, headers: Headers = ()) -> None:
        """Start an RPC that has only this request."""
        start = partial(self._open, path, request, deadline, headers)
        if on_main_thread():
            self._pending = WORKERS.submit(self._start_and_read, start)
        else:
            start()

    def _start_and_read(self, start: Callable[[], Rpc]) -> bytes | None:
        """If one message is the whole reply, end the RPC too, which saves another hand-off."""
        data = start().recv()
        if data is not None and self._is_whole_reply(data):
            self._finish()
        return data

    def _is_whole_reply(self, data: bytes) -> bool:
        head, chunk, _, _ = cut_frame(data)
        return head.last and head.nbytes <= len(chunk)

    def _open(
        self, path: str, only: bytes | None, deadline: Deadline, headers: Headers = ()
    ) -> Rpc:
        if type(self._channel) is DirectChannel:  # The helper of a forked child does the same.
            self._channel.connect(deadline)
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
        try:
            # gRPC keeps only the time of a deadline, and not whether its caller has gone.
            if self.two_way or deadline.is_cancelled is not None or on_main_thread():
                self.wait(deadline)
            if self._pending is not None:
                return self._pending.result()
            if self._rpc is None:
                raise CancelledError("the call was never sent")
            return self._rpc.recv()
        except Error as error:
            self.may_have_arrived = error.may_have_run or not isinstance(error, UnavailableError)
            raise
        finally:
            self._pending = None

    def _transfer_deadline(self, transfer: Transfer, deadline: Deadline) -> Deadline:
        """Heeding an eviction would take a second thread, so one aborts the RPC instead."""
        return deadline

    def finish(self) -> None:
        """Read the status after the last response, so that the RPC does not count as cancelled."""
        if on_main_thread() and not self._finished:
            WORKERS.start_or_run(self._finish)
        else:
            self._finish()

    def _finish(self) -> None:
        if self._rpc is not None and not self._finished:
            try:
                self._finished = self._rpc.recv(expected=False) is None
            except Error:
                pass
        self.abort()

    def hung_up(self) -> bool:
        return self._aborted

    def abort(self) -> None:
        self._aborted = True
        if self._rpc is not None and not self._finished:
            clean_up(self._rpc.cancel)
