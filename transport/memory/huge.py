"""Huge pages for shared memory, which are several times as quick to make, map and free.

Few systems give them to a memfd by themselves. Linux 6.1 and later do when asked for each range.
"""

import errno
import functools
from pathlib import Path
from time import monotonic, thread_time
from typing import Any

from ..interrupts import raise_if_interrupt
from ..limits import KiB, MiB
from . import libc
from .block import PAGE
from .libc import HUGE

_POLICY = Path("/sys/kernel/mm/transparent_hugepage/enabled")
_BATCH = 8 * MiB
_SLOW = 5e-3 / MiB  # Seconds a byte, and more than small pages take. Memory is then too fragmented.
_REST = 10.0


def whole_huge_pages(size: int) -> int:
    return size + -size % HUGE


class HugeExtent:
    """How far huge pages have been asked for, in the first `size` bytes of one mapping."""

    def __init__(self, size: int) -> None:
        self.end = 0
        self._limit = size - size % HUGE

    def extend(self, start: int, end: int) -> tuple[int, int]:
        """The range of the new ones that begin between two offsets."""
        start = max(self.end, whole_huge_pages(start))
        self.end = max(self.end, min(whole_huge_pages(end), self._limit))
        return start, self.end


@functools.cache
def _allowed() -> bool:
    """Asking would override an administrator who has turned them off."""
    try:
        return 4 * KiB == PAGE and "[never]" not in _POLICY.read_text()
    except OSError:
        return False


class HugePages:
    def __init__(self) -> None:
        self._resting_until = 0.0

    def make(self, buffer: Any, start: int, end: int) -> None:
        """Back this range of a shared mapping with them, where that is quick.

        The first byte of each is overwritten, so the caller must own it.
        """
        for first in range(start, end, _BATCH):
            if monotonic() < self._resting_until or not _allowed():
                return
            last = min(first + _BATCH, end)
            for offset in range(first, last, HUGE):
                buffer[offset] = 0  # The kernel refuses a range that has no page at all.
            began = thread_time()
            try:
                libc.collapse(buffer, first, last)
                rest = thread_time() - began > _SLOW * _BATCH
            except OSError as error:
                raise_if_interrupt(error)
                rest = error.errno != errno.EAGAIN  # That is one page which was busy.
            if rest:
                self._resting_until = monotonic() + _REST


HUGE_PAGES = HugePages()
