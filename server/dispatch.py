"""One call from the server's side, whichever front it came through."""

import contextvars
import logging
import math
import threading
import traceback
from collections.abc import Callable, Generator, Mapping
from time import monotonic
from types import AsyncGeneratorType, CoroutineType, GeneratorType
from typing import Any

from ..protos import tensorwire_pb2 as pb
from ..transport import errors, forks, places, tracing
from ..transport.deadline import CURRENT, NEVER, Deadline
from ..transport.encode import encode, encode_by_item
from ..transport.errors import (
    CancelledError,
    DeadlineExceededError,
    Error,
    InvalidArgumentError,
    NotFoundError,
    RemoteError,
    ResourceExhaustedError,
    UnavailableError,
)
from ..transport.form import Form
from ..transport.head import Head
from ..transport.limits import MiB
from ..transport.links.link import Link
from ..transport.memory.budget import Charge
from ..transport.memory.transfers import Transfer
from ..transport.message import Message
from ..transport.shortage import no_memory
from ..transport.spelled import spell_out
from .context import Context, wanted_outputs
from .declared import check_result
from .gate import Turn
from .method import Method
from .service import Service
from .stream import END, Stream

_log = logging.getLogger("tensorwire")
_NO_OPTIONS = pb.Request()
_COUNTED_FROM = MiB  # Fewer Python objects take less than the thread of their call.


