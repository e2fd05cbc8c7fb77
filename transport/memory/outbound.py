"""The shared segments that this process writes and one peer reads."""

import mmap
from collections.abc import Iterable
from typing import Any

from .. import forks
from . import libc, memfd
from .arena import Arena, Segment
from .block import OFFSET_MASK, whole_pages
from .huge import HUGE_PAGES
from .libc import HUGE
from .notices import Notices


def _as_it_is(block: int, segment: Segment) -> tuple[int, Segment]:
    return block, segment


class _Segment(Segment):
    def discard(self, start: int, end: int) -> None:
        memfd.punch(self.buffer, start, end)


class Outbound(Arena[_Segment]):
    """A block that an interrupt keeps from being sent is lost, until the session ends."""

    kind = "shared_out"

    def __init__(self, notices: Notices, limit: int) -> None:
        super().__init__(limit)
        self._notices = notices
        forks.in_child(self, Outbound._forget)

    def _map(self, number: int, size: int) -> _Segment:
        with memfd.shared(size, self._notices, number) as fd:
            return _Segment(number, libc.map_file(fd, size, mmap.MAP_SHARED))

    def _dropped(self, number: int) -> None:
        self._notices.send(dropped=number)

    def _is_held(self, block: int) -> bool:
        return True

    def take(self, size: int, expected: int) -> tuple[int, Any] | None:
        """A block's id and its segment's buffer. The caller writes the whole block at once."""
        if (taken := self._take(size, expected, _as_it_is)) is None:
            return None
        block, segment = taken
        if expected >= HUGE and (block & OFFSET_MASK) + size > segment.huge.end:
            self._make_huge(block, size, segment)
        return block, segment.buffer

    def _make_huge(self, block: int, size: int, segment: Segment) -> None:
        offset = block & OFFSET_MASK
        try:
            with forks.LOCK:
                start, end = segment.extend_huge(offset, offset + whole_pages(size))
            HUGE_PAGES.make(segment.buffer, start, end)
        except BaseException:
            self.reports.append(block)
            raise

    def give_back(self, reports: Iterable[int]) -> None:
        self.reports.extend(reports)
        if not self.enlisted:
            self.enlist()

    def close(self) -> None:
        """Let go of every segment. The peer may go on reading its blocks."""
        with forks.LOCK:
            self._forget()

    def _forget(self) -> None:
        self._limit = self.outstanding = 0
        self._current = None
        self.reports.clear()
        self._segments.clear()
