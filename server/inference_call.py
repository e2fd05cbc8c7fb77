"""One inference request of the Open Inference Protocol, as a call of a method."""

import functools
import json
from collections.abc import Mapping
from typing import Any

import numpy as np

from ..protos import inference_pb2 as oip
from ..protos import tensorwire_pb2 as pb
from ..transport import inference_wire as wire
from ..transport import places
from ..transport.dtypes import TEXT
from ..transport.encode import encode
from ..transport.errors import (
    Error,
    InvalidArgumentError,
    NotFoundError,
    UnsupportedError,
    summary,
    to_wire,
)
from ..transport.form import Form
from ..transport.head import Head
from ..transport.inference_tensors import (
    TranslatingLink,
    cannot_carry,
    leaves,
    read_parameters,
    read_tensors,
    write_tensor,
)
from ..transport.limits import MAX_OPTIONS, check_tensor_count, format_size
from ..transport.message import Message
from .dispatch import Dispatch
from .grpc_front import RpcLink, from_rpc
from .method import Method
from .service import Service

MODEL_VERSION = "1"
NO_REGIONS = (
    "this server takes no shared memory by name: call it with tensorwire.connect(), "
    "which shares memory by itself on one host"
)

_BARE = "output"  # The name of a result that is not a mapping.
_HINTS = frozenset(("binary_data", "binary_data_size", "content_type"))  # They change no data.
_SCALARS = ((bool, np.bool_), (int, np.int64), (float, np.float64), (str | bytes, object))


def check_version(name: str, version: str) -> None:
    if version not in ("", MODEL_VERSION):
        raise NotFoundError(f"{places.quote(name)} has only version {MODEL_VERSION}")


class _Link(TranslatingLink, RpcLink):
    pass


@functools.lru_cache(256)
def _head(method: str, streamed: bool) -> Head:
    kind = pb.CALL_KIND_STREAM if streamed else pb.CALL_KIND_UNSPECIFIED
    return Head(pb.Frame(request=pb.Request(method=method, kind=kind)))


