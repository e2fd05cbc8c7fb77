"""The Open Inference Protocol: requests at our server, and responses at our client."""

import contextlib
from dataclasses import dataclass

import ml_dtypes
import numpy as np
import tensorwire as tw
from google.protobuf.message import DecodeError
from tensorwire.client.call import STREAM, UNARY, Call
from tensorwire.client.lanes.inference import InferenceLane
from tensorwire.client.lanes.lane import Setup
from tensorwire.client.settings import Settings
from tensorwire.protos import inference_pb2 as oip
from tensorwire.protos import tensorwire_pb2 as pb
from tensorwire.server.inference_front import InferenceFront
from tensorwire.transport import builtin, inference_wire
from tensorwire.transport.deadline import NEVER
from tensorwire.transport.errors import status
from tensorwire.transport.form import Form
from tensorwire.transport.limits import SMALL

from ..harness import eventually
from . import methods, wire
from .mutation import serialized
from .oracle import check_value

_SERVICE = methods.service()
_FRONT = InferenceFront(_SERVICE)
_HANDLERS = _FRONT.handlers
_QUESTIONS = "ServerMetadata", "RepositoryIndex", "ModelMetadata", "ModelConfig", "ModelReady"
# An unknown field, which makes a message long enough to be cut by hand.
_BALLAST = b"".join(inference_wire.field(15, [bytes(SMALL)]))


@dataclass
class Requests:
    requests: list[oip.ModelInferRequest]
    streamed: bool = False
    long: bool = False
    errors_end_it: bool = False

    def run(self):
        requests = [_BALLAST * self.long + serialized(request) for request in self.requests]
        context = wire.RpcContext([(inference_wire.ERRORS_END_STREAM, "true")] * self.errors_end_it)
        for data in requests:
            _compare_with_protobuf(data)
        with context, contextlib.suppress(wire.AbortedError):
            if self.streamed:
                for reply in _HANDLERS["ModelStreamInfer"].stream_stream(iter(requests), context):
                    oip.ModelStreamInferResponse.FromString(reply)
            else:
                for data in requests:
                    try:
                        reply = _FRONT.infer(data, context)
                    except tw.Error as error:
                        context.abort(*status(error))
                    _call("echo", {}, UNARY, [reply])  # Our own client must be able to read it.


@dataclass
class Question:
    call: int
    request: oip.ModelName

    def run(self):
        with contextlib.suppress(wire.AbortedError):
            _ask(_QUESTIONS[self.call % len(_QUESTIONS)], self.request)


@dataclass
class Responses:
    responses: list
    streamed: bool = False
    long: bool = False
    selects: bool = False

    def run(self):
        responses = [_BALLAST * self.long + serialized(response) for response in self.responses]
        options = {"outputs": ["x"]} if self.selects else {}
        with contextlib.suppress(tw.Error):
            _call("echo", {}, STREAM if self.streamed else UNARY, responses, **options)


@dataclass
class Description:
    answers: list

    def run(self):
        with contextlib.suppress(tw.Error):
            _call(builtin.DESCRIBE, {}, UNARY, list(map(serialized, self.answers)))


def _compare_with_protobuf(data):
    try:
        expected = oip.ModelInferRequest.FromString(data)
    except DecodeError:
        expected = None
    try:
        request, raw = inference_wire.cut(oip.ModelInferRequest, inference_wire.RAW_INPUTS, data)
    except tw.Error:
        assert expected is None
    else:
        request.raw_input_contents[:] = list(map(bytes, raw))
        assert request.SerializeToString(deterministic=True) == expected.SerializeToString(
            deterministic=True
        )


def _ask(call, request):
    return _HANDLERS[call].unary_unary(serialized(request), wire.RpcContext())


class _Server:
    """The route, the channel and the RPCs of a client. It gives these answers in turn."""

    attempts, has_spares, closed = 1, False, False

    def __init__(self, answers):
        self.requests = []
        self._answers = list(answers)

    def lane(self, deadline):
        offer = pb.ConnectResponse(max_memory=wire.MAX_MEMORY)
        return InferenceLane(Setup(Settings.of(":1", {}), offer, self, foreign=True), NEVER)

    def open(self, path, only, timeout, headers=()):
        self.requests.append(only)
        count = len(self._answers) if path.endswith("StreamInfer") else 1
        self._rpc, self._answers = iter(self._answers[:count]), self._answers[count:]
        return self

    def recv(self, expected=True):
        return next(self._rpc, None)

    def close(self):
        pass

    cancel = close


def _call(method, inputs, kind, answers, **options):
    """Returns the requests that were sent."""
    server = _Server(answers)
    call = Call(server, Form(), kind, method, inputs, options)
    while not call.ended:
        if type(value := call.receive()) is not object:
            check_value(value)
    return server.requests


def _request(method, inputs, **options):
    (data,) = _call(method, inputs, STREAM, [], **options)
    return oip.ModelInferRequest.FromString(data)


def _typed(datatype, **contents):
    tensor = oip.InferTensor(name="x", datatype=datatype, shape=[2], contents=contents)
    tensor.parameters["binary_data"].bool_param = True
    return oip.ModelInferRequest(model_name="echo", model_version="1", inputs=[tensor])


def seeds():
    x, flags = wire.SMALL, {"timeout": 60_000_000, inference_wire.WANTS_EMPTY_FINAL: True}
    requests = [
        _request("echo", {"x": x, "b": x.astype(ml_dtypes.bfloat16), "e": np.zeros((2, 0), "f2")}),
        _request("echo", {"x": wire.WORDS, "n": 3}, request_id="a", outputs=["x"]),
        _request("echo", {"a": wire.MEDIUM, "b": x}),
        _request("scale", {"x": x, "words": wire.WORDS, "factor": 0.5}, metadata={"k": "v"}),
        _request("each", {"x": x, **flags}),
        _request("talk", {"shared_memory_region": "a"}),
        _typed("BOOL", bool_contents=[True, False]),
        _typed("INT8", int_contents=[-128, 127]),
        _typed("UINT16", uint_contents=[0, 65535]),
        _typed("UINT64", uint64_contents=[0, 1 << 63]),
        _typed("FP32", fp32_contents=[0.5, np.inf]),
        _typed("BYTES", bytes_contents=[b"\xff", b""]),
    ]
    steps = []
    for request in requests:
        steps += [Requests([request], long=True), Requests([request] * 2, streamed=True)]
        replies = _HANDLERS["ModelStreamInfer"].stream_stream(
            iter([serialized(request)]), wire.RpcContext()
        )
        streamed = list(map(oip.ModelStreamInferResponse.FromString, replies))
        steps += [Responses(streamed, streamed=True), Responses([streamed[0].infer_response])]
    model = oip.ModelName(name="scale")
    steps += [Question(call, model) for call in range(len(_QUESTIONS))]
    answers = [getattr(oip, f"{q}Response").FromString(_ask(q, model)) for q in _QUESTIONS[:4]]
    return [[step] for step in (*steps, Description(answers))]


def run(case):
    for step in case:
        step.run()
    eventually(lambda: not _SERVICE.calls and _SERVICE.budget.held() == 0)
