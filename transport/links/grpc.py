"""Frames as gRPC messages, for both ends of an RPC."""

from collections.abc import Generator

from ...protos import tensorwire_pb2 as pb
from .. import fields
from ..deadline import NEVER, Deadline
from ..errors import InvalidArgumentError, ResourceExhaustedError
from ..grpc_forks import KEEPALIVE_TIMEOUT
from ..head import Head, parse_frame, read_head
from ..limits import MAX_HEADER, SILENCE, MiB, format_size
from ..message import CHUNK, Message
from .link import Link

SERVICE = pb.DESCRIPTOR.services_by_name["TensorwireService"].full_name
ONE_FRAME = 3 * MiB  # A body up to this size is not cut into chunks.
MAX_FRAME = MAX_HEADER + ONE_FRAME + 16

OPTIONS: list[tuple[str, int | str]] = [
    ("grpc.max_receive_message_length", MAX_FRAME),
    ("grpc.http2.max_frame_size", 4 * MiB),
    # A fixed window, as large as Linux's for TCP. One that adapts buffers tens of MiB.
    ("grpc.http2.lookahead_bytes", 4 * MiB),
    ("grpc.http2.bdp_probe", 0),
    ("grpc.keepalive_time_ms", 500 * SILENCE),
    ("grpc.keepalive_timeout_ms", KEEPALIVE_TIMEOUT),
    ("grpc.http2.ping_timeout_ms", 1000 * SILENCE),
    ("grpc.http2.max_pings_without_data", 0),
]

# grpcio copies each message through malloc. glibc maps or trims such sizes anew every time, and
# pays for the page faults, until it has once freed a larger block. This one is never touched.
bytes(8 * MiB)

_NOTHING = memoryview(b"")


def check_frame(size: int) -> None:
    """Before parsing. A server lets larger messages in, for raw contents from Triton's clients."""
    if size > MAX_FRAME:
        raise ResourceExhaustedError(
            f"a message of {format_size(size)} is over the limit of {format_size(MAX_FRAME)}"
        )


def cut_frame(data: bytes) -> tuple[Head, memoryview, memoryview, memoryview]:
    """The head of a frame's first message, and the body, inline bytes and tail before that."""
    chunk, rest = fields.cut(fields.BODY, memoryview(data))
    inline, rest = fields.cut(fields.INLINE, rest)
    tail, rest = fields.cut(fields.TAIL, rest)
    return read_head(bytes(rest)), chunk, inline, tail


class GrpcLink(Link):
    lane = "grpc"

    def __init__(self) -> None:
        super().__init__()
        self._chunk = _NOTHING

    def _next_message(self, deadline: Deadline) -> bytes:
        raise NotImplementedError

    def split(self, message: Message) -> Generator[bytes, None, None]:
        """The gRPC messages that carry `message`."""
        self.stage(message, NEVER)
        inline, head, tail, body = message.inline, message.head, message.tail, message.body
        # Protobuf would copy `body` and `inline` twice more on each side.
        pieces = [fields.start(fields.INLINE, len(inline)), inline] if inline else []
        if tail and head[0] == fields.GEOMETRY:  # Apart from its tail, a head can be recognised.
            pieces += fields.start(fields.TAIL, len(tail)), tail, head
        else:
            pieces += head, tail
        header = b"".join(pieces)
        if body is None:
            yield header
            return
        limit = ONE_FRAME if body.remaining <= ONE_FRAME else CHUNK
        try:
            while body.remaining:
                with body.lock:
                    views = body.peek(limit)
                    size = sum(map(len, views))
                    data = b"".join([fields.start(fields.BODY, size), *views, header])
                    body.consume(size)
                header = b""
                yield data
        finally:
            body.finish()

    def recv(self, deadline: Deadline) -> Head:
        if self._owed:
            self._skip(deadline)
        if self._chunk:
            raise InvalidArgumentError("a frame has more bytes of body than its parts need")
        head, chunk, inline, tail = cut_frame(self._next_message(deadline))
        self._owed, self.tail = head.nbytes, None
        if head.compact:
            if tail:
                self._read_tail(head, bytes(tail))
            self._chunk, self._inline = chunk or _NOTHING, bytes(inline)
        else:
            self.tail = frame = head.frame
            self._repeats = {}
            self._chunk = chunk or memoryview(frame.body)
            self._inline = bytes(inline) or frame.inline
        return head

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
        chunk, rest = fields.cut(fields.BODY, memoryview(self._next_message(deadline)))
        frame = parse_frame(bytes(rest))
        if frame.WhichOneof("kind") or not (chunk := chunk or memoryview(frame.body)):
            raise InvalidArgumentError(f"the body of a frame is {self._owed} bytes short")
        return chunk
