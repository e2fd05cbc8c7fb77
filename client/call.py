"""One call from the caller's side. Every interface is built from these steps."""

from collections import deque
from collections.abc import Callable
from functools import partial
from threading import RLock, get_ident
from typing import Any, Final

from ..protos import tensorwire_pb2 as pb
from ..transport import errors, forks, places
from ..transport.deadline import NEVER, Deadline
from ..transport.encode import encode
from ..transport.errors import (
    CancelledError,
    DeadlineExceededError,
    Error,
    InvalidArgumentError,
    ResourceExhaustedError,
    UnavailableError,
)
from ..transport.form import Form
from ..transport.head import Head
from ..transport.interrupts import (
    insist,
    is_interrupt,
    is_nested,
    nested,
    on_main_thread,
    owns,
    raise_if_interrupt,
    release,
)
from ..transport.limits import default_max_memory, format_size
from ..transport.links.link import Link
from ..transport.memory.budget import Budget
from ..transport.message import Message
from ..transport.shortage import no_memory
from ..transport.workers import WORKERS, clean_up, shielded
from .lanes.lane import Lane
from .request import Inputs as Inputs
from .request import Options as Options
from .request import Request
from .route import Route

END: Final = object()  # In place of a stream's item: there are no more.
LATE: Final = object()  # Likewise: none came in time, and the stream goes on.
UNARY, STREAM, DUPLEX = pb.CALL_KIND_UNSPECIFIED, pb.CALL_KIND_STREAM, pb.CALL_KIND_DUPLEX

_BUDGET = Budget(default_max_memory())
_LAST_ITEM = pb.Frame(item=pb.Item(last=True)).SerializeToString()


def cancelled(cause: str) -> Error:
    return errors.of_call(CancelledError(cause, may_have_run=True))


