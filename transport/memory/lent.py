"""Shared blocks that the user fills in place, and then moves to the peer."""

from typing import Any

import numpy as np

from .. import forks
from . import memfd
from .arena import Arena
from .block import ABANDONED, FIRST_LENT, OFFSET_MASK, SEGMENT_SHIFT, Block
from .notices import Notices

_OURS = 2  # Set in a released id that comes from our own finalizer.


class Lent(Arena):
    """A block is reused only when its views are dead on both sides.

    These segments are apart from the others for two reasons. A fork must freeze them while no
    copy is going into them. And the peer must not clear them when the session ends.
    """

    kind = "shared_out"
    numbers = range(FIRST_LENT, 2 * FIRST_LENT)

    def __init__(self, notices: Notices, limit: int) -> None:
        super().__init__(limit)
        self._notices = notices
        self._mappings: dict[int, memfd.Mapping] = {}
        self._ours: set[int] = set()
        self._theirs: set[int] = set()
        self._spoiled: set[int] = set()  # Somebody may read them for good.
        forks.before(self, Lent._freeze)
        forks.in_child(self, Lent._forget)

    def _map(self, number: int, size: int) -> Any:
        with memfd.shared(size, self._notices, number) as fd:
            mapping = memfd.Mapping(fd, size)
        self._mappings[number] = mapping
        return mapping.buffer

    def _discard(self, buffer: Any, start: int, end: int) -> None:
        memfd.punch(buffer, start, end)

    def _dropped(self, number: int) -> None:
        del self._mappings[number]
        self._notices.send(dropped=number)

    def lend(self, size: int) -> tuple[int, Block] | None:
        if (taken := self.take(size, size)) is None:
            return None
        block, buffer = taken
        with forks.LOCK:
            self._ours.add(block)
        owner = Block(size, np.uint8, buffer, block & OFFSET_MASK)
        owner.lease = self, block | _OURS, None
        return block, owner

    def hand_over(self, block: int) -> bool:
        """False if the peer would not see what has been written, and needs a copy."""
        with forks.LOCK:
            self._reap()
            mapping = self._mappings.get(block >> SEGMENT_SHIFT)
            if mapping is None or mapping.frozen or block in self._theirs or not self._limit:
                return False
            self._theirs.add(block)
            return True

    def give_back(self, report: int) -> None:
        self.released.append(report & ~_OURS)
        self.enlist()

    def _give(self, report: int) -> None:
        block = report & ~(ABANDONED | _OURS)
        holders = self._ours if report & _OURS else self._theirs
        if block in holders:
            holders.remove(block)
            if report & ABANDONED:
                self._spoiled.add(block)
            if block not in self._ours and block not in self._theirs:
                super()._give(block | (block in self._spoiled))
                self._spoiled.discard(block)

    def close(self) -> None:
        """The peer reports nothing more, and may go on reading what it has."""
        with forks.LOCK:
            self._reap()
            self._limit, self._current = 0, None
            self.released.extend(block | ABANDONED for block in self._theirs)
        self._trim_outgrown()

    def _freeze(self) -> None:
        self._reap()
        self._spoiled |= self._ours
        for number in {block >> SEGMENT_SHIFT for block in self._ours}:
            self._mappings[number].freeze()
            self._segments[number].abandoned = True
            if self._current is self._segments[number]:
                self._current = None

    def _forget(self) -> None:
        self._limit, self._current, self.enlisted = 0, None, True
        for table in (self._mappings, self._segments, self._sizes, self._ours, self._theirs):
            table.clear()
