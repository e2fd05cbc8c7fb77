"""One call from the caller's side. Every interface is built from these steps."""

import copy
import struct
import threading
from collections.abc import Iterable, Mapping
from typing import Any, Final, TypedDict

from ..protos import tensorwire_pb2 as pb
from ..transport import errors, places, tracing
from ..transport.deadline import CURRENT, NEVER
from ..transport.device import DeviceLike
from ..transport.encode import encode, plain_key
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
from ..transport.keywords import check_keywords
from ..transport.limits import MAX_OPTIONS, MiB, default_max_memory, format_size
from ..transport.links.link import Link
from ..transport.live import TRACKING, where
from ..transport.memory.block import Budget
from ..transport.message import Message, Part
from ..transport.outline import write_key
from ..transport.shortage import no_memory
from ..transport.targets import Targets
from .lanes.lane import Lane
from .route import Route

END: Final = object()
UNARY, STREAM, DUPLEX = pb.CALL_KIND_UNSPECIFIED, pb.CALL_KIND_STREAM, pb.CALL_KIND_DUPLEX

_BUDGET = Budget(default_max_memory())
_NOT_IN_TAIL = {"framework", "device", "into", "timeout"}
# A tail with only a timeout. Protobuf merges it with the other, and takes longer to write it.
_TIMEOUT = struct.Struct("<3sd")
_TIMEOUT_START = pb.Frame(request=pb.Request(timeout=1)).SerializeToString()[:-8]
_LARGEST_SPARE = 64 * MiB
_LAST_ITEM = pb.Frame(item=pb.Item(last=True)).SerializeToString()

Inputs = Mapping[str, Any] | None


def _copy_of(part: Part) -> Part:
    """A part with a `home` needs none: it is a loan, which its sender has given up."""
    return Part(part.size, [(offset, array.copy()) for offset, array in part.pieces])


class Options(TypedDict, total=False):
    timeout: float | None
    """Seconds for the whole call or stream."""
    outputs: Iterable[str | int] | None
    """The keys to keep of a mapping result. The rest is never sent."""
    framework: str | None
    device: DeviceLike | None
    into: Any
    """Tensors to write the result to, placed as in the result. They are returned in it."""
    metadata: Mapping[str, str] | None
    request_id: str | None