class Call(Request):
    """After `start` comes `receive`, until the call has `ended`; any error ends it.

    One other thread may `send` meanwhile, and any may `cancel` or `close`. An interrupt in any of
    these steps abandons the call: its link is dropped unread, and its lane is not used again.
    """

    link: Link | None = None
    ended = False
    failure: Error | None = None  # A stream that has failed must never look as if it had ended.
    owner: object = None  # What would close the connection if it were dropped.
    purpose = ""  # For messages, where the method's name would mean nothing to the user.
    outlives_inputs = False  # Like a stream, it will be told to `let_go`.
    on_end: "Callable[[Call], object] | None" = None  # It may be called more than once.
    before_closing: Callable[[], object] | None = None  # Set while an event loop has the socket.
    backlog: deque[Any] | None = None  # Items that were read to find out why a stream had ended.
    _lane: Lane | None = None
    _returning: Link | None = None  # A link on its way back to the lane.
    _sending: "RLock | None" = None
    _receiver = _sender = 0  # The threads that are in a step.
    _cancelled = False
    _attempts = _sent = _received = 0
    _queued = 0.0

    def __init__(
        self,
        route: Route,
        form: Form,
        kind: pb.CallKind,
        method: str,
        inputs: Inputs,
        options: Options,
    ) -> None:
        self._route = route
        self._lock = RLock()  # For every step but `send`.
        if kind == DUPLEX:
            self._sending = RLock()
        Request.__init__(self, form, kind, method, inputs, options)

    def run(self, step: Callable[[], Any], timeout: float = -1) -> Any:
        """Run one of the private steps, or give LATE if another thread's takes too long."""
        thread = get_ident()
        if self._receiver == thread or is_nested():
            raise nested()
        try:
            if not self._lock.acquire(True, timeout):
                return LATE
            try:
                self._receiver = thread
                return step()
            finally:
                self._receiver = 0
                self._lock.release()
        except BaseException:
            insist(self.abandon)
            raise

    def abandon(self) -> None:
        """Call this after any exception. It does nothing if the call has dealt with that."""
        thread = get_ident()
        release(forks.LOCK)
        if self._receiver == thread:
            self._receiver = 0
        release(self._lock)
        if self._sender == thread:
            self._sender = 0
        if self._sending is not None:
            release(self._sending)
        if self.failure is None:
            if self.before_closing is not None and on_main_thread():
                self.before_closing()
            shielded(self._abandon)

    def _abandon(self) -> None:
        self.cancel()
        with self._lock:
            link, self.link = self.link, None
            if (lane := self._lane) is not None and (self in lane.busy or lane.retired):
                self._outwait_sender(link)
                lane.abandon(self, link, self._returning)
            self._finish(self.failure or cancelled("the call was interrupted"))

    def complete(self) -> Any:
        """The whole of a call with one response, or what is left of it."""
        return self.run(self._complete)

    def _complete(self) -> Any:
        while True:
            if self.link is None:
                self._start()
            head = self._receive_head()
            if head is not None:
                return self._receive_value(head)

    def start(self, eager: bool = False) -> bool:
        """Send the request, again if it provably never arrived.

        With `eager`, do so only if that cannot block, and say whether it was done.
        """
        return bool(self.run(partial(self._start, eager)))

    def _start(self, eager: bool = False) -> bool:
        if self.ended:  # Another thread was first.
            raise self._why_ended("the call has ended")
        while True:
            try:
                return self._attempt(eager)
            except BaseException as error:
                if not self._fail(error, may_have_run=False):
                    raise

    def _attempt(self, eager: bool) -> bool:
        assert self.request is not None
        message, deadline = self.request, self.deadline
        while True:
            self._lane = None
            lane = self._route.ready_lane() if eager else self._route.lane(deadline)
            if lane is None:
                return False
            self._lane = lane
            lane.busy.add(self)  # From here on the lane cannot end.
            if not lane.retired:
                break
            if not lane.spoiled:  # If it is, another thread's call was interrupted just now.
                raise UnavailableError("the connection has ended")
            lane.give(self, None, False)
        if message.nbytes > lane.max_memory:
            raise ResourceExhaustedError(
                f"the inputs take {format_size(message.nbytes)}, and the server's "
                f"max_memory is {format_size(lane.max_memory)}"
            )
        if self._tail is not None or deadline is not NEVER:
            message.tail = self._write_tail()
        self.link = link = lane.take_idle() if eager else lane.take(deadline)
        if link is None:
            self._release(reusable=False)
            return False
        if self._cancelled:
            raise CancelledError("the call was cancelled")
        link.two_way = self._kind == DUPLEX
        # Staging uses a message up, and a retry needs it whole.
        message = message.copy() if message.parts else message
        if not eager:
            link.send(message, deadline)
        elif not link.try_send(message, deadline):
            self._release(reusable=True)
            return False
        self._sent = message.nbytes
        if (self._kind or self.outlives_inputs) and self._route.has_spares:
            self._keep_spare()
        return True

    def receive(self, patience: Deadline = NEVER) -> Any:
        """The next value of a stream, END or LATE."""
        if patience is NEVER:
            return self.run(self._receive)
        return self.run(partial(self._receive_within, patience), _seconds(patience))

    def _receive(self) -> Any:
        if self.backlog:
            return self.backlog.popleft()
        if self.failure is not None:
            raise errors.summary(self.failure)
        return END if self.ended else self._complete()

    def _receive_within(self, patience: Deadline) -> Any:
        return self._receive() if self._wait(patience) else LATE

    def wait(self) -> None:
        """Wait until `receive` has something to read, and write to no target meanwhile."""
        self.run(partial(self._wait, NEVER))

    def _wait(self, patience: Deadline) -> bool:
        if self.link is not None and not self.backlog:
            try:
                self.link.wait(self.deadline.within(patience.remaining()))
            except Error as error:  # Any other fault is met again by `_receive`, and ends the call.
                raise_if_interrupt(error)
                if isinstance(error, DeadlineExceededError) and patience.at < self.deadline.at:
                    return False
        return True

    def receive_now(self) -> tuple[bool, Any]:
        """(False, the next value) if it is all there. Otherwise (True, the step that is left)."""
        outcome: tuple[bool, Any] = self.run(self._receive_now)
        return outcome

    def _receive_now(self) -> tuple[bool, Any]:
        link: Any = self.link
        if link is None or not link.has_header() or (head := self._receive_head()) is None:
            return True, self.receive
        if link.is_light(head, self.form):
            return False, self._receive_value(head)
        return True, partial(self.run, partial(self._receive_value, head))

    def _receive_head(self) -> Head | None:
        """None if the request never reached a handler, and must be started again."""
        link = self.link
        assert link is not None
        try:
            head = link.recv(self.deadline)
        except BaseException as error:
            if self._fail(error, link.may_have_arrived):
                return None
            raise
        if self._span is not None and link.tail is not None:
            self._queued = link.tail.response.queued
        if head.error is None:
            return head
        try:
            raise errors.from_wire(head.error)
        except Error as error:
            if self._fail(error, error.may_have_run, answered=True):
                return None
            raise

    def _receive_value(self, head: Head) -> Any:
        if (link := self.link) is None:  # Another thread has closed the call between two steps.
            raise self._why_ended("the call has ended")
        try:
            if head.root == "result":
                value = link.recv_value(head, self.form, _BUDGET, self.deadline)
                self._received += link.value_size
            elif head.last and self._kind:
                value = END
            else:
                raise InvalidArgumentError("the server sent a frame with no result in it")
            if self._kind:
                self.request = None
                if self.deadline is not NEVER and not head.last:
                    self.deadline.check()
                if self._cancelled:
                    raise CancelledError("the call was cancelled")
        except BaseException as error:
            try:
                self._fail(error, may_have_run=True)
                raise
            except BaseException as final:
                if self.form.into is not None:
                    self.form.into.explain(final)
                raise
        if head.last or not self._kind:
            self._release(head.last and not link.two_way)
            self._finish(None)
        return value

    def encode_item(self, value: Any) -> Message:
        try:
            if type(value) is Message:
                return value
            return Message(_LAST_ITEM) if value is END else encode(("item",), value)
        except Error as error:
            error.from_call = True
            raise
        except MemoryError as error:
            raise errors.of_call(no_memory("client", error)) from None

    def send(self, item: Message, eager: bool = False) -> bool:
        """False if it was not sent. Unless `eager`, the call is then over: `receive` says why."""
        if self._sender == get_ident() or is_nested():
            raise nested()
        try:
            return self._send(item, eager)
        except BaseException as error:
            if is_interrupt(error):
                insist(self.abandon)
            elif isinstance(error, Error):
                error.may_have_run = error.from_call = True
            elif isinstance(error, MemoryError):
                raise errors.of_call(no_memory("client", error, may_have_run=True)) from None
            raise

    def _send(self, item: Message, eager: bool) -> bool:
        assert self._sending is not None
        if not self._sending.acquire(blocking=not eager):
            return False
        link, self.request = self.link, None
        try:
            self._sender = get_ident()
            if link is None or link.hung_up():
                return False
            if not eager:
                link.send(item, self.deadline)
            elif not link.try_send(item, self.deadline):
                return False
            self._sent += item.nbytes
            return True
        except BaseException as error:
            if isinstance(error, UnavailableError) and not is_interrupt(error):
                return False
            if link is not None:
                link.abort()  # A frame may be half written.
            raise
        finally:
            self._sender = 0
            self._sending.release()

    def explain_end(self) -> None:
        """The other side has ended. Its last items stay for the reader, and the cause is raised."""
        if self.form.into is not None:  # Reading ahead would write over the item that the user has.
            raise self._why_ended("the stream has ended: recv() says why")
        self.run(self._read_ahead)
        raise self._why_ended("the stream has ended")

    def _read_ahead(self) -> None:
        self.backlog = self.backlog or deque()
        while not self.ended:
            if (value := self._complete()) is not END:
                self.backlog.append(value)

    def _fail(self, error: BaseException, may_have_run: bool, answered: bool = False) -> bool:
        """Returns whether to start again. If not, the call has ended, or `run` will abandon it."""
        if is_interrupt(error):
            return False
        lane = self._lane
        lost = isinstance(error, UnavailableError) and not (answered and may_have_run)
        # A link also breaks when either side gives its call up, which says nothing of the lane.
        if lost and lane is not None and not (self._cancelled or self.deadline.is_over()):
            lane.retire()
        self._release(answered and self._kind != DUPLEX)
        given_up = self._cancelled or self._route.closed
        self._attempts += 1
        repeatable = self.request is not None and self._attempts < self._route.attempts
        if lost and lane is not None and repeatable and not (may_have_run or given_up):
            return True
        if isinstance(error, Error):
            error.may_have_run, error.from_call = may_have_run, True
            if given_up and not answered:
                cause = "the client is closed" if self._route.closed else "the call was cancelled"
                raise self._ended_by(CancelledError(cause, may_have_run=may_have_run)) from None
            if lost and not answered and self.deadline.is_over():
                late = DeadlineExceededError if self.deadline.remaining() == 0 else CancelledError
                raise self._ended_by(late(str(error), may_have_run=may_have_run)) from None
            if (
                lane
                and not answered
                and isinstance(error, UnavailableError | DeadlineExceededError)
            ):
                address = lane.setup.settings.address
                doing = self.purpose or f"calling {places.quote(self._method)}"
                error.args = (f"{doing} on {address}: {error}",)
        if isinstance(error, MemoryError):
            raise self._ended_by(no_memory("client", error, may_have_run)) from None
        self._finish(error)
        return False

    def _why_ended(self, otherwise: str) -> Error:
        """A copy of its failure to raise, or else a cancellation with this cause."""
        return errors.summary(self.failure or cancelled(otherwise))

    def _ended_by(self, error: Error) -> Error:
        self._finish(errors.of_call(error))
        return error

    def _release(self, reusable: bool) -> None:
        # `cancel` sets its flag and then looks for the link. Here the order is the other way
        # round, so a link that it may abort never goes back to its lane.
        link = self._returning = self.link
        self.link = None
        if self._lane is not None:
            if self._sending is not None:
                self._outwait_sender(link)
            self._lane.give(self, link, reusable and not self._cancelled)
        self._returning = None

    def _outwait_sender(self, link: Link | None) -> None:
        if link is not None and self._sending is not None:
            link.abort()
            with self._sending:  # The link must not close under a sender.
                pass

    def _finish(self, error: BaseException | None) -> None:
        self.ended, self.request, self.owner = True, None, None
        if self.on_end is not None:
            self.on_end(self)
        if self._span is not None:
            span, self._span = self._span, None
            lane = "" if self._lane is None else self._lane.name
            span.end(lane, self._sent, self._received, self._queued, error)
        if error is not None:  # Last, since it tells `abandon` that nothing is left to do.
            known = isinstance(error, Error) and errors.summary(error)
            self.failure = known or cancelled("the call was interrupted")

    def expire(self) -> None:
        """End a call that was never started, because its time is up, and raise that."""
        raise self._ended_by(DeadlineExceededError("the timeout passed before the call was sent"))

    def cancel(self) -> None:
        """Fail whatever step is running, on both sides. `close` must follow."""
        self._cancelled = True
        if (link := self.link) is not None:
            link.abort()

    def close(self) -> None:
        """End the call, if it has not. When this returns, no step of it is running."""
        self.backlog = None
        if self.ended:
            return
        if self.before_closing is not None and on_main_thread():
            self.before_closing()
        if owns(self._lock) or (self._sending is not None and owns(self._sending)):
            WORKERS.start(self._close)  # A signal handler cannot wait for the step that it paused.
        else:
            clean_up(self._close)

    def _close(self) -> None:
        self.cancel()
        with self._lock:
            if not self.ended:
                self._release(reusable=False)
                self._finish(None)
                self.failure = cancelled("the stream is closed")


def _seconds(patience: Deadline) -> float:
    remaining = patience.remaining()
    return -1 if remaining is None else remaining
