"""One call from the server's side, whichever front it came through."""

import contextvars
import logging
import traceback
from collections.abc import Callable, Generator, Mapping
from typing import Any

from ..protos import tensorwire_pb2 as pb
from ..transport import errors, places
from ..transport.deadline import CURRENT, Deadline
from ..transport.decode import Decoder
from ..transport.encode import Encoder
from ..transport.errors import Error, InvalidArgumentError, NotFoundError, RemoteError
from ..transport.form import Form
from ..transport.links.link import Link
from ..transport.message import Message
from .context import Context, wanted_outputs
from .method import Method
from .service import Service

_log = logging.getLogger("tensorwire")


class Dispatch:
    """The front sends each of `replies`, and closes that generator if it cannot.

    A front with another encoding overrides `read_inputs`, `encode` and `encode_error`.
    """

    def __init__(self, service: Service, link: Link, request: pb.Request, peer: str) -> None:
        self.service = service
        self.link = link
        self.request = request
        self.peer = peer
        self.deadline = Deadline(is_cancelled=link.hung_up)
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
        request = self.request
        if timeout := request.timeout:
            self.deadline = self.deadline.within(timeout)
        method = self.service.find(request.method)
        inputs = self.read_inputs(method.form)
        method.check(inputs)
        if method.context_name is not None:
            inputs[method.context_name] = Context(request, self.deadline, self.link.lane, self.peer)
        if timeout:
            self.deadline.check()
        self._scope.run(CURRENT.set, self.deadline)
        method.gate.enter(self.deadline)
        self._entered = True
        unsent = None
        try:
            reply = self._pack(self._enter(method, method.function, inputs), last=True)
            unsent = reply.body
            return reply
        finally:
            method.gate.leave(unsent)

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
        if self.request.HasField("outputs"):
            result = _select(result, wanted_outputs(self.request) or [])
        try:
            reply = self.encode(result, last)
            self.link.stage(reply)
        except errors.ResourceExhaustedError:
            raise
        except Exception as error:
            _log.error("%s returned what cannot be sent: %s", self.request.method, error)
            raise RemoteError.of(error) from None
        return reply

    def read_inputs(self, form: Form) -> dict[str, Any]:
        parts = self.link.recv_parts(self.service.budget, self.deadline)
        return Decoder(parts, form).read_items(self.request.inputs, "inputs")

    def encode(self, result: Any, last: bool) -> Message:
        frame = pb.Frame()
        response = frame.response
        if request_id := self.request.id:
            response.id = request_id
        response.last = last
        encoder = Encoder()
        encoder.write(response.outputs, result, "result")
        return encoder.finish(frame)

    def encode_error(self, error: Error) -> Message:
        return failure(error, self.request.id)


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
