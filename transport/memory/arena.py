"""A pool that cuts page-aligned blocks from a few large, sparse segments.

Pages cost memory only once touched, and twenty times the time on that first touch. So blocks are
reused lowest first, and pages go back to the system only after a period without use.
"""

from typing import Any

from .. import forks, usage
from ..limits import MiB, physical_memory
from ..steward import IDLE_PERIOD, STEWARD
from ..workers import WORKERS
from .block import ABANDONED, FIRST_LENT, OFFSET_MASK, PAGE, SEGMENT_SHIFT, Home
from .huge import HUGE_PAGES, HugeExtent, whole_huge_pages
from .libc import HUGE
from .ranges import Ranges

_MIN_SEGMENT = 64 * MiB
MAX_SEGMENTS = 4096
MAX_ADDRESS_SPACE = 32 * physical_memory()


class Segment:
    def __init__(self, number: int, buffer: Any) -> None:
        self.number = number
        self.buffer = buffer
        self.free = Ranges(len(buffer))
        self.blocks = 0
        self.peak = 0  # The end of the highest block handed out in this period,
        self.touched = 0  # and of the highest free page that may be resident.
        self.huge = HugeExtent(len(buffer))
        self.untidy = False  # Some of its free pages may be resident.
        self.abandoned = False

    def extend_huge(self, start: int, end: int) -> tuple[int, int]:
        """New huge pages may reach past their block, and are then idle pages to be trimmed."""
        start, end = self.huge.extend(start, end)
        if start < end:
            self.touched, self.untidy = max(self.touched, end), True
        return start, end


class Arena(Home):
    """New blocks come from one segment. When that is outgrown, it only drains."""

    numbers = range(1, FIRST_LENT)
    fills_at_once = False  # Its blocks are shared, and written whole as soon as they are taken.

    def __init__(self, limit: int) -> None:
        super().__init__()
        self.outstanding = 0
        self._limit = limit
        self._sizes: dict[int, int] = {}
        self._segments: dict[int, Segment] = {}
        self._current: Segment | None = None
        self._made = 0
        self._period_end = 0.0
        usage.register(self)

    def usage(self) -> tuple[int, int]:
        with forks.LOCK:
            self._reap()
            idle = sum(segment.free.below(segment.touched) for segment in self._segments.values())
            return self.outstanding, idle

    def _map(self, number: int, size: int) -> Any:
        """A new segment's buffer, or OSError."""
        raise NotImplementedError

    def _discard(self, buffer: Any, start: int, end: int) -> None:
        """Give pages back to the system."""
        raise NotImplementedError

    def _dropped(self, number: int) -> None:
        """The segment is gone for good."""

    def take(self, size: int, expected: int) -> tuple[int, Any] | None:
        """A block's id and its segment's buffer. `expected` is the size of the whole message."""
        size += -size % PAGE
        if not self.enlisted:
            STEWARD.start()
            self.enlist()
        with forks.LOCK:
            self._reap()
            if self.outstanding + size > self._limit:
                return None
            segment = self._current
            if segment is None or (offset := segment.free.take(size)) < 0:
                if (segment := self._grow(size, expected)) is None:
                    return None
                offset = segment.free.take(size)
            if offset + size > segment.peak:
                segment.peak = offset + size
            block = segment.number << SEGMENT_SHIFT | offset
            segment.blocks += 1
            self._sizes[block] = size
            self.outstanding += size
            if offset + size <= segment.huge.end or expected < HUGE or not self.fills_at_once:
                return block, segment.buffer
            start, end = segment.extend_huge(offset, offset + size)
        try:
            HUGE_PAGES.make(segment.buffer, start, end)
        except BaseException:
            self.released.append(block)
            raise
        return block, segment.buffer

    def _grow(self, size: int, expected: int) -> Segment | None:
        if len(self._segments) >= MAX_SEGMENTS:
            return None
        segments = self._segments.values()
        # Doubling keeps the segments few when the receiver keeps all that it gets.
        largest = max((len(s.buffer) for s in segments if not s.abandoned), default=0)
        wanted = 1 << (max(_MIN_SEGMENT, 4 * expected, 2 * largest) - 1).bit_length()
        room = MAX_ADDRESS_SPACE - sum(len(s.buffer) for s in segments)
        while (number := self.numbers[self._made % len(self.numbers)]) in self._segments:
            self._made += 1
        self._made += 1
        for attempt in (wanted, size):  # The second is for a process with little address space.
            if attempt <= room:
                try:
                    buffer = self._map(number, attempt)
                except OSError:
                    continue
                self._current = self._segments[number] = Segment(number, buffer)
                STEWARD.soon(self._trim_outgrown)
                return self._current
        return None

    def reap(self) -> None:
        with forks.LOCK:
            self._reap()

    def _reap(self) -> None:
        while self.released:
            self._give(self.released.popleft())

    def _give(self, report: int) -> None:
        block = report & ~ABANDONED
        size = self._sizes.pop(block, 0)
        if not size:  # Only a faulty peer reports a block that it does not hold.
            return
        self.outstanding -= size
        segment = self._segments[block >> SEGMENT_SHIFT]
        segment.blocks -= 1
        segment.untidy = True
        if report & ABANDONED:
            segment.abandoned = True
            if segment is self._current:
                self._current = None
        else:
            offset = block & OFFSET_MASK
            segment.free.give(offset, offset + size)
            if offset + size > segment.touched:
                segment.touched = offset + size

    def tend(self, now: float) -> bool:
        self._trim_outgrown()
        with forks.LOCK:
            segment = self._current
            if segment is None:
                return bool(self.released)
            if now >= self._period_end:
                # After a sleep, what was handed out on waking has its period still to come.
                if now < self._period_end + 1:
                    self._trim(segment, segment.peak)
                    segment.peak = 0
                self._period_end = now + IDLE_PERIOD
            return segment.untidy or segment.peak > 0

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
            WORKERS.start_or_run(lambda: self._discard_all(segment, ranges))
        segment.touched = min(segment.touched, floor)

    def _discard_all(self, segment: Segment, ranges: list[tuple[int, int]]) -> None:
        for start, end in ranges:
            self._discard(segment.buffer, start, end)
            with forks.LOCK:
                segment.free.give(start, end)