class Call:
    """Making one takes the inputs apart, on the caller's thread, without I/O.

    Then come `start`, and `receive` until the call has `ended`; any error ends it. One other
    thread may `send` meanwhile, and any may `cancel`.
    """

    link: Link | None = None
    ended = False
    owner: object = None  # What would close the connection if it were dropped.
    outlives_inputs = False  # Like a stream, it will be told to `let_go`.
    _lane: Lane | None = None
    _span: tracing.Span | None = None
    _tail: pb.Frame | None = None
    _sending: "threading.Lock | None" = None
    _cancelled = _is_spare = False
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
        self._method = method
        self._kind = kind
        self.form = form
        self.deadline = CURRENT.get()
        self._guard = threading.Lock()  # Keeps `cancel` off a link that has gone back to its lane.
        try:
            if options:
                self._take_options(options)
            self.request: Message | None = self._encode(inputs)
        except Error as error:
            error.from_call = True
            raise
        except MemoryError as error:
            raise errors.of_call(no_memory("client", error)) from None
        if TRACKING.on:
            self.form = copy.copy(self.form)
            self.form.where = where()
        if kind == DUPLEX:
            self._sending = threading.Lock()
        if tracing.is_wanted():
            self._span = tracing.Span(method)
            self._tail = self._tail or pb.Frame()
            self._tail.request.trace.MergeFrom(pb.TraceContext(**self._span.headers()))

    def _take_options(self, options: Options) -> None:
        self.deadline = self.deadline.within(options.get("timeout"))
        if len(options) == 1 and "timeout" in options:
            return
        check_keywords(options, Options)
        if (into := options.get("into")) is not None and not isinstance(into, Targets):
            into = Targets(into)
        self.form = self.form.but(options.get("framework"), options.get("device"), into)
        if options.keys() <= _NOT_IN_TAIL:
            return
        self._tail = pb.Frame()
        try:
            if (request_id := options.get("request_id")) is not None:
                self._tail.request.id = request_id
            if metadata := options.get("metadata"):
                self._tail.request.metadata.update(metadata)
        except (TypeError, ValueError, AttributeError):
            raise InvalidArgumentError(
                "request_id, and the keys and values of metadata, must be text"
            ) from None
        if (outputs := options.get("outputs")) is not None:
            if isinstance(outputs, str | bytes) or not isinstance(outputs, Iterable):
                raise InvalidArgumentError("outputs must be a list of names")
            self._tail.request.outputs.SetInParent()
            for key in outputs:
                write_key(self._tail.request.outputs.items.add(), plain_key(key))

    def _encode(self, inputs: Inputs) -> Message:
        if not isinstance(self._method, str):
            raise InvalidArgumentError(f"the method's name must be text, not {self._method!r}")
        if inputs is None:
            inputs = {}
        elif type(inputs) is not dict and not isinstance(inputs, Mapping):
            raise InvalidArgumentError(
                f"inputs must map names to values, but it is a {type(inputs).__name__}"
            )
        return encode(("inputs", self._method, self._kind, self.form.on_host), inputs)

    def complete(self) -> Any:
        """The whole of a call with one response, or what is left of it."""
        while True:
            if self.link is None:
                self.start()
            head = self.receive_head()
            if head is not None:
                return self.receive_value(head)

    def start(self, eager: bool = False) -> bool:
        """Send the request, again if it provably never arrived.

        With `eager`, do so only if that cannot block, and say whether it was done.
        """
        while True:
            try:
                return self._attempt(eager)
            except BaseException as error:
                if not self._fail(error, may_have_run=False):
                    raise

    def _attempt(self, eager: bool) -> bool:
        assert self.request is not None
        message, deadline = self.request, self.deadline
        self._lane = None
        lane = self._route.ready_lane() if eager else self._route.lane(deadline)
        if lane is None:
            return False
        self._lane = lane
        if message.nbytes > lane.max_memory:
            raise ResourceExhaustedError(
                f"the inputs take {format_size(message.nbytes)}, and the server's "
                f"max_memory is {format_size(lane.max_memory)}"
            )
        if self._tail is not None or deadline is not NEVER:
            message.tail = self._write_tail()
        link = lane.take_idle() if eager else lane.take(deadline)
        if link is None:
            return False
        with self._guard:
            self.link = link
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

    def _keep_spare(self) -> None:
        """Copy the request, so that another replica can take it if this one is just stopping."""
        request = self.request
        if self._is_spare or request is None or request.nbytes > _LARGEST_SPARE:
            return
        if all(part.home or type(part) is Part for part in request.parts):  # Not on a GPU.
            request.parts = [part if part.home else _copy_of(part) for part in request.parts]
            self._is_spare = True

    def _write_tail(self) -> bytes:
        deadline = self.deadline
        data = b"" if self._tail is None else self._tail.SerializeToString()
        if len(data) > MAX_OPTIONS:
            raise ResourceExhaustedError(
                f"metadata and outputs are over the limit of {format_size(MAX_OPTIONS)}"
            )
        remaining = deadline.remaining()
        if remaining == 0 or deadline.is_cancelled is not None:
            deadline.check()
        return data if remaining is None else data + _TIMEOUT.pack(_TIMEOUT_START, remaining)

    def let_go(self) -> None:
        """The inputs are the caller's again: only a request that is a copy can be repeated."""
        if self.request is not None and self.request.parts and not self._is_spare:
            self.request = None

    def receive(self) -> Any:
        """The next value of a stream, or END."""
        return END if self.ended else self.complete()

    def receive_head(self) -> Head | None:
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

    def receive_value(self, head: Head) -> Any:
        link = self.link
        assert link is not None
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
        assert self._sending is not None
        if not self._sending.acquire(blocking=not eager):
            return False
        link, self.request = self.link, None
        try:
            if link is None or link.hung_up():
                return False
            if not eager:
                link.send(item, self.deadline)
            elif not link.try_send(item, self.deadline):
                return False
            self._sent += item.nbytes
            return True
        except UnavailableError:
            return False
        except BaseException as error:
            if link is not None:
                link.abort()  # A frame may be half written.
            if isinstance(error, Error):
                error.may_have_run = error.from_call = True
            elif isinstance(error, MemoryError):
                raise errors.of_call(no_memory("client", error, may_have_run=True)) from None
            raise
        finally:
            self._sending.release()

    def _fail(self, error: BaseException, may_have_run: bool, answered: bool = False) -> bool:
        """Returns whether to start again. If not, the call has ended."""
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
                cause = "the call was cancelled" if self._cancelled else "the client is closed"
                self._finish(CancelledError(cause))
                raise errors.of_call(CancelledError(cause, may_have_run=may_have_run)) from None
            if lost and not answered and self.deadline.is_over():
                self._finish(DeadlineExceededError("the timeout passed"))
                late = DeadlineExceededError if self.deadline.remaining() == 0 else CancelledError
                raise errors.of_call(late(str(error), may_have_run=may_have_run)) from None
            if (
                lane
                and not answered
                and isinstance(error, UnavailableError | DeadlineExceededError)
            ):
                address = lane.setup.settings.address
                error.args = (f"calling {places.quote(self._method)} on {address}: {error}",)
        self._finish(error)
        if isinstance(error, MemoryError):
            raise errors.of_call(no_memory("client", error, may_have_run)) from None
        return False

    def _release(self, reusable: bool) -> None:
        with self._guard:
            link, self.link = self.link, None
        if link is not None and self._lane is not None:
            if self._sending is not None:
                link.abort()
                with self._sending:  # The link must not close under a sender.
                    pass
            self._lane.give(link, reusable and not self._cancelled)

    def _finish(self, error: BaseException | None) -> None:
        self.ended, self.request, self.owner = True, None, None
        if self._span is not None:
            span, self._span = self._span, None
            lane = "" if self._lane is None else self._lane.name
            span.end(lane, self._sent, self._received, self._queued, error)

    def expire(self) -> None:
        """End a call that was never started, because its time is up, and raise that."""
        error = errors.of_call(DeadlineExceededError("the timeout passed before the call was sent"))
        self._finish(error)
        raise errors.summary(error)

    def cancel(self) -> None:
        """Fail whatever step is running, on both sides. `close` must follow."""
        with self._guard:
            self._cancelled = True
            if self.link is not None:
                self.link.abort()

    def close(self) -> None:
        """End the call, if it has not. No step may be running."""
        self._release(reusable=False)
        self._finish(None)
