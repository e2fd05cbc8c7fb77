"""The grpc lane to a server that speaks only the Open Inference Protocol, such as Triton."""

from typing import Any

from ...protos import inference_pb2 as oip
from ...protos import tensorwire_pb2 as pb
from ...transport import builtin, places
from ...transport import inference_wire as wire
from ...transport.deadline import Deadline
from ...transport.encode import encode
from ...transport.errors import (
    InvalidArgumentError,
    NotFoundError,
    RemoteError,
    UnsupportedError,
    printable,
)
from ...transport.head import Head, parse_frame
from ...transport.inference_tensors import (
    TranslatingLink,
    cannot_carry,
    leaves,
    read_parameters,
    read_tensors,
    write_tensor,
)
from ...transport.links.link import Link
from ...transport.message import Message
from ...transport.spelled import spelled_frame
from ...transport.workers import shielded
from ..inference_models import describe
from .grpc import GrpcLane, RpcLink

_PARAMETERS = {
    "boolean": "bool_param",
    "integer": "int64_param",
    "real": "double_param",
    "text": "string_param",
}
# What Triton adds to responses for its own purposes.
_BOOKKEEPING = (wire.FINAL, "sequence_id", "sequence_start", "sequence_end")
_END = Head(pb.Frame(response=pb.Response(last=True)))


class InferenceLane(GrpcLane):
    def _open(self, deadline: Deadline) -> Link:
        return _InferenceLink(self.setup.channel)


class _InferenceLink(TranslatingLink, RpcLink):
    _streamed = _describing = False
    _wanted: set[str] | None = None

    def send(self, message: Message, deadline: Deadline) -> None:
        call, options = spelled_frame(message).request, parse_frame(message.tail).request
        if call.method == builtin.DESCRIBE:
            self._describing = True
            return
        if call.method.startswith(builtin.PREFIX) or self.two_way:
            feature = call.method if call.method.startswith(builtin.PREFIX) else "duplex"
            raise UnsupportedError(
                f"{feature} needs a tensorwire server, and this one speaks only the Open "
                "Inference Protocol: call, stream and describe work"
            )
        self._streamed = call.kind == pb.CALL_KIND_STREAM
        if options.HasField("outputs"):
            self._wanted = {_name(node, "outputs") for node in options.outputs.items}
        data = _request(call, options, message)
        path = f"/{wire.SERVICE}/{'ModelStreamInfer' if self._streamed else 'ModelInfer'}"
        headers = [(field.name, text) for field, text in options.trace.ListFields()]
        self._ask(path, data, deadline, [*headers, (wire.ERRORS_END_STREAM, "true")])

    def _is_whole_reply(self, data: bytes) -> bool:
        return not self._streamed

    def recv(self, deadline: Deadline) -> Head:
        if self._describing:
            return self.load(encode(("result", True), shielded(describe, self._channel, deadline)))
        if not self._streamed:
            return self.load(
                encode(("result", True), self._result(self._next_message(deadline))[0])
            )
        # The request was the stream's only one, so the end of the RPC is the end of its results.
        while (data := self._next_or_end(deadline)) is not None:
            failure, response = wire.unwrap(data)
            if failure:
                raise RemoteError(printable(failure))
            result, final = self._result(response)
            if result or not final:
                return self.load(encode(("result", False), result))
        self._finished = True
        return _END

    def _result(self, data: wire.Buffer) -> tuple[dict[str, Any], bool]:
        """The outputs and the parameters, and whether the response says that it is the last."""
        response, raw = wire.cut(oip.ModelInferResponse, wire.RAW_OUTPUTS, data)
        result = read_tensors(response.outputs, raw, "result")
        parameters = read_parameters(response.parameters)
        for name, value in parameters.items():
            if name in result:
                raise InvalidArgumentError(f"{places.quote(name)} is an output and a parameter")
            if name not in _BOOKKEEPING:
                result[name] = value
        if self._wanted is not None:
            # A streaming model may spread its outputs over its responses.
            if not self._streamed and (missing := self._wanted - result.keys()):
                raise NotFoundError(f"there is no output {places.quote(min(missing))}")
            result = {name: result[name] for name in result if name in self._wanted}
        return result, bool(parameters.get(wire.FINAL))


def _request(call: pb.Request, options: pb.Request, message: Message) -> bytes:
    """Tensors become inputs. Numbers, text and metadata become parameters."""
    request = oip.ModelInferRequest(model_name=call.method, id=options.id)
    for node in options.outputs.items:
        request.outputs.add(name=node.name)
    for name, text in options.metadata.items():
        request.parameters[name].string_param = text
    for node in call.inputs:
        name, kind = _name(node, "inputs"), node.WhichOneof("kind")
        if name in options.metadata and kind != "tensor":
            raise InvalidArgumentError(f"{places.quote(name)} is both an input and metadata")
        if kind in _PARAMETERS:
            setattr(request.parameters[name], _PARAMETERS[kind], getattr(node, kind))
        elif kind not in ("tensor", "long_text"):
            advice = "an input is a tensor, a bool, a 64-bit int, a float or a str"
            raise cannot_carry(f"inputs[{places.quote(name)}]", advice)
    raw: list[wire.Buffer] = []
    for leaf, data in leaves(message):
        if leaf.kind == "tensor":
            raw += write_tensor(request.inputs, wire.RAW_INPUTS, leaf, data, "inputs")
        else:
            request.parameters[str(leaf.path[0])].string_param = b"".join(data).decode()
    return wire.join([request.SerializeToString(), *raw])


def _name(node: pb.Value, root: str) -> str:
    if not node.HasField("name"):
        raise cannot_carry(f"{root}[{node.index}], whose key is not text")
    return node.name
