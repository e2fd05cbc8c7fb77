"""What every link does, whatever carries its bytes."""

from collections import deque
from collections.abc import Container
from typing import TYPE_CHECKING, Any, ClassVar

from ...protos import tensorwire_pb2 as pb
from .. import live
from ..deadline import Deadline
from ..dtypes import UINT8, Array
from ..errors import Error
from ..form import Form
from ..gpu.copies import copy_all
from ..gpu.staging import in_runs
from ..head import Head, parse_frame
from ..interrupts import is_interrupt
from ..memory.block import FLAGS, PAGE
from ..memory.budget import Budget
from ..memory.pinning import copy_small_parts
from ..memory.private import PRIVATE
from ..memory.transfers import Transfer
from ..message import Body, Message
from ..placement import Placement
from ..view import View
from .repeats import REPEATED_FROM, read_repeats, without_repeats

if TYPE_CHECKING:
    from .session import Session

BY_CUDA_IPC = 1  # In place of a block's id.
_NO_REPEATS: dict[int, int] = {}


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
    session: "Session | None" = None  # Its shared memory, if it has any.
    value_size = 0  # The bytes of the tensors in the last value that was received.

    def __init__(self) -> None:
        # Of the last frame: what has the fields that vary from call to call, if it has any.
        self.tail: pb.Frame | None = None
        self._inline = b""
        self._repeats = _NO_REPEATS  # Those that `tail` names, if there is a tail.
        self._blocks: deque[int] = deque()  # One for each unclaimed part, on the shm lane.
        self._owed = 0  # Bytes that are still on the link.

    def stage(self, message: Message, deadline: Deadline, on_host: bool = False) -> None:
        """Decide where the parts go. Afterwards only `message.unsent()` reads their tensors."""
        if parts := message.parts:
            if message.nbytes >= 2 * REPEATED_FROM and len(parts) > 1:
                parts = without_repeats(message)
            message.body, message.parts = Body(in_runs(parts)), ()

    def send(self, message: Message, deadline: Deadline) -> None:
        """When this ends, nothing reads the message's tensors. After an error, close the link."""
        raise NotImplementedError

    def try_send(self, message: Message, deadline: Deadline) -> bool:
        """Send the message if that is short and cannot block. Otherwise leave it as it is."""
        return False

    def wait(self, deadline: Deadline) -> None:
        """Wait for the start of a frame. Running out of time does the link no harm."""
        raise NotImplementedError

    def recv(self, deadline: Deadline) -> Head:
        raise NotImplementedError

    def _read_tail(self, head: Head, data: bytes) -> None:
        """Call this once `_owed` and `_blocks` are set."""
        self.tail = tail = parse_frame(data)
        self._repeats = _NO_REPEATS
        if tail.repeats and not self._blocks:
            self._repeats = read_repeats(tail, head.sizes)
            self._owed -= sum(head.sizes[index] for index in self._repeats)

    def recv_value(self, head: Head, form: Form, budget: Budget, deadline: Deadline) -> Any:
        plan = head.plan  # Every shape is checked before memory is taken.
        parts: list[Any] = [self._inline]
        self.value_size = plan.nbytes
        if not (plan.placed or form.places):
            if head.sizes:
                self._claim(head, parts, None, budget, deadline)
                live.label_all(parts, plan, form.where)
            return plan.build(parts, None if form.is_plain else form.present)
        placement = Placement(plan.leaves, plan.root, form)
        if self._blocks:
            placement.lent = self._lent_parts()
        try:
            self._claim(head, parts, placement, budget, deadline)
            live.label_all(parts, plan, form.where, placement.filled)
            return placement.finish(plan.build(parts, placement.present, placement.placed))
        except BaseException:
            placement.abandon()
            parts.clear()  # A debugger would crash on printing those that are on a GPU.
            raise

    def _lent_parts(self) -> Container[int]:
        """Those of the last frame that are in the sender's own GPU memory."""
        return ()

    def _claim(
        self,
        head: Head,
        parts: list[Any],
        placement: Placement | None,
        budget: Budget,
        deadline: Deadline,
    ) -> None:
        """Add each part to `parts`: where `placement` wants it, or else in a block."""
        blocks, sizes, total = self._blocks, head.sizes, head.nbytes
        windowed: list[View] = []
        borrowed: list[int] = []
        repeats = self._repeats if self.tail is not None else _NO_REPEATS
        targets: list[View] = []
        reserved, transfer = budget.take(sizes, self, deadline, self.hung_up), None
        try:
            if self._owed or BY_CUDA_IPC in blocks:
                transfer = Transfer(budget, reserved.size, self.position, self.abort)
                deadline = self._transfer_deadline(transfer, deadline)
            for size in sizes:
                block = blocks[0] if blocks else 0
                in_memory = block > BY_CUDA_IPC
                if in_memory and block & FLAGS:
                    borrowed.append(len(parts))
                    parts.append(self._borrow(size, len(parts), placement))
                    continue
                target = None if placement is None else placement.target(len(parts), in_memory)
                if target is not None:
                    parts.append(target.array)
                elif in_memory:
                    parts.append(self._adopt(size, total, budget))
                    reserved.size -= size + -size % PAGE
                    continue
                else:
                    parts.append(PRIVATE.allocate(size, total, budget))
                    target = View(parts[-1], UINT8)
                reserved.size -= size + -size % PAGE
                if in_memory:
                    assert placement is not None
                    source = View(self._adopt(size, total, None), UINT8)
                    placement.arrivals.copies.append((target, source))
                    continue
                if block:
                    windowed.append(target)
                else:
                    if len(targets) not in repeats:
                        self._stream_into(target, placement, deadline)
                    targets.append(target)
                if blocks:
                    blocks.popleft()
            if windowed:
                self._read_windows(windowed, deadline)
            if placement is not None:
                placement.flush()
            if repeats:
                copy_all((targets[index], targets[first]) for index, first in repeats.items())
            if borrowed and not (placement is not None and placement.only_reads):
                copy_small_parts(parts, borrowed, budget)
        except BaseException as error:
            parts.clear()
            targets.clear()
            if transfer is not None and isinstance(error, Error) and not is_interrupt(error):
                transfer.raise_if_stopped()
            raise
        finally:
            reserved.size = 0
            if transfer is not None:
                transfer.end()

    def _transfer_deadline(self, transfer: Transfer, deadline: Deadline) -> Deadline:
        """The deadline for reading a body. It ends the read if the transfer is evicted."""
        return transfer.until_evicted(deadline)

    def position(self) -> int:
        """A number that changes by the bytes which arrive for the last frame."""
        return self._owed

    def _stream_into(self, target: View, placement: Placement | None, deadline: Deadline) -> None:
        if placement is None or target.device.index is None:
            self._read_into(target.array.data, deadline)
        else:
            placement.arrivals.uploads.fill(target, lambda into: self._read_into(into, deadline))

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

    def drop(self) -> None:
        """Close a link that an interrupt may have left in any state. It may be closed already."""
        self.close()

    def _adopt(self, size: int, total: int, budget: Budget | None) -> Array:
        """Take the first of `_blocks`. With no budget, it is only for reading once."""
        raise NotImplementedError

    def _borrow(self, size: int, part: int, placement: Placement | None) -> Array:
        """Take the first of `_blocks`, which is in the sender's vault or on its GPU."""
        raise NotImplementedError

    def _read_windows(self, targets: list[View], deadline: Deadline) -> None:
        raise NotImplementedError

    def _read_into(self, target: memoryview, deadline: Deadline) -> None:
        """Fill `target` with the next bytes of the body, lowering `_owed` as they come."""
        raise NotImplementedError

    def _skip(self, deadline: Deadline) -> None:
        self.discard()
        scrap = memoryview(bytearray(min(self._owed, 1 << 18)))
        while self._owed:
            self._read_into(scrap[: self._owed], deadline)
