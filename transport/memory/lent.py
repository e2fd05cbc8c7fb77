"""Shared blocks that the user fills in place, and then moves to the peer."""

from .. import forks
from . import memfd
from .arena import Arena, Segment
from .block import FIRST_LENT, OFFSET_MASK, RETIRE, SEGMENT_SHIFT, Block
from .children import CHILDREN
from .notices import Notices


class _Segment(Segment):
    def __init__(self, number: int, mapping: memfd.Mapping) -> None:
        super().__init__(number, mapping.buffer)
        self.mapping = mapping

    def discard(self, start: int, end: int) -> None:
        self.mapping.discard(start, end)


class Lent(Arena[_Segment]):
    """A block is reused only when its views are dead on both sides.

    These segments are apart from the others for two reasons. A fork must freeze them while no
    copy is going into them. And the peer must not clear them when the session ends.
    """

    kind = "shared_out"
    numbers = range(FIRST_LENT, 2 * FIRST_LENT)

    def __init__(self, notices: Notices, limit: int) -> None:
        super().__init__(limit)
        self._notices = notices
        self._theirs: set[int] = set()
        forks.before(self, Lent._freeze)
        forks.in_child(self, Lent._forget)

    def _map(self, number: int, size: int) -> _Segment:
        CHILDREN.start()
        with memfd.shared(size, self._notices, number) as fd:
            return _Segment(number, memfd.Mapping(fd, size))

    def _dropped(self, number: int) -> None:
        self._notices.send(dropped=number)

    def _is_held(self, block: int) -> bool:
        return block in self.leases or block in self._theirs

    def lend(self, size: int) -> Block | None:
        return self._take_leased(size, size, None)

    def hand_over(self, block: int) -> bool:
        """False if the peer would not see what has been written, and needs a copy."""
        with forks.LOCK:
            self._reap()
            segment = self._segments.get(block >> SEGMENT_SHIFT)
            if segment is None or segment.mapping.frozen:
                return False
            if block in self._theirs or not self._limit:
                return False
            self._theirs.add(block)
            return True

    def give_back(self, report: int) -> None:
        self.reports.append(report)
        self.enlist()

    def _take_report(self, report: int) -> None:
        if (block := report & ~RETIRE) in self._theirs:
            if report & RETIRE:
                self._retire(self._segments[block >> SEGMENT_SHIFT])
            self._theirs.remove(block)
            if block not in self.leases:
                self._free(block)

    def _free(self, block: int) -> None:
        if block not in self._theirs:
            super()._free(block)

    def tend(self, now: float) -> bool:
        self.reap()
        CHILDREN.reclaim(self)
        if not self._limit:
            self._leave_theirs()
        return super().tend(now)

    def close(self) -> None:
        """The peer reports nothing more, and may go on reading what it has."""
        with forks.LOCK:
            self._limit, self._current = 0, None
            self._leave_theirs()
            self._trim_outgrown()

    def _leave_theirs(self) -> None:
        """Blocks that only the peer has stay as they are, and keep no segment of ours mapped."""
        with forks.LOCK:
            self._reap()
            for block in self._theirs - self.leases.keys():
                segment, offset = self._segments[block >> SEGMENT_SHIFT], block & OFFSET_MASK
                size = segment.withheld[offset] = segment.blocks.pop(offset)
                self.outstanding -= size
                self._theirs.remove(block)

    def _freeze(self) -> None:
        for number in CHILDREN.mark(self):
            self._retire(segment := self._segments[number])
            segment.mapping.freeze()

    def usage(self) -> tuple[int, int]:
        return super().usage() if self._segments else (self.leased(), 0)

    def _forget(self) -> None:
        """In a child: its loans keep their mappings alive, and nothing is given back."""
        CHILDREN.forget(self)
        self._limit, self._current = 0, None
        self._segments.clear()
        self._theirs.clear()
