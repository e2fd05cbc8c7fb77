"""Frames on a socket and over gRPC, as a client and a server read them, and the Call RPC."""

import contextlib
from dataclasses import dataclass

import numpy as np
import tensorwire as tw
from tensorwire.protos import tensorwire_pb2 as pb
from tensorwire.server.grpc_front import GrpcFront
from tensorwire.transport.encode import encode, encode_by_item
from tensorwire.transport.errors import to_wire
from tensorwire.transport.form import Form
from tensorwire.transport.links.tcp import TcpLink
from tensorwire.transport.spelled import spell_out, spelled_frame
from tensorwire.transport.targets import Targets

from . import methods, wire
from .mutation import serialized
from .oracle import check_value

_SERVICE = methods.service()
_HANDLERS = GrpcFront(_SERVICE, list).handlers
_INTO = {"x": np.empty_like(wire.LARGE), "y": np.empty((3, 2), np.float32).T}


@dataclass
class Frames:
    frames: list[wire.Frame]
    route: int
    times: int = 1  # Heads are remembered from their second time on.

    def run(self):
        frames = self.frames * (1 + (self.times - 1) % 3)
        if self.route % 5 < 3:
            stream = b"".join(frame.on_socket() for frame in frames)
            _read_socket(stream, self.route % 5)
        else:
            messages = [message for frame in frames for message in frame.on_grpc()]
            Messages(messages, self.route % 5 == 3).run()


@dataclass
class Stream:
    """The bytes of a socket, with lengths that may be wrong too."""

    data: bytes

    def run(self):
        _read_socket(self.data, 0)


@dataclass
class Messages:
    messages: list[bytes]
    served: bool

    def run(self):
        if self.served:
            replies = _HANDLERS["Exchange"].stream_stream(iter(self.messages), wire.RpcContext())
            budget = wire.receive_all(wire.Messages(list(replies)), Form(), check_value)
        else:
            budget = wire.receive_all(wire.Messages(self.messages), Form(), check_value)
        assert budget.held() == 0


@dataclass
class PlainCall:
    request: pb.Request

    def run(self):
        with contextlib.suppress(wire.AbortedError):
            reply = _HANDLERS["Call"].unary_unary(serialized(self.request), wire.RpcContext())
            assert pb.Response.FromString(reply).HasField("outputs")


def _read_socket(stream, form):
    form, check = (
        (Form(), check_value),
        (Form("tensor", "cpu"), lambda value: encode(("item",), value)),
        (Form(into=Targets(_INTO)), lambda value: encode(("item",), value)),
    )[form]
    with wire.socket_pair() as (ours, theirs):
        wire.finish(theirs, stream)
        assert wire.receive_all(TcpLink(ours), form, check).held() == 0


def _frames(root, value, compact=True, **tail):
    message = encode(root, value) if compact else spell_out(encode_by_item(root, value))
    message.tail = serialized(pb.Frame(**tail))
    return list(wire.Frame.all_in(wire.on_socket(message)))


def seeds():
    options = pb.Request(id="a", timeout=60, metadata={"k": "v"})
    options.outputs.items.add(name="x")
    options.trace.traceparent = f"00-{'1' * 32}-{'2' * 16}-01"
    options.trace.tracestate = options.trace.baggage = "k=v"
    result, call = ("result", True), ("inputs", "echo", pb.CALL_KIND_UNSPECIFIED, False)
    steps = []
    for value in wire.values():
        steps += [Frames(_frames(result, value), route, 3) for route in (0, 1, 2, 4)]
        steps += [Frames(_frames(call, value, compact), 3) for compact in (True, False)]
        steps.append(Frames(_frames(result, value, compact=False), 0, 3))
        steps.append(Stream(wire.on_socket(encode(result, value))[:2000]))
        steps.append(Messages([data[:2000] for data in wire.split(encode(call, value))], True))
        request = spelled_frame(encode_by_item(call, value), own_data=True).request
        if request.ByteSize() < 2000:
            steps.append(PlainCall(request))
    value, last = {"x": wire.SMALL}, pb.Frame(item=pb.Item(last=True))
    error = pb.Frame(response=pb.Response(error=to_wire(tw.NotFoundError("no")), last=True))
    for frames in (
        _frames(call, value, request=options),
        _frames(call, value, compact=False, request=options),
        _frames(("inputs", "scale", pb.CALL_KIND_UNSPECIFIED, True), value),
        _frames(("inputs", "each", pb.CALL_KIND_STREAM, False), value),
        _frames(("inputs", "talk", pb.CALL_KIND_DUPLEX, False), {})
        + _frames(("item",), wire.LARGE)
        + [wire.Frame(wire.Head(head, []), pb.Frame(), [], b"", b"") for head in (last, error)],
    ):
        steps.append(Frames(frames, 3))
    return [[step] for step in steps]


def run(case):
    for step in case:
        step.run()
    assert (_SERVICE.budget.held(), _SERVICE.calls) == (0, set())
