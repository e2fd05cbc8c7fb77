"""A pool that cuts page-aligned blocks from a few large, sparse segments.

Pages cost memory only once touched, and twenty times the time on that first touch. So blocks are
reused lowest first, and pages go back to the system only after a period without use.
"""

from collections import deque
from collections.abc import Callable
from typing import Any, Generic, TypeVar

from .. import forks, usage
from ..limits import MiB, physical_memory
from ..steward import IDLE_PERIOD, STEWARD
from ..workers import WORKERS, shielded
from .block import FIRST_LENT, OFFSET_MASK, PAGE, RETIRE, SEGMENT_SHIFT, Block, Home
from .budget import Budget
from .huge import HugeExtent, whole_huge_pages
from .ranges import Ranges

T = TypeVar("T")

_MIN_SEGMENT = 64 * MiB
MAX_SEGMENTS = 4096
MAX_ADDRESS_SPACE = 32 * physical_memory()


class Segment:
    """`blocks` and `withheld` say what is taken. All else can be worked out again from them."""

    def __init__(self, number: int, buffer: Any) -> None:
        self.number = number
        self.buffer = buffer
        self.blocks: dict[int, int] = {}  # Sizes by offset.
        self.withheld: dict[int, int] = {}  # Likewise, of what is in no block and yet not free.
        self.free = Ranges(len(buffer))
        self.peak = 0  # The end of the highest block handed out in this period,
        self.touched = 0  # and of the highest free page that may be resident.
        self.huge = HugeExtent(len(buffer))
        self.untidy = False  # Some of its free pages may be resident.
        self.retired = False

    def discard(self, start: int, end: int) -> None:
        """Give pages back to the system."""
        raise NotImplementedError

    def extend_huge(self, start: int, end: int) -> tuple[int, int]:
        """New huge pages may reach past their block, and are then idle pages to be trimmed."""
        start, end = self.huge.extend(start, end)
        if start < end:
            self.touched, self.untidy = max(self.touched, end), True
        return start, end

    def rebuild(self) -> None:
        free = Ranges(len(self.buffer))
        free.take(len(self.buffer))
        position = 0
        for start, size in sorted((self.blocks | self.withheld | {len(self.buffer): 0}).items()):
            if position < start:
                free.give(position, start)
            position = start + size
        self.free, self.untidy = free, True


S = TypeVar("S", bound=Segment)


