"""Frames as gRPC messages, for both ends of an RPC."""

from collections.abc import Iterator

from google.protobuf.message import DecodeError

from ...protos import tensorwire_pb2 as pb
from ..deadline import Deadline
from ..errors import InvalidArgumentError
from ..limits import MAX_HEADER, MiB
from ..message import CHUNK, Message
from .link import Link

SERVICE = pb.DESCRIPTOR.services_by_name["TensorwireService"].full_name
ONE_FRAME = 3 * MiB  # A body up to this size is not cut into chunks.

OPTIONS: list[tuple[str, int | str]] = [
    ("grpc.max_receive_message_length", MAX_HEADER + ONE_FRAME + 16),
    ("grpc.http2.max_frame_size", 4 * MiB),
    ("grpc.http2.lookahead_bytes", 4 * MiB),
]

# Protobuf would copy `body` twice more on each side. So we write that field first and by hand,
# with its length padded to a fixed width, which every parser accepts.
_BODY_TAG = pb.Frame.BODY_FIELD_NUMBER << 3 | 2


def _body_prefix(size: int) -> bytes:
    low = (size >> shift & 0x7F | 0x80 for shift in (0, 7, 14))
    return bytes((_BODY_TAG, *low, size >> 21))


def _split(data: bytes) -> tuple[memoryview, bytes | memoryview]:
    """A message's body, and the rest of it."""
    if len(data) > 5 and data[0] == _BODY_TAG:
        size = data[1] & 0x7F | (data[2] & 0x7F) << 7 | (data[3] & 0x7F) << 14 | data[4] << 21
        if data[4] < 0x80 and data[:5] == _body_prefix(size) and 5 + size <= len(data):
            return memoryview(data)[5 : 5 + size], data[5 + size :]
    return _NOTHING, data


_NOTHING = memoryview(b"")


class GrpcLink(Link):
    lane = "grpc"

    def __init__(self) -> None:
        super().__init__()
        self._chunk = _NOTHING

    def _next_message(self, deadline: Deadline) -> bytes:
        raise NotImplementedError

    def split(self, message: Message) -> Iterator[bytes]:
        """The gRPC messages that carry `message`."""
        self.stage(message)
        header, body = message.header, message.body
        if message.tail is None or body is None:
            yield header
            return
        header += message.tail.SerializeToString()
        limit = ONE_FRAME if body.remaining <= ONE_FRAME else CHUNK
        try:
            while body.remaining:
                with body.lock:
                    views = body.peek(limit)
                    size = sum(map(len, views))
                    data = b"".join([_body_prefix(size), *views, header])
                    body.consume(size)
                header = b""
                yield data
        finally:
            body.finish()

    def recv(self, deadline: Deadline) -> pb.Frame:
        frame = super().recv(deadline)
        if not self._chunk and (body := frame.body):
            self._chunk = memoryview(body)
        return frame

    def _read_header(self, deadline: Deadline) -> bytes | memoryview:
        if self._chunk:
            raise InvalidArgumentError("a frame has more bytes of body than its parts need")
        self._chunk, header = _split(self._next_message(deadline))
        return header

    def _read_into(self, target: memoryview, deadline: Deadline) -> None:
        done = 0
        while done < len(target):
            if not self._chunk:
                self._chunk = self._next_chunk(deadline)
            count = min(len(self._chunk), len(target) - done)
            target[done : done + count] = self._chunk[:count]
            self._chunk = self._chunk[count:] or _NOTHING
            self._owed -= count
            done += count

    def _next_chunk(self, deadline: Deadline) -> memoryview:
        chunk, rest = _split(self._next_message(deadline))
        try:
            frame = pb.Frame.FromString(rest)
        except DecodeError:
            raise InvalidArgumentError("the peer sent a chunk that does not parse") from None
        if frame.WhichOneof("kind") or not (chunk := chunk or memoryview(frame.body)):
            raise InvalidArgumentError(f"the body of a frame is {self._owed} bytes short")
        return chunk
