"""What a call sends: its inputs and its options."""

import copy
import struct
from collections.abc import Iterable, Mapping
from typing import Any, TypedDict

from ..protos import tensorwire_pb2 as pb
from ..transport import errors, tracing
from ..transport.deadline import CURRENT
from ..transport.device import DeviceLike
from ..transport.encode import encode, plain_key
from ..transport.errors import Error, InvalidArgumentError, ResourceExhaustedError
from ..transport.form import Form
from ..transport.keywords import check_keywords
from ..transport.limits import MAX_OPTIONS, MiB, format_size
from ..transport.live import TRACKING, where
from ..transport.message import Message, Part
from ..transport.outline import write_key
from ..transport.shortage import no_memory
from ..transport.targets import Targets

_NOT_IN_TAIL = {"framework", "device", "into", "timeout"}
# A tail with only a timeout. Protobuf merges it with the other, and takes longer to write it.
_TIMEOUT = struct.Struct("<3sd")
_TIMEOUT_START = pb.Frame(request=pb.Request(timeout=1)).SerializeToString()[:-8]
_LARGEST_SPARE = 64 * MiB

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


class Request:
    """Making one takes the inputs apart, on the caller's thread, without I/O."""

    _span: tracing.Span | None = None
    _tail: pb.Frame | None = None
    _is_spare = False

    def __init__(
        self, form: Form, kind: pb.CallKind, method: str, inputs: Inputs, options: Options
    ) -> None:
        self._method = method
        self._kind = kind
        self.form = form
        self.deadline = CURRENT.get()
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
