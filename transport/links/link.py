"""What every link does, whatever carries its bytes."""

from collections import deque
from collections.abc import Sequence
from typing import ClassVar

from google.protobuf.message import DecodeError

from ...protos import tensorwire_pb2 as pb
from ..deadline import Deadline
from ..dtypes import Array
from ..errors import InvalidArgumentError
from ..limits import MAX_TENSORS
from ..memory.block import Budget
from ..memory.private import PRIVATE
from ..message import Body, Message


class Link:
    """One thread may send while another receives. `abort` and `hung_up` are safe from any.

    A frame is received in two steps, `recv` and `recv_parts`. Parts that are not claimed are
    skipped by the next `recv`, so a message can be refused without losing the link.
    """

    lane: ClassVar[str]
    # False once it is certain that nothing which was sent has reached the peer.
    may_have_arrived = True
    # Set by a caller before its request, if more frames will follow that.
    two_way = False

    def __init__(self) -> None:
        self._unclaimed: deque[pb.Part] = deque()
        self._owed = 0  # Bytes of the last frame that are still on the link.

    def stage(self, message: Message) -> None:
        """Decide where the parts go. Afterwards only `message.body` reads the sender's tensors."""
        if message.parts:
            message.tail = tail = pb.Frame()
            for part in message.parts:
                tail.parts.add().size = part.size
            message.body, message.parts = Body(message.parts), ()

    def send(self, message: Message, deadline: Deadline) -> None:
        """When this ends, nothing reads the message's tensors. After an error, close the link."""
        raise NotImplementedError

    def wait(self, deadline: Deadline) -> None:
        """Wait for the start of a frame. Running out of time does the link no harm."""
        raise NotImplementedError

    def recv(self, deadline: Deadline) -> pb.Frame:
        if self._owed or self._unclaimed:
            self.discard()
            self._skip(deadline)
        try:
            frame = pb.Frame.FromString(self._read_header(deadline))
        except DecodeError:
            raise InvalidArgumentError("the peer sent a frame that does not parse") from None
        self._owed = frame.ballast
        if parts := frame.parts[:]:
            self._unclaimed.extend(parts)
            for part in parts:
                if not part.block:
                    self._owed += part.size
        return frame

    def recv_parts(self, budget: Budget, deadline: Deadline) -> Sequence[Array]:
        unclaimed = self._unclaimed
        if not unclaimed:
            return ()
        sizes = [part.size for part in unclaimed]
        if len(sizes) > MAX_TENSORS or not all(sizes):
            raise InvalidArgumentError(f"a frame has an empty part, or over {MAX_TENSORS:,} parts")
        budget.take(sizes)
        total = sum(sizes)
        blocks: list[Array] = []
        try:
            while unclaimed:
                part = unclaimed[0]
                if part.block:
                    blocks.append(self._adopt(part, total, budget))
                else:
                    blocks.append(PRIVATE.allocate(part.size, total, budget))
                    self._read_into(blocks[-1].data, deadline)
                unclaimed.popleft()
        except BaseException:
            budget.returned.extend(sizes[len(blocks) :])
            blocks.clear()
            raise
        return blocks

    def discard(self) -> None:
        """Give up the parts of the last frame that were not claimed."""
        self._unclaimed.clear()

    def hung_up(self) -> bool:
        """Whether the peer has left, even behind frames that are still unread."""
        raise NotImplementedError

    def abort(self) -> None:
        """Fail whatever waits on the link, on both sides. Safe in a finalizer."""
        raise NotImplementedError

    def close(self) -> None:
        """Abort, and release everything. No other thread may be using the link."""
        self.abort()

    def _adopt(self, part: pb.Part, total: int, budget: Budget) -> Array:
        raise InvalidArgumentError(f"a part names shared memory on the {self.lane} lane")

    def _read_header(self, deadline: Deadline) -> bytes | memoryview:
        raise NotImplementedError

    def _read_into(self, target: memoryview, deadline: Deadline) -> None:
        """Fill `target` with the next bytes of the body, lowering `_owed` as they come."""
        raise NotImplementedError

    def _skip(self, deadline: Deadline) -> None:
        scrap = memoryview(bytearray(min(self._owed, 1 << 18)))
        while self._owed:
            self._read_into(scrap[: self._owed], deadline)
