"""What every link does, whatever carries its bytes."""

from collections import deque
from collections.abc import Sequence
from typing import Any, ClassVar

from ...protos import tensorwire_pb2 as pb
from ..deadline import Deadline
from ..dtypes import Array
from ..form import Form
from ..head import Head
from ..memory.block import Budget, whole_pages
from ..memory.private import PRIVATE
from ..message import Body, Message


class Link:
    """One thread may send while another receives. `abort` and `hung_up` are safe from any.

    A frame is received in two steps, `recv` and `recv_value`. Parts that are not claimed are
    skipped by the next `recv`, so a message can be refused without losing the link.
    """

    lane: ClassVar[str]
    # False once it is certain that nothing which was sent has reached the peer.
    may_have_arrived = True
    # Set by a caller before its request, if more frames will follow that.
    two_way = False

    def __init__(self) -> None:
        # Of the last frame: what has the fields that vary from call to call, if it has any.
        self.tail: pb.Frame | None = None
        self._inline: bytes | memoryview = b""
        self._blocks: deque[int] = deque()  # One for each unclaimed part, on the shm lane.
        self._owed = 0  # Bytes that are still on the link.

    def stage(self, message: Message) -> None:
        """Decide where the parts go. Afterwards only `message.body` reads the sender's tensors."""
        if message.parts:
            message.body, message.parts = Body(message.parts), ()

    def send(self, message: Message, deadline: Deadline) -> None:
        """When this ends, nothing reads the message's tensors. After an error, close the link."""
        raise NotImplementedError

    def wait(self, deadline: Deadline) -> None:
        """Wait for the start of a frame. Running out of time does the link no harm."""
        raise NotImplementedError

    def recv(self, deadline: Deadline) -> Head:
        raise NotImplementedError

    def recv_value(self, head: Head, form: Form, budget: Budget, deadline: Deadline) -> Any:
        plan = head.plan or head.make_plan()  # Every shape is checked before memory is taken.
        parts: list[Any] = [self._inline]
        if head.sizes:
            self._claim(head.sizes, head.nbytes, parts, budget, deadline)
        return plan.build(parts, form)

    def _claim(
        self, sizes: Sequence[int], total: int, parts: list[Any], budget: Budget, deadline: Deadline
    ) -> None:
        blocks = self._blocks
        budget.take(sizes)
        try:
            for size in sizes:
                if blocks and blocks[0]:
                    parts.append(self._adopt(size, total, budget))
                else:
                    parts.append(PRIVATE.allocate(size, total, budget))
                    self._read_into(parts[-1].data, deadline)
                    if blocks:
                        blocks.popleft()
        except BaseException:
            budget.returned.extend(map(whole_pages, sizes[len(parts) - 1 :]))
            parts.clear()
            raise

    def discard(self) -> None:
        """Give up the parts of the last frame that were not claimed."""

    def hung_up(self) -> bool:
        """Whether the peer has left, even behind frames that are still unread."""
        raise NotImplementedError

    def abort(self) -> None:
        """Fail whatever waits on the link, on both sides. Safe in a finalizer."""
        raise NotImplementedError

    def close(self) -> None:
        """Abort, and release everything. No other thread may be using the link."""
        self.abort()

    def _adopt(self, size: int, total: int, budget: Budget) -> Array:
        """Take the first of `_blocks`."""
        raise NotImplementedError

    def _read_into(self, target: memoryview, deadline: Deadline) -> None:
        """Fill `target` with the next bytes of the body, lowering `_owed` as they come."""
        raise NotImplementedError

    def _skip(self, deadline: Deadline) -> None:
        self.discard()
        scrap = memoryview(bytearray(min(self._owed, 1 << 18)))
        while self._owed:
            self._read_into(scrap[: self._owed], deadline)
