"""The shared segments that this process writes and one peer reads."""

import mmap
from collections.abc import Iterable
from typing import Any

from .. import forks
from . import libc, memfd
from .arena import Arena
from .notices import Notices


class Outbound(Arena):
    kind = "shared_out"
    fills_at_once = True

    def __init__(self, notices: Notices, limit: int) -> None:
        super().__init__(limit)
        self._notices = notices
        forks.in_child(self, Outbound._forget)

    def _map(self, number: int, size: int) -> Any:
        with memfd.shared(size, self._notices, number) as fd:
            return libc.map_file(fd, size, mmap.MAP_SHARED)

    def _discard(self, buffer: Any, start: int, end: int) -> None:
        memfd.punch(buffer, start, end)

    def _dropped(self, number: int) -> None:
        self._notices.send(dropped=number)

    def give_back(self, reports: Iterable[int]) -> None:
        self.released.extend(reports)
        if not self.enlisted:
            self.enlist()

    def close(self) -> None:
        """Let go of every segment. The peer may go on reading its blocks."""
        with forks.LOCK:
            self._forget()

    def _forget(self) -> None:
        self._limit = self.outstanding = 0
        self._current = None
        self.released.clear()
        self._sizes.clear()
        self._segments.clear()
