"""One call from the server's side, whichever front it came through."""

import contextvars
import logging
import math
import traceback
from collections.abc import Callable, Generator, Mapping
from typing import Any

from ..protos import tensorwire_pb2 as pb
from ..transport import errors, places
from ..transport.deadline import CURRENT, Deadline
from ..transport.encode import encode
from ..transport.errors import Error, InvalidArgumentError, NotFoundError, RemoteError
from ..transport.form import Form
from ..transport.head import Head
from ..transport.links.link import Link
from ..transport.message import Message
from .context import Context, wanted_outputs
from .method import Method
from .service import Service

_log = logging.getLogger("tensorwire")
_NO_OPTIONS = pb.Request()


class Dispatch:
    """The front sends each of `replies`, and closes that generator if it cannot.

    A front with another encoding overrides `read_inputs`, `encode` and `encode_error`.
    """

    def __init__(self, service: Service, link: Link, head: Head, peer: str) -> None:
        self.service = service
        self.link = link
        self.head = head
        self.peer = peer
        # The fields that vary from call to call: id, timeout, outputs, metadata and trace.
        self.options = _NO_OPTIONS if link.tail is None else link.tail.request
        self.deadline = Deadline(math.inf, link.hung_up)
        self._entered = False
        # Each call has its own context variables, which last across a generator's yields.
        self._scope = contextvars.Context()

    def replies(self) -> Generator[Message, None, None]:
        calls = self.service.calls
        calls.add(self)
        try:
            try:
                reply = self._run()
            except Error as error:
                self.link.discard()
                error.may_have_run = self._entered
                reply = self.encode_error(error)
            yield reply
        finally:
            calls.discard(self)

    def _run(self) -> Message:
        request = self.options
        if timeout := request.timeout:
            self.deadline = self.deadline.within(timeout)
        method = self.service.find(self.head.method)
        inputs = self.read_inputs(method.form)
        method.check(inputs)
        if method.context_name is not None:
            inputs[method.context_name] = Context(request, self.deadline, self.link.lane, self.peer)
        if timeout:
            self.deadline.check()
        self._scope.run(CURRENT.set, self.deadline)
        method.gate.enter(self.deadline)
        self._entered = True
        reply = None
        try:
            reply = self._pack(self._enter(method, method.function, inputs), last=True)
            return reply
        finally:
            method.gate.leave(reply)

    def _enter(self, method: Method, function: Callable[..., Any], inputs: dict[str, Any]) -> Any:
        """Run some of the handler's code."""
        try:
            return self._scope.run(function, **inputs)
        except BaseException as error:
            if isinstance(error, Error) and not error.from_call:
                raise
            lines = "".join(traceback.format_exception(error)).splitlines()
            _log.error("%s failed\n%s", method.name, "\n".join(map(errors.printable, lines)))
            raise RemoteError.of(error) from None

    def _pack(self, result: Any, last: bool) -> Message:
        if self.options is not _NO_OPTIONS and (keys := wanted_outputs(self.options)) is not None:
            result = _select(result, keys)
        try:
            reply = self.encode(result, last)
            self.link.stage(reply, self.deadline, self.head.on_host)
        except (errors.ResourceExhaustedError, errors.CancelledError, errors.DeadlineExceededError):
            raise
        except Exception as error:
            _log.error("%s returned what cannot be sent: %s", self.head.method, error)
            raise RemoteError.of(error) from None
        return reply

    def read_inputs(self, form: Form) -> dict[str, Any]:
        inputs: dict[str, Any] = self.link.recv_value(
            self.head, form, self.service.budget, self.deadline
        )
        return inputs

    def encode(self, result: Any, last: bool) -> Message:
        reply = encode(("result", last), result)
        if self.options is not _NO_OPTIONS and (request_id := self.options.id):
            reply.tail = pb.Frame(response=pb.Response(id=request_id)).SerializeToString()
        return reply

    def encode_error(self, error: Error) -> Message:
        return failure(error, self.options.id)


def failure(error: Error, request_id: str = "") -> Message:
    response = pb.Response(id=request_id, error=errors.to_wire(error), last=True)
    return Message(pb.Frame(response=response).SerializeToString())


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
