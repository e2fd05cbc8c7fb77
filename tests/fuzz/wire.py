"""The other end of a link or an RPC, and values that use every part of the format."""

import contextlib
import functools
import socket
import struct
from dataclasses import dataclass

import ml_dtypes
import numpy as np
import tensorwire as tw
from tensorwire.protos import tensorwire_pb2 as pb
from tensorwire.transport import fields
from tensorwire.transport.deadline import NEVER
from tensorwire.transport.encode import encode
from tensorwire.transport.form import Form
from tensorwire.transport.links.grpc import GrpcLink
from tensorwire.transport.links.tcp import TcpLink
from tensorwire.transport.memory.budget import Budget

from ..harness import KiB, MiB
from .mutation import serialized

MAX_MEMORY = 16 * MiB
_MAX_BODY = 160 * KiB  # A socket takes this much with nobody reading.
_LENGTHS = struct.Struct("<IIII")

SMALL = np.arange(6, dtype=np.float32).reshape(2, 3)
MEDIUM = np.zeros(26 * KiB, np.uint8)
LARGE = np.zeros((128, 128), np.float32)
WORDS = np.array([["é", ""], ["bc", "d"]], object)


def values():
    return [
        {"x": SMALL},
        {"x": LARGE, "y": SMALL},
        {"a": MEDIUM, "b": MEDIUM.view(np.int16), "c": np.int64(7)},
        {"plain": [None, True, -3, 1 << 70, 0.5, "é", b"\xff"], "keys": {1: (), "": {}}},
        {"words": WORDS, "raw": np.array([b"\xff", b""], object), "long": ["é" * 300, bytes(300)]},
        {"many": np.full(4000, "", object), "empty": np.zeros((3, 0), bool)},
        {"x": SMALL.astype(ml_dtypes.bfloat16), "placed": tw.Tensor(SMALL).to("cpu")},
        {"rows": [{"id": n, "tags": ["a"] * (n % 3), "at": (0.5, 1.5)} for n in range(16)]},
        {"flags": [True] * 16, "texts": ["é"] * 600, "blobs": [b"a"] * 600},
        {"mixed": [None, 1, "a", [0.5], {"k": b""}] * 4, "pairs": {str(n): n for n in range(64)}},
        {"deep": functools.reduce(lambda inner, _: [inner], range(31), 1)},
    ]


@dataclass
class Head:
    outline: pb.Frame
    geometry: list[int]

    @classmethod
    def of(cls, data):
        frame = pb.Frame.FromString(data)
        geometry = memoryview(frame.geometry).cast("Q").tolist()
        frame.ClearField("geometry")
        return cls(frame, geometry)

    def sizes(self):
        if self.geometry:
            return self.geometry[1 : 1 + self.geometry[0]]
        return [part.size for part in getattr(self.outline, "parts", ())]

    def __bytes__(self):
        geometry = _words(self.geometry)
        start = fields.start(fields.GEOMETRY, len(geometry)) if geometry else b""
        return start + geometry + serialized(self.outline)


def _words(numbers):
    return b"".join((number % (1 << 64)).to_bytes(8, "little") for number in numbers)


@dataclass
class Frame:
    head: Head
    tail: pb.Frame
    notes: list[int]
    inline: bytes
    body: bytes  # Zeros follow, up to what the head asks for and `excess`.
    excess: int = 0

    @classmethod
    def all_in(cls, stream):
        """The frames that a real link wrote to its socket."""
        while stream:
            sections, at = [], _LENGTHS.size
            for size in _LENGTHS.unpack_from(stream):
                sections.append(stream[at : (at := at + size)])
            head, tail = Head.of(sections[0]), pb.Frame.FromString(sections[1])
            frame = cls(head, tail, memoryview(sections[2]).cast("Q").tolist(), sections[3], b"")
            body = stream[at : (at := at + len(frame.whole_body()))]
            frame.body, stream = body.rstrip(b"\0"), stream[at:]
            yield frame

    def whole_body(self):
        sizes = self.head.sizes()
        shared = sum(size for size, note in zip(sizes, self.notes, strict=False) if note)
        excess = min(self.excess, 40)  # More zeros would only be read as so many empty frames.
        size = max(0, min(sum(sizes) - shared + excess, _MAX_BODY))
        return self.body[:size].ljust(size, b"\0")

    def on_socket(self):
        sections = bytes(self.head), serialized(self.tail), _words(self.notes), self.inline
        return b"".join((_LENGTHS.pack(*map(len, sections)), *sections, self.whole_body()))

    def on_grpc(self):
        """As our client sends it if it is compact, or else as a plain one would, in two pieces."""
        body, head, tail = self.whole_body(), bytes(self.head), serialized(self.tail)
        if self.head.geometry:
            first = (fields.BODY, body[:100]), (fields.INLINE, self.inline), (fields.TAIL, tail)
            yield b"".join(fields.start(tag, len(data)) + data for tag, data in first) + head
        else:
            yield head + tail + serialized(pb.Frame(inline=self.inline, body=body[:100]))
        if body[100:]:
            yield serialized(pb.Frame(body=body[100:]))


@contextlib.contextmanager
def socket_pair(kind=socket.SOCK_STREAM):
    ours, theirs = socket.socketpair(type=kind)
    with ours, theirs:
        ours.setblocking(False)
        theirs.setblocking(False)
        yield ours, theirs


def finish(sock, stream):
    """Send as much as the socket holds, and then its end."""
    with contextlib.suppress(BrokenPipeError):  # The reader has had enough already.
        sock.send(stream)
    sock.shutdown(socket.SHUT_WR)


def on_socket(message):
    """The bytes that a real link sends."""
    with socket_pair() as (ours, theirs):
        TcpLink(ours).send(message, NEVER)
        return theirs.recv(MiB)


def split(message):
    """The gRPC messages that a real link sends."""
    return list(GrpcLink().split(message))


class Messages(GrpcLink):
    def __init__(self, messages):
        super().__init__()
        self._messages = iter(messages)

    def _next_message(self, deadline):
        if (message := next(self._messages, None)) is None:
            raise tw.UnavailableError("there are no more messages")
        return message


def carried(value):
    """The value as its receiver would get it."""
    link = Messages(split(encode(("result", True), value)))
    return link.recv_value(link.recv(NEVER), Form("numpy"), Budget(1 << 40), NEVER)


def receive_all(link, form, check):
    """Go on past a value that is refused, as a pooled link does."""
    budget = Budget(MAX_MEMORY)
    while True:
        try:
            if not (head := link.recv(NEVER)).root:
                continue
        except tw.Error:
            return budget
        try:
            value = link.recv_value(head, form, budget, NEVER)
        except tw.Error:
            continue
        check(value)


class AbortedError(Exception):
    """The RPC has ended with a status."""


class RpcContext(contextlib.ExitStack):
    """As much of grpcio's as our handlers use. Leaving it ends the RPC."""

    def __init__(self, headers=()):
        super().__init__()
        self.invocation_metadata = lambda: headers

    def abort(self, code, details):
        details.encode()
        raise AbortedError

    def cancel(self):
        raise AssertionError("the server gave the RPC up")

    def peer(self):
        return "fuzz"

    def time_remaining(self):
        return None

    def is_active(self):
        return True

    def add_callback(self, callback):
        return bool(self.callback(callback))