class Arena(Home, Generic[S]):
    """New blocks come from one segment. When that is outgrown, it only drains.

    An interrupt can stop a change half way, with `_changing` still set. The next change then begins
    by rebuilding the free lists. Segments are made and trimmed only on other threads.
    """

    numbers = range(1, FIRST_LENT)

    def __init__(self, limit: int) -> None:
        super().__init__()
        self.outstanding = 0
        self.reports: deque[int] = deque()  # Of blocks that the peer has freed.
        self._limit = limit
        self._segments: dict[int, S] = {}
        self._current: S | None = None
        self._changing = False
        self._made = 0
        self._period_end = 0.0
        usage.register(self)

    def usage(self) -> tuple[int, int]:
        with forks.LOCK:
            self._reap()
            idle = sum(segment.free.below(segment.touched) for segment in self._segments.values())
            return self.outstanding, idle

    def _map(self, number: int, size: int) -> S:
        """A new segment, or OSError. This is never called on the main thread."""
        raise NotImplementedError

    def _dropped(self, number: int) -> None:
        """The segment is gone for good."""

    def _is_held(self, block: int) -> bool:
        """False if the block was taken for somebody whom an interrupt kept from getting it."""
        return block in self.leases

    def _take(self, size: int, expected: int, hand_out: Callable[[int, Segment], T]) -> T | None:
        """`hand_out` gets a new block's id. `expected` is the size of the whole message."""
        size += -size % PAGE
        if not self.enlisted:
            STEWARD.start()
        while True:
            with forks.LOCK:
                if self.released or self.reports or self._changing:
                    self._reap()
                if self.outstanding + size > self._limit:
                    return None
                self._changing = True
                segment = self._current
                if segment is not None and (offset := segment.free.take(size)) >= 0:
                    if not self.enlisted:
                        self.enlist()
                    if offset + size > segment.peak:
                        segment.peak = offset + size
                    segment.blocks[offset] = size
                    self.outstanding += size
                    taken = hand_out(segment.number << SEGMENT_SHIFT | offset, segment)
                    self._changing = False
                    return taken
                self._changing = False
            if not shielded(self._grow, segment, size, expected):
                return None

    def _take_leased(self, size: int, expected: int, budget: Budget | None) -> Block | None:
        """A block for this process to use, which returns when its last view dies."""

        def hand_out(block: int, segment: Segment) -> Block:
            return self._lease(block, segment.buffer, block & OFFSET_MASK, size, budget)

        return self._take(size, expected, hand_out)

    def _grow(self, outgrown: Segment | None, size: int, expected: int) -> bool:
        with forks.LOCK:
            if self._current is not outgrown:  # Another thread was first.
                return True
            if len(self._segments) >= MAX_SEGMENTS or not self._limit:
                return False
            segments = self._segments.values()
            # Doubling keeps the segments few when the receiver keeps all that it gets.
            largest = max((len(s.buffer) for s in segments if not s.retired), default=0)
            wanted = 1 << (max(_MIN_SEGMENT, 4 * expected, 2 * largest) - 1).bit_length()
            room = MAX_ADDRESS_SPACE - sum(len(s.buffer) for s in segments)
            while (number := self.numbers[self._made % len(self.numbers)]) in self._segments:
                self._made += 1
            self._made += 1
            for attempt in (wanted, size):  # The second is for a process with little address space.
                if attempt <= room:
                    try:
                        self._current = self._segments[number] = self._map(number, attempt)
                    except OSError:
                        continue
                    self.enlist()
                    STEWARD.soon(self._trim_outgrown)
                    return True
            return False

    def reap(self) -> None:
        with forks.LOCK:
            self._reap()

    def _reap(self) -> None:
        if self._changing:
            self._rebuild()
        self._changing = True
        if self.released:
            Home._reap(self)
        reports = self.reports
        while reports:
            self._take_report(reports[0])
            reports.popleft()
        self._changing = False

    def _rebuild(self) -> None:
        for number, segment in self._segments.items():
            base = number << SEGMENT_SHIFT
            segment.blocks = {at: n for at, n in segment.blocks.items() if self._is_held(base | at)}
            segment.rebuild()
        self.outstanding = sum(sum(each.blocks.values()) for each in self._segments.values())

    def _take_report(self, report: int) -> None:
        """After an interrupt this is called again, which must do no harm."""
        if report & RETIRE and (segment := self._segments.get(report >> SEGMENT_SHIFT)):
            self._retire(segment)
        Arena._free(self, report & ~RETIRE)

    def _retire(self, segment: Segment) -> None:
        if segment is self._current:
            self._current = None
        segment.retired = True

    def _free(self, block: int) -> None:
        segment, offset = self._segments.get(block >> SEGMENT_SHIFT), block & OFFSET_MASK
        if segment is None or offset not in segment.blocks:  # A faulty peer may report anything.
            return
        end = offset + segment.blocks[offset]
        if end > segment.touched:
            segment.touched = end
        segment.untidy = True
        del segment.blocks[offset]
        self.outstanding -= end - offset
        segment.free.give(offset, end)

    def tend(self, now: float) -> bool:
        with forks.LOCK:
            self._trim_outgrown()
            segment = self._current
            if segment is None:
                return False
            if now >= self._period_end:
                # After a sleep, what was handed out on waking has its period still to come.
                if now < self._period_end + 1:
                    self._trim(segment, segment.peak)
                    segment.peak = 0
                self._period_end = now + IDLE_PERIOD
            # An interrupt can leave a new segment unused, and that must be dropped too.
            return segment.untidy or segment.peak > 0 or not segment.blocks

    def _trim_outgrown(self) -> None:
        with forks.LOCK:
            self._reap()
            for segment in list(self._segments.values()):
                if segment is not self._current:
                    self._trim(segment, 0)

    def _trim(self, segment: Segment, floor: int) -> None:
        """Give back the free pages above `floor`, off the lock: it takes 0.2 s a gigabyte."""
        if not floor and not segment.blocks:
            del self._segments[segment.number]
            if segment is self._current:
                self._current = None
            self._dropped(segment.number)
        elif not segment.untidy:
            return
        segment.untidy = floor > 0
        floor = max(floor, min(whole_huge_pages(floor), segment.huge.end))  # Or it would split one.
        segment.huge.end = min(segment.huge.end, floor)
        if ranges := segment.free.cut(floor, segment.touched):
            segment.withheld |= {start: end - start for start, end in ranges}
            WORKERS.start_or_run(lambda: self._discard_all(segment, ranges))
        segment.touched = min(segment.touched, floor)

    def _discard_all(self, segment: Segment, ranges: list[tuple[int, int]]) -> None:
        for start, end in ranges:
            segment.discard(start, end)
            with forks.LOCK:
                self._reap()  # It mends the free list, if that is needed.
                del segment.withheld[start]
                segment.free.give(start, end)
