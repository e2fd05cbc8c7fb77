"""The shared segments that one peer writes and this process builds tensors on."""

from collections.abc import Iterable

from .. import forks, usage
from ..dtypes import Array
from ..errors import InvalidArgumentError, ResourceExhaustedError
from ..shortage import max_descriptors
from ..workers import WORKERS
from . import memfd
from .arena import MAX_ADDRESS_SPACE, MAX_SEGMENTS
from .block import FIRST_LENT, OFFSET_MASK, PAGE, RETIRE, SEGMENT_SHIFT, Block, Home, whole_pages
from .budget import Budget
from .children import CHILDREN
from .holes import CarefulReader
from .notices import Notices
from .spans import Spans

MAX_REPORTS = 4096  # In one frame or notice.


class _Segment(memfd.Mapping):
    def __init__(self, fd: int, size: int, same_user: bool) -> None:
        super().__init__(fd, size)
        self.live = Spans()  # The blocks that have views.
        self.reader = None if same_user else CarefulReader(fd, size)

    def gaps(self) -> list[tuple[int, int]]:
        gaps, position = [], 0
        for start, size in self.live:
            gaps.append((position, start))
            position = max(position, start + whole_pages(size))
        gaps.append((position, len(self.buffer)))
        return [(start, end) for start, end in gaps if start < end]


class Inbound(Home):
    """The peer reuses a block only after it is reported, on the next frame or by `tend`."""

    kind = "shared_in"

    def __init__(self, notices: Notices, same_user: bool) -> None:
        super().__init__()
        self._same_user = same_user
        # A segment of another user takes a descriptor.
        self._most = MAX_SEGMENTS if same_user else min(MAX_SEGMENTS, max_descriptors() // 16)
        self.reports: list[int] = []
        self._notices = notices
        self._segments: dict[int, _Segment] = {}
        self._failure = ""
        self._closed = False
        forks.before(self, Inbound._freeze)
        forks.in_child(self, Inbound._forget)
        usage.register(self)

    def usage(self) -> tuple[int, int]:
        """Once the peer has gone, pages that it left in a segment of loans count as idle."""
        with forks.LOCK:
            in_use, idle = self.leased(), 0
            for number, segment in self._segments.items():
                if self._closed and number >= FIRST_LENT:
                    idle += sum(segment.resident(*gap) for gap in segment.gaps())
            return in_use, idle

    def add(self, number: int, fd: int | None) -> None:
        """Map a segment. If that fails, the frame that names it gets the error."""
        try:
            if fd is None:
                raise OSError("this process is out of file descriptors")
            size = memfd.checked_size(fd)
            CHILDREN.start()
            with forks.LOCK:
                mapped = sum(len(segment.buffer) for segment in self._segments.values())
                if len(self._segments) >= self._most or mapped + size > MAX_ADDRESS_SPACE:
                    raise OSError("the peer has shared too much")
                if number not in self._segments:
                    self._segments[number] = _Segment(fd, size, self._same_user)
        except OSError as error:
            self._failure = str(error)

    def drop(self, number: int) -> None:
        with forks.LOCK:
            if number in self._segments and not self._segments[number].live:
                del self._segments[number]

    def knows(self, block: int) -> bool:
        return block >> SEGMENT_SHIFT in self._segments

    def adopt(self, block: int, size: int, budget: Budget | None) -> Block:
        offset = block & OFFSET_MASK
        with forks.LOCK:
            segment = self._segments.get(block >> SEGMENT_SHIFT)
            if segment is None:
                fault = "names a segment that was never shared"
            elif offset % PAGE or offset + size > len(segment.buffer):
                fault = f"has {size} bytes at offset {offset}, unaligned or past its segment"
            elif not segment.live.add(offset, size):
                fault = "overlaps a block that is still in use"
            else:
                return self._lease(block, segment.buffer, offset, size, budget)
        if segment is None and self._failure:
            raise ResourceExhaustedError(f"cannot map the sender's segment: {self._failure}")
        raise InvalidArgumentError(f"a part {fault}")

    def without_holes(self, owner: Block) -> Array:
        """The bytes of an adopted block, for reading once."""
        block = owner.id
        reader = self._segments[block >> SEGMENT_SHIFT].reader
        return owner if reader is None else reader.read(owner, block & OFFSET_MASK)

    def refuse(self, block: int) -> None:
        """Report a block that was sent and will not be adopted."""
        with forks.LOCK:
            segment = self._segments.get(block >> SEGMENT_SHIFT)
            if segment is None or not segment.live.has(block & OFFSET_MASK):
                self.reports.append(block if segment and not segment.frozen else block | RETIRE)
        self.enlist()

    def collect(self) -> list[int]:
        """Take the reports that are due. The caller sends them, or passes them to `restore`."""
        with forks.LOCK:
            self._reap()
            reports = self.reports[:MAX_REPORTS]
            del self.reports[:MAX_REPORTS]
        return reports

    def restore(self, reports: Iterable[int]) -> None:
        with forks.LOCK:
            self.reports += reports
        self.enlist()

    def _free(self, block: int) -> None:
        """In this order, an interrupt can lose a report but never repeat one."""
        segment = self._segments.get(block >> SEGMENT_SHIFT)
        if segment is not None and (span := segment.live.take(block & OFFSET_MASK)):
            if segment.frozen:
                segment.forget_writes(span[0], span[0] + whole_pages(span[1]))
                block |= RETIRE
            self.reports.append(block)

    def flush(self) -> None:
        while reports := self.collect():
            self._notices.send(freed=reports)

    def tend(self, now: float) -> bool:
        with forks.LOCK:
            self._reap()
            CHILDREN.reclaim(self)
        if self._closed:
            WORKERS.start_or_run(self._shed)
        else:
            self.flush()
        return False

    def close(self) -> None:
        """Call once no frame can arrive. Tensors that live on keep only their own pages."""
        self._closed = True
        self._shed()

    def _shed(self) -> None:
        with forks.LOCK:
            self._reap()
            self.reports.clear()
            # The peer may still be using other blocks of a segment that holds its loans.
            gaps = [(s, s.gaps()) for number, s in self._segments.items() if number < FIRST_LENT]
            self._segments = {n: segment for n, segment in self._segments.items() if segment.live}
        for segment, ranges in gaps:
            for start, end in ranges:
                segment.discard(start, end)

    def _freeze(self) -> None:
        for number in CHILDREN.mark(self):
            self._segments[number].freeze()

    def _forget(self) -> None:
        """In a child: its tensors keep their mappings alive, and nothing is reported."""
        self._segments = {}
        CHILDREN.forget(self)
