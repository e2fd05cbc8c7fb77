"""Promise 7: a peer that breaks the protocol gets an error, and harms nobody else."""

import os
import socket
import struct
from array import array
from unittest import mock

import numpy as np
import pytest
import tensorwire as tw
from tensorwire.protos import tensorwire_pb2 as pb
from tensorwire.server.dispatch import Dispatch
from tensorwire.transport import errors
from tensorwire.transport.deadline import NEVER
from tensorwire.transport.links.handshake import Handshake
from tensorwire.transport.memory import memfd
from tensorwire.transport.message import Message, Part

from .harness import KiB, MiB, echo, random_bytes


def tensor(**fields):
    return pb.Value(name="value", tensor=pb.Tensor(**{"dtype": pb.DTYPE_INT32} | fields))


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


def refusal(client, send):
    """The error that the server answers `send(link)` with. The client must work afterwards."""
    lane = client._endpoint.lane(NEVER)
    link = lane.take(NEVER)
    try:
        send(link)
        error = errors.from_wire(link.recv(NEVER.within(10)).error)
    finally:
        lane.give(link, reusable=False)
    assert not error.may_have_run
    assert (echo(client, random_bytes(MiB)) == random_bytes(MiB)).all()
    return error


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


@pytest.fixture
def shm(server):
    with tw.connect(server.address, lane="shm") as client:
        echo(client, random_bytes(MiB))  # Now there is a segment 1.
        yield client


def naming_block(block):
    message = Message(request(tensor(part=1, shape=[MiB // 4]), MiB))
    message.blocks = [block]
    return lambda link: link.send(message, NEVER)


@pytest.mark.parametrize(
    ("block", "fault"),
    [
        (1 << 44 | 1 << 40, "past its segment"),
        (1 << 44 | 8, "unaligned"),
        (9 << 44, "never shared"),
    ],
)
def test_a_block_outside_the_segments_is_refused(shm, block, fault):
    assert fault in str(refusal(shm, naming_block(block)))


def test_a_segment_that_could_shrink_is_never_mapped(shm):
    fd = memfd.create(MiB)
    shm._endpoint.lane(NEVER).session.notices.send_now(fd, added=77)
    os.close(fd)
    assert "not sealed" in str(refusal(shm, naming_block(77 << 44)))


def test_reports_of_blocks_that_were_never_sent_are_harmless(shm):
    shm._endpoint.lane(NEVER).session.notices.send(freed=[1 << 44] * 3 + [5, 2**64 - 1])
    replies = [shm.call("full", {"size": MiB, "fill": fill}) for fill in range(4)]
    assert [reply.max() for reply in replies] == [0, 1, 2, 3]


@pytest.mark.parametrize(
    ("data", "fault"),
    [
        (struct.pack("<IIII", 2**31, 0, 0, 0), "over the limit of 64 MiB"),
        (struct.pack("<IIII", 0, 0, 3, 0) + array("B", [1, 2, 3]), "one block for each"),
    ],
)
def test_bad_lengths_are_refused(shm, data, fault):
    assert fault in str(refusal(shm, lambda link: link.sock.send(data)))


def test_a_socket_needs_the_secret_of_the_set_up(shm):
    offer = shm._endpoint.lane(NEVER).setup.offer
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