class Dispatch:
    """The front sends each of `replies`, and closes that generator if it cannot.

    A front with another encoding overrides `read_inputs`, `encode` and `encode_error`.
    """

    reading: "threading.Lock | None" = None  # Held while an item is read from the link.
    concluded = False  # The last reply has been made.
    _items_ended = False
    _footprint: Charge | None = None  # For the Python objects of the last value.

    def __init__(self, service: Service, link: Link, head: Head, peer: str) -> None:
        self.service = service
        self.link = link
        self.head = head
        self.peer = peer
        # The fields that vary from call to call: id, timeout, outputs, metadata and trace.
        self.options = _NO_OPTIONS if link.tail is None else link.tail.request
        self.deadline = Deadline(math.inf, link.hung_up)
        # How long the link may wait. It finds out for itself when the caller has gone.
        self.link_deadline = NEVER
        self.headers: Mapping[str, str] | None = None  # W3C trace headers beside the request.
        self.method: Method | None = None
        self.sent = self.received = 0
        self._span: tracing.Span | None = None
        self._turn: Turn | None = None
        # Each call has its own context variables, which last across a generator's yields.
        self._scope = contextvars.Context()

    def limit(self, timeout: float | None) -> None:
        self.link_deadline = self.link_deadline.within(timeout)
        self.deadline.at = self.link_deadline.at

    def replies(self) -> Generator[Message, None, None]:
        service = self.service
        service.calls.add(self)
        started = monotonic()
        outcome: Error | None = _LEFT
        transfer = None
        try:
            try:
                method, inputs, turn = self._admit()
                if self.head.call_kind:
                    reply = yield from self._converse(method, inputs, turn)
                else:
                    reply = self._last(self._enter(method.function, inputs), turn)
                outcome = None
            except (Error, MemoryError) as fault:
                error = fault if isinstance(fault, Error) else no_memory("server", fault)
                if self.reading is None:  # Otherwise another thread may be claiming an item.
                    self.link.discard()
                if self._turn is not None:
                    self._turn.give()
                error.may_have_run = self._turn is not None
                reply = self.encode_error(error)
                outcome = errors.summary(error)
                del error  # Its traceback leads back to this frame.
            if self._span is not None or service.metrics is not None:
                self._observe(started, outcome)
            self.concluded = True
            if (body := reply.body) is not None and self.received:  # It may hold the inputs.
                transfer = Transfer(
                    service.budget, self.received, lambda: body.remaining, self.link.abort, True
                )
            yield reply
        finally:
            if transfer is not None:
                transfer.end()
            if self._turn is not None:
                self._turn.give()  # Whatever went wrong, the method must not stay shut.
            if not self.concluded:
                self._observe(started, outcome)
            service.calls.discard(self)
            if self._footprint:
                self._hold(0)
            self.deadline.lift()  # Work that the handler left running is no part of this call.

    def _admit(self) -> tuple[Method, dict[str, Any], Turn]:
        """Everything up to the first turn."""
        head, options = self.head, self.options
        if options is not _NO_OPTIONS:
            if options.timeout:
                self.limit(options.timeout)
            if options.HasField("trace"):
                self.headers = {field.name: text for field, text in options.trace.ListFields()}
        if self.headers or tracing.has_sdk():
            self._span = tracing.Span(head.method, self.headers or {})
            self._scope.run(self._span.attach)
        self.method = method = self.service.find(head.method)
        if head.call_kind not in method.call_kinds:
            raise InvalidArgumentError(f"{method.name} must be called with {method.verb}()")
        inputs = self.read_inputs(method.form)
        method.check(inputs)
        turn = Turn(method.gate)
        if method.context_name is not None:
            inputs[method.context_name] = Context(
                self.options, self.deadline, self.link, self.peer, self._span
            )
        if method.stream_name is not None:
            self.reading = threading.Lock()
            inputs[method.stream_name] = Stream(self._read_item, turn)
        if self.link_deadline is not NEVER:
            self.deadline.check()  # Its time may have run out while the request lay unread.
        self._scope.run(CURRENT.set, self.deadline)
        turn.take(self.deadline)
        self._turn = turn
        return method, inputs, turn

    def _last(self, result: Any, turn: Turn) -> Message:
        if type(result) is CoroutineType:
            result = self._enter(_returned, {"steps": self._drive(result, turn)})
        if self.link_deadline is not NEVER:
            self.link_deadline.check()  # A handler that saw the time run out may have cut it short.
        reply = self._pack(result, last=True)
        turn.give(reply)
        return reply

    def _drive(self, body: Any, turn: Turn) -> Generator[Any, None, Any]:
        return self.service.loop.drive(body, self.deadline, turn)

    def _converse(
        self, method: Method, inputs: dict[str, Any], turn: Turn
    ) -> Generator[Message, None, Message]:
        """A stream takes its turn item by item. Returns the last reply."""
        turn.runner = threading.current_thread()
        items = self._enter(method.function, inputs)
        if type(items) is AsyncGeneratorType:
            items = self._drive(items, turn)
        elif type(items) is not GeneratorType:
            return self._last(items, turn)
        try:
            while (item := self._enter(_next, {"items": items})) is not END:
                reply = self._pack(item, last=False)
                del item
                turn.give(reply)
                try:
                    yield reply
                finally:
                    turn.resume()
                self.link_deadline.check()
        finally:
            try:
                self._enter(items.close, {})
            except Error:  # It has been logged, and the call has an outcome already.
                pass
            turn.give()
        self.link_deadline.check()
        return self.encode_end()

    def _enter(self, function: Callable[..., Any], inputs: dict[str, Any]) -> Any:
        """Run some of the handler's code."""
        try:
            return self._scope.run(function, **inputs)
        except BaseException as error:
            if isinstance(error, Error) and not error.from_call:
                raise
            if isinstance(error, CancelledError | DeadlineExceededError):
                self.deadline.check()  # A nested call that ended with this one is no failure.
            lines = "".join(traceback.format_exception(error)).splitlines()
            _log.error("%s failed\n%s", self.head.method, "\n".join(map(errors.printable, lines)))
            raise RemoteError.of(error) from None
        finally:
            inputs.clear()  # Their blocks are then reported with the reply.

    def _pack(self, result: Any, last: bool) -> Message:
        keys = None
        if self.options is not _NO_OPTIONS and (keys := wanted_outputs(self.options)) is not None:
            result = _select(result, keys)
        try:
            if self.method is not None and self.method.output_specs:
                check_result(self.method.output_specs, result, keys)
            reply = self.encode(result, last)
            if reply.parts:
                self.link.stage(reply, self.link_deadline, self.head.on_host)
        except (ResourceExhaustedError, DeadlineExceededError, MemoryError):
            raise
        except Exception as error:
            _log.error("%s returned what cannot be sent: %s", self.head.method, error)
            raise RemoteError.of(error) from None
        self.sent += reply.nbytes
        return reply

    def _observe(self, started: float, error: Error | None) -> None:
        metrics = self.service.metrics
        if self._span is not None or metrics is not None:
            lane, queued = self.link.lane, self._turn.queued if self._turn else 0.0
            if self._span is not None:
                self._span.end(lane, self.sent, self.received, queued, error)
            if metrics is not None:
                seconds = monotonic() - started
                metrics.count(self.method, lane, seconds, self.sent, self.received, error)

    def _read(self, head: Head, form: Form) -> Any:
        if (footprint := head.plan.footprint) >= _COUNTED_FROM or self._footprint:
            self._hold(footprint)
        value = self.link.recv_value(head, form, self.service.budget, self.link_deadline)
        self.received += self.link.value_size
        return value

    def _hold(self, footprint: int) -> None:
        """Lists and mappings can have no finalizer. They count until the next value or the end."""
        with forks.LOCK:  # A thread of a two-way handler may be reading while the call ends.
            if self._footprint is not None:
                self._footprint.size, self._footprint = 0, None
        if footprint >= _COUNTED_FROM:
            budget, deadline = self.service.budget, self.link_deadline
            self._footprint = budget.take([footprint], self, deadline, self.link.hung_up)
            if self not in self.service.calls:
                self._hold(0)

    def _read_item(self, form: Form | None = None) -> Any:
        assert self.reading is not None
        assert self.method is not None
        with self.reading:
            if self._items_ended or self not in self.service.calls:
                return END
            try:
                head = self.link.recv(self.link_deadline)
                if head.kind != "item":
                    raise InvalidArgumentError("only items may follow a request")
                self._items_ended = head.last
                return self._read(head, form or self.method.form) if head.root else END
            except UnavailableError:
                raise CancelledError("the caller has gone") from None

    def read_inputs(self, form: Form) -> dict[str, Any]:
        inputs: dict[str, Any] = self._read(self.head, form)
        return inputs

    def encode(self, result: Any, last: bool) -> Message:
        if self.head.compact:
            reply = encode(("result", last), result)
        else:
            reply = spell_out(encode_by_item(("result", last), result))
        return reply if self.options is _NO_OPTIONS else self._with_tail(reply)

    def encode_end(self) -> Message:
        """The last reply of a stream, which has no value."""
        return self._with_tail(Message(_END_OF_STREAM))

    def encode_error(self, error: Error) -> Message:
        return self._with_tail(failure(error))

    def _with_tail(self, reply: Message) -> Message:
        if self.options is not _NO_OPTIONS and (self.options.id or self.headers):
            queued = self._turn.queued if self._turn and self.headers else 0.0
            response = pb.Response(id=self.options.id, queued=queued)
            reply.tail = pb.Frame(response=response).SerializeToString()
        return reply


_END_OF_STREAM = pb.Frame(response=pb.Response(last=True)).SerializeToString()
_LEFT = CancelledError("the caller left the stream")


def failure(error: Error) -> Message:
    response = pb.Response(error=errors.to_wire(error), last=True)
    return Message(pb.Frame(response=response).SerializeToString())


def _next(items: Generator[Any, None, Any]) -> Any:
    return next(items, END)


def _returned(steps: Generator[Any, None, Any]) -> Any:
    try:
        return next(steps)
    except StopIteration as end:
        return end.value


def _select(result: Any, keys: list[str | int]) -> dict[str | int, Any]:
    if not isinstance(result, Mapping):
        raise InvalidArgumentError(
            f"outputs picks keys of a mapping, but the result is a {type(result).__name__}"
        )
    for key in keys:
        if key not in result:
            names = ", ".join(map(places.quote, result))
            raise NotFoundError(f"there is no output {places.quote(key)} (the result has: {names})")
    wanted = set(keys)
    return {key: result[key] for key in result if key in wanted}
