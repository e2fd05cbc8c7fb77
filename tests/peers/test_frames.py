"""Frames and handshakes that break the protocol."""

import socket
from unittest import mock

import numpy as np
import pytest
import tensorwire as tw
from tensorwire.protos import tensorwire_pb2 as pb
from tensorwire.server.dispatch import Dispatch
from tensorwire.transport.deadline import NEVER
from tensorwire.transport.links.handshake import Handshake
from tensorwire.transport.message import Message, Part

from ..harness import KiB, echo
from .rogue import refusal, tensor


def too_deep():
    value = pb.Value()
    for _ in range(40):
        value = pb.Value(list=pb.Values(items=[value]))
    value.name = "value"
    return value


def twice(**fields):
    return pb.Value(name="value", list=pb.Values(items=[tensor(**fields)] * 2))


BAD_VALUES = {
    "negative dimension": tensor(shape=[-1]),
    "overflows": tensor(shape=[2**62, 4]),
    "shape .* overflows": tensor(shape=[0, 2**62, 2**62]),
    "rank 65": tensor(shape=[1] * 65, data=b"1234"),
    "needs 8 bytes, but 4 came": tensor(shape=[2], data=b"1234"),
    "needs 4 bytes, but 5 came": tensor(data=b"12345"),
    "names part 9": tensor(part=9),
    "at offset 65536, but its part has 65536": tensor(part=1, offset=64 * KiB),
    "overlaps": twice(part=1, shape=[100]),
    "cannot convert wire type 99": tensor(dtype=99),
    "too few for 1000000000 strings": tensor(dtype=pb.DTYPE_TEXT, shape=[10**9], part=1, size=8),
    "the strings need": tensor(dtype=pb.DTYPE_BYTES, part=1, size=9),
    "not UTF-8": pb.Value(name="value", long_text=pb.Tensor(shape=[9], part=1)),
    "has no key": pb.Value(name="value", mapping=pb.Values(items=[pb.Value()])),
    "repeated": pb.Value(name="value", mapping=pb.Values(items=[pb.Value(index=1)] * 2)),
    "nesting": too_deep(),
}


def with_one_part(**kind):
    data = np.full(64 * KiB, 255, np.uint8)
    head = pb.Frame(parts=[pb.Part(size=len(data))], **kind).SerializeToString()
    return Message(head, parts=[Part(len(data), [(0, data)])], nbytes=len(data))


def request(value, *sizes):
    parts = [pb.Part(size=size) for size in sizes]
    frame = pb.Frame(request=pb.Request(method="echo", inputs=[value]), parts=parts)
    return frame.SerializeToString()


@pytest.mark.parametrize("fault", BAD_VALUES)
def test_a_bad_request_is_refused_at_its_place(client, fault):
    message = with_one_part(request=pb.Request(method="echo", inputs=[BAD_VALUES[fault]]))
    with pytest.raises(tw.Error, match=rf'^inputs\["value"\].*{fault}'):
        raise refusal(client, lambda link: link.send(message, NEVER))


def test_a_bad_response_is_refused_at_its_place(lane):
    with tw.Server(":0") as server, tw.connect(server.address, lane=lane) as client:
        server.method(lambda value: value, name="echo")
        for fault, value in BAD_VALUES.items():
            message = with_one_part(response=pb.Response(outputs=value, last=True))
            with (
                mock.patch.object(Dispatch, "encode", return_value=message),
                pytest.raises(tw.Error, match=f"^result.*{fault}"),
            ):
                echo(client, 1)
            assert echo(client, 2) == 2


@pytest.mark.parametrize(
    ("head", "fault"),
    [
        (b"\xff\xff\xff", "does not parse"),
        (pb.Frame(response=pb.Response()).SerializeToString(), "request"),
        (request(tensor(part=0)), "needs 4 inline bytes, but 0 came"),
        (request(tensor(data=b"1234"), 5), "a part that no tensor is in"),
        (request(tensor(part=1, shape=[2**48]), 2**50), "no room for .* max_memory"),
    ],
    ids=lambda value: "",
)
def test_a_bad_frame_is_refused(client, head, fault):
    with pytest.raises(tw.Error, match=fault):
        raise refusal(client, lambda link: link.send(Message(head), NEVER))


def test_a_socket_needs_the_secret_of_the_set_up(server):
    with tw.connect(server.address, lane="shm") as client:
        offer = client._endpoint.lane(NEVER).setup.offer
    with socket.socket(socket.AF_UNIX) as sock:
        sock.connect(f"\0{offer.lanes[0].socket_name}")
        sock.setblocking(False)
        forged = pb.ConnectResponse(ticket=offer.ticket, secret=b"guess")
        with (
            mock.patch.object(Handshake, "_verify", autospec=True) as verify,
            pytest.raises(tw.UnavailableError, match="lost"),
        ):
            Handshake(sock, "shm", NEVER).dial(forged)
    # The other direction: this client would not have believed that server either.
    with pytest.raises(tw.UnauthenticatedError):
        Handshake._verify(*verify.call_args.args)


@pytest.mark.parametrize("result", [None, "text", [1], {"key": "k", "version": "1"}])
def test_a_server_that_gets_built_in_results_wrong_causes_clear_errors(result):
    server = tw.Server(":0")
    for name in ("describe", "stats", "keys", "inspect", "next_change", "put_packed"):
        server._service.find(f"tensorwire.{name}").function = lambda **_: result
    with server, tw.connect(server.address) as client:
        calls = [lambda: client.put("k", 1)]
        if result is not None:  # To a watch, that means that nothing has changed.
            calls.append(lambda: next(client.watch("k")))
        if type(result) is not dict:
            calls += client.describe, client.stats, client.keys, lambda: client.inspect("k")
        for call in calls:
            with pytest.raises(tw.InvalidArgumentError, match=r"the server sent \w+ where"):
                call()
