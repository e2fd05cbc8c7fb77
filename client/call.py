"""One call from the caller's side. Every interface is built from these steps."""

from collections.abc import Iterable, Mapping
from typing import Any, Final, TypedDict

from ..protos import tensorwire_pb2 as pb
from ..transport import errors, places
from ..transport.deadline import CURRENT, NEVER
from ..transport.device import DeviceLike
from ..transport.encode import encode, plain_key
from ..transport.errors import (
    CancelledError,
    Error,
    InvalidArgumentError,
    ResourceExhaustedError,
    UnavailableError,
)
from ..transport.form import Form
from ..transport.layout import write_key
from ..transport.limits import MAX_OPTIONS, default_max_memory, format_size
from ..transport.links.link import Link
from ..transport.memory.block import Budget
from ..transport.message import Message
from .endpoint import Endpoint
from .lanes.lane import Lane

END: Final = object()
_ATTEMPTS = 3
_BUDGET = Budget(default_max_memory())

Inputs = Mapping[str, Any] | None


class Options(TypedDict, total=False):
    timeout: float | None
    """Seconds for the whole call or stream."""
    outputs: Iterable[str | int] | None
    """The keys to keep of a mapping result. The rest is never sent."""
    framework: str | None
    device: DeviceLike | None
    metadata: Mapping[str, str] | None
    request_id: str | None


class Call:
    """`start`, then `receive` until `last`. After any error the call has ended."""

    __slots__ = ("_endpoint", "_form", "_kind", "_lane", "_method", "_options", "deadline", "link")

    def __init__(
        self, endpoint: Endpoint, form: Form, method: str, kind: pb.CallKind, options: Options
    ) -> None:
        self._endpoint = endpoint
        self._method = method
        self._kind = kind
        self._options = options
        self._form = form
        self._lane: Lane | None = None
        self.link: Link | None = None
        self.deadline = CURRENT.get()
        if options:
            if unknown := options.keys() - Options.__optional_keys__:
                raise TypeError(f"unexpected keyword argument {min(unknown)!r}")
            self.deadline = self.deadline.within(options.get("timeout"))
            self._form = form.but(options.get("framework"), options.get("device"))

    def complete(self, inputs: Inputs) -> Any:
        """The whole of a call with one response."""
        attempts = _ATTEMPTS
        while True:
            self.start(inputs)
            try:
                return self.receive()
            except UnavailableError as error:
                attempts -= 1
                if error.may_have_run or not attempts:
                    raise

    def start(self, inputs: Inputs) -> None:
        """Send the request. When this ends, the inputs are the caller's again."""
        attempts = _ATTEMPTS
        while True:
            self._lane = None
            try:
                message = self.encode(inputs)
                self._lane = lane = self._endpoint.lane(self.deadline)
                if message.nbytes > lane.setup.offer.max_memory:
                    raise ResourceExhaustedError(
                        f"the inputs take {format_size(message.nbytes)}, and the server's "
                        f"max_memory is {format_size(lane.setup.offer.max_memory)}"
                    )
                self.link = link = lane.take(self.deadline)
                link.two_way = self._kind == pb.CALL_KIND_DUPLEX
                link.send(message, self.deadline)
                return
            except BaseException as error:
                attempts -= 1
                stale = isinstance(error, UnavailableError) and self._lane is not None
                self._fail(error, may_have_run=False)
                if not (stale and attempts):
                    raise

    def encode(self, inputs: Inputs) -> Message:
        if not isinstance(self._method, str):
            raise InvalidArgumentError(f"the method's name must be text, not {self._method!r}")
        if inputs is None:
            inputs = {}
        elif type(inputs) is not dict and not isinstance(inputs, Mapping):
            raise InvalidArgumentError(
                f"inputs must map names to values, but it is a {type(inputs).__name__}"
            )
        message = encode(("inputs", self._method, self._kind, self._form.on_host), inputs)
        if self._options or self.deadline is not NEVER:
            frame = pb.Frame()
            try:
                self._write_options(frame.request)
            except (TypeError, ValueError, AttributeError):
                raise InvalidArgumentError(
                    "request_id, and the keys and values of metadata, must be text"
                ) from None
            message.tail = frame.SerializeToString()
            if len(message.tail) > MAX_OPTIONS:
                raise ResourceExhaustedError(
                    f"metadata and outputs are over the limit of {format_size(MAX_OPTIONS)}"
                )
        return message

    def _write_options(self, request: pb.Request) -> None:
        options = self._options
        if (remaining := self.deadline.remaining()) is not None:
            self.deadline.check()
            request.timeout = remaining
        if (request_id := options.get("request_id")) is not None:
            request.id = request_id
        if metadata := options.get("metadata"):
            request.metadata.update(metadata)
        if (outputs := options.get("outputs")) is not None:
            if isinstance(outputs, str | bytes) or not isinstance(outputs, Iterable):
                raise InvalidArgumentError("outputs must be a list of names")
            options["outputs"] = outputs = list(outputs)  # A retry reads it again.
            request.outputs.SetInParent()
            for key in outputs:
                write_key(request.outputs.items.add(), plain_key(key))

    def receive(self) -> Any:
        """The next value, or END. `link` is None afterwards if that was the last response."""
        link = self.link
        if link is None:
            return END
        try:
            head = link.recv(self.deadline)
            if head.error is None:
                if head.root == "result":
                    value = link.recv_value(head, self._form, _BUDGET, self.deadline)
                elif head.last and self._kind:
                    value = END
                else:
                    raise InvalidArgumentError("the server sent a frame with no result in it")
                if head.last:
                    self.end(not link.two_way)
                return value
        except BaseException as error:
            self._fail(error, link.may_have_arrived)
            raise
        refusal = errors.from_wire(head.error)
        refusal.from_call = True
        going_away = isinstance(refusal, UnavailableError) and not refusal.may_have_run
        self.end(reusable=not link.two_way, retire=going_away)
        try:
            raise refusal
        finally:
            del refusal  # Or its traceback would keep this frame, and the inputs, in a cycle.

    def _fail(self, error: BaseException, may_have_run: bool) -> None:
        in_flight = self._lane is not None
        self.end(reusable=False, retire=isinstance(error, UnavailableError))
        if isinstance(error, Error):
            error.may_have_run, error.from_call = may_have_run, True
            if in_flight and self._endpoint.closed:
                raise CancelledError("the client was closed", may_have_run=may_have_run) from None
            if isinstance(error, UnavailableError | errors.DeadlineExceededError) and in_flight:
                address = self._endpoint.settings.address
                error.args = (f"calling {places.quote(self._method)} on {address}: {error}",)

    def end(self, reusable: bool = False, retire: bool = False) -> None:
        """Give up the link. Unless it is reusable, that cancels the call."""
        link, self.link = self.link, None
        if self._lane is not None:
            if retire:
                self._lane.retire()
            if link is not None:
                self._lane.give(link, reusable)