class InferenceCall(Dispatch):
    """Each of its replies is a serialized response, or empty if there is nothing to send."""

    error: Error | None = None
    _wants_empty_final = False

    def __init__(self, service: Service, data: bytes, context: Any, streamed: bool) -> None:
        self._request, self._raw = wire.cut(oip.ModelInferRequest, wire.RAW_INPUTS, data)
        self._streamed = streamed
        self._source = _Link(iter(()), context)
        name = self._request.model_name
        head = (_head if len(name) < 256 else _head.__wrapped__)(name, streamed)
        super().__init__(service, self._source, head, context.peer())
        from_rpc(self, context)

    def read_inputs(self, form: Form) -> dict[str, Any]:
        request, method = self._request, self.method
        assert method is not None
        check_version(method.name, request.model_version)
        check_tensor_count(max(len(request.inputs), len(request.outputs)))
        if len(request.parameters) > MAX_OPTIONS // 4:  # None takes fewer bytes than that.
            raise _too_many_options()
        tensors, outputs = request.inputs[:], request.outputs[:]
        named: list[oip.InferTensor | oip.RequestedOutput] = [*tensors, *outputs]
        for tensor in named:
            if tensor.parameters:
                _refuse_parameters(tensor.name, tensor.parameters.keys() - _HINTS)
        text = [name for name, spec in method.input_specs.items() if spec.dtype is TEXT]
        inputs = read_tensors(tensors, self._raw, "inputs", text)
        self.options = pb.Request(id=request.id)
        for output in outputs:
            self.options.outputs.items.add(name=output.name)
        if request.parameters:
            self._take_parameters(method, inputs)
        if self.options.ByteSize() > MAX_OPTIONS:
            raise _too_many_options()
        message = encode(("inputs", "", pb.CALL_KIND_UNSPECIFIED, False), inputs)
        received: dict[str, Any] = self._read(self._source.load(message), form)
        return received

    def _take_parameters(self, method: Method, inputs: dict[str, Any]) -> None:
        """One that the handler names is an argument. The others are its metadata."""
        for name, value in read_parameters(self._request.parameters).items():
            if name == wire.WANTS_EMPTY_FINAL:
                self._wants_empty_final = bool(value)
            elif name == "timeout" and type(value) is int:
                self.limit(value / 1e6 or None)
            elif name not in method.inputs:
                self.options.metadata[name] = value if type(value) is str else json.dumps(value)
            elif name in inputs:
                raise InvalidArgumentError(f"{places.quote(name)} is an input and a parameter")
            else:
                inputs[name] = value

    def _pack(self, result: Any, last: bool) -> Message:
        if type(result) is not dict and not isinstance(result, Mapping):
            assert self.method is not None
            specs = self.method.output_specs
            if len(specs) <= 1:
                result = {} if result is None else {next(iter(specs), _BARE): result}
        return super()._pack(result, last)

    def encode(self, result: Any, last: bool) -> Message:
        message = encode(("result", last), {key: _as_tensor(key, result[key]) for key in result})
        response = self._response(last)
        raw: list[wire.Buffer] = []
        for leaf, data in leaves(message):
            raw += write_tensor(response.outputs, wire.RAW_OUTPUTS, leaf, data, "result")
        return self._reply(response, raw, message.nbytes)

    def encode_end(self) -> Message:
        return self._reply(self._response(True), []) if self._wants_empty_final else Message(b"")

    def encode_error(self, error: Error) -> Message:
        method = self.method
        if method is not None and self.head.call_kind not in method.call_kinds:
            error = UnsupportedError(
                f"{method.name} streams its results: call it with ModelStreamInfer"
                if method.verb == "stream"
                else f"{method.name} is a two-way method: call it with tensorwire.connect()"
            )
        self.error = summary(error)
        return Message(stream_error(error, self._response(True)))

    def _response(self, last: bool) -> oip.ModelInferResponse:
        request = self._request
        response = oip.ModelInferResponse(
            model_name=request.model_name, model_version=MODEL_VERSION, id=request.id
        )
        if self._streamed:
            response.parameters[wire.FINAL].bool_param = last
        return response

    def _reply(
        self, response: oip.ModelInferResponse, raw: list[wire.Buffer], nbytes: int = 0
    ) -> Message:
        pieces = [response.SerializeToString(), *raw]
        data = wire.join(wire.field(wire.STREAMED, pieces) if self._streamed else pieces)
        return Message(data, nbytes=nbytes)


def stream_error(error: Error, response: oip.ModelInferResponse | None = None) -> bytes:
    text = to_wire(error).message or type(error).__name__  # With no text it would be a success.
    reply = oip.ModelStreamInferResponse(error_message=text, infer_response=response)
    return reply.SerializeToString()


def _too_many_options() -> Error:
    return InvalidArgumentError(
        f"the id, parameters and outputs are over the limit of {format_size(MAX_OPTIONS)}"
    )


def _refuse_parameters(tensor: str, names: set[str]) -> None:
    if "shared_memory_region" in names:
        raise UnsupportedError(NO_REGIONS)
    if names:
        raise UnsupportedError(
            f"the parameter {places.quote(min(names))} of {places.quote(tensor)} is not supported"
        )


def _as_tensor(key: Any, value: Any) -> Any:
    """A number or a string becomes a tensor with no dimensions."""
    if type(key) is str and type(value) is np.ndarray:
        return value
    place = f"result[{places.quote(key)}]"
    if not isinstance(key, str):
        raise cannot_carry(f"{place}, whose key is not text")
    if value is None or isinstance(value, Mapping | list | tuple):
        advice = "return one flat mapping of tensors, numbers and strings"
        raise cannot_carry(f"{place}, a {type(value).__name__}", advice)
    if isinstance(value, int) and not -(1 << 63) <= value < 1 << 63:
        raise cannot_carry(f"{place}, an integer beyond int64")
    for kind, dtype in _SCALARS:
        if isinstance(value, kind):
            return np.array(value, dtype)
    return value
